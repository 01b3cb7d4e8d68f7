//! The sending half of a session (`tx_sar_table.cpp`, `retransmit_timer.cpp`).

use std::collections::VecDeque;
use std::time::Duration;

use super::MSS;
use crate::frame::Segment;

/// Ten segments of 1460 bytes, whatever the MSS.
const INITIAL_WINDOW: usize = 14_600;
/// What the congestion window grows by, past the threshold of slow start.
const AVOIDANCE_STEP: usize = 365;
/// How far the congestion window stays below the ring's size.
const WINDOW_MARGIN: usize = 2048;
/// The most segments in one retransmission.
const RETRANSMITTED_SEGMENTS: usize = 4;
/// The seconds before each retransmission, and after the last.
const TIMEOUTS: [u64; 5] = [1, 5, 10, 15, 30];

pub struct Sender {
    /// The first sequence number that is not acknowledged.
    pub oldest: u32,
    /// The first that is not used.
    pub next: u32,
    /// The scale of the other side's window.
    pub shift: u8,
    /// When to retransmit.
    pub deadline: Option<Duration>,
    unacknowledged: VecDeque<u8>,
    ring_size: usize,
    peer_window: usize,
    congestion_window: usize,
    threshold: usize,
    duplicate_acks: u32,
    retries: usize,
}

impl Sender {
    /// A sender whose SYN has the number `first`.
    pub fn new(first: u32, ring_size: usize) -> Self {
        Self {
            oldest: first,
            next: first.wrapping_add(1),
            shift: 0,
            deadline: None,
            unacknowledged: VecDeque::new(),
            ring_size,
            peer_window: 0,
            congestion_window: INITIAL_WINDOW,
            threshold: 0xffff,
            duplicate_acks: 0,
            retries: 0,
        }
    }

    /// Whether a packet of `len` bytes may go. The engine never cuts one, nor probes a window.
    pub fn has_room(&self, len: usize) -> bool {
        self.unacknowledged.len() + len <= self.peer_window.min(self.congestion_window)
    }

    pub fn push(&mut self, packet: &[u8]) {
        self.unacknowledged.extend(packet);
        self.next = self.next.wrapping_add(packet.len() as u32);
    }

    /// Takes the acknowledgement and the window of `segment`. True if it calls for a fast retransmission.
    pub fn acknowledge(&mut self, segment: &Segment) -> bool {
        let is_duplicate = segment.ack == self.oldest && self.oldest != self.next;
        if !is_duplicate {
            self.duplicate_acks = 0;
            if self.congestion_window + MSS <= self.threshold {
                self.congestion_window += MSS;
            } else if self.congestion_window + WINDOW_MARGIN <= self.ring_size {
                self.congestion_window += AVOIDANCE_STEP;
            }
        }
        let acknowledged = segment.ack.wrapping_sub(self.oldest);
        if acknowledged <= self.next.wrapping_sub(self.oldest) {
            self.unacknowledged.drain(..self.unacknowledged.len().min(acknowledged as usize));
            self.oldest = segment.ack;
            self.peer_window = usize::from(segment.window) << self.shift;
        }
        let counts = is_duplicate && segment.payload.is_empty();
        self.duplicate_acks += u32::from(counts);
        counts && self.duplicate_acks == 3
    }

    /// The segments to send again, with their sequence numbers. They are cut with no regard for packets.
    pub fn retransmission(&mut self) -> Vec<(u32, Vec<u8>)> {
        let chunks = self.unacknowledged.make_contiguous().chunks(MSS).take(RETRANSMITTED_SEGMENTS);
        let seq = |index: usize| self.oldest.wrapping_add((index * MSS) as u32);
        chunks.enumerate().map(|(index, chunk)| (seq(index), chunk.into())).collect()
    }

    /// Starts the timer, unless it runs.
    pub fn start_timer(&mut self, now: Duration) {
        self.deadline.get_or_insert(now + Duration::from_secs(TIMEOUTS[self.retries]));
    }

    /// Any acknowledgement, even a wrong one, starts the timer afresh or stops it.
    pub fn restart_timer(&mut self, ack: u32, now: Duration) {
        self.retries = 0;
        if self.deadline.take().is_some() && ack != self.next {
            self.start_timer(now);
        }
    }

    /// Notes that the timer has run out. False if the engine gives up.
    pub fn time_out(&mut self) -> bool {
        self.deadline = None;
        self.retries += 1;
        if self.retries == 1 {
            self.threshold = (self.unacknowledged.len() / 2).max(2 * MSS);
            self.congestion_window = INITIAL_WINDOW;
        }
        self.retries < TIMEOUTS.len()
    }
}
