//! Messages that came before their call, and how a step picks among them (M1, M4, M5, X5).

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;
use std::ops::RangeInclusive;

use crate::failure::tag;
use crate::group::Channel;
use crate::header::{Header, Kind, WORD};
use crate::heap;
use crate::links::LinkError;

/// Spare buffers are kept for reuse up to this many bytes in all.
pub(super) const MAX_SPARE_BYTES: usize = 8 << 20;

/// A description counts no more messages than this, since every call that is stuck asks for one.
const MAX_COUNTED: usize = 1000;

/// The messages that a step can use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Want {
    pub kind: Kind,
    /// See [`channel`].
    pub channel: u64,
    /// On the matched channel, the number of the send. Otherwise 0.
    pub serial: u32,
    /// If set, messages with another [`key`] are passed over.
    pub key: Option<u64>,
}

impl Want {
    #[inline]
    pub(super) fn takes(&self, header: &Header) -> bool {
        header.stream.is_none()
            && flow(header) == (self.channel, self.kind as u8, self.serial)
            && self.key.is_none_or(|wanted| key(header) == wanted)
    }

    /// The channel of an FPGA's messages, given its rank in the communicator.
    #[inline]
    pub fn fpga_channel(rank: u32) -> u64 {
        u64::from(rank) << 3
    }
}

/// Tells a link's communicators apart: by the stamp from a CPU rank, by `src` from an FPGA. A
/// write has no header on an RDMA link, so writes are found by address alone.
#[inline]
fn channel(header: &Header) -> u64 {
    match header.stamp.context.get() {
        _ if header.kind == Kind::Write => 0,
        0 => Want::fpga_channel(header.src),
        context => context,
    }
}

/// The messages that are taken in the order that they came: those of a kind and channel, or on the
/// matched channel those of one send.
type Flow = (u64, u8, u32);

/// The flows of all channels of the communicator with `context`.
fn flows_on(context: u64) -> RangeInclusive<Flow> {
    (context, 0, 0)..=(context | 3, u8::MAX, u32::MAX)
}

#[inline]
fn flow(header: &Header) -> Flow {
    (
        channel(header),
        header.kind as u8,
        if Channel::Matched.carries(header) { header.stamp.serial.get() } else { 0 },
    )
}

/// What tells apart the messages of one kind on one channel.
#[inline]
fn key(header: &Header) -> u64 {
    match header.kind {
        Kind::Eager => header.seqn.into(),
        Kind::Offer => header.tag.into(),
        _ => header.address,
    }
}

/// A run of one message's payload.
#[derive(Debug)]
pub(super) struct Piece {
    pub header: Header,
    /// Where in the payload `bytes` starts.
    pub offset: usize,
    pub bytes: Vec<u8>,
}

/// The pieces held from one link, in a queue for each flow that has any.
#[derive(Debug, Default)]
pub(super) struct Held {
    queues: Vec<VecDeque<Piece>>,
    /// Where each flow's queue is.
    flows: BTreeMap<Flow, usize>,
    /// The empty queues.
    free: Vec<usize>,
    /// Their [`cost`].
    pub bytes: usize,
    /// The cost up to which a wait has let posted receives add to them, until one is taken.
    pub allowance: usize,
    /// How many have been taken.
    pub taken: u64,
}

/// Where a piece is in a [`Held`].
#[derive(Clone, Copy)]
pub(super) struct Slot(usize, usize);

impl Held {
    #[inline]
    pub fn find(&self, want: &Want) -> Option<Slot> {
        if self.bytes == 0 {
            return None;
        }
        let queue = *self.flows.get(&(want.channel, want.kind as u8, want.serial))?;
        Some(Slot(queue, self.queues[queue].iter().position(|piece| want.takes(&piece.header))?))
    }

    pub fn piece(&self, Slot(queue, index): Slot) -> &Piece {
        &self.queues[queue][index]
    }

    pub fn push(
        &mut self,
        pool: &mut Pool,
        header: &Header,
        offset: usize,
        payload: &[u8],
    ) -> Result<(), LinkError> {
        let mut bytes = pool.take();
        heap::reserve(&mut bytes, payload.len())?;
        bytes.extend_from_slice(payload);
        let queue = *self.flows.entry(flow(header)).or_insert_with(|| {
            self.free.pop().unwrap_or_else(|| {
                self.queues.push(VecDeque::with_capacity(1));
                self.queues.len() - 1
            })
        });
        self.bytes += cost(payload);
        pool.held += cost(payload);
        self.queues[queue].push_back(Piece { header: *header, offset, bytes });
        Ok(())
    }

    pub fn remove(&mut self, pool: &mut Pool, Slot(queue, index): Slot) {
        if let Some(piece) = self.queues[queue].remove(index) {
            self.bytes -= cost(&piece.bytes);
            self.allowance = 0;
            self.taken += 1;
            pool.held -= cost(&piece.bytes);
            if self.queues[queue].is_empty() {
                self.flows.remove(&flow(&piece.header));
                self.free.push(queue);
            }
            pool.give(piece.bytes);
        }
    }

    /// Removes every piece of the communicator with `context`.
    pub fn discard(&mut self, pool: &mut Pool, context: u64) {
        while let Some((_, &queue)) = self.flows.range(flows_on(context)).next() {
            self.remove(pool, Slot(queue, 0));
        }
    }

    pub fn firsts(&self) -> impl Iterator<Item = &Header> {
        self.flows.values().map(|&queue| &self.queues[queue][0].header)
    }

    pub fn firsts_on(&self, context: u64) -> impl Iterator<Item = &Header> {
        self.flows.range(flows_on(context)).map(|(_, &queue)| &self.queues[queue][0].header)
    }

    pub fn describe(&self) -> Option<String> {
        let pieces = self.flows.values().flat_map(|&queue| &self.queues[queue]);
        let mut headers = pieces.filter(|piece| piece.offset == 0).map(|piece| piece.header);
        let mut text = String::new();
        for Header { kind, count, tag: number, src, seqn, .. } in headers.by_ref().take(3) {
            let separator = if text.is_empty() { "" } else { "; " };
            let _ =
                write!(text, "{separator}{kind} with count {count}, {}, src {src}, seqn {seqn}", tag(number));
        }
        match headers.take(MAX_COUNTED).count() {
            0 => (!text.is_empty()).then_some(text),
            MAX_COUNTED => Some(format!("{text}; and at least {MAX_COUNTED} more")),
            more => Some(format!("{text}; and {more} more")),
        }
    }
}

/// What holding `payload` counts as, so that a flood of tiny messages meets the limit too.
pub(super) fn cost(payload: &[u8]) -> usize {
    payload.len() + 8 * WORD
}

/// Buffers for held pieces, reused so that a steady flow allocates nothing.
#[derive(Debug, Default)]
pub(super) struct Pool {
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
    /// The cost of the pieces held from all links.
    pub held: usize,
    /// How much was held when memory last ran short, if it is short.
    pub ceiling: Option<usize>,
}

impl Pool {
    fn take(&mut self) -> Vec<u8> {
        let bytes = self.spare.pop().unwrap_or_default();
        self.spare_bytes -= bytes.capacity();
        bytes
    }

    fn give(&mut self, mut bytes: Vec<u8>) {
        if bytes.capacity() > 0 && self.spare_bytes + bytes.capacity() <= MAX_SPARE_BYTES {
            bytes.clear();
            self.spare_bytes += bytes.capacity();
            self.spare.push(bytes);
        }
    }
}
