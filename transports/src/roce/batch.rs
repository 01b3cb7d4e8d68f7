//! Reading many datagrams in one system call. A card's have no checksum, so Linux never joins them.

use std::io;
use std::ops::Range;

use accl_protocol::header::WORD;

use crate::inbox::Inbox;
use crate::sys::{self, ARRIVALS, Arrival};
use crate::udp::port::{Port, READ};

/// What a link's inbox holds before it has to grow. Slots are as large, so that the two can change places.
pub(super) const INBOX: usize = 2 * READ;

/// The datagrams of the latest read.
pub(super) struct Batch {
    /// Each has room for one read, from its [`start`] on. They are made as they are needed.
    slots: Vec<Vec<u8>>,
    arrivals: Vec<Arrival>,
    /// How many of them have been taken.
    taken: usize,
}

/// What a packet adds to its link's inbox: the header of a write, if it is part of one, and its payload.
pub(super) struct Delivery<'a> {
    pub header: Option<[u8; WORD]>,
    pub payload: &'a [u8],
}

impl Delivery<'_> {
    /// Copies it to `inbox`.
    #[inline]
    pub fn push(&self, inbox: &mut Inbox) {
        if let Some(header) = &self.header {
            inbox.push(header);
        }
        inbox.push(self.payload);
    }
}

impl Batch {
    pub fn new() -> Self {
        Self { slots: Vec::with_capacity(ARRIVALS), arrivals: Vec::with_capacity(ARRIVALS), taken: 0 }
    }

    /// Replaces them with those that wait at `port`. Fails with `WouldBlock` if none does.
    #[inline]
    pub fn read(&mut self, port: &Port) -> io::Result<()> {
        // A CPU rank's packets come joined, and more of them would leave the cache before they are used.
        let joined = self.arrivals.iter().any(|arrival| arrival.len > READ / 4);
        let count = if joined { 2 } else { sys::slots_after(&self.arrivals) };
        self.slots.resize_with(count.max(self.slots.len()), || vec![0; WORD + INBOX]);
        self.taken = 0;
        let slots =
            self.slots[..count].iter_mut().enumerate().map(|(index, slot)| &mut slot[start(index)..][..READ]);
        sys::receive_many(&*port.socket, slots, &mut self.arrivals)
    }

    /// Whether all have been taken.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.taken == self.arrivals.len()
    }

    /// Takes the next datagram, or the next run that the kernel has joined, with its bytes.
    #[inline]
    pub fn take(&mut self) -> Option<(Arrival, &[u8])> {
        let arrival = *self.arrivals.get(self.taken)?;
        self.taken += 1;
        Some((arrival, &self.slots[self.taken - 1][start(self.taken - 1)..][..arrival.len]))
    }

    /// Gives the bytes `payload` of what was last taken, with a `header` before them, to an empty `inbox`, with no copy.
    #[inline]
    pub fn hand_over(&mut self, header: Option<[u8; WORD]>, payload: Range<usize>, inbox: &mut Inbox) {
        let (slot, datagram) = (&mut self.slots[self.taken - 1], start(self.taken - 1));
        let mut first = datagram + payload.start;
        if let Some(header) = header {
            first -= WORD;
            slot[first..][..WORD].copy_from_slice(&header);
        }
        inbox.adopt(slot, first..datagram + payload.end);
    }
}

/// Where a datagram lies in slot `index`: behind room for a header, and in other sets of the cache than its neighbours.
#[inline]
fn start(index: usize) -> usize {
    WORD + index * 17 * WORD
}
