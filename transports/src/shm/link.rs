//! The links to the other ranks of this host.
//!
//! Each rank has a [`Segment`] with all that it sends. A neighbour's socket carries a byte to end a sleep,
//! and ends when its process does.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use super::Arena;
use super::arena::MIN_LOAN;
use super::copier::Copier;
use super::fork::{self, Lendable};
use super::inbound::Inbound;
use super::meet::Neighbour;
use super::memory::Atomics;
use super::segment::{self, Alarm, SLOTS, Segment};
use super::slot::{self, INLINE, Run};
use super::socket::{EVENTS, PollSet, Socket};
use crate::{Transport, Watch};

pub struct Shm {
    segment: Segment,
    lendable: Lendable,
    /// By node.
    peers: Vec<Option<Box<Peer>>>,
    /// The neighbours' nodes.
    nodes: Vec<Node>,
    /// Those of the neighbours that have not gone.
    sockets: PollSet,
    /// The edition, address and length of the last run that was pooled, and where it is.
    last: ((Option<NonZeroU64>, usize, usize), usize),
    /// Whether a ring has changed since the last fence.
    unfenced: bool,
    /// A neighbour that had gone when it was sent a message.
    undelivered: Option<Node>,
}

struct Peer {
    /// Its place among the host's ranks.
    seat: usize,
    alarm: Atomics<Alarm>,
    inbound: Inbound,
    socket: Socket,
    gone: bool,

    /// Slots published to it, and those of them known to be released.
    published: u64,
    released: u64,
    /// Payload bytes published of the message under way.
    sent: usize,
    /// The count of slots that ends with the last loan.
    lent: u64,
    /// The count of released slots at which a send or flush last fell short.
    stalled: Option<u64>,
    /// For payloads to it alone, and for those that others get too.
    copiers: [Copier; 2],
}

impl Shm {
    /// `seats` lists the host's ranks in order, this one included.
    pub fn new(
        (local, size): (Node, usize),
        seats: &[Node],
        segment: Segment,
        neighbours: Vec<Neighbour>,
    ) -> io::Result<Self> {
        let seat_of = |node| seats.partition_point(|&other| other < node);
        let mut peers: Vec<_> = (0..size).map(|_| None).collect();
        let sockets = PollSet::new()?;
        for Neighbour { node, socket, file } in neighbours {
            let (alarm, ring) = segment::map_neighbour(&file, seat_of(local))?;
            sockets.add(&socket, node)?;
            peers[node] = Some(Box::new(Peer {
                seat: seat_of(node),
                alarm,
                inbound: Inbound::new(ring, file, seats.len() - 1),
                socket,
                gone: false,
                published: 0,
                released: 0,
                sent: 0,
                lent: 0,
                stalled: None,
                copiers: Default::default(),
            }));
        }
        Ok(Self {
            segment,
            lendable: Lendable::default(),
            peers,
            nodes: seats.iter().copied().filter(|&node| node != local).collect(),
            sockets,
            last: Default::default(),
            unfenced: false,
            undelivered: None,
        })
    }

    /// Learns how many slots `node` has released. That costs a cache miss, so it is put off.
    #[inline]
    fn refresh(&mut self, node: Node) -> &mut Peer {
        let peer = peer(&mut self.peers, node);
        peer.released = self.segment.rings.all()[peer.seat].released();
        self.segment.pool.released(peer.seat, peer.released);
        peer
    }

    /// Puts the start of `bytes` where `to` can read it.
    #[inline(always)]
    fn stage(&mut self, to: Node, bytes: &[u8], whole: bool, hint: Hint) -> io::Result<(Run, usize)> {
        if whole && bytes.len() <= INLINE {
            return Ok((Run::inline(bytes), bytes.len()));
        }
        if hint.stable
            && bytes.len() >= MIN_LOAN
            && let Some(offset) = self.lendable.offset_of(&self.segment.file, bytes)
        {
            let peer = peer(&mut self.peers, to);
            peer.lent = peer.published + 1;
            return Ok((Run::Lent { offset, len: bytes.len() }, bytes.len()));
        }
        let len = bytes.len().min(self.segment.pool.block());
        let identity = (hint.edition, bytes.as_ptr().addr(), len);
        if hint.edition.is_none() || self.last.0 != identity {
            if !self.segment.pool.fits(len) {
                self.reclaim();
                self.segment.pool.open_block()?;
            }
            let (offset, vacant) = self.segment.pool.take(len);
            self.last = (identity, offset);
            peer(&mut self.peers, to).copiers[usize::from(hint.edition.is_some())]
                .copy(vacant, &bytes[..len]);
        }
        let peer = peer(&mut self.peers, to);
        self.segment.pool.hand_to(peer.seat, peer.published + 1);
        Ok((Run::Pooled { offset: self.last.1, len }, len))
    }

    /// Frees the blocks that have been read, which are still in the cache.
    fn reclaim(&mut self) {
        for index in 0..self.nodes.len() {
            if self.segment.pool.is_holder(peer(&mut self.peers, self.nodes[index]).seat) {
                self.refresh(self.nodes[index]);
            }
        }
    }

    /// Whether `node` has gone without getting a message of the program's.
    fn has_missed(&mut self, node: Node) -> bool {
        let &mut Peer { seat, gone, released, published, .. } = self.refresh(node);
        let ring = &self.segment.rings.all()[seat];
        let mut slots = (released.max(ring.arrived())..published).filter_map(|number| ring.peek(number));
        gone && slots.any(|word| {
            slot::header(word).is_ok_and(|header| !matches!(header.kind, Kind::Notice | Kind::Offer))
        })
    }
}

