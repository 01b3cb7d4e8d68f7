//! How much of a card's window may be used: a part is kept to ask later whether the rest has opened (N3).

use std::collections::VecDeque;
use std::time::Duration;

use crate::packets::MIN_PACKET;

/// The probes that a full reserve pays for.
const PROBES: usize = 64;

/// Up to this probe each pause is a third longer than the one before, which covers the first ten
/// minutes. The others double it, which covers most of a year.
const GENTLE_PROBES: usize = 48;

/// A window that this many writes in a row leave as it is has nothing unread. A slow reader can keep step
/// with ordinary writes for a while, but hardly with the growing pauses between probes, so those count for more.
const UNMOVED_WRITES: usize = 1024;
const WRITES_PER_PROBE: usize = 64;

const FIRST_PAUSE: Duration = Duration::from_micros(200);

/// The unread bytes that a bypass build holds. It drops segments once 649 words wait, whatever window it
/// shows (`rx_engine.cpp:1257`), and each round of repeats doubles the retransmission timeout.
const BYPASS_QUEUE: usize = 40 << 10;

/// A card that may be such a build gets no more than that, until it has had less than [`BACKLOG`] unread for
/// [`PROOF`] bytes.
const BACKLOG: usize = 24 << 10;
const PROOF: u64 = 1 << 20;

/// The unread packets that ordinary ones may leave at a card. It queues a notification for each, and
/// stops taking frames from any sender at 512 (`gen_config.py:250`).
const UNREAD_PACKETS: usize = 384;

pub(super) struct Reserve {
    /// The bytes of the window that pay for probes.
    size: usize,
    /// Those that probes have taken since the last ordinary packet.
    spent: usize,
    /// The largest window so far, which is that of a card with nothing unread.
    largest: usize,
    /// The latest acknowledgement with its window, and how many writes in a row have not changed that window.
    shown: (u64, usize),
    unmoved: usize,
    may_be_bypass: bool,
    /// Where in the stream the card last had much unread, or dropped a segment.
    backlog_at: u64,
    /// How much ordinary packets may add to what is unread.
    most_unread: usize,
    /// The writes that the card may not have read: where each ends, and its packets. Then the sum of those.
    writes: VecDeque<(u64, usize)>,
    unread_packets: usize,
    /// The bytes that lay unread on the connection before, and where in this stream that one was left.
    inherited: Option<(usize, u64)>,
}

impl Reserve {
    /// The reserve in a connection whose first window has `window` bytes.
    pub fn new(window: usize, may_be_bypass: bool) -> Self {
        Self {
            size: (PROBES * MIN_PACKET).min(window / 4).max(1),
            spent: 0,
            largest: window,
            shown: (0, window),
            unmoved: 0,
            may_be_bypass,
            backlog_at: 0,
            most_unread: usize::MAX,
            writes: VecDeque::with_capacity(UNREAD_PACKETS + 2 * PROBES),
            unread_packets: 0,
            inherited: None,
        }
    }

    /// Notes the `window` that the card has shown behind the `acknowledged` bytes.
    #[inline]
    pub fn see(&mut self, acknowledged: u64, window: usize) {
        // What stands in for a card may shrink its window for other reasons.
        if acknowledged != self.shown.0 {
            let writes = if self.spent > 0 { WRITES_PER_PROBE } else { 1 };
            self.unmoved = if window == self.shown.1 { self.unmoved + writes } else { 0 };
            self.shown = (acknowledged, window);
        }
        self.largest = if self.unmoved >= UNMOVED_WRITES { window } else { self.largest.max(window) };
        let unread = self.largest.saturating_sub(window);
        if unread > BACKLOG {
            self.backlog_at = acknowledged;
        }
        let is_behind = self.may_be_bypass && acknowledged < self.backlog_at + PROOF;
        let read = acknowledged.saturating_sub(unread as u64);
        self.inherited = self.inherited.filter(|&(_, at)| read <= at);
        let elsewhere = self.inherited.map_or(0, |(bytes, _)| bytes);
        self.most_unread = if is_behind { BYPASS_QUEUE.saturating_sub(elsewhere) } else { usize::MAX };
        while let Some((_, packets)) = self.writes.pop_front_if(|(end, _)| *end <= read) {
            self.unread_packets -= packets;
        }
    }

