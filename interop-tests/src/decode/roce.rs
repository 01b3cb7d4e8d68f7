//! From RoCE packets to SENDs and WRITEs (Q1 to Q5, Q14).

use std::net::SocketAddr;

use accl_protocol::header::{Header, Kind};
use accl_transports::wire::MAX_PACKET;
use accl_transports::wire::roce::{
    self, Body, COYOTE, HOST_BIT, OVERHEAD, Psn, ROCE_PORT, Request, Syndrome,
};

use super::event::{Message, Transport, What};
use super::flow::Flow;
use super::guess::{self, Framing};
use super::packet::{Packet, Span};
use super::reorder::Reorder;
use super::report::{Moment, Report};
use super::table::{Followed, Table};

/// The shortest packet: the base transport header and the checksum.
const MIN_LEN: usize = 16;

/// The payloads that fill a path's MTU (Q3).
const MTUS: [usize; 5] = [256, 512, 1024, 2048, 4096];

/// How far a sender goes on after a lost packet, with room to spare for a card's window (Q5).
const PATIENCE: u64 = 1024;

/// A number further than this from the one due is of a new connection, since each starts at random.
const REACH: usize = 1 << 14;

#[derive(Default)]
pub struct Connections {
    flows: Table<(SocketAddr, SocketAddr, u32), Direction>,
    /// A packet that the snap length cut, filled up with zeros.
    scratch: Vec<u8>,
}

struct Direction {
    flow: Flow,
    /// The position of the next packet. Its low 24 bits are the PSN.
    due: Option<u64>,
    /// Whether the snap length may have hidden packets since.
    blind: bool,
    early: Reorder<Part>,
    /// Whether a WRITE or a SEND is under way. `None` until an operation's first packet has been seen.
    within: Option<Option<bool>>,
    write: Option<Write>,
    /// The latest write, while it is not known whether the flow is ACCL. An FPGA's may start with one.
    unclaimed: Option<(Moment, Write)>,
}

/// What a packet says beside its payload.
#[derive(Clone, Copy)]
struct Part {
    /// Or the opcode of an operation that ACCL does not use.
    request: Result<Request, u8>,
    /// Whether it is whole, one packet for sure, and has a standard checksum.
    standard: bool,
}

struct Write {
    header: Header,
    kept: Vec<u8>,
    /// The length that its first packet gave, unless that is Coyote's (Q8).
    stated: Option<u32>,
}

/// Whether a datagram is RoCE. CPU ranks without cards take it at their own ports (Q13).
pub fn carries(packet: &Packet<'_>) -> bool {
    let bytes = packet.payload.seen;
    let has_header = matches!(bytes, [..32, flags, 0xff, 0xff, 0, ..] if flags & 0xcf == 0);
    packet.to.port() == ROCE_PORT
        || (has_header
            && (packet.from.ip() == packet.to.ip() || !packet.payload.is_whole())
            && guess::header(bytes).is_none())
        || (has_header
            && is_intact(packet, Span::whole(&bytes[..first_len(packet.payload).min(bytes.len())]))
                == Some(true))
}

impl Connections {
    pub fn take(&mut self, packet: &Packet<'_>, report: &mut Report<'_>) {
        let mut rest = packet.payload;
        while rest.seen.len() >= MIN_LEN - 4 {
            let datagram = rest.take(first_len(rest));
            // Its length is that of one packet unless the snap length hides the next one's header.
            let (len, hidden) =
                (datagram.len.min(MAX_PACKET + OVERHEAD), !datagram.is_whole() && rest.len == 0);
            let whole = if datagram.is_whole() {
                datagram.seen
            } else {
                self.scratch.clear();
                self.scratch.extend_from_slice(datagram.seen);
                self.scratch.resize(len, 0);
                &self.scratch
            };
            let Some(roce::Packet { queue_pair, psn, body }) = roce::Packet::decode(whole) else { return };
            let new = |report: &Report<'_>| Some(Direction::new(packet, report));
            let Some(direction) = self.flows.follow((packet.from, packet.to, queue_pair), report, new) else {
                return;
            };
            let flow = &direction.flow;
            let intact = is_intact(packet, datagram);
            if packet.overstated {
                flow.fault(("Q9", format!("packet {} is shorter than its IP header says", psn.0)), report);
            } else if intact == Some(false) {
                flow.fault(("Q4", format!("packet {} has a wrong checksum", psn.0)), report);
                continue;
            }
            let (request, payload) = match body {
                Body::Request(request, payload) => {
                    let seen = datagram.seen.get(request.header_len()..).unwrap_or_default();
                    (Ok(request), Span { seen: &seen[..seen.len().min(payload.len())], len: payload.len() })
                }
                Body::Unused(opcode) => (Err(opcode), Span::whole(&[])),
                Body::Reply(Syndrome::Fatal(code)) => {
                    flow.fault(
                        ("Q3", format!("the sender refused packet {} with NAK code {code}", psn.0)),
                        report,
                    );
                    continue;
                }
                Body::Reply(_) => continue,
            };
            direction.take(psn, Part { request, standard: intact == Some(true) }, payload, report);
            direction.blind = hidden;
        }
    }

