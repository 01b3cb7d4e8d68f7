//! The emulator's network, against recordings and a mock that speaks libzmq's bytes.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use accl_protocol::header::{Header, Kind, WORD};
use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind::{Cpu, Fpga};
use accl_transports::emulator::packet::{self, Ports, Socket, Unpacker};
use accl_transports::emulator::zmtp::{Connection, Role};
use accl_transports::emulator::{self, Backend};
use accl_transports::{Listening, Network, StartError};

use crate::rig::{Caller, Message, PATIENCE, cluster, message, refusal, wire};
use crate::traces::Flow;

/// Z4, Z5.
#[test]
fn recorded_packets_are_unpacked_and_packed_again() {
    for backend in [Backend::Tcp, Backend::Udp, Backend::CytRdma] {
        for flow in Flow::all(&backend.to_string()) {
            let (mut unpacker, mut messages) = (Unpacker::new(backend), Vec::<Message>::new());
            for packet in &flow.packets {
                let (header, bytes) = unpacker.unpack(packet).unwrap();
                messages.extend(header.map(|header| (header, Vec::new())));
                messages.last_mut().unwrap().1.extend(bytes);
            }
            let to = flow.name.rsplit(' ').next().unwrap().parse().unwrap();
            let mut recorded = flow.packets.iter();
            for (header, payload) in &messages {
                let mut cut = 0;
                loop {
                    let ((ours, len), theirs) =
                        (backend.pack(to, header, payload, cut), recorded.next().unwrap());
                    // Padding is leftovers, and so are the address and host flag in the prefix of a send.
                    let from = if backend == Backend::CytRdma && header.kind != Kind::Write { 13 } else { 0 };
                    let end =
                        ours.len() - if backend == Backend::Udp { len.wrapping_neg() % WORD } else { 0 };
                    assert_eq!(ours.len(), theirs.len(), "{}", flow.name);
                    assert!(from == 0 || ours[8..12] == theirs[8..12], "{}", flow.name);
                    assert_eq!(ours[from..end], theirs[from..end], "{}", flow.name);
                    cut += len;
                    if cut == payload.len() {
                        break;
                    }
                }
            }
            assert!(recorded.next().is_none(), "{}", flow.name);
        }
    }
}

#[test]
fn damaged_packets_never_panic() {
    let mut rng = fastrand::Rng::with_seed(3);
    for flow in Flow::all("cyt_rdma") {
        let mut unpacker = Unpacker::new(Backend::CytRdma);
        for mut packet in flow.packets {
            packet[rng.usize(..16)] = rng.u8(..4);
            packet.truncate(rng.usize(..2 * packet.len()));
            if let Ok((_, bytes)) = unpacker.unpack(&packet) {
                assert!(bytes.len() + WORD <= packet.len());
            }
        }
    }
}

/// Z2, Z3.
#[test]
fn a_rank_exchanges_packets_with_libzmq_and_closes_once_they_are_read() {
    let (mut caller, mut mock) = Mock::start();
    let (ours, theirs) = (message(0, 0, 3), message(1, 0, 100));
    mock.publish(&format!("{{\n\t\"data\" : \n\t{:?}\n}}", wire(&theirs)));
    caller.expect(1, &theirs);
    let empty = caller.send(1, &(Header::default(), Vec::new()));
    assert!(empty.unwrap_err().to_string().contains("no payload"));

    caller.send(1, &ours).unwrap();
    let closing = std::thread::spawn(move || caller.0.close(PATIENCE));
    let json = format!("{{\"data\":{:?}}}", wire(&ours)).replace(' ', "");
    let mut sent = Vec::new();
    mock.subscriber.read_to_end(&mut sent).unwrap();
    assert_eq!(sent, [b"\x01\x040001\x01\x010\x00", &[json.len() as u8][..], json.as_bytes()].concat());
    assert!(!closing.is_finished());
    mock.subscriber.shutdown(Shutdown::Both).unwrap();
    closing.join().unwrap();
}

/// Z4: four longer packets that wait at once can hang the `tcp` back end, however far apart they were sent.
#[test]
fn packets_for_the_tcp_back_end_are_short_unless_a_stream_would_show_it() {
    let to_memory = message(0, 0, 960);
    let to_stream = (Header { stream: Some(1), ..to_memory.0 }, to_memory.1.clone());
    for (ours, lengths) in [(to_memory, &[192, 192, 192, 192, 192, 64][..]), (to_stream, &[1024])] {
        let (mut caller, mut mock) = Mock::start();
        caller.send(1, &ours).unwrap();
        assert!(caller.0.flush(1).unwrap());
        let packets = Vec::from_iter(lengths.iter().map(|_| mock.receive()));
        assert_eq!(Vec::from_iter(packets.iter().map(Vec::len)), lengths);
        assert_eq!(packets.concat(), wire(&ours));
    }
}

#[test]
fn a_bad_packet_ends_the_link_after_the_good_ones() {
    let good = message(1, 0, 8);
    let long = format!("{{\"data\":{:?}}}", [wire(&good), vec![0; 64]].concat());
    for (json, reason) in [("{\"data\":[256]}", "JSON"), ("{\"data\":[1]}", "shorter"), (&long, "8 left")] {
        let (mut caller, mut mock) = Mock::start();
        mock.publish(&format!("{{\"data\":{:?}}}", wire(&good)));
        mock.publish(json);
        caller.expect(1, &good);
        assert!(
            matches!(caller.receive(1), Err(LinkError::Malformed(text)) if text.contains(reason)),
            "{json}"
        );
    }
}

