//! Cutting messages into packets that an FPGA can take (P1 to P5).

use std::collections::VecDeque;

use accl_protocol::header::{Header, Stamp, WORD};
use accl_protocol::links::{LinkError, Taken};

/// The largest packet that an FPGA sends or takes (P4).
pub const MAX_PACKET: usize = 4096;

/// The smallest packet that need not be a message's last (P2).
pub const MIN_PACKET: usize = 2 * WORD;

/// No packet to a scaled DRAM build may cross a multiple of this in the sequence numbers (N2).
pub const LINE: usize = 64 << 10;

/// Bytes that may wait to be sent to one FPGA.
const CAPACITY: usize = 256 << 10;

/// How far ahead of the caller's bytes their successors are fetched. The next message usually follows in
/// memory, and the processor's own prefetcher stops at each page.
const AHEAD: usize = 4096;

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
    /// How many more bytes come before the next multiple of [`LINE`], if packets must end there.
    to_line: Option<usize>,
}

impl Packets {
    /// Cuts packets of at most `limit` bytes, which are `padded` to whole words or not.
    pub fn new(limit: usize, padded: bool) -> Self {
        let packet = limit.min(MAX_PACKET) / WORD * WORD;
        assert!(packet >= MIN_PACKET, "the caller checks that the route carries two words");
        let sizes = VecDeque::with_capacity(CAPACITY / WORD);
        Self { bytes: Vec::with_capacity(CAPACITY), sent: 0, sizes, cut: 0, packet, padded, to_line: None }
    }

    /// Cuts as much of a message as there is room for.
    #[inline]
    pub fn take(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        self.take_until(header, payload, CAPACITY)
    }

    /// Likewise, but takes no more once `waiting` bytes wait.
    #[inline]
    pub fn take_until(
        &mut self,
        header: &Header,
        payload: &[u8],
        waiting: usize,
    ) -> Result<Taken, LinkError> {
        if payload.is_empty() {
            return Err(empty_message());
        }
        let mut taken = Taken::Nothing;
        while !self.is_full() && self.bytes.len() - self.sent < waiting {
            let mut size = 0;
            if self.cut == 0 {
                self.bytes.extend_from_slice(&Header { stamp: Stamp::default(), ..*header }.encode());
                size = WORD;
            }
            let rest = &payload[self.cut..];
            let len = rest.len().min(self.limit(size + rest.len()) - size);
            accl_simd::prefetch(&rest[..len], AHEAD);
            self.bytes.extend_from_slice(&rest[..len]);
            size += len;
            if self.padded && !size.is_multiple_of(WORD) {
                self.bytes.extend_from_slice(&[0; WORD][size % WORD..]);
                size = size.next_multiple_of(WORD);
            }
            self.sizes.push_back(size);
            if let Some(to_line) = &mut self.to_line {
                *to_line = if *to_line == size { LINE } else { *to_line - size };
            }
            if len == rest.len() {
                self.cut = 0;
                return Ok(Taken::All);
            }
            self.cut += len;
            taken = Taken::Part;
        }
        Ok(taken)
    }

    /// From now on ends a packet at each line. The next byte that is taken has the sequence number `next`.
    ///
    /// The caller starts no message in the last word before a line, which would leave its header alone.
    pub fn end_at_lines(&mut self, next: u32) {
        self.to_line = Some(LINE - next as usize % LINE);
    }

    /// Whether the next message, with a payload of `len` bytes, would end one word before a line.
    #[inline]
    pub fn would_strand(&self, len: usize) -> bool {
        self.cut == 0 && self.to_line.is_some_and(|to_line| strands(LINE - to_line, len))
    }

    /// Whether a message has been taken in part.
    #[inline]
    pub fn is_within_message(&self) -> bool {
        self.cut > 0
    }

    /// Makes the first packet as small as the rules allow, and returns its size.
    pub fn shorten_first(&mut self) -> usize {
        let Some(first) = self.sizes.front_mut() else { return 0 };
        if *first < 2 * MIN_PACKET {
            return *first;
        }
        *first -= MIN_PACKET;
        self.sizes.push_front(MIN_PACKET);
        MIN_PACKET
    }

    /// Whether nothing more can be taken until everything has been sent.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes.len() + self.packet > CAPACITY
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
        self.advance(len);
        len
    }

    /// Drops the packets in the first `len` bytes, and returns their number, unless those end within a packet.
    pub fn sent_bytes(&mut self, len: usize) -> Option<usize> {
        let (mut left, before) = (len, self.sizes.len());
        while let Some(size) = self.sizes.pop_front_if(|size| *size <= left) {
            left -= size;
        }
        self.advance(len - left);
        (left == 0).then_some(before - self.sizes.len())
    }

    fn advance(&mut self, len: usize) {
        self.sent += len;
        if self.sizes.is_empty() {
            self.bytes.clear();
            self.sent = 0;
        }
    }

    /// The most bytes in the next packet of a message that has `left`.
    #[inline]
    fn limit(&self, left: usize) -> usize {
        match self.to_line {
            None => self.packet,
            // A full packet would leave one word before the line, too little for a packet that is not the last.
            Some(to_line) if to_line == self.packet + WORD && left > to_line => {
                if self.packet > MIN_PACKET {
                    self.packet - WORD
                } else {
                    to_line
                }
            }
            Some(to_line) => self.packet.min(to_line),
        }
    }
}

/// The bytes of a padded message whose payload has `len`.
pub(crate) fn padded_len(len: usize) -> usize {
    WORD + len.next_multiple_of(WORD)
}

/// Whether a padded message that starts at `position` ends where no other can start: one word before a line.
pub(crate) fn strands(position: usize, len: usize) -> bool {
    (position + padded_len(len)) % LINE == LINE - WORD
}

/// The error for a message that has no payload and should have one.
pub(crate) fn empty_message() -> LinkError {
    LinkError::System("a message with no payload would hang the FPGA, and was not sent".into())
}
