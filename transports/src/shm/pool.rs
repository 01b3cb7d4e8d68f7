//! The sender's book-keeping for the blocks that hold its payloads on their way.
//!
//! One pool serves all peers, so a payload for several is copied once, and the same few blocks stay
//! in the cache. Each peer may hold only its share, so a slow one cannot starve the others.

use std::collections::VecDeque;

/// Bytes in a block, and so the longest run.
pub const BLOCK: usize = 64 * 1024;

/// The most blocks that one peer holds.
pub const SHARE: usize = 16;

const CACHE_LINE: usize = 64;

/// Blocks in the pool of a rank with this many peers: their shares, and one to fill.
pub const fn blocks(peers: usize) -> usize {
    peers * SHARE + 1
}

pub struct Pool {
    /// By block: how many peers hold it, and one more if it is being filled.
    holders: Vec<u32>,
    /// The last freed on top.
    free: Vec<usize>,
    /// The block being filled, and how much of it is.
    open: (usize, usize),
    /// By peer: the blocks that it holds, each with the count of slots at which it lets go.
    held: Vec<VecDeque<(usize, u64)>>,
}

impl Pool {
    /// A pool for peers numbered below `seats`, of which one is this rank.
    pub fn new(seats: usize) -> Self {
        let blocks = blocks(seats - 1);
        let mut holders = vec![0; blocks];
        holders[0] = 1;
        let held = (0..seats).map(|_| VecDeque::with_capacity(SHARE)).collect();
        Self { holders, free: (1..blocks).rev().collect(), open: (0, 0), held }
    }

    /// Whether `len` more bytes fit the block being filled.
    #[inline]
    pub fn fits(&self, len: usize) -> bool {
        self.open.1 + len <= BLOCK
    }

    /// Whether `peer` may hold one more block.
    #[inline]
    pub fn has_room(&self, peer: usize) -> bool {
        self.held[peer].len() < SHARE
    }

    #[inline]
    pub fn is_holder(&self, peer: usize) -> bool {
        !self.held[peer].is_empty()
    }

    /// Sets `len` bytes aside, and returns their offset. Some peer must have room.
    #[inline]
    pub fn take(&mut self, len: usize) -> usize {
        if !self.fits(len) {
            self.drop_holder(self.open.0);
            self.open = (self.free.pop().expect("the pool has a block more than all shares"), 0);
            self.holders[self.open.0] = 1;
        }
        let offset = self.open.0 * BLOCK + self.open.1;
        self.open.1 += len.next_multiple_of(CACHE_LINE);
        offset
    }

    /// Keeps what [`take`](Self::take) last returned until `peer` has released `slots` slots.
    #[inline]
    pub fn hand_to(&mut self, peer: usize, slots: u64) {
        match self.held[peer].back_mut() {
            Some((block, until)) if *block == self.open.0 => *until = slots,
            _ => {
                self.holders[self.open.0] += 1;
                self.held[peer].push_back((self.open.0, slots));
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
