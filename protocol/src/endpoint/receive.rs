//! Taking messages off the links: for the step that wants them, or to be held.

use super::held::{MAX_SPARE_BYTES, Pool, Slot, Want, cost};
use super::{Endpoint, MAX_HELD_BYTES, MAX_NOTICE_BYTES, Notice, Peer, is_envelope};
use crate::Node;
use crate::failure::Cause;
use crate::group::{Channel, communicator};
use crate::header::{Header, Kind};
use crate::heap;
use crate::links::{LinkError, Links};
use crate::settings::RankKind;

/// The most bytes of `tuned` collectives that are held from one link to relieve their sender.
const MAX_RELIEF_BYTES: usize = 2 << 20;

/// Each time that this much more is held, the rank checks that it has memory for as much again. Up to the
/// first time, spare buffers serve.
const HEAP_STEP: usize = MAX_SPARE_BYTES;

impl Endpoint {
    /// Finds the next payload bytes, or the empty message, that `want` takes from `from`.
    #[inline]
    pub(crate) fn pull<'a, L: Links + ?Sized>(
        &'a mut self,
        links: &'a mut L,
        from: Node,
        want: &Want,
    ) -> Result<Option<Fragment<'a, L>>, Cause> {
        let slot = self.peers[from].held.find(want);
        while slot.is_none() {
            if from == self.local || !self.load(links, from)? {
                return Ok(None);
            } else if self.peers[from].current.as_ref().is_some_and(|(header, _)| want.takes(header)) {
                break;
            } else if self.is_clogged(from, self.steps_are_bounded) || !self.hold_current(links, from)? {
                return Ok(None);
            }
        }
        Ok(Some(Fragment { peer: &mut self.peers[from], pool: &mut self.pool, links, from, slot }))
    }

    /// Holds what has arrived and should not stay in its link, and says whether there was any.
    ///
    /// An FPGA has no flow control, so its messages are always taken. Those of CPU ranks are taken
    /// to `relieve` them, when this rank cannot send, since both ends may be sending. Stream
    /// messages are always delivered, and a posted receive reads ahead as far as it may.
    /// A failure is kept for the call that needs the link.
    pub fn sweep<L: Links + ?Sized>(&mut self, links: &mut L, relieve: bool) -> bool {
        self.hold_while(links, |endpoint, from| endpoint.sweeps(from, relieve))
    }

    /// Holds up to `limit` bytes from each link, to reach the notices behind them. Like
    /// [`sweep`](Self::sweep), it says whether there was any, and may leave more for another time.
    pub fn dig<L: Links + ?Sized>(&mut self, links: &mut L, limit: usize) -> bool {
        self.hold_while(links, |endpoint, from| {
            // Sweeps stop at half the limit, and must be left some room.
            endpoint.sweeps(from, false)
                || (endpoint.peers[from].held.bytes < limit && endpoint.held_bytes() < MAX_HELD_BYTES / 4)
        })
    }

    fn hold_while<L: Links + ?Sized>(&mut self, links: &mut L, wanted: impl Fn(&Self, Node) -> bool) -> bool {
        let mut moved = false;
        for from in (0..self.local).chain(self.local + 1..self.peers.len()) {
            // A bound on the turns keeps one fast sender from occupying the caller.
            for _ in 0..256 {
                let known = self.peers[from].failed[0].is_some();
                let between_messages = self.peers[from].current.is_none();
                let loaded = self.load(links, from);
                self.news |= between_messages && loaded == Ok(true);
                match loaded {
                    Ok(true) if wanted(self, from) => match self.hold_current(links, from) {
                        Ok(true) => moved = true,
                        Err(limit @ Cause::Link(LinkError::Limit(_))) => {
                            self.peers[from].fail(limit);
                            moved = true;
                        }
                        _ => break,
                    },
                    Err(_) if !known => moved = true,
                    _ => break,
                }
            }
        }
        moved
    }

    /// Whether [`sweep`](Self::sweep) would take more from `from`.
    pub fn sweeps(&self, from: Node, relieve: bool) -> bool {
        let peer = &self.peers[from];
        match &peer.current {
            _ if from == self.local || peer.failed[0].is_some() => false,
            None => true,
            Some((header, _)) if self.is_orphan(header) => true,
            Some(_) if self.mail.seeks(from) && self.may_pass(from) => true,
            Some(_) if self.held_bytes() >= MAX_HELD_BYTES / 2 => false,
            Some((header, _)) if header.stream.is_some() || peer.kind == RankKind::Fpga => true,
            Some((header, _)) if header.kind == Kind::Notice => true,
            Some(_) if self.is_short_of_memory() => false,
            Some((header, _)) if Channel::Collective.carries(header) => {
                relieve && peer.held.bytes < MAX_RELIEF_BYTES
            }
            Some(_) => relieve,
        }
    }

    /// Makes sure that `from` has a current message, if one has arrived.
    #[inline]
    pub(super) fn load<L: Links + ?Sized>(&mut self, links: &mut L, from: Node) -> Result<bool, Cause> {
        let peer = &mut self.peers[from];
        if let Some(cause) = &peer.failed[0] {
            return Err(cause.clone());
        } else if peer.current.is_some() {
            return Ok(true);
        }
        match links.header(from) {
            Ok(None) => Ok(false),
            Ok(Some(header)) if header.kind == Kind::Eager && peer.kind == RankKind::Cpu => {
                if is_envelope(&header) {
                    self.mail.arrive(from, &header);
                    self.news = true;
                }
                peer.current = Some((header, 0));
                self.journal.note(self.journal.time(), from, false, &header);
                Ok(true)
            }
            Ok(Some(mut header)) => {
                if peer.kind == RankKind::Fpga {
                    header.stamp = Default::default();
                }
                if header.kind != Kind::Notice {
                    self.journal.note(self.journal.time(), from, false, &header);
                }
                peer.admit(header).map(|()| true).map_err(|cause| peer.fail(cause))
            }
            Err(error) => Err(peer.fail(error.into())),
        }
        .inspect_err(|_| self.ended += 1)
    }

    /// Holds what has arrived of the current message from `from`, and says whether anything had.
    #[cold]
    pub(super) fn hold_current<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        from: Node,
    ) -> Result<bool, Cause> {
        self.hold_arrived(links, from).inspect_err(|_| self.ended += 1)
    }

    fn hold_arrived<L: Links + ?Sized>(&mut self, links: &mut L, from: Node) -> Result<bool, Cause> {
        let Some((header, offset)) = self.peers[from].current else { return Ok(false) };
        let mut len = 0;
        if header.payload_len() == 0 {
            self.hold(from, &header, 0, &[])?;
        } else {
            let bytes = links.payload(from).map_err(|error| self.peers[from].fail(error.into()))?;
            // A link may lend far more at once than should be held.
            let bytes = &bytes[..bytes.len().min(HEAP_STEP / 2)];
            len = bytes.len();
            if len == 0 {
                return Ok(false);
            }
            self.hold(from, &header, offset, bytes)?;
            links.consume(from, len).map_err(|error| self.peers[from].fail(error.into()))?;
        }
        self.peers[from].advance(len);
        Ok(true)
    }

    pub(super) fn hold(
        &mut self,
        from: Node,
        header: &Header,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Cause> {
        if self.is_orphan(header) {
            self.discard(header);
            return Ok(());
        } else if self.held_bytes() + cost(bytes) > self.held_limit() {
            return Err(Cause::Full { limit: self.held_limit() });
        } else if self.held_bytes() < self.usual_limit / 4 {
            self.extra_room = 0;
        }
        if self.held_bytes() % HEAP_STEP + cost(bytes) >= HEAP_STEP {
            self.check_heap(cost(bytes))?;
        }
        self.news = true;
        let peer = &mut self.peers[from];
        if header.stream.is_none() && header.kind != Kind::Notice {
            let context = communicator(header.stamp.context.get());
            if self.notes_arrivals && self.arrivals.last() != Some(&context) {
                self.arrivals.push(context);
            }
            return Ok(peer.held.push(&mut self.pool, header, offset, bytes)?);
        }
        if offset == 0 {
            peer.partial = self.streams.buffer(header.payload_len());
        }
        heap::reserve(&mut peer.partial, offset + bytes.len())?;
        peer.partial.extend_from_slice(bytes);
        self.pool.held += bytes.len();
        if offset + bytes.len() == header.payload_len() {
            let whole = std::mem::take(&mut peer.partial);
            self.pool.held -= whole.len();
            if let Some(id) = header.stream {
                self.streams.push(id, from, whole);
            } else {
                self.pool.held += cost(&whole);
                self.notices.arrived.push_back(Notice { node: from, stamp: header.stamp, text: whole });
            }
        }
        Ok(())
    }

    /// Whether no more is held to relieve senders, since the program needs the memory that is left.
    pub fn is_short_of_memory(&self) -> bool {
        self.pool.ceiling.is_some_and(|ceiling| self.held_bytes() >= ceiling)
    }

    /// Fails if `len` more bytes cannot be held. Relief stops sooner, at half of the memory that was free.
    #[cold]
    fn check_heap(&mut self, len: usize) -> Result<(), LinkError> {
        let held = self.held_bytes();
        let is_short = heap::check_room(held + len + 2 * HEAP_STEP).is_err();
        self.pool.ceiling = is_short.then_some(held + len);
        // What is left must do for reporting the failure.
        if is_short { heap::check_room(len + HEAP_STEP / 4) } else { Ok(()) }
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.pool.held + self.streams.cost()
    }
}

