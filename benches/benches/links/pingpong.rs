//! Ping-pong between two CPU ranks over TCP.

use accl_peer::cluster::{Cluster, TransportKind};
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, Taken};
use accl_protocol::settings::RankKind;
use accl_transports::{Network, tcp};
use rustix::net::RecvFlags;

use crate::{Part, bare, fpga};

/// Round trips in a round.
pub const TRIPS: usize = 500;

/// A way to send `bytes` back and forth.
pub type Players = fn(bytes: usize) -> [Part; 2];

/// Through the blocking API.
pub fn library(bytes: usize) -> [Part; 2] {
    let cluster = Cluster::local(2, TransportKind::Tcp).unwrap();
    both(|rank| accl_peer::join(&cluster, rank).unwrap()).map(|(rank, world)| {
        let mut data = vec![1f32; bytes / 4];
        part(rank, move |sending| {
            if sending {
                world.send(&data[..], 1 - rank, 0)
            } else {
                world.recv(&mut data[..], 1 - rank, 0).map(drop)
            }
            .unwrap();
        })
    })
}

/// Through the transport alone, to show its share of the library's cost.
pub fn link(bytes: usize) -> [Part; 2] {
    let cluster = Cluster::local(2, TransportKind::Tcp).unwrap();
    let mut network = fpga::network([0, 1].map(|rank| cluster.ranks[rank].address));
    network.members[1].kind = RankKind::Cpu;
    let start = |local| tcp::listen(&Network { local, ..network.clone() }).unwrap().connect().unwrap();
    both(start).map(|(rank, mut links)| {
        let (header, mut data) = (Header { count: bytes as u32, ..Header::default() }, vec![1; bytes]);
        part(rank, move |sending| {
            if sending {
                while links.send(1 - rank, &header, &data, Hint::default()).unwrap() != Taken::All {}
                while !links.flush(1 - rank).unwrap() {}
                return;
            }
            while links.header(1 - rank).unwrap().is_none() {}
            let mut at = 0;
            while at < bytes {
                at += links.read(1 - rank, &mut data[at..]).unwrap();
            }
        })
    })
}

pub fn bare(bytes: usize) -> [Part; 2] {
    let [first, second] = bare::tcp_pair();
    [(0, first), (1, second)].map(|(rank, socket)| {
        // As the transport does within a host.
        socket.set_tcp_congestion(b"reno").unwrap();
        // The bare loop sends the payload alone, with no header.
        let mut data = vec![1; bytes];
        part(rank, move |sending| {
            if sending {
                return bare::send_all(&socket, &data);
            }
            let mut at = 0;
            while at < bytes {
                at += bare::receive(&socket, &mut data[at..], RecvFlags::empty());
            }
        })
    })
}

fn part(rank: usize, mut transfer: impl FnMut(bool) + Send + 'static) -> Part {
    Box::new(move || (0..2 * TRIPS).for_each(|turn| transfer(turn % 2 == rank)))
}

/// Starts two ranks side by side.
pub fn both<T: Send>(start: impl Fn(usize) -> T + Sync) -> [(usize, T); 2] {
    let start = &start;
    std::thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || (rank, start(rank)))).map(|rank| rank.join().unwrap())
    })
}
