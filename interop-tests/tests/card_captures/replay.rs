//! Feeding the model the frames that a simulated card received, and comparing what each sent.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::{SocketAddr, SocketAddrV4};
use std::path::Path;
use std::time::Duration;

use accl_card::frame::{Control, Frame, Packet, Segment};
use accl_card::{Build, Card, Message};
use accl_peer::cluster::Cluster;
use pcap_file::pcap::PcapReader;

/// A frame that came longer than this before the card's first found it switched off.
const START_UP: Duration = Duration::from_millis(20);
/// The model's time between two frames: enough for a delayed acknowledgement, and for no other timer.
const FRAME_GAP: Duration = Duration::from_micros(100);

/// What a capture does not show.
#[derive(Clone, Copy, Default)]
pub struct Circumstances {
    /// This packet with data, counted from 0, was lost on its way in.
    pub lost: Option<usize>,
    /// The host called `initialize()` this long into the capture.
    pub initialized: Duration,
    /// It began to receive this long into the capture.
    pub reads_from: Duration,
    /// What either card sends is compared no further than this.
    pub ended: Option<Duration>,
    /// The file stops before the card has acknowledged everything.
    pub is_cut_short: bool,
}

/// A capture that has been replayed.
pub struct Replay {
    name: String,
    build: Build,
    /// The model, as the capture left it.
    pub card: Card,
    /// The messages that were sent to the card.
    pub sent: Vec<Message>,
    /// Those that the model's firmware got.
    pub delivered: Vec<Message>,
    /// The packets that the simulated card sent.
    pub recorded: Vec<Packet>,
    /// Those that the model sent.
    pub modelled: Vec<Packet>,
    ranks: Vec<SocketAddrV4>,
    now: Duration,
    is_comparing: bool,
}

impl Replay {
    /// Replays `file`, as `bad-time-wait/card0b`. The model's host dials, scans and sends when the real one did.
    pub fn run(file: &str, build: Build, circumstances: Circumstances) -> Self {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("captures/card/{file}.pcap"));
        let cluster = Cluster::load(path.with_file_name("cluster.toml")).unwrap();
        let ranks = Vec::from_iter(cluster.ranks.iter().map(|entry| match entry.address {
            SocketAddr::V4(address) => address,
            SocketAddr::V6(_) => panic!("a card has no IPv6"),
        }));
        let rank: usize = file.split_once("/card").unwrap().1[..1].parse().unwrap();
        let mut frames = frames(&path);
        let is_own = |frame: &Frame| source(&frame.packet) == *ranks[rank].ip();
        let first = frames.iter().find(|(_, frame)| is_own(frame)).unwrap().0;
        frames.retain(|(time, _)| *time + START_UP >= first);
        order_as_handled(&mut frames, is_own);

