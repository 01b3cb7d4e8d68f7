//! Receiving: payloads are read in the slot where the device put them, or copied out of a window.

use std::collections::VecDeque;
use std::ops::Range;

use accl_protocol::header::{Header, Kind, WORD};
use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind;

use super::DEPTH;
use super::ffi::{Queues, ReceiveBuffers, Received, RemoteMemory};
use super::windows::Windows;
use crate::inbox::Inbox;
use crate::rdma::{BACKLOG, MAX_UNTAKEN, send_len};
use crate::route::link_error;

/// The most bytes of a write that are shown at once, which stay in the nearest cache.
const SHOWN: usize = 16 << 10;

pub(super) struct Inbound {
    pub windows: Windows,
    /// Why the link ended, which shows after everything that came before.
    pub ending: Option<LinkError>,
    kind: RankKind,
    /// [`DEPTH`] receive buffers.
    slots: ReceiveBuffers,
    /// What is left in each slot that has been filled, oldest first.
    arrived: VecDeque<Range<usize>>,
    /// What came before those: headers, and bytes that were moved to free their slots.
    inbox: Inbox,
    /// The memory that the peer writes to.
    writable: RemoteMemory,
    /// The done that follows the write that is being read, and the rest of that write.
    write: Option<(Header, Range<usize>)>,
    /// The run of that write that was last shown.
    shown: Vec<u8>,
}

impl Inbound {
    pub fn new(kind: RankKind, slots: ReceiveBuffers, writable: RemoteMemory) -> Self {
        Self {
            windows: Windows::new(writable.len()),
            ending: None,
            kind,
            slots,
            arrived: VecDeque::with_capacity(DEPTH),
            inbox: Inbox::new(WORD),
            writable,
            write: None,
            shown: vec![0; SHOWN],
        }
    }

    /// Notes that the device has filled the next slot.
    pub fn complete(&mut self, received: Received) -> Result<(), LinkError> {
        let bytes = self.slots.complete(received);
        let (start, len) = (bytes.start, bytes.len());
        let used = if self.kind == RankKind::Fpga { send_len(self.slots.get(bytes))? } else { len };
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

    pub fn payload(&mut self) -> Result<&[u8], LinkError> {
        match (&self.write, self.arrived.front()) {
            (Some((_, rest)), _) => {
                let shown = &mut self.shown[..rest.len().min(SHOWN)];
                self.writable.copy(rest.start, shown);
                Ok(shown)
            }
            _ if self.inbox.len() > 0 || self.inbox.left() == 0 => self.inbox.payload(),
            (_, Some(rest)) => Ok(self.slots.get(rest.start..rest.end.min(rest.start + self.inbox.left()))),
            _ => self.unless_ended(&[]),
        }
    }

    /// As [`Links::read`](accl_protocol::links::Links::read). A write is copied only once.
    pub fn read(&mut self, queues: &Queues, into: &mut [u8]) -> Result<usize, LinkError> {
        let len = if let Some((_, rest)) = &self.write {
            let len = rest.len().min(into.len());
            self.writable.copy(rest.start, &mut into[..len]);
            len
        } else {
            let bytes = self.payload()?;
            let len = bytes.len().min(into.len());
            into[..len].copy_from_slice(&bytes[..len]);
            len
        };
        if len > 0 {
            self.consume(queues, len);
        }
        Ok(len)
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
        rest.start += len;
        if rest.start == rest.end {
            self.arrived.pop_front();
            if let Err(error) = self.slots.post_oldest(queues) {
                self.ending.get_or_insert(link_error(error));
            }
        }
    }

    fn unless_ended<T>(&self, nothing: T) -> Result<T, LinkError> {
        self.ending.clone().map_or(Ok(nothing), Err)
    }
}
