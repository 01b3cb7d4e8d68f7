//! The calls that own their buffers, which any thread advances.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::call::Op;
use accl_protocol::endpoint::Posting;
use accl_protocol::group::Status;
use accl_protocol::machine::{Buffers, Progress};
use accl_transports::process::MutexGuard;

use super::parking::Parking;
use super::timer::Tasks;
use super::{Awaited, Core, Engine, Run, RunId, Waiter};
use crate::{Error, ErrorKind, Result};

/// The buffers of a request, and where its outcome goes.
pub(crate) trait Work: Send + Sync {
    fn with_buffers(&self, advance: &mut dyn FnMut(Buffers<'_>));

    /// Stores the outcome, and says whether anyone is left to see it.
    fn finish(&self, outcome: Result<Status>) -> bool;

    /// Wakes the task that awaits the outcome.
    fn wake(&self);

    /// Whether a task has polled it since it was last woken, and still has it.
    fn has_waker(&self) -> bool;

    fn is_over(&self) -> bool;
}

/// The requests that are not over, in a queue for each lane that has any. Only heads can run.
#[derive(Default)]
pub(super) struct Requests {
    /// The lanes that each attempt tries.
    lanes: Vec<Lane>,
    pub(super) parking: Parking,
    /// How many of those lanes there were when some were last parked.
    balanced: usize,
    /// The receives that no send has matched yet. They cost nothing until one does.
    pub(super) unmatched: BTreeMap<Posting, Job>,
    pub(super) tasks: Tasks,
    /// The count of failures at which those were last tried.
    failures: usize,
    /// The requests that have ended or whose tasks are to be woken, until [`settle`].
    over: Vec<Arc<dyn Work>>,
    /// The first failure of a request that had been dropped.
    unseen: Option<Error>,
}

type Job = (Run, Arc<dyn Work>);
pub(super) type Lane = VecDeque<Job>;

impl Engine {
    /// Takes on a request, and does what can be done for it now.
    pub fn submit(&mut self, mut run: Run, work: Arc<dyn Work>) {
        let Requests { lanes, parking, balanced, .. } = &mut self.requests;
        if let Some(lane) = parking.get_mut(&run.id().queue()) {
            return lane.push_back((run, work));
        } else if lanes.len() > 2 * *balanced {
            parking.balance(lanes, &mut self.core);
            *balanced = lanes.len();
        }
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
                    over => {
                        work.finish(over.map(|_| run.status()));
                        if run.withdrawn && !run.pass_turn(&mut self.core) {
                            lanes.push(VecDeque::from([(run, work)]));
                        }
                    }
                }
            }
        }
    }

    /// Takes back a receive that no send has matched, and says whether it was one.
    pub fn cancel(&mut self, id: RunId) -> bool {
        let Self { core, requests, sleepers, .. } = self;
        if let Some(posting) = id.posting {
            requests.take_up(posting);
        }
        requests.lanes.extend(requests.parking.take(&id.queue()));
        let job = requests.lanes.iter_mut().flatten().rfind(|(run, _)| run.number == id.number);
        let Some((run, work)) = job.filter(|(run, _)| run.is_unmatched(core)) else { return false };
        work.finish(Err(run.withdraw(core, Error::new(ErrorKind::Cancelled, "it was cancelled"))));
        requests.over.push(work.clone());
        requests.tasks.forget(id.number);
        requests.each_head(core, |_, _, _| Ok(false));
        sleepers.ring();
        true
    }

    /// Keeps the failure of a request that was dropped after its end.
    pub fn note_unseen(&mut self, error: Error) {
        note(&mut self.requests.unseen, error);
    }
}

