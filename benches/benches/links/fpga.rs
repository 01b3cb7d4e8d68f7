//! A stream of datagrams to a mock FPGA, which does as little as it can.

use std::fmt;
use std::hint::{black_box, spin_loop};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{Hint, Taken};
use accl_protocol::settings::RankKind;
use accl_transports::{Member, Network, Transport, udp};
use rustix::net::RecvFlags;
use socket2::Socket;

use crate::{Contest, Part, bare};

const PACKET: usize = 4096;

/// Payload bytes between flushes.
const BATCH: usize = 128 << 10;

/// Batches in a round.
pub const BATCHES: usize = 200;

/// Batches that a sender may be ahead, so that no UDP socket overflows.
const AHEAD: usize = 2;

#[derive(Clone, Copy)]
pub struct Case {
    /// A multiple of the word, so that no message is padded.
    pub payload: usize,
}

pub fn cases() -> impl Iterator<Item = Case> {
    [1024, 4032, 65_536].map(|payload| Case { payload }).into_iter()
}

impl Case {
    pub fn round_bytes(self) -> usize {
        BATCHES * self.messages() * self.payload
    }

    pub fn contest(self) -> Contest {
        let [placeholder, our_fpga] = self.udp_pair();
        let network = network([bare::address(&placeholder), bare::address(&our_fpga)]);
        drop(placeholder);
        let links = udp::listen(&network).unwrap().connect().unwrap();
        let [socket, bare_fpga] = self.udp_pair();
        Contest {
            ours: self.stream(self.our_sender(links), self.mock_receiver(our_fpga)),
            bare: self.stream(self.bare_sender(socket), self.mock_receiver(bare_fpga)),
        }
    }

    /// Makes a round from two ends that each move one batch.
    fn stream(
        self,
        mut send: impl FnMut() + Send + 'static,
        mut receive: impl FnMut() + Send + 'static,
    ) -> [Part; 2] {
        let received = Arc::new(AtomicUsize::new(0));
        let (seen, mut sent) = (received.clone(), 0);
        let sender = move || {
            for _ in 0..BATCHES {
                while sent >= seen.load(Ordering::Relaxed) + AHEAD {
                    spin_loop();
                }
                send();
                sent += 1;
            }
        };
        let receiver = move || {
            for _ in 0..BATCHES {
                receive();
                received.fetch_add(1, Ordering::Relaxed);
            }
        };
        [Box::new(sender), Box::new(receiver)]
    }

    pub fn our_sender(self, mut links: Box<dyn Transport>) -> impl FnMut() + Send {
        let data = self.data();
        move || {
            for payload in data.chunks(self.payload) {
                while links.send(1, &self.header(), payload, Hint::default()).unwrap() != Taken::All {}
            }
            while !links.flush(1).unwrap() {}
        }
    }

    pub fn our_receiver(self, mut links: Box<dyn Transport>) -> impl FnMut() + Send {
        let (expected, mut data) = (self.data(), vec![0; self.messages() * self.payload]);
        let mut checked = false;
        move || {
            receive(&mut *links, &mut data, self.payload);
            assert!(std::mem::replace(&mut checked, true) || data == expected);
        }
    }

    /// Cuts the same packets, with no pacing.
    fn bare_sender(self, socket: Socket) -> impl FnMut() + Send {
        let (data, mut wire, to) = (self.data(), Vec::new(), bare::peer(&socket));
        move || {
            self.frame(&data, &mut wire);
            self.send_datagrams(&socket, &wire, &to);
        }
    }

    /// Counts the bytes without copying them.
    fn mock_receiver(self, socket: Socket) -> impl FnMut() + Send {
        let mut counted = 0;
        move || {
            let batch = self.messages() * (WORD + self.payload);
            while counted < batch {
                counted += bare::receive(&socket, &mut [0], RecvFlags::TRUNC);
            }
            counted -= batch;
        }
    }

    pub fn send_datagrams(self, socket: &Socket, wire: &[u8], to: &SocketAddr) {
        let (message, segment) = (WORD + self.payload, self.segment());
        let even_runs = wire.chunks(if message == segment { wire.len() } else { message });
        even_runs
            .flat_map(|run| run.chunks((65_507 / segment).min(64) * segment))
            .for_each(|run| bare::send_to(socket, run, to));
    }

    pub fn frame(self, data: &[u8], wire: &mut Vec<u8>) {
        wire.clear();
        for payload in data.chunks(self.payload) {
            wire.extend_from_slice(&self.header().encode());
            wire.extend_from_slice(payload);
        }
    }

    fn udp_pair(self) -> [Socket; 2] {
        let [near, far] = [(); 2].map(|()| bare::udp(self.segment()));
        near.connect(&bare::address(&far).into()).unwrap();
        far.connect(&bare::address(&near).into()).unwrap();
        [near, far]
    }

    pub fn segment(self) -> usize {
        PACKET.min(WORD + self.payload)
    }

    pub fn messages(self) -> usize {
        BATCH / self.payload
    }

    pub fn header(self) -> Header {
        // Each real message has a header of its own, so neither side may encode it once for all.
        black_box(Header { count: self.payload as u32, ..Header::default() })
    }

    pub fn data(self) -> Vec<u8> {
        (0..self.messages() * self.payload).map(|at| (at % 251) as u8).collect()
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "udp to fpga {}", self.payload)
    }
}

/// Fills `data` from messages of `payload` bytes.
pub fn receive(links: &mut dyn Transport, data: &mut [u8], payload: usize) {
    for mut rest in data.chunks_mut(payload) {
        while links.header(1).unwrap().is_none() {}
        while !rest.is_empty() {
            let len = links.read(1, rest).unwrap();
            rest = &mut rest[len..];
        }
    }
}

pub fn network([cpu, fpga]: [SocketAddr; 2]) -> Network {
    Network {
        local: 0,
        members: vec![
            Member { kind: RankKind::Cpu, address: cpu, max_segment_size: BATCH },
            Member { kind: RankKind::Fpga, address: fpga, max_segment_size: BATCH },
        ],
        timeout: Duration::from_secs(10),
        linger: Duration::ZERO,
        settle: Duration::ZERO,
        tcp_build: None,
        rx_buffer_count: 64,
        pacing_rate: u64::MAX,
    }
}
