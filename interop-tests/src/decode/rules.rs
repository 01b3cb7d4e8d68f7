//! The rules of `spec/` that a header, a packet or a run of sequence numbers can break.

use std::collections::HashMap;
use std::net::IpAddr;

use accl_protocol::group::Channel;
use accl_protocol::header::{Header, Kind, Stamp, WORD};
use accl_transports::wire::{MAX_PACKET, MIN_PACKET};

use super::MAX_FLOWS;
use super::event::{Link, Transport};
use super::guess::{self, Framing};

/// A rule's number, and how it was broken.
pub type Breach = (&'static str, String);

/// The most communicators in which one sender has the same rank, and whose numbers are followed.
const COUNTERS: usize = 8;

/// How a packet lay among the messages of its flow.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub len: usize,
    /// Whether it is known where those messages start. Otherwise the rest means nothing.
    pub known: bool,
    /// Whether it holds bytes of more than one.
    pub joins: bool,
    /// Whether the last goes on in the next packet, and whether its payload has yet to start.
    pub open: bool,
    pub bare: bool,
    /// The message that it starts or continues, and whether it starts it.
    pub message: Option<Header>,
    pub starts: bool,
    /// The bytes at its end that follow a payload.
    pub padding: usize,
    /// Whether the capture shows it only as a part of a longer frame.
    pub is_cut: bool,
}

impl Shape {
    /// The first rule for packets to an FPGA that it breaks.
    pub fn breach(self, transport: Transport) -> Option<Breach> {
        let Self { len, known, joins, open, bare, is_cut, .. } = self;
        let (rule, what) = match () {
            () if !known => return None,
            () if joins => ("P1", "holds bytes of more than one message"),
            () if len > MAX_PACKET => ("P4", "is longer than 4096"),
            () if bare => ("P3", "does not hold a whole header and some payload"),
            () if open && (len < MIN_PACKET || !len.is_multiple_of(WORD)) => {
                ("P2", "does not end its message, so it must be a multiple of 64 and at least 128")
            }
            () if transport == Transport::Udp && !len.is_multiple_of(WORD) => {
                ("D2", "is not padded to a multiple of 64")
            }
            () => return None,
        };
        let origin = if is_cut { ", which offload cuts from this frame at the MSS," } else { "" };
        Some((rule, format!("a packet of {len} bytes{origin} {what}")))
    }
}

/// Why no receiver could go on after `header`.
pub fn fatal(header: &Header, framing: Framing) -> Option<Breach> {
    let Header { kind, count, stamp, .. } = *header;
    match framing {
        Framing::Cpu if !guess::is_text(kind) && stamp.context == 0 => {
            Some(("X1", "a header between CPU ranks has no stamp".into()))
        }
        Framing::Fpga if kind == Kind::Write || guess::is_text(kind) => {
            Some(("H1", format!("a header on a link with an FPGA has type {}", kind as u8)))
        }
        Framing::Fpga if kind == Kind::Eager && count == 0 => {
            Some(("P5", "an eager message is empty".into()))
        }
        _ => None,
    }
}

/// What else is wrong with a header on a link with an FPGA, whose receiver takes `segment` bytes at most.
pub fn with_fpga(header: &Header, transport: Transport, segment: Option<usize>) -> Option<Breach> {
    let Header { kind, count, tag, stream, stamp, .. } = *header;
    if stamp != Stamp::default() {
        Some(("H2", "bytes 32 to 63 of a header are not zero".into()))
    } else if let Some(id) = stream.filter(|&id| tag != u32::from(id)) {
        Some(("H4", format!("a message for stream {id} has tag {tag}")))
    } else if kind != Kind::Eager {
        (transport != Transport::Roce).then(|| ("U1", "only RDMA carries rendezvous to an FPGA".into()))
    } else {
        let segment = segment.filter(|&segment| count as usize > segment)?;
        Some(("E3", format!("a payload of {count} bytes is over the receiver's max_segment_size, {segment}")))
    }
}

/// The sequence numbers that are due (H5). They go by host, since a pair may use two connections (T2).
#[derive(Default)]
pub struct Sequences(HashMap<Key, Counters>);

/// The two hosts, and a header's `src`, `session` and `context`.
type Key = ([Option<IpAddr>; 2], u32, u16, u64);

struct Counters {
    /// The latest used comes first. An FPGA's header does not name its communicator, so there may be several.
    due: Vec<u32>,
    /// The packet that last used one.
    packet: u64,
}

impl Sequences {
    /// Takes the number of `header`, which came in `packet`. The capture may lack messages before `sure_from`.
    pub fn check(&mut self, link: &Link, header: &Header, packet: u64, sure_from: u64) -> Option<Breach> {
        let (seqn, context) = (header.seqn, header.stamp.context.get());
        if header.kind != Kind::Eager || header.stream.is_some() || Channel::Matched.carries(header) {
            return None;
        } else if self.0.len() == 4 * MAX_FLOWS {
            self.0.clear();
        }
        let hosts = [link.from, link.to].map(|end| end.ip());
        let key = (hosts, header.src, header.session, context);
        let counters = self.0.entry(key).or_insert_with(|| Counters { due: vec![seqn], packet });
        let sure = std::mem::replace(&mut counters.packet, packet) >= sure_from;
        if let Some(index) = counters.due.iter().position(|&due| due == seqn) {
            counters.due[index] = seqn.wrapping_add(1);
            counters.due[..=index].rotate_right(1);
            return None;
        }
        let ahead = |due: u32| seqn.wrapping_sub(due).cast_signed();
        let due = counters.due.iter().copied().min_by_key(|&due| ahead(due).unsigned_abs())?;
        counters.due.truncate(COUNTERS - 1);
        counters.due.insert(0, seqn.wrapping_add(1));
        let what = match ahead(due) {
            // A new communicator or job starts here.
            _ if seqn == 0 || !sure => return None,
            1 => "1 message is missing".into(),
            missing @ 2.. => format!("{missing} messages are missing"),
            _ => "it is repeated or late".into(),
        };
        Some(("H5", format!("seqn {seqn} came where {due} was due: {what}")))
    }
}
