//! The calls that own their buffers, which any thread advances.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::call::Op;
use accl_protocol::endpoint::Posting;
use accl_protocol::group::Status;
use accl_protocol::machine::{Buffers, Progress};
use parking_lot::MutexGuard;

use super::{Core, Engine, Run, Waiter};
use crate::{Error, Result};

/// The buffers of a request, and where its outcome goes.
pub(crate) trait Work: Send + Sync {
    fn with_buffers(&self, advance: &mut dyn FnMut(Buffers<'_>));

    /// Stores the outcome, and says whether anyone is left to see it.
    fn finish(&self, outcome: Result<Status>) -> bool;

    /// Wakes the task that awaits the outcome.
    fn wake(&self);
}

/// The requests that are not over, in a queue for each lane that has any. Only heads can run.
#[derive(Default)]
pub(super) struct Requests {
    lanes: Vec<VecDeque<Job>>,
    /// The receives that no send has matched yet. They cost nothing until one does.
    unmatched: BTreeMap<Posting, Job>,
    /// The count of failures at which those were last tried.
    failures: usize,
    /// The requests that have ended, until [`settle`].
    over: Vec<Arc<dyn Work>>,
    /// The first failure of a request that had been dropped.
    unseen: Option<Error>,
}

type Job = (Run, Arc<dyn Work>);

impl Engine {
    /// Takes on a request, and does what can be done for it now.
    pub fn submit(&mut self, mut run: Run, work: Arc<dyn Work>) {
        let lanes = &mut self.requests.lanes;
        let key = (run.comm, run.ticket.lane);
        let same =
            |lane: &VecDeque<Job>| lane.front().is_some_and(|(head, _)| (head.comm, head.ticket.lane) == key);
        let lane = key.1.and_then(|_| lanes.iter().position(same));
        match lane {
            Some(lane) => lanes[lane].push_back((run, work)),
            None => {
                let progress = advance(&mut run, &*work, &mut self.core);
                self.sleepers.ring();
                match progress {
                    Ok(Progress::Stuck | Progress::Moved) => match unmatched(&run, &self.core) {
                        Some(posting) => _ = self.requests.unmatched.insert(posting, (run, work)),
                        None => lanes.push(VecDeque::from([(run, work)])),
                    },
                    over => _ = work.finish(over.map(|_| run.status())),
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
        self.lanes.is_empty() && self.unmatched.is_empty()
    }

    /// Advances every request that can run, and says whether any moved.
    pub fn advance(&mut self, core: &mut Core) -> bool {
        let mut moved =
            !self.unmatched.is_empty() && !core.closed && core.endpoint.seek_all(&mut *core.transport);
        let failures = core.failures + core.endpoint.ended() + usize::from(core.closed);
        if std::mem::replace(&mut self.failures, failures) != failures {
            self.lanes
                .extend(std::mem::take(&mut self.unmatched).into_values().map(|job| VecDeque::from([job])));
        }
        while let Some(posting) = core.endpoint.next_match() {
            self.lanes.extend(self.unmatched.remove(&posting).map(|job| VecDeque::from([job])));
        }
        self.each_head(|run, work| {
            let progress = advance(run, work, core);
            moved |= !matches!(progress, Ok(Progress::Stuck));
            Ok(progress? == Progress::Done)
        });
        self.set_aside(core);
        moved
    }

    /// Applies the deadlines, and returns when to look again.
    pub fn check_deadlines(&mut self, core: &mut Core, now: Instant) -> Duration {
        let mut next = Duration::MAX;
        // Of the unmatched receives, the oldest is the first to run out of time.
        self.lanes.extend(self.unmatched.pop_first().map(|(_, job)| VecDeque::from([job])));
        self.each_head(|run, _| {
            let left = run.check_deadline(core, now);
            next = next.min(*left.as_ref().unwrap_or(&Duration::ZERO));
            left.map(|_| false)
        });
        self.set_aside(core);
        next
    }

    pub fn heads(&self) -> impl Iterator<Item = &Run> {
        self.lanes.iter().filter_map(|lane| Some(&lane.front()?.0))
    }

    pub fn take_unseen_failure(&mut self) -> Option<Error> {
        self.unseen.take()
    }

    fn set_aside(&mut self, core: &Core) {
        self.lanes.retain_mut(|lane| {
            let Some(posting) = lane.front().and_then(|(run, _)| unmatched(run, core)) else { return true };
            self.unmatched.extend(lane.pop_front().map(|job| (posting, job)));
            false
        });
    }

    /// Calls `visit` on each lane's head, and on the next one whenever it says that the head is over.
    fn each_head(&mut self, mut visit: impl FnMut(&mut Run, &dyn Work) -> Result<bool>) {
        self.lanes.retain_mut(|lane| {
            while let Some((run, work)) = lane.front_mut() {
                let outcome = match visit(run, &**work) {
                    Ok(false) => return true,
                    over => over.map(|_| run.status()),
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
    if !engine.requests.over.is_empty() {
        wake_all(engine);
    }
}

#[inline(never)]
fn wake_all(engine: &mut MutexGuard<'_, Engine>) {
    while let Some(work) = engine.requests.over.pop() {
        MutexGuard::unlocked(engine, move || work.wake());
    }
}

fn unmatched(run: &Run, core: &Core) -> Option<Posting> {
    run.posting.filter(|&posting| core.endpoint.envelope(posting).is_none())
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
