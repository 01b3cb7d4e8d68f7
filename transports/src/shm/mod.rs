//! Shared memory between the CPU ranks of one host.

mod arena;
mod copier;
mod link;
mod meet;
mod memory;
mod pool;
mod ring;
mod slot;

use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use accl_protocol::Node;

use crate::{Listening, Network, StartError, Transport};
pub use arena::{Arena, ArenaBytes, Registrar};
use link::Shm;
use memory::Mapping;

/// Claims this rank's place among ranks that are all on this host.
pub fn listen(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    match (0..network.members.len()).find(|&node| !network.is_neighbour(node)) {
        None => listen_among_neighbours(network),
        Some(rank) => Err(StartError::Unusable {
            rank,
            address: network.members[rank].address,
            reason: "it is on another host, which shared memory cannot reach; use the transport `auto`"
                .into(),
        }),
    }
}

/// Like [`listen`], with links to only those ranks that are on this host.
pub(crate) fn listen_among_neighbours(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    Ok(Box::new(Listener { socket: meet::listen(network)?, network: network.clone() }))
}

struct Listener {
    socket: Arc<UnixListener>,
    network: Network,
}

impl Listening for Listener {
    fn connect(self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let (network, local) = (&self.network, self.network.local);
        let seats: Vec<Node> =
            (0..network.members.len()).filter(|&node| network.is_neighbour(node)).collect();
        let others: Vec<Node> = seats.iter().copied().filter(|&node| node != local).collect();
        let (file, arena) =
            (memory::create("accl-peer links", link::segment_len(seats.len()))?, Arena::new()?);
        let segment = Mapping::new(file.as_fd(), true)?;
        let neighbours = meet::meet(network, &self.socket, &others, [file.as_fd(), arena.file()])?;
        Ok(Box::new(Shm::new((local, network.members.len()), &seats, (segment, arena), neighbours)?))
    }
}
