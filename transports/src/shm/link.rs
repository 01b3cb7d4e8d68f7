//! The links to the other ranks of this host.
//!
//! Each rank has a *segment* with all that it sends: its alarm, a ring to each neighbour, and its
//! pool. A neighbour's socket carries a byte to end a sleep, and ends when its process does.

use std::io::Read;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use rustix::event::{PollFd, PollFlags, Timespec};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::copier::Copier;
use super::meet::Neighbour;
use super::memory::Mapping;
use super::pool::{self, BLOCK, Pool};
use super::slot::{self, INLINE, Run};
use super::{Arena, ring};
use crate::{StartError, Transport, Watch};

/// How many runs may be on their way to one peer.
const SLOTS: usize = 64;

/// A payload shorter than this is copied even if it could be lent, since a loan must be waited for.
const MIN_LOAN: usize = 8192;

type Ring = ring::Ring<AtomicU64, SLOTS>;
type Alarm = ring::Alarm<AtomicU64>;

/// Where the ring to the rank in `seat` is. The pool comes after the last ring.
const fn ring_offset(seat: usize) -> usize {
    size_of::<Alarm>() + seat * size_of::<Ring>()
}

const fn pool_offset(seats: usize) -> usize {
    ring_offset(seats).next_multiple_of(4096)
}

/// Bytes in a segment, on a host with this many ranks.
pub const fn segment_len(seats: usize) -> usize {
    pool_offset(seats) + pool::blocks(seats - 1) * BLOCK
}

pub struct Shm {
    segment: Mapping,
    arena: Arc<Arena>,
    /// This rank's place among the host's ranks.
    seat: usize,
    /// By node.
    peers: Vec<Option<Box<Peer>>>,
    /// The neighbours' nodes.
    nodes: Vec<Node>,
    pool: Pool,
    pool_offset: usize,
    /// The edition, address and length of the last run that was pooled, and where it is.
    last: ((Option<NonZeroU64>, usize, usize), usize),
    /// Whether a ring has changed since the last fence.
    unfenced: bool,
}

struct Peer {
    seat: usize,
    segment: Mapping,
    arena: (OwnedFd, Option<Mapping>),
    socket: Arc<UnixStream>,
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

    /// Slots of its ring that this rank is finished with.
    finished: u64,
    /// Payload bytes to come of the current message.
    left: usize,
    /// The run in the slot being read, and how much of it has been used.
    run: Option<(Run, usize)>,
}

impl Shm {
    /// `seats` lists the host's ranks in order, this one included.
    pub fn new(
        (local, size): (Node, usize),
        seats: &[Node],
        (segment, arena): (Mapping, Arc<Arena>),
        neighbours: Vec<Neighbour>,
    ) -> Result<Self, StartError> {
        let seat_of = |node| seats.partition_point(|&other| other < node);
        let mut peers: Vec<_> = (0..size).map(|_| None).collect();
        for Neighbour { node, socket, files: [theirs, arena] } in neighbours {
            let theirs = Mapping::new(theirs.as_fd(), true)?;
            if theirs.len() != segment.len() {
                return Err(std::io::Error::other(format!(
                    "rank {node} counts another number of ranks on this host"
                ))
                .into());
            }
            peers[node] = Some(Box::new(Peer {
                seat: seat_of(node),
                segment: theirs,
                arena: (arena, None),
                socket,
                gone: false,
                published: 0,
                released: 0,
                sent: 0,
                lent: 0,
                stalled: None,
                copiers: Default::default(),
                finished: 0,
                left: 0,
                run: None,
            }));
        }
        Ok(Self {
            segment,
            arena,
            seat: seat_of(local),
            peers,
            nodes: seats.iter().copied().filter(|&node| node != local).collect(),
            pool: Pool::new(seats.len()),
            pool_offset: pool_offset(seats.len()),
            last: Default::default(),
            unfenced: false,
        })
    }

    /// Learns how many slots `node` has released. That costs a cache miss, so it is put off.
    #[inline]
    fn refresh(&mut self, node: Node) -> &mut Peer {
        let peer = peer(&mut self.peers, node);
        peer.released = self.segment.atomics::<Ring>(ring_offset(peer.seat)).released();
        self.pool.released(peer.seat, peer.released);
        peer
    }

