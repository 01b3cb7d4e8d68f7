//! Exchanging queue pairs, noticing that a rank has ended, and closing (Q6, Q13, Q16).

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::settings::RankKind;
use zerocopy::IntoBytes;

use super::{Connections, ENDPOINT_BYTES, QueuePair};
use crate::delivery::{cut_short, holds_data, untaken};
use crate::route::no_link;
use crate::shm::Arena;
use crate::{Deadline, Listening, Network, StartError, Transport, Watch, swap, tcp};

/// How long a closing rank waits for a peer's kernel to take its last word.
const FAREWELL: Duration = Duration::from_secs(2);

/// Claims the rank's TCP address, and then whatever `open` needs.
pub(crate) fn listen<C: Connections>(
    network: &Network,
    open: impl FnOnce() -> Result<C, StartError>,
) -> Result<Box<dyn Listening>, StartError> {
    let control = tcp::listen_among(network, |_| true)?;
    let missing = network.others(RankKind::Fpga).collect();
    Ok(Box::new(Starting { network: network.clone(), connections: open()?, control, missing }))
}

struct Starting<C> {
    network: Network,
    connections: C,
    control: Box<dyn Listening>,
    /// The FPGAs whose endpoints have not been imported.
    missing: Vec<Node>,
}

impl<C: Connections> Listening for Starting<C> {
    fn export(&mut self, to: Node) -> Result<[u8; ENDPOINT_BYTES], StartError> {
        let ip = self.ipv4(self.network.local)?;
        Ok(self.connections.describe(to).to_record(ip))
    }

    fn import(&mut self, from: Node, endpoint: &[u8]) -> Result<(), StartError> {
        let network = &self.network;
        let theirs = QueuePair::from_record(endpoint, self.ipv4(from)?);
        let theirs = theirs.map_err(|reason| network.unusable(from, reason))?;
        if network.members[from].kind == RankKind::Cpu {
            return Ok(());
        } else if !self.missing.contains(&from) {
            return Err(network.unusable(from, "its endpoint has been imported already"));
        }
        self.connections.join(from, &theirs).map_err(|reason| network.unusable(from, reason))?;
        self.missing.retain(|&node| node != from);
        Ok(())
    }

    fn connect(self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let Self { network, mut connections, control, missing } = *self;
        if let Some(&node) = missing.first() {
            return Err(network.unusable(
                node,
                "this FPGA's endpoint was not imported; over RDMA a rank must exchange endpoints with the \
                 FPGA's host: start it through accl-mpi-endpoints, or see docs/rdma.md",
            ));
        }
        let mut control = control.connect()?;
        let cpus: Vec<_> = network.others(RankKind::Cpu).collect();
        let mut exchange = |texts: &[&[u8]]| {
            swap(&mut *control, &cpus, |index| texts[index], network.timeout).map_err(|error| {
                match error.cause {
                    Some(cause) => network.unusable(error.node, format!("exchanging queue pairs: {cause}")),
                    None => network.unreached(error.node, "it sent no queue pair"),
                }
            })
        };
        if exchange(&vec![&[u8::from(C::IS_CARD)][..]; cpus.len()])?.iter().any(|is_card| *is_card == [1]) {
            connections.expect_card()?;
        }
        let ours: Vec<_> = cpus.iter().map(|&node| connections.describe(node)).collect();
        let theirs = exchange(&ours.iter().map(IntoBytes::as_bytes).collect::<Vec<_>>())?;
        for (&node, bytes) in cpus.iter().zip(theirs) {
            QueuePair::decode(&bytes)
                .ok_or_else(|| "it sent no queue pair; is its transport roce or verbs?".into())
                .and_then(|theirs| connections.join(node, &theirs))
                .map_err(|reason| network.unusable(node, reason))?;
        }
        // A card drops what arrives before its queue pair is connected.
        exchange(&vec![&[][..]; cpus.len()])?;
        let has_sent_data = vec![false; network.members.len()];
        let mut rdma = Rdma {
            network,
            connections: Some(connections),
            control,
            running: cpus,
            has_sent_data,
            undelivered: None,
        };
        // A card's endpoint is its sign of life, and its host calls initialize() after exchanging them (N4).
        if rdma.network.others(RankKind::Fpga).next().is_some() {
            rdma.serve(rdma.network.settle, |_| false);
        }
        Ok(Box::new(rdma))
    }
}

impl<C> Starting<C> {
    fn ipv4(&self, node: Node) -> Result<Ipv4Addr, StartError> {
        match self.network.members[node].address.ip() {
            IpAddr::V4(ip) => Ok(ip),
            IpAddr::V6(_) => Err(self.network.unusable(node, "an endpoint holds only an IPv4 address")),
        }
    }
}

