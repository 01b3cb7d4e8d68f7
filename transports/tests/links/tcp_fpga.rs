//! TCP against mock FPGAs.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::{Header, Stamp};
use accl_protocol::links::{LinkError, Taken};
use accl_protocol::settings::RankKind::{Cpu, Fpga};
use accl_transports::{Network, tcp};
use socket2::{Domain, Socket, Type};

use crate::rig::{Caller, PATIENCE, cluster, message, wire};
use crate::traces::Flow;

/// T2, T6.
#[test]
fn recorded_packets_arrive_under_any_segmentation_on_either_connection() {
    let network = cluster(&[Cpu, Fpga], false);
    let (mut caller, mut ours) = start(&network);
    let mut connections = [ours.remove(0), dial(&network, 1)];
    let mut rng = fastrand::Rng::with_seed(2);
    for flow in Flow::all("tcp") {
        let (bytes, expected) = (flow.packets.concat(), flow.messages());
        let connection = &mut connections[rng.usize(..2)];
        let longest = rng.choice([3, 70, 1460, 10_000]).unwrap().max(bytes.len() / 200);
        // Each piece is taken before the next is sent, so the kernel cannot join them again.
        let mut received: Vec<(Header, Vec<u8>)> = Vec::new();
        let (mut sent, mut taken) = (0, 0);
        while sent < bytes.len() {
            let piece = &bytes[sent..bytes.len().min(sent + rng.usize(1..=longest))];
            connection.write_all(piece).unwrap();
            sent += piece.len();
            loop {
                match received.last_mut().filter(|(header, payload)| payload.len() < header.payload_len()) {
                    Some((_, payload)) if sent > taken => {
                        let run = caller.wait(Some(1), |links| {
                            Ok(Some(links.payload(1)?.to_vec()).filter(|run| !run.is_empty()))
                        });
                        let run = run.unwrap();
                        caller.0.consume(1, run.len()).unwrap();
                        taken += run.len();
                        payload.extend(run);
                    }
                    None if sent >= taken + 64 => {
                        received.push((caller.wait(Some(1), |links| links.header(1)).unwrap(), Vec::new()));
                        taken += 64;
                    }
                    _ => break,
                }
            }
        }
        assert!(received == expected, "{}", flow.name);
    }
}

/// T2: the recorded bytes and nothing else, on the connection that we dialled.
#[test]
fn recorded_messages_leave_as_recorded() {
    let (mut caller, mut ours) = start(&cluster(&[Cpu, Fpga], false));
    for flow in Flow::all("tcp") {
        for (header, payload) in flow.messages() {
            caller.send(1, &(Header { stamp: Stamp { op: 9, ..header.stamp }, ..header }, payload)).unwrap();
        }
        caller.flush(1).unwrap();
        let expected = flow.packets.concat();
        let mut sent = vec![0; expected.len()];
        ours[0].read_exact(&mut sent).unwrap();
        assert!(sent == expected, "{}", flow.name);
    }
    caller.0.close(PATIENCE);
    assert_eq!(ours[0].read(&mut [0]).unwrap(), 0);
}

/// P5.
#[test]
fn an_empty_message_is_not_sent() {
    let (mut caller, mut ours) = start(&cluster(&[Cpu, Fpga], false));
    assert!(caller.send(1, &message(0, 0, 0)).unwrap_err().to_string().contains("no payload"));
    caller.0.close(PATIENCE);
    assert_eq!(ours[0].read(&mut [0]).unwrap(), 0);
}

/// T2.
#[test]
fn connections_are_switched_only_between_messages() {
    let network = cluster(&[Cpu, Fpga], false);
    let (mut caller, mut ours) = start(&network);
    let (first, second) = (message(1, 0, 500), message(1, 1, 500));
    ours[0].write_all(&wire(&first)[..100]).unwrap();
    assert_eq!(caller.wait(Some(1), |links| links.header(1)), Ok(first.0));
    let mut theirs = dial(&network, 1);
    theirs.write_all(&wire(&second)).unwrap();
    caller.0.progress();
    let mut payload = [0; 500];
    assert_eq!(caller.0.read(1, &mut payload), Ok(36));
    assert_eq!(caller.0.read(1, &mut payload[36..]), Ok(0));
    ours[0].write_all(&wire(&first)[100..]).unwrap();
    assert_eq!(
        caller.wait(Some(1), |links| Ok(Some(links.read(1, &mut payload[36..])?).filter(|&n| n > 0))),
        Ok(464)
    );
    assert_eq!(payload[..], first.1);
    caller.expect(1, &second);
}

/// T4.
#[test]
fn the_link_outlives_either_connection() {
    for closed in 0..2 {
        let network = cluster(&[Cpu, Fpga], false);
        let (mut caller, mut connections) = start(&network);
        connections.push(dial(&network, 1));
        connections[closed].write_all(&wire(&message(1, 0, 10))).unwrap();
        connections.remove(closed);
        caller.expect(1, &message(1, 0, 10));
        (0..5).for_each(|_| assert_eq!((caller.0.progress(), caller.0.header(1)), ((), Ok(None))));
        connections.remove(0).write_all(&wire(&message(1, 1, 10))).unwrap();
        caller.expect(1, &message(1, 1, 10));
        assert_eq!(caller.receive(1), Err(LinkError::Closed));
    }
}

