//! Datagrams with an FPGA (D1 to D4), and between CPU ranks (D8, D9).

use std::net::SocketAddr;

use accl_peer::cluster::TransportKind;
use accl_protocol::header::{Header, Kind, WORD};
use accl_transports::wire::udp::{PREFIX, Prefix, Purpose, is_neighbour};
use accl_transports::wire::{Greeting, MAX_PACKET};

use super::event::Transport;
use super::flow::Flow;
use super::guess::{self, Framing};
use super::packet::{Packet, Span};
use super::report::Report;
use super::table::{Followed, Table};

/// The shortest datagram that offload joins to others on a usual route: IPv6's least MTU, less headers.
const MIN_SEGMENT: usize = 1280 - 48;

/// Credit grows by less than this from one datagram to the next (D10).
const MAX_GRANT: u64 = 1 << 24;

#[derive(Default)]
pub struct Links {
    flows: Table<(SocketAddr, SocketAddr), Direction>,
}

struct Direction {
    flow: Flow,
    tap: (u32, u8),
    /// Between CPU ranks: the number of the next data datagram.
    due: Option<u32>,
}

impl Links {
    pub fn take(&mut self, packet: &Packet<'_>, report: &mut Report<'_>) {
        let (from, to, bytes) = (packet.from, packet.to, packet.payload);
        let on_quic = report.cluster.is_some_and(|cluster| cluster.transport == TransportKind::Quic);
        if (on_quic && report.is_listed(from, to))
            || (starts_quic(bytes) && self.flows.find(&(from, to)).is_none())
        {
            return report.summary.encrypted += 1;
        }
        let direction = self.flows.follow((from, to), report, |report| {
            let listed = report.is_listed(from, to);
            let mut flow = Flow::new(report.link(Transport::Udp, from, to), listed);
            // A count of 160 makes a header start as a prefix does, so a header is tried first.
            let framing = match guess::find(bytes, Some(Framing::Fpga), listed) {
                Some(_) => Framing::Fpga,
                None => Prefix::decode(bytes.seen).filter(is_likely).map(|_| Framing::Cpu)?,
            };
            flow.framing.get_or_insert(framing);
            Some(Direction { flow, tap: packet.tap, due: None })
        });
        // A capture of several interfaces shows a datagram on each that it passes.
        let Some(direction) = direction.filter(|direction| direction.tap == packet.tap) else { return };
        match direction.flow.framing {
            Some(Framing::Cpu) => direction.between_cpus(bytes, report),
            _ => direction.with_fpga(packet, report),
        }
    }

    pub fn finish(self, report: &mut Report<'_>) {
        self.flows.finish(report);
    }
}

impl Direction {
    fn with_fpga(&mut self, packet: &Packet<'_>, report: &mut Report<'_>) {
        let (flow, bytes) = (&mut self.flow, packet.payload);
        let header = guess::header(bytes.seen).map(|(header, _)| header);
        if let Some((current, next)) = flow.current().zip(header)
            && next.kind == Kind::Eager
            && is_neighbour(&current, &next)
            && guess::find(bytes, flow.framing, false).is_some()
        {
            flow.confirm(Framing::Fpga, report);
            flow.lose(report);
            let text =
                format!("the first datagram of message {} came within message {}", next.seqn, current.seqn);
            flow.fault(("D4", text), report);
            flow.start();
        } else if flow.is_between()
            && bytes.seen.len() >= WORD
            && header.is_none()
            && !is_flawed_header(bytes.seen)
        {
            flow.fault(("D4", format!("a datagram of {} bytes starts no message", bytes.len)), report);
            flow.lose(report);
        }
        let shape = flow.feed(bytes, report);
        if packet.fragmented {
            flow.fault(("D1", format!("a datagram of {} bytes is in IP fragments", bytes.len)), report);
        }
        let offloaded =
            |rule: &str| matches!(rule, "P1" | "P4") && !packet.fragmented && !packet.is_as_on_the_wire();
        flow.judge(shape, offloaded, report);
    }

    fn between_cpus(&mut self, mut bytes: Span<'_>, report: &mut Report<'_>) {
        let mut segment = None;
        while bytes.len > 0 {
            let Some(prefix) = Prefix::decode(bytes.seen) else {
                if bytes.is_whole() {
                    let text = format!("a datagram of {} bytes has no prefix", bytes.len);
                    return self.flow.fault(("D8", text), report);
                }
                return self.go_blind(report);
            };
            let len = match prefix.purpose {
                Purpose::Data => *segment.get_or_insert_with(|| first_len(bytes, &prefix)),
                Purpose::Hello | Purpose::Welcome => PREFIX + WORD,
                _ => PREFIX,
            };
            let mut body = bytes.take(len);
            body.take(PREFIX);
            // The snap length may hide that this is several datagrams.
            let hidden = !body.is_whole() && bytes.len == 0 && body.len > MIN_SEGMENT;
            self.admit(&prefix, if hidden { Span::whole(body.seen) } else { body }, report);
            if hidden {
                self.go_blind(report);
            }
        }
    }

