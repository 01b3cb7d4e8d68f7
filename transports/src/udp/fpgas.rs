//! The socket that all FPGAs send to, and the links behind it (D1, D5).

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::WORD;
use accl_protocol::links::LinkError;

use super::HEADERS_V4;
use super::paced::Paced;
use super::port::Port;
use super::reassembly::Reassembly;
use crate::arp::{self, Neighbour};
use crate::dropped::Dropped;
use crate::inbox::Inbox;
use crate::packets::MAX_PACKET;
use crate::route::link_error;
use crate::sys::{self, ARRIVALS, Arrival};
use crate::{Network, Symptom, Watch};

/// The most reads in one call, so that a flood cannot hold the caller.
const READS: usize = 64;

/// How often the ARP table is read while a card has given no sign of life, and how many looks share one request.
const LOOK: Duration = Duration::from_millis(50);
const LOOKS_PER_REQUEST: u32 = 10;

pub(super) struct Fpgas {
    pub links: Vec<FpgaLink>,
    port: Port,
    own: IpAddr,
    /// The link that was last awaited, into whose inbox datagrams are read, and what the last read gave.
    target: usize,
    arrivals: Vec<Arrival>,
    /// When the ARP table is next read, and how often it has been.
    next_look: Instant,
    looks: u32,
    pub dropped: Dropped,
}

pub(super) struct FpgaLink {
    pub sender: Paced,
    node: Node,
    address: SocketAddr,
    receiver: Reassembly,
    /// The most bytes in a datagram that this host takes from it.
    room: usize,
    /// Whether the card was up before this rank had its port.
    was_first: bool,
}

impl Fpgas {
    pub fn new(port: Port, own: IpAddr) -> io::Result<Self> {
        // A card's datagrams have no checksum, so Linux never joins them. This makes that hold for any sender.
        sys::set_option(&*port.socket, libc::SOL_UDP, libc::UDP_GRO, 0)?;
        sys::set_option(&*port.socket, libc::SOL_SOCKET, libc::SO_RXQ_OVFL, 1)?;
        Ok(Self {
            links: Vec::new(),
            port,
            own,
            target: 0,
            arrivals: Vec::with_capacity(ARRIVALS),
            next_look: Instant::now(),
            looks: 0,
            dropped: Dropped::default(),
        })
    }

