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
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::settings::RankKind;

pub use self::credentials::{Credentials, CredentialsError};
use self::link::Link;
use self::meeting::Meeting;
use self::strangers::Strangers;
use self::tls::Tls;
use self::wire::{ACK_DELAY, MIN_DATAGRAM, Wire};
use crate::awaited::Awaited;
use crate::delivery::untaken;
use crate::greeting::Greeting;
use crate::packets::Sender;
use crate::route::no_link;
use crate::udp::port::Port;
use crate::udp::{HEADERS_V4, HEADERS_V6};
use crate::watch::Quiet;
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
        (node, Meeting::new(wire, node < network.local, network.probe_spacing()))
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
    quiet: Quiet,
    undelivered: Option<(Node, LinkError)>,
}

impl Listening for Start {
    fn connect(self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let mut deadline = Deadline::after(self.network.timeout);
        let Self { network, mut meetings, mut strangers } = *self;
        let mut links: Vec<_> = network.members.iter().map(|_| None).collect();
        let mut ungreeted: Vec<_> = network.others(RankKind::Cpu).collect();
        let (mut awaited, mut watch) = (Awaited::new(), Watch::new(network.timeout));
        let mut quiet = Quiet::new(meetings.iter().map(|(node, meeting)| (*node, meeting.wire.socket())))?;
        loop {
            strangers.drain();
            quiet.survey();
            for (node, mut meeting) in std::mem::take(&mut meetings) {
                if quiet.was(node)
                    && meeting.next_timer().is_none_or(|due| due > Instant::now())
                    && !meeting.wire.is_full()
                {
                    meetings.push((node, meeting));
                    continue;
                }
                match meeting.advance(deadline.waited(), &mut strangers) {
                    Ok(None) => meetings.push((node, meeting)),
                    Ok(Some(session)) => {
                        let greeting = Greeting::encode(&network, node);
                        links[node] = Some(Box::new(Link::new(
                            meeting.wire,
                            session,
                            &greeting,
                            network.probe_spacing(),
                        )));
                    }
                    Err(reason) => return Err(network.unusable(node, reason)),
                }
            }
            progress(&mut links, &quiet);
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
                return Ok(Box::new(Quic { links, strangers: Some(strangers), quiet, undelivered: None }));
            };
            let Some(left) = deadline.nap() else {
                let outcome =
                    meetings.iter().find(|(other, _)| *other == node).map(|(_, meeting)| &*meeting.outcome);
                return Err(network.unreached(node, outcome.unwrap_or("it fell silent after the handshake")));
            };
            awaited.log(deadline.waited(), ungreeted.iter().copied());
            watch.renew(left);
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
        let is_quiet = self.quiet.take(from);
        let link = self.link(from)?;
        if is_quiet { link.unpack() } else { link.fill() }.header()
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
        self.quiet.survey();
        progress(&mut self.links, &self.quiet);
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

    fn acknowledge(&mut self) {
        self.progress();
        std::thread::sleep(2 * ACK_DELAY);
        self.progress();
    }

    fn undelivered(&self) -> Option<(Node, LinkError)> {
        self.undelivered.clone()
    }

    fn close(&mut self, limit: Duration) {
        self.strangers.iter_mut().for_each(|strangers| strangers.dropped.expected = true);
        let mut deadline = Deadline::after(limit);
        loop {
            self.strangers.iter_mut().for_each(Strangers::drain);
            let left = deadline.nap().unwrap_or_default();
            for (node, slot) in self.links.iter_mut().enumerate() {
                let Some(link) = slot else { continue };
                let loss = match link.wind_down() {
                    Ok(true) => None,
                    Ok(false) if !left.is_zero() => continue,
                    Ok(false) => link.owes_data().then(|| untaken(limit)),
                    Err(cause) => Some(cause),
                };
                if let Some(cause) = loss {
                    self.undelivered.get_or_insert((node, cause));
                }
                *slot = None;
            }
            if self.links.iter().all(Option::is_none) {
                break;
            }
            let mut watch = Watch::new(left);
            self.watch(&|_| false, &mut watch);
            watch.sleep();
        }
        self.strangers = None;
        self.quiet = Quiet::default();
    }
}

/// Runs the links that have input or a timer that is due.
fn progress(links: &mut [Option<Box<Link>>], quiet: &Quiet) {
    for (node, link) in links.iter_mut().enumerate() {
        if let Some(link) = link
            && (!quiet.was(node) || link.is_due(Instant::now()))
        {
            link.progress();
        }
    }
}

impl Quic {
    #[inline]
    fn link(&mut self, node: Node) -> Result<&mut Link, LinkError> {
        self.links.get_mut(node).and_then(Option::as_deref_mut).ok_or_else(|| no_link(node))
    }
}
