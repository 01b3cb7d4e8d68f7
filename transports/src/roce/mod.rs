//! RoCE v2 over an ordinary UDP socket, with FPGAs, RDMA cards and other CPU ranks (Q1 to Q16).

mod batch;
mod claim;
mod connection;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub(crate) mod icrc;
mod link;
pub(crate) mod packet;
mod requester;
mod responder;
#[cfg(test)]
mod tests;

use std::io::ErrorKind;
use std::net::{SocketAddr, SocketAddrV4};
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::settings::RankKind;

use self::batch::{Batch, Delivery, INBOX};
use self::claim::claim;
use self::connection::Connection;
use self::icrc::{Flow, HEADERS};
use self::link::Link;
use self::packet::{OVERHEAD, Packet, Psn, Syndrome};
use crate::dropped::Dropped;
use crate::inbox::Inbox;
use crate::packets::MAX_PACKET;
use crate::rdma::{self, Connections, Dialect, Peer, QueuePair, ROCE_PORT, Settings};
use crate::route::{link_error, no_link};
use crate::sys::Arrival;
use crate::udp::port::Port;
use crate::{Listening, Network, StartError, Watch, sys};

/// The number of the queue pair for rank 0. The lowest numbers are for management.
const FIRST_QUEUE_PAIR: u32 = 0x100;

/// The smallest path MTU that RoCE has.
const MIN_MTU: usize = 256;

/// The most datagrams taken in one call, so that a flood cannot hold the caller.
const READS: usize = 1024;

/// Binds this rank's addresses. Nothing is sent before [`Listening::connect`].
///
/// # Errors
///
/// [`StartError::Unusable`] if the address is not this host's, is in use or is IPv6, if the route to an
/// FPGA cannot carry its packets, or if an RDMA device would take those.
pub fn listen(network: &Network, settings: &Settings) -> Result<Box<dyn Listening>, StartError> {
    rdma::listen(network, || Roce::open(network, settings.dialect))
}

struct Roce {
    network: Network,
    /// What the FPGAs speak.
    dialect: Dialect,
    port: Port,
    address: SocketAddrV4,
    /// By node: this rank's queue pair, and whether it has been given out.
    ends: Vec<(QueuePair, bool)>,
    links: Vec<Option<Box<Link>>>,
    batch: Batch,
    /// The nodes that the latest batch was from.
    senders: Vec<Node>,
    epoch: Instant,
    /// When the batch was read.
    read_at: Duration,
    /// Whether an acknowledgement may be waiting for an idle moment.
    owing: bool,
    dropped: Dropped,
}

impl Roce {
    fn open(network: &Network, dialect: Dialect) -> Result<Self, StartError> {
        let (port, address) = claim(network, network.others(RankKind::Fpga).next().map(|_| "FPGAs"))?;
        let mut ends = Vec::new();
        for (node, member) in network.members.iter().enumerate() {
            let route = network.mtu(node)?;
            let least = if member.kind == RankKind::Fpga { MAX_PACKET } else { MIN_MTU };
            let (room, needed) = (route.saturating_sub(HEADERS + OVERHEAD), least + HEADERS + OVERHEAD);
            if room < least {
                let reason =
                    format!("the route to it has MTU {route}, but its packets need {needed}; raise the MTU");
                return Err(network.unusable(node, reason));
            }
            // An FPGA keeps 16 bits of the key (Q6).
            let (number, rkey) = (FIRST_QUEUE_PAIR + node as u32, fastrand::u16(1..).into());
            let end = QueuePair::new(address.ip().to_ipv6_mapped(), number, rkey);
            ends.push((
                QueuePair { mtu: 1 << room.min(MAX_PACKET).ilog2(), udp_port: address.port(), ..end },
                false,
            ));
        }
        Ok(Self {
            network: network.clone(),
            dialect,
            port,
            address,
            links: ends.iter().map(|_| None).collect(),
            ends,
            batch: Batch::new(),
            senders: Vec::with_capacity(sys::ARRIVALS),
            epoch: Instant::now(),
            read_at: Duration::ZERO,
            owing: false,
            dropped: Dropped::default(),
        })
    }

