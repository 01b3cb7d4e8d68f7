//! UDP against mock FPGAs.

use std::net::UdpSocket;
use std::time::{Duration, Instant};

use accl_protocol::header::Header;
use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind::{Cpu, Fpga};
use accl_transports::{Network, udp};
use socket2::SockRef;

use crate::rig::{Caller, Message, PATIENCE, cluster, message, wire};
use crate::traces::Flow;

/// D1, D3: two FPGAs' datagrams interleave, and are read by `progress` or by either link.
#[test]
fn recorded_datagrams_arrive() {
    let (mut caller, fpgas) = start(&cluster(&[Cpu, Fpga, Fpga], true));
    assert!(caller.0.lossy());
    for (round, flows) in Flow::all("udp").windows(2).enumerate() {
        for index in 0..flows[0].packets.len().max(flows[1].packets.len()) {
            for (fpga, flow) in fpgas.iter().zip(flows) {
                flow.packets.get(index).map(|packet| fpga.send(packet).unwrap());
            }
        }
        if round % 3 == 0 {
            caller.0.progress();
        }
        for index in [round % 2, 1 - round % 2] {
            flows[index].messages().iter().for_each(|message| caller.expect(1 + index, message));
        }
    }
}

/// D1, D2. The mock's socket is connected, so it takes only the rank's exact address and port.
#[test]
fn recorded_messages_leave_in_the_recorded_datagrams() {
    let (mut caller, fpgas) = start(&cluster(&[Cpu, Fpga], false));
    for flow in Flow::all("udp") {
        let messages = flow.messages();
        messages.iter().for_each(|message| caller.send(1, message).unwrap());
        caller.flush(1).unwrap();
        let sent =
            Flow { name: String::new(), packets: flow.packets.iter().map(|_| receive(&fpgas[0])).collect() };
        assert!(sent.packets.iter().map(Vec::len).eq(flow.packets.iter().map(Vec::len)), "{}", flow.name);
        assert!(sent.messages() == messages, "{}", flow.name);
    }
}

/// D3: one CPU rank stands in for the FPGA, so that its datagrams come many to a read.
#[test]
fn batches_of_datagrams_arrive() {
    let mut network = cluster(&[Cpu, Fpga], false);
    let mut receiver = Caller::start(udp::listen, &network);
    network.members.swap(0, 1);
    (network.members[0].kind, network.members[1].kind) = (Cpu, Fpga);
    let mut sender = Caller::start(udp::listen, &network);
    for len in [1, 64, 1000, 4032, 4033, 8128, 8192, 20_001] {
        (0..8).for_each(|seqn| sender.send(1, &message(1, seqn, len)).unwrap());
        sender.flush(1).unwrap();
        (0..8).for_each(|seqn| receiver.expect(1, &message(1, seqn, len)));
    }
}

/// P6: a switch passes only the short last datagram of a message.
#[test]
fn an_mtu_that_drops_full_datagrams_is_named() {
    let (mut caller, fpgas) = start(&cluster(&[Cpu, Fpga], false));
    fpgas[0].send(&datagrams(&message(1, 0, 4200))[1]).unwrap();
    let error = caller.receive(1).unwrap_err().to_string();
    assert!(error.contains("need MTU 4124"), "{error}");
}

/// D4, D6. A message of one datagram leaves only a gap in the sequence numbers, which the library checks.
#[test]
fn a_lost_or_repeated_datagram_never_gives_shifted_data() {
    for len in [4033, 8128, 8192, 12_224, 13_000, 16_384] {
        let messages: Vec<_> = (0..3).map(|seqn| message(1, seqn, len)).collect();
        let whole: Vec<_> = messages.iter().flat_map(datagrams).collect();
        let each = whole.len() / 3;
        for (index, repeated) in (0..2 * each).flat_map(|index| [(index, false), (index, true)]) {
            let mut damaged = whole.clone();
            if repeated {
                damaged.insert(index, whole[index].clone());
            } else {
                damaged.remove(index);
            }
            let (mut caller, fpgas) = start(&cluster(&[Cpu, Fpga], false));
            damaged.iter().for_each(|datagram| assert!(fpgas[0].send(datagram).is_ok()));
            let received: Vec<_> = std::iter::from_fn(|| caller.receive(1).ok()).collect();
            let case = format!("{len} bytes, datagram {index}, repeated: {repeated}");
            assert!(matches!(caller.0.header(1), Err(LinkError::Lost(_))), "{case}");
            // D6: a repeat amid a message that fills its last datagram shows only after that message.
            let hidden = repeated && (len + 64) % 4096 == 0 && (1..each - 1).contains(&(index % each));
            let intact = received.len() - usize::from(hidden);
            assert!(intact >= index / each && received[..intact] == messages[..intact], "{case}");
        }
    }
}

