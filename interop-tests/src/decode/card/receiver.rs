//! One direction of a TCP connection, as the card at its end takes it (N1 to N3, N7, N8).
//!
//! A capture has segments that the card lost, so only its acknowledgements say what it took.
//! Positions are those of `tcp`: their low 32 bits are sequence numbers.

use std::collections::VecDeque;
use std::time::Duration;

use accl_peer::cluster::TcpBuild;
use accl_protocol::header::{Header, WORD};
use accl_transports::wire::MAX_PACKET;

use super::loss::{Loss, Recovery};
use super::name;
use super::ring::Crossing;
use crate::decode::event::Link;
use crate::decode::report::{Moment, Report};
use crate::decode::rules::Shape;

/// The window of a card that has read everything, as its header states it.
const OPEN_WINDOW: u16 = u16::MAX;

/// The shift of a scaled build (`toe_config.hpp.in`).
const SHIFT: u8 = 2;

/// The most that a bypass build leaves unread: its queue of 1024 words takes a packet only while
/// over 375 are free (`rx_engine.cpp:1257`).
const BYPASS_QUEUE: usize = (1024 - 375) * WORD + MAX_PACKET;

/// A card has answered within this time, if it ever will.
const ANSWER: Duration = Duration::from_millis(500);

/// More messages than the widest window holds.
const MAX_MESSAGES: usize = 4096;

#[derive(Default)]
pub struct Receiver {
    /// The shift of the card's window, if the capture has the handshake.
    pub shift: Option<u8>,
    recovery: Recovery,
    /// Where each message starts, from the one that the first unacknowledged byte is of.
    messages: VecDeque<(u64, Header)>,
    /// The last packet's end and length.
    last: (u64, usize),
    /// The card's last window, as stated, and the packet that had it.
    window: Option<(u16, Moment)>,
    /// Whether it has shown a card's open window. Another TCP's numbers mean something else.
    was_open: bool,
    /// The first empty probe since that window.
    probe: Option<Moment>,
    reported_window: bool,
    reported_close: bool,
    reported_doubt: bool,
}

impl Receiver {
    /// Takes a segment with data, in the order of the capture.
    pub fn segment(&mut self, at: u64, len: usize, now: Moment) {
        self.probe = None;
        self.recovery.segment(at..at + len as u64, now);
    }

    /// Takes the new packet at `at`, in the order of the stream. Offload may have cut it further unless it `is_exact`.
    pub fn packet(
        &mut self,
        link: &Link,
        at: u64,
        shape: Shape,
        is_exact: impl Fn() -> bool,
        report: &mut Report<'_>,
    ) {
        let message = || name(shape.message.as_ref());
        if let Some(header) = shape.message.filter(|_| shape.starts || self.messages.is_empty()) {
            if self.messages.len() == MAX_MESSAGES {
                self.messages.pop_front();
            }
            self.messages.push_back((at, header));
        }
        self.last = (at + shape.len as u64, shape.len);
        if !self.reported_close
            && let Some(close) = report.cards.close_before(link)
        {
            self.reported_close = true;
            let message = message();
            let text = format!(
                "{message} comes after {close}. A card takes a close for an empty packet, and then hangs on data \
                 from any rank; close without a FIN, or only when every rank has finished"
            );
            report.fault(link, "N7", &text);
        }

        let build = report.cards.build(link);
        report.summary.unknown_build |= build.memory.is_none();
        let crossing = Crossing::of(at, shape.len - shape.padding);
        let Some(crossing) = crossing.filter(|_| build.memory == Some(TcpBuild::Dram)) else { return };
        let message = message();
        match crossing.breach(build.scaled == Some(true)) {
            Some((rule, how)) if is_exact() || !crossing.is_aligned() => {
                let text = format!(
                    "{message} arrives wrong, with no error: its packet of {} bytes {how}",
                    shape.len
                );
                report.fault(link, rule, &text);
            }
            _ if crossing.is_aligned() && build.scaled != Some(false) && !self.reported_doubt => {
                self.reported_doubt = true;
                let text = format!(
                    "{message} may cross a 64 KiB line within a packet, which is wrong on a scaled build; \
                     capture the handshake to tell"
                );
                report.note(link, &text);
            }
            _ => {}
        }
    }

