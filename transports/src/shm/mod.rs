//! Shared memory between the CPU ranks of one host.

mod arena;
mod copier;
mod file;
mod fork;
mod inbound;
mod limits;
mod link;
mod meet;
mod memory;
mod pool;
mod ring;
mod segment;
#[cfg(test)]
mod sleep_model;
mod slot;
mod socket;

use std::os::unix::net::UnixListener;
use std::sync::Arc;

use accl_protocol::Node;

use crate::process::Descriptor;
use crate::{Listening, Network, StartError, Transport};
pub use arena::{Arena, ArenaBytes, Registrar};
pub(crate) use fork::Inheritance;
use link::Shm;
use segment::Segment;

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
    Ok(Box::new(Listener { socket: Arc::new(socket::listen(network)?), network: network.clone() }))
}

struct Listener {
    socket: Arc<Descriptor<UnixListener>>,
    network: Network,
}

impl Listening for Listener {
    fn connect(self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let (network, local) = (&self.network, self.network.local);
        let seats: Vec<Node> =
            (0..network.members.len()).filter(|&node| network.is_neighbour(node)).collect();
        let others: Vec<Node> = seats.iter().copied().filter(|&node| node != local).collect();
        let segment = Segment::create(seats.len())?;
        let neighbours = meet::meet(network, &self.socket, &others, &segment.file)?;
        Ok(Box::new(Shm::new((local, network.members.len()), &seats, segment, neighbours)?))
    }
}
