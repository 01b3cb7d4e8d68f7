//! The queues between calls and the user's kernel (Z6): one input, and outputs that carry an id.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use accl_transports::Bell;

/// The most bytes that wait in each direction.
pub const MAX_BYTES: usize = 1 << 30;
/// The width of the FPGA's streams. A call takes whole words.
const WORD: usize = 64;
/// The longest message that is published.
const MAX_PUBLISHED: usize = 1 << 20;

/// Both directions.
pub struct Streams {
    loopback: bool,
    input: VecDeque<Vec<u8>>,
    /// How much of the first input message has been taken.
    taken: usize,
    /// The bytes in `input` that have not.
    available: usize,
    output: VecDeque<(u8, Vec<u8>)>,
    unpublished: usize,
    /// Rung when there is output.
    pub bell: Arc<Bell>,
}

impl Streams {
    pub fn new(loopback: bool) -> io::Result<Self> {
        let (input, output) = Default::default();
        Ok(Self { loopback, input, taken: 0, available: 0, output, unpublished: 0, bell: Bell::new()? })
    }

    /// Appends a message to the input.
    pub fn feed(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        if self.available + self.input.len() * WORD + bytes.len() > MAX_BYTES + WORD {
            return Err(io::Error::other(format!("over {MAX_BYTES} bytes of stream input wait for a call")));
        }
        self.available += bytes.len();
        self.input.extend(Some(bytes).filter(|bytes| !bytes.is_empty()));
        Ok(())
    }

    /// The bytes of input that wait.
    pub fn available(&self) -> usize {
        self.available
    }

    /// Takes up to `len` bytes of input, and drops the rest of their last word.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        while let Some(message) = self.input.front().filter(|_| bytes.len() < len) {
            let rest = &message[self.taken..];
            let wanted = rest.len().min(len - bytes.len());
            bytes.extend_from_slice(&rest[..wanted]);
            let used = rest.len().min(wanted.next_multiple_of(WORD));
            (self.taken, self.available) = (self.taken + used, self.available - used);
            if self.taken == message.len() {
                self.input.pop_front();
                self.taken = 0;
            }
        }
        bytes
    }

    /// Drops the input that no call has taken.
    pub fn clear_input(&mut self) {
        self.input.clear();
        (self.taken, self.available) = (0, 0);
    }

    /// Appends a message to the output stream `id`.
    pub fn emit(&mut self, id: u8, bytes: Vec<u8>) -> io::Result<()> {
        if self.unpublished + self.output.len() * WORD + bytes.len() > MAX_BYTES {
            return Err(io::Error::other(format!(
                "over {MAX_BYTES} bytes of stream output wait for the kernel"
            )));
        }
        self.unpublished += bytes.len();
        self.output.extend(bytes.chunks(MAX_PUBLISHED).map(|part| (id, part.to_vec())));
        self.bell.ring();
        if self.loopback { self.feed(bytes) } else { Ok(()) }
    }

    /// Takes the next message to publish, if `has_room` for its id.
    pub fn next_output(&mut self, has_room: impl FnOnce(u8) -> bool) -> Option<(u8, Vec<u8>)> {
        let (id, bytes) = self.output.pop_front_if(|(id, _)| has_room(*id))?;
        self.unpublished -= bytes.len();
        Some((id, bytes))
    }
}
