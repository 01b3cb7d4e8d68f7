//! The socket that all FPGAs send to, and the links behind it (D1, D5).

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::links::LinkError;

use super::paced::Paced;
use super::port::{Port, READ};
use super::reassembly::Reassembly;
use crate::dropped::Dropped;
use crate::inbox::Inbox;
use crate::route::link_error;
use crate::sys::{self, Arrival};
use crate::{Network, Watch};

/// The most reads in one call, so that a flood cannot hold the caller.
const READS: usize = 256;

pub(super) struct Fpgas {
    pub links: Vec<FpgaLink>,
    port: Port,
    scratch: Vec<u8>,
    pub dropped: Dropped,
}

pub(super) struct FpgaLink {
    pub sender: Paced,
    node: Node,
    address: SocketAddr,
    receiver: Reassembly,
}

impl Fpgas {
    pub fn new(port: Port) -> Self {
        Self { links: Vec::new(), port, scratch: vec![0; READ], dropped: Dropped::default() }
    }

    /// Adds a link to `node`, over a route whose datagrams hold `room` bytes, and returns its index.
    pub fn add(&mut self, network: &Network, node: Node, room: usize) -> usize {
        let sender = Paced::new(network, node, self.port.clone(), room);
        self.links.push(FpgaLink {
            sender,
            node,
            address: network.members[node].address,
            receiver: Reassembly::new(),
        });
        self.links.len() - 1
    }

    #[inline]
    pub fn inbox(&mut self, index: usize) -> &mut Inbox {
        &mut self.links[index].receiver.inbox
    }

    /// Reads until link `index` has something for the caller, or the socket is empty.
    #[inline]
    pub fn fill(&mut self, index: usize) -> &mut Inbox {
        for _ in 0..READS {
            if self.inbox(index).ready() || !self.receive(Some(index)) {
                break;
            }
        }
        self.inbox(index)
    }

    /// Moves what the socket holds to the links.
    pub fn drain(&mut self) {
        let emptied = (0..READS).any(|_| !self.receive(None));
        // A drop that nothing follows shows in no datagram's count.
        if emptied && !self.links.is_empty() {
            self.note_drops(self.drops());
        }
    }

    pub fn watch(&self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        watch.readable(&self.port.socket);
        self.links.iter().for_each(|link| link.sender.watch(watch));
        let mut awaited = self.links.iter().filter(|link| reading(link.node)).peekable();
        // A drop raises no event, and is work for `drain`.
        if awaited.peek().is_some() && (awaited.any(|link| link.receiver.inbox.ready()) || self.drops() > 0) {
            watch.at_most(Duration::ZERO);
        }
    }

    fn drops(&self) -> u32 {
        sys::drops(&*self.port.socket).unwrap_or_default()
    }

    /// Reads once, straight into the inbox of the link that is `awaited`. False if there was nothing.
    fn receive(&mut self, awaited: Option<usize>) -> bool {
        let into = match awaited {
            Some(index) => self.links[index].receiver.inbox.spare(READ),
            None => &mut self.scratch,
        };
        let Arrival { len, segment, source, drops } = match sys::receive_datagrams(&*self.port.socket, into) {
            Ok(arrival) => arrival,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(error) => {
                self.end_all(&link_error(error));
                return false;
            }
        };
        self.note_drops(drops);
        let Some(index) = self.links.iter().position(|link| Some(link.address) == source) else {
            // An empty one is a CPU rank's knock (D11).
            if let Some(source) = source.filter(|_| len > 0) {
                self.dropped.log(format_args!("a datagram from {source}, which is no rank"));
            }
            return true;
        };
        if awaited != Some(index) {
            if let Some(other) = awaited {
                self.scratch[..len].copy_from_slice(self.links[other].receiver.inbox.unfilled(len));
            }
            self.links[index].receiver.inbox.spare(len).copy_from_slice(&self.scratch[..len]);
        }
        self.links[index].receiver.admit(len, segment);
        true
    }

    /// The kernel does not say whose datagrams it dropped, so no link can be trusted afterwards.
    fn note_drops(&mut self, drops: u32) {
        if drops > 0 {
            self.end_all(&LinkError::Lost(format!(
                "this rank's socket dropped {drops} datagrams; if its buffer was full, raise net.core.rmem_max"
            )));
        }
    }

    fn end_all(&mut self, cause: &LinkError) {
        self.links.iter_mut().for_each(|link| link.receiver.inbox.end(cause.clone()));
    }
}
