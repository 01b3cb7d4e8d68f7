//! A stream of messages to or from a mock FPGA, which does as little as it can.

use std::fmt;
use std::hint::{black_box, spin_loop};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{Hint, Taken};
use accl_protocol::settings::RankKind;
use accl_transports::{Member, Network, Transport, tcp, udp};
use rustix::net::RecvFlags;
use socket2::Socket;

use crate::{Contest, Part, bare};

const PACKET: usize = 4096;

/// Payload bytes between flushes.
const BATCH: usize = 128 << 10;

/// Batches that a sender may be ahead, so that no UDP socket overflows.
const AHEAD: usize = 2;

#[derive(Clone, Copy)]
pub struct Case {
    pub udp: bool,
    pub sending: bool,
    /// A multiple of the word, so that no message is padded.
    pub payload: usize,
}

pub fn cases() -> impl Iterator<Item = Case> {
    let links = [(false, true), (false, false), (true, true), (true, false)].into_iter();
    links.flat_map(|(udp, sending)| [1024, 4032, 65_536].map(|payload| Case { udp, sending, payload }))
}

impl Case {
    pub fn round_bytes(self) -> usize {
        self.batches() * self.messages() * self.payload
    }

    pub fn contest(self) -> Contest {
        let (links, our_fpga) = self.start();
        let [socket, bare_fpga] = if self.udp { self.udp_pair() } else { bare::tcp_pair() };
        if self.sending {
            let ours = self.stream(self.our_sender(links), self.mock_receiver(our_fpga));
            Contest { ours, bare: self.stream(self.bare_sender(socket), self.mock_receiver(bare_fpga)) }
        } else {
            let ours = self.stream(self.mock_sender(our_fpga), self.our_receiver(links));
            Contest { ours, bare: self.stream(self.mock_sender(bare_fpga), self.bare_receiver(socket)) }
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
            for _ in 0..self.batches() {
                while self.udp && sent >= seen.load(Ordering::Relaxed) + AHEAD {
                    spin_loop();
                }
                send();
                sent += 1;
            }
        };
        let receiver = move || {
            for _ in 0..self.batches() {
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
            for mut rest in data.chunks_mut(self.payload) {
                while links.header(1).unwrap().is_none() {}
                while !rest.is_empty() {
                    let len = links.read(1, rest).unwrap();
                    rest = &mut rest[len..];
                }
            }
            assert!(std::mem::replace(&mut checked, true) || data == expected);
        }
    }

    /// Cuts the same packets, with no look at the window and no pacing.
    fn bare_sender(self, socket: Socket) -> impl FnMut() + Send {
        let (data, mut wire, to) = (self.data(), Vec::new(), bare::peer(&socket));
        move || {
            self.frame(&data, &mut wire);
            if self.udp {
                self.send_datagrams(&socket, &wire, &to);
            } else {
                bare::send_records(
                    &socket,
                    wire.chunks(WORD + self.payload).flat_map(|message| message.chunks(PACKET)),
                );
            }
        }
    }

    /// Copies the payloads out from between the headers, and checks nothing.
    fn bare_receiver(self, socket: Socket) -> impl FnMut() + Send {
        let (mut buffer, mut data) = (vec![0; 256 << 10], self.data());
        let (mut start, mut end) = (0, 0);
        move || {
            let mut header = [0; WORD];
            let mut read = |mut into: &mut [u8]| {
                while !into.is_empty() {
                    if start == end {
                        (start, end) = (0, bare::receive(&socket, &mut buffer, RecvFlags::empty()));
                    }
                    let len = into.len().min(end - start);
                    into[..len].copy_from_slice(&buffer[start..start + len]);
                    (into, start) = (&mut into[len..], start + len);
                }
            };
            for payload in data.chunks_mut(self.payload) {
                read(black_box(&mut header));
                read(black_box(payload));
            }
        }
    }

    /// Sends ready-made bytes in as few calls as it can, so that the receiver is what is measured.
    fn mock_sender(self, socket: Socket) -> impl FnMut() + Send {
        let (mut wire, to) = (Vec::new(), bare::peer(&socket));
        self.frame(&self.data(), &mut wire);
        move || {
            if self.udp { self.send_datagrams(&socket, &wire, &to) } else { bare::send_all(&socket, &wire) }
        }
    }

    /// Counts the bytes without copying them.
    fn mock_receiver(self, socket: Socket) -> impl FnMut() + Send {
        let mut sink = vec![0; if self.udp { 1 } else { BATCH }];
        let mut counted = 0;
        move || {
            let batch = self.messages() * (WORD + self.payload);
            while counted < batch {
                counted += bare::receive(&socket, &mut sink, RecvFlags::TRUNC);
            }
            counted -= batch;
        }
    }

    fn send_datagrams(self, socket: &Socket, wire: &[u8], to: &SocketAddr) {
        let (message, segment) = (WORD + self.payload, self.segment());
        let even_runs = wire.chunks(if message == segment { wire.len() } else { message });
        even_runs
            .flat_map(|run| run.chunks((65_507 / segment).min(64) * segment))
            .for_each(|run| bare::send_to(socket, run, to));
    }

    fn frame(self, data: &[u8], wire: &mut Vec<u8>) {
        wire.clear();
        for payload in data.chunks(self.payload) {
            wire.extend_from_slice(&self.header().encode());
            wire.extend_from_slice(payload);
        }
    }

    /// Our transport, and the mock FPGA's end of its link.
    fn start(self) -> (Box<dyn Transport>, Socket) {
        if self.udp {
            let [placeholder, fpga] = self.udp_pair();
            let network = network([bare::address(&placeholder), bare::address(&fpga)]);
            drop(placeholder);
            return (udp::listen(&network).unwrap().connect().unwrap(), fpga);
        }
        let fpga = TcpListener::bind(bare::ANY_PORT).unwrap();
        let network = network([bare::ANY_PORT.parse().unwrap(), fpga.local_addr().unwrap()]);
        (tcp::listen(&network).unwrap().connect().unwrap(), bare::tcp(fpga.accept().unwrap().0))
    }

    fn udp_pair(self) -> [Socket; 2] {
        let [near, far] = [(); 2].map(|()| bare::udp(self.segment()));
        near.connect(&bare::address(&far).into()).unwrap();
        far.connect(&bare::address(&near).into()).unwrap();
        [near, far]
    }

    /// Batches in a round: fewer where each packet is a TCP segment, so that rounds take about as long.
    pub fn batches(self) -> usize {
        if self.sending && !self.udp { 24 } else { 200 }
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
        let (transport, way) =
            (if self.udp { "udp" } else { "tcp" }, if self.sending { "to" } else { "from" });
        write!(f, "{transport} {way} fpga {}", self.payload)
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
