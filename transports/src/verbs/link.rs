//! One queue pair with its memory.

use std::io;
use std::sync::Arc;

use accl_protocol::Node;
use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{Hint, LinkError, Taken};
use accl_protocol::settings::RankKind;

use super::DEPTH;
use super::ffi::{Completion, Device, Queues, ReceiveBuffers, RemoteMemory, SendBuffers};
use super::inbound::Inbound;
use super::outbound::{Loan, Outbound, SLOTS};
use super::windows::BASE;
use crate::rdma::{Peer, QueuePair, ROCE_PORT};
use crate::route::link_error;
use crate::shm::Arena;

/// The bit of a request's id that marks a receive. The other bits hold the node.
pub(super) const RECEIVE: u64 = 1 << 32;

pub(super) struct Link {
    /// First, so that the device lets go of the memory before that is freed.
    pub queues: Queues,
    pub inbound: Inbound,
    pub own: QueuePair,
    /// Whether a send or flush that fell short may now get further.
    pub freed: bool,
    held: bool,
    outbound: Outbound,
    /// Its end is a placeholder until [`connect`](Self::connect).
    peer: Peer,
}

impl Link {
    /// A link to `node` whose SENDs have at most `slot` bytes, and which can write to `writable` bytes.
    pub fn new(
        (device, arena): (&Arc<Device>, &Arc<Arena>),
        (node, kind): (Node, RankKind),
        slot: usize,
        writable: usize,
    ) -> io::Result<Self> {
        let outbound = Outbound::new(node as u64, SendBuffers::new(device, arena, SLOTS * slot)?);
        let window = RemoteMemory::new(device, arena, writable, BASE)?;
        let (mut queues, gid) = (Queues::new(device, DEPTH)?, &device.gid);
        let slots = ReceiveBuffers::new(&mut queues, arena, node as u64 | RECEIVE, DEPTH, slot)?;
        let own = QueuePair {
            writable: [BASE, BASE + writable as u64],
            mtu: gid.mtu,
            lid: gid.lid,
            partition_key: device.partition.key,
            ..QueuePair::new(gid.address, queues.number(), window.rkey())
        };
        let inbound = Inbound::new(kind, slots, window);
        Ok(Self { queues, inbound, own, freed: false, held: false, outbound, peer: Peer { kind, end: own } })
    }

    pub fn connect(&mut self, theirs: &QueuePair) -> Result<(), String> {
        self.own.check_partition(theirs)?;
        if theirs.udp_port != ROCE_PORT {
            return Err(format!("it is not at UDP port {ROCE_PORT}, the only one that a card sends to"));
        } else if self.peer.kind == RankKind::Fpga && self.own.mtu < theirs.mtu {
            return Err(format!(
                "the card's port has RDMA MTU {}, and an FPGA needs 4096; raise the MTU",
                self.own.mtu
            ));
        }
        self.peer.end = *theirs;
        let connected = self.queues.connect(&self.own, theirs);
        connected
            .map_err(|error| format!("the card cannot reach it: {error}; check both ranks' GIDs and routes"))
    }

    /// Takes what it can of a message. `lkey` is that of a shared buffer that holds the payload.
    pub fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        hint: Hint,
        lkey: Option<u32>,
    ) -> Result<Taken, LinkError> {
        self.check()?;
        let (mut header, fpga) = (*header, self.peer.kind == RankKind::Fpga);
        if header.kind == Kind::Offer && hint.window.len > 0 {
            // A CPU rank that is offered another address sends its write as a message (Q15).
            header.address = match self.inbound.windows.place(header.address, hint.window) {
                None if fpga => return Err(too_small("window_size", hint.window.len)),
                address => address.unwrap_or(header.address),
            };
        }
        let operation = self.peer.operation(&header, payload)?;
        let whole = fpga && operation.address.is_none();
        if whole && operation.len() > self.outbound.slot_size() {
            return Err(too_small("max_segment_size", payload.len()));
        }
        let loan = lkey.filter(|_| !whole).map(|lkey| Loan { lkey, stable: hint.stable });
        let taken = self.outbound.take((&self.queues, &self.peer), &operation, loan).map_err(link_error)?;
        self.held |= taken != Taken::All;
        Ok(taken)
    }

    /// Posts what was taken. The device then needs nothing more, unless it reads the caller's buffer.
    pub fn flush(&mut self) -> Result<bool, LinkError> {
        self.outbound.flush(&self.queues).map_err(link_error)?;
        self.held |= self.outbound.is_lending();
        if self.outbound.is_lending() { self.check().map(|()| false) } else { Ok(true) }
    }

    /// Stops the device from reading the caller's buffers, which ends the link.
    pub fn recall(&mut self) {
        if self.outbound.is_lending() {
            let halted = self.queues.halt().map_err(link_error);
            self.end(
                halted.err().unwrap_or(LinkError::System("a call failed while sending on this link".into())),
            );
        }
    }

    pub fn complete(&mut self, Completion { outcome, .. }: Completion) {
        match outcome {
            _ if self.inbound.ending.is_some() => {}
            Err(status) => self.end(LinkError::System(format!("the RDMA device reports: {status}"))),
            Ok(Some(received)) => self.inbound.complete(received).unwrap_or_else(|cause| self.end(cause)),
            Ok(None) => {
                self.outbound.complete();
                self.freed |= std::mem::take(&mut self.held);
            }
        }
    }

    /// Ends both directions. The first cause stands.
    pub fn end(&mut self, cause: LinkError) {
        self.inbound.ending.get_or_insert(cause);
        self.freed |= std::mem::take(&mut self.held);
    }

    pub fn wind_down(&mut self) -> bool {
        self.inbound.discard(&self.queues);
        self.check().and_then(|()| self.flush()).is_err() || self.outbound.is_settled()
    }

    pub fn is_settled(&self) -> bool {
        self.outbound.is_settled()
    }

    fn check(&self) -> Result<(), LinkError> {
        self.inbound.ending.clone().map_or(Ok(()), Err)
    }
}

fn too_small(key: &str, bytes: usize) -> LinkError {
    LinkError::System(format!("{bytes} bytes do not fit this rank's registered memory; raise its {key}"))
}
