//! Ping-pong between two CPU ranks over TCP, through the blocking API.

use accl_peer::cluster::{Cluster, TransportKind};
use rustix::net::RecvFlags;

use crate::{Contest, Part, bare};

/// Round trips in a round.
pub const TRIPS: usize = 500;

pub fn contest(bytes: usize) -> Contest {
    let cluster = Cluster::local(2, TransportKind::Tcp).unwrap();
    let worlds = std::thread::scope(|scope| {
        let cluster = &cluster;
        [0, 1]
            .map(|rank| scope.spawn(move || accl_peer::join(cluster, rank).unwrap()))
            .map(|rank| rank.join().unwrap())
    });
    let ours = worlds.map(|world| {
        let (rank, mut data) = (world.rank(), vec![1f32; bytes / 4]);
        part(rank, move |sending| {
            if sending { world.send(&data[..], 1 - rank, 0) } else { world.recv(&mut data[..], 1 - rank, 0) }
                .unwrap();
        })
    });
    let [first, second] = bare::tcp_pair();
    let bare = [(0, first), (1, second)].map(|(rank, socket)| {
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
    });
    Contest { ours, bare }
}

fn part(rank: usize, mut transfer: impl FnMut(bool) + Send + 'static) -> Part {
    Box::new(move || (0..2 * TRIPS).for_each(|turn| transfer(turn % 2 == rank)))
}