    #[inline]
    fn link(&mut self, node: Node) -> Result<&mut Link, LinkError> {
        self.links.get_mut(node).and_then(Option::as_deref_mut).ok_or_else(|| no_link(node))
    }

    /// The inbox of `node`, after a look at the socket if it had nothing to offer.
    #[inline]
    fn filled(&mut self, node: Node) -> Result<&mut Inbox, LinkError> {
        for _ in 0..READS {
            if self.link(node)?.inbox().ready() || !self.receive() {
                break;
            }
        }
        Ok(self.link(node)?.inbox())
    }

    fn drain(&mut self) {
        let _ = (0..READS).any(|_| !self.receive());
    }

    /// Takes one datagram, and replies after the last of a batch. False if there was nothing.
    #[inline]
    fn receive(&mut self) -> bool {
        if self.batch.is_empty() && !self.read() {
            return false;
        }
        let Self { batch, links, senders, dropped, read_at, .. } = self;
        if let Some((Arrival { source: Some(SocketAddr::V4(from)), segment, .. }, bytes)) = batch.take() {
            let mut whole = None;
            for datagram in bytes.chunks(segment) {
                let handled =
                    Packet::decode(datagram).ok_or("it is not of a reliable connection").and_then(|packet| {
                        let node = packet.queue_pair.wrapping_sub(FIRST_QUEUE_PAIR) as Node;
                        let link =
                            links.get_mut(node).and_then(Option::as_mut).ok_or("it is for no queue pair")?;
                        match link.connection.handle(from, datagram, packet, *read_at)? {
                            Some(Delivery { header, payload })
                                if bytes.len() == segment && link.inbox().can_adopt(INBOX) =>
                            {
                                let start = payload.as_ptr().addr() - bytes.as_ptr().addr();
                                whole = Some((node, header, start..start + payload.len()));
                            }
                            Some(delivery) => delivery.push(link.inbox()),
                            None => {}
                        }
                        Ok(node)
                    });
                match handled {
                    Ok(node) if senders.contains(&node) => {}
                    Ok(node) => senders.push(node),
                    Err(reason) => dropped.log(format_args!("a packet from {from}, since {reason}")),
                }
            }
            if let Some((node, header, payload)) = whole
                && let Some(link) = &mut links[node]
            {
                batch.hand_over(header, payload, link.inbox());
            }
        }
        if self.batch.is_empty() {
            self.reply();
        }
        true
    }

    /// Reads the next batch. False if there was nothing.
    fn read(&mut self) -> bool {
        match self.batch.read(&self.port) {
            Ok(()) => {
                self.read_at = self.epoch.elapsed();
                return true;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                if std::mem::take(&mut self.owing) {
                    self.links.iter_mut().flatten().for_each(|link| link.reply(true));
                }
            }
            Err(error) => {
                let cause = link_error(error);
                self.links.iter_mut().flatten().for_each(|link| link.inbox().end(cause.clone()));
            }
        }
        false
    }

    /// Sends what the batch has called for.
    fn reply(&mut self) {
        for node in self.senders.drain(..) {
            let Some(link) = &mut self.links[node] else { continue };
            self.owing = true;
            link.reply(false);
            if link.connection.requester.is_repeating() {
                link.transmit(self.epoch.elapsed());
            }
        }
    }
}