#[test]
fn start_up_names_a_taken_place_and_a_missing_emulator() {
    let network = Network { timeout: Duration::from_millis(50), ..cluster(&[Cpu, Fpga], true) };
    let first = listen_udp(&network).unwrap();
    assert!(refusal(listen_udp(&network)).contains("no emulator may run with `-r 0`"));
    let missing = refusal(first.connect());
    assert!(missing.starts_with("rank 1") && missing.contains("`-s 2 -r 1 -p "), "{missing}");
}

#[test]
fn a_request_gets_its_reply_and_a_wrong_socket_type_is_named() {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let deadline = Instant::now() + PATIENCE;
    let pair = |role| {
        let client = Connection::dial(listener.local_addr().unwrap(), role).unwrap();
        (client, Connection::new(listener.accept().unwrap().0, Role::Rep).unwrap())
    };
    let ((mut client, mut server), long) = (pair(Role::Req), vec![7; 1 << 20]);
    let server = std::thread::spawn(move || {
        let request = server.wait(deadline).unwrap();
        server.send(&[&request[0][1..]]);
        server.wait(deadline).unwrap_err().kind()
    });
    client.send(&[&long]);
    assert!(client.wait(deadline).unwrap() == [&long[1..]]);
    drop(client);
    assert_eq!(server.join().unwrap(), std::io::ErrorKind::UnexpectedEof);
    let error = pair(Role::Sub).0.wait(deadline).unwrap_err();
    assert_eq!(error.to_string(), "its ZeroMQ socket is \"REP\"; expected PUB");
}

pub fn listen_udp(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    emulator::listen(&spread(network), Backend::Udp)
}

/// Moves a cluster of the rig to an address where each has room for the emulator's ports.
fn spread(network: &Network) -> Network {
    let mut network = network.clone();
    let SocketAddr::V4(first) = network.members[0].address else { unreachable!() };
    let [a, b, c, _] = first.ip().octets();
    network.members[0].address = ([a, b, c, 250], 2000 + first.port() % 2000 * 16).into();
    network
}

/// Node 1 of two, in the bytes that libzmq 4.3.5 sends.
struct Mock {
    publisher: TcpStream,
    subscriber: TcpStream,
}

impl Mock {
    fn start() -> (Caller, Self) {
        let network = spread(&cluster(&[Cpu, Fpga], true));
        let ports = Ports { start: network.members[0].address, nodes: 2 };
        let listening = emulator::listen(&network, Backend::Tcp).unwrap();
        let connecting = std::thread::spawn(|| Caller(listening.connect().unwrap()));
        let listener = TcpListener::bind(ports.address(Socket::Packets, 1)).unwrap();
        let mut publisher = shake_hands(listener.accept().unwrap().0, "PUB", "SUB");
        expect(&mut publisher, b"\x00\x05\x010000\x04\x07\x04PING\0\0");
        publisher.write_all(b"\x04\x05\x04PONG").unwrap();
        let subscriber = TcpStream::connect(ports.address(Socket::Packets, 0)).unwrap();
        let mut subscriber = shake_hands(subscriber, "SUB", "PUB");
        assert!(!connecting.is_finished(), "it must wait for the subscription");
        subscriber.write_all(b"\x00\x05\x010001").unwrap();
        (connecting.join().unwrap(), Self { publisher, subscriber })
    }

    /// The next packet. A frame has a size of one byte, or with flag 2 of eight.
    fn receive(&mut self) -> Vec<u8> {
        expect(&mut self.subscriber, b"\x01\x040001\x01\x010");
        let mut flags = [0];
        self.subscriber.read_exact(&mut flags).unwrap();
        let mut size = [0; 8];
        self.subscriber.read_exact(&mut size[if flags == [2] { 0 } else { 7 }..]).unwrap();
        let mut json = vec![0; u64::from_be_bytes(size) as usize];
        self.subscriber.read_exact(&mut json).unwrap();
        packet::decode(&[b"1".into(), json]).unwrap().1
    }

    fn publish(&mut self, json: &str) {
        let size = (json.len() as u64).to_be_bytes();
        self.publisher
            .write_all(&[b"\x01\x040000\x01\x011\x02", &size[..], json.as_bytes()].concat())
            .unwrap();
    }
}

fn shake_hands(mut socket: TcpStream, ours: &str, theirs: &str) -> TcpStream {
    let opening = |start: &[u8], socket_type: &str, more: &[u8]| {
        let ready = [b"\x05READY\x0bSocket-Type\0\0\0\x03", socket_type.as_bytes(), more].concat();
        [start, b"NULL", &[0; 48], &[4, ready.len() as u8], &ready].concat()
    };
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.write_all(&opening(b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01", ours, b"")).unwrap();
    expect(&mut socket, &opening(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\x00", theirs, b"\x0bX-Accl-Peer\0\0\0\0"));
    socket
}

fn expect(socket: &mut TcpStream, expected: &[u8]) {
    let mut found = vec![0; expected.len()];
    socket.read_exact(&mut found).unwrap();
    assert_eq!(found, expected);
}