impl Peer {
    /// Makes `header` the current message, if this peer may send it.
    fn admit(&mut self, mut header: Header) -> Result<(), Cause> {
        let (address, len) = (header.address, header.payload_len());
        let inside =
            |window: &std::ops::Range<u64>| window.contains(&address) && len as u64 <= window.end - address;
        match header.kind {
            Kind::Write if !self.windows.iter().any(inside) => {
                return Err(Cause::StrayWrite { address, len });
            }
            Kind::Notice if self.kind == RankKind::Fpga || len > MAX_NOTICE_BYTES => {
                let what = format!(
                    "a notice of {len} bytes; only CPU ranks send those, of up to {MAX_NOTICE_BYTES}"
                );
                return Err(LinkError::Malformed(what).into());
            }
            Kind::Hello => return Err(LinkError::Malformed("a greeting after start-up".into()).into()),
            Kind::Eager if len > self.max_payload => return Err(Cause::Unordered { len }),
            Kind::Eager => {}
            _ => header.stream = None,
        }
        self.current = Some((header, 0));
        Ok(())
    }

    #[inline]
    fn advance(&mut self, len: usize) {
        if let Some((header, offset)) = &mut self.current {
            *offset += len;
            if *offset == header.payload_len() {
                self.current = None;
            }
        }
    }