/// D4.
#[test]
fn sparse_data_is_not_taken_for_a_header() {
    let (mut caller, fpgas) = start(&cluster(&[Cpu, Fpga], false));
    for first_element in [0, 1, 4032, 5000, 1f32.to_bits()] {
        let mut payload = vec![0; 12_224];
        payload[4032..4036].copy_from_slice(&u32::to_le_bytes(first_element));
        let sparse = (Header { count: 12_224, ..Header::default() }, payload);
        datagrams(&sparse).iter().for_each(|datagram| assert!(fpgas[0].send(datagram).is_ok()));
        caller.expect(1, &sparse);
    }
}

#[test]
fn a_datagram_that_is_no_message_is_an_error() {
    for datagram in [&[][..], &[0; 10], &[0xff; 128], &[0; 5000]] {
        let (mut caller, fpgas) = start(&cluster(&[Cpu, Fpga], false));
        fpgas[0].send(datagram).unwrap();
        assert!(matches!(caller.receive(1), Err(LinkError::Lost(_))));
    }
}

/// D5: what came before the overflow is delivered, and the overflow shows though nothing follows it.
#[test]
fn an_overflow_of_our_socket_is_an_error() {
    for followed in [false, true] {
        let (mut caller, fpgas) = start(&cluster(&[Cpu, Fpga], false));
        let mut datagram = wire(&message(1, 0, 4032));
        let mut send = |seqn: u32| {
            datagram[12..16].copy_from_slice(&seqn.to_le_bytes());
            fpgas[0].send(&datagram).unwrap();
        };
        (0..20_000).for_each(&mut send);
        let mut seqn = 0;
        let error = loop {
            match caller.receive(1) {
                Ok((header, _)) => assert_eq!(header.seqn, seqn),
                Err(error) => break error,
            }
            seqn += 1;
            if followed {
                send(20_000 + seqn);
            }
        };
        assert!(seqn > 0 && error.to_string().contains("socket dropped"), "{error}");
    }
}

/// D5.
#[test]
fn what_no_call_receives_is_kept_up_to_a_limit() {
    let (mut caller, fpgas) = start(&cluster(&[Cpu, Fpga], false));
    let one = message(1, 0, 4032);
    let datagram = wire(&one);
    for count in 0..66_000 {
        fpgas[0].send(&datagram).unwrap();
        if count % 16 == 15 {
            caller.0.progress();
        }
    }
    (0..65_536).for_each(|_| caller.expect(1, &one));
    assert!(caller.receive(1).unwrap_err().to_string().contains("over 256 MiB"));
}

/// D1.
#[test]
fn datagrams_from_another_address_or_port_are_dropped() {
    let network = cluster(&[Cpu, Fpga], false);
    let (mut caller, fpgas) = start(&network);
    let (rank, fpga) = (network.members[0].address, network.members[1].address);
    for source in [(fpga.ip(), 0), (rank.ip(), fpga.port())] {
        UdpSocket::bind(source).unwrap().send_to(&wire(&message(1, 0, 128)), rank).unwrap();
    }
    fpgas[0].send(&wire(&message(1, 0, 64))).unwrap();
    caller.expect(1, &message(1, 0, 64));
}

/// D2: a lower bound on the time, which load cannot break.
#[test]
fn sending_keeps_to_the_pacing_rate() {
    let network = Network { pacing_rate: 8_000_000, rx_buffer_count: 4, ..cluster(&[Cpu, Fpga], false) };
    let (mut caller, fpgas) = start(&network);
    let began = Instant::now();
    (0..54).for_each(|seqn| caller.send(1, &message(0, seqn, 960)).unwrap());
    caller.flush(1).unwrap();
    assert!(began.elapsed() >= Duration::from_millis(50));
    (0..54).for_each(|seqn| assert_eq!(receive(&fpgas[0]), wire(&message(0, seqn, 960))));
}

fn start(network: &Network) -> (Caller, Vec<UdpSocket>) {
    let bind = |fpga: &accl_transports::Member| {
        let socket = UdpSocket::bind(fpga.address).unwrap();
        socket.connect(network.members[0].address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        SockRef::from(&socket).set_recv_buffer_size(1 << 20).unwrap();
        socket
    };
    (Caller::start(udp::listen, network), network.members[1..].iter().map(bind).collect())
}

/// A message as an FPGA cuts it, with leftovers for padding.
fn datagrams(message: &Message) -> Vec<Vec<u8>> {
    let mut bytes = wire(message);
    bytes.resize(bytes.len().next_multiple_of(64), 0xee);
    bytes.chunks(4096).map(<[u8]>::to_vec).collect()
}

fn receive(socket: &UdpSocket) -> Vec<u8> {
    let mut datagram = vec![0; 8192];
    let len = socket.recv(&mut datagram).unwrap();
    datagram.truncate(len);
    datagram
}
