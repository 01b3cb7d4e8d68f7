//! The receive buffer of one link: bytes go in, cut anywhere, and headers and payloads come out.

use std::ops::Range;

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::LinkError;

/// Received bytes that the caller has not taken, and where the current message ends.
///
/// Its size follows what was put in, never a header's count. Whoever feeds it sets the bound.
pub(crate) struct Inbox {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
    /// Where the next byte goes. Bytes from `end` to here are withheld from the caller.
    tail: usize,
    /// Bytes of the current payload that were not consumed, whether they have arrived or not.
    left: usize,
    /// Whether payloads are padded to whole words, and the padding after the current one.
    padded: bool,
    padding: usize,
    ending: Option<LinkError>,
}

impl Inbox {
    /// An inbox that holds `capacity` bytes before it has to grow.
    pub fn new(capacity: usize) -> Self {
        Self {
            bytes: vec![0; capacity + WORD],
            start: 0,
            end: 0,
            tail: 0,
            left: 0,
            padded: false,
            padding: 0,
            ending: None,
        }
    }

    /// The same, but its memory is touched only as it is needed. Most links of a large job carry little.
    pub fn lazy(capacity: usize) -> Self {
        Self { bytes: Vec::with_capacity(capacity + WORD), ..Self::new(0) }
    }

    /// An inbox for messages that are padded to whole words. Padding must come with its payload's last byte.
    pub fn padded(capacity: usize) -> Self {
        Self { padded: true, ..Self::new(capacity) }
    }

    /// Takes the next header, if all of it is here.
    #[inline]
    pub fn header(&mut self) -> Result<Option<Header>, LinkError> {
        debug_assert_eq!(self.left, 0, "the payload before a header must be used up");
        let Some(word) = self.bytes[self.start..self.end].first_chunk() else {
            return self.unless_ended(None);
        };
        let header = Header::decode(word)?;
        self.start += WORD;
        self.left = header.payload_len();
        self.padding = if self.padded { self.left.wrapping_neg() % WORD } else { 0 };
        Ok(Some(header))
    }

    /// Takes a word that is no header, if all of it is here.
    pub fn word(&mut self) -> Option<[u8; WORD]> {
        let word = *self.bytes[self.start..self.end].first_chunk()?;
        self.start += WORD;
        Some(word)
    }

    /// What is here of the current payload.
    #[inline]
    pub fn payload(&self) -> Result<&[u8], LinkError> {
        if self.left > 0 && self.len() == 0 {
            return self.unless_ended(&[]);
        }
        Ok(&self.bytes[self.start..][..self.len().min(self.left)])
    }

    /// Uses up the first `len` bytes of [`payload`](Self::payload).
    #[inline]
    pub fn consume(&mut self, len: usize) {
        assert!(len <= self.len().min(self.left), "consumed more than the payload that was offered");
        self.start += len;
        self.left -= len;
        if self.left == 0 {
            self.start += std::mem::take(&mut self.padding);
        }
    }

    /// Moves what is here of the current payload to `into`.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let bytes = self.payload()?;
        let len = bytes.len().min(into.len());
        into[..len].copy_from_slice(&bytes[..len]);
        self.consume(len);
        Ok(len)
    }

    /// Notes that `len` bytes of the current payload reached the caller without passing through here.
    #[inline]
    pub fn bypassed(&mut self, len: usize) {
        self.left -= len;
    }

    /// Whether the next header or run of payload, or else the link's end, can be taken now.
    #[inline]
    pub fn ready(&self) -> bool {
        self.has_next() || self.ending.is_some()
    }

    /// Whether the next header or run of payload is here.
    #[inline]
    pub fn has_next(&self) -> bool {
        self.len() >= if self.left > 0 { 1 } else { WORD }
    }

    /// Bytes held, with those that are withheld.
    #[inline]
    pub fn held(&self) -> usize {
        self.tail - self.start
    }

    /// Bytes that the caller may take.
    #[inline]
    pub fn len(&self) -> usize {
        self.end - self.start
    }

    /// Bytes of the current payload that the caller has yet to take.
    #[inline]
    pub fn left(&self) -> usize {
        self.left
    }

    /// Room for `len` more bytes. [`filled`](Self::filled) says how many were written.
    #[inline]
    pub fn spare(&mut self, len: usize) -> &mut [u8] {
        if self.held() < WORD || self.tail + len > self.bytes.len() {
            self.rewind(len);
        }
        &mut self.bytes[self.tail..][..len]
    }

    /// What was written to [`spare`](Self::spare) and is not yet added, and whatever lies behind it.
    #[inline]
    pub fn unfilled(&mut self) -> &mut [u8] {
        &mut self.bytes[self.tail..]
    }

    /// Adds the first `len` bytes of [`spare`](Self::spare).
    #[inline]
    pub fn filled(&mut self, len: usize) {
        self.withhold(len);
        self.end = self.tail;
    }

    /// Adds the first `len` bytes of [`spare`](Self::spare), but keeps them from the caller until the
    /// next [`filled`](Self::filled).
    #[inline]
    pub fn withhold(&mut self, len: usize) {
        self.tail += len;
    }

    /// Adds `bytes`.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.spare(bytes.len()).copy_from_slice(bytes);
        self.filled(bytes.len());
    }

    /// Whether it holds nothing, and has not grown past `capacity`.
    #[inline]
    pub fn can_adopt(&self, capacity: usize) -> bool {
        self.held() == 0 && self.bytes.len() == capacity + WORD
    }

    /// Adds `buffer[bytes]` to an inbox that [can](Self::can_adopt), by trading buffers.
    #[inline]
    pub fn adopt(&mut self, buffer: &mut Vec<u8>, bytes: Range<usize>) {
        debug_assert_eq!(self.held(), 0);
        std::mem::swap(&mut self.bytes, buffer);
        self.start = bytes.start;
        self.end = bytes.end;
        self.tail = bytes.end;
    }

    /// Ends the link after the bytes held. The first cause stands.
    pub fn end(&mut self, cause: LinkError) {
        self.ending.get_or_insert(cause);
    }

    /// Why the link ended, if it has.
    #[inline]
    pub fn ending(&self) -> Option<&LinkError> {
        self.ending.as_ref()
    }

    /// Forgets the bytes held, when nobody will ask for them.
    pub fn discard(&mut self) {
        self.start = self.end;
        (self.left, self.padding) = (0, 0);
    }

    fn unless_ended<T>(&self, nothing: T) -> Result<T, LinkError> {
        self.ending.clone().map_or(Ok(nothing), Err)
    }

    /// Moves the bytes held to the first cache line, with room for `more` behind them.
    fn rewind(&mut self, more: usize) {
        let held = self.held();
        // Leaving as much free as was moved keeps the cost of moving in proportion to the traffic.
        let needed = WORD + more + if held < WORD { held } else { 2 * held };
        if needed > self.bytes.len() {
            let limit = if needed <= self.bytes.capacity() { self.bytes.capacity() } else { usize::MAX };
            self.bytes.resize(needed.max(self.bytes.len() * 3 / 2).min(limit), 0);
        }
        let origin = self.bytes.as_ptr().addr().wrapping_neg() % WORD;
        if held > 0 {
            self.bytes.copy_within(self.start..self.tail, origin);
        }
        (self.start, self.end, self.tail) = (origin, origin + self.len(), origin + held);
    }
}