    /// Takes an empty segment at `at` from the sender. One from before the stream's end probes the window (N3).
    pub fn probe(&mut self, link: &Link, at: u64, report: &mut Report<'_>) {
        let Some((stated, since)) = self.window.filter(|_| self.recovery.is_idle_at(at + 1)) else { return };
        let first = *self.probe.get_or_insert(report.now);
        let window = usize::from(stated) << self.shift(link, report);
        let is_shut = window < MAX_PACKET && report.cards.build(link).memory == Some(TcpBuild::Dram);
        if is_shut && report.now.since(first) >= ANSWER && !self.reported_window {
            self.reported_window = true;
            let text = format!(
                "the stream is stuck after {}: the card's window has been {window} bytes since packet {}, and it \
                 does not answer the probe in packet {}. It sends no window update and answers only data, so the \
                 sender must keep some of the window to probe with",
                name(self.messages.back().map(|(_, header)| header)),
                since.packet,
                first.packet
            );
            report.fault(link, "N3", &text);
        }
    }

    /// Takes the card's acknowledgement of all before `upto`. It is `bare` if its segment has nothing else.
    pub fn acknowledge(&mut self, link: &Link, upto: u64, window: u16, bare: bool, report: &mut Report<'_>) {
        self.probe = None;
        self.take_window(link, upto, window, report);
        if let Some(loss) = self.recovery.acknowledge(upto, bare, report.now) {
            self.judge(link, &loss, report);
        }
        while self.messages.get(1).is_some_and(|&(start, _)| start <= upto) {
            self.messages.pop_front();
        }
    }

    /// The window is the ring's free space, so it shows what is unread, and with that the build.
    fn take_window(&mut self, link: &Link, upto: u64, window: u16, report: &mut Report<'_>) {
        self.window = Some((window, report.now));
        self.was_open |= window == OPEN_WINDOW;
        let (used, (end, len)) = (usize::from(OPEN_WINDOW - window), self.last);
        // Packets are read whole, so without scaling the last one alone would use more.
        if self.shift.is_none() && upto == end && used < len && used > 0 && used == len.div_ceil(1 << SHIFT) {
            report.cards.show_scaling(link);
        }
        let unread = used << self.shift(link, report);
        if self.was_open && unread > BYPASS_QUEUE {
            report.cards.show_dram(link, &format!("has left {unread} bytes unread"), report.now);
        }
    }

    fn shift(&self, link: &Link, report: &Report<'_>) -> u8 {
        self.shift.unwrap_or(if report.cards.build(link).scaled == Some(true) { SHIFT } else { 0 })
    }

    /// Reports what the card took as one packet after a loss, if that is wrong (N8).
    fn judge(&mut self, link: &Link, loss: &Loss, report: &mut Report<'_>) {
        if loss.shows_dram {
            report.cards.show_dram(link, "has kept what came behind a lost segment", report.now);
        }
        let build = report.cards.build(link);
        let is_dram = build.memory == Some(TcpBuild::Dram);
        let (bytes, cause) = if is_dram && loss.taken.end > loss.segment.end {
            (&loss.taken, "a DRAM build hands it on with all that came behind it")
        } else {
            (&loss.segment, "the sender joined its packets")
        };
        let first = self.messages.iter().take_while(|(start, _)| *start <= bytes.start).last();
        let last = self.messages.iter().take_while(|(start, _)| *start < bytes.end).last();
        let len = (bytes.end - bytes.start) as usize;
        let crossing = Crossing::of(bytes.start, len).filter(|_| is_dram && bytes == &loss.taken);
        let harm = match last.filter(|(start, _)| *start > bytes.start) {
            Some((_, last)) => {
                format!("that reaches into {}. The card hangs on joined messages", name(Some(last)))
            }
            None if loss.taken.end == loss.segment.end => return,
            None => match crossing.and_then(|crossing| crossing.breach(build.scaled == Some(true))) {
                Some((_, how)) => format!("that {how}"),
                None => return,
            },
        };
        let text = format!(
            "a segment of {} was lost or late, and came in packet {}; {cause}, as one packet of {len} bytes {harm}",
            name(first.map(|(_, header)| header)),
            loss.moment.packet
        );
        report.fault(link, "N8", &text);
    }
}
