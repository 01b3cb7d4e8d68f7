//! The datagrams that CPU ranks exchange, and what each costs in credit (D8 to D10).

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::Taken;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use super::port::{SEND_BYTES, SEND_DATAGRAMS};

/// Bytes before a datagram's body.
pub const PREFIX: usize = size_of::<Prefix>();

/// The start of every datagram.
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Prefix {
    /// What the datagram is for.
    pub purpose: Purpose,
    reserved: [u8; 3],
    /// How many data datagrams the sender has sent before this one, modulo 2^32.
    pub number: U32,
    /// The total cost of data that the receiver may send, counted from the start.
    pub credit: U64,
}

/// What a datagram is for.
#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(u8)]
pub enum Purpose {
    /// The next bytes of the flow of messages.
    Data = 0xa0,
    /// A greeting, which asks for a `Welcome`.
    Hello,
    /// A greeting in answer.
    Welcome,
    /// Asks for a `Status`.
    Probe,
    /// Nothing but the prefix.
    Status,
    /// The sender has closed.
    Goodbye,
    /// Asks for a `Receipt`.
    Query,
    /// In place of credit, its prefix holds the total cost of the data that has arrived.
    Receipt,
}

/// Data datagrams that wait to be sent, end to end, with their prefixes still blank.
pub(super) struct Batch {
    bytes: Vec<u8>,
    sent: usize,
    /// The size of each datagram but the last.
    pub segment: usize,
    capacity: usize,
    /// Bytes of the current message that were taken, header included.
    taken: usize,
}

impl Prefix {
    /// Reads the prefix of `datagram`, if it has one as a CPU rank writes it.
    #[inline]
    pub fn decode(datagram: &[u8]) -> Option<Self> {
        Some(Self::try_read_from_prefix(datagram).ok()?.0).filter(|prefix| prefix.reserved == [0; 3])
    }

    pub(super) fn new(purpose: Purpose, number: u32, credit: u64) -> Self {
        Self { purpose, reserved: [0; 3], number: number.into(), credit: credit.into() }
    }
}

/// An upper estimate of the socket memory that a datagram takes: a buffer rounded up, and the kernel's records.
pub(super) const fn cost(size: usize) -> u64 {
    2 * size as u64 + 4096
}

impl Batch {
    pub fn new(segment: usize) -> Self {
        let capacity = (SEND_BYTES / segment).min(SEND_DATAGRAMS) * segment;
        Self { bytes: Vec::with_capacity(capacity), sent: 0, segment, capacity, taken: 0 }
    }

    /// Adds as much of a message as there is room for.
    pub fn take(&mut self, header: &Header, payload: &[u8]) -> Taken {
        let before = self.taken;
        if self.taken < WORD {
            self.taken += self.append(&header.encode()[self.taken..]);
        }
        if self.taken >= WORD {
            self.taken += self.append(&payload[self.taken - WORD..]);
        }
        if self.taken == WORD + payload.len() {
            self.taken = 0;
            return Taken::All;
        }
        if self.taken > before { Taken::Part } else { Taken::Nothing }
    }

    /// The datagrams that wait.
    pub fn waiting(&mut self) -> &mut [u8] {
        &mut self.bytes[self.sent..]
    }

    /// Drops the first `count` datagrams, and returns their cost.
    pub fn sent(&mut self, count: usize) -> u64 {
        let datagrams = self.bytes[self.sent..].chunks(self.segment).take(count);
        let cost = datagrams.map(|datagram| cost(datagram.len())).sum();
        self.sent += count * self.segment;
        if self.sent >= self.bytes.len() {
            self.bytes.clear();
            self.sent = 0;
        }
        cost
    }

    fn append(&mut self, bytes: &[u8]) -> usize {
        let mut rest = bytes;
        while !rest.is_empty() && self.bytes.len() < self.capacity {
            if self.bytes.len().is_multiple_of(self.segment) {
                self.bytes.extend_from_slice(&[0; PREFIX]);
            }
            let (now, later) = rest.split_at(rest.len().min(self.segment - self.bytes.len() % self.segment));
            self.bytes.extend_from_slice(now);
            rest = later;
        }
        bytes.len() - rest.len()
    }
}