        let (own, others): (Vec<_>, Vec<_>) = frames.iter().map(|(_, frame)| frame).partition(|f| is_own(f));
        let own_messages = messages(&own);
        let mut replay = Self {
            name: file.into(),
            build,
            card: Card::new(build, &ranks, rank),
            sent: messages(&others).into_values().collect(),
            delivered: Vec::new(),
            recorded: Vec::new(),
            modelled: Vec::new(),
            ranks: ranks.clone(),
            now: Duration::ZERO,
            is_comparing: true,
        };
        replay.card.open_ports();
        let mut is_initialized = false;
        let (mut own_index, mut data_index) = (0, 0);
        for (time, frame) in &frames {
            if !is_initialized && *time >= circumstances.initialized {
                replay.card.initialize(cluster.firmware.rx_buffer_count, cluster.firmware.rx_buffer_size);
                is_initialized = true;
            }
            replay.is_comparing = circumstances.ended.is_none_or(|ended| *time < ended);
            if is_own(frame) {
                replay.catch_up(&frame.packet, own_messages.get(&own_index));
                own_index += 1;
            } else {
                let has_data = !payload(&frame.packet).is_empty();
                if !has_data || circumstances.lost != Some(data_index) {
                    replay.card.receive(frame);
                }
                data_index += usize::from(has_data);
            }
            while *time >= circumstances.reads_from
                && let Some(message) = replay.card.take(|_| true)
            {
                replay.delivered.push(message);
            }
            replay.advance(replay.now + FRAME_GAP);
        }
        replay.compare(circumstances.is_cut_short);
        replay
    }

    /// The sequence numbers of the messages that were sent and did not arrive as they were.
    pub fn spoilt(&self) -> Vec<u32> {
        let arrived = |sent: &Message| {
            self.delivered.iter().any(|got| got.header == sent.header && got.payload == sent.payload)
        };
        self.sent.iter().filter(|sent| !arrived(sent)).map(Message::seqn).collect()
    }

    /// Brings about what made the real card send `packet`, unless a frame did.
    fn catch_up(&mut self, packet: &Packet, message: Option<&Message>) {
        let rank = self.ranks.iter().position(|rank| *rank.ip() == packet.destination());
        // EasyNet's host has the card look up its own address, with the bytes reversed.
        if !self.is_comparing || packet.destination().octets()[..3] != self.ranks[0].ip().octets()[..3] {
            return;
        }
        self.recorded.push(packet.clone());
        match (packet, message) {
            (_, Some(message)) => self.card.send(message),
            _ if self.has_sent(packet) => {}
            (Packet::Arp { is_reply: false, .. }, _) if self.build == Build::Udp => self.card.scan(),
            (Packet::Arp { is_reply: false, .. }, _) => drop(self.card.dial(rank.unwrap())),
            (Packet::Tcp(segment), _)
                if !self.card.connections().iter().any(|c| c.local == segment.source) =>
            {
                self.card.dial(rank.unwrap());
            }
            _ => {}
        }
        self.advance(self.now);
        while !self.has_sent(packet)
            && let Some(deadline) = self.card.deadline()
        {
            self.advance(deadline);
        }
        assert!(self.has_sent(packet), "{}: the model did not send {}", self.name, brief(packet));
    }

    /// Whether the model has sent the like of `packet` as often as the real card.
    fn has_sent(&self, packet: &Packet) -> bool {
        count(&self.modelled, packet) >= count(&self.recorded, packet)
    }

    fn advance(&mut self, now: Duration) {
        self.now = now;
        self.card.advance(now);
        while let Some(frame) = self.card.poll_transmit() {
            if self.is_comparing {
                self.modelled.push(frame.packet);
            }
        }
    }

    /// The model has sent all that the card did. It may have sent no more, but for an acknowledgement that
    /// the card joined with a later one.
    fn compare(&self, is_cut_short: bool) {
        for packet in &self.modelled {
            let is_covered = |own: &Segment| {
                segments(&self.recorded).any(|later| {
                    is_same_connection(later, own) && later.ack.wrapping_sub(own.ack).cast_signed() >= 0
                })
            };
            let is_joined =
                matches!(packet, Packet::Tcp(own) if is_bare_ack(own) && (is_cut_short || is_covered(own)));
            let expected = count(&self.recorded, packet).max(is_joined.into());
            assert_eq!(count(&self.modelled, packet), expected, "{}: {}", self.name, brief(packet));
        }
    }
}

/// The TCP segments among `packets`.
pub fn segments(packets: &[Packet]) -> impl Iterator<Item = &Segment> {
    packets.iter().filter_map(|packet| match packet {
        Packet::Tcp(segment) => Some(segment),
        _ => None,
    })
}

pub fn is_bare_ack(segment: &Segment) -> bool {
    segment.control == Control::Ack && segment.payload.is_empty()
}

fn is_same_connection(a: &Segment, b: &Segment) -> bool {
    a.source == b.source && a.destination == b.destination
}