    /// Puts the start of `bytes` where `to` can read it.
    #[inline(always)]
    fn stage(&mut self, to: Node, bytes: &[u8], whole: bool, hint: Hint) -> (Run, usize) {
        if whole && bytes.len() <= INLINE {
            return (Run::inline(bytes), bytes.len());
        }
        if let Some(offset) = self.arena.offset_of(bytes).filter(|_| hint.stable && bytes.len() >= MIN_LOAN) {
            let peer = peer(&mut self.peers, to);
            peer.lent = peer.published + 1;
            return (Run::Lent { offset, len: bytes.len() }, bytes.len());
        }
        let len = bytes.len().min(BLOCK);
        let identity = (hint.edition, bytes.as_ptr().addr(), len);
        if hint.edition.is_none() || self.last.0 != identity {
            if !self.pool.fits(len) {
                self.reclaim();
            }
            self.last = (identity, self.pool_offset + self.pool.take(len));
            let copier = &mut peer(&mut self.peers, to).copiers[usize::from(hint.edition.is_some())];
            copier.copy(self.segment.vacant(self.last.1, len), &bytes[..len]);
        }
        let peer = peer(&mut self.peers, to);
        self.pool.hand_to(peer.seat, peer.published + 1);
        (Run::Pooled { offset: self.last.1, len }, len)
    }

    /// Frees the blocks that have been read, which are still in the cache.
    fn reclaim(&mut self) {
        for index in 0..self.nodes.len() {
            if self.pool.is_holder(peer(&mut self.peers, self.nodes[index]).seat) {
                self.refresh(self.nodes[index]);
            }
        }
    }

    #[inline]
    fn wake(&mut self, node: Node) {
        if std::mem::take(&mut self.unfenced) {
            Alarm::prepare();
        }
        let peer = peer(&mut self.peers, node);
        if peer.segment.atomics::<Alarm>(0).disarm() {
            // A full socket wakes it as well, and a closed one is noticed by `progress`.
            let _ = rustix::net::send(&*peer.socket, &[0], rustix::net::SendFlags::NOSIGNAL);
        }
    }

    /// Gives back the slot that has been read.
    #[inline(always)]
    fn finish(&mut self, from: Node) {
        let peer = peer(&mut self.peers, from);
        (peer.run, peer.finished) = (None, peer.finished + 1);
        peer.ring(self.seat).release(peer.finished);
        self.unfenced = true;
        self.wake(from);
    }
}

impl Links for Shm {
    #[inline]
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], hint: Hint) -> Result<Taken, LinkError> {
        let mut taken = Taken::Nothing;
        loop {
            let full = |shm: &mut Self| {
                let peer = peer(&mut shm.peers, to);
                peer.published >= peer.released + SLOTS as u64 || !shm.pool.has_room(peer.seat)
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
            let (run, len) = self.stage(to, &payload[sent..], sent == 0, hint);
            let peer = peer(&mut self.peers, to);
            let ring = self.segment.atomics::<Ring>(ring_offset(peer.seat));
            slot::encode(header, run, |words| ring.publish(peer.published, words));
            (peer.published, peer.stalled, self.unfenced, taken) =
                (peer.published + 1, None, true, Taken::Part);
            peer.sent = if sent + len == payload.len() { 0 } else { sent + len };
            if peer.sent == 0 {
                return Ok(Taken::All);
            }
        }
    }

    #[inline]
    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        self.wake(to);
        let peer = peer(&mut self.peers, to);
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
        let (seat, outstanding) = (peer.seat, peer.released < std::mem::take(&mut peer.lent));
        if outstanding {
            self.segment.atomics::<Ring>(ring_offset(seat)).recall();
        }
    }

    #[inline]
    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        let peer = peer(&mut self.peers, from);
        let Some(word) = peer.ring(self.seat).peek(peer.finished) else {
            return peer.nothing().map(|()| None);
        };
        let (header, run) = (slot::header(&word)?, slot::run(word));
        peer.left = header.payload_len();
        if peer.left == 0 {
            self.finish(from);
        } else {
            peer.begin(run)?;
        }
        Ok(Some(header))
    }

    #[inline]
    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        let peer = peer(&mut self.peers, from);
        if peer.run.is_none() && peer.left > 0 {
            match peer.ring(self.seat).peek(peer.finished).map(slot::run) {
                Some(run) => peer.begin(run)?,
                None => peer.nothing()?,
            }
        }
        Ok(match (&peer.run, &peer.arena.1) {
            (Some((Run::Inline(words), used)), _) => &words.as_bytes()[*used..used + peer.left],
            (&Some((Run::Pooled { offset, len }, used)), _) => {
                peer.segment.handed_over(offset + used, len - used)
            }
            (&Some((Run::Lent { offset, len }, used)), Some(arena)) => {
                arena.handed_over(offset + used, len - used)
            }
            _ => &[],
        })
    }

    #[inline]
    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        let peer = peer(&mut self.peers, from);
        if matches!(peer.run, Some((Run::Lent { .. }, _))) && peer.ring(self.seat).recalled() {
            return Err(LinkError::Lost(
                "one of its calls failed while this rank could still read its buffer".into(),
            ));
        }
        peer.left -= len;
        let over = peer.run.as_mut().is_some_and(|(run, used)| {
            *used += len;
            peer.left == 0 || matches!(run, Run::Pooled { len, .. } | Run::Lent { len, .. } if len == used)
        });
        if over {
            self.finish(from);
        }
        Ok(())
    }
}

