//! The calls that own their buffers, which any thread advances.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::call::Op;
use accl_protocol::machine::{Buffers, Progress};

use super::{Core, Engine, Run, Waiter};
use crate::{Error, Result};

/// The buffers of a request, and where its outcome goes.
pub(crate) trait Work: Send + Sync {
    fn with_buffers(&self, advance: &mut dyn FnMut(Buffers<'_>));

    fn finish(&self, outcome: Result<()>);
}

/// The requests that are not over, in a queue for each lane that has any. Only heads can run.
#[derive(Default)]
pub(super) struct Requests {
    lanes: Vec<VecDeque<(Run, Arc<dyn Work>)>>,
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
                    over => work.finish(over.map(drop)),
                }
            }
        }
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
                if let (Err(error), 1) = (&outcome, Arc::strong_count(work)) {
                    tracing::warn!("a request failed after it was dropped: {error}");
                    self.unseen.get_or_insert_with(|| error.clone());
                }
                work.finish(outcome);
                lane.pop_front();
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

fn advance(run: &mut Run, work: &dyn Work, core: &mut Core) -> Result<Progress> {
    let mut progress = Ok(Progress::Stuck);
    work.with_buffers(&mut |buffers| progress = run.advance(core, buffers));
    progress
}