    pub fn finish(self, report: &mut Report<'_>) {
        self.flows.finish(report);
    }
}

impl Direction {
    fn new(packet: &Packet<'_>, report: &Report<'_>) -> Self {
        let flow = Flow::new(report.link(Transport::Roce, packet.from, packet.to), false);
        Self {
            flow,
            due: None,
            blind: false,
            early: Reorder::default(),
            within: None,
            write: None,
            unclaimed: None,
        }
    }

    fn take(&mut self, psn: Psn, part: Part, payload: Span<'_>, report: &mut Report<'_>) {
        let ahead = |due: u64| psn.since(Psn(due as u32));
        if self.due.is_some_and(|due| ahead(due).unsigned_abs() > REACH) {
            self.finish(report);
            self.flow.note(&format!("packet numbers start anew at {}", psn.0), report);
            self.due = None;
        }
        let due = *self.due.get_or_insert(psn.0.into());
        let Ok(ahead) = u64::try_from(ahead(due)) else {
            return report.summary.repeated += u64::from(self.flow.ours);
        };
        if ahead == 0 || self.blind || self.flow.is_unknown() {
            self.admit(due + ahead, part, payload, report);
        } else {
            if self.early.first().is_none() {
                self.flow
                    .note(&format!("packet {} came where {} was due (Q5)", psn.0, due & 0xff_ffff), report);
            }
            report.summary.early += 1;
            self.early.hold(due + ahead, payload, part, report);
        }
        self.release((due + ahead).saturating_sub(PATIENCE), report);
    }

    /// Admits the packets whose turn has come, and those up to `given_up` whatever is missing before them.
    fn release(&mut self, given_up: u64, report: &mut Report<'_>) {
        while let Some(due) = self.due
            && let Some((at, held)) = self.early.pop(due.max(given_up), report)
        {
            if at >= due {
                self.admit(at, held.about, held.bytes(), report);
            }
        }
    }

    fn admit(&mut self, at: u64, part: Part, payload: Span<'_>, report: &mut Report<'_>) {
        let (psn, len) = (at & 0xff_ffff, payload.len);
        if let Some(due) = self.due.replace(at + 1).filter(|&due| due != at) {
            if !self.blind {
                self.flow
                    .note(&format!("the capture lacks {} packets before packet {psn}", at - due), report);
            }
            self.break_off(report);
        }
        let request = match part.request {
            Ok(request) => request,
            Err(opcode) => {
                return self.flow.fault(
                    ("Q3", format!("packet {psn} has opcode {opcode}, and is neither SEND nor WRITE")),
                    report,
                );
            }
        };
        if self.within.is_some_and(|within| within != (!request.first).then_some(request.is_write)) {
            self.flow
                .fault(("Q3", format!("packet {psn} does not continue the operation before it")), report);
            self.break_off(report);
        } else if payload.is_whole() && (len > MAX_PACKET || (!request.last && !MTUS.contains(&len))) {
            self.flow
                .fault(("Q3", format!("packet {psn} holds {len} bytes, which is no path's MTU")), report);
        }
        self.within = Some((!request.last).then_some(request.is_write));
        if request.is_write {
            self.write(request, part.standard, payload, report);
        } else {
            self.send(request, payload, report);
        }
    }

