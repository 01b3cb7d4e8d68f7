//! The emulator's ports and packets (Z1, Z3 to Z6).

use std::borrow::Cow;
use std::net::SocketAddr;

use accl_protocol::Node;
use accl_protocol::header::{Header, Kind, WORD};
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::packets::MAX_PACKET;

/// The network stack that an emulator was started with, named as its `-c` flag names it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Backend {
    /// Messages as they are (Z4).
    Tcp,
    /// Messages padded to whole words (Z4).
    Udp,
    /// Sends and writes, each packet after a prefix (Z5).
    CytRdma,
}

/// The ports of a network of emulators (Z1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ports {
    /// The command socket of node 0, whose port is the emulators' `-p`. Each node takes four ports.
    pub start: SocketAddr,
    /// The emulators' `-s`.
    pub nodes: usize,
}

/// One of a node's sockets, in the order of their ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Socket {
    /// Where it answers its driver.
    Commands,
    /// Where it publishes its packets.
    Packets,
    /// Where it publishes its output streams.
    StreamOut,
    /// Where it looks for the publisher of its input stream.
    StreamIn,
}

impl Ports {
    /// The address of one socket of `node`.
    pub fn address(self, socket: Socket, node: Node) -> SocketAddr {
        SocketAddr::new(self.start.ip(), self.start.port() + (socket as usize * self.nodes + node) as u16)
    }
}

/// The first frame of every packet to `node`, and so its subscription (Z3).
pub fn topic(node: Node) -> String {
    format!("{node:04}")
}

/// The last frame of a packet or of stream data, which carries `bytes` (Z3, Z6).
pub fn encode_data(bytes: &[u8]) -> Vec<u8> {
    serde_json::to_vec(&Data { data: bytes.into() }).expect("a list of numbers is JSON")
}

/// The number in the first frame of a packet or of stream data, and the bytes in its last (Z3, Z6).
pub fn decode(frames: &[Vec<u8>]) -> Result<(usize, Vec<u8>), String> {
    let ([first, last] | [first, _, last]) = frames else {
        return Err(format!("a ZeroMQ message has {} frames; expected 2 or 3", frames.len()));
    };
    let number = String::from_utf8_lossy(first).parse().map_err(|_| "a first frame is no number")?;
    let Data { data } = serde_json::from_slice(last).map_err(|error| format!("a packet's JSON: {error}"))?;
    Ok((number, data.into_owned()))
}

impl Backend {
    /// The packet of a message to `to` that starts `cut` bytes into its payload, and how many bytes
    /// of the payload it holds (Z4, Z5).
    pub fn pack(self, to: Node, header: &Header, payload: &[u8], cut: usize) -> (Vec<u8>, usize) {
        self.pack_within(MAX_PACKET, to, header, payload, cut)
    }

    /// As [`pack`](Self::pack), with at most `limit` bytes of the message. RDMA allows only the largest (Z5).
    pub(super) fn pack_within(
        self,
        limit: usize,
        to: Node,
        header: &Header,
        payload: &[u8],
        cut: usize,
    ) -> (Vec<u8>, usize) {
        let write = self == Self::CytRdma && header.kind == Kind::Write;
        let head = if write { 0 } else { WORD };
        let offset = if cut == 0 { 0 } else { head + cut };
        let mut packet = Vec::with_capacity(WORD + limit);
        if self == Self::CytRdma {
            let prefix = Prefix {
                address: if write { header.address } else { 0 }.wrapping_add(offset as u64).into(),
                remaining: ((head + payload.len() - offset) as u32).into(),
                host: (write && header.host).into(),
                session: (to as u16).into(),
                opcode: if write { WRITE } else { SEND },
                reserved: [0; 48],
            };
            packet.extend_from_slice(prefix.as_bytes());
        }
        let end = packet.len() + limit;
        if cut == 0 {
            packet.extend_from_slice(&header.encode()[..head]);
        }
        let len = (payload.len() - cut).min(end - packet.len());
        packet.extend_from_slice(&payload[cut..][..len]);
        if self == Self::Udp {
            packet.resize(packet.len().next_multiple_of(WORD), 0);
        }
        (packet, len)
    }

    /// Every packet of a message to `to`.
    pub fn packets(self, to: Node, header: &Header, payload: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        let mut next = Some(0);
        std::iter::from_fn(move || {
            let (cut, (packet, len)) = (next?, self.pack(to, header, payload, next?));
            next = Some(cut + len).filter(|&cut| cut < payload.len());
            Some(packet)
        })
    }
}

/// Takes apart the packets that one node sends another.
#[derive(Clone, Debug)]
pub struct Unpacker {
    backend: Backend,
    left: usize,
    /// Where the next packet of a write must go.
    write: Option<u64>,
}

impl Unpacker {
    /// An unpacker that is between messages.
    pub fn new(backend: Backend) -> Self {
        Self { backend, left: 0, write: None }
    }

    /// The header, if `packet` starts a message, and the payload in it, without padding.
    ///
    /// A write over RDMA gets a header with only its kind, count, address and host flag.
    pub fn unpack<'a>(&mut self, packet: &'a [u8]) -> Result<(Option<Header>, &'a [u8]), String> {
        let (write, mut bytes) = match self.backend {
            Backend::CytRdma => {
                let (prefix, bytes) =
                    Prefix::ref_from_prefix(packet).map_err(|_| "a packet is shorter than its prefix")?;
                if ![WRITE, SEND].contains(&prefix.opcode) {
                    return Err(format!("a packet has the RDMA opcode {}", prefix.opcode));
                }
                (Some(prefix).filter(|prefix| prefix.opcode == WRITE), bytes)
            }
            _ => (None, packet),
        };
        let address = write.map(|prefix| prefix.address.get());
        let header = match write {
            _ if self.left > 0 && address == self.write => None,
            _ if self.left > 0 => return Err(format!("a message breaks off {} bytes early", self.left)),
            Some(prefix) => Some(Header {
                kind: Kind::Write,
                count: prefix.remaining.get(),
                address: prefix.address.get(),
                host: prefix.host != 0,
                ..Header::default()
            }),
            None => {
                let word;
                (word, bytes) = bytes.split_first_chunk().ok_or("a first packet is shorter than a header")?;
                Some(Header::decode(word).map_err(|error| error.to_string())?)
            }
        };
        let left = header.map_or(self.left, |header| header.payload_len());
        if bytes.len() > left.next_multiple_of(WORD) {
            return Err(format!("a packet holds {} bytes of a message that has {left} left", bytes.len()));
        }
        let bytes = &bytes[..bytes.len().min(left)];
        self.left = left - bytes.len();
        self.write = address.map(|address| address.wrapping_add(bytes.len() as u64));
        Ok((header, bytes))
    }

    /// The bytes of the current payload that have yet to come.
    pub fn left(&self) -> usize {
        self.left
    }
}

#[derive(Serialize, Deserialize)]
struct Data<'a> {
    data: Cow<'a, [u8]>,
}

const WRITE: u8 = 1;
const SEND: u8 = 2;

/// What stands before each packet of the RDMA back end (Z5).
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Prefix {
    address: U64,
    remaining: U32,
    host: u8,
    session: U16,
    opcode: u8,
    reserved: [u8; 48],
}
