//! Cutting messages into packets that an FPGA can take (P1 to P5).

use std::collections::VecDeque;

use accl_protocol::header::{Header, Stamp, WORD};
use accl_protocol::links::{LinkError, Taken};

/// The largest packet that an FPGA sends or takes (P4).
pub const MAX_PACKET: usize = 4096;

/// The smallest packet that need not be a message's last (P2).
pub const MIN_PACKET: usize = 2 * WORD;

/// Bytes that may wait to be sent to one FPGA.
const CAPACITY: usize = 256 << 10;

/// The sending side of a link that cuts messages into a buffer of bounded size.
pub(crate) trait Sender {
    /// Cuts as much of a message as the buffer has room for.
    fn take(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError>;

    /// Sends what it can of the buffer. True if that was all.
    fn flush(&mut self) -> Result<bool, LinkError>;

    /// Takes a message, and flushes whenever the buffer is full.
    #[inline]
    fn send(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        let mut so_far = Taken::Nothing;
        loop {
            match self.take(header, payload)? {
                Taken::All => return Ok(Taken::All),
                Taken::Part => so_far = Taken::Part,
                Taken::Nothing => {}
            }
            if !self.flush()? {
                return Ok(so_far);
            }
        }
    }
}

/// Packets that wait to be sent, end to end in one buffer.
pub(crate) struct Packets {
    bytes: Vec<u8>,
    sent: usize,
    sizes: VecDeque<usize>,
    /// Payload bytes of the current message that were cut already.
    cut: usize,
    packet: usize,
    padded: bool,
}

impl Packets {
    /// Cuts packets of at most `limit` bytes, which are `padded` to whole words or not.
    pub fn new(limit: usize, padded: bool) -> Self {
        let packet = limit.min(MAX_PACKET) / WORD * WORD;
        assert!(packet >= MIN_PACKET, "the caller checks that the route carries two words");
        let sizes = VecDeque::with_capacity(CAPACITY / WORD);
        Self { bytes: Vec::with_capacity(CAPACITY), sent: 0, sizes, cut: 0, packet, padded }
    }

    /// Cuts as much of a message as there is room for.
    #[inline]
    pub fn take(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        if payload.is_empty() {
            return Err(empty_message());
        }
        let mut taken = Taken::Nothing;
        while self.bytes.len() + self.packet <= CAPACITY {
            let mut size = 0;
            if self.cut == 0 {
                self.bytes.extend_from_slice(&Header { stamp: Stamp::default(), ..*header }.encode());
                size = WORD;
            }
            let rest = &payload[self.cut..];
            let len = rest.len().min(self.packet - size);
            self.bytes.extend_from_slice(&rest[..len]);
            size += len;
            if self.padded && !size.is_multiple_of(WORD) {
                self.bytes.extend_from_slice(&[0; WORD][size % WORD..]);
                size = size.next_multiple_of(WORD);
            }
            self.sizes.push_back(size);
            if len == rest.len() {
                self.cut = 0;
                return Ok(Taken::All);
            }
            self.cut += len;
            taken = Taken::Part;
        }
        Ok(taken)
    }

    /// Whether everything was sent.
    pub fn is_empty(&self) -> bool {
        self.sizes.is_empty()
    }

    /// The size of every packet but a message's last.
    pub fn packet(&self) -> usize {
        self.packet
    }

    /// The packets that wait, end to end.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    /// Their sizes.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.sizes.iter().copied()
    }

    /// Drops the first `count` packets, and returns their total size.
    pub fn sent(&mut self, count: usize) -> usize {
        let len = self.sizes.drain(..count).sum();
        self.sent += len;
        if self.sizes.is_empty() {
            self.bytes.clear();
            self.sent = 0;
        }
        len
    }
}

/// The error for a message that has no payload and should have one.
pub(crate) fn empty_message() -> LinkError {
    LinkError::System("a message with no payload would hang the FPGA, and was not sent".into())
}
