//! Each element goes straight to the rank that needs it. A round sends one chunk to each peer and
//! receives one from each.

use super::{lag, onwards, reduce_in_order, stage};
use crate::call::Op;
use crate::element::Function;
use crate::layout::Layout;
use crate::schedule::{Action, After, Landing, Place, Role, Round, slice};

#[inline]
pub(super) fn fill(role: &Role<'_>, chunk: usize, index: usize, round: &mut Round) -> bool {
    let Role { rank, root, input, output, .. } = *role;
    let op = role.call.op.even();
    if op == Op::Allreduce {
        return allreduce(role, chunk, index, round);
    }
    let longest = role.layouts.iter().flatten().map(Layout::longest).fold(role.count, usize::max);
    let whole = Role { count: longest, ..*role };
    let (sending, receiving) =
        (stage(&whole, chunk, index, 0), stage(&whole, chunk, index, lag(&whole, chunk)));
    // What the chunk that begins at `start` holds of a block.
    let part = |(place, len): (Place, usize), start: usize| {
        (place.skip(start), len.saturating_sub(start).min(chunk))
    };
    if let Some((start, _)) = sending {
        let (own, len) = part((input, role.count), start);
        if matches!(op, Op::Alltoall | Op::ReduceScatter) || (op == Op::Scatter && role.is_root()) {
            // In place, what a peer sends overwrites what it was sent, whether or not it has read that.
            let stable = !(op == Op::Alltoall && role.call.in_place);
            for to in onwards(role) {
                let (from, len) = part(role.block(0, to), start);
                round.push(Action::Send { to, from, piece: len, stable, shared: false }, len);
            }
        }
        let block = |side| role.block(side, rank).0.skip(start);
        match op {
            Op::Gather | Op::Reduce if !role.is_root() => _ = round.lend(root, own, len),
            Op::Gather => _ = round.copy(own, block(1), len),
            Op::Scatter if role.is_root() => _ = round.copy(block(0), output.skip(start), len),
            Op::Allgather => {
                round.multicast(onwards(role), own, len, true);
                round.copy(own, block(1), len);
            }
            Op::Alltoall => _ = round.copy(block(0), block(1), len),
            _ => {}
        }
    }
    if let Some((start, _)) = receiving {
        let (own, len) = part((output, role.count), start);
        match op {
            Op::ReduceScatter => _ = reduce_all(role, role.block(0, rank).0.skip(start), own, len, round),
            Op::Reduce if role.is_root() => _ = reduce_all(role, input.skip(start), own, len, round),
            Op::Scatter if !role.is_root() => _ = round.recv(root, Landing::store(own), len),
            Op::Scatter | Op::Reduce => {}
            Op::Gather if !role.is_root() => {}
            _ => onwards(role).rev().for_each(|from| {
                let (into, len) = part(role.block(1, from), start);
                round.recv(from, Landing::store(into), len);
            }),
        }
    }
    sending.is_some() || receiving.is_some()
}

/// Each rank owns a slice of every *stripe* of one chunk per rank: it reduces that slice, then
/// hands the result to all.
fn allreduce(role: &Role<'_>, chunk: usize, index: usize, round: &mut Round) -> bool {
    let stripe = |lag| stage(role, chunk.saturating_mul(role.size), index, lag);
    let owned = |(start, len): (usize, usize), owner| {
        // Slices of whole cache lines keep two ranks from sharing one.
        let (at, len) = slice(len, len.div_ceil(role.size).next_multiple_of(16).min(chunk), owner);
        (start + at, len)
    };
    if let Some(stripe) = stripe(0) {
        for to in onwards(role) {
            let (start, len) = owned(stripe, to);
            round.lend(to, role.input.skip(start), len);
        }
    }
    if let Some(stripe) = stripe(1) {
        let (start, len) = owned(stripe, role.rank);
        let reduced = reduce_all(role, role.input.skip(start), role.output.skip(start), len, round);
        round.after(reduced).multicast(onwards(role), role.output.skip(start), len, true);
    }
    if let Some(stripe) = stripe(2) {
        for from in onwards(role).rev() {
            let (start, len) = owned(stripe, from);
            round.recv(from, Landing::store(role.output.skip(start)), len);
        }
    }
    (0..3).any(|lag| stripe(lag).is_some())
}

/// Reduces this rank's elements with every peer's, in the order that the peers send if any will do.
#[inline]
fn reduce_all(role: &Role<'_>, input: Place, output: Place, len: usize, round: &mut Round) -> After {
    if role.call.function == Function::Ordered {
        return reduce_in_order(role, role.size, input, output, len, round);
    }
    let (mut last, mut partial) = (After::Nothing, input);
    for from in onwards(role).rev() {
        last = round.after(last).recv(from, Landing::reduce(partial, output), len);
        partial = output;
    }
    last
}