impl Links for Roce {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], _: Hint) -> Result<Taken, LinkError> {
        let link = self.link(to)?;
        link.check()?;
        let operation = link.connection.path.operation(header, payload)?;
        let mut so_far = Taken::Nothing;
        loop {
            match self.link(to)?.connection.requester.take(&operation) {
                Taken::All => return Ok(Taken::All),
                Taken::Part => so_far = Taken::Part,
                Taken::Nothing => {}
            }
            if !self.flush(to)? {
                return Ok(so_far);
            }
        }
    }

    /// Packets that have been sent once need nothing more from the caller, since `progress` repeats them.
    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        let now = self.epoch.elapsed();
        // The reply that seems overdue may be in the socket.
        if self.link(to)?.connection.requester.deadline().is_some_and(|deadline| deadline <= now) {
            self.drain();
        }
        for _ in 0..READS {
            if self.link(to)?.flush(now)? {
                return Ok(true);
            } else if !self.receive() {
                break;
            }
        }
        Ok(false)
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        self.filled(from)?.header()
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        self.filled(from)?.payload()
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.link(from).map(|link| link.inbox().consume(len))
    }
}

impl Connections for Roce {
    const IS_CARD: bool = false;

    fn expect_card(&mut self) -> Result<(), StartError> {
        if self.address.port() != ROCE_PORT {
            (self.port, self.address) = claim(&self.network, Some("the cards of `verbs` ranks"))?;
            for (end, _) in &mut self.ends {
                end.udp_port = ROCE_PORT;
            }
        }
        Ok(())
    }

    fn describe(&mut self, node: Node) -> QueuePair {
        self.ends[node].1 = true;
        self.ends[node].0
    }

    fn join(&mut self, node: Node, theirs: &QueuePair) -> Result<(), String> {
        let (member, (own, given_out)) = (self.network.members[node], &mut self.ends[node]);
        let to = match member.address {
            SocketAddr::V4(to) if theirs.gid == to.ip().to_ipv6_mapped().octets() => to,
            _ => return Err("its card's GID is not this IPv4 address, so only a card can reach it".into()),
        };
        own.check_partition(theirs)?;
        if !*given_out {
            // With one number for both directions, it does not matter which the FPGA uses for which (Q12).
            own.psn = theirs.psn;
        }
        let dialect = if member.kind == RankKind::Fpga { self.dialect } else { Dialect::Standard };
        let outbound = Flow { from: self.address, to: SocketAddrV4::new(*to.ip(), theirs.udp_port) };
        let connection = Connection::new(own, Peer { kind: member.kind, end: *theirs }, dialect, outbound);
        self.links[node] = Some(Box::new(Link::new(connection, self.port.clone())));
        Ok(())
    }

    fn progress(&mut self) {
        self.drain();
        let now = self.epoch.elapsed();
        for link in self.links.iter_mut().flatten() {
            link.reply(true);
            link.transmit(now);
        }
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        watch.readable(&self.port.socket);
        if !self.batch.is_empty() {
            watch.at_most(Duration::ZERO);
        }
        let now = self.epoch.elapsed();
        for (node, link) in self.links.iter_mut().enumerate() {
            let Some(link) = link else { continue };
            link.watch(now, watch);
            if reading(node) && link.inbox().ready() {
                watch.at_most(Duration::ZERO);
            }
        }
    }

    fn end(&mut self, node: Node, cause: LinkError) {
        self.links[node].iter_mut().for_each(|link| link.inbox().end(cause.clone()));
    }

    fn wind_down(&mut self, node: Node) -> bool {
        self.links[node].as_mut().is_none_or(|link| {
            link.inbox().discard();
            link.check().is_err() || link.connection.requester.is_settled()
        })
    }

    fn is_settled(&mut self, node: Node) -> bool {
        self.links[node].as_ref().is_none_or(|link| link.connection.requester.is_settled())
    }

    fn expected(&mut self, node: Node) -> Option<u32> {
        Some(self.links[node].as_ref()?.connection.responder.expected.0)
    }

    fn acknowledged(&mut self, node: Node, expected: u32) {
        if let Some(link) = &mut self.links[node] {
            // Only a NAK makes this fail.
            let _ =
                link.connection.requester.handle(Psn(expected).plus(-1), Syndrome::Ack, self.epoch.elapsed());
        }
    }

    fn lossy(&self) -> bool {
        self.links.len() > 1
    }
}
