//! Allreduce in one step: every rank sends its input to all, and reduces all inputs in rank order.

use super::{lag, onwards, reduce_in_order, stage};
use crate::schedule::{Landing, Role, Round};

#[inline]
pub(super) fn fill(role: &Role<'_>, chunk: usize, index: usize, round: &mut Round) -> bool {
    let (sending, reducing) = (stage(role, chunk, index, 0), stage(role, chunk, index, lag(role, chunk)));
    if let Some((start, len)) = sending {
        round.multicast(onwards(role), role.input.skip(start), len, !role.call.in_place);
    }
    if let Some((start, len)) = reducing {
        match len {
            0 => role.others().for_each(|from| _ = round.recv(from, Landing::store(role.output), 0)),
            _ => {
                _ = reduce_in_order(
                    role,
                    role.size,
                    role.input.skip(start),
                    role.output.skip(start),
                    len,
                    round,
                )
            }
        }
    }
    sending.is_some() || reducing.is_some()
}
