//! What decoding finds, and how that reads as text and as JSON.

use std::fmt::{self, Display, Formatter};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use accl_protocol::call::Op;
use accl_protocol::element::{DType, Function};
use accl_protocol::header::{Header, Kind, Stamp, TAG_ANY};
use accl_protocol::settings::RankKind;
use serde::ser::{Serialize, SerializeMap, Serializer};

use super::guess;

/// One line of output.
#[derive(Debug)]
pub struct Event<'a> {
    /// The packet that completed it, counted from 1 as Wireshark does.
    pub packet: u64,
    /// When that packet was captured, since 1970.
    pub time: Option<Duration>,
    /// The same, since the first packet.
    pub elapsed: Duration,
    /// Where it was.
    pub link: &'a Link,
    /// What it was.
    pub what: What<'a>,
}

/// The kinds of [`Event`].
#[derive(Debug)]
pub enum What<'a> {
    /// A message.
    Message(Message<'a>),
    /// A rule of `spec/` was broken, or a sequence has a gap.
    Fault {
        /// The rule's number, such as `P1`.
        rule: &'static str,
        /// What happened.
        text: &'a str,
    },
    /// Something that is nobody's fault: a link opens or closes, or the capture lacks bytes.
    Note(&'a str),
}

/// One message.
#[derive(Debug)]
pub struct Message<'a> {
    /// Its header. An RDMA write has none, and gets only its kind, count, address and host flag.
    pub header: Header,
    /// The first bytes of its payload.
    pub payload: &'a [u8],
    /// The bytes of its payload that never came.
    pub lacks: usize,
}

/// One direction between two ranks.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// What carries it.
    pub transport: Transport,
    /// The sender.
    pub from: End,
    /// The receiver.
    pub to: End,
}

/// What carries a [`Link`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Transport {
    Tcp,
    Udp,
    Roce,
}

/// What is known of one end of a [`Link`].
#[derive(Clone, Copy, Debug, Default)]
pub struct End {
    /// Absent in a trace.
    pub address: Option<SocketAddr>,
    /// From the cluster file, a greeting or the trace.
    pub rank: Option<usize>,
    /// From the cluster file, or a card's handshake.
    pub kind: Option<RankKind>,
}

/// The totals of one input.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// Packets of any protocol.
    pub packets: u64,
    /// Messages.
    pub messages: u64,
    /// Faults.
    pub faults: u64,
    /// Packets of TCP or RoCE links that came again.
    pub repeated: u64,
    /// Packets of TCP or RoCE links that came before their turn.
    pub early: u64,
    /// Packets that the snap length cut.
    pub snapped: u64,
    /// Packets that start a QUIC connection, or are of a cluster on `quic`.
    pub encrypted: u64,
    /// Whether a card of unknown build took data over TCP, so that N1 and N2 were not checked.
    pub unknown_build: bool,
    /// Whether nothing said which end of a TCP link with an FPGA is the card.
    pub unknown_card: bool,
    /// A link type whose packets were passed over.
    pub unknown_link_type: Option<u32>,
    /// Why the file could not be read to its end.
    pub damage: Option<String>,
}

impl Link {
    /// The other direction.
    pub(super) fn reversed(&self) -> Self {
        Self { transport: self.transport, from: self.to, to: self.from }
    }

    /// Whether both are between the same addresses and ports.
    pub(super) fn is(&self, other: &Self) -> bool {
        self.from.address == other.from.address && self.to.address == other.to.address
    }
}

impl End {
    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.address.map(|address| address.ip())
    }
}

impl Message<'_> {
    /// The payload of a greeting or a notice, if it is text.
    pub fn text(&self) -> Option<&str> {
        let chunk = self.payload.utf8_chunks().next().filter(|_| guess::is_text(self.header.kind))?;
        // What is kept may end within a character.
        let whole = self.payload.len() - chunk.valid().len() < 4 && !chunk.valid().contains('\0');
        whole.then_some(chunk.valid())
    }

    /// Whether its header was on the wire and is about a call.
    fn is_addressed(&self) -> bool {
        let Header { kind, stamp, .. } = self.header;
        !guess::is_text(kind) && (kind != Kind::Write || stamp != Stamp::default())
    }

    fn is_rendezvous(&self) -> bool {
        matches!(self.header.kind, Kind::Offer | Kind::Write | Kind::Done)
    }

    fn call(&self) -> Option<Call> {
        let stamp = self.header.stamp;
        let op = Op::from_repr(stamp.op).filter(|_| self.is_addressed())?;
        Some(Call {
            op,
            serial: stamp.serial.get(),
            count: stamp.count.get(),
            dtype: DType::from_repr(stamp.dtype & !Stamp::COMPRESSED).or(DType::from_repr(stamp.wire)),
            wire_dtype: DType::from_repr(stamp.wire),
            root: op.is_rooted().then_some(stamp.root.get()),
            function: Function::from_repr(stamp.function).filter(|_| op.reduces()),
            context: Context(stamp.context.get()),
        })
    }
}

/// What a stamp says (X1).
#[derive(serde::Serialize)]
struct Call {
    op: Op,
    serial: u32,
    count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    dtype: Option<DType>,
    #[serde(skip_serializing_if = "Option::is_none")]
    wire_dtype: Option<DType>,
    #[serde(skip_serializing_if = "Option::is_none")]
    root: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    function: Option<Function>,
    context: Context,
}

/// It is text in JSON, where many readers would round a number of 64 bits.
struct Context(u64);

impl Serialize for Context {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:016x}", self.0))
    }
}

