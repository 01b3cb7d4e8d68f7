//! The deadline of a wait.
//!
//! It belongs to the wait and not to a call, so a request that nobody waits for has none. It starts
//! again whenever one of the calls that hold the wait up moves.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::call::Op;
use accl_protocol::endpoint::{ANY_NODE, Posting};
use accl_protocol::machine::Progress;
use accl_transports::Deadline;

use super::order::Ticket;
use super::requests::Requests;
use super::stall::{COMPARE, SLOW};
use super::{Core, Engine, Run, Waiter, Work, comm};
use crate::Error;

/// How long a wait for all of some requests stays stuck, once one of them has lost its sender.
const AFTER_LOSS: Duration = Duration::from_millis(500);

/// The pause between reviews, for each request in them, which keeps their cost a small part of a wait.
const PAUSE_PER_REQUEST: Duration = Duration::from_micros(10);

/// How often within one deadline a task is woken, to learn whether it still awaits its request.
const ROLL_CALLS: u32 = 8;

/// Finds a call among the requests, or those that it is queued behind.
#[derive(Clone, Copy)]
pub(crate) struct RunId {
    pub(super) comm: usize,
    pub(super) number: usize,
    pub(super) posting: Option<Posting>,
    ticket: Ticket,
}

/// A communicator, and a lane of it or else the number of a call that is in none.
pub(super) type Queue = (usize, Result<usize, usize>);

/// The requests that a wait is for.
#[derive(Default)]
pub(crate) struct Awaited {
    /// Those that are not over.
    pub open: Vec<RunId>,
    /// The failure of one whose sender has gone, if the wait needs them all.
    pub lost: Option<Error>,
}

/// What one wait knows of the time in which it has been stuck.
pub(crate) struct Timer {
    deadline: Deadline,
    started: Instant,
    next_review: Instant,
    /// How many calls were open at the last review, and whether only this rank could still end them.
    open: usize,
    deserted: bool,
    logged: bool,
}

/// The requests that tasks await, by number.
#[derive(Default)]
pub(super) struct Tasks {
    awaiting: BTreeMap<usize, AwaitingTask>,
    next_review: Option<Instant>,
}

struct AwaitingTask {
    id: RunId,
    work: Arc<dyn Work>,
    timer: Timer,
    woken: Instant,
}

impl Run {
    pub fn id(&self) -> RunId {
        RunId { comm: self.comm, number: self.number, posting: self.posting, ticket: self.ticket }
    }
}

impl RunId {
    /// What it has in common with the head of its queue.
    pub(super) fn queue(&self) -> Queue {
        (self.comm, self.ticket.lane.ok_or(self.number))
    }
}

impl Timer {
    pub fn new(now: Instant) -> Self {
        let deadline = Deadline::starting(now, Duration::MAX);
        Self { deadline, started: now, next_review: now, open: 0, deserted: false, logged: false }
    }
}

impl Tasks {
    pub fn forget(&mut self, number: usize) {
        self.awaiting.remove(&number);
    }
}

