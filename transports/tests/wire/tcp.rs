//! TCP segments on their way to a mock FPGA whose reader stalls.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::{self, sleep};
use std::time::Duration;

use accl_protocol::settings::TcpBuild;
use accl_testbed::{Capture, Host};
use accl_transports::Network;
use etherparse::{SlicedPacket, TransportSlice};
use socket2::{Domain, Socket, Type};

use crate::rig::{self, Caller, Message, PATIENCE, wire};
use crate::{messages, network};

/// Long enough for Linux's window probe, which is what cuts a waiting packet.
const STALL: Duration = Duration::from_millis(700);

/// What a capture showed.
#[derive(Default)]
struct Seen {
    /// By source port: the sequence number of the first byte, and the position and length of each segment with data.
    streams: HashMap<u16, (u32, Vec<(usize, usize)>)>,
    /// The windows that the mock advertised.
    windows: Vec<usize>,
    /// The sender's segments with FIN or RST.
    farewells: usize,
}

/// P1 to P4, T5, N1, N3, N7. The card's full messages have `full` bytes, and come in a run among the others.
pub fn segments_keep_the_rules(mtu: usize, full: usize, packet: usize) {
    let mut sent = messages();
    sent.extend((0..(300_000 / full).max(1)).map(|seqn| rig::message(0, seqn, full)));
    let stream: Vec<_> = sent.iter().map(padded).collect();
    let seen = observe(mtu, full, &stream.concat(), |network| send(network, &sent));
    let [(first, segments)] = Vec::from_iter(seen.streams.into_values()).try_into().unwrap();
    assert_eq!(breaches(&stream, &segments), []);
    assert_eq!(first % 64, 0);
    assert_eq!(segments.iter().map(|&(_, len)| len).max(), Some(packet));
    assert!(seen.windows.iter().any(|&window| window < 10_000), "the window never came near to shut");
    assert!(seen.windows.iter().all(|&window| window > 128), "the reserve was used up");
    assert_eq!(seen.farewells, 0);
}

pub fn a_naive_sender_is_caught(mtu: usize) {
    let stream: Vec<_> = messages().iter().map(wire).collect();
    let seen = observe(mtu, 1024, &stream.concat(), |network| {
        let mut connection = TcpStream::connect(network.members[1].address).unwrap();
        connection.set_nodelay(true).unwrap();
        stream.iter().for_each(|message| connection.write_all(message).unwrap());
        move || drop(connection)
    });
    let breaches = breaches(&stream, &seen.streams.values().next().unwrap().1);
    for rule in ["P1", "P2"] {
        assert!(breaches.iter().any(|breach| breach.0 == rule), "no segment broke {rule}");
    }
}

/// N2. Every 1024th message of 1024 bytes has no safe cut, so 2500 need three connections.
pub fn no_segment_crosses_a_line() {
    let hosts = Host::pair(9000);
    let network = Network { tcp_build: Some(TcpBuild::Dram), ..network(&hosts, 1024) };
    let listener = listen(&hosts[1], &network, 100_000);
    let sent: Vec<_> = (0..2500).map(|seqn| rig::message(0, seqn, 1024)).collect();
    let capture = Capture::start(&hosts[1]);
    let mut carried = HashMap::new();
    thread::scope(|scope| {
        let sender = scope.spawn(|| hosts[0].enter(|| send(&network, &sent)));
        for run in sent.chunks(1022) {
            let (mut connection, source) = listener.accept().unwrap();
            let stream: Vec<_> = run.iter().map(padded).collect();
            let mut received = vec![0; run.len() * 1088];
            connection.read_exact(&mut received).unwrap();
            assert!(received == stream.concat());
            carried.insert(source.as_socket().unwrap().port(), (stream, connection));
        }
        sender.join().unwrap()();
    });
    let seen = read(capture, &network);
    assert_eq!((seen.streams.len(), seen.farewells), (3, 0));
    for (port, (first, segments)) in seen.streams {
        assert_eq!(breaches(&carried[&port].0, &segments), []);
        assert_eq!(segments.iter().find(|&(at, len)| (first as usize + at) % 65_536 + len > 65_536), None);
    }
}

/// N2.
pub fn a_message_with_no_safe_cut_is_not_sent() {
    let hosts = Host::pair(9000);
    hosts[0].run("ethtool -K wire tso on gso on");
    let network = Network { tcp_build: Some(TcpBuild::Dram), ..network(&hosts, 1024) };
    let listener = listen(&hosts[1], &network, 100_000);
    let (sent, error) = thread::scope(|scope| {
        let _connections = scope.spawn(|| {
            // A card closes nothing, so the connections outlive the thread.
            let drained = |_| {
                let mut run = listener.accept().unwrap().0.take(1022 * 1088);
                assert_eq!(std::io::copy(&mut run, &mut std::io::sink()).unwrap(), 1022 * 1088);
                run
            };
            (0..257).map(drained).collect::<Vec<_>>()
        });
        hosts[0].enter(|| {
            let (mut caller, message) =
                (Caller::start(accl_transports::tcp::listen, &network), rig::message(0, 0, 1024));
            (0..).find_map(|sent| Some((sent, caller.send(1, &message).err()?.to_string()))).unwrap()
        })
    });
    assert_eq!(sent, 257 * 1022);
    assert!(error.contains("has used all 256 connections"), "{error}");
}

