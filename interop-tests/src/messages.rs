//! From a link's recorded packets to its messages, and how two lists of messages differ.

use std::fmt;

use accl_protocol::Rank;
use accl_protocol::header::{Header, Kind, WORD};

use crate::trace::{Backend, Packet, Trace};

/// The RDMA opcode of a write, in the emulator's packet prefix.
const WRITE: u8 = 1;

/// One whole message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// Its header. A write has only its kind, count and address.
    pub header: Header,
    /// Its payload, without padding.
    pub payload: Vec<u8>,
    /// When its last packet was seen.
    pub order: u64,
}

/// The messages that `from` sent `to`, in order.
pub fn recorded(trace: &Trace, from: Rank, to: Rank) -> Result<Vec<Message>, String> {
    let mut packets = trace.ranks[from].packets.iter().filter(|packet| packet.dest == trace.ranks[to].node);
    let mut messages = Vec::new();
    while let Some(first) = packets.next() {
        let message = assemble(trace.backend, first, &mut packets);
        messages.push(message.map_err(|reason| {
            format!("message {} from rank {from} to rank {to}: {reason}", messages.len())
        })?);
    }
    Ok(messages)
}

/// The first difference between the messages `sent` and those `expected`, and how many more differ.
///
/// It compares what a receiver acts on, so not the session or the host flag, and of addresses only
/// those that the receiver chose. Offers are compared last, since on an FPGA a write can overtake one.
pub fn difference(sent: &[Message], expected: &[Message]) -> Option<String> {
    let [sent, expected] = [sent, expected].map(|messages| {
        let mut messages: Vec<&Message> = messages.iter().collect();
        messages.sort_by_key(|message| message.header.kind == Kind::Offer);
        messages
    });
    let describe = |index: usize| match (sent.get(index), expected.get(index)) {
        (Some(ours), Some(theirs)) if ours.essence() != theirs.essence() => {
            Some(format!("is {ours}; expected {theirs}"))
        }
        (Some(ours), Some(theirs)) => {
            bytes_difference(&ours.payload, &theirs.payload).map(|text| format!("({ours}) {text}"))
        }
        (Some(ours), None) => Some(format!("is {ours}; expected no more")),
        (None, theirs) => theirs.map(|theirs| format!("is missing; expected {theirs}")),
    };
    let mut differences =
        (0..sent.len().max(expected.len())).filter_map(|index| Some((index, describe(index)?)));
    let (index, first) = differences.next()?;
    Some(match differences.count() {
        0 => format!("message {index} {first}"),
        more => format!("message {index} {first}; {more} more differ"),
    })
}

/// The first difference between two byte strings, and how many more bytes differ.
pub fn bytes_difference(found: &[u8], expected: &[u8]) -> Option<String> {
    if found.len() != expected.len() {
        return Some(format!("has {} bytes; expected {}", found.len(), expected.len()));
    }
    let mut differing = (0..found.len()).filter(|&at| found[at] != expected[at]);
    let at = differing.next()?;
    Some(format!(
        "has {:#04x} at byte {at}; expected {:#04x}; {} more differ",
        found[at],
        expected[at],
        differing.count()
    ))
}

impl Message {
    fn essence(&self) -> Header {
        let Header { kind, count, address, .. } = self.header;
        match kind {
            Kind::Write => Header { kind, count, address, ..Header::default() },
            _ => Header {
                session: 0,
                host: false,
                address: if kind == Kind::Done { address } else { 0 },
                ..self.header
            },
        }
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Header { kind, count, tag, src, seqn, stream, address, stamp, .. } = self.essence();
        write!(f, "{kind} with count {count}")?;
        if kind != Kind::Write {
            write!(f, ", tag {tag}, src {src}, seqn {seqn}")?;
        }
        if let Some(id) = stream {
            write!(f, ", stream {id}")?;
        }
        if matches!(kind, Kind::Write | Kind::Done) {
            write!(f, ", address {address:#x}")?;
        }
        if stamp == Default::default() { Ok(()) } else { f.write_str(", bytes 32 to 63 not zero") }
    }
}

/// Takes the packets of the message that starts with `first`.
fn assemble<'a>(
    backend: Backend,
    first: &'a Packet,
    rest: &mut impl Iterator<Item = &'a Packet>,
) -> Result<Message, String> {
    let prefix = if backend == Backend::CytRdma { WORD } else { 0 };
    let body = |packet: &'a Packet| packet.hex.0.get(prefix..).ok_or("a packet is shorter than its prefix");
    let mut bytes = body(first)?;
    let header = match first.hex.0.first_chunk::<16>() {
        Some(start) if backend == Backend::CytRdma && start[15] == WRITE => {
            let start = u128::from_le_bytes(*start);
            Header {
                kind: Kind::Write,
                address: start as u64,
                count: (start >> 64) as u32,
                ..Header::default()
            }
        }
        _ => {
            let header;
            (header, bytes) = bytes.split_first_chunk().ok_or("its first packet is shorter than a header")?;
            Header::decode(header).map_err(|error| error.to_string())?
        }
    };
    let (len, mut payload, mut order) = (header.payload_len(), bytes.to_vec(), first.order);
    while payload.len() < len {
        let packet =
            rest.next().ok_or_else(|| format!("its packets end after {} of {len} bytes", payload.len()))?;
        payload.extend_from_slice(body(packet)?);
        order = packet.order;
    }
    if payload.len() > len.next_multiple_of(WORD) {
        return Err(format!("its packets hold {} bytes, but its header says {len}", payload.len()));
    }
    payload.truncate(len);
    Ok(Message { header, payload, order })
}
