//! Which RDMA operation carries a message (Q1, Q2, Q14, Q15).

use accl_protocol::header::{Header, Kind, Stamp, WORD};
use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind;

use super::{MAX_SEND, QueuePair};
use crate::packets::empty_message;

/// The bits of an offered address that an FPGA keeps.
const ADDRESS_MASK: u64 = (1 << 48) - 1;

/// Set in a write's address for an FPGA's host memory.
pub const HOST_BIT: u64 = 1 << 52;

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub kind: RankKind,
    pub end: QueuePair,
}

/// A message as the bytes of a SEND or a WRITE.
pub(crate) struct Operation<'a> {
    /// Where a WRITE goes. `None` for a SEND.
    pub address: Option<u64>,
    header: [u8; WORD],
    pub payload: &'a [u8],
}

impl Peer {
    /// The operation that takes a message to this peer.
    #[inline]
    pub fn operation<'a>(&self, header: &Header, payload: &'a [u8]) -> Result<Operation<'a>, LinkError> {
        let is_write = header.kind == Kind::Write;
        if self.kind == RankKind::Cpu {
            let [first, end] = self.end.writable;
            let address = Some(header.address).filter(|at| is_write && (first..end).contains(at));
            return Ok(Operation { address, header: header.encode(), payload });
        } else if payload.is_empty() && (is_write || header.kind == Kind::Eager) {
            return Err(empty_message());
        }
        let address =
            is_write.then_some(header.address & ADDRESS_MASK | if header.host { HOST_BIT } else { 0 });
        Ok(Operation { address, header: Header { stamp: Stamp::default(), ..*header }.encode(), payload })
    }

    /// The most bytes in one SEND to this peer. An FPGA takes each message as one.
    pub fn max_send(&self) -> usize {
        if self.kind == RankKind::Cpu { MAX_SEND } else { usize::MAX }
    }

    /// The offered address that a write from this peer means.
    pub fn written_address(&self, address: u64) -> u64 {
        if self.kind == RankKind::Fpga { address & !HOST_BIT } else { address }
    }
}

impl Operation<'_> {
    /// The bytes before the payload.
    #[inline]
    pub fn head(&self) -> &[u8] {
        if self.address.is_some() { &[] } else { &self.header }
    }

    /// All its bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.head().len() + self.payload.len()
    }

    /// Fills `into` with its bytes from `offset` on.
    #[inline]
    pub fn copy(&self, offset: usize, into: &mut [u8]) {
        let head = self.head().get(offset..).unwrap_or_default();
        let (front, back) = into.split_at_mut(head.len().min(into.len()));
        front.copy_from_slice(&head[..front.len()]);
        back.copy_from_slice(&self.payload[offset.saturating_sub(self.head().len())..][..back.len()]);
    }
}

/// The length, without padding, of the SEND from an FPGA that starts with `bytes`.
pub(crate) fn send_len(bytes: &[u8]) -> Result<usize, LinkError> {
    let short = || LinkError::Malformed(format!("a SEND of {} bytes holds no header", bytes.len()));
    Ok(WORD + Header::decode(bytes.first_chunk().ok_or_else(short)?)?.payload_len())
}
