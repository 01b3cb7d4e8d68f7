//! Receiving: payloads are read where the device put them, in a slot or in a window.

use std::collections::VecDeque;
use std::ops::Range;

use accl_protocol::header::{Header, Kind, WORD};
use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind;

use super::DEPTH;
use super::ffi::{Memory, Queues};
use super::windows::Windows;
use crate::inbox::Inbox;
use crate::rdma::{BACKLOG, MAX_UNTAKEN, send_len};
use crate::route::link_error;

pub(super) struct Inbound {
    pub windows: Windows,
    /// Why the link ended, which shows after everything that came before.
    pub ending: Option<LinkError>,
    /// The id of its requests.
    id: u64,
    kind: RankKind,
    /// [`DEPTH`] receive buffers, which the device fills in turn.
    slots: Memory,
    next_slot: usize,
    /// What is left in each slot that has been filled, oldest first.
    arrived: VecDeque<Range<usize>>,
    /// What came before those: headers, and bytes that were moved to free their slots.
    inbox: Inbox,
    /// The memory that the peer writes to.
    writable: Memory,
    /// The done that follows the write that is being read, and the rest of that write.
    write: Option<(Header, Range<usize>)>,
}

impl Inbound {
    pub fn new(
        id: u64,
        kind: RankKind,
        mut slots: Memory,
        writable: Memory,
        queues: &Queues,
    ) -> std::io::Result<Self> {
        let size = slots.len() / DEPTH;
        (0..DEPTH).try_for_each(|slot| queues.receive(id, slots.piece(slot * size..(slot + 1) * size)))?;
        Ok(Self {
            windows: Windows::new(writable.len()),
            ending: None,
            id,
            kind,
            slots,
            next_slot: 0,
            arrived: VecDeque::with_capacity(DEPTH),
            inbox: Inbox::new(WORD),
            writable,
            write: None,
        })
    }

    /// Notes that the device has put `len` bytes in the next slot.
    pub fn complete(&mut self, len: usize) -> Result<(), LinkError> {
        let start = self.next_slot * (self.slots.len() / DEPTH);
        self.next_slot = (self.next_slot + 1) % DEPTH;
        let used =
            if self.kind == RankKind::Fpga { send_len(self.slots.get(start..start + len))? } else { len };
        if !(1..=len).contains(&used) {
            return Err(LinkError::Malformed(format!("a SEND of {len} bytes lacks some of its message")));
        }
        self.arrived.push_back(start..start + used);
        Ok(())
    }

    /// Whether the next header or run of payload, or else the link's end, can be taken now.
    #[inline]
    pub fn ready(&self) -> bool {
        self.write.is_some() || self.inbox.has_next() || !self.arrived.is_empty() || self.ending.is_some()
    }

    pub fn header(&mut self, queues: &Queues) -> Result<Option<Header>, LinkError> {
        if let Some((done, _)) = self.write.take() {
            self.windows.release(done.address);
            return Ok(Some(done));
        }
        while self.inbox.len() < WORD && self.shift(queues, WORD - self.inbox.len()) {}
        let Some(header) = self.inbox.header()? else { return self.unless_ended(None) };
        let written = if header.kind == Kind::Done { self.windows.written(&header)? } else { None };
        let Some((address, bytes)) = written else { return Ok(Some(header)) };
        // The device says nothing of a WRITE, but has finished it before the done that follows.
        self.write = Some((Header { address, ..header }, bytes));
        Ok(Some(Header { kind: Kind::Write, count: header.count, address, ..Header::default() }))
    }

    pub fn payload(&self) -> Result<&[u8], LinkError> {
        match (&self.write, self.arrived.front()) {
            (Some((_, rest)), _) => Ok(self.writable.get(rest.clone())),
            _ if self.inbox.len() > 0 || self.inbox.left() == 0 => self.inbox.payload(),
            (_, Some(rest)) => Ok(self.slots.get(rest.start..rest.end.min(rest.start + self.inbox.left()))),
            _ => self.unless_ended(&[]),
        }
    }

    pub fn consume(&mut self, queues: &Queues, len: usize) {
        if let Some((_, rest)) = &mut self.write {
            rest.start += len;
        } else if self.inbox.len() > 0 {
            self.inbox.consume(len);
        } else {
            self.inbox.bypassed(len);
            self.advance(queues, len);
        }
    }

    /// Frees slots that the caller is slow to read, so that the peer can go on. An FPGA cannot wait.
    pub fn relieve(&mut self, queues: &Queues) {
        let (kept, limit) = if self.kind == RankKind::Fpga { (0, MAX_UNTAKEN) } else { (DEPTH / 2, BACKLOG) };
        while self.arrived.len() > kept && self.inbox.len() < limit {
            self.shift(queues, usize::MAX);
        }
    }

    /// Forgets what has arrived, when nobody will ask for it.
    pub fn discard(&mut self, queues: &Queues) {
        while let Some(rest) = self.arrived.front() {
            self.advance(queues, rest.len());
        }
        self.inbox.discard();
    }

    /// Moves at most `limit` bytes from the oldest slot to the inbox. False if there is none.
    fn shift(&mut self, queues: &Queues, limit: usize) -> bool {
        let Some(rest) = self.arrived.front() else { return false };
        let len = rest.len().min(limit);
        self.inbox.push(self.slots.get(rest.start..rest.start + len));
        self.advance(queues, len);
        true
    }

    /// Uses up `len` bytes of the oldest slot, and gives it back to the device if that was all.
    fn advance(&mut self, queues: &Queues, len: usize) {
        let Some(rest) = self.arrived.front_mut() else { return };
        let size = self.slots.len() / DEPTH;
        let start = rest.start / size * size;
        rest.start += len;
        if rest.start == rest.end {
            self.arrived.pop_front();
            if let Err(error) = queues.receive(self.id, self.slots.piece(start..start + size)) {
                self.ending.get_or_insert(link_error(error));
            }
        }
    }

    fn unless_ended<T>(&self, nothing: T) -> Result<T, LinkError> {
        self.ending.clone().map_or(Ok(nothing), Err)
    }
}
