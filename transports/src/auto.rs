//! Shared memory within a host and TCP between hosts, for CPU ranks.

use std::sync::Arc;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};

use crate::shm::{self, Arena};
use crate::{Listening, Network, StartError, Transport, Watch, tcp};

/// Claims this rank's address on whichever of the two transports it needs.
pub fn listen(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    let near: Vec<bool> = (0..network.members.len()).map(|node| network.is_neighbour(node)).collect();
    match near.iter().filter(|near| **near).count() {
        all if all == near.len() => shm::listen(network),
        1 => tcp::listen(network),
        _ => Ok(Box::new(Both {
            parts: [tcp::listen_among(network, |node| !near[node])?, shm::listen_among_neighbours(network)?],
            near,
        })),
    }
}

struct Both<T> {
    /// For other hosts, and for this one.
    parts: [T; 2],
    /// By node.
    near: Vec<bool>,
}

impl Listening for Both<Box<dyn Listening>> {
    fn connect(self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let Both { parts: [far, local], near } = *self;
        Ok(Box::new(Both { parts: [far.connect()?, local.connect()?], near }))
    }
}

impl Both<Box<dyn Transport>> {
    fn to(&mut self, node: Node) -> &mut dyn Transport {
        &mut *self.parts[usize::from(self.near[node])]
    }
}

impl Links for Both<Box<dyn Transport>> {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], hint: Hint) -> Result<Taken, LinkError> {
        self.to(to).send(to, header, payload, hint)
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        self.to(to).flush(to)
    }

    fn recall(&mut self, to: Node) {
        self.to(to).recall(to);
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        self.to(from).header(from)
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        self.to(from).payload(from)
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.to(from).consume(from, len)
    }

    fn read(&mut self, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        self.to(from).read(from, into)
    }
}

impl Transport for Both<Box<dyn Transport>> {
    fn progress(&mut self) {
        self.parts.iter_mut().for_each(|part| part.progress());
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        self.parts.iter_mut().for_each(|part| part.watch(reading, watch));
    }

    fn arena(&self) -> Option<Arc<Arena>> {
        self.parts[1].arena()
    }

    fn close(&mut self, limit: Duration) {
        self.parts.iter_mut().rev().for_each(|part| part.close(limit));
    }

    fn undelivered(&self) -> Option<(Node, LinkError)> {
        self.parts.iter().find_map(|part| part.undelivered())
    }
}
