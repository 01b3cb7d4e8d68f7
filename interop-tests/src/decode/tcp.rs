//! Putting TCP segments in order (T5, T6, T8).

use std::net::SocketAddr;

use accl_protocol::settings::RankKind;
use etherparse::{TcpOptionElement, TcpSlice};

use super::event::Transport;
use super::flow::Flow;
use super::guess::Framing;
use super::packet::{Packet, Span};
use super::reorder::Reorder;
use super::report::Report;
use super::table::{Followed, Table};

/// The longest segment at Ethernet's usual MTU.
const USUAL_MSS: usize = 1460;

/// No window is wider (RFC 7323), so a segment further off is of another connection.
const MAX_WINDOW: u32 = 1 << 30;

#[derive(Default)]
pub struct Connections {
    flows: Table<(SocketAddr, SocketAddr), Direction>,
}

struct Direction {
    flow: Flow,
    /// The position of the next byte. Its low 32 bits are the sequence number.
    due: u64,
    /// How far the receiver has come, as last seen while a segment was waiting.
    acknowledged: u64,
    /// The sequence number of the SYN, and the MSS that the two ends named.
    syn: Option<u32>,
    mss: Option<usize>,
    /// The position of the FIN, which may overtake data.
    fin: Option<u64>,
    ended: bool,
    early: Reorder<Origin>,
}

/// What is known of whether a segment was on the wire as the capture shows it.
#[derive(Clone, Copy)]
enum Origin {
    Wire,
    Unsure,
    Offload,
}

impl Connections {
    pub fn take(&mut self, packet: &Packet<'_>, header: &TcpSlice<'_>, report: &mut Report<'_>) {
        let (from, to, number) = (packet.from, packet.to, header.sequence_number());
        let mut mss = header.syn().then(|| stated_mss(header)).flatten();
        if (header.syn() || report.held > 0)
            && let Some(back) = self.flows.find(&(to, from)).filter(|_| header.ack())
        {
            if header.syn() {
                mss = mss.into_iter().chain(back.mss).min();
                back.mss = mss;
            }
            back.acknowledged = back.position(header.acknowledgment_number());
        }
        let closes = header.fin() || header.rst();
        if packet.payload.len == 0 && !header.syn() && !closes {
            return;
        }
        let new = |report: &Report<'_>| Direction::new(packet, number, report);
        let Some(direction) = self.flows.follow((from, to), report, |report| Some(new(report))) else {
            return;
        };
        let distance = number.wrapping_sub(direction.due as u32).cast_signed().unsigned_abs();
        if if header.syn() { direction.syn != Some(number) } else { distance > MAX_WINDOW && !header.rst() } {
            direction.finish(report);
            *direction = new(report);
            if header.syn() {
                (direction.syn, direction.mss, direction.due) = (Some(number), mss, direction.due + 1);
                direction.flow.start();
            }
        }
        let at = direction.position(number) + u64::from(header.syn());
        if header.rst() {
            return direction.close("reset", report);
        } else if packet.payload.len > 0 {
            direction.take(at, packet, header.options().len(), report);
        }
        if header.fin() {
            direction.fin = Some(at + packet.payload.len as u64);
        }
        // What the receiver has, and the capture has not, will not come again.
        direction.release(direction.acknowledged, report);
    }

    pub fn finish(self, report: &mut Report<'_>) {
        self.flows.finish(report);
    }
}

impl Direction {
    fn new(packet: &Packet<'_>, number: u32, report: &Report<'_>) -> Self {
        let link = report.link(Transport::Tcp, packet.from, packet.to);
        Self {
            flow: Flow::new(link, report.is_listed(packet.from, packet.to)),
            // This leaves room for segments from before the first.
            due: 1 << 32 | u64::from(number),
            acknowledged: 0,
            syn: None,
            mss: None,
            fin: None,
            ended: false,
            early: Reorder::default(),
        }
    }

    fn position(&self, number: u32) -> u64 {
        self.due.wrapping_add_signed(number.wrapping_sub(self.due as u32).cast_signed().into())
    }

    fn take(&mut self, at: u64, packet: &Packet<'_>, options: usize, report: &mut Report<'_>) {
        let (bytes, mss, ours) = (packet.payload, self.mss, u64::from(self.flow.ours));
        let origin = || match mss {
            Some(mss) if bytes.len + options > mss => Origin::Offload,
            _ if packet.is_as_on_the_wire() => Origin::Wire,
            None if bytes.len + options > USUAL_MSS => Origin::Offload,
            _ => Origin::Unsure,
        };
        if at <= self.due || self.flow.is_unknown() {
            report.summary.repeated += ours * u64::from(at < self.due);
            self.feed(at, bytes, origin, report);
        } else {
            report.summary.early += ours;
            self.early.hold(at, bytes, origin(), report);
        }
    }

    /// Feeds the segments whose turn has come, and those up to `given_up` whatever is missing before them.
    fn release(&mut self, given_up: u64, report: &mut Report<'_>) {
        while let Some((at, held)) = self.early.pop(self.due.max(given_up), report) {
            self.feed(at, held.bytes(), || held.about, report);
        }
        if let Some(fin) = self.fin.take_if(|fin| *fin <= self.due.max(given_up)) {
            self.skip_to(fin, report);
            if self.flow.current().is_some() && self.flow.framing == Some(Framing::Fpga) {
                self.flow.fault(("T4", "the connection closes within a message".into()), report);
            }
            self.close("closed", report);
        }
    }

    fn feed(
        &mut self,
        at: u64,
        mut bytes: Span<'_>,
        origin: impl FnOnce() -> Origin,
        report: &mut Report<'_>,
    ) {
        self.skip_to(at, report);
        let repeated = bytes.take((self.due - at) as usize).len;
        self.due += bytes.len as u64;
        if self.ended || bytes.len == 0 {
            return;
        }
        let shape = self.flow.feed(bytes, report);
        // A receiver's offload joins whole packets, however short. An FPGA has none.
        let may_be_joined = shape.joins && !shape.open && self.flow.link.to.kind != Some(RankKind::Fpga);
        let offloaded = |_: &str| match origin() {
            Origin::Wire => false,
            Origin::Unsure => may_be_joined,
            Origin::Offload => true,
        };
        if repeated == 0 {
            self.flow.judge(shape, offloaded, report);
        }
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

fn stated_mss(header: &TcpSlice<'_>) -> Option<usize> {
    header.options_iterator().map_while(Result::ok).find_map(|option| match option {
        TcpOptionElement::MaximumSegmentSize(mss) => Some(mss.into()),
        _ => None,
    })
}
