//! Small calls through *hubs*, in two messages for each other rank where a direct call needs one for
//! each pair. Each site's leader is a hub; if no site has two ranks, rank 0 is the only one.
//! Nothing is cut into chunks.

use super::tree::{Shape, Tree};
use crate::call::Op;
use crate::schedule::{Landing, Place, Role, Round};

pub(super) fn fill(role: &Role<'_>, round: &mut Round) -> bool {
    match role.call.op {
        Op::ReduceScatter => reduce_scatter(role, round),
        _ => through_hubs(role, round),
    }
    true
}

/// Every hub collects all inputs, in site order, and builds the output of each rank that it serves.
fn through_hubs(role: &Role<'_>, round: &mut Round) {
    let Role { rank, size, count, input, output, .. } = *role;
    let (sites, whole) = (role.roster.sites(), size * count);
    let hubs = if sites.count() < size { sites.count() } else { 1 };
    let served = |site: usize| if hubs == 1 { &sites.order } else { sites.ranks(site) };
    let (ours, each) = (served(sites.site[rank]), if role.call.op == Op::Alltoall { whole } else { count });
    if rank != ours[0] {
        round.send(ours[0], input, each);
        round.fence();
        round.recv(ours[0], Landing::store(output), whole);
        return;
    }
    let input_of = |rank: usize| Place::scratch(sites.position[rank] * each);
    round.copy(input, input_of(rank), each);
    ours[1..].iter().for_each(|&from| _ = round.recv(from, Landing::store(input_of(from)), each));
    round.fence();
    let others = (0..hubs).map(served).filter(|theirs| theirs[0] != rank);
    round.multicast(others.clone().map(|theirs| theirs[0]), input_of(rank), ours.len() * each, false);
    others.for_each(|theirs| {
        _ = round.recv(theirs[0], Landing::store(input_of(theirs[0])), theirs.len() * each)
    });
    round.fence();
    if role.call.op == Op::Allgather {
        (0..size).for_each(|from| _ = round.copy(input_of(from), output.skip(from * count), count));
        return round.multicast(ours[1..].iter().copied(), output, whole, true);
    }
    // Steps on this rank never wait, so each is over before the next starts.
    for (index, &to) in ours.iter().enumerate().rev() {
        let column = if to == rank { output } else { Place::scratch((size + index) * whole) };
        (0..size).for_each(|from| {
            _ = round.copy(input_of(from).skip(to * count), column.skip(from * count), count)
        });
        if to != rank {
            round.send(to, column, whole);
        }
    }
}

/// A reduce of all blocks to rank 0, then a scatter.
fn reduce_scatter(role: &Role<'_>, round: &mut Round) {
    let Role { size, root, count, input, output, .. } = *role;
    Tree::new(role, Shape::Nomial(size)).up(input, Place::scratch(0), size * count, round);
    round.fence();
    if role.is_root() {
        role.others().for_each(|to| _ = round.send(to, Place::scratch(to * count), count));
        round.copy(Place::scratch(0), output, count);
    } else {
        round.recv(root, Landing::store(output), count);
    }
}