    #[cold]
    fn fail(&mut self, cause: Cause) -> Cause {
        self.failed[0].insert(cause).clone()
    }
}

/// The next bytes of a wanted message, whether held or still in the link.
pub(crate) struct Fragment<'a, L: ?Sized> {
    peer: &'a mut Peer,
    pool: &'a mut Pool,
    links: &'a mut L,
    from: Node,
    slot: Option<Slot>,
}

impl<L: Links + ?Sized> Fragment<'_, L> {
    /// The message's header, and how much of its payload was taken before.
    #[inline]
    pub fn position(&self) -> (&Header, usize) {
        match self.slot {
            Some(slot) => {
                let piece = self.peer.held.piece(slot);
                (&piece.header, piece.offset)
            }
            None => {
                let (header, offset) = self.peer.current.as_ref().expect("a fragment is held or current");
                (header, *offset)
            }
        }
    }

    /// Uses up a message that has no payload.
    #[inline]
    pub fn dismiss(self) {
        self.advance(0);
    }

    /// Moves what has arrived to `into`, which is as long as the rest of the payload.
    #[inline]
    pub fn read(self, into: &mut [u8]) -> Result<usize, Cause> {
        if self.slot.is_some() {
            return self.visit(|bytes| into[..bytes.len()].copy_from_slice(bytes));
        }
        let len = self.links.read(self.from, into).map_err(|error| self.peer.fail(error.into()))?;
        self.advance(len);
        Ok(len)
    }

    /// Shows `visit` what has arrived, and uses that up.
    #[inline]
    pub fn visit(self, visit: impl FnOnce(&[u8])) -> Result<usize, Cause> {
        let bytes = match self.slot {
            Some(slot) => &self.peer.held.piece(slot).bytes,
            None => self.links.payload(self.from).map_err(|error| self.peer.fail(error.into()))?,
        };
        let len = bytes.len();
        if len > 0 {
            visit(bytes);
            if self.slot.is_none() {
                self.links.consume(self.from, len).map_err(|error| self.peer.fail(error.into()))?;
            }
            self.advance(len);
        }
        Ok(len)
    }

    #[inline]
    fn advance(self, len: usize) {
        match self.slot {
            Some(slot) => self.peer.held.remove(self.pool, slot),
            None => self.peer.advance(len),
        }
    }
}
