//! Putting the segments of one direction in order (T5, T6, T8), and showing a card's to `card`.

use accl_protocol::header::WORD;
use accl_protocol::settings::RankKind;

use super::Syn;
use crate::decode::card::Receiver;
use crate::decode::event::Transport;
use crate::decode::flow::Flow;
use crate::decode::guess::{self, Framing};
use crate::decode::packet::{Packet, Span};
use crate::decode::reorder::Reorder;
use crate::decode::report::Report;
use crate::decode::table::Followed;

/// The longest segment at Ethernet's usual MTU.
const USUAL_MSS: usize = 1460;

pub struct Direction {
    pub flow: Flow,
    /// The position of the next byte. Its low 32 bits are the sequence number.
    pub due: u64,
    /// How far the receiver has come, as last seen while a segment was waiting.
    pub acknowledged: u64,
    /// The sender's SYN, and the lesser MSS that the two ends named.
    pub syn: Option<Syn>,
    pub mss: Option<usize>,
    /// Whether that SYN is all that the connection has seen so far.
    pub dialling: bool,
    /// The position of the FIN, which may overtake data.
    pub fin: Option<u64>,
    pub ended: bool,
    early: Reorder<Origin>,
    /// The card that it leads to.
    pub receiver: Option<Receiver>,
    /// Where its segments were first captured, and its acknowledgements. Copies from elsewhere are no news to the card.
    tap: (u32, u8),
    pub back_tap: Option<(u32, u8)>,
}

/// What is known of whether a segment was on the wire as the capture shows it.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Wire,
    Unsure,
    /// It is one of those into which the sender's offload cuts a longer frame.
    Cut,
    Offload,
}

impl Direction {
    pub fn new(packet: &Packet<'_>, number: u32, report: &Report<'_>) -> Self {
        let link = report.link(Transport::Tcp, packet.from, packet.to);
        Self {
            flow: Flow::new(link, report.is_listed(packet.from, packet.to)),
            // This leaves room for segments from before the first.
            due: 1 << 32 | u64::from(number),
            acknowledged: 0,
            syn: None,
            mss: None,
            dialling: false,
            fin: None,
            ended: false,
            early: Reorder::default(),
            receiver: (link.to.kind == Some(RankKind::Fpga)).then(Receiver::default),
            tap: packet.tap,
            back_tap: None,
        }
    }

    /// Takes the handshake, which may have shown only now that the receiver is a card.
    pub fn meet(&mut self, senders: Option<&Syn>, receivers: &Syn, report: &Report<'_>) {
        if self.flow.link.to.ip().is_some_and(|ip| report.cards.is_card(ip)) {
            self.flow.link.to.kind = Some(RankKind::Fpga);
            self.flow.framing = Some(Framing::Fpga);
            self.receiver.get_or_insert_default();
        }
        if let Some(receiver) = &mut self.receiver {
            receiver.shift = senders.map(|senders| if senders.shift > 0 { receivers.shift } else { 0 });
        }
    }

    pub fn position(&self, number: u32) -> u64 {
        self.due.wrapping_add_signed(number.wrapping_sub(self.due as u32).cast_signed().into())
    }

    pub fn probe(&mut self, number: u32, report: &mut Report<'_>) {
        let at = self.position(number);
        if let Some(receiver) = self.receiver.as_mut().filter(|_| self.flow.ours && !self.ended) {
            receiver.probe(&self.flow.link, at, report);
        }
    }

    pub fn take(&mut self, mut at: u64, packet: &Packet<'_>, options: usize, report: &mut Report<'_>) {
        self.dialling = false;
        let (mut bytes, link) = (packet.payload, self.flow.link);
        // A card heeds no MSS (P6).
        let mss = self.mss.filter(|_| link.from.kind != Some(RankKind::Fpga));
        let room = mss.map(|mss| mss.saturating_sub(options).max(WORD)).filter(|&room| bytes.len > room);
        let is_long = self.mss.is_none() && bytes.len + options > USUAL_MSS;
        // The checksum is dear, so this is asked only where it matters.
        let origin = || match room {
            Some(_) => Origin::Cut,
            None if packet.is_as_on_the_wire() => Origin::Wire,
            None if is_long => Origin::Offload,
            None => Origin::Unsure,
        };
        let may_lead_to_fpga = self.flow.framing != Some(Framing::Cpu)
            && (!self.flow.is_unknown() || guess::header(bytes.seen).is_some());
        let limit = room.filter(|_| may_lead_to_fpga).unwrap_or(bytes.len);
        while bytes.len > 0 {
            let segment = bytes.take(limit);
            if let Some(receiver) = self.receiver.as_mut().filter(|_| self.tap == packet.tap) {
                receiver.segment(at, segment.len, report.now);
            }
            let ours = u64::from(self.flow.ours);
            if at <= self.due || self.flow.is_unknown() {
                report.summary.repeated += ours * u64::from(at < self.due);
                self.feed(at, segment, origin, report);
            } else {
                report.summary.early += ours;
                self.early.hold(at, segment, origin(), report);
            }
            at += segment.len as u64;
        }
    }

