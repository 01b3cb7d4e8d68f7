//! Reading many datagrams in one system call. A card's have no checksum, so Linux never joins them.

use std::io;

use crate::sys::{self, ARRIVALS, Arrival};
use crate::udp::port::{Port, READ};

/// Room for one read. The odd cache lines keep the starts of the slots apart in the cache.
const SLOT: usize = READ + 65 * 64;

/// The datagrams of the latest read.
pub(super) struct Batch {
    /// Only the pages that datagrams reach take memory.
    bytes: Vec<u8>,
    arrivals: Vec<Arrival>,
}

impl Batch {
    pub fn new() -> Self {
        Self { bytes: Vec::new(), arrivals: Vec::with_capacity(ARRIVALS) }
    }

    /// Replaces them with those that wait at `port`. Fails with `WouldBlock` if none does.
    #[inline]
    pub fn read(&mut self, port: &Port) -> io::Result<()> {
        if self.bytes.is_empty() {
            self.bytes = vec![0; ARRIVALS * SLOT];
        }
        // A CPU rank's packets come joined, and more of them would leave the cache before they are used.
        let joined = self.arrivals.iter().any(|arrival| arrival.len > READ / 4);
        let slots = if joined { 2 } else { sys::slots_after(&self.arrivals) };
        sys::receive_many(&*port.socket, self.bytes.chunks_mut(SLOT).take(slots), &mut self.arrivals)
    }

    /// Each datagram, or each run that the kernel has joined, with its bytes.
    #[inline]
    pub fn arrivals(&self) -> impl Iterator<Item = (Arrival, &[u8])> {
        self.arrivals
            .iter()
            .zip(self.bytes.chunks(SLOT))
            .map(|(arrival, slot)| (*arrival, &slot[..arrival.len]))
    }
}
