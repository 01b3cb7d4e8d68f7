//! A session's receive ring in DRAM, which is addressed by sequence number.

use crate::message::{WORD, words};

/// A read is split at each multiple of this, whatever the ring's size (`toe.cpp:137`).
const LINE: usize = 1 << 16;

/// The word size that the code which rejoins a split read was written for (`toe.cpp:257`).
const NARROW_WORD: usize = 8;

pub struct Ring(Vec<u8>);

impl Ring {
    pub fn new(size: usize) -> Self {
        Self(vec![0; size])
    }

    /// Writing wraps as it should.
    pub fn write(&mut self, seq: u32, bytes: &[u8]) {
        let start = seq as usize % self.0.len();
        let (first, second) = bytes.split_at(bytes.len().min(self.0.len() - start));
        self.0[start..][..first.len()].copy_from_slice(first);
        self.0[..second.len()].copy_from_slice(second);
    }

    /// The packet that the engine makes of `len` bytes, which are fewer than 64 Ki.
    pub fn read(&self, seq: u32, len: usize) -> Vec<u8> {
        let start = seq as usize % self.0.len();
        let first = &self.0[start..][..len.min(LINE - start % LINE)];
        // It goes back to the line before, which is right only where that is the ring's start (N2).
        let second = &self.0[start / LINE * LINE..][..len - first.len()];
        join(first, second)
    }
}

/// After a first part that ends within a word, each word is put together as if it had 8 bytes (N1).
///
/// With 8 or more bytes in that word the source's bit ranges run backwards. Those bytes are zero here.
fn join(first: &[u8], second: &[u8]) -> Vec<u8> {
    let offset = first.len() % WORD;
    if offset == 0 || second.is_empty() {
        return [first, second].concat();
    }
    let mut packet = first.to_vec();
    for word in words(second) {
        // These fill the rest of one word of the packet, and the start of the next.
        let mut moved = [0; WORD];
        if let Some(kept) = NARROW_WORD.checked_sub(offset) {
            moved[..kept].copy_from_slice(&word.bytes[..kept]);
            moved[WORD - offset..].copy_from_slice(&word.bytes[kept..NARROW_WORD]);
        }
        packet.extend(moved);
    }
    packet.truncate(first.len() + second.len());
    packet
}