    /// Feeds the segments whose turn has come, and those up to `given_up` whatever is missing before them.
    pub fn release(&mut self, given_up: u64, report: &mut Report<'_>) {
        while let Some((at, held)) = self.early.pop(self.due.max(given_up), report) {
            self.feed(at, held.bytes(), || held.about, report);
        }
        if let Some(fin) = self.fin.take_if(|fin| *fin <= self.due.max(given_up)) {
            self.skip_to(fin, report);
            if self.flow.current().is_some() && self.flow.framing == Some(Framing::Fpga) {
                self.flow.fault(("T4", "the connection closes within a message".into()), report);
            }
            self.tell_card_of_close(report);
            self.close("closed", report);
        }
    }

    fn feed(&mut self, at: u64, mut bytes: Span<'_>, origin: impl Fn() -> Origin, report: &mut Report<'_>) {
        self.skip_to(at, report);
        let repeated = bytes.take((self.due - at) as usize).len;
        self.due += bytes.len as u64;
        if self.ended || bytes.len == 0 {
            return;
        }
        let mut shape = self.flow.feed(bytes, report);
        if repeated > 0 {
            return;
        }
        if shape.breach(Transport::Tcp).is_some() {
            let origin = origin();
            shape.is_cut = origin == Origin::Cut;
            // A receiver's offload joins whole packets, however short. An FPGA has none.
            let to_fpga = self.flow.link.to.kind == Some(RankKind::Fpga);
            let offloaded = match origin {
                Origin::Wire => false,
                Origin::Unsure => shape.joins && !shape.open && !to_fpga,
                Origin::Cut => !to_fpga,
                Origin::Offload => true,
            };
            self.flow.judge(shape, |_| offloaded, report);
        }
        if let Some(receiver) = self.receiver.as_mut().filter(|_| self.flow.ours) {
            receiver.packet(&self.flow.link, at, shape, || origin() != Origin::Offload, report);
        }
        let kinds = [self.flow.link.from.kind, self.flow.link.to.kind];
        report.summary.unknown_card |= shape.known && kinds == [None, None];
    }

    fn skip_to(&mut self, at: u64, report: &mut Report<'_>) {
        if at > self.due && !self.ended {
            let len = (at - self.due) as usize;
            self.flow.note(&format!("the capture lacks {len} bytes of the connection"), report);
            self.flow.feed(Span { seen: &[], len }, report);
            self.flow.excuse(report);
        }
        self.due = self.due.max(at);
    }

    pub fn reset(&mut self, at: u64, packet: &Packet<'_>, report: &mut Report<'_>) {
        // A dialler resets an answer that is not for its SYN, and dials on (N5).
        if self.dialling {
            return;
        }
        // A card heeds only a reset with the very number that is due (`rx_engine.cpp:1572`).
        if (at == self.due || at == self.acknowledged) && self.tap == packet.tap {
            self.tell_card_of_close(report);
        }
        self.close("reset", report);
    }

    fn tell_card_of_close(&self, report: &mut Report<'_>) {
        if self.receiver.is_some() && !self.ended && (self.flow.ours || report.cluster.is_none()) {
            report.cards.close(&self.flow.link, report.now);
        }
    }

    fn close(&mut self, how: &str, report: &mut Report<'_>) {
        self.fin = None;
        self.finish(report);
        if !std::mem::replace(&mut self.ended, true) {
            self.flow.note(&format!("the sender {how} the connection"), report);
        }
    }
}

impl Followed for Direction {
    fn is_ours(&self) -> bool {
        self.flow.ours && !self.ended
    }

    fn finish(&mut self, report: &mut Report<'_>) {
        self.release(u64::MAX, report);
        self.flow.finish(report);
    }
}
