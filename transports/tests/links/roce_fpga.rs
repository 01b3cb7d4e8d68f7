//! RoCE against a mock FPGA, which plays packets that Coyote's network stack made in C simulation.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU8, Ordering};

use accl_protocol::header::{Header, Kind};
use accl_protocol::links::Hint;
use accl_protocol::settings::RankKind::{Cpu, Fpga};
use accl_transports::rdma::{Dialect, Settings};
use accl_transports::{Listening, Network, roce};

use crate::rig::{Caller, Message, PATIENCE, cluster, refusal, wire};

/// What fpga-network-stack (05d06b4) sent for [`messages`], to queue pair 0x101 with key 0x1234: each
/// packet's headers, and the length of its payload. Every one ended with [`CHECKSUM`].
const REQUESTS: [(&str, usize); 8] = [
    ("0400ffff0000010180fffffc", 128),
    ("0000ffff0000010180fffffd", 4096),
    ("0200ffff0000010180fffffe", 4),
    ("0a00ffff0000010180ffffff00000001000000000000123400000064", 100),
    ("0600ffff000001018000000000000001000000000000123400001000", 4096),
    ("0700ffff0000010180000001", 4096),
    ("0800ffff0000010180000002", 8),
    ("0a00ffff000001018000000300100001000000000000123400000008", 8),
];
/// Its acknowledgements of the first and the last of those packets.
const ACKS: [&str; 2] = ["1100ffff0000010100fffffc1f000001", "1100ffff00000101800000031f000008"];
const CHECKSUM: &str = "efbeadde";
const FIRST_PSN: u32 = 0xff_fffc;

fn messages() -> [Message; 5] {
    let eager = |seqn| Header { seqn, ..Header::default() };
    let write = |host| Header { kind: Kind::Write, address: 1 << 32, host, ..Header::default() };
    [(eager(0), 64), (eager(1), 4036), (write(false), 100), (write(false), 8200), (write(true), 8)]
        .map(|(header, count)| (Header { count, ..header }, (0..count).map(|at| (at % 251) as u8).collect()))
}

fn packets() -> Vec<Vec<u8>> {
    let body =
        |message: &Message| if message.0.kind == Kind::Write { message.1.clone() } else { wire(message) };
    let mut bytes = messages().iter().flat_map(body).collect::<Vec<_>>().into_iter();
    let packet =
        |(headers, len)| [unhex(headers), bytes.by_ref().take(len).collect(), unhex(CHECKSUM)].concat();
    REQUESTS.map(packet).into()
}

/// Q1, Q3, Q7, Q8.
#[test]
fn packets_to_an_fpga_are_those_that_coyote_sends() {
    let (mut caller, fpga) = Mock::start(Dialect::Coyote, false);
    messages().iter().for_each(|message| caller.send(1, message).unwrap());
    caller.flush(1).unwrap();
    packets().iter().for_each(|packet| assert!(fpga.receive() == *packet, "{}", hex::encode(&packet[..12])));
    fpga.send(&unhex(&(ACKS[1].to_owned() + CHECKSUM)));
    caller.0.close(PATIENCE);
}

/// Q2, Q8, Q10.
#[test]
fn each_packet_from_an_fpga_is_acknowledged_once() {
    let (mut caller, fpga) = Mock::start(Dialect::Coyote, false);
    let packets = packets();
    [0, 0, 1, 3, 4, 2, 3, 4, 5, 1, 5, 6, 7].into_iter().for_each(|index| fpga.send(&packets[index]));
    let messages = messages();
    messages[..2].iter().for_each(|message| caller.expect(1, message));
    for (message, offset, len) in [(2, 0, 100), (3, 0, 4096), (3, 4096, 4096), (3, 8192, 8), (4, 0, 8)] {
        let address = (1 << 32) + offset as u64;
        let header = Header { kind: Kind::Write, count: len as u32, address, ..Header::default() };
        caller.expect(1, &(header, messages[message].1[offset..][..len].to_vec()));
    }
    assert_eq!(hex::encode(fpga.receive()), ACKS[0].to_owned() + CHECKSUM);
    for (index, syndrome) in [(1, 0x1f), (2, 0x60)].into_iter().chain((2..8).map(|index| (index, 0x1f))) {
        let reply = fpga.receive();
        assert_eq!((reply[0], &reply[9..12], reply[12]), (17, &packets[index][9..12], syndrome));
    }
    caller.0.close(PATIENCE);
    fpga.0.set_nonblocking(true).unwrap();
    assert!(fpga.0.recv(&mut [0; 64]).is_err());
}

/// Q12.
#[test]
fn an_fpga_may_use_either_first_number_for_either_direction() {
    for fpga_expects_its_own in [true, false] {
        let (mut caller, fpga) = Mock::start(Dialect::Coyote, true);
        let numbers = [FIRST_PSN, fpga.2];
        let [expects, sends] = if fpga_expects_its_own { numbers } else { [numbers[1], numbers[0]] };
        let numbered = |mut packet: Vec<u8>, psn: u32| {
            packet[9..12].copy_from_slice(&psn.to_be_bytes()[1..]);
            packet
        };
        caller.post(1, &messages()[0]);
        assert!(fpga.receive() == packets()[0]);
        if !fpga_expects_its_own {
            fpga.send(&numbered(unhex("1100ffff000001010000000060000000efbeadde"), expects));
        }
        fpga.send(&numbered(packets().remove(0), sends));
        caller.expect(1, &messages()[0]);
        caller.0.progress();
        while !fpga_expects_its_own && fpga.receive() != numbered(packets().remove(0), expects) {}
    }
}