/// How many of `packets` are `wanted` in all but what depends on the simulation's speed.
fn count(packets: &[Packet], wanted: &Packet) -> usize {
    let is_alike = |packet: &&Packet| match (packet, wanted) {
        (Packet::Tcp(a), Packet::Tcp(b)) if a.control == Control::Ack && b.control == Control::Ack => {
            let numbers_match = if a.payload.is_empty() { a.ack == b.ack } else { a.seq == b.seq };
            is_same_connection(a, b) && numbers_match && a.payload == b.payload
        }
        (Packet::Udp(a), Packet::Udp(b)) => {
            // The last word may end in padding, which is whatever was in memory.
            let certain = a.payload.len() - 63;
            let ends_match = a.source == b.source && a.destination == b.destination;
            ends_match && a.payload.len() == b.payload.len() && a.payload[..certain] == b.payload[..certain]
        }
        _ => *packet == wanted,
    };
    packets.iter().filter(is_alike).count()
}

/// The messages in `frames`, by the index of the frame in which each starts.
fn messages(frames: &[&Frame]) -> BTreeMap<usize, Message> {
    let mut messages = BTreeMap::<usize, Message>::new();
    // By connection: the index of the message under way, and the next sequence number.
    let mut open = BTreeMap::new();
    let mut expected = BTreeMap::new();
    for (index, frame) in frames.iter().enumerate() {
        let mut bytes = payload(&frame.packet);
        let ends = match &frame.packet {
            _ if bytes.is_empty() => continue,
            Packet::Arp { .. } => continue,
            Packet::Udp(datagram) => (datagram.source, datagram.destination),
            Packet::Tcp(segment) => {
                let ends = (segment.source, segment.destination);
                let next = expected.entry(ends).or_insert(segment.seq);
                if segment.seq != *next {
                    continue;
                }
                *next = segment.end();
                ends
            }
        };
        let start = *open.entry(ends).or_insert(index);
        if start == index {
            let (header, rest) = bytes.split_first_chunk().unwrap();
            // A card writes the session that it sends on into the header.
            let session = u16::from_le_bytes([bytes[20], bytes[21]]).into();
            messages.insert(index, Message::announced(session, *header));
            bytes = rest;
        }
        let message = messages.get_mut(&start).unwrap();
        message.payload.extend(bytes);
        if message.payload.len() >= message.count() {
            message.payload.truncate(message.count());
            open.remove(&ends);
        }
    }
    messages.retain(|_, message| message.payload.len() == message.count());
    messages
}

/// The real engine takes a while over a SYN, in which an ARP reply or its own SYN can get ahead.
fn order_as_handled(frames: &mut [(Duration, Frame)], is_own: impl Fn(&Frame) -> bool) {
    let is_syn =
        |frame: &Frame| matches!(&frame.packet, Packet::Tcp(segment) if segment.control == Control::Syn);
    for index in 1..frames.len() {
        let [(early, syn), (late, next)] = [&frames[index - 1], &frames[index]];
        let is_reply = matches!(next.packet, Packet::Arp { is_reply: true, .. });
        let overtakes = if is_own(next) { is_syn(next) } else { is_reply };
        if is_syn(syn) && !is_own(syn) && overtakes && *late < *early + Duration::from_millis(1) {
            frames.swap(index - 1, index);
        }
    }
}

/// The frames of a capture, each with its time since the first.
fn frames(path: &Path) -> Vec<(Duration, Frame)> {
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    let mut start = None;
    let mut frames = Vec::new();
    while let Some(record) = reader.next_packet() {
        let record = record.unwrap();
        let time = record.timestamp() - *start.get_or_insert(record.timestamp());
        frames.extend(Frame::parse(record.data()).map(|frame| (time, frame)));
    }
    frames
}

fn source(packet: &Packet) -> std::net::Ipv4Addr {
    match packet {
        Packet::Arp { sender, .. } => *sender,
        Packet::Tcp(segment) => *segment.source.ip(),
        Packet::Udp(datagram) => *datagram.source.ip(),
    }
}

fn payload(packet: &Packet) -> &[u8] {
    match packet {
        Packet::Arp { .. } => &[],
        Packet::Tcp(segment) => &segment.payload,
        Packet::Udp(datagram) => &datagram.payload,
    }
}

fn brief(packet: &Packet) -> String {
    format!("{packet:?}").chars().take(300).collect()
}
