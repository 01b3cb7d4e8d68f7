//! Fuzz targets for arriving RoCE packets, and for the records that set a connection up.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use accl_protocol::header::Header;
use accl_protocol::settings::RankKind;

use super::connection::Connection;
use super::icrc::Flow;
use super::packet::{BTH, ICRC, Packet, REPLY};
use crate::fuzzing::{drain, packets};
use crate::rdma::{Dialect, Peer, QueuePair, ROCE_PORT};

const OURS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), ROCE_PORT);
const THEIRS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), ROCE_PORT);

/// Packets for a responder, and for a requester that always has more to send. The first byte picks the peer.
pub fn roce(input: &[u8]) {
    let Some((&choice, input)) = input.split_first() else { return };
    let (kind, dialect) = [
        (RankKind::Cpu, Dialect::Standard),
        (RankKind::Fpga, Dialect::Standard),
        (RankKind::Fpga, Dialect::Coyote),
    ][usize::from(choice % 3)];
    let end = |psn| QueuePair { psn, mtu: 256 << (choice / 3 % 5), ..own() };
    let peer = Peer { kind, end: end(u32::from(choice >> 7) * 0xff_fffe) };
    let connection = Connection::new(&end(0), peer, dialect, Flow { from: OURS, to: THEIRS });
    converse(connection, packets(input));
}

/// A queue pair as a CPU rank or an FPGA's host describes it (Q6, Q13), and a connection to it.
pub fn queue_pair(input: &[u8]) {
    let ends = [
        (RankKind::Cpu, QueuePair::decode(input)),
        (RankKind::Fpga, QueuePair::from_record(input, *THEIRS.ip()).ok()),
    ];
    for peer in ends.into_iter().filter_map(|(kind, end)| Some(Peer { kind, end: end? })) {
        let connection = Connection::new(&own(), peer, Dialect::Standard, Flow { from: OURS, to: THEIRS });
        converse(connection, [&[][..]].into_iter());
    }
}

fn own() -> QueuePair {
    QueuePair { psn: 0, ..QueuePair::new(OURS.ip().to_ipv6_mapped(), 0x100, 7) }
}

fn converse<'a>(mut connection: Connection, packets: impl Iterator<Item = &'a [u8]>) {
    let (path, payload) = (connection.path, [7; 5000]);
    let operation =
        path.operation(&Header { count: 5000, ..Header::default() }, &payload).expect("it has payload");
    for (turn, packet) in (0..500).zip(packets) {
        let now = Duration::from_millis(turn);
        connection.requester.take(&operation);
        while let Some((bytes, segment)) = connection.requester.poll(now) {
            let count = bytes.len().div_ceil(segment);
            connection.requester.sent(count, now);
        }
        // A fuzzer would never find a right checksum, so only a packet that ends in 0xff keeps its own.
        let mut datagram = packet.to_vec();
        if datagram.len() >= BTH + ICRC && datagram.last() != Some(&0xff) {
            Flow { from: THEIRS, to: OURS }.seal(path.dialect, &mut datagram, 0);
        }
        if let Some(packet) = Packet::decode(&datagram)
            && let Ok(Some(delivery)) = connection.handle(THEIRS, &datagram, packet, now)
        {
            delivery.push(&mut connection.responder.inbox);
        }
        while let Some(count) = connection.responder.poll(turn % 2 == 0).map(|replies| replies.len() / REPLY)
        {
            connection.responder.sent(count);
        }
        drain(&mut connection.responder.inbox);
    }
}