impl Transport for Shm {
    fn progress(&mut self) {
        let live = self.peers.iter().flatten().filter(|peer| !peer.gone);
        let mut fds: SmallVec<[_; 64]> = live.map(|peer| PollFd::new(&*peer.socket, PollFlags::IN)).collect();
        if !rustix::event::poll(&mut fds, Some(&Timespec::default())).is_ok_and(|ready| ready > 0) {
            return;
        }
        let ready: SmallVec<[bool; 64]> = fds.into_iter().map(|fd| !fd.revents().is_empty()).collect();
        let live = self.peers.iter_mut().flatten().filter(|peer| !peer.gone);
        for (peer, _) in live.zip(ready).filter(|(_, ready)| *ready) {
            peer.gone = match (&*peer.socket).read(&mut [0; 64]) {
                Ok(len) => len == 0,
                Err(error) => error.kind() == std::io::ErrorKind::ConnectionReset,
            };
        }
    }

    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        self.segment.atomics::<Alarm>(0).arm();
        for index in 0..self.nodes.len() {
            let (node, seat) = (self.nodes[index], self.seat);
            let peer = self.refresh(node);
            let freed = peer.stalled.take_if(|released| *released != peer.released || peer.gone).is_some();
            if freed || (reading(node) && (peer.gone || peer.ring(seat).peek(peer.finished).is_some())) {
                watch.at_most(Duration::ZERO);
            } else if !peer.gone {
                watch.readable(&peer.socket);
            }
        }
    }

    fn arena(&self) -> Option<Arc<Arena>> {
        Some(self.arena.clone())
    }

    fn close(&mut self, _: Duration) {
        for peer in self.peers.iter_mut().flatten() {
            // What was sent stays readable, since each neighbour has the segment mapped.
            let _ = peer.socket.shutdown(std::net::Shutdown::Both);
            peer.gone = true;
        }
    }
}

impl Peer {
    /// Its ring to the rank in `seat`.
    #[inline]
    fn ring(&self, seat: usize) -> &Ring {
        self.segment.atomics(ring_offset(seat))
    }

    /// What an empty ring means.
    #[inline]
    fn nothing(&self) -> Result<(), LinkError> {
        if self.gone { Err(LinkError::Closed) } else { Ok(()) }
    }

    /// Starts to read `run`, if it lies in the peer's memory and within the message.
    #[inline(always)]
    fn begin(&mut self, run: Run) -> Result<(), LinkError> {
        if let (Run::Lent { .. }, (file, mapping @ None)) = (run, &mut self.arena) {
            let unmapped = |error| LinkError::System(format!("its buffers could not be mapped: {error}"));
            *mapping = Some(Mapping::new(file.as_fd(), false).map_err(unmapped)?);
        }
        let within =
            |memory: &Mapping, offset, len| (1..=self.left).contains(&len) && memory.holds(offset, len);
        let sound = match run {
            Run::Inline(_) => self.left <= INLINE,
            Run::Pooled { offset, len } => within(&self.segment, offset, len),
            Run::Lent { offset, len } => {
                self.arena.1.as_ref().is_some_and(|arena| within(arena, offset, len))
            }
        };
        if !sound {
            return Err(LinkError::Malformed("a payload does not fit its memory and its message".into()));
        }
        self.run = Some((run, 0));
        Ok(())
    }
}

#[inline]
fn peer(peers: &mut [Option<Box<Peer>>], node: Node) -> &mut Peer {
    peers[node].as_mut().expect("only neighbours are reached through shared memory")
}
