//! A stream of messages to a mock FPGA over RoCE. Both sides keep Coyote's rules: 16 packets in
//! flight, and an acknowledgement for each (Q10).

use std::fmt;
use std::net::SocketAddr;

use accl_protocol::header::WORD;
use accl_transports::{Transport, roce};
use rustix::net::{self, RecvFlags};
use socket2::Socket;

use crate::{Contest, Part, bare, fpga};

pub const WINDOW: u32 = 16;
const HEADER: usize = 12;
const CHECKSUM: [u8; 4] = 0xdead_beef_u32.to_le_bytes();
pub const ACK: usize = HEADER + 4 + CHECKSUM.len();

#[derive(Clone, Copy)]
pub struct Case(pub fpga::Case);

/// The largest payload fills 16 packets, so that all packets of a case have one size.
pub fn cases() -> impl Iterator<Item = Case> {
    [1024, 4032, 65_472].map(|payload| Case(fpga::Case { payload })).into_iter()
}

impl Case {
    pub fn round_bytes(self) -> usize {
        self.0.round_bytes()
    }

    pub fn contest(self) -> Contest {
        let [ours, our_fpga, bare, bare_fpga] =
            [1, 2, 3, 4].map(|host| SocketAddr::from(([127, 47, 91, host], 4791)));
        let links = start([ours, our_fpga]);
        Contest {
            ours: [self.round(self.0.our_sender(links)), self.receiver([our_fpga, ours])],
            bare: [self.sender([bare, bare_fpga]), self.receiver([bare_fpga, bare])],
        }
    }

    /// Sends half a window in one call, and never repeats a packet.
    fn sender(self, [own, to]: [SocketAddr; 2]) -> Part {
        let (size, data, mut wire) = (self.packet(), self.0.data(), Vec::new());
        let (socket, mut psn, mut acknowledged) = (bare::udp_at(own, size), 0, 0);
        self.round(move || {
            self.cut(&data, &mut wire);
            let mut rest = &mut wire[..];
            while !rest.is_empty() {
                let count = (rest.len() / size).min(WINDOW as usize / 2);
                while psn + count as u32 > acknowledged + WINDOW {
                    acknowledged += acknowledgements(&socket);
                }
                let run = rest.split_off_mut(..count * size).unwrap();
                self.number(run, &mut psn);
                bare::send_to(&socket, run, &to);
            }
        })
    }

    /// Acknowledges each new packet.
    fn receiver(self, [own, to]: [SocketAddr; 2]) -> Part {
        let (size, socket) = (self.packet(), bare::udp_at(own, ACK));
        let packets = fpga::BATCHES * self.0.messages() * (WORD + self.0.payload) / self.0.segment();
        let (mut buffer, mut acks, mut psn) = (vec![0; 64 << 10], Vec::new(), 0u32);
        Box::new(move || {
            let end = psn + packets as u32;
            while psn < end {
                let len = bare::receive(&socket, &mut buffer, RecvFlags::empty());
                acks.clear();
                buffer[..len].chunks(size).for_each(|packet| acknowledge(packet, &mut psn, &mut acks));
                bare::send_to(&socket, &acks, &to);
            }
        })
    }

    /// Gives the packets of `run` their numbers, from `psn` on.
    pub fn number(self, run: &mut [u8], psn: &mut u32) {
        for packet in run.chunks_mut(self.packet()) {
            packet[9..HEADER].copy_from_slice(&psn.to_be_bytes()[1..]);
            *psn += 1;
        }
    }

    /// The packets of one batch, not yet numbered.
    pub fn cut(self, data: &[u8], wire: &mut Vec<u8>) {
        wire.clear();
        for payload in data.chunks(self.0.payload) {
            let (first, rest) = payload.split_at(self.0.segment() - WORD);
            let mut add = |opcode: u8, parts: [&[u8]; 2]| {
                wire.extend([opcode, 0, 0xff, 0xff, 0, 0, 1, 1, 0x80, 0, 0, 0]);
                parts.into_iter().chain([&CHECKSUM[..]]).for_each(|part| wire.extend_from_slice(part));
            };
            add(if rest.is_empty() { 4 } else { 0 }, [&self.0.header().encode(), first]);
            let mut others = rest.chunks(self.0.segment());
            while let Some(part) = others.next() {
                add(if others.len() == 0 { 2 } else { 1 }, [part, &[]]);
            }
        }
    }

    fn round(self, mut batch: impl FnMut() + Send + 'static) -> Part {
        Box::new(move || (0..fpga::BATCHES).for_each(|_| batch()))
    }

    pub fn packet(self) -> usize {
        HEADER + self.0.segment() + CHECKSUM.len()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "roce to fpga {}", self.0.payload)
    }
}

/// Adds to `acks` the acknowledgement of `packet`, if it has the number `psn`.
pub fn acknowledge(packet: &[u8], psn: &mut u32, acks: &mut Vec<u8>) {
    let [_, high, middle, low] = psn.to_be_bytes();
    if packet[9..HEADER] == [high, middle, low] {
        acks.extend([17, 0, 0xff, 0xff, 0, 0, 1, 1, 0, high, middle, low, 0x1f, 0, 0, 0]);
        acks.extend(CHECKSUM);
        *psn += 1;
    }
}

/// The payload in `packet`, without the header of a message.
pub fn payload(packet: &[u8]) -> &[u8] {
    &packet[HEADER + if matches!(packet[0], 0 | 4) { WORD } else { 0 }..packet.len() - CHECKSUM.len()]
}

/// Waits for an acknowledgement, and counts all that have come.
pub fn acknowledgements(socket: &Socket) -> u32 {
    let mut bytes = bare::receive(socket, &mut [0; 1], RecvFlags::TRUNC);
    while let Ok((_, more)) = net::recv(socket, &mut [0; 1], RecvFlags::TRUNC) {
        bytes += more;
    }
    (bytes / ACK) as u32
}

/// Our transport, with an FPGA that starts both directions at packet 0.
pub fn start(addresses: [SocketAddr; 2]) -> Box<dyn Transport> {
    let mut listening = roce::listen(&fpga::network(addresses), &Default::default()).unwrap();
    let mut record = [0; 64];
    let SocketAddr::V4(fpga) = addresses[1] else { panic!("an FPGA has an IPv4 address") };
    record[..4].copy_from_slice(&fpga.ip().to_bits().to_le_bytes());
    listening.import(1, &record).unwrap();
    listening.connect().unwrap()
}
