//! The 64-byte header that starts every message (H1).

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

/// Bytes in a header, which is also the FPGA's word size.
pub const WORD: usize = 64;

/// The tag of every collective. As a sender's eager tag it matches any receive (H3, M2).
pub const TAG_ANY: u32 = u32::MAX;

/// The highest stream id (H4).
pub const MAX_STREAM_ID: u8 = 246;

/// What the `strm` field adds to a stream id (H4).
const STREAM_BASE: u32 = 9;

/// A message header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// Payload bytes; in an offer, elements; in a done, the bytes that were written.
    pub count: u32,
    /// The caller's tag, or [`TAG_ANY`].
    pub tag: u32,
    /// The sender's rank within the communicator.
    pub src: u32,
    /// The sequence number, per communicator and pair (H5).
    pub seqn: u32,
    /// The stream that the payload is for, if it is not for memory.
    pub stream: Option<u8>,
    /// The sender's session number for this link. Receivers ignore it.
    pub session: u16,
    /// What the message is.
    pub kind: Kind,
    /// Whether `address` is in host memory.
    pub host: bool,
    /// The rendezvous address. Eager messages from an FPGA may hold leftovers here.
    pub address: u64,
    /// Bytes 32 to 63: zero on a link with an FPGA (H2).
    pub stamp: Stamp,
}

/// The `type` field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
pub enum Kind {
    /// Data for a receive or a stream.
    #[default]
    Eager = 0,
    /// Data for an offered address (R2). RDMA links carry it as a write with no header, and report
    /// an arriving write as one or more of these with only `count` and `address` set.
    Write = 1,
    /// An address that the receiver may write to (R1).
    Offer = 2,
    /// The end of a write (R3).
    Done = 3,
    /// The first message between two CPU ranks (X2).
    Hello = 0x80,
    /// Word from a CPU rank that one of its calls is stuck, or has failed (X8).
    Notice = 0x81,
}

/// What CPU ranks tell each other about the call behind a message (X1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Stamp {
    /// Names the communicator. Never zero between CPU ranks.
    pub context: U64,
    /// The call's element count.
    pub count: U64,
    /// How many collectives came before this one on the communicator.
    pub serial: U32,
    /// The call's root.
    pub root: U32,
    /// Upstream's opcode.
    pub op: u8,
    /// The element type before compression.
    pub dtype: u8,
    /// The element type on the wire.
    pub wire: u8,
    /// The reduction function.
    pub function: u8,
    /// Zero.
    pub reserved: [u8; 4],
}

impl Stamp {
    /// Marks the `dtype` of a collective that computes in f16 because something is compressed.
    pub const COMPRESSED: u8 = 0x80;
}

/// Why 64 bytes are not a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeaderError {
    /// The `type` field holds no known value.
    #[error("the header's type is {0}, which is no message type")]
    Kind(u8),
    /// The `strm` field is neither zero nor a stream id plus 9.
    #[error("the header's stream field is {0}; expected 0, or 9 to 255")]
    Stream(u32),
}

impl Header {
    /// Reads a header.
    #[inline]
    pub fn decode(bytes: &[u8; WORD]) -> Result<Self, HeaderError> {
        let raw: &Raw = zerocopy::transmute_ref!(bytes);
        let stream = match raw.strm.get() {
            0 => None,
            strm @ STREAM_BASE..=255 => Some((strm - STREAM_BASE) as u8),
            other => return Err(HeaderError::Stream(other)),
        };
        Ok(Self {
            count: raw.count.get(),
            tag: raw.tag.get(),
            src: raw.src.get(),
            seqn: raw.seqn.get(),
            stream,
            session: raw.dst.get(),
            kind: Kind::from_repr(raw.kind).ok_or(HeaderError::Kind(raw.kind))?,
            host: raw.host != 0,
            address: raw.vaddr.get(),
            stamp: raw.stamp,
        })
    }

    /// The header as it goes on the wire.
    #[inline]
    pub fn encode(&self) -> [u8; WORD] {
        zerocopy::transmute!(Raw {
            count: self.count.into(),
            tag: self.tag.into(),
            src: self.src.into(),
            seqn: self.seqn.into(),
            strm: self.stream.map_or(0, |id| u32::from(id) + STREAM_BASE).into(),
            dst: self.session.into(),
            kind: self.kind as u8,
            host: self.host.into(),
            vaddr: self.address.into(),
            stamp: self.stamp,
        })
    }

    /// How many bytes follow the header, without padding.
    #[inline]
    pub fn payload_len(&self) -> usize {
        match self.kind {
            Kind::Offer | Kind::Done => 0,
            _ => self.count as usize,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
struct Raw {
    count: U32,
    tag: U32,
    src: U32,
    seqn: U32,
    strm: U32,
    dst: U16,
    kind: u8,
    host: u8,
    vaddr: U64,
    stamp: Stamp,
}