    /// Takes over from the connection `before`, at `at` in this stream.
    ///
    /// All connections share the card's queues, and it reads in order. So what was unread there counts
    /// until it has read something here.
    pub fn follow(&mut self, before: &Self, at: u64) {
        let elsewhere = before.inherited.map_or(0, |(bytes, _)| bytes);
        self.inherited = Some((before.largest.saturating_sub(before.shown.1) + elsewhere, at));
        self.largest = self.largest.max(before.largest);
        self.backlog_at = at;
        self.writes.clear();
        self.writes.push_back((at + 1, before.unread_packets));
        self.unread_packets = before.unread_packets;
    }

    /// Notes that the card has dropped a segment, as it does when its queue is full.
    pub fn note_drop(&mut self) {
        self.backlog_at = self.shown.0;
    }

    /// How much of the `room` in the window is for ordinary packets.
    #[inline]
    pub fn usable(&self, room: usize) -> usize {
        room.saturating_sub(self.size.max(self.largest.saturating_sub(self.most_unread)))
    }

    /// The same for a card that has read everything.
    #[inline]
    pub fn most_in_flight(&self) -> usize {
        self.usable(self.largest)
    }

    /// How many more ordinary packets may go.
    #[inline]
    pub fn usable_packets(&self) -> usize {
        UNREAD_PACKETS.saturating_sub(self.unread_packets)
    }

    /// Notes a write of ordinary `packets`, which ends at `end` in the stream.
    #[inline]
    pub fn note_packets(&mut self, end: u64, packets: usize) {
        self.spent = 0;
        self.unread_packets += packets;
        if packets > 0 {
            self.writes.push_back((end, packets));
        }
    }

    /// Notes a probe of `len` bytes.
    pub fn note_probe(&mut self, len: usize) {
        self.spent += len;
    }

    /// How long after the last write the next probe goes.
    ///
    /// The card acknowledges a packet before it reads it, so the first goes at once.
    pub fn pause(&self) -> Duration {
        if self.spent == 0 {
            return Duration::ZERO;
        }
        let probes = (self.spent * PROBES / self.size).min(PROBES);
        let gentle = probes.min(GENTLE_PROBES);
        FIRST_PAUSE.mul_f64((4.0_f64 / 3.0).powi(gentle as i32) * 2.0_f64.powi((probes - gentle) as i32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// N3.
    #[test]
    fn a_bypass_build_gets_more_as_it_keeps_up() {
        const WINDOW: usize = 262_140;
        let mut reserve = Reserve::new(65_535, true);
        let samples = [
            (1, WINDOW),
            (PROOF, WINDOW),
            (PROOF + 1, WINDOW - 30_000),
            (2 * PROOF, WINDOW),
            (2 * PROOF + 1, WINDOW),
        ];
        let most = samples.map(|(acknowledged, window)| {
            reserve.see(acknowledged, window);
            reserve.most_in_flight() >> 10
        });
        assert_eq!(most, [40, 247, 40, 40, 247]);
    }

    /// N3.
    #[test]
    fn what_is_unread_on_the_last_connection_counts_until_the_next_is_read() {
        let [mut old, mut new] = [(); 2].map(|()| Reserve::new(262_140, false));
        old.note_packets(57_600, 300);
        old.see(57_600, 262_140 - 57_600);
        new.follow(&old, 1);
        new.see(193, 262_140 - 192);
        assert_eq!(new.usable_packets(), 84);
        new.see(321, 262_140 - 128);
        assert_eq!(new.usable_packets(), 384);
    }

    #[test]
    fn a_window_that_has_shrunk_for_good_is_not_taken_for_unread_data() {
        let mut reserve = Reserve::new(262_140, true);
        for probe in 1..=17 {
            reserve.see(128 * probe, 100_000);
            assert_eq!(reserve.usable(100_000) > 0, probe == 17);
            reserve.note_probe(128);
        }
    }

    /// N3.
    #[test]
    fn probes_outlast_a_reader_that_is_months_late_and_cost_a_late_one_a_third() {
        let mut reserve = Reserve::new(65_535, false);
        let mut room = 65_535 % MIN_PACKET + PROBES * MIN_PACKET;
        let mut waited = Duration::ZERO;
        while room > MIN_PACKET {
            let pause = reserve.pause();
            if waited < Duration::from_secs(600) {
                assert!(pause <= waited / 3 + 2 * FIRST_PAUSE, "{pause:?} after {waited:?}");
            }
            waited += pause;
            reserve.note_probe(MIN_PACKET);
            room -= MIN_PACKET;
        }
        assert!(waited > Duration::from_secs(60 * 24 * 3600), "{waited:?}");
    }
}
