//! RDMA cards, through libibverbs (Q1, Q2, Q13 to Q16). It needs the feature `verbs`.

mod choice;
mod ffi;
mod inbound;
mod link;
mod outbound;
mod shared;
mod windows;

use std::sync::Arc;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_protocol::settings::RankKind;

use self::choice::shortage;
use self::ffi::Device;
use self::link::{Link, RECEIVE};
use self::shared::Shared;
use crate::rdma::{self, Connections, Dialect, MAX_SEND, QueuePair, Settings};
use crate::route::{link_error, no_link};
use crate::shm::Arena;
use crate::{Listening, Network, StartError, Watch};

/// The requests that a link can have under way in each direction.
const DEPTH: usize = 32;

/// Opens the RDMA device, and registers the memory of every link. Nothing is sent before
/// [`Listening::connect`].
///
/// # Errors
///
/// [`StartError::Unusable`] if the library, a fitting device or an allowance of locked memory is
/// missing, or if an FPGA speaks Coyote's dialect or could not keep the card's key.
pub fn listen(network: &Network, settings: &Settings) -> Result<Box<dyn Listening>, StartError> {
    if let Some(node) = network.others(RankKind::Fpga).next().filter(|_| settings.dialect == Dialect::Coyote)
    {
        return Err(network.unusable(
            node,
            "an RDMA card drops the packets of the Coyote that ACCL pins; use the transport roce, or set \
             dialect = \"standard\" under [rdma] if this FPGA's bitstream has another network stack",
        ));
    }
    rdma::listen(network, || {
        Verbs::open(network, settings).map_err(|reason| network.unusable(network.local, reason))
    })
}

struct Verbs {
    links: Vec<Option<Link>>,
    device: Arc<Device>,
    shared: Arc<Shared>,
    /// Where the library's buffers come from.
    arena: Arc<Arena>,
    has_fpga: bool,
}

impl Verbs {
    fn open(network: &Network, settings: &Settings) -> Result<Self, String> {
        let (context, gid) = choice::open(settings, network.address().ip())?;
        tracing::debug!("rank {} uses {gid}", network.local);
        let partition = choice::partition(&context.partition_keys(gid.port), settings.partition_key)?;
        let build = || {
            let device = Device::new(context, gid, partition, settings, 2 * DEPTH * network.members.len())?;
            let (memory, mut links) = (Arena::new()?, Vec::new());
            for (node, member) in network.members.iter().enumerate() {
                let message = if member.kind == RankKind::Fpga {
                    WORD + network.members[network.local].max_segment_size
                } else {
                    0
                };
                let slot = message.next_multiple_of(WORD).max(MAX_SEND);
                let link = || Link::new((&device, &memory), (node, member.kind), slot, settings.window_size);
                links.push((node != network.local).then(link).transpose()?);
            }
            let shared = Arc::new(Shared::new(device.clone()));
            let has_fpga = network.others(RankKind::Fpga).next().is_some();
            Ok(Self { links, device, arena: Arena::with_registrar(Some(shared.clone()))?, shared, has_fpga })
        };
        let verbs = build().map_err(|error| shortage("the links' queues and buffers", error).to_string())?;
        for link in network.others(RankKind::Fpga).filter_map(|node| verbs.links[node].as_ref()) {
            check_fpga_key(link.own.rkey)?;
        }
        Ok(verbs)
    }

    #[inline]
    fn link(&mut self, node: Node) -> Result<&mut Link, LinkError> {
        self.links.get_mut(node).and_then(Option::as_mut).ok_or_else(|| no_link(node))
    }

    /// The link to `node`, after a look at the device if it had nothing to offer.
    #[inline]
    fn filled(&mut self, node: Node) -> Result<&mut Link, LinkError> {
        if !self.link(node)?.inbound.ready() {
            self.poll();
        }
        self.link(node)
    }

