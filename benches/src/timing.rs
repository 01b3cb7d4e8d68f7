//! The clock, and what the ranks agree on between timed calls.

use std::time::Duration;

use accl_peer::{Communicator, Function, Result, TAG_ANY};
use rustix::time::{ClockId, clock_gettime};

/// The most timed iterations that a time budget gives.
pub const MAX_ITERATIONS: usize = 5000;
/// The fewest.
pub const MIN_ITERATIONS: usize = 7;
/// Warm-up ends with a batch of this many iterations at the latest.
const MAX_WARM_UP_BATCH: usize = 256;

/// Nanoseconds on a clock that all processes of a host share.
#[inline]
pub fn now() -> i64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// Runs `iteration` in doubling batches for a quarter of `budget`, and returns how many iterations
/// fit the budget. All ranks get the same number.
pub fn warm_up(
    control: &Communicator,
    budget: Duration,
    mut iteration: impl FnMut() -> Result<()>,
) -> Result<usize> {
    let budget = budget.as_nanos() as i64;
    let (mut batch, mut spent, mut fastest) = (1, 0, i64::MAX);
    loop {
        let start = now();
        (0..batch).try_for_each(|_| iteration())?;
        let mut took = [now() - start];
        control.allreduce_in_place(&mut took, Function::Max)?;
        (spent, fastest) = (spent + took[0], fastest.min(took[0] / batch as i64));
        if batch >= MAX_WARM_UP_BATCH || (batch > 1 && spent > budget / 4) {
            return Ok(((budget / fastest.max(1)) as usize).clamp(MIN_ITERATIONS, MAX_ITERATIONS));
        }
        batch *= 2;
    }
}

/// What to add to this rank's clock to get rank 0's, to within half a round trip.
///
/// Each round trip bounds the offset. It is taken to be zero if it can be, as it is on one host.
pub fn clock_offset(control: &Communicator) -> Result<i64> {
    const ROUND_TRIPS: usize = 8;
    let (mut low, mut high, mut theirs) = (i64::MIN, i64::MAX, [0i64]);
    if control.rank() == 0 {
        for peer in (1..control.size()).flat_map(|peer| [peer; ROUND_TRIPS]) {
            control.recv(&mut theirs, peer, TAG_ANY)?;
            control.send([now()], peer, TAG_ANY)?;
        }
        return Ok(0);
    }
    for _ in 0..ROUND_TRIPS {
        let sent = now();
        control.send([sent], 0, TAG_ANY)?;
        control.recv(&mut theirs, 0, TAG_ANY)?;
        (low, high) = (low.max(theirs[0] - now()), high.min(theirs[0] - sent));
    }
    Ok(if (low..=high).contains(&0) { 0 } else { low.midpoint(high) })
}