impl Engine {
    /// Applies the deadline of a wait, and returns when to look again. Zero asks for another attempt.
    pub fn supervise(&mut self, timer: &mut Timer, waiter: &mut dyn Waiter, now: Instant) -> Duration {
        if now < timer.next_review {
            return timer.next_review - now;
        }
        let Awaited { open, lost } = waiter.requests(self);
        let Self { core, requests, sleepers, .. } = self;
        let blockers = Blockers::of(waiter.runs(), &open, requests, core);
        // From the end of the search, which on a busy host may itself take longer than the pause.
        if !open.is_empty() {
            timer.next_review = Instant::now() + PAUSE_PER_REQUEST * open.len() as u32;
        }
        // Any call ahead of these is a blocking one, whose thread has a deadline.
        let Some(first) = blockers.all().next() else {
            *timer = Timer::new(now);
            return Duration::MAX;
        };

        let deserted = blockers.all().all(|run| run.is_deserted(core));
        let has_moved = |run: &Run| run.stuck_since().is_none_or(|since| since > timer.started);
        let moved = blockers.all().filter(|run| !requests.is_set_aside(run)).any(has_moved);
        if moved || open.len() != timer.open || deserted != timer.deserted {
            timer.deadline = Deadline::starting(now, core.timeout);
            timer.started = now;
            timer.open = open.len();
            timer.deserted = deserted;
        }
        timer.deadline.limit = match lost {
            Some(_) => AFTER_LOSS.min(core.timeout),
            None if deserted && !waiter.is_task() => core.patience_when_deserted(),
            None => core.timeout,
        };
        let Some(nap) = timer.deadline.nap_at(now) else {
            let overdue: Vec<_> = blockers.requests.iter().map(|run| run.id()).collect();
            waiter.time_out(core);
            requests.time_out(core, &overdue, lost);
            sleepers.ring();
            return Duration::ZERO;
        };

        let waited = timer.deadline.waited_at(now);
        if waited >= SLOW && !std::mem::replace(&mut timer.logged, true) {
            first.log_stall(core);
        }
        let mut next = if core.make_room() { Duration::ZERO } else { nap };
        if core.endpoint.holds_back() {
            let mut senders: BTreeSet<_> = blockers.all().flat_map(|run| run.needs(core)).collect();
            // As a last resort: any receive that is posted here may be what the others wait for.
            senders.extend((waited >= core.timeout / 2).then_some(ANY_NODE));
            if core.make_way(senders) {
                next = Duration::ZERO;
            }
        }
        // One unmatched receive speaks for all.
        match blockers.requests.iter().find(|run| requests.is_set_aside(run)).and_then(|run| run.posting) {
            Some(_) if waited < COMPARE => next.min(COMPARE - waited),
            Some(posting) => next.min(requests.check_unmatched(core, posting, timer.started, now)),
            None => next,
        }
    }

    /// Notes that a task awaits a request, which has a deadline for as long as that lasts.
    pub fn await_in_task(&mut self, id: RunId) {
        let now = Instant::now();
        if !self.requests.tasks.awaiting.contains_key(&id.number)
            && let Some(work) = self.requests.work(id)
        {
            let task = AwaitingTask { id, work, timer: Timer::new(now), woken: now };
            self.requests.tasks.awaiting.insert(id.number, task);
            self.announce();
        }
    }

    /// [`supervise`](Self::supervise) for the tasks.
    ///
    /// A task does not say when it stops awaiting a request that it keeps, as after a `select!`. So it is
    /// woken now and then, and has stopped if it does not poll again.
    pub(super) fn supervise_tasks(&mut self, now: Instant) -> Duration {
        let tasks = &mut self.requests.tasks;
        if tasks.awaiting.is_empty() {
            return Duration::MAX;
        } else if let Some(due) = tasks.next_review.filter(|&due| now < due) {
            return due - now;
        }
        tasks.next_review = Some(now + PAUSE_PER_REQUEST * tasks.awaiting.len() as u32);
        let period = self.core.timeout / ROLL_CALLS;
        let mut next = period;
        for number in Vec::from_iter(tasks.awaiting.keys().copied()) {
            let Some(mut task) = self.requests.tasks.awaiting.remove(&number) else { continue };
            if now.saturating_duration_since(task.woken) >= period {
                if !task.work.has_waker() {
                    continue;
                }
                task.woken = now;
                self.requests.wake(task.work.clone());
                next = Duration::ZERO;
            }
            next = next.min(self.supervise(&mut task.timer, &mut TaskWaiter(task.id), now));
            if !task.work.is_over() {
                self.requests.tasks.awaiting.insert(number, task);
            }
        }
        next
    }

    /// Lets the requests that a poll is for read further ahead, and returns when to do so again.
    pub(super) fn serve_poll(&mut self, waiter: &dyn Waiter, now: Instant) -> Duration {
        if !self.core.endpoint.holds_back() {
            return Duration::MAX;
        }
        let runs = self.requests.blockers(&self.core, waiter.requests(self).open.into_iter());
        let senders = runs.iter().flat_map(|run| run.needs(&mut self.core)).collect();
        self.core.make_way_slowly(senders, now)
    }

    /// Likewise for the requests that other ranks depend on, though nobody here waits for them.
    pub(super) fn serve_owed(&mut self, now: Instant) -> Duration {
        let Self { core, requests, .. } = self;
        if requests.is_empty() || !core.endpoint.holds_back() {
            return Duration::MAX;
        }
        let owed = requests.heads().filter(|run| run.plan.call.op != Op::Recv);
        let senders: BTreeSet<_> = owed.flat_map(|run| run.stuck_on(core)).collect();
        let mut next = Duration::MAX;
        for sender in senders {
            next = next.min(core.make_way_if_neglected(sender, now));
        }
        next
    }
}