/// T4.
#[test]
fn an_fpga_that_leaves_without_ever_dialling_ends_the_link() {
    let (mut caller, ours) = start(&cluster(&[Cpu, Fpga], false));
    drop(ours);
    assert_eq!(caller.receive(1), Err(LinkError::Closed));
}

/// T4, T6.
#[test]
fn a_cut_or_malformed_message_is_an_error() {
    let huge = wire(&(Header { count: u32::MAX, ..Header::default() }, vec![1; 10]));
    for (bytes, error) in [(&huge[..30], "closed"), (&huge[..], "closed"), (&[0x55; 64], "malformed")] {
        let network = cluster(&[Cpu, Fpga], false);
        let (mut caller, _ours) = start(&network);
        dial(&network, 1).write_all(bytes).unwrap();
        let failure = caller.receive(1).unwrap_err().to_string();
        assert!(failure.contains(error), "{failure}");
    }
}

/// T3.
#[test]
fn fpgas_that_share_an_address_are_told_apart_by_their_first_header() {
    let network = cluster(&[Cpu, Fpga, Fpga, Fpga], true);
    let (mut caller, _ours) = start(&network);
    let mut theirs = [2, 3, 1].map(|node| (node, dial(&network, node)));
    for (node, connection) in &mut theirs {
        connection.write_all(&wire(&message(*node, 0, 200))[..20]).unwrap();
        caller.0.progress();
        connection.write_all(&wire(&message(*node, 0, 200))[20..]).unwrap();
    }
    (1..4).for_each(|node| caller.expect(node, &message(node, 0, 200)));
}

/// T9.
#[test]
fn closing_delivers_the_last_message_despite_unread_input() {
    let (mut caller, mut ours) = start(&cluster(&[Cpu, Fpga], false));
    ours[0].write_all(&wire(&message(1, 0, 1000))).unwrap();
    let fpga = std::thread::spawn(move || {
        let mut bytes = Vec::new();
        ours[0].read_to_end(&mut bytes).expect("the connection should end with a FIN");
        bytes
    });
    caller.post(1, &message(0, 0, 3 << 20));
    caller.0.close(PATIENCE);
    assert!(fpga.join().unwrap() == wire(&message(0, 0, 3 << 20)));
}

/// T9.
#[test]
fn closing_names_an_fpga_that_has_not_taken_everything() {
    let (mut caller, _ours) = start(&cluster(&[Cpu, Fpga], false));
    let (header, payload) = message(0, 0, 1024);
    while caller.0.send(1, &header, &payload, Default::default()) == Ok(Taken::All) {}
    caller.0.close(Duration::from_millis(50));
    assert!(matches!(caller.0.undelivered(), Some((1, LinkError::Lost(_)))));
}

/// N4.
#[test]
fn the_first_message_waits_for_settle_after_the_cards_own_dial() {
    let network = Network { settle: Duration::from_millis(300), ..cluster(&[Cpu, Fpga], false) };
    let (mut caller, _ours) = start(&network);
    std::thread::sleep(network.settle);
    let dialled = Instant::now();
    let _theirs = dial(&network, 1);
    caller.0.progress();
    caller.post(1, &message(0, 0, 100));
    assert!(dialled.elapsed() >= network.settle);
}

/// N4.
#[test]
fn a_card_that_has_sent_a_message_needs_no_settle() {
    let (mut caller, mut ours) = start(&Network { settle: 2 * PATIENCE, ..cluster(&[Cpu, Fpga], false) });
    ours[0].write_all(&wire(&message(1, 0, 10))).unwrap();
    caller.expect(1, &message(1, 0, 10));
    caller.post(1, &message(0, 0, 64));
    assert_eq!(ours[0].read(&mut [0; 200]).unwrap(), 128);
}

/// Starts rank 0, and returns the FPGAs' ends of the connections that it dialled.
pub fn start(network: &Network) -> (Caller, Vec<TcpStream>) {
    let listeners: Vec<_> =
        network.members[1..].iter().map(|fpga| TcpListener::bind(fpga.address).unwrap()).collect();
    let caller = Caller::start(tcp::listen, network);
    let accept = |listener: &TcpListener| {
        let (connection, source) = listener.accept().unwrap();
        assert_eq!(source.ip(), network.members[0].address.ip());
        connection.set_nodelay(true).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection
    };
    (caller, listeners.iter().map(accept).collect())
}

/// Dials rank 0 from the address of `node`.
pub fn dial(network: &Network, node: Node) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(network.members[node].address.ip(), 0).into()).unwrap();
    socket.connect(&network.members[0].address.into()).unwrap();
    socket.set_tcp_nodelay(true).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.into()
}
