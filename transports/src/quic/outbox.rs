//! Bytes on their way to a peer, in blocks that quinn shares until they are acknowledged.

use accl_protocol::header::WORD;
use accl_protocol::links::Taken;
use bytes::{Bytes, BytesMut};

use super::blocks::Blocks;

pub(super) struct Outbox {
    /// Bytes that quinn has not taken: first `offered`, then what is in `block`.
    offered: Bytes,
    block: BytesMut,
    earlier: Blocks,
    /// Bytes of the current message that were taken already, header included.
    taken: usize,
}

impl Outbox {
    /// An outbox that starts with `greeting`, and takes `block_size` bytes between flushes.
    pub fn new(block_size: usize, greeting: &[u8; WORD]) -> Self {
        let mut block = BytesMut::with_capacity(block_size);
        block.extend_from_slice(greeting);
        Self { offered: Bytes::new(), block, earlier: Blocks::new(block_size), taken: 0 }
    }

    /// Copies as much of a message as there is room for.
    #[inline]
    pub fn take(&mut self, header: &[u8; WORD], payload: &[u8]) -> Taken {
        let (before, whole) = (self.taken, WORD + payload.len());
        // A message that fits one block goes out in one system call.
        if self.is_empty() && self.block.capacity() < (whole.saturating_sub(before)).min(self.earlier.size) {
            self.earlier.put(std::mem::take(&mut self.block));
            self.block = self.earlier.take();
        }
        for (start, part) in [(0, &header[..]), (WORD, payload)] {
            let rest = part.get(self.taken.saturating_sub(start)..).unwrap_or_default();
            let len = rest.len().min(self.block.capacity() - self.block.len());
            self.block.extend_from_slice(&rest[..len]);
            self.taken += len;
        }
        if self.taken == whole {
            self.taken = 0;
            return Taken::All;
        }
        if self.taken > before { Taken::Part } else { Taken::Nothing }
    }

    /// Offers `write` what waits, in pieces of at most `piece` bytes, until it leaves some of one.
    #[inline]
    pub fn offer(&mut self, piece: usize, mut write: impl FnMut(Bytes) -> usize) {
        while !self.is_empty() {
            if self.offered.is_empty() {
                self.offered = self.block.split().freeze();
            }
            let len = self.offered.len().min(piece);
            let written = write(self.offered.slice(..len));
            self.offered = self.offered.slice(written..);
            if written < len {
                break;
            }
        }
    }

    /// Whether quinn has taken everything.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.offered.is_empty() && self.block.is_empty()
    }

    /// Whether the peer has acknowledged everything.
    pub fn is_delivered(&mut self) -> bool {
        self.is_empty() && self.earlier.are_free() && self.block.try_reclaim(self.earlier.size)
    }
}
