//! Putting an FPGA's datagrams together, and noticing when one is missing or came twice (D3 to D6).

use accl_protocol::header::{Header, Kind, Stamp, WORD};
use accl_protocol::links::LinkError;

use super::HEADERS_V4;
use super::port::READ;
use crate::inbox::Inbox;
use crate::packets::{self, MAX_PACKET};
use crate::route::USUAL_MTU;

/// The most bytes kept from one FPGA that the caller has not taken.
const LIMIT: usize = 256 << 20;

/// How far a sequence number may be from the current one, for a word to pass as a header.
const NEAR: u32 = 256;

/// The receiving side of a link to an FPGA.
pub(super) struct Reassembly {
    /// A message is withheld until its last datagram, since only that may show that one before it is missing.
    pub inbox: Inbox,
    current: Header,
    /// Bytes of the current message that are still to come, padding included.
    missing: usize,
    /// The largest datagram that has come.
    pub largest: usize,
    /// The MTU that the largest possible one needs.
    needed_mtu: usize,
}

impl Reassembly {
    pub fn new(needed_mtu: usize) -> Self {
        Self {
            inbox: Inbox::padded(4 * READ),
            current: Header::default(),
            missing: 0,
            largest: 0,
            needed_mtu,
        }
    }

    /// Whether a message has come in part.
    pub fn is_within_message(&self) -> bool {
        self.missing > 0
    }

    /// The words for a route that seems to drop large datagrams, if none has come though some may be sent (P6).
    pub fn narrow_route(&self) -> Option<String> {
        let (needed, usual) = (self.needed_mtu, USUAL_MTU - HEADERS_V4);
        (needed > USUAL_MTU && self.largest <= usual).then(|| {
            format!("sends datagrams that need MTU {needed}, and none over {usual} bytes has come: a switch's MTU may be too small")
        })
    }

    /// Admits a datagram of `size` bytes, which lies at the start of the inbox's spare room.
    #[inline]
    pub fn admit(&mut self, size: usize) {
        if self.inbox.ending().is_some() {
            return;
        }
        let header = self.inbox.unfilled().first_chunk().filter(|_| size >= WORD).and_then(eager_header);
        self.largest = self.largest.max(size);
        match self.check(header, size) {
            Ok(()) if self.inbox.held() + size > LIMIT => {
                self.inbox.end(LinkError::Lost(format!(
                    "it sent over {} MiB that no call has received",
                    LIMIT >> 20
                )));
            }
            Ok(()) if self.missing == 0 => self.inbox.filled(size),
            Ok(()) => self.inbox.withhold(size),
            Err(what) => {
                let route =
                    self.narrow_route().map(|route| format!(". The FPGA {route}")).unwrap_or_default();
                self.inbox.end(LinkError::Lost(format!("{what}, so one is missing or came twice{route}")));
            }
        }
    }

    /// Checks a datagram of `size` bytes whose first word reads as `header`.
    #[inline]
    fn check(&mut self, header: Option<Header>, size: usize) -> Result<(), String> {
        let starts_message = header.filter(|header| size == padded_len(header).min(MAX_PACKET));
        let seqn = self.current.seqn;
        if self.missing == 0 {
            self.current =
                starts_message.ok_or_else(|| format!("a datagram of {size} bytes starts no message"))?;
            self.missing = padded_len(&self.current);
        } else if let Some(header) = starts_message.filter(|header| is_neighbour(&self.current, header)) {
            return Err(format!("the first datagram of message {} came within message {seqn}", header.seqn));
        } else if size != self.missing.min(MAX_PACKET) {
            let due = self.missing.min(MAX_PACKET);
            return Err(format!("a datagram of {size} bytes came where message {seqn} has one of {due}"));
        }
        self.missing -= size;
        Ok(())
    }
}

/// Whether `other` is the header of a message near `this` one, rather than data that happens to decode (D4).
pub fn is_neighbour(this: &Header, other: &Header) -> bool {
    let later = (1..=NEAR).contains(&other.seqn.wrapping_sub(this.seqn)) && other.payload_len() <= LIMIT;
    // Sparse data often has a small number here, so a repeat has to match in more fields.
    let repeat =
        this.seqn.wrapping_sub(other.seqn) <= NEAR && (other.count, other.tag) == (this.count, this.tag);
    (other.src, other.session) == (this.src, this.session) && (later || repeat)
}

/// Reads a word as a header that an FPGA could have sent.
#[inline]
fn eager_header(word: &[u8; WORD]) -> Option<Header> {
    Header::decode(word).ok().filter(|header| header.kind == Kind::Eager && header.stamp == Stamp::default())
}

fn padded_len(header: &Header) -> usize {
    packets::padded_len(header.payload_len())
}
