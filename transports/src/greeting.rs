//! What CPU ranks tell each other before any message, since an address need not name a rank (T7, D8).

use accl_protocol::Node;
use accl_protocol::header::WORD;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Network;

const MAGIC: [u8; 16] = *b"accl-peer link 1";

/// One word that names both ends of a link.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Greeting {
    magic: [u8; 16],
    size: U32,
    from: U32,
    to: U32,
    /// Over UDP, the largest datagram that the sender's route takes. Otherwise zero.
    datagram: U32,
    reserved: [u8; 32],
}

impl Greeting {
    /// This rank's greeting to `to`.
    pub(crate) fn encode(network: &Network, to: Node) -> [u8; WORD] {
        Self::encode_with_datagram(network, to, 0)
    }

    /// The same from a rank that can exchange datagrams of `datagram` bytes with it (D8).
    pub(crate) fn encode_with_datagram(network: &Network, to: Node, datagram: usize) -> [u8; WORD] {
        let [size, from, to, datagram] =
            [network.members.len(), network.local, to, datagram].map(|value| U32::new(value as u32));
        zerocopy::transmute!(Self { magic: MAGIC, size, from, to, datagram, reserved: [0; 32] })
    }

    /// Reads a greeting, if `bytes` are one.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        Self::read_from_bytes(bytes).ok().filter(|greeting| greeting.magic == MAGIC)
    }

    /// The rank that the sender says it is.
    pub fn sender(&self) -> Node {
        self.from.get() as Node
    }

    /// The rank that the sender means to reach.
    pub fn receiver(&self) -> Node {
        self.to.get() as Node
    }

    /// The ranks in the sender's cluster.
    pub fn size(&self) -> usize {
        self.size.get() as usize
    }

    /// The largest datagram that the sender takes, if it has said.
    pub(crate) fn datagram(&self) -> Option<usize> {
        Some(self.datagram.get() as usize).filter(|&size| size > 0)
    }

    /// Checks that the sender is `node` of the same cluster, and says how it differs otherwise.
    pub(crate) fn check(&self, network: &Network, node: Node) -> Result<(), String> {
        let (size, ours) = (self.size(), network.members.len());
        let (from, to, local) = (self.sender(), self.receiver(), network.local);
        let difference = if size != ours {
            format!("its cluster file has {size} ranks and this rank's has {ours}")
        } else if from != node {
            format!("it calls itself rank {from}")
        } else if to != local {
            format!("it takes this rank for rank {to}, not rank {local}")
        } else {
            return Ok(());
        };
        Err(format!("{difference}; give every rank the same cluster file"))
    }
}