    fn send(&mut self, request: Request, payload: Span<'_>, report: &mut Report<'_>) {
        let done = || guess::header(payload.seen).filter(|(header, _)| header.kind == Kind::Done);
        if let Some((moment, write)) = self.unclaimed.take()
            && let Some((_, framing)) = done()
        {
            let now = std::mem::replace(&mut report.now, moment);
            self.flow.confirm(framing, report);
            self.deliver(write, report);
            report.now = now;
        }
        let shape = self.flow.feed(payload, report);
        if shape.known && payload.is_whole() && (shape.joins || shape.open == request.last) {
            self.flow.fault(("Q1", "a SEND is not one message".into()), report);
            self.flow.lose(report);
        }
        if request.last && self.flow.framing == Some(Framing::Fpga) && !self.flow.is_between() {
            self.flow.lose(report);
        }
    }

    fn write(&mut self, request: Request, standard: bool, payload: Span<'_>, report: &mut Report<'_>) {
        if let Some(target) = request.target {
            let (address, host) = (target.address & !HOST_BIT, target.address & HOST_BIT != 0);
            let header = Header { kind: Kind::Write, address, host, ..Header::default() };
            let stated = (standard || target.len as usize != payload.len).then_some(target.len);
            self.write = Some(Write { header, kept: Vec::new(), stated });
        }
        let Some(Write { header, kept, .. }) = &mut self.write else { return };
        if kept.len() == header.count as usize {
            kept.extend_from_slice(
                &payload.seen[..payload.seen.len().min(report.payload_bytes - kept.len())],
            );
        }
        header.count = header.count.saturating_add(payload.len as u32);
        let Some(write) = self.write.take_if(|_| request.last) else { return };
        let len = write.header.count;
        if let Some(stated) = write.stated.filter(|&stated| stated != len && standard) {
            self.flow.fault(("Q3", format!("a WRITE of {len} bytes states a length of {stated}")), report);
        }
        self.deliver(write, report);
    }

    fn deliver(&mut self, write: Write, report: &mut Report<'_>) {
        if !self.flow.ours {
            return self.unclaimed = Some((report.now, write));
        }
        let count = write.header.count.max(write.stated.unwrap_or(0));
        let (header, lacks) = (Header { count, ..write.header }, (count - write.header.count) as usize);
        report.emit(&self.flow.link, What::Message(Message { header, payload: &write.kept, lacks }));
    }

    /// Gives up the operation that is under way.
    fn break_off(&mut self, report: &mut Report<'_>) {
        if let Some(write) = self.write.take() {
            self.deliver(write, report);
        }
        self.flow.lose(report);
        self.flow.excuse(report);
        self.within = None;
    }
}

impl Followed for Direction {
    fn is_ours(&self) -> bool {
        self.flow.ours
    }

    fn finish(&mut self, report: &mut Report<'_>) {
        self.release(u64::MAX, report);
        self.break_off(report);
        self.flow.finish(report);
    }
}

/// Whether the checksum of `datagram` is right (Q4). `None` if it cannot be told, or is Coyote's (Q7).
fn is_intact(packet: &Packet<'_>, datagram: Span<'_>) -> Option<bool> {
    let (SocketAddr::V4(from), SocketAddr::V4(to)) = (packet.from, packet.to) else { return None };
    (datagram.is_whole() && !datagram.seen.ends_with(&COYOTE))
        .then(|| roce::Flow { from, to }.verifies(datagram.seen))
}

/// The length of the packet that `bytes` start with. Offload may have joined later ones to it.
fn first_len(bytes: Span<'_>) -> usize {
    let header = |at: usize| bytes.seen.get(at..)?.first_chunk::<{ MIN_LEN - 4 }>();
    let Some(first) = header(0) else { return bytes.len };
    let psn = |&[.., a, b, c]: &[u8; MIN_LEN - 4]| Psn(u32::from_be_bytes([0, a, b, c]));
    // It has the same keys, and the next number unless one of the two is a reply.
    let follows =
        |next: &[u8; MIN_LEN - 4]| psn(next) == psn(first).plus(1) || next[0] == REPLY || first[0] == REPLY;
    let searched =
        bytes.seen.get(MIN_LEN + 2..bytes.seen.len().min(MAX_PACKET + OVERHEAD + 8)).unwrap_or_default();
    let mut starts = memchr::memmem::find_iter(searched, &first[2..8]).map(|at| MIN_LEN + at);
    starts.find(|&at| at.is_multiple_of(4) && header(at).is_some_and(follows)).unwrap_or(bytes.len)
}

/// The opcode of a reply.
const REPLY: u8 = 17;
