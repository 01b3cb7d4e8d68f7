//! The receiving half of a session (`rx_engine.cpp:1111-1274`, `rx_sar_table.cpp`).

use super::ring::Ring;
use crate::frame::Segment;

pub struct Receiver {
    /// The ring's size, from which even a bypass build works out its window.
    size: u32,
    /// The scale of the window that it advertises.
    pub shift: u8,
    /// The first byte that is missing.
    pub next: u32,
    /// The first byte that has not been read.
    unread: u32,
    /// The end of the last byte that was stored.
    head: u32,
    /// Where the data behind the one hole starts.
    hole_end: Option<u32>,
    /// Absent in a bypass build.
    ring: Option<Ring>,
}

/// What became of a segment's payload.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// It was the next, and is announced.
    InOrder,
    /// It went into the hole, and this many bytes are announced as one packet (N8).
    Filled(usize),
    /// It was stored behind the hole, or dropped.
    Unannounced,
    /// It reaches past the hole's end. The engine neither keeps nor drops it, and gets no further.
    Jammed,
}

impl Receiver {
    pub fn new(size: u32, bypass: bool) -> Self {
        let ring = (!bypass).then(|| Ring::new(size as usize));
        Self { size, shift: 0, next: 0, unread: 0, head: 0, hole_end: None, ring }
    }

    /// Starts behind the other side's SYN.
    pub fn synchronize(&mut self, syn: &Segment, shift: u8) {
        self.shift = shift;
        self.next = syn.seq.wrapping_add(1);
        self.unread = self.next;
        self.head = self.next;
    }

    /// The window field. Nothing is sent just because it has grown (N3).
    pub fn window(&self) -> u16 {
        (self.room_from(self.next) >> self.shift) as u16
    }

    /// Takes a payload. A bypass build takes only the next one, and only if its FIFO has room.
    pub fn receive(&mut self, segment: &Segment, fifo_has_room: bool) -> Outcome {
        let free = self.room_from(self.head);
        let len = segment.payload.len() as u32;
        let is_next = segment.seq == self.next;
        let fits = if self.ring.is_some() { free > len } else { fifo_has_room };
        // The engine compares sequence numbers as plain integers.
        let outcome = match self.hole_end {
            None if is_next && fits => {
                self.next = segment.end();
                self.head = segment.end();
                Outcome::InOrder
            }
            _ if self.ring.is_none() => return Outcome::Unannounced,
            None if segment.seq > self.next && free > segment.end().wrapping_sub(self.head) % self.size => {
                self.hole_end = Some(segment.seq);
                self.head = segment.end();
                Outcome::Unannounced
            }
            Some(_) if segment.seq == self.head && fits => {
                self.head = segment.end();
                Outcome::Unannounced
            }
            Some(end) if is_next && segment.end() == end => {
                self.hole_end = None;
                self.next = self.head;
                // A notification's length has 16 bits.
                Outcome::Filled(usize::from(self.head.wrapping_sub(segment.seq) as u16))
            }
            Some(end) if is_next && segment.end() < end => {
                self.next = segment.end();
                Outcome::Filled(segment.payload.len())
            }
            Some(_) if is_next => return Outcome::Jammed,
            _ => return Outcome::Unannounced,
        };
        self.store(segment);
        outcome
    }

    /// Takes a FIN that is in order. It fills a byte of the window for good.
    pub fn finish(&mut self, fin: &Segment) {
        self.store(fin);
        self.next = fin.end().wrapping_add(1);
        self.head = self.next;
    }

    /// Frees `len` bytes of the window, and returns them as a packet if they are in the ring.
    pub fn read(&mut self, len: usize) -> Option<Vec<u8>> {
        let packet = self.ring.as_ref().map(|ring| ring.read(self.unread, len));
        self.unread = self.unread.wrapping_add(len as u32);
        packet
    }

    fn store(&mut self, segment: &Segment) {
        if let Some(ring) = &mut self.ring {
            ring.write(segment.seq, &segment.payload);
        }
    }

    fn room_from(&self, seq: u32) -> u32 {
        self.unread.wrapping_sub(seq).wrapping_sub(1) % self.size
    }
}
