//! From a link's recorded packets to its messages, and how two lists of messages differ.

use std::fmt;

use accl_protocol::Rank;
use accl_protocol::header::{Header, Kind};
use accl_transports::emulator::packet::Unpacker;

use crate::trace::{Backend, Packet, Trace};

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
    let packets = trace.ranks[from].packets.iter().filter(|packet| packet.dest == trace.ranks[to].node);
    assemble(trace.backend, packets).map_err(|reason| format!("from rank {from} to rank {to}, {reason}"))
}

/// The messages in the packets of one link.
pub fn assemble<'a>(
    backend: Backend,
    packets: impl IntoIterator<Item = &'a Packet>,
) -> Result<Vec<Message>, String> {
    let (mut unpacker, mut messages) = (Unpacker::new(backend), Vec::<Message>::new());
    for packet in packets {
        let index = messages.len() - usize::from(unpacker.left() > 0);
        let (header, bytes) =
            unpacker.unpack(&packet.hex.0).map_err(|reason| format!("message {index}: {reason}"))?;
        messages.extend(header.map(|header| Message { header, payload: Vec::new(), order: 0 }));
        messages[index].payload.extend_from_slice(bytes);
        messages[index].order = packet.order;
    }
    match unpacker.left() {
        0 => Ok(messages),
        left => Err(format!("message {}: its packets end {left} bytes early", messages.len() - 1)),
    }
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
pub(crate) fn bytes_difference(found: &[u8], expected: &[u8]) -> Option<String> {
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