impl Serialize for Event<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        macro_rules! entries {
            ($($key:literal: $value:expr),* $(,)?) => {{
                $(if let Some(value) = $value { map.serialize_entry($key, &value)?; })*
            }};
        }
        let Link { transport, from, to } = *self.link;
        entries! {
            "packet": Some(self.packet),
            "time_ns": self.time.map(|time| time.as_nanos()),
            "transport": Some(<&str>::from(transport)),
            "from": from.address,
            "from_rank": from.rank,
            "to": to.address,
            "to_rank": to.rank,
        }
        match &self.what {
            What::Fault { rule, text } => {
                entries! { "type": Some("fault"), "rule": Some(rule), "text": Some(text) }
            }
            What::Note(text) => entries! { "type": Some("note"), "text": Some(text) },
            What::Message(message @ Message { header, payload, lacks }) => {
                let (addressed, text) = (message.is_addressed().then_some(header), message.text());
                let rendezvous = message.is_rendezvous().then_some(header);
                entries! {
                    "type": Some(format_args!("{}", header.kind)),
                    "count": Some(header.count),
                    "src": addressed.map(|header| header.src),
                    "seqn": addressed.map(|header| header.seqn),
                    "tag": addressed.map(|header| header.tag),
                    "session": addressed.map(|header| header.session),
                    "stream": header.stream,
                    "address": rendezvous.map(|header| header.address),
                    "host": rendezvous.map(|header| header.host),
                    "call": message.call(),
                    "lacks": Some(lacks).filter(|&&lacks| lacks > 0),
                    "text": text,
                    "data": (text.is_none() && !payload.is_empty()).then(|| hex::encode(payload)),
                }
            }
        }
        map.end()
    }
}

impl Display for Event<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.packet)?;
        if self.time.is_some() {
            write!(f, "{}.{:06} ", self.elapsed.as_secs(), self.elapsed.subsec_micros())?;
        }
        let Link { transport, from, to } = self.link;
        write!(f, "{} {from} > {to}: ", <&str>::from(transport))?;
        match &self.what {
            What::Message(message) => message.fmt(f),
            What::Fault { rule, text } => write!(f, "FAULT {rule}: {text}"),
            What::Note(text) => write!(f, "note: {text}"),
        }
    }
}

impl Display for End {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match (self.rank, self.kind, self.address) {
            (Some(rank), Some(RankKind::Fpga), _) => write!(f, "rank {rank} (fpga)"),
            (Some(rank), ..) => write!(f, "rank {rank}"),
            (None, _, Some(address)) => address.fmt(f),
            (None, _, None) => f.write_str("no rank"),
        }
    }
}

impl Display for Message<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Header { kind, count, tag, src, seqn, stream, address, host, .. } = self.header;
        write!(f, "{kind} {count} {}", if kind == Kind::Offer { "elements" } else { "bytes" })?;
        if self.is_rendezvous() {
            write!(f, " at {address:#x}{}", if host { " in host memory" } else { "" })?;
        }
        if self.is_addressed() {
            write!(f, ", src {src}")?;
            if kind == Kind::Eager {
                write!(f, ", seqn {seqn}")?;
            }
            match (stream, tag) {
                (Some(id), _) => write!(f, ", stream {id}"),
                (None, TAG_ANY) => f.write_str(", tag any"),
                (None, tag) => write!(f, ", tag {tag}"),
            }?;
        }
        if let Some(call) = self.call() {
            write!(f, " [{call}]")?;
        }
        if self.lacks > 0 {
            write!(f, ", LACKS {} bytes", self.lacks)?;
        }
        match self.text() {
            // It is the sender's, and must neither break the line nor drive the terminal.
            Some(text) => write!(f, ": {}", text.replace(char::is_control, " ")),
            None if self.payload.is_empty() => return Ok(()),
            None => write!(f, ": {}", hex::encode(self.payload)),
        }?;
        f.write_str(if self.payload.len() < count as usize { "..." } else { "" })
    }
}

impl Display for Call {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", self.op, self.serial)?;
        if let Some(dtype) = self.dtype {
            write!(f, " of {} {dtype}", self.count)?;
        }
        if let Some(wire) = self.wire_dtype.filter(|_| self.wire_dtype != self.dtype) {
            write!(f, " as {wire}")?;
        }
        if let Some(function) = self.function {
            write!(f, ", {function}")?;
        }
        if let Some(root) = self.root {
            write!(f, ", root {root}")?;
        }
        // The low bits differ between the channels of one communicator.
        write!(f, ", comm {:08x}", self.context.0 >> 32)
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let count = |count: u64, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let (messages, packets) = (count(self.messages, "message"), count(self.packets, "packet"));
        write!(f, "{messages} in {packets}, {}", count(self.faults, "fault"))?;
        let remarks = [
            (self.repeated, "came again"),
            (self.early, "came out of order"),
            (self.snapped, "lost bytes to the snap length, which hides any header among them"),
            (self.encrypted, "showed QUIC, which is encrypted and cannot be decoded"),
        ];
        for (packets, remark) in remarks.into_iter().filter(|(packets, _)| *packets > 0) {
            write!(f, "\n{} {remark}", count(packets, "packet"))?;
        }
        if self.unknown_build {
            f.write_str(
                "\nnot checked: whether a packet crosses a card's receive ring wrongly (N1, N2), which only DRAM \
                 builds suffer; give --tcp-build dram or bypass, or tcp_build in the cluster file",
            )?;
        }
        if self.unknown_card {
            f.write_str("\nnot checked: a card's faults on links with no card's handshake; name the cards with --cluster")?;
        }
        match self.unknown_link_type {
            Some(number) => {
                write!(f, "\npackets of link type {number} cannot be read; capture Ethernet or `-i any`")
            }
            None => Ok(()),
        }
    }
}