impl Requests {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.lanes.is_empty() && self.unmatched.is_empty() && self.parking.is_empty()
    }

    /// Advances every request that can run, and says whether any moved.
    pub fn advance(&mut self, core: &mut Core) -> bool {
        let mut moved =
            !self.unmatched.is_empty() && !core.closed && core.endpoint.seek_all(&mut *core.transport);
        let failures = core.failures + core.endpoint.ended() + usize::from(core.closed);
        if std::mem::replace(&mut self.failures, failures) != failures {
            self.lanes
                .extend(std::mem::take(&mut self.unmatched).into_values().map(|job| VecDeque::from([job])));
            self.unpark_all();
        }
        self.parking.take_arrivals(&mut self.lanes, core);
        while let Some(posting) = core.endpoint.next_match() {
            self.take_up(posting);
        }
        let ended = self.each_head(core, |core, run, work| {
            let progress = advance(run, work, core);
            moved |= !matches!(progress, Ok(Progress::Stuck));
            Ok(progress? == Progress::Done)
        });
        self.set_aside(core);
        moved |= self.parking.balance(&mut self.lanes, core);
        self.balanced = self.lanes.len();
        moved || ended
    }

    /// Fails the requests that are stuck for good, and returns when to look again.
    pub fn check_stalls(&mut self, core: &mut Core, now: Instant) -> Duration {
        let mut next = self.parking.review(&mut self.lanes, now);
        self.set_aside(core);
        let ended = self.each_head(core, |core, run, _| {
            next = next.min(run.check_stall(core, now)?);
            Ok(false)
        });
        if ended { Duration::ZERO } else { next }
    }

    /// The heads that are not parked. Between them they wait on every link that any request does.
    pub fn heads(&self) -> impl Iterator<Item = &Run> + Clone {
        self.lanes.iter().filter_map(|lane| Some(&lane.front()?.0))
    }

    /// The buffers and outcome of a request that is not over.
    pub(super) fn work(&self, id: RunId) -> Option<Arc<dyn Work>> {
        let unmatched = id.posting.and_then(|posting| self.unmatched.get(&posting));
        let lanes = self.lanes.iter().chain(self.parking.get(&id.queue()));
        let job = unmatched.or_else(|| lanes.flatten().rfind(|(run, _)| run.number == id.number));
        job.filter(|(run, _)| !run.withdrawn).map(|(_, work)| work.clone())
    }

    /// Has [`settle`] wake the task that awaits `work`.
    pub(super) fn wake(&mut self, work: Arc<dyn Work>) {
        self.over.push(work);
    }

    /// Makes a receive that was set aside the head of a lane.
    pub(super) fn take_up(&mut self, posting: Posting) {
        self.lanes.extend(self.unmatched.remove(&posting).map(|job| VecDeque::from([job])));
    }

    pub(super) fn unpark_all(&mut self) {
        self.parking.take_all(&mut self.lanes);
    }

    /// The heads that other ranks depend on.
    fn owed(&self) -> impl Iterator<Item = &Run> {
        self.heads().chain(self.parking.heads()).filter(|run| run.plan.call.op != Op::Recv)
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
    /// Says whether any was.
    pub(super) fn each_head(
        &mut self,
        core: &mut Core,
        mut visit: impl FnMut(&mut Core, &mut Run, &dyn Work) -> Result<bool>,
    ) -> bool {
        let before = self.over.len();
        self.lanes.retain_mut(|lane| {
            while let Some((run, work)) = lane.front_mut() {
                if !run.withdrawn {
                    let outcome = match visit(core, run, &**work) {
                        Ok(false) => return true,
                        over => over.map(|_| run.status()),
                    };
                    if let (false, Err(error)) = (work.finish(outcome.clone()), outcome) {
                        note(&mut self.unseen, error);
                    }
                    self.tasks.forget(run.number);
                    self.over.extend(run.withdrawn.then(|| work.clone()));
                }
                if run.withdrawn && !run.pass_turn(core) {
                    return true;
                }
                self.over.extend(lane.pop_front().map(|(_, work)| work));
            }
            false
        });
        self.over.len() > before
    }
}

/// Waits for the requests that other ranks depend on, which are all but receives.
pub(super) struct Owed;

impl Waiter for Owed {
    fn attempt(&mut self, engine: &mut Engine) -> Progress {
        let owed = engine.requests.owed().next().is_some();
        if owed { Progress::Stuck } else { Progress::Done }
    }

    fn requests(&self, engine: &Engine) -> Awaited {
        Awaited { open: engine.requests.owed().map(Run::id).collect(), lost: None }
    }
}

/// Wakes the tasks of the requests that have ended, and drops the buffers that nobody wants back.
///
/// Both run the application's code, which may use this rank, so the lock is let go meanwhile.
#[inline]
pub(crate) fn settle(engine: &mut MutexGuard<'_, Engine>) {
    if !engine.requests.over.is_empty() {
        wake_all(engine);
    }
}

#[inline(never)]
fn wake_all(engine: &mut MutexGuard<'_, Engine>) {
    while let Some(work) = engine.requests.over.pop() {
        // A panic has been printed, and is no reason to fail this thread's call or to end the progress thread.
        let _ = MutexGuard::unlocked(engine, || catch_unwind(AssertUnwindSafe(move || work.wake())));
    }
}

fn unmatched(run: &Run, core: &Core) -> Option<Posting> {
    run.posting.filter(|&posting| core.endpoint.envelope(posting).is_none())
}

fn note(unseen: &mut Option<Error>, error: Error) {
    if !error.is_harmless() {
        tracing::warn!("a request that was dropped has failed: {error}");
        unseen.get_or_insert(error);
    }
}

fn advance(run: &mut Run, work: &dyn Work, core: &mut Core) -> Result<Progress> {
    let mut progress = Ok(Progress::Stuck);
    core.endpoint.bound_steps(true);
    let attempt = || work.with_buffers(&mut |mut buffers| progress = run.advance(core, &mut buffers));
    // The program's own buffer types run its code, on whichever thread waits.
    let outcome = catch_unwind(AssertUnwindSafe(attempt));
    core.endpoint.bound_steps(false);
    match outcome {
        Ok(()) => progress,
        Err(_) => Err(run.fail(core, Error::new(ErrorKind::System, "it panicked"))),
    }
}