    /// Adds a link to `node`, over a route whose datagrams hold `room` bytes, and returns its index.
    pub fn add(&mut self, network: &Network, node: Node, room: usize) -> usize {
        let address = network.members[node].address;
        self.links.push(FpgaLink {
            sender: Paced::new(network, node, self.port.clone(), room),
            node,
            address,
            receiver: Reassembly::new(network.needed_mtu(HEADERS_V4, WORD)),
            room,
            was_first: matches!(Neighbour::look_up(self.own, address.ip()), Ok(Neighbour::Present)),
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
        self.target = index;
        for _ in 0..READS {
            if self.inbox(index).ready() || !self.receive() {
                break;
            }
        }
        self.inbox(index)
    }

    /// Moves what the socket holds to the links, and looks for the cards that have not shown themselves.
    pub fn progress(&mut self) {
        let emptied = (0..READS).any(|_| !self.receive());
        // A drop that nothing follows shows in no datagram's count.
        if emptied && !self.links.is_empty() {
            note_drops(&mut self.links, sys::drops(&*self.port.socket).unwrap_or_default());
        }
        if self.awaits_sign() && self.next_look <= Instant::now() {
            self.look_for_cards();
        }
    }

    pub fn watch(&self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        watch.readable(&self.port.socket);
        self.links.iter().for_each(|link| link.sender.watch(watch));
        if self.awaits_sign() {
            watch.at_most(self.next_look.saturating_duration_since(Instant::now()));
        }
        let mut awaited = self.links.iter().filter(|link| reading(link.node)).peekable();
        // A drop raises no event, and is work for `progress`.
        if awaited.peek().is_some()
            && (awaited.any(|link| link.receiver.inbox.ready())
                || sys::drops(&*self.port.socket).is_ok_and(|drops| drops > 0))
        {
            watch.at_most(Duration::ZERO);
        }
    }

    /// What may have stopped the card of link `index`, the likeliest first.
    pub fn diagnose(&self, index: usize) -> Vec<Symptom> {
        let FpgaLink { sender, address, receiver, room, was_first, .. } = &self.links[index];
        let mut symptoms = Vec::from_iter(arp::symptom(self.own, address.ip()));
        if sender.is_settling() && symptoms.is_empty() {
            symptoms.push(sender.settle.holding());
        }
        if receiver.is_within_message() {
            symptoms.push(Symptom::Cause(
                "has stopped in the middle of a message, whose last datagrams were lost".into(),
            ));
        }
        if receiver.largest == 0 && *was_first {
            symptoms.push(Symptom::Hint(
                "was up before this rank started, and what it sent until then is lost; start CPU ranks first"
                    .into(),
            ));
        }
        symptoms.extend(receiver.narrow_route().map(Symptom::Hint));
        if receiver.largest == 0 && sender.has_sent {
            symptoms.push(sender.settle.too_short());
        }
        if *room < MAX_PACKET {
            symptoms.push(Symptom::Hint(format!(
                "is on a route of MTU {}, which drops its datagrams if its host gives this rank a larger \
                 max_segment_size than the cluster file does",
                room + HEADERS_V4
            )));
        }
        symptoms
    }

    fn awaits_sign(&self) -> bool {
        self.links.iter().any(|link| link.sender.settle.awaits_sign())
    }

    /// A card shows itself by ARP, and the kernel drops what waits for that too long (N4).
    fn look_for_cards(&mut self) {
        for link in self.links.iter_mut().filter(|link| link.sender.settle.awaits_sign()) {
            let card = link.address.ip();
            match Neighbour::look_up(self.own, card) {
                Ok(Neighbour::Present | Neighbour::NotOnLink) => link.sender.settle.sign_of_life(),
                // A request that cannot be sent shows as a card that does not answer.
                Ok(_) if self.looks.is_multiple_of(LOOKS_PER_REQUEST) => _ = arp::solicit(self.own, card),
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!(
                        "cannot read the ARP table, so rank {} is taken to be up: {error}",
                        link.node
                    );
                    link.sender.settle.sign_of_life();
                }
            }
        }
        self.looks = self.looks.wrapping_add(1);
        self.next_look = Instant::now() + LOOK;
    }

    /// Reads one batch of datagrams. Full ones for the target's link land where they belong. False if there was nothing.
    fn receive(&mut self) -> bool {
        let Self { links, target, arrivals, dropped, .. } = self;
        let slots = sys::slots_after(arrivals);
        // With no FPGA, only the sources and sizes matter.
        let (room, slot) = match links.get_mut(*target) {
            Some(link) => (link.receiver.inbox.spare(slots * MAX_PACKET), MAX_PACKET),
            None => (&mut [0; ARRIVALS][..], 1),
        };
        match sys::receive_many(&*self.port.socket, room.chunks_mut(slot), arrivals) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(error) => {
                end_all(links, &link_error(error));
                return false;
            }
        }
        // Where the next slot lies in what is then the spare room of the target's inbox.
        let mut at = 0;
        for &Arrival { len, source, drops, .. } in &*arrivals {
            note_drops(links, drops);
            let bytes = at..at + len.min(MAX_PACKET);
            at += MAX_PACKET;
            let Some(index) = links.iter().position(|link| Some(link.address) == source) else {
                // An empty one is a CPU rank's knock (D11).
                if let Some(source) = source.filter(|_| len > 0) {
                    dropped.log(format_args!("a datagram from {source}, which is no rank"));
                }
                continue;
            };
            if let Ok([from, to]) = links.get_disjoint_mut([*target, index]) {
                to.receiver.inbox.spare(bytes.len()).copy_from_slice(&from.receiver.inbox.unfilled()[bytes]);
                to.receiver.admit(len);
            } else {
                let receiver = &mut links[index].receiver;
                if bytes.start > 0 {
                    receiver.inbox.unfilled().copy_within(bytes, 0);
                }
                let held = receiver.inbox.held();
                receiver.admit(len);
                at -= receiver.inbox.held() - held;
            }
            links[index].sender.settle.end();
        }
        true
    }
}

/// The kernel does not say whose datagrams it dropped, so no link can be trusted afterwards.
#[inline]
fn note_drops(links: &mut [FpgaLink], drops: u32) {
    if drops > 0 {
        let cause = format!(
            "this rank's socket dropped {drops} datagrams; if its buffer was full, raise net.core.rmem_max"
        );
        end_all(links, &LinkError::Lost(cause));
    }
}

fn end_all(links: &mut [FpgaLink], cause: &LinkError) {
    links.iter_mut().for_each(|link| link.receiver.inbox.end(cause.clone()));
}
