//! Receiving from a stand-in card whose packets nothing joins, as with a real one.
//!
//! A sender that cuts every packet in software is slower than any receiver. So one thread takes both parts
//! in turn, and only the receiver's is timed.

use std::hint::black_box;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use accl_protocol::header::WORD;
use accl_testbed::Host;
use accl_transports::{Network, Transport, tcp, udp};
use rustix::net::RecvFlags;
use socket2::Socket;

use crate::bare::{self, Datagrams};
use crate::card::{self, Window};
use crate::fpga::{self, Case};
use crate::{alternate, print_speed, roce};

/// Batches in a round.
const BATCHES: usize = 40;

/// One side's round, which returns the seconds that receiving took.
type Round = Box<dyn FnMut() -> f64>;

pub fn run(filter: &str) {
    let transports = [("tcp", over_tcp as fn(Case, bool) -> Round), ("udp", over_udp), ("roce", over_roce)];
    for (transport, side) in transports {
        for payload in [1024, 4032, 65_472] {
            let (case, name) = (Case { payload }, format!("{transport} from fpga {payload}"));
            if name.contains(filter) {
                print_speed(
                    &name,
                    BATCHES * case.messages() * payload,
                    0.9,
                    alternate(side(case, true), side(case, false)),
                );
            }
        }
    }
}

fn over_tcp(case: Case, ours: bool) -> Round {
    let (hosts, mut wire) = (card::hosts(Window::Scaled), Vec::new());
    case.frame(&case.data(), &mut wire);
    let [own, card] = addresses(&hosts, 5500);
    let listener = card::listen(&hosts[1], card, Window::Scaled, case.segment());
    let receive: Box<dyn FnMut()> = if ours {
        let network = network(case, [own, card]);
        Box::new(case.our_receiver(hosts[0].enter(|| tcp::listen(&network).unwrap().connect().unwrap())))
    } else {
        Box::new(bare_stream(case, card::dial(&hosts[0], card, 4096)))
    };
    let socket = card::accept(&listener);
    in_turn(hosts, move || bare::send_all(&socket, &wire), receive)
}

fn over_udp(case: Case, ours: bool) -> Round {
    let (hosts, mut wire) = (Host::pair(9000), Vec::new());
    case.frame(&case.data(), &mut wire);
    let [own, card] = addresses(&hosts, 5500);
    let receive: Box<dyn FnMut()> = if ours {
        let network = network(case, [own, card]);
        Box::new(case.our_receiver(hosts[0].enter(|| udp::listen(&network).unwrap().connect().unwrap())))
    } else {
        let (socket, mut datagrams, mut data) =
            (hosts[0].enter(|| bare::udp_at(own, 4096)), Datagrams::new(), case.data());
        Box::new(move || {
            let mut at = 0;
            while at < data.len() {
                for datagram in datagrams.receive(&socket) {
                    let payload = &datagram[if at % case.payload == 0 { WORD } else { 0 }..];
                    black_box(&mut data[at..][..payload.len()]).copy_from_slice(payload);
                    at += payload.len();
                }
            }
        })
    };
    let socket = hosts[1].enter(|| bare::udp_at(card, case.segment()));
    in_turn(hosts, move || case.send_datagrams(&socket, &wire, &own), receive)
}

/// The card sends a window at a time, and each packet is acknowledged.
fn over_roce(case: Case, ours: bool) -> Round {
    let (hosts, mut wire) = (Host::pair(9000), Vec::new());
    hosts[0].run("ethtool -K wire gso on tx-udp-segmentation on");
    let packets = roce::Case(case);
    packets.cut(&case.data(), &mut wire);
    let window = roce::WINDOW as usize * packets.packet();
    let messages = roce::WINDOW as usize * case.segment() / (WORD + case.payload);
    let [own, card] = addresses(&hosts, 4791);
    let mut data = vec![0; messages * case.payload];
    let mut receive: Box<dyn FnMut()> = if ours {
        let mut links: Box<dyn Transport> = hosts[0].enter(|| roce::start([own, card]));
        Box::new(move || fpga::receive(&mut *links, &mut data, case.payload))
    } else {
        let (socket, mut datagrams) = (hosts[0].enter(|| bare::udp_at(own, roce::ACK)), Datagrams::new());
        let (mut psn, mut acks) = (0, Vec::new());
        Box::new(move || {
            let mut at = 0;
            while at < data.len() {
                acks.clear();
                for packet in datagrams.receive(&socket) {
                    roce::acknowledge(packet, &mut psn, &mut acks);
                    let payload = roce::payload(packet);
                    black_box(&mut data[at..][..payload.len()]).copy_from_slice(payload);
                    at += payload.len();
                }
                bare::send_to(&socket, &acks, &card);
            }
        })
    };
    let (socket, mut psn) = (hosts[1].enter(|| bare::udp_at(card, packets.packet())), 0);
    Box::new(move || {
        let (_hosts, mut taken) = (&hosts, Duration::ZERO);
        for _ in 0..BATCHES * case.messages() / messages {
            packets.number(&mut wire[..window], &mut psn);
            wire[..window].chunks(window / 2).for_each(|run| bare::send_to(&socket, run, &own));
            taken += timed(&mut receive);
            let mut acknowledged = 0;
            while acknowledged < roce::WINDOW {
                acknowledged += roce::acknowledgements(&socket);
            }
        }
        taken.as_secs_f64()
    })
}

/// Copies the payloads out from between the headers, and checks nothing.
fn bare_stream(case: Case, socket: Socket) -> impl FnMut() {
    let (mut buffer, mut data) = (vec![0; 256 << 10], case.data());
    let (mut start, mut end) = (0, 0);
    move || {
        let mut header = [0; WORD];
        let mut read = |mut into: &mut [u8]| {
            while !into.is_empty() {
                if start == end {
                    start = 0;
                    end = bare::receive(&socket, &mut buffer, RecvFlags::empty());
                }
                let len = into.len().min(end - start);
                into[..len].copy_from_slice(&buffer[start..start + len]);
                into = &mut into[len..];
                start += len;
            }
        };
        for payload in data.chunks_mut(case.payload) {
            read(black_box(&mut header));
            read(black_box(payload));
        }
    }
}

fn in_turn(hosts: [Host; 2], mut send: impl FnMut() + 'static, mut receive: Box<dyn FnMut()>) -> Round {
    Box::new(move || {
        let (_hosts, mut taken) = (&hosts, Duration::ZERO);
        for _ in 0..BATCHES {
            send();
            taken += timed(&mut receive);
        }
        taken.as_secs_f64()
    })
}

fn timed(work: &mut dyn FnMut()) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

fn network(case: Case, addresses: [SocketAddr; 2]) -> Network {
    let mut network = fpga::network(addresses);
    network.members[0].max_segment_size = case.payload;
    network
}

fn addresses(hosts: &[Host; 2], port: u16) -> [SocketAddr; 2] {
    hosts.each_ref().map(|host| (host.ip, port).into())
}
