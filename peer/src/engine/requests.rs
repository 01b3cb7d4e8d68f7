//! The calls that own their buffers, which any thread advances.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::call::Op;
use accl_protocol::machine::{Buffers, Progress};
use parking_lot::MutexGuard;

use super::{Core, Engine, Run, Waiter};
use crate::{Error, Result};

/// The buffers of a request, and where its outcome goes.
pub(crate) trait Work: Send + Sync {
    fn with_buffers(&self, advance: &mut dyn FnMut(Buffers<'_>));

    /// Stores the outcome, and says whether anyone is left to see it.
    fn finish(&self, outcome: Result<()>) -> bool;

    /// Wakes the task that awaits the outcome.
    fn wake(&self);
}

/// The requests that are not over, in a queue for each lane that has any. Only heads can run.
#[derive(Default)]
pub(super) struct Requests {
    lanes: Vec<VecDeque<(Run, Arc<dyn Work>)>>,
    /// The requests that have ended, until [`settle`].
    over: Vec<Arc<dyn Work>>,
    /// The first failure of a request that had been dropped.
    unseen: Option<Error>,
}

impl Engine {
    /// Takes on a request, and does what can be done for it now.
    pub fn submit(&mut self, mut run: Run, work: Arc<dyn Work>) {
        let lanes = &mut self.requests.lanes;
        let key = (run.comm, run.ticket.lane);
        let lane = lanes
            .iter()
            .position(|lane| lane.front().is_some_and(|(head, _)| (head.comm, head.ticket.lane) == key));
        match lane {
            Some(lane) => lanes[lane].push_back((run, work)),
            None => {
                let progress = advance(&mut run, &*work, &mut self.core);
                self.sleepers.ring();
                match progress {
                    Ok(Progress::Stuck | Progress::Moved) => lanes.push(VecDeque::from([(run, work)])),
                    over => _ = work.finish(over.map(drop)),
                }
            }
        }
    }

    /// Keeps the failure of a request that was dropped after its end.
    pub fn note_unseen(&mut self, error: Error) {
        note(&mut self.requests.unseen, error);
    }
}

impl Requests {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// Advances every request that can run, and says whether any moved.
    pub fn advance(&mut self, core: &mut Core) -> bool {
        let mut moved = false;
        self.each_head(|run, work| {
            let progress = advance(run, work, core);
            moved |= !matches!(progress, Ok(Progress::Stuck));
            Ok(progress? == Progress::Done)
        });
        moved
    }

    /// Applies the deadlines, and returns when to look again.
    pub fn check_deadlines(&mut self, core: &mut Core, now: Instant) -> Duration {
        let mut next = Duration::MAX;
        self.each_head(|run, _| {
            let left = run.check_deadline(core, now);
            next = next.min(*left.as_ref().unwrap_or(&Duration::ZERO));
            left.map(|_| false)
        });
        next
    }

    pub fn heads(&self) -> impl Iterator<Item = &Run> {
        self.lanes.iter().filter_map(|lane| Some(&lane.front()?.0))
    }

    pub fn take_unseen_failure(&mut self) -> Option<Error> {
        self.unseen.take()
    }

    /// Calls `visit` on each lane's head, and on the next one whenever it says that the head is over.
    fn each_head(&mut self, mut visit: impl FnMut(&mut Run, &dyn Work) -> Result<bool>) {
        self.lanes.retain_mut(|lane| {
            while let Some((run, work)) = lane.front_mut() {
                let outcome = match visit(run, &**work) {
                    Ok(false) => return true,
                    over => over.map(drop),
                };
                if let (false, Err(error)) = (work.finish(outcome.clone()), outcome) {
                    note(&mut self.unseen, error);
                }
                self.over.extend(lane.pop_front().map(|(_, work)| work));
            }
            false
        });
    }
}

/// Waits for the requests that other ranks depend on, which are all but receives.
pub(super) struct Owed;

impl Waiter for Owed {
    fn attempt(&mut self, engine: &mut Engine) -> Progress {
        let owed = engine.requests.heads().any(|run| run.plan.call.op != Op::Recv);
        if owed { Progress::Stuck } else { Progress::Done }
    }
}

/// Wakes the tasks of the requests that have ended, and drops the buffers that nobody wants back.
///
/// Both run the application's code, which may use this rank, so the lock is let go meanwhile.
#[inline]
pub(super) fn settle(engine: &mut MutexGuard<'_, Engine>) {
    while let Some(work) = engine.requests.over.pop() {
        MutexGuard::unlocked(engine, move || work.wake());
    }
}

fn note(unseen: &mut Option<Error>, error: Error) {
    tracing::warn!("a request that was dropped has failed: {error}");
    unseen.get_or_insert(error);
}

fn advance(run: &mut Run, work: &dyn Work, core: &mut Core) -> Result<Progress> {
    let mut progress = Ok(Progress::Stuck);
    work.with_buffers(&mut |mut buffers| progress = run.advance(core, &mut buffers));
    progress
}
