//! ACCL over UDP, with FPGAs and between CPU ranks (D1 to D12).

mod cpu;
pub(crate) mod datagram;
mod fpgas;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod paced;
pub(crate) mod port;
pub(crate) mod reassembly;

use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::settings::RankKind;

use self::cpu::{CpuLink, Probing};
use self::datagram::Purpose;
use self::fpgas::Fpgas;
use self::port::Port;
use crate::awaited::Awaited;
use crate::delivery::untaken;
use crate::greeting::Greeting;
use crate::inbox::Inbox;
use crate::packets::Sender;
use crate::route::{no_link, patience};
use crate::watch::Quiet;
use crate::{Deadline, Listening, Network, StartError, Symptom, Transport, Watch};

/// The IP and UDP headers.
pub(crate) const HEADERS_V4: usize = 20 + 8;
pub(crate) const HEADERS_V6: usize = 40 + 8;

/// Binds this rank's address. Nothing is sent before [`Listening::connect`].
///
/// # Errors
///
/// [`StartError::Unusable`] if the address is not this host's or is in use, or if the route to an
/// FPGA cannot carry its packets.
pub fn listen(network: &Network) -> Result<Box<dyn Listening>, StartError> {
    let headers = if network.address().is_ipv4() { HEADERS_V4 } else { HEADERS_V6 };
    let cpus =
        network.others(RankKind::Cpu).map(|node| Ok((node, network.mtu(node)?.saturating_sub(headers))));
    let cpus = cpus.collect::<Result<Vec<_>, StartError>>()?;
    let peers: Vec<_> = cpus.iter().map(|&(node, _)| network.members[node].address).collect();
    let (shared, ports) = Port::claim(network.address(), &peers).map_err(|error| network.unbound(error))?;

    let mut links: Vec<_> = network.members.iter().map(|_| Link::None).collect();
    let probing = Probing::new(network.probe_spacing());
    for ((node, room), port) in cpus.into_iter().zip(ports) {
        let link =
            CpuLink::new(port, room, Greeting::encode_with_datagram(network, node, room), probing.clone());
        links[node] =
            Link::Cpu(Box::new(link.map_err(|error| network.unusable(network.local, error.to_string()))?));
    }
    let mut fpgas = Fpgas::new(shared, network.address().ip())?;
    for node in network.others(RankKind::Fpga) {
        links[node] = Link::Fpga(fpgas.add(network, node, network.fpga_frame(node, headers, WORD)?));
    }
    let quiet = Quiet::new(links.iter().enumerate().filter_map(|(node, link)| match link {
        Link::Cpu(link) => Some((node, link.socket())),
        _ => None,
    }))?;
    Ok(Box::new(Udp { network: network.clone(), links, quiet, fpgas: Some(fpgas), undelivered: None }))
}

struct Udp {
    network: Network,
    links: Vec<Link>,
    /// Absent once the transport is closed.
    fpgas: Option<Fpgas>,
    quiet: Quiet,
    undelivered: Option<(Node, LinkError)>,
}

enum Link {
    None,
    Cpu(Box<CpuLink>),
    /// An index into [`Fpgas::links`].
    Fpga(usize),
}

impl Listening for Udp {
    fn connect(mut self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let mut deadline = Deadline::after(self.network.timeout);
        let mut hello_at = Duration::ZERO;
        let (mut awaited, mut watch) = (Awaited::new(), Watch::new(self.network.timeout));
        loop {
            self.progress();
            let waited = deadline.waited();
            let mut unheard = Vec::new();
            for (node, link) in self.links.iter_mut().enumerate() {
                let Link::Cpu(link) = link else { continue };
                if let Some(greeting) = link.greeting {
                    greeting
                        .check(&self.network, node)
                        .map_err(|reason| self.network.unusable(node, reason))?;
                } else if let Some(cause) = link.inbox.ending().filter(|_| !link.heard) {
                    return Err(self.network.unusable(node, cause.to_string()));
                } else if link.inbox.ending().is_none() {
                    unheard.push(node);
                    if waited >= hello_at {
                        link.tell(Purpose::Hello);
                    }
                }
            }
            let Some(&node) = unheard.first() else { return Ok(self) };
            awaited.log(waited, unheard);
            if waited >= self.network.timeout {
                return Err(self
                    .network
                    .unreached(node, "it did not return this rank's greeting; is it running?"));
            }
            if waited >= hello_at {
                // Whichever rank starts later greets at once, so repeats only make up for loss.
                hello_at = waited + 10 * patience(waited) * self.network.probe_spacing();
            }
            self.sleep(&mut watch, (hello_at - waited).min(deadline.nap().unwrap_or_default()));
        }
    }
}

