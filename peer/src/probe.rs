//! Looking at a message without receiving it.

use std::time::{Duration, Instant};

use accl_protocol::call::{ANY_SOURCE, InvalidCall};
use accl_protocol::group::Status;
use accl_protocol::machine::Progress;
use accl_protocol::{Node, Rank};
use accl_transports::Deadline;

use crate::engine::{Core, Engine, Patience, Waiter};
use crate::{Communicator, Error, ErrorKind, Result};

impl Communicator {
    /// Waits for a send that a receive from `source` with `tag` would take, and describes it.
    ///
    /// `source` may be [`ANY_SOURCE`], and `tag` [`TAG_ANY`](crate::TAG_ANY). Under the firmware's rule it
    /// sees only the next eager message, which may be the first piece of a longer send, or part of
    /// a collective. A probe that fails poisons nothing.
    pub fn probe(&self, source: Rank, tag: u32) -> Result<Status> {
        self.shared().check_process()?;
        let limit = self.shared().engine.lock().core.timeout;
        let found = self.look_for(source, tag, limit, false)?;
        found.ok_or_else(|| {
            self.probing(source, Error::new(ErrorKind::TimedOut, format!("timed out after {limit:?}")))
        })
    }

    /// As [`probe`](Self::probe), but returns at once.
    pub fn try_probe(&self, source: Rank, tag: u32) -> Result<Option<Status>> {
        self.probe_for(source, tag, Duration::ZERO)
    }

    /// As [`probe`](Self::probe), but waits at most about `limit`.
    pub fn probe_for(&self, source: Rank, tag: u32, limit: Duration) -> Result<Option<Status>> {
        self.look_for(source, tag, limit, true)
    }

    fn look_for(&self, source: Rank, tag: u32, limit: Duration, polls: bool) -> Result<Option<Status>> {
        if source != ANY_SOURCE && source >= self.size() {
            let invalid = InvalidCall::NoSuchRank { rank: source, size: self.size() };
            return Err(self.probing(source, Error::new(ErrorKind::Invalid, invalid)));
        }
        let shared = self.shared();
        shared.check_process()?;
        let mut engine = shared.engine.lock();
        let from = engine.core.group(self.index()).pattern(source, tag).from;
        let mut probe = Probe {
            comm: self.index(),
            source,
            tag,
            from: Some(from),
            polls,
            deserted: None,
            outcome: Ok(None),
        };
        engine.core.endpoint.note_probe(from, true);
        shared.wait(&mut engine, Patience::Within(limit), &mut probe);
        shared.check_process()?;
        probe.interrupt(&mut engine.core);
        if probe.deserted.is_some() && matches!(probe.outcome, Ok(None)) {
            probe.outcome = Err(Error::deserted());
        }
        probe.outcome.map_err(|error| self.probing(source, error))
    }

    fn probing(&self, source: Rank, error: Error) -> Error {
        let from = if source == ANY_SOURCE { "any rank".into() } else { format!("rank {source}") };
        error.within(format_args!("rank {}: probe for a message from {from}", self.rank()))
    }
}

struct Probe {
    comm: usize,
    source: Rank,
    tag: u32,
    /// The node of `source`, for as long as the endpoint reads ahead for this probe.
    from: Option<Node>,
    /// Whether its limit is the program's own, and so no failure.
    polls: bool,
    /// Runs once every other rank has closed.
    deserted: Option<Deadline>,
    outcome: Result<Option<Status>>,
}

impl Waiter for Probe {
    fn attempt(&mut self, engine: &mut Engine) -> Progress {
        if let Ok(None) = self.outcome {
            self.outcome = engine.core.search(self.comm, self.source, |ports, from| {
                ports.group.probe(ports.endpoint, ports.links, (from, self.source), self.tag)
            });
        }
        if let Ok(None) = self.outcome { Progress::Stuck } else { Progress::Done }
    }

    fn check_deadline(&mut self, core: &mut Core, now: Instant) -> Duration {
        let (Ok(None), Some(from)) = (&self.outcome, self.from) else { return Duration::MAX };
        if !self.polls && core.make_room() {
            return Duration::ZERO;
        } else if core.endpoint.holds_back() {
            if self.polls {
                return core.make_way_slowly([from].into(), now);
            } else if core.make_way([from].into()) {
                return Duration::ZERO;
            }
        }
        if self.polls || self.source != ANY_SOURCE || !core.is_deserted(self.comm) {
            return Duration::MAX;
        }
        let deadline =
            self.deserted.get_or_insert_with(|| Deadline::starting(now, core.patience_when_deserted()));
        deadline.nap_at(now).unwrap_or_else(|| {
            self.outcome = Err(Error::deserted());
            Duration::ZERO
        })
    }

    fn interrupt(&mut self, core: &mut Core) {
        if let Some(from) = self.from.take() {
            core.endpoint.note_probe(from, false);
        }
    }
}
