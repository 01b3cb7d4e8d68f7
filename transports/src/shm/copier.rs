//! Chooses how to write a payload that another core will read.
//!
//! An ordinary store first takes the cache line back from the core that last read it. That is cheap
//! if the two share a cache, and otherwise takes twice as long as storing straight to memory. A
//! virtual machine hides which it is, and may change it at any moment, so both ways are timed.

use std::time::Instant;

/// Shorter payloads are always stored the ordinary way: memory's latency would outweigh the gain.
const MIN_STREAMED: usize = 8 * 1024;

/// Of this many copies, the last few are made the way that seems slower.
const PERIOD: u32 = 128;
const TRIALS: u32 = 4;

#[derive(Default)]
pub struct Copier {
    /// Nanoseconds for a KiB lately, with ordinary stores and with streaming ones.
    cost: [f32; 2],
    copies: u32,
}

impl Copier {
    #[inline]
    pub fn copy(&mut self, into: &mut [u8], from: &[u8]) {
        if from.len() < MIN_STREAMED { into.copy_from_slice(from) } else { self.copy_long(into, from) }
    }

    fn copy_long(&mut self, into: &mut [u8], from: &[u8]) {
        self.copies = (self.copies + 1) % PERIOD;
        // Streaming also costs the reader a trip to memory, so it must win clearly.
        let streaming = (self.cost[1] * 1.25 < self.cost[0]) != (self.copies >= PERIOD - TRIALS);
        let start = Instant::now();
        if streaming {
            accl_simd::stream(into, from)
        } else {
            into.copy_from_slice(from)
        }
        let (sample, cost) = (
            start.elapsed().as_nanos() as f32 * 1024.0 / from.len() as f32,
            &mut self.cost[usize::from(streaming)],
        );
        // A page fault or a task switch must not count for much.
        *cost = if *cost == 0.0 { sample } else { 0.75 * *cost + 0.25 * sample.min(2.0 * *cost) };
    }
}
