//! Scan and exscan. Every reduction has the lower ranks on its left.

use super::{Method, stage};
use crate::call::Op;
use crate::schedule::{After, Landing, Place, Role, Round};

pub(super) fn fill(role: &Role<'_>, method: Method, chunk: usize, index: usize, round: &mut Round) -> bool {
    let Some((start, len)) = stage(role, chunk, index, 0) else { return false };
    let part = Part {
        input: role.input.skip(start),
        output: role.output.skip(start),
        len,
        inclusive: role.call.op == Op::Scan,
    };
    match method {
        Method::Exchange => part.exchange(role, round),
        Method::Doubling => part.doubling(role, round),
        _ => part.chain(role, round),
    }
    true
}

/// One chunk.
struct Part {
    input: Place,
    output: Place,
    len: usize,
    inclusive: bool,
}

impl Part {
    /// One step: every rank sends its input to all later ranks.
    fn exchange(&self, role: &Role<'_>, round: &mut Round) {
        let Self { input, output, len, inclusive } = *self;
        round.multicast(role.rank + 1..role.size, input, len, !role.call.in_place);
        if role.call.in_place {
            round.fence();
        }
        if inclusive {
            super::reduce_in_order(role, role.rank + 1, input, output, len, round);
            return;
        }
        let mut last = After::Nothing;
        for from in 0..role.rank {
            last = round.after(last).recv(
                from,
                if from == 0 { Landing::store(output) } else { Landing::reduce(output, output) },
                len,
            );
        }
    }

    /// Each rank adds its input to what the rank before it sends, and passes that on.
    fn chain(&self, role: &Role<'_>, round: &mut Round) {
        let Self { input, output, len, inclusive } = *self;
        let next = Some(role.rank + 1).filter(|&next| next < role.size);
        let Some(previous) = role.rank.checked_sub(1) else {
            round.lend(1, input, len);
            round.copy(input, output, if inclusive { len } else { 0 });
            return;
        };
        if inclusive {
            let reduced = round.recv(previous, Landing::reduce_after(input, output), len);
            return next.into_iter().for_each(|next| _ = round.after(reduced).lend(next, output, len));
        }
        let Some(next) = next else {
            round.recv(previous, Landing::store(output), len);
            return;
        };
        let (lower, passed) =
            (if role.call.in_place { Place::scratch(len) } else { output }, Place::scratch(0));
        round.recv(previous, Landing::store(lower), len);
        round.fence();
        round.combine(lower, input, passed, len);
        round.send(next, passed, len);
        round.copy(lower, output, len);
    }

    /// In each step a rank passes on its partial result twice as far. An exscan then shifts by one.
    fn doubling(&self, role: &Role<'_>, round: &mut Round) {
        let (Self { input, output, len, inclusive }, Role { rank, size, .. }) = (self, *role);
        let (len, mut partial, into) = (*len, *input, if *inclusive { *output } else { Place::scratch(0) });
        let shift = |round: &mut Round, distance: usize, from: Place, landing: Landing| {
            round.fence();
            let sent =
                if rank + distance < size { round.send(rank + distance, from, len) } else { After::Nothing };
            rank.checked_sub(distance).map(|earlier| round.after(sent).recv(earlier, landing, len)).is_some()
        };
        for distance in (0..size.next_power_of_two().ilog2()).map(|level| 1 << level) {
            if shift(round, distance, partial, Landing::reduce_after(partial, into)) {
                partial = into;
            }
        }
        match inclusive {
            true => _ = round.copy(partial, into, len),
            false => _ = shift(round, 1, partial, Landing::store(*output)),
        }
    }
}
