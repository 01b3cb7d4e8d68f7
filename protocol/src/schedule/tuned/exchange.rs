//! Allreduce in one step: every rank sends its input to all, and reduces all inputs in rank order.

use super::{lag, onwards, stage};
use crate::schedule::{After, Landing, Place, Role, Round};

#[inline]
pub(super) fn fill(role: &Role<'_>, chunk: usize, index: usize, round: &mut Round) -> bool {
    let (sending, reducing) = (stage(role, chunk, index, 0), stage(role, chunk, index, lag(role, chunk)));
    if let Some((start, len)) = sending {
        round.multicast(onwards(role), role.input.skip(start), len, !role.call.in_place);
    }
    if let Some((start, len)) = reducing {
        reduce(role, role.input.skip(start), role.output.skip(start), len, round);
    }
    sending.is_some() || reducing.is_some()
}

#[inline]
fn reduce(role: &Role<'_>, input: Place, output: Place, len: usize, round: &mut Round) {
    if len == 0 {
        return role.others().for_each(|from| _ = round.recv(from, Landing::store(output), 0));
    }
    let mut last = After::Nothing;
    let mut partial = input;
    if role.rank > 0 {
        let lower = if role.call.in_place { Place::scratch(0) } else { output };
        last = match role.rank {
            1 => round.recv(0, Landing { received_first: true, ..Landing::reduce(input, output) }, len),
            _ => {
                last = round.recv(0, Landing::store(lower), len);
                for from in 1..role.rank {
                    last = round.after(last).recv(from, Landing::reduce(lower, lower), len);
                }
                round.after(last).combine(lower, input, output, len)
            }
        };
        partial = output;
    }
    for from in role.rank + 1..role.size {
        last = round.after(last).recv(from, Landing::reduce(partial, output), len);
        partial = output;
    }
}
