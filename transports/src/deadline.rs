//! A time limit that stands still while the process does not run.

use std::time::{Duration, Instant};

/// The longest sleep is this part of the limit, within [`NAPS`].
const PARTS: u32 = 32;
const NAPS: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];

/// How late a sleeper may be and still count as having run.
const SLACK: Duration = Duration::from_millis(20);

/// A limit on the time that a wait spends running or asleep.
///
/// The monotonic clock goes on while a job is suspended, so every rank would wake to find the others
/// overdue. A waiter therefore sleeps for no longer than [`nap`](Self::nap) says, and a longer gap between
/// two readings counts as one nap. That needs no signal handler, and so also covers frozen cgroups and
/// paused virtual machines.
#[derive(Clone, Debug)]
pub struct Deadline {
    /// How long the wait may last.
    pub limit: Duration,
    waited: Duration,
    read: Instant,
}

impl Deadline {
    /// A wait of at most `limit` that starts now.
    pub fn after(limit: Duration) -> Self {
        Self::starting(Instant::now(), limit)
    }

    /// A wait of at most `limit` that starts at `now`.
    pub fn starting(now: Instant, limit: Duration) -> Self {
        Self { limit, waited: Duration::ZERO, read: now }
    }

    /// How long the wait has lasted.
    pub fn waited(&mut self) -> Duration {
        self.waited_at(Instant::now())
    }

    /// How long the wait has lasted at `now`.
    pub fn waited_at(&mut self, now: Instant) -> Duration {
        let (gap, nap) = (now.saturating_duration_since(self.read), self.longest_nap());
        self.waited += if gap > nap + SLACK { nap } else { gap };
        self.read += gap;
        self.waited
    }

    /// How long to sleep at most before asking again, or `None` if the time is up.
    pub fn nap(&mut self) -> Option<Duration> {
        self.nap_at(Instant::now())
    }

    /// [`nap`](Self::nap) at `now`.
    pub fn nap_at(&mut self, now: Instant) -> Option<Duration> {
        let left = self.limit.saturating_sub(self.waited_at(now));
        (!left.is_zero()).then(|| left.min(self.longest_nap()))
    }

    fn longest_nap(&self) -> Duration {
        (self.limit / PARTS).clamp(NAPS[0], NAPS[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_secs(8);

    #[test]
    fn a_waiter_that_naps_as_told_runs_out_of_time_at_the_limit() {
        let start = Instant::now();
        let (mut deadline, mut now) = (Deadline::starting(start, LIMIT), start);
        while let Some(nap) = deadline.nap_at(now) {
            now += nap;
        }
        assert_eq!(now - start, LIMIT);
    }

    #[test]
    fn a_suspension_of_any_length_costs_one_nap() {
        let start = Instant::now();
        for pause in [1, 9, 86_400].map(Duration::from_secs) {
            let mut deadline = Deadline::starting(start, LIMIT);
            assert_eq!(deadline.waited_at(start + pause), Duration::from_millis(250));
        }
    }
}
