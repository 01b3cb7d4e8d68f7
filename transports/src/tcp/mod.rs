//! ACCL over TCP, with FPGAs and between CPU ranks (T1 to T10).

mod card;
mod cpu;
mod dial;
mod door;
mod life;
mod reader;

use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::settings::RankKind;

use self::card::CardLink;
use self::cpu::CpuLink;
use self::door::Door;
use self::reader::Reader;
use crate::route::no_link;
use crate::watch::Quiet;
use crate::{Listening, Network, StartError, Symptom, Transport, Watch};

/// The IPv4 and TCP headers on an FPGA's segments, which carry no options.
const HEADERS: usize = 40;

/// Payloads above this go between the caller's memory and the kernel with no copy here.
const LARGE: usize = 16 << 10;

/// Listens at this rank's address. Nothing is sent before [`Listening::connect`].
///
/// # Errors
///
/// [`StartError::Unusable`] if the address is not this host's or is in use, or if the route to an
/// FPGA cannot carry its packets.
pub fn listen(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    let mut links: Vec<_> = network.members.iter().map(|_| Link::None).collect();
    for node in network.others(RankKind::Fpga) {
        network.fpga_frame(node, HEADERS, 1)?;
        links[node] = Link::Fpga(Box::new(CardLink::new(network, node)));
    }
    open(network, links, |_| true)
}

/// Like [`listen`], with links only to the CPU ranks that are `wanted`. Each of them must want this one too.
pub(crate) fn listen_among(
    network: &Network,
    wanted: impl Fn(Node) -> bool,
) -> Result<Box<dyn Listening>, StartError> {
    open(network, network.members.iter().map(|_| Link::None).collect(), wanted)
}

fn open(
    network: &Network,
    links: Vec<Link>,
    wanted: impl Fn(Node) -> bool,
) -> Result<Box<dyn Listening>, StartError> {
    Ok(Box::new(Tcp {
        network: network.clone(),
        cpus: network.others(RankKind::Cpu).filter(|&node| wanted(node)).collect(),
        cards: (0..links.len()).filter(|&node| matches!(links[node], Link::Fpga(_))).collect(),
        links,
        quiet: Quiet::default(),
        door: Some(Door::open(network.address()).map_err(|error| network.unbound(error))?),
        undelivered: None,
    }))
}

struct Tcp {
    network: Network,
    links: Vec<Link>,
    quiet: Quiet,
    /// The CPU ranks that this one has links to, in order.
    cpus: Vec<Node>,
    /// The nodes whose links lead to FPGAs.
    cards: Vec<Node>,
    /// Absent once the transport is closed.
    door: Option<Door>,
    undelivered: Option<(Node, LinkError)>,
}

enum Link {
    None,
    Cpu(CpuLink),
    Fpga(Box<CardLink>),
}

impl Links for Tcp {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], _: Hint) -> Result<Taken, LinkError> {
        match self.links.get_mut(to) {
            Some(Link::Cpu(link)) => link.send(header, payload),
            Some(Link::Fpga(link)) if link.is_unmet() => self.send_first(to, header, payload),
            Some(Link::Fpga(link)) => link.sender()?.send(&self.network, header, payload),
            _ => Err(no_link(to)),
        }
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        match self.links.get_mut(to) {
            Some(Link::Cpu(link)) => link.flush(),
            Some(Link::Fpga(link)) => link.sender()?.flush(),
            _ => Err(no_link(to)),
        }
    }

    fn recall(&mut self, to: Node) {
        match self.links.get_mut(to) {
            Some(Link::Cpu(link)) => link.give_up(),
            Some(Link::Fpga(link)) => _ = link.sender().map(|sender| sender.give_up()),
            _ => {}
        }
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        match self.links.get_mut(from) {
            Some(Link::Cpu(link)) if self.quiet.take(from) && !link.reader.inbox.ready() => Ok(None),
            Some(Link::Cpu(link)) => link.reader.header(),
            Some(Link::Fpga(link)) => link.header(),
            _ => Err(no_link(from)),
        }
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        self.reader(from)?.payload()
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.reader(from).map(|reader| reader.inbox.consume(len))
    }

    fn read(&mut self, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        self.reader(from)?.read(into)
    }
}

impl Transport for Tcp {
    fn progress(&mut self) {
        // Only a rank that is still awaited makes this fail, and after start-up none is.
        let _ = self.answer(false);
        self.quiet.survey();
        for (link, member) in self.links.iter_mut().zip(&self.network.members) {
            if let Link::Fpga(link) = link {
                link.review(&self.network, || {
                    self.door.as_ref().is_some_and(|door| door.has_caller(member.address.ip()))
                });
            }
        }
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        self.door.iter().for_each(|door| door.watch(watch));
        for (node, link) in self.links.iter().enumerate() {
            match link {
                Link::None => {}
                Link::Cpu(link) => link.watch(reading(node), watch),
                Link::Fpga(link) => link.watch(reading(node), watch),
            }
        }
    }

    /// What a retransmission did to a card can be seen only while it happens (N8).
    fn lossy(&self) -> bool {
        self.cards.iter().any(|&node| matches!(&self.links[node], Link::Fpga(link) if link.needs_review()))
    }

    fn diagnose(&mut self, node: Node) -> Vec<Symptom> {
        match self.links.get_mut(node) {
            Some(Link::Fpga(link)) => link.diagnose(&self.network),
            _ => Vec::new(),
        }
    }

    fn close(&mut self, limit: Duration) {
        self.finish(limit);
    }

    fn undelivered(&self) -> Option<(Node, LinkError)> {
        self.undelivered.clone()
    }
}

impl Tcp {
    /// Sends to an FPGA whose own dial may be waiting to be accepted.
    #[cold]
    fn send_first(&mut self, to: Node, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        self.progress();
        let Link::Fpga(link) = &mut self.links[to] else { return Err(no_link(to)) };
        link.sender()?.send(&self.network, header, payload)
    }

    /// The connection that the current message from `node` is on.
    #[inline]
    fn reader(&mut self, node: Node) -> Result<&mut Reader, LinkError> {
        match self.links.get_mut(node) {
            Some(Link::Cpu(link)) => Ok(&mut link.reader),
            Some(Link::Fpga(link)) => link.current(),
            _ => Err(no_link(node)),
        }
    }
}
