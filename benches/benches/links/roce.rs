//! A stream of messages to or from a mock FPGA over RoCE. Both sides keep Coyote's rules: 16 packets in
//! flight, and an acknowledgement for each (Q10).

use std::fmt;
use std::hint::black_box;
use std::net::SocketAddr;

use accl_protocol::header::WORD;
use accl_transports::{Transport, roce};
use rustix::net::{self, RecvFlags};
use socket2::Socket;

use crate::{Contest, Part, bare, fpga};

const WINDOW: u32 = 16;
const HEADER: usize = 12;
const CHECKSUM: [u8; 4] = 0xdead_beef_u32.to_le_bytes();
const ACK: usize = HEADER + 4 + CHECKSUM.len();

#[derive(Clone, Copy)]
pub struct Case(fpga::Case);

/// The largest payload fills 16 packets, so that all packets of a case have one size.
pub fn cases() -> impl Iterator<Item = Case> {
    let case = |sending| [1024, 4032, 65_472].map(|payload| Case(fpga::Case { udp: true, sending, payload }));
    [true, false].into_iter().flat_map(case)
}

impl Case {
    pub fn round_bytes(self) -> usize {
        self.0.round_bytes()
    }

    pub fn contest(self) -> Contest {
        let [ours, our_fpga, bare, bare_fpga] =
            [1, 2, 3, 4].map(|host| SocketAddr::from(([127, 47, 91, host], 4791)));
        let links = start([ours, our_fpga]);
        if self.0.sending {
            Contest {
                ours: [self.round(self.0.our_sender(links)), self.receiver([our_fpga, ours], false)],
                bare: [self.sender([bare, bare_fpga], true), self.receiver([bare_fpga, bare], false)],
            }
        } else {
            Contest {
                ours: [self.sender([our_fpga, ours], false), self.round(self.0.our_receiver(links))],
                bare: [self.sender([bare_fpga, bare], false), self.receiver([bare, bare_fpga], true)],
            }
        }
    }

    /// Sends half a window in one call, and never repeats a packet. The mock cuts its packets
    /// once, and the bare loop `afresh` for each batch.
    fn sender(self, [own, to]: [SocketAddr; 2], afresh: bool) -> Part {
        let (size, data, mut wire) = (self.packet(), self.0.data(), Vec::new());
        let (socket, mut psn, mut acknowledged) = (bare::udp_at(own, size), 0, 0);
        self.round(move || {
            if afresh || wire.is_empty() {
                self.cut(&data, &mut wire);
            }
            let mut rest = &mut wire[..];
            while !rest.is_empty() {
                let count = (rest.len() / size).min(WINDOW as usize / 2);
                while psn + count as u32 > acknowledged + WINDOW {
                    acknowledged += acknowledgements(&socket);
                }
                let run = rest.split_off_mut(..count * size).unwrap();
                for packet in run.chunks_mut(size) {
                    packet[9..HEADER].copy_from_slice(&u32::to_be_bytes(psn)[1..]);
                    psn += 1;
                }
                bare::send_to(&socket, run, &to);
            }
        })
    }

    /// Acknowledges each new packet. The bare loop also `copies` the payloads out, and checks nothing else.
    fn receiver(self, [own, to]: [SocketAddr; 2], copies: bool) -> Part {
        let (size, mut data, socket) = (self.packet(), self.0.data(), bare::udp_at(own, ACK));
        let packets = self.0.batches() * self.0.messages() * (WORD + self.0.payload) / self.0.segment();
        let (mut buffer, mut acks, mut psn) = (vec![0; 64 << 10], Vec::new(), 0u32);
        Box::new(move || {
            let (end, mut at) = (psn + packets as u32, 0);
            while psn < end {
                let len = bare::receive(&socket, &mut buffer, RecvFlags::empty());
                acks.clear();
                for packet in buffer[..len].chunks(size) {
                    let [_, high, middle, low] = psn.to_be_bytes();
                    if packet[9..HEADER] == [high, middle, low] {
                        acks.extend([17, 0, 0xff, 0xff, 0, 0, 1, 1, 0, high, middle, low, 0x1f, 0, 0, 0]);
                        acks.extend(CHECKSUM);
                        psn += 1;
                    }
                }
                bare::send_to(&socket, &acks, &to);
                for packet in buffer[..len].chunks(size).filter(|_| copies) {
                    let header = if matches!(packet[0], 0 | 4) { WORD } else { 0 };
                    let payload = &packet[HEADER + header..size - CHECKSUM.len()];
                    black_box(&mut data[at..][..payload.len()]).copy_from_slice(payload);
                    at = (at + payload.len()) % data.len();
                }
            }
        })
    }

    /// The packets of one batch, not yet numbered.
    fn cut(self, data: &[u8], wire: &mut Vec<u8>) {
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
        Box::new(move || (0..self.0.batches()).for_each(|_| batch()))
    }

    fn packet(self) -> usize {
        HEADER + self.0.segment() + CHECKSUM.len()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "roce {} fpga {}", if self.0.sending { "to" } else { "from" }, self.0.payload)
    }
}

/// Waits for an acknowledgement, and counts all that have come.
fn acknowledgements(socket: &Socket) -> u32 {
    let mut bytes = bare::receive(socket, &mut [0; 1], RecvFlags::TRUNC);
    while let Ok((_, more)) = net::recv(socket, &mut [0; 1], RecvFlags::TRUNC) {
        bytes += more;
    }
    (bytes / ACK) as u32
}

/// Our transport, with an FPGA that starts both directions at packet 0.
fn start(addresses: [SocketAddr; 2]) -> Box<dyn Transport> {
    let mut listening = roce::listen(&fpga::network(addresses), &Default::default()).unwrap();
    let mut record = [0; 64];
    record[..4].copy_from_slice(&[2, 91, 47, 127]);
    listening.import(1, &record).unwrap();
    listening.connect().unwrap()
}
