//! TCP segments on their way to a mock FPGA whose reader stalls.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::{self, sleep};
use std::time::Duration;

use accl_testbed::{Capture, Host};
use accl_transports::Network;
use etherparse::{SlicedPacket, TransportSlice};
use socket2::{Domain, Socket, Type};

use crate::rig::{Caller, PATIENCE, wire};
use crate::{messages, network};

/// Long enough for Linux's window probe, which is what cuts a waiting packet.
const STALL: Duration = Duration::from_millis(700);

/// What a capture showed.
#[derive(Default)]
struct Seen {
    /// The position in the byte stream, and the length, of each segment that held data.
    segments: Vec<(usize, usize)>,
    /// The windows that the mock advertised.
    windows: Vec<usize>,
}

/// P1 to P4, T5.
pub fn segments_keep_the_rules(mtu: usize, packet: usize) {
    let seen = observe(mtu, |network| {
        let mut caller = Caller::start(accl_transports::tcp::listen, network);
        messages().iter().for_each(|message| caller.send(1, message).unwrap());
        caller.flush(1).unwrap();
        caller.0.close(PATIENCE);
    });
    assert_eq!(breaches(&seen), []);
    assert_eq!(seen.segments.iter().map(|&(_, len)| len).max(), Some(packet));
    assert!(seen.windows.iter().any(|&window| window < packet), "the window never came near to shut");
}

pub fn a_naive_sender_is_caught(mtu: usize) {
    let seen = observe(mtu, |network| {
        let mut connection = TcpStream::connect(network.members[1].address).unwrap();
        connection.set_nodelay(true).unwrap();
        messages().iter().for_each(|message| connection.write_all(&wire(message)).unwrap());
    });
    let breaches = breaches(&seen);
    for rule in ["P1", "P2"] {
        assert!(breaches.iter().any(|breach| breach.0 == rule), "no segment broke {rule}");
    }
}

/// Runs `sender` against a receiver with the FPGA engine's options: MSS 4096, a 64 KiB window and nothing else.
fn observe(mtu: usize, sender: impl FnOnce(&Network) + Send) -> Seen {
    let hosts = Host::pair(mtu);
    let network = network(&hosts, 1024);
    let fpga = network.members[1].address;
    for option in ["tcp_sack", "tcp_timestamps", "tcp_window_scaling"] {
        hosts[1].set(&format!("ipv4/{option}"), "0");
    }
    let listener = hosts[1].enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
    listener.set_tcp_mss(4096.min(mtu as u32 - 40)).unwrap();
    listener.set_recv_buffer_size(65_535).unwrap();
    listener.set_read_timeout(Some(PATIENCE)).unwrap();
    listener.bind(&fpga.into()).unwrap();
    listener.listen(1).unwrap();

    let capture = Capture::start(&hosts[1]);
    let received = thread::scope(|scope| {
        scope.spawn(|| hosts[0].enter(|| sender(&network)));
        read_with_stalls(listener.accept().unwrap().0)
    });
    assert!(received == messages().iter().flat_map(wire).collect::<Vec<_>>());

    let (mut seen, mut first_byte) = (Seen::default(), 0);
    for frame in capture.finish() {
        let Some(TransportSlice::Tcp(tcp)) = SlicedPacket::from_ethernet(&frame).unwrap().transport else {
            continue;
        };
        if tcp.source_port() == fpga.port() {
            seen.windows.push(tcp.window_size().into());
        } else if tcp.syn() {
            first_byte = tcp.sequence_number().wrapping_add(1);
        } else if !tcp.payload().is_empty() {
            seen.segments
                .push((tcp.sequence_number().wrapping_sub(first_byte) as usize, tcp.payload().len()));
        }
    }
    seen.segments.sort();
    let covered =
        seen.segments.iter().fold(0, |end, &(at, len)| if at <= end { end.max(at + len) } else { end });
    assert_eq!(covered, received.len(), "the capture missed a segment");
    seen
}

fn read_with_stalls(mut connection: Socket) -> Vec<u8> {
    let mut received = Vec::new();
    for len in [10_001, 150_003, 300_007] {
        (&mut connection).take(len).read_to_end(&mut received).unwrap();
        sleep(STALL);
    }
    // Small reads at a slow pace keep the window nearly shut to the end.
    while (&mut connection).take(2999).read_to_end(&mut received).unwrap() > 0 {
        sleep(Duration::from_millis(1));
    }
    received
}

/// The rule that each unsafe segment breaks, with its position and length.
fn breaches(seen: &Seen) -> Vec<(&'static str, usize, usize)> {
    let mut starts = vec![0];
    messages().iter().for_each(|(_, payload)| starts.push(starts[starts.len() - 1] + 64 + payload.len()));
    let judge = |&(at, len): &(usize, usize)| {
        let next = starts.partition_point(|&start| start <= at);
        let (offset, left) = (at - starts[next - 1], starts[next] - at);
        let broken = [
            ("P1", len > left),
            ("P2", offset % 64 != 0 || (len < left && (len % 64 != 0 || len < 128))),
            ("P3", offset == 0 && len <= 64),
            ("P4", len > 4096),
        ];
        broken.into_iter().filter(|&(_, broken)| broken).map(move |(rule, _)| (rule, at, len))
    };
    seen.segments.iter().flat_map(judge).collect()
}