/// N1.
pub fn nothing_is_sent_on_a_stream_that_cannot_be_aligned() {
    let hosts = Host::pair(9000);
    hosts[0].run("ip link set dev lo down");
    let network = network(&hosts, 1024);
    hosts[1].set("ipv4/tcp_window_scaling", "0");
    let _listener = listen(&hosts[1], &network, 65_535);
    let capture = Capture::start(&hosts[1]);
    let send = |network: &Network| {
        let mut caller = Caller::start(accl_transports::tcp::listen, network);
        caller.send(1, &rig::message(0, 0, 100)).and_then(|()| caller.flush(1))
    };
    let error = hosts[0].enter(|| send(&network)).unwrap_err().to_string();
    assert!(error.contains("cannot be aligned here") && error.contains("tcp_build"), "{error}");
    assert!(read(capture, &network).streams.values().all(|(_, segments)| segments.is_empty()));
    assert_eq!(
        hosts[0].enter(|| send(&Network { tcp_build: Some(TcpBuild::Bypass), ..network.clone() })),
        Ok(())
    );
}

/// Sends `messages`, and returns what closes the link. Linux, unlike a card, tells of its window as it
/// reads, so that must come after the mock has read everything.
fn send(network: &Network, messages: &[Message]) -> impl FnOnce() + Send + use<> {
    let mut network = network.clone();
    network.members[0].max_segment_size = 1024;
    let mut caller = Caller::start(accl_transports::tcp::listen, &network);
    messages.iter().for_each(|message| caller.send(1, message).unwrap());
    caller.flush(1).unwrap();
    move || {
        caller.0.close(PATIENCE);
        assert_eq!(caller.0.undelivered(), None);
    }
}

fn padded(message: &Message) -> Vec<u8> {
    let mut bytes = wire(message);
    bytes.resize(bytes.len().next_multiple_of(64), 0);
    bytes
}

/// A listener with the FPGA engine's options: MSS 4096, and neither SACK nor timestamps.
fn listen(host: &Host, network: &Network, buffer: usize) -> Socket {
    // Linux can delay an acknowledgement for as long as the sender waits to retransmit.
    host.run(&format!("ip route add {} dev wire quickack 1", network.members[0].address.ip()));
    host.set("ipv4/tcp_sack", "0");
    host.set("ipv4/tcp_timestamps", "0");
    let listener = host.enter(|| Socket::new(Domain::IPV4, Type::STREAM, None)).unwrap();
    listener.set_tcp_mss(4096).unwrap();
    listener.set_recv_buffer_size(buffer).unwrap();
    listener.set_read_timeout(Some(PATIENCE)).unwrap();
    listener.bind(&network.members[1].address.into()).unwrap();
    listener.listen(4).unwrap();
    listener
}

/// Runs `sender` against a receiver with a window of 64 KiB, which must get `expected`.
fn observe<C: FnOnce() + Send>(
    mtu: usize,
    full: usize,
    expected: &[u8],
    sender: impl FnOnce(&Network) -> C + Send,
) -> Seen {
    let hosts = Host::pair(mtu);
    // A card that may be a bypass build is never sent enough to fill its window.
    let network = Network { tcp_build: Some(TcpBuild::Dram), ..network(&hosts, full) };
    hosts[1].set("ipv4/tcp_window_scaling", "0");
    let listener = listen(&hosts[1], &network, 65_535);
    let capture = Capture::start(&hosts[1]);
    let _open = thread::scope(|scope| {
        let sender = scope.spawn(|| hosts[0].enter(|| sender(&network)));
        let connection = listener.accept().unwrap().0;
        assert!(read_with_stalls(&connection, expected.len()) == expected);
        sender.join().unwrap()();
        connection
    });
    read(capture, &network)
}

fn read(capture: Capture, network: &Network) -> Seen {
    let mut seen = Seen::default();
    for frame in capture.finish() {
        let Some(TransportSlice::Tcp(tcp)) = SlicedPacket::from_ethernet(&frame).unwrap().transport else {
            continue;
        };
        if tcp.source_port() == network.members[1].address.port() {
            seen.windows.push(tcp.window_size().into());
            continue;
        }
        seen.farewells += usize::from(tcp.fin() || tcp.rst());
        let (first, segments) = seen.streams.entry(tcp.source_port()).or_default();
        if tcp.syn() {
            *first = tcp.sequence_number().wrapping_add(1);
        } else if !tcp.payload().is_empty() {
            segments.push((tcp.sequence_number().wrapping_sub(*first) as usize, tcp.payload().len()));
        }
    }
    seen
}

fn read_with_stalls(connection: &Socket, total: usize) -> Vec<u8> {
    let (mut received, mut connection) = (Vec::new(), connection.take(total as u64));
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

/// The rule that each unsafe segment of a `stream` of messages breaks, with its position and length.
fn breaches(stream: &[Vec<u8>], segments: &[(usize, usize)]) -> Vec<(&'static str, usize, usize)> {
    let mut starts = vec![0];
    stream.iter().for_each(|message| starts.push(starts[starts.len() - 1] + message.len()));
    let mut sorted = segments.to_vec();
    sorted.sort_unstable();
    let covered = sorted.iter().fold(0, |end, &(at, len)| if at <= end { end.max(at + len) } else { end });
    assert_eq!(Some(&covered), starts.last(), "the capture missed a segment");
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
    segments.iter().flat_map(judge).collect()
}
