//! Reliable, encrypted links between CPU ranks, over QUIC (K1 to K10).
//!
//! Each pair of ranks has a connection, on sockets of its own. quinn's state machine decides what
//! to send, and whoever calls the transport drives it.

mod blocks;
mod credentials;
mod link;
mod meeting;
mod outbox;
mod strangers;
mod tls;
mod window;
mod wire;

use std::io;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::settings::RankKind;

pub use self::credentials::{Credentials, CredentialsError};
use self::link::Link;
use self::meeting::Meeting;
use self::strangers::Strangers;
use self::tls::Tls;
use self::wire::{MIN_DATAGRAM, Wire};
use crate::greeting::Greeting;
use crate::packets::Sender;
use crate::route::no_link;
use crate::udp::port::Port;
use crate::udp::{HEADERS_V4, HEADERS_V6};
use crate::{Deadline, Listening, Network, StartError, Transport, Watch};

/// Binds this rank's address. Nothing is sent before [`Listening::connect`].
///
/// # Errors
///
/// [`StartError::Unusable`] if the address is not this host's or is in use, if a rank is an FPGA, or
/// if a route cannot carry QUIC's datagrams.
pub fn listen(network: &Network, credentials: &Credentials) -> Result<Box<dyn Listening>, StartError> {
    if let Some(fpga) = network.others(RankKind::Fpga).next() {
        return Err(network.unusable(fpga, "it is an FPGA, and transport quic serves CPU ranks only"));
    }
    let own = network.address();
    let headers = if own.is_ipv4() { HEADERS_V4 } else { HEADERS_V6 };
    let room = |node| match network.mtu(node)? {
        mtu if mtu >= MIN_DATAGRAM + headers => Ok(mtu - headers),
        mtu => {
            let needed = MIN_DATAGRAM + headers;
            Err(network.unusable(node, format!("the route to it has MTU {mtu}, and QUIC needs {needed}")))
        }
    };
    let rooms = network.others(RankKind::Cpu).map(room).collect::<Result<Vec<_>, _>>()?;
    let peers: Vec<_> = network.others(RankKind::Cpu).map(|node| network.members[node].address).collect();
    let (rest, ports) = Port::claim(own, &peers).map_err(|error| network.unbound(error))?;
    let tls = Tls::new(credentials).map_err(io::Error::other)?;
    let meetings = network.others(RankKind::Cpu).zip(ports).zip(rooms).map(|((node, port), room)| {
        let wire = Wire::new(port, [own, network.members[node].address], room, &tls, credentials);
        (node, Meeting::new(wire, node < network.local))
    });
    Ok(Box::new(Start {
        meetings: meetings.collect(),
        network: network.clone(),
        strangers: Strangers::new(rest)?,
    }))
}

struct Start {
    network: Network,
    meetings: Vec<(Node, Meeting)>,
    strangers: Strangers,
}

struct Quic {
    links: Vec<Option<Box<Link>>>,
    /// Absent once the transport is closed.
    strangers: Option<Strangers>,
}

impl Listening for Start {
    fn connect(self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let mut deadline = Deadline::after(self.network.timeout);
        let Self { network, mut meetings, mut strangers } = *self;
        let mut links: Vec<_> = network.members.iter().map(|_| None).collect();
        let mut ungreeted: Vec<_> = network.others(RankKind::Cpu).collect();
        loop {
            strangers.drain();
            for (node, mut meeting) in std::mem::take(&mut meetings) {
                match meeting.advance(deadline.waited(), &mut strangers) {
                    Ok(None) => meetings.push((node, meeting)),
                    Ok(Some(session)) => {
                        let greeting = Greeting::encode(&network, node);
                        links[node] = Some(Box::new(Link::new(meeting.wire, session, &greeting)));
                    }
                    Err(reason) => return Err(network.unusable(node, reason)),
                }
            }
            links.iter_mut().flatten().for_each(|link| link.progress());
            for node in std::mem::take(&mut ungreeted) {
                let greeting = links[node].as_mut().map_or(Ok(None), |link| link.greeting());
                match greeting.map_err(|cause| network.unusable(node, cause.to_string()))? {
                    Some(greeting) => {
                        greeting.check(&network, node).map_err(|reason| network.unusable(node, reason))?
                    }
                    None => ungreeted.push(node),
                }
            }
            let Some(&node) = ungreeted.first() else {
                return Ok(Box::new(Quic { links, strangers: Some(strangers) }));
            };
            let Some(left) = deadline.nap() else {
                let outcome =
                    meetings.iter().find(|(other, _)| *other == node).map(|(_, meeting)| &*meeting.outcome);
                return Err(network.unreached(node, outcome.unwrap_or("it fell silent after the handshake")));
            };
            let mut watch = Watch::new(left);
            strangers.watch(&mut watch);
            meetings.iter_mut().for_each(|(_, meeting)| meeting.watch(&mut watch));
            links.iter_mut().flatten().for_each(|link| link.watch(false, &mut watch));
            watch.sleep();
        }
    }
}

impl Links for Quic {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], _: Hint) -> Result<Taken, LinkError> {
        self.link(to)?.send(header, payload)
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        self.link(to)?.flush()
    }

    fn recall(&mut self, to: Node) {
        self.link(to).into_iter().for_each(Link::give_up);
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        self.link(from)?.fill().header()
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        self.link(from)?.fill().payload()
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.link(from).map(|link| link.inbox.consume(len))
    }

    fn read(&mut self, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        self.link(from)?.read(into)
    }
}

impl Transport for Quic {
    fn progress(&mut self) {
        self.strangers.iter_mut().for_each(Strangers::drain);
        self.links.iter_mut().flatten().for_each(|link| link.progress());
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        self.strangers.iter().for_each(|strangers| strangers.watch(watch));
        for (node, link) in self.links.iter_mut().enumerate() {
            link.iter_mut().for_each(|link| link.watch(reading(node), watch));
        }
    }

    /// What the network loses is repeated only by a rank that hears of it.
    fn lossy(&self) -> bool {
        self.links.len() > 1
    }

    fn close(&mut self, limit: Duration) {
        self.strangers.iter_mut().for_each(|strangers| strangers.dropped.expected = true);
        let mut deadline = Deadline::after(limit);
        loop {
            self.strangers.iter_mut().for_each(Strangers::drain);
            let left = deadline.nap().unwrap_or_default();
            for (node, slot) in self.links.iter_mut().enumerate() {
                slot.take_if(|link| link.wind_down());
                if slot.take_if(|_| left.is_zero()).is_some() {
                    tracing::warn!("closing, though rank {node} has not taken all that was sent to it");
                }
            }
            if self.links.iter().all(Option::is_none) {
                break;
            }
            let mut watch = Watch::new(left);
            self.watch(&|_| false, &mut watch);
            watch.sleep();
        }
        self.strangers = None;
    }
}

impl Quic {
    #[inline]
    fn link(&mut self, node: Node) -> Result<&mut Link, LinkError> {
        self.links.get_mut(node).and_then(Option::as_deref_mut).ok_or_else(|| no_link(node))
    }
}