impl Links for Udp {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], _: Hint) -> Result<Taken, LinkError> {
        self.sender(to)?.send(header, payload)
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        self.sender(to)?.flush()
    }

    fn recall(&mut self, to: Node) {
        match (self.links.get_mut(to), &mut self.fpgas) {
            (Some(Link::Cpu(link)), _) => link.give_up(),
            (Some(Link::Fpga(index)), Some(fpgas)) => fpgas.links[*index].sender.give_up(),
            _ => {}
        }
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        if self.quiet.take(from) && matches!(&self.links[from], Link::Cpu(link) if !link.inbox.ready()) {
            return Ok(None);
        }
        self.filled(from)?.header()
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        self.filled(from)?.payload()
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        match (self.links.get_mut(from), &mut self.fpgas) {
            (Some(Link::Cpu(link)), _) => link.inbox.consume(len),
            (Some(Link::Fpga(index)), Some(fpgas)) => fpgas.inbox(*index).consume(len),
            _ => return Err(no_link(from)),
        }
        Ok(())
    }

    fn read(&mut self, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        self.filled(from)?.read(into)
    }
}

impl Transport for Udp {
    fn progress(&mut self) {
        self.fpgas.iter_mut().for_each(Fpgas::progress);
        self.quiet.survey();
        for (node, link) in self.links.iter_mut().enumerate() {
            match link {
                Link::Cpu(link) if self.quiet.was(node) && !link.gone => link.return_credit(),
                Link::Cpu(link) => link.drain(),
                _ => {}
            }
        }
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        self.fpgas.iter().for_each(|fpgas| fpgas.watch(reading, watch));
        for (node, link) in self.links.iter_mut().enumerate() {
            if let Link::Cpu(link) = link {
                link.watch(reading(node), watch);
            }
        }
    }

    /// Nothing holds an FPGA back, and a CPU rank that closes waits for this one's receipt (D12).
    fn lossy(&self) -> bool {
        self.fpgas.is_some() && self.links.len() > 1
    }

    fn acknowledge(&mut self) {
        for link in &mut self.links {
            if let Link::Cpu(link) = link {
                link.drain();
                link.tell(Purpose::Receipt);
            }
        }
    }

    fn undelivered(&self) -> Option<(Node, LinkError)> {
        self.undelivered.clone()
    }

    fn diagnose(&mut self, node: Node) -> Vec<Symptom> {
        match (self.links.get(node), &self.fpgas) {
            (Some(&Link::Fpga(index)), Some(fpgas)) => fpgas.diagnose(index),
            _ => Vec::new(),
        }
    }

    fn close(&mut self, limit: Duration) {
        self.fpgas.iter_mut().for_each(|fpgas| fpgas.dropped.expected = true);
        let mut deadline = Deadline::after(limit);
        let mut watch = Watch::new(limit);
        loop {
            let left = deadline.nap().unwrap_or_default();
            if (0..self.links.len())
                .filter(|&node| !self.wind_down(node, left.is_zero().then_some(limit)))
                .count()
                == 0
            {
                break;
            }
            self.sleep(&mut watch, left);
            self.progress();
        }
        if self.fpgas.as_ref().is_some_and(|fpgas| !fpgas.links.is_empty()) {
            std::thread::sleep(self.network.linger);
        }
        self.fpgas = None;
        self.quiet = Quiet::default();
    }
}

impl Udp {
    #[inline]
    fn sender(&mut self, node: Node) -> Result<&mut dyn Sender, LinkError> {
        match (self.links.get_mut(node), &mut self.fpgas) {
            (Some(Link::Cpu(link)), _) => Ok(&mut **link),
            (Some(Link::Fpga(index)), Some(fpgas)) => Ok(&mut fpgas.links[*index].sender),
            _ => Err(no_link(node)),
        }
    }

    /// The inbox of `node`, after a look at the socket if it had nothing to offer.
    #[inline]
    fn filled(&mut self, node: Node) -> Result<&mut Inbox, LinkError> {
        match (self.links.get_mut(node), &mut self.fpgas) {
            (Some(Link::Cpu(link)), _) => Ok(link.fill()),
            (Some(Link::Fpga(index)), Some(fpgas)) => Ok(fpgas.fill(*index)),
            _ => Err(no_link(node)),
        }
    }

    /// Ends the link to `node` once that loses nothing, or a limit has `expired`. True if it has ended.
    fn wind_down(&mut self, node: Node, expired: Option<Duration>) -> bool {
        let (outcome, owes_data) = match &mut self.links[node] {
            Link::None => return true,
            Link::Cpu(link) => (link.wind_down(), link.owes_data()),
            Link::Fpga(_) => (Ok(self.flush(node) != Ok(false)), true),
        };
        let loss = match (outcome, expired) {
            (Ok(true), _) => None,
            (Ok(false), None) => return false,
            (Ok(false), Some(limit)) => owes_data.then(|| untaken(limit)),
            (Err(cause), _) => Some(cause),
        };
        if let Some(cause) = loss {
            self.undelivered.get_or_insert((node, cause));
        }
        if let Link::Cpu(mut link) = std::mem::replace(&mut self.links[node], Link::None) {
            link.tell(Purpose::Receipt);
            link.tell(Purpose::Goodbye);
        }
        true
    }

    fn sleep(&mut self, watch: &mut Watch, limit: Duration) {
        watch.renew(limit);
        self.watch(&|_| false, watch);
        watch.sleep();
    }
}
