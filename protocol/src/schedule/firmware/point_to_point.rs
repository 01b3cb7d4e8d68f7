//! Send, recv (C1) and stream_put (C2).

use super::{own_piece, sent_at_once};
use crate::call::Op;
use crate::schedule::{Action, Landing, Role, Round, slice};

/// One transfer for each `piece` elements.
#[inline]
pub(in crate::schedule) fn eager(role: &Role<'_>, piece: usize, index: usize, round: &mut Round) -> bool {
    let (peer, (start, len)) = (role.call.peer, slice(role.count, piece, index));
    let from = role.input.skip(start);
    match role.call.op {
        Op::Recv => round.recv(peer, Landing::store(role.output.skip(start)), len),
        Op::StreamPut => round.push(Action::Put { to: peer, from }, len),
        _ => round.lend(peer, from, len),
    };
    len > 0 || index == 0
}

/// The firmware's send, a run of pieces at a time.
pub(super) fn send(role: &Role<'_>, index: usize, round: &mut Round) -> bool {
    let (peer, piece) = (role.call.peer, own_piece(role, false));
    let (start, len) = slice(role.count, sent_at_once(role, piece, [peer].into_iter()), index);
    round.send_pieces(peer, role.input.skip(start), len, piece, true);
    len > 0 || index == 0
}

pub(super) fn rendezvous(role: &Role<'_>, round: &mut Round) {
    match role.call.op {
        Op::Recv => round.pull(role.call.peer, Landing::store(role.output), role.count),
        _ => round.write(role.call.peer, role.input, role.count),
    };
}