struct Rdma<C> {
    network: Network,
    /// Absent once the transport is closed.
    connections: Option<C>,
    control: Box<dyn Transport>,
    /// The CPU ranks whose TCP connections are open, in order.
    running: Vec<Node>,
    /// By node: whether it has been sent data since it was last found to have acknowledged everything.
    has_sent_data: Vec<bool>,
    undelivered: Option<(Node, LinkError)>,
}

impl<C: Connections> Links for Rdma<C> {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], hint: Hint) -> Result<Taken, LinkError> {
        // What the peer has acknowledged is noted before a message follows that it need not acknowledge.
        let owes_data = holds_data(header) || self.owes_data(to);
        let taken = self.open(to)?.send(to, header, payload, hint)?;
        self.has_sent_data[to] = owes_data;
        Ok(taken)
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        self.open(to)?.flush(to)
    }

    fn recall(&mut self, to: Node) {
        self.connections.iter_mut().for_each(|connections| connections.recall(to));
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        self.open(from)?.header(from)
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        self.open(from)?.payload(from)
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.open(from)?.consume(from, len)
    }

    fn read(&mut self, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        self.open(from)?.read(from, into)
    }
}

impl<C: Connections> Transport for Rdma<C> {
    fn progress(&mut self) {
        let Self { connections: Some(connections), control, running, .. } = self else { return };
        control.progress();
        running.retain(|&node| {
            let cause = match control.header(node) {
                Ok(None) => return true,
                Ok(Some(farewell)) if farewell.kind == Kind::Hello && farewell.count == 0 => {
                    connections.acknowledged(node, farewell.seqn);
                    LinkError::Closed
                }
                Ok(Some(_)) => LinkError::Malformed("a message came over TCP".into()),
                Err(cause) => cause,
            };
            connections.progress();
            connections.end(node, cause);
            false
        });
        connections.progress();
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        self.control.watch(&|node| self.running.binary_search(&node).is_ok(), watch);
        self.connections.iter_mut().for_each(|connections| connections.watch(reading, watch));
    }

    fn lossy(&self) -> bool {
        self.connections.as_ref().is_some_and(C::lossy)
    }

    fn arena(&self) -> Option<Arc<Arena>> {
        self.connections.as_ref()?.arena()
    }

    fn close(&mut self, limit: Duration) {
        let local = self.network.local;
        let others = (0..self.network.members.len()).filter(|&node| node != local);
        let mut owed: Vec<_> = others.clone().collect();
        self.serve(limit, |connections| {
            owed = others.clone().filter(|&node| !connections.wind_down(node)).collect();
            owed.is_empty()
        });
        if let Some(node) = others.clone().find(|&node| self.owes_data(node)) {
            let cause = if owed.contains(&node) { untaken(limit) } else { cut_short(&LinkError::Closed) };
            self.undelivered = Some((node, cause));
        }
        if self.network.others(RankKind::Fpga).next().is_some() {
            self.serve(self.network.linger, |_| false);
        }
        for node in std::mem::take(&mut self.running) {
            if let Some(seqn) = self.connections.as_mut().and_then(|connections| connections.expected(node)) {
                let farewell = Header { kind: Kind::Hello, seqn, ..Header::default() };
                // It fails only if that rank has gone.
                let _ = self.control.send(node, &farewell, &[], Hint::default());
            }
        }
        self.connections = None;
        self.control.close(limit.min(FAREWELL));
    }

    fn undelivered(&self) -> Option<(Node, LinkError)> {
        self.undelivered.clone()
    }
}

impl<C: Connections> Rdma<C> {
    #[inline]
    fn open(&mut self, node: Node) -> Result<&mut C, LinkError> {
        self.connections.as_mut().ok_or_else(|| no_link(node))
    }

    /// Whether some of the program's data is not known to have reached `node`.
    fn owes_data(&mut self, node: Node) -> bool {
        self.has_sent_data.get(node) == Some(&true)
            && self.connections.as_mut().is_some_and(|connections| !connections.is_settled(node))
    }

    /// Keeps the connections going until they are `done`, for at most `limit`.
    fn serve(&mut self, limit: Duration, mut done: impl FnMut(&mut C) -> bool) {
        let mut deadline = Deadline::after(limit);
        loop {
            self.progress();
            let left = deadline.nap().unwrap_or_default();
            if self.connections.as_mut().is_none_or(&mut done) || left.is_zero() {
                return;
            }
            let mut watch = Watch::new(left);
            self.watch(&|_| false, &mut watch);
            watch.sleep();
        }
    }
}