    fn admit(&mut self, prefix: &Prefix, body: Span<'_>, report: &mut Report<'_>) {
        let (flow, number) = (&mut self.flow, prefix.number.get());
        let greeting = Greeting::decode(body.seen).filter(|_| prefix.purpose != Purpose::Data);
        if number == 0 && (self.due.is_none() || (greeting.is_some() && self.due != Some(0))) {
            flow.finish(report);
            flow.start();
            self.due = Some(0);
        }
        if let Some(greeting) = greeting {
            flow.greet(&greeting, report);
        }
        let due = *self.due.get_or_insert(number);
        match number.wrapping_sub(due).cast_signed() {
            0 => {}
            ..0 if prefix.purpose == Purpose::Data => {
                return flow.fault(
                    ("D9", format!("datagram {number} came where {due} was due: it is repeated or late")),
                    report,
                );
            }
            ..0 => return,
            missing => {
                flow.fault(
                    ("D9", format!("datagram {number} came where {due} was due: {missing} missing")),
                    report,
                );
                self.go_blind(report);
            }
        }
        self.due = Some(number.wrapping_add(u32::from(prefix.purpose == Purpose::Data)));
        match prefix.purpose {
            Purpose::Data => drop(self.flow.feed(body, report)),
            Purpose::Goodbye => {
                self.flow.finish(report);
                self.flow.note("the sender said goodbye", report);
            }
            _ => {}
        }
    }

    fn go_blind(&mut self, report: &mut Report<'_>) {
        self.flow.lose(report);
        self.flow.excuse(report);
        self.due = None;
    }
}

impl Followed for Direction {
    fn is_ours(&self) -> bool {
        self.flow.ours
    }

    fn finish(&mut self, report: &mut Report<'_>) {
        self.flow.finish(report);
    }
}

/// Takes the start of a datagram that met a closed port.
pub fn bounce(packet: &Packet<'_>, report: &mut Report<'_>) {
    if let Some((header, Framing::Fpga)) = guess::header(packet.payload.seen) {
        let link = report.link(Transport::Udp, packet.from, packet.to);
        report.cards.bounce(&link, &header, report.now);
    }
}

/// Whether a datagram is padded as QUIC's first is, and has a long header of version 1 (RFC 9000).
fn starts_quic(bytes: Span<'_>) -> bool {
    matches!(bytes.seen, [0x80..=0xff, 0, 0, 0, 1, 8..=20, ..])
        && bytes.len >= 1200
        && guess::header(bytes.seen).is_none()
        && Prefix::decode(bytes.seen).is_none()
}

/// Whether a flow's first prefix is one, and not the start of an FPGA's payload.
fn is_likely(prefix: &Prefix) -> bool {
    prefix.credit.get() >> 56 == 0 && (prefix.credit != 0 || prefix.purpose != Purpose::Data)
}

/// Whether `bytes` start with a header that breaks a rule of its own, rather than with payload.
fn is_flawed_header(bytes: &[u8]) -> bool {
    let header = bytes.first_chunk().and_then(|word| Header::decode(word).ok());
    header.is_some_and(|header| (WORD + header.payload_len()).next_multiple_of(WORD) == bytes.len())
}

/// The length of the data datagram that `bytes` start with. Offload may have joined later ones to it.
fn first_len(bytes: Span<'_>, prefix: &Prefix) -> usize {
    let follows = |at: &usize| {
        Prefix::decode(&bytes.seen[*at..]).is_some_and(|next| {
            let is_granted = next.credit.get().wrapping_sub(prefix.credit.get()) < MAX_GRANT;
            next.number == prefix.number.get().wrapping_add(1)
                && (is_granted || next.purpose == Purpose::Receipt)
        })
    };
    let searched = &bytes.seen[..bytes.seen.len().min(MAX_PACKET + 1)];
    // After data, a receiver's offload may put a datagram that is only a prefix.
    let followers = [Purpose::Data, Purpose::Status, Purpose::Goodbye, Purpose::Query, Purpose::Receipt];
    (PREFIX + 1..searched.len())
        .filter(|&at| followers.iter().any(|&purpose| searched[at] == purpose as u8))
        .find(follows)
        .unwrap_or(bytes.len)
}
