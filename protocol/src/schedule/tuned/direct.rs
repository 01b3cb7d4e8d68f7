//! Each element goes straight to the rank that needs it. A round sends one chunk to each peer and
//! receives one from each.

use super::{lag, onwards, stage};
use crate::call::Op;
use crate::schedule::{After, Landing, Place, Role, Round, slice};

#[inline]
pub(super) fn fill(role: &Role<'_>, chunk: usize, index: usize, round: &mut Round) -> bool {
    let Role { rank, root, count, input, output, .. } = *role;
    let op = role.call.op;
    if op == Op::Allreduce {
        return allreduce(role, chunk, index, round);
    }
    let (sending, receiving) = (stage(role, chunk, index, 0), stage(role, chunk, index, lag(role, chunk)));
    if let Some((start, len)) = sending {
        let (input, output) = (input.skip(start), output.skip(start));
        let to_each =
            |round: &mut Round| onwards(role).for_each(|to| _ = round.lend(to, input.skip(to * count), len));
        match op {
            Op::Gather if role.is_root() => _ = round.copy(input, output.skip(rank * count), len),
            Op::Gather => _ = round.lend(root, input, len),
            Op::Scatter if role.is_root() => {
                to_each(round);
                round.copy(input.skip(rank * count), output, len);
            }
            Op::Allgather => {
                round.multicast(onwards(role), input, len, true);
                round.copy(input, output.skip(rank * count), len);
            }
            // What a peer sends overwrites what it was sent, whether or not it has read that.
            Op::Alltoall if role.call.in_place => {
                onwards(role).for_each(|to| _ = round.send(to, input.skip(to * count), len));
            }
            Op::Alltoall => {
                to_each(round);
                round.copy(input.skip(rank * count), output.skip(rank * count), len);
            }
            Op::ReduceScatter => to_each(round),
            _ => {}
        }
    }
    if let Some((start, len)) = receiving {
        let output = output.skip(start);
        match op {
            Op::ReduceScatter => _ = reduce_all(role, input.skip(rank * count + start), output, len, round),
            Op::Scatter if !role.is_root() => _ = round.recv(root, Landing::store(output), len),
            Op::Scatter => {}
            Op::Gather if !role.is_root() => {}
            _ => onwards(role)
                .rev()
                .for_each(|from| _ = round.recv(from, Landing::store(output.skip(from * count)), len)),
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

/// Reduces this rank's elements with every peer's, in the order that the peers send.
#[inline]
fn reduce_all(role: &Role<'_>, input: Place, output: Place, len: usize, round: &mut Round) -> After {
    let (mut last, mut partial) = (After::Nothing, input);
    for from in onwards(role).rev() {
        last = round.after(last).recv(from, Landing::reduce(partial, output), len);
        partial = output;
    }
    last
}
