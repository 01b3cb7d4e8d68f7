//! Reading the links for a receive or a probe that has found no message yet (X7).

use super::Endpoint;
use super::held::Want;
use super::mail::{Envelope, Pattern, Posting};
use crate::Node;
use crate::failure::Cause;
use crate::group::Channel;
use crate::header::{Header, Kind};
use crate::links::Links;

/// The most pieces that one search holds, so that a fast sender does not occupy the caller.
const TURNS: usize = 64;

impl Endpoint {
    /// Posts a receive. With `tell`, [`next_match`](Self::next_match) reports a match that comes later.
    #[inline]
    pub fn post(&mut self, pattern: Pattern, tell: bool) -> Posting {
        self.mail.post(pattern, tell)
    }

    /// The send that a posted receive has got.
    #[inline]
    pub fn envelope(&self, posting: Posting) -> Option<Envelope> {
        self.mail.envelope(posting)
    }

    /// Ends a posted receive, matched or not.
    #[inline]
    pub fn end_receive(&mut self, posting: Posting) {
        self.mail.end(posting);
    }

    /// A receive that asked to be told of its match, and has one.
    pub fn next_match(&mut self) -> Option<Posting> {
        self.mail.fresh.pop()
    }

    /// Reads from `from` until `posting` has a match or nothing more has arrived.
    #[inline]
    pub fn seek<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        from: Node,
        posting: Posting,
    ) -> Result<Option<Envelope>, Cause> {
        self.search(links, from, |endpoint| endpoint.envelope(posting))
    }

    /// Notes that a probe `starts` or stops waiting for `from`, which may be any node. Meanwhile
    /// [`sweep`](Self::sweep) lets nothing stay in its way.
    pub fn note_probe(&mut self, from: Node, starts: bool) {
        let seekers = self.mail.seekers(from);
        *seekers = if starts { *seekers + 1 } else { *seekers - 1 };
    }

    /// Reads from `from` until a send that fits `pattern` waits, or nothing more has arrived.
    pub fn probe<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        from: Node,
        pattern: &Pattern,
    ) -> Result<Option<Envelope>, Cause> {
        self.search(links, from, |endpoint| endpoint.mail.peek(pattern))
    }

    /// The header of the next eager message that the firmware's rule would take from `from`: the one
    /// on `channel`, with the sequence number `key` if that is given.
    pub(crate) fn next_eager<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        from: Node,
        channel: u64,
        key: Option<u64>,
    ) -> Result<Option<Header>, Cause> {
        let want = Want { kind: Kind::Eager, channel, serial: 0, key };
        Ok(self.pull(links, from, &want)?.map(|fragment| *fragment.position().0))
    }

    /// Looks for sends on the links that posted receives await, and says whether anything moved.
    ///
    /// What another call is about to read is left in the link. If it stays there,
    /// [`sweep`](Self::sweep) gets past it.
    pub fn seek_all<L: Links + ?Sized>(&mut self, links: &mut L) -> bool {
        let mut moved = false;
        for from in (0..self.local).chain(self.local + 1..self.peers.len()) {
            for _ in 0..TURNS {
                let idle = |endpoint: &Self| endpoint.mail.seeks(from) && endpoint.mail.reading[from] == 0;
                let unclaimed = idle(self) && self.load(links, from) == Ok(true) && idle(self);
                let current = self.peers[from].current.as_ref().filter(|_| unclaimed);
                if !current.is_some_and(|(header, _)| Channel::Matched.carries(header))
                    || self.hold_current(links, from) != Ok(true)
                {
                    break;
                }
                moved = true;
            }
        }
        moved
    }

    #[inline]
    fn search<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        from: Node,
        found: impl Fn(&mut Self) -> Option<Envelope>,
    ) -> Result<Option<Envelope>, Cause> {
        for _ in 0..TURNS {
            if let Some(envelope) = found(self) {
                return Ok(Some(envelope));
            } else if from == self.local || !self.load(links, from)? {
                break;
            } else if let Some(envelope) = found(self) {
                return Ok(Some(envelope));
            } else if !self.hold_current(links, from)? {
                break;
            }
        }
        Ok(None)
    }
}