/// The calls that have their turn, and that must move for a wait to end.
struct Blockers<'a> {
    blocking: [Option<&'a Run>; 2],
    requests: Vec<&'a Run>,
}

impl<'a> Blockers<'a> {
    fn of(blocking: [Option<&'a Run>; 2], open: &[RunId], requests: &'a Requests, core: &Core) -> Self {
        let queued = blocking.into_iter().flatten().filter(|run| !run.has_turn(core)).map(Run::id);
        Self {
            blocking: blocking.map(|run| run.filter(|run| run.has_turn(core))),
            requests: requests.blockers(core, open.iter().copied().chain(queued)),
        }
    }

    fn all(&self) -> impl Iterator<Item = &'a Run> {
        self.blocking.iter().flatten().chain(&self.requests).copied()
    }
}

impl Requests {
    /// The requests that have their turn, and that must move for the calls `ids` to end.
    fn blockers(&self, core: &Core, ids: impl Iterator<Item = RunId>) -> Vec<&Run> {
        let (mut runs, mut queues) = (Vec::new(), BTreeMap::new());
        for id in ids {
            match id.posting.and_then(|posting| self.unmatched.get(&posting)) {
                Some((run, _)) => runs.push(run),
                None => _ = queues.insert(id.queue(), id),
            }
        }
        let parked = queues.extract_if(.., |queue, _| self.parking.get(queue).is_some());
        runs.extend(parked.filter_map(|(queue, _)| Some(&self.parking.get(&queue)?[0].0)));
        if queues.is_empty() {
            return runs;
        }
        let running = self.heads().filter(|run| !run.withdrawn && run.has_turn(core));
        runs.extend(running.clone().filter(|run| queues.remove(&run.id().queue()).is_some()));
        if !queues.is_empty() {
            // The rest wait for calls in other lanes.
            let holds_up = |run: &Run, id: &RunId| {
                run.comm == id.comm
                    && run.number < id.number
                    && core.order(id.comm).crosses_lanes(&run.ticket)
            };
            let comms: BTreeSet<_> = queues.keys().map(|queue| queue.0).collect();
            let parked = comms.into_iter().flat_map(|index| self.parking.heads_on(index));
            let candidates = running.chain(parked).chain(self.unmatched.values().map(|(run, _)| run));
            runs.extend(candidates.filter(|run| queues.values().any(|id| holds_up(run, id))));
        }
        runs
    }

    fn is_set_aside(&self, run: &Run) -> bool {
        run.posting.is_some_and(|posting| self.unmatched.contains_key(&posting))
    }

    /// Fails the requests that are `overdue`, because of the one that was `lost` if there is any.
    fn time_out(&mut self, core: &mut Core, overdue: &[RunId], lost: Option<Error>) {
        let numbers: BTreeSet<_> = overdue.iter().map(|id| id.number).collect();
        overdue.iter().filter_map(|id| id.posting).for_each(|posting| self.take_up(posting));
        self.unpark_all();
        self.each_head(core, |core, run, _| {
            // After the first on a communicator, the others get its error.
            if !numbers.contains(&run.number) || comm(&mut core.comms, run.comm).poison.is_some() {
                return Ok(false);
            }
            Err(match lost.clone() {
                Some(lost) => run.fail(core, lost.fatal().within("another request of this wait has failed")),
                None => run.time_out(core),
            })
        });
    }

    /// [`Run::check_stall`] for an unmatched receive, whose wait has been stuck since `started`.
    fn check_unmatched(
        &mut self,
        core: &mut Core,
        posting: Posting,
        started: Instant,
        now: Instant,
    ) -> Duration {
        let Some((run, _)) = self.unmatched.get_mut(&posting) else { return Duration::MAX };
        if run.stuck_since().is_some_and(|since| since < started) {
            run.stall = None;
        }
        let number = run.number;
        run.check_stall(core, now).unwrap_or_else(|error| {
            self.take_up(posting);
            self.each_head(
                core,
                |_, run, _| if run.number == number { Err(error.clone()) } else { Ok(false) },
            );
            Duration::ZERO
        })
    }
}

struct TaskWaiter(RunId);

impl Waiter for TaskWaiter {
    fn attempt(&mut self, _: &mut Engine) -> Progress {
        Progress::Stuck
    }

    fn requests(&self, _: &Engine) -> Awaited {
        Awaited { open: vec![self.0], lost: None }
    }

    fn is_task(&self) -> bool {
        true
    }
}
