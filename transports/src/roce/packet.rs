//! The packets of a reliable connection, from the base transport header on (Q3).

use std::time::Duration;

/// The bytes of the base transport header, of a write's header, of a reply's, and of the checksum.
pub(super) const BTH: usize = 12;
pub(super) const RETH: usize = 16;
const AETH: usize = 4;
pub(super) const ICRC: usize = 4;

/// The most that a packet adds to its payload.
pub const OVERHEAD: usize = BTH + RETH + ICRC;

/// The bytes of an acknowledgement.
pub(super) const REPLY: usize = BTH + AETH + ICRC;

const ACKNOWLEDGE: u8 = 17;

/// The opcodes from here on belong to other services than the reliable connection.
const OTHER_SERVICES: u8 = 32;

/// The opcodes of a SEND and of a WRITE: for a first, a middle, a last and an only packet.
const OPCODES: [[u8; 4]; 2] = [[0, 1, 2, 4], [6, 7, 8, 10]];

/// A packet sequence number, which has 24 bits and wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Psn(pub u32);

impl Psn {
    /// The number that is `count` later.
    pub fn plus(self, count: isize) -> Self {
        Self(self.0.wrapping_add(count as u32) & 0xff_ffff)
    }

    /// How far this is after `other`, by the shorter way round.
    pub fn since(self, other: Self) -> isize {
        ((self.0.wrapping_sub(other.0) << 8).cast_signed() >> 8) as isize
    }
}

/// A packet that has arrived.
#[derive(Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// The receiver's queue pair.
    pub queue_pair: u32,
    /// Its number, or in a reply that of the packet answered.
    pub psn: Psn,
    /// The rest.
    pub body: Body<'a>,
}

/// What follows the base transport header.
#[derive(Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// A part of a SEND or WRITE, and its payload without padding.
    Request(Request, &'a [u8]),
    /// An answer to a request.
    Reply(Syndrome),
    /// An operation that ACCL does not use, by its opcode.
    Unused(u8),
}

/// What a packet of a SEND or WRITE says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// Whether it is of a WRITE.
    pub is_write: bool,
    /// Whether it starts its operation.
    pub first: bool,
    /// Whether it ends its operation.
    pub last: bool,
    /// Present in the first packet of a write.
    pub target: Option<Target>,
}

/// Where a write goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The address of the first byte.
    pub address: u64,
    /// The key that the receiver gave out.
    pub rkey: u32,
    /// The length of the whole write, or from Coyote of its first packet (Q8).
    pub len: u32,
}

/// What a reply says about the packet that it names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// It has arrived, with all before it.
    Ack,
    /// There is no room for it. The code says how long to wait.
    NotReady(u8),
    /// It is missing.
    Gap,
    /// It ended the connection, for the reason that the code gives.
    Fatal(u8),
}

impl<'a> Packet<'a> {
    /// Reads a datagram, unless it is too short or not of a reliable connection.
    pub fn decode(datagram: &'a [u8]) -> Option<Self> {
        let (bth, rest) = datagram.split_last_chunk::<ICRC>()?.0.split_first_chunk::<BTH>()?;
        let body = match bth[0] {
            OTHER_SERVICES.. => return None,
            ACKNOWLEDGE => Body::Reply(Syndrome::decode(rest.first_chunk::<AETH>()?[0])?),
            opcode => match OPCODES.as_flattened().iter().position(|&known| known == opcode) {
                None => Body::Unused(opcode),
                Some(index) => {
                    let (is_write, first, last) = (index >= 4, matches!(index % 4, 0 | 3), index % 4 >= 2);
                    let (reth, padded) = rest.split_at_checked(if is_write && first { RETH } else { 0 })?;
                    let target = reth.first_chunk().map(Target::decode);
                    let len = padded.len().checked_sub(usize::from(bth[1] >> 4 & 3))?;
                    Body::Request(Request { is_write, first, last, target }, &padded[..len])
                }
            },
        };
        let number = |at: usize| u32::from_be_bytes([0, bth[at], bth[at + 1], bth[at + 2]]);
        Some(Self { queue_pair: number(5), psn: Psn(number(9)), body })
    }
}

impl Request {
    /// The bytes before the payload.
    pub fn header_len(&self) -> usize {
        BTH + self.target.map_or(0, |_| RETH)
    }

    /// Writes the headers of a packet, but for what [`number`] adds.
    pub(super) fn encode(&self, queue_pair: u32, padding: usize, packet: &mut [u8]) {
        let place = match (self.first, self.last) {
            (true, false) => 0,
            (false, false) => 1,
            (false, true) => 2,
            (true, true) => 3,
        };
        base_header(OPCODES[usize::from(self.is_write)][place], queue_pair, padding, packet);
        if let Some(Target { address, rkey, len }) = self.target {
            let reth = u128::from(address) << 64 | u128::from(rkey) << 32 | u128::from(len);
            packet[BTH..][..RETH].copy_from_slice(&reth.to_be_bytes());
        }
    }
}

impl Target {
    fn decode(bytes: &[u8; RETH]) -> Self {
        let reth = u128::from_be_bytes(*bytes);
        Self { address: (reth >> 64) as u64, rkey: (reth >> 32) as u32, len: reth as u32 }
    }
}

impl Syndrome {
    pub(super) const INVALID_REQUEST: Self = Self::Fatal(1);
    pub(super) const NO_ACCESS: Self = Self::Fatal(2);

    /// A reply with no checksum yet. `messages` counts the operations that have been received.
    pub(super) fn encode(self, queue_pair: u32, psn: Psn, messages: u32) -> [u8; REPLY] {
        let mut packet = [0; REPLY];
        base_header(ACKNOWLEDGE, queue_pair, 0, &mut packet);
        number(&mut packet, psn, false);
        packet[BTH..][..AETH].copy_from_slice(&messages.to_be_bytes());
        packet[BTH] = match self {
            // The low bits say that this end counts no credits.
            Self::Ack => 0x1f,
            Self::NotReady(code) => 0x20 | code,
            Self::Gap => 0x60,
            Self::Fatal(code) => 0x60 | code,
        };
        packet
    }

    fn decode(byte: u8) -> Option<Self> {
        match (byte >> 5, byte & 0x1f) {
            (0, _) => Some(Self::Ack),
            (1, code) => Some(Self::NotReady(code)),
            (3, 0) => Some(Self::Gap),
            (3, code) => Some(Self::Fatal(code)),
            _ => None,
        }
    }
}

/// The wait that the `code` of [`Syndrome::NotReady`] asks for: from 10 µs, doubling every second code.
pub(super) fn pause(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    Duration::from_micros(if code % 2 == 0 || code == 1 { 10 } else { 15 } << (code / 2))
}

/// Gives a packet its sequence number, and says whether it asks for a reply.
pub(super) fn number(packet: &mut [u8], psn: Psn, asks: bool) {
    packet[8..BTH].copy_from_slice(&(u32::from(asks) << 31 | psn.0).to_be_bytes());
}

fn base_header(opcode: u8, queue_pair: u32, padding: usize, packet: &mut [u8]) {
    packet[..4].copy_from_slice(&[opcode, (padding as u8) << 4, 0xff, 0xff]);
    packet[4..8].copy_from_slice(&queue_pair.to_be_bytes());
}
