//! A place in a network of upstream's `cclo_emu` processes (Z1 to Z5).
//!
//! A rank publishes its packets where the emulator of its number would, and subscribes to every
//! other node. CPU ranks reach each other the same way.

pub mod command;
mod link;
pub mod packet;
pub mod zmtp;

use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::settings::RankKind;

use self::link::Link;
pub use self::packet::Backend;
use self::packet::{Ports, Socket};
use self::zmtp::Publisher;
use crate::awaited::Awaited;
use crate::delivery::untaken;
use crate::process::is_out_of_descriptors;
use crate::route::{no_link, patience};
use crate::{Deadline, Listening, Network, StartError, Transport, Watch};

/// Binds this rank's packet port. Each member's address is its command socket, which stays unused.
///
/// # Errors
///
/// [`StartError::Unusable`] if the port is in use, as it is when an emulator runs in this place.
pub fn listen(network: &Network, backend: Backend) -> Result<Box<dyn Listening>, StartError> {
    let (local, nodes) = (network.local, network.members.len());
    let ports = Ports { start: network.members[0].address, nodes };
    if usize::from(ports.start.port()) + 4 * nodes > 1 << 16 {
        return Err(network.unusable(0, "the emulator's ports would pass 65535"));
    }
    let address = ports.address(Socket::Packets, local);
    let publisher = Publisher::bind(address).map_err(|error| {
        let advice = format!("no emulator may run with `-r {local}`");
        network.unusable(local, format!("cannot bind its packet port, {address}: {error}; {advice}"))
    })?;
    let link = |node: Node| Link::new(backend, local, node, network.members[node].kind == RankKind::Fpga);
    let links = (0..nodes).map(|node| (node != local).then(|| link(node))).collect();
    Ok(Box::new(Emulator {
        undelivered: None,
        network: network.clone(),
        ports,
        publisher: Some(publisher),
        links,
    }))
}

struct Emulator {
    undelivered: Option<(Node, LinkError)>,
    network: Network,
    ports: Ports,
    /// Absent once the transport is closed.
    publisher: Option<Publisher>,
    links: Vec<Option<Link>>,
}

impl Listening for Emulator {
    /// Waits until every subscription is in place, both ways: what is published earlier is lost (Z2).
    fn connect(mut self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let mut deadline = Deadline::after(self.network.timeout);
        let mut awaited = Awaited::new();
        let mut heard = vec![false; self.links.len()];
        while let Some(publisher) = &mut self.publisher {
            let waited = deadline.waited();
            let (mut missing, mut watch) = (Vec::new(), Watch::new(patience(waited)));
            watch.at_most(deadline.nap().unwrap_or_default());
            publisher.progress();
            publisher.watch(&mut watch);
            for (node, link) in self.links.iter_mut().enumerate() {
                let Some(link) = link else { continue };
                let address = self.ports.address(Socket::Packets, node);
                heard[node] |= publisher.backlog(link.topic.as_bytes()).is_some();
                let reason = match if link.is_subscribed() { Ok(true) } else { link.subscribe(address) } {
                    Ok(true) if heard[node] => continue,
                    Ok(true) => "it has not subscribed to this rank's packets".into(),
                    Ok(false) => {
                        link.watch_subscription(&mut watch);
                        format!("its packet port, {address}, does not answer")
                    }
                    Err(error) if is_out_of_descriptors(&error) => return Err(error.into()),
                    Err(error) => format!("its packet port, {address}: {error}"),
                };
                missing.push((node, reason));
            }
            awaited.log(waited, missing.iter().map(|&(node, _)| node));
            match missing.first() {
                None => break,
                Some(_) if waited < self.network.timeout => watch.sleep(),
                Some((node, reason)) => {
                    let (nodes, start) = (self.ports.nodes, self.ports.start.port());
                    let flags = format!("an emulator there needs `-s {nodes} -r {node} -p {start}`");
                    return Err(self.network.unreached(*node, format!("{reason}; {flags}")));
                }
            }
        }
        Ok(self)
    }
}

impl Links for Emulator {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], _: Hint) -> Result<Taken, LinkError> {
        let (link, publisher) = self.link(to)?;
        link.send(publisher, header, payload)
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        let (link, publisher) = self.link(to)?;
        link.flush(publisher)
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        let (link, _) = self.link(from)?;
        link.fill();
        link.inbox.header()
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        let (link, _) = self.link(from)?;
        link.fill();
        link.inbox.payload()
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.link(from).map(|(link, _)| link.inbox.consume(len))
    }
}

impl Transport for Emulator {
    fn progress(&mut self) {
        self.publisher.iter_mut().for_each(Publisher::progress);
        self.links.iter_mut().flatten().for_each(Link::drain);
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        let Some(publisher) = &self.publisher else { return };
        publisher.watch(watch);
        for (node, link) in self.links.iter_mut().enumerate() {
            link.iter_mut().for_each(|link| link.watch(reading(node), publisher, watch));
        }
    }

    fn undelivered(&self) -> Option<(Node, LinkError)> {
        self.undelivered.clone()
    }

    fn lossy(&self) -> bool {
        self.network.others(RankKind::Fpga).next().is_some()
    }

    /// An emulator does not mind an early end, so this waits for it to read everything, not for the linger.
    fn close(&mut self, limit: Duration) {
        let Some(mut publisher) = self.publisher.take() else { return };
        let mut links: Vec<Link> = self.links.drain(..).flatten().collect();
        links.iter_mut().for_each(Link::unsubscribe);
        let mut deadline = Deadline::after(limit);
        loop {
            publisher.progress();
            links.retain(|link| match publisher.backlog(link.topic.as_bytes()) {
                Some(0) if link.emulated => {
                    publisher.finish(link.topic.as_bytes());
                    true
                }
                backlog => backlog.is_some_and(|bytes| bytes > 0),
            });
            let left = deadline.nap().unwrap_or_default();
            if links.is_empty() {
                return;
            } else if left == Duration::ZERO {
                self.undelivered = Some((links[0].node, untaken(limit)));
                return;
            }
            let mut watch = Watch::new(left);
            publisher.watch(&mut watch);
            watch.sleep();
        }
    }
}

impl Emulator {
    fn link(&mut self, node: Node) -> Result<(&mut Link, &mut Publisher), LinkError> {
        let link = self.links.get_mut(node).and_then(Option::as_mut);
        link.zip(self.publisher.as_mut()).ok_or_else(|| no_link(node))
    }
}
