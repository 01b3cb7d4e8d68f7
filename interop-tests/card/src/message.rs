//! Messages, and the words in which a card moves them.

use crate::SessionId;

/// Bytes in a word of the datapath, and in a header.
pub const WORD: usize = 64;

/// The most bytes in a packet that a card sends (`ccl_offload_control.h:51`).
pub const MAX_PACKET: usize = 4096;

/// The tag that matches any receive.
pub const TAG_ANY: u32 = u32::MAX;

/// A message, as a card's firmware gives it or gets it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// The session that it is to leave on, or that the depacketizer charged it to.
    pub session: SessionId,
    /// Its first word (H1).
    pub header: [u8; WORD],
    /// What follows, without padding.
    pub payload: Vec<u8>,
}

impl Message {
    /// An eager message for memory, with the tag that matches any receive.
    pub fn new(session: SessionId, src: usize, seqn: u32, payload: &[u8]) -> Self {
        let fields = [payload.len() as u32, TAG_ANY, src as u32, seqn, 0, session as u32];
        let mut header = [0; WORD];
        for (slot, field) in header.chunks_mut(4).zip(fields) {
            slot.copy_from_slice(&field.to_le_bytes());
        }
        Self { session, header, payload: payload.into() }
    }

    /// A message of which only the header has come.
    pub fn announced(session: SessionId, header: [u8; WORD]) -> Self {
        Self { session, header, payload: Vec::new() }
    }

    /// The bytes of payload that the header states.
    pub fn count(&self) -> usize {
        self.field(0) as usize
    }

    /// The sender's rank in its communicator.
    pub fn src(&self) -> usize {
        self.field(8) as usize
    }

    /// The sequence number.
    pub fn seqn(&self) -> u32 {
        self.field(12)
    }

    /// Whether it is for a stream, and so takes no receive buffer. The datapath keeps 8 bits of `strm`.
    pub fn is_for_stream(&self) -> bool {
        self.header[16] != 0
    }

    /// The header and the payload, cut as the packetizers cut them.
    pub(crate) fn packets(&self) -> Vec<Vec<u8>> {
        [&self.header[..], &self.payload].concat().chunks(MAX_PACKET).map(Vec::from).collect()
    }

    fn field(&self, at: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.header[at + index]))
    }
}

/// One transfer on an AXI stream.
#[derive(Clone, Copy)]
pub struct Word {
    pub bytes: [u8; WORD],
    /// How many of them are valid.
    pub len: usize,
    /// Whether it ends a packet.
    pub last: bool,
}

/// The words of a packet. Nothing realigns data, so each packet starts a word.
pub fn words(packet: &[u8]) -> impl Iterator<Item = Word> {
    let count = packet.len().div_ceil(WORD);
    packet.chunks(WORD).enumerate().map(move |(index, chunk)| {
        let mut bytes = [0; WORD];
        bytes[..chunk.len()].copy_from_slice(chunk);
        Word { bytes, len: chunk.len(), last: index + 1 == count }
    })
}
