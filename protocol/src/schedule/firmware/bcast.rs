//! Broadcast (C3).

use super::{own_piece, sent_at_once};
use crate::roster::Roster;
use crate::schedule::{Landing, Role, Round, slice};

/// The root sends each piece, or each run of them, to every other rank before the next.
pub(super) fn eager(role: &Role<'_>, index: usize, round: &mut Round) -> bool {
    let piece = own_piece(role, !role.is_root());
    let run = if role.is_root() { sent_at_once(role, piece, role.others()) } else { piece };
    let (start, len) = slice(role.count, run, index);
    let place = role.broadcast_place().skip(start);
    if role.is_root() {
        role.others().for_each(|to| _ = round.send_pieces(to, place, len, piece, false));
    } else {
        round.recv(role.root, Landing::store(place), len);
    }
    len > 0
}

pub(crate) fn is_flat(roster: &Roster) -> bool {
    roster.size() <= roster.firmware().tuning.bcast_flat_tree_max_ranks
}

/// In a flat tree the root writes to each rank as its offer comes. In a binary tree a rank at
/// *depth* d after the root hears from d less its lowest set bit, then serves d plus each lower
/// power of two, farthest first: among 6 ranks, 0 serves 4, 2 and 1; 4 serves 5; 2 serves 3.
pub(super) fn rendezvous(role: &Role<'_>, round: &mut Round) {
    let (place, depth) = (role.broadcast_place(), role.depth());
    if is_flat(role.roster) {
        match role.is_root() {
            true => role.others().for_each(|to| _ = round.write(to, place, role.count)),
            false => _ = round.pull(role.root, Landing::store(place), role.count),
        }
        return;
    }
    let levels = if depth == 0 { role.size.next_power_of_two().ilog2() } else { depth.trailing_zeros() };
    if depth > 0 {
        round.pull(role.at_depth(depth - (1 << levels)), Landing::store(place), role.count);
    }
    for child in (0..levels).rev().map(|level| depth + (1 << level)).filter(|&child| child < role.size) {
        round.fence();
        round.write(role.at_depth(child), place, role.count);
    }
}
