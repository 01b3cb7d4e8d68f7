//! Looking at a message without receiving it.

use std::time::Duration;

use accl_protocol::Rank;
use accl_protocol::call::{ANY_SOURCE, InvalidCall};
use accl_protocol::group::Status;
use accl_protocol::machine::Progress;

use crate::engine::{Engine, Patience, Waiter};
use crate::{Communicator, Error, ErrorKind, Result};

impl Communicator {
    /// Waits for a send that a receive from `source` with `tag` would take, and describes it.
    ///
    /// `source` may be [`ANY_SOURCE`], and `tag` [`TAG_ANY`](crate::TAG_ANY). Under the firmware's rule it
    /// sees only the next eager message, which may be the first piece of a longer send, or part of
    /// a collective. A probe that fails poisons nothing.
    pub fn probe(&self, source: Rank, tag: u32) -> Result<Status> {
        let limit = self.shared().engine.lock().core.timeout;
        let found = self.probe_for(source, tag, limit)?;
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
        if source != ANY_SOURCE && source >= self.size() {
            let invalid = InvalidCall::NoSuchRank { rank: source, size: self.size() };
            return Err(self.probing(source, Error::new(ErrorKind::Invalid, invalid)));
        }
        let (shared, mut probe) =
            (self.shared(), Probe { comm: self.index(), source, tag, outcome: Ok(None) });
        let mut engine = shared.engine.lock();
        let from = engine.core.group(self.index()).pattern(source, tag).from;
        engine.core.endpoint.note_probe(from, true);
        shared.wait(&mut engine, Patience::Within(limit), &mut probe);
        engine.core.endpoint.note_probe(from, false);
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
}