    /// Hands every completion to its link, and says whether there were any.
    #[inline]
    fn poll(&mut self) -> bool {
        let mut any = false;
        loop {
            let polled = self.device.poll(|completion| {
                if let Some(Some(link)) = self.links.get_mut((completion.id & !RECEIVE) as Node) {
                    link.complete(completion);
                }
            });
            match polled {
                Ok(true) => any = true,
                Ok(false) => return any,
                Err(error) => {
                    self.end_all(link_error(error));
                    return any;
                }
            }
        }
    }

    fn end_all(&mut self, cause: LinkError) {
        self.links.iter_mut().flatten().for_each(|link| link.end(cause.clone()));
    }
}

impl Links for Verbs {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], hint: Hint) -> Result<Taken, LinkError> {
        let lkey = self.shared.lkey(payload);
        let first = self.link(to)?.send(header, payload, hint, lkey)?;
        if first == Taken::All {
            return Ok(first);
        }
        self.poll();
        let second = self.link(to)?.send(header, payload, hint, lkey)?;
        Ok(if second == Taken::Nothing { first } else { second })
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        if self.link(to)?.flush() == Ok(true) {
            return Ok(true);
        }
        self.poll();
        self.link(to)?.flush()
    }

    fn recall(&mut self, to: Node) {
        self.poll();
        self.link(to).into_iter().for_each(Link::recall);
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        self.filled(from).and_then(|link| link.inbound.header(&link.queues))
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        self.filled(from)?.inbound.payload()
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.link(from).map(|link| link.inbound.consume(&link.queues, len))
    }

    fn read(&mut self, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        self.filled(from).and_then(|link| link.inbound.read(&link.queues, into))
    }
}

impl Connections for Verbs {
    const IS_CARD: bool = true;

    fn describe(&mut self, node: Node) -> QueuePair {
        self.links[node].as_ref().expect("every other rank has a link").own
    }

    fn join(&mut self, node: Node, theirs: &QueuePair) -> Result<(), String> {
        self.link(node).map_err(|error| error.to_string())?.connect(theirs)
    }

    fn progress(&mut self) {
        self.poll();
        self.links.iter_mut().flatten().for_each(|link| link.inbound.relieve(&link.queues));
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        if let Err(error) = self.device.arm() {
            self.end_all(link_error(error));
        }
        watch.readable(&self.device.events);
        // What completed before the device was armed raises no event, and may be another sleeper's.
        if self.poll() {
            watch.at_most(Duration::ZERO);
        }
        for (node, link) in self.links.iter_mut().enumerate() {
            let Some(link) = link else { continue };
            if std::mem::take(&mut link.freed) || (reading(node) && link.inbound.ready()) {
                watch.at_most(Duration::ZERO);
            }
        }
    }

    fn end(&mut self, node: Node, cause: LinkError) {
        self.link(node).into_iter().for_each(|link| link.end(cause.clone()));
    }

    fn wind_down(&mut self, node: Node) -> bool {
        self.link(node).map_or(true, Link::wind_down)
    }

    fn is_settled(&mut self, node: Node) -> bool {
        self.link(node).map_or(true, |link| link.is_settled())
    }

    /// A card makes a CPU rank wait for a receive buffer, but an FPGA may not understand that.
    fn lossy(&self) -> bool {
        self.has_fpga
    }

    fn arena(&self) -> Option<Arc<Arena>> {
        Some(self.arena.clone())
    }
}

/// An FPGA keeps 16 bits of a key (Q6), and the card, which chooses it, would refuse every write.
fn check_fpga_key(rkey: u32) -> Result<(), String> {
    u16::try_from(rkey).map(drop).map_err(|_| {
        format!("the card gave this rank's memory the key {rkey:#x}, but an FPGA keeps only 16 bits; use the transport roce")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_fpga_is_given_no_key_of_over_16_bits() {
        assert_eq!(check_fpga_key(0xffff), Ok(()));
        assert!(check_fpga_key(0x1_0000).unwrap_err().contains("0x10000"));
    }
}