/// Q9.
#[test]
fn odd_lengths_are_padded_or_refused() {
    let (mut caller, fpga) = Mock::start(Dialect::Coyote, false);
    let header = Header { count: 62, ..Header::default() };
    caller.post(1, &(header, vec![1; 62]));
    assert_eq!(fpga.receive().len(), 12 + 128 + 4);
    let error =
        caller.0.send(1, &Header { kind: Kind::Write, ..header }, &[1; 62], Hint::default()).unwrap_err();
    assert!(error.to_string().contains("a write of 62 bytes would overrun"), "{error}");
    for kind in [Kind::Eager, Kind::Write] {
        let error =
            caller.0.send(1, &Header { kind, ..Header::default() }, &[], Hint::default()).unwrap_err();
        assert!(error.to_string().contains("no payload"), "{error}");
    }
}

/// Q4.
#[test]
fn strangers_and_wrong_checksums_are_ignored() {
    let (mut caller, fpga) = Mock::start(Dialect::Coyote, false);
    let mut forged = packets().remove(0);
    forged[100] ^= 1;
    UdpSocket::bind((fpga.1.ip(), 0)).unwrap().send_to(&forged, fpga.1).unwrap();
    [&[][..], &forged[..15], &packets()[0]].into_iter().for_each(|packet| fpga.send(packet));
    caller.expect(1, &messages()[0]);

    let (mut caller, fpga) = Mock::start(Dialect::Standard, false);
    fpga.send(&packets()[0]);
    assert_eq!(caller.0.header(1), Ok(None));
}

/// Q6.
#[test]
fn endpoints_are_coyotes_records() {
    let (network, mut listening) = listen(Dialect::Coyote);
    let ours = listening.export(1).unwrap();
    let [a, b, c, d] = octets(network.members[0].address);
    assert_eq!(ours[..8], [d, c, b, a, 1, 1, 0, 0]);
    assert_eq!((ours[11], &ours[14..28]), (0, &[0; 14][..]));
    assert_eq!(ours[28..], *(hex::encode([a, b, c, d]).repeat(4) + "\0\0\0\0").as_bytes());

    let theirs = record(&network);
    assert!(refusal(listening.import(1, &[0; 72])).contains("has 72 bytes"));
    assert!(
        refusal(listening.import(1, &ours))
            .contains(&format!("is that of {}", network.members[0].address.ip()))
    );
    listening.import(1, &theirs).unwrap();
    assert!(refusal(listening.import(1, &theirs)).contains("imported already"));
    assert!(refusal(listen(Dialect::Coyote).1.connect()).contains("endpoint was not imported"));
    assert!(refusal(accl_transports::udp::listen(&network).unwrap().export(1)).contains("roce and verbs"));

    let mut second = network.clone();
    second.members[0].address.set_port(cluster(&[Cpu], true).members[0].address.port());
    assert!(refusal(roce::listen(&second, &Settings::default())).contains("4791, which is in use"));
}

/// The FPGA's socket, the CPU rank's address, and the first number that the CPU rank gave out.
struct Mock(UdpSocket, SocketAddr, u32);

impl Mock {
    fn start(dialect: Dialect, cpu_goes_first: bool) -> (Caller, Self) {
        let (network, mut listening) = listen(dialect);
        if cpu_goes_first {
            listening.export(1).unwrap();
        }
        listening.import(1, &record(&network)).unwrap();
        let psn = u32::from_le_bytes(listening.export(1).unwrap()[8..12].try_into().unwrap());
        let [cpu, fpga] = [0, 1].map(|node| SocketAddr::new(network.members[node].address.ip(), 4791));
        let socket = UdpSocket::bind(fpga).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        (Caller(listening.connect().unwrap()), Self(socket, cpu, psn))
    }

    fn send(&self, packet: &[u8]) {
        self.0.send_to(packet, self.1).unwrap();
    }

    fn receive(&self) -> Vec<u8> {
        let mut packet = vec![0; 5000];
        let len = self.0.recv(&mut packet).unwrap();
        packet.truncate(len);
        packet
    }
}

/// Port 4791 is fixed, so each cluster has IP addresses of its own.
fn listen(dialect: Dialect) -> (Network, Box<dyn Listening>) {
    static HOST: AtomicU8 = AtomicU8::new(100);
    let mut network = cluster(&[Cpu, Fpga], false);
    for member in &mut network.members {
        let [a, b, c, _] = octets(member.address);
        member.address.set_ip([a, b, c, HOST.fetch_add(1, Ordering::Relaxed)].into());
    }
    let listening = roce::listen(&network, &Settings { dialect, ..Settings::default() }).unwrap();
    (network, listening)
}

fn record(network: &Network) -> Vec<u8> {
    let ip = u32::from_be_bytes(octets(network.members[1].address));
    let mut record = [ip, 0x101, FIRST_PSN, 0x1234].map(u32::to_le_bytes).concat();
    record.resize(64, 0);
    record
}

fn octets(address: SocketAddr) -> [u8; 4] {
    let IpAddr::V4(ip) = address.ip() else { panic!("{address} is not IPv4") };
    ip.octets()
}

fn unhex(text: &str) -> Vec<u8> {
    hex::decode(text).unwrap()
}