impl Links for Shm {
    #[inline]
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], hint: Hint) -> Result<Taken, LinkError> {
        let mut taken = Taken::Nothing;
        loop {
            let full = |shm: &mut Self| {
                let peer = peer(&mut shm.peers, to);
                peer.published >= peer.released + SLOTS as u64 || !shm.segment.pool.has_room(peer.seat)
            };
            if peer(&mut self.peers, to).gone {
                return Err(LinkError::Closed);
            } else if full(self) {
                let released = self.refresh(to).released;
                if full(self) {
                    peer(&mut self.peers, to).stalled = Some(released);
                    return Ok(taken);
                }
            }
            let sent = peer(&mut self.peers, to).sent;
            let (run, len) = self.stage(to, &payload[sent..], sent == 0, hint).map_err(limit)?;
            let peer = peer(&mut self.peers, to);
            let ring = &self.segment.rings.all()[peer.seat];
            slot::encode(header, run, |words| ring.publish(peer.published, words));
            peer.published += 1;
            peer.stalled = None;
            self.unfenced = true;
            taken = Taken::Part;
            peer.sent = if sent + len == payload.len() { 0 } else { sent + len };
            if peer.sent == 0 {
                return Ok(Taken::All);
            }
        }
    }

    #[inline]
    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        if std::mem::take(&mut self.unfenced) {
            Alarm::prepare();
        }
        let peer = peer(&mut self.peers, to);
        peer.wake();
        if peer.released >= peer.lent {
            return Ok(true);
        }
        let peer = self.refresh(to);
        let returned = peer.released >= peer.lent;
        if !returned {
            peer.stalled = Some(peer.released);
        }
        if returned || !peer.gone { Ok(returned) } else { Err(LinkError::Closed) }
    }

    fn recall(&mut self, to: Node) {
        let peer = self.refresh(to);
        let (seat, gone, outstanding) = (peer.seat, peer.gone, peer.released..std::mem::take(&mut peer.lent));
        if outstanding.is_empty() || gone {
            return;
        }
        let ring = &self.segment.rings.all()[seat];
        ring.recall(outstanding.end);
        for run in outstanding.filter_map(|number| ring.peek(number)).map(slot::run) {
            if let Run::Lent { offset, .. } = run {
                fork::detach(&self.segment.file, offset);
            }
        }
    }

    #[inline]
    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        let peer = peer(&mut self.peers, from);
        let Some(header) = peer.inbound.header()? else {
            return if peer.gone { Err(LinkError::Closed) } else { Ok(None) };
        };
        if header.payload_len() == 0 {
            Alarm::prepare();
            self.unfenced = false;
            peer.wake();
        }
        Ok(Some(header))
    }

    #[inline]
    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        let peer = peer(&mut self.peers, from);
        match peer.inbound.payload()? {
            Some(bytes) => Ok(bytes),
            None if peer.gone => Err(LinkError::Closed),
            None => Ok(&[]),
        }
    }

    #[inline]
    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        let peer = peer(&mut self.peers, from);
        if peer.inbound.consume(len)? {
            Alarm::prepare();
            self.unfenced = false;
            peer.wake();
        }
        Ok(())
    }
}

impl Transport for Shm {
    fn progress(&mut self) {
        for _ in 0..self.nodes.len().div_ceil(EVENTS) {
            let ready = self.sockets.ready();
            for &(node, closed) in &ready {
                let peer = peer(&mut self.peers, node);
                if closed
                    || matches!(rustix::net::recv(&peer.socket, &mut [0; 64], RecvFlags::empty()), Ok((0, _)))
                {
                    peer.gone = true;
                    self.sockets.remove(&peer.socket);
                }
            }
            if ready.len() < EVENTS {
                break;
            }
        }
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        self.segment.alarm.arm();
        for index in 0..self.nodes.len() {
            let node = self.nodes[index];
            let peer = self.refresh(node);
            let freed = peer.stalled.take_if(|released| *released != peer.released || peer.gone).is_some();
            if freed || (reading(node) && (peer.gone || peer.inbound.is_ready())) {
                watch.at_most(Duration::ZERO);
            }
        }
        self.sockets.watch(watch);
    }

    fn arena(&self) -> Option<Arc<Arena>> {
        Some(self.segment.arena.clone())
    }

    fn close(&mut self, _: Duration) {
        self.progress();
        for index in 0..self.nodes.len() {
            let node = self.nodes[index];
            if self.undelivered.is_none() && self.has_missed(node) {
                self.undelivered = Some(node);
            }
            self.recall(node);
            let peer = peer(&mut self.peers, node);
            peer.inbound.close();
            // What was sent stays readable, since each neighbour holds this rank's file.
            let _ = rustix::net::shutdown(&peer.socket, Shutdown::Both);
            self.sockets.remove(&peer.socket);
            peer.gone = true;
        }
    }

    fn undelivered(&self) -> Option<(Node, LinkError)> {
        self.undelivered.map(|node| (node, LinkError::Closed))
    }
}

impl Peer {
    /// Ends its sleep. [`Alarm::prepare`] must have followed the last change to a ring.
    #[inline]
    fn wake(&self) {
        if self.alarm.disarm() {
            // A full socket wakes it as well, and a closed one is noticed by `progress`.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
        }
    }
}

#[inline]
fn peer(peers: &mut [Option<Box<Peer>>], node: Node) -> &mut Peer {
    peers[node].as_mut().expect("only neighbours are reached through shared memory")
}

#[cold]
fn limit(error: io::Error) -> LinkError {
    LinkError::Limit(error.to_string())
}
