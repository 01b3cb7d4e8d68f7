//! Reading the links for a receive or a probe that has found no message yet (X7).

use super::held::Want;
use super::mail::{ANY_NODE, Envelope, Pattern, Posting};
use super::{Endpoint, MAX_HELD_BYTES};
use crate::Node;
use crate::failure::Cause;
use crate::group::Channel;
use crate::header::{Header, Kind};
use crate::links::Links;

/// The most pieces that one search holds, so that a fast sender does not occupy the caller.
const TURNS: usize = 64;

/// How much of one link is held for requests and probes, until a wait [widens](Endpoint::widen) that (X5).
const READ_AHEAD: usize = 8 << 20;

/// A search stops this far below the limit, which leaves room for the calls that are under way.
const RESERVE: usize = 16 << 20;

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
        self.search(links, from, posting.is_told(), |endpoint| endpoint.envelope(posting))
    }

    /// Notes that a probe `starts` or stops waiting for `from`, which may be any node. Meanwhile
    /// [`sweep`](Self::sweep) reads ahead for it.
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
        self.search(links, from, true, |endpoint| endpoint.mail.peek(pattern))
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
                    || !self.may_pass(from)
                    || self.hold_current(links, from) != Ok(true)
                {
                    break;
                }
                moved = true;
            }
        }
        moved
    }

    /// Whether a request or a probe has read as far ahead as it may on some link.
    pub fn holds_back(&self) -> bool {
        (0..self.peers.len()).any(|from| self.holds_back_from(from))
    }

    /// Doubles how far they may read on the link from `from`, which may be any node, if they have got that
    /// far. Says whether they had.
    pub fn widen(&mut self, from: Node) -> bool {
        let mut widened = false;
        for node in (0..self.peers.len()).filter(|&node| from == node || from == ANY_NODE) {
            if self.holds_back_from(node) {
                let held = &mut self.peers[node].held;
                held.allowance = 2 * held.bytes.max(READ_AHEAD);
                widened = true;
            }
        }
        widened
    }

    /// Whether so much is held that no search goes on.
    pub fn is_full(&self) -> bool {
        self.held_bytes() + RESERVE >= self.held_limit()
    }

    /// The most bytes that may be held at present.
    pub fn held_limit(&self) -> usize {
        self.usual_limit + self.extra_room
    }

    /// Puts `bytes` in the place of [`MAX_HELD_BYTES`] as that limit, so that a test can reach it.
    #[doc(hidden)]
    pub fn set_usual_limit(&mut self, bytes: usize) {
        self.usual_limit = bytes;
    }

    /// Raises that limit by a step, if as much as it allows would still be left of the `free` bytes of memory.
    /// Says whether it did. The limit falls back once most of what is held has been taken.
    pub fn raise_held_limit(&mut self, free: usize) -> bool {
        let step = self.usual_limit / 4;
        let fits = free.saturating_sub(step) >= self.held_limit() + step;
        if fits {
            self.extra_room += step;
        }
        fits
    }

    /// Has the steps that are tried from now on read past sends only as far as a posted receive would, or not.
    /// That suits requests, which the program may not need for a long time.
    #[inline]
    pub fn bound_steps(&mut self, bounded: bool) {
        self.steps_are_bounded = bounded;
    }

    /// Whether a step, which may be `bounded`, must leave the link from `from` at a send that no receive has got.
    pub fn is_clogged(&self, from: Node, bounded: bool) -> bool {
        let is_send =
            |(header, _): &(Header, usize)| Channel::Matched.carries(header) && !self.is_orphan(header);
        (self.is_full() || (bounded && !self.may_pass(from)))
            && self.mail.reading[from] == 0
            && self.peers[from].current.as_ref().is_some_and(is_send)
    }

    /// A count that grows whenever the program takes some of what is held from `from`.
    pub fn taken_from(&self, from: Node) -> u64 {
        self.peers[from].held.taken
    }

    /// [`holds_back`](Self::holds_back) for the link from `from`.
    pub fn holds_back_from(&self, from: Node) -> bool {
        let stops_search =
            self.mail.seeks(from) && self.peers[from].current.is_some() && !self.may_pass(from);
        (stops_search || self.is_clogged(from, true)) && !self.is_full()
    }

    /// Whether a request or a probe may hold more from `from`.
    pub(super) fn may_pass(&self, from: Node) -> bool {
        let held = &self.peers[from].held;
        match held.allowance {
            0 if self.is_short_of_memory() => false,
            0 => held.bytes < READ_AHEAD && self.held_bytes() < MAX_HELD_BYTES / 2,
            allowance => held.bytes < allowance && !self.is_full(),
        }
    }

    /// A search that is `bounded` holds only what [`may_pass`](Self::may_pass) allows.
    #[inline]
    fn search<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        from: Node,
        bounded: bool,
        found: impl Fn(&mut Self) -> Option<Envelope>,
    ) -> Result<Option<Envelope>, Cause> {
        for _ in 0..TURNS {
            if let Some(envelope) = found(self) {
                return Ok(Some(envelope));
            } else if from == self.local || !self.load(links, from)? {
                break;
            } else if let Some(envelope) = found(self) {
                return Ok(Some(envelope));
            } else if self.is_full()
                || (bounded && !self.may_pass(from))
                || !self.hold_current(links, from)?
            {
                break;
            }
        }
        Ok(None)
    }
}
