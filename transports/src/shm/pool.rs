//! The sender's book-keeping for the blocks that hold its payloads on their way.
//!
//! One pool serves all peers, so a payload for several is copied once, and the same few blocks stay
//! in the cache. Each peer may hold only its share, so a slow one cannot starve the others.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::file::File;
use super::memory::Exclusive;

/// Bytes in a block, and so the longest run: under a tight limit, and otherwise.
const BLOCK: [usize; 2] = [4096, 64 * 1024];

/// The most blocks that one peer holds, likewise.
const SHARE: [usize; 2] = [2, 16];

const CACHE_LINE: usize = 64;

/// The size of a pool. Only its own rank knows it.
#[derive(Clone, Copy)]
pub struct Geometry {
    /// Ranks on this host.
    seats: usize,
    block: usize,
    share: usize,
}

impl Geometry {
    /// The largest that takes at most `room` bytes, or else the smallest.
    pub fn within(seats: usize, room: usize) -> Self {
        let mut geometry = Self { seats, block: BLOCK[1], share: SHARE[1] };
        while geometry.bytes() > room && geometry.share > SHARE[0] {
            geometry.share /= 2;
        }
        while geometry.bytes() > room && geometry.block > BLOCK[0] {
            geometry.block /= 2;
        }
        geometry
    }

    pub fn bytes(self) -> usize {
        self.blocks() * self.block
    }

    /// The shares of the other ranks, and one to fill.
    fn blocks(self) -> usize {
        (self.seats - 1) * self.share + 1
    }
}

pub struct Pool {
    geometry: Geometry,
    memory: Exclusive,
    file: Arc<File>,
    /// Where `memory` starts in the file.
    offset: usize,
    /// How many blocks, from the first, have been given memory.
    committed: usize,
    /// By block: how many peers hold it, and one more if it is being filled.
    holders: Vec<u32>,
    /// The last freed on top.
    free: Vec<usize>,
    /// The block being filled, and how much of it is.
    open: usize,
    filled: usize,
    /// By peer: the blocks that it holds, each with the count of slots at which it lets go.
    held: Vec<VecDeque<(usize, u64)>>,
}

impl Pool {
    /// A pool in `memory`, which is at `offset` of `file`.
    pub fn new(geometry: Geometry, file: Arc<File>, offset: usize, memory: Exclusive) -> io::Result<Self> {
        file.commit(offset..offset + geometry.block)?;
        let mut holders = vec![0; geometry.blocks()];
        holders[0] = 1;
        let free = (1..geometry.blocks()).rev().collect();
        let held = (0..geometry.seats).map(|_| VecDeque::with_capacity(geometry.share)).collect();
        Ok(Self { geometry, memory, file, offset, committed: 1, holders, free, open: 0, filled: 0, held })
    }

    /// The longest run.
    #[inline]
    pub fn block(&self) -> usize {
        self.geometry.block
    }

    /// Whether `len` more bytes fit the block being filled.
    #[inline]
    pub fn fits(&self, len: usize) -> bool {
        self.filled + len <= self.block()
    }

    /// Whether `peer` may hold one more block.
    #[inline]
    pub fn has_room(&self, peer: usize) -> bool {
        self.held[peer].len() < self.geometry.share
    }

    #[inline]
    pub fn is_holder(&self, peer: usize) -> bool {
        !self.held[peer].is_empty()
    }

    /// Starts to fill a block that no peer holds. Some peer must have room.
    #[inline]
    pub fn open_block(&mut self) -> io::Result<()> {
        if self.holders[self.open] > 1 {
            let next = *self.free.last().expect("the pool has a block more than all shares");
            if next == self.committed {
                let start = self.offset + next * self.block();
                self.file.commit(start..start + self.block())?;
                self.committed += 1;
            }
            self.free.pop();
            self.holders[self.open] -= 1;
            self.holders[next] = 1;
            self.open = next;
        }
        self.filled = 0;
        Ok(())
    }

    /// Sets aside `len` bytes that [fit](Self::fits), and returns their offset in the file and themselves.
    #[inline]
    pub fn take(&mut self, len: usize) -> (usize, &mut [u8]) {
        assert!(self.fits(len));
        let start = self.open * self.block() + self.filled;
        self.filled += len.next_multiple_of(CACHE_LINE);
        (self.offset + start, self.memory.get_mut(start..start + len))
    }

    /// Keeps what [`take`](Self::take) last returned until `peer` has released `slots` slots.
    #[inline]
    pub fn hand_to(&mut self, peer: usize, slots: u64) {
        match self.held[peer].back_mut() {
            Some((block, until)) if *block == self.open => *until = slots,
            _ => {
                self.holders[self.open] += 1;
                self.held[peer].push_back((self.open, slots));
            }
        }
    }

    /// Notes that `peer` has released `slots` slots.
    #[inline]
    pub fn released(&mut self, peer: usize, slots: u64) {
        while let Some((block, _)) = self.held[peer].pop_front_if(|(_, until)| *until <= slots) {
            self.drop_holder(block);
        }
    }

    #[inline]
    fn drop_holder(&mut self, block: usize) {
        self.holders[block] -= 1;
        if self.holders[block] == 0 {
            self.free.push(block);
        }
    }
}
