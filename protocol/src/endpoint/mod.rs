//! One rank's end of all its links: what the communicators share.
//!
//! A step pulls the messages that it wants straight off a link. Whatever stands before them is
//! *held* until its own call comes.

mod freed;
mod held;
mod mail;
mod notices;
mod receive;
mod seek;
mod streams;

use std::ops::Range;

use freed::Freed;
pub(crate) use held::Want;
use held::{Held, Pool};
use mail::Mail;
pub use mail::{ANY_NODE, Envelope, Pattern, Posting};
use notices::Notices;
pub use notices::{MAX_NOTICE_BYTES, Notice};
pub(crate) use receive::Fragment;
pub use streams::{StreamChunk, Streams};

use crate::Node;
use crate::failure::Cause;
use crate::group::{Channel, communicator};
use crate::header::{Header, Kind};
use crate::journal::Journal;
use crate::links::{Hint, LinkError, Links, Taken};
use crate::settings::RankKind;

/// The most bytes that wait for calls or stream readers, over all links, unless a wait
/// [raises](Endpoint::raise_held_limit) that.
pub const MAX_HELD_BYTES: usize = 1 << 30;

/// The addresses that this rank offers. They are made up, and within the 48 bits that an FPGA keeps.
const ADDRESSES: Range<u64> = 1 << 32..1 << 47;

/// How many messages a journal keeps, unless its owner replaces it.
const JOURNAL: usize = 256;

/// The state of every link.
#[derive(Debug)]
pub struct Endpoint {
    /// The latest messages, notices apart.
    pub journal: Journal,
    local: Node,
    peers: Vec<Peer>,
    pool: Pool,
    streams: Streams,
    mail: Mail,
    freed: Freed,
    notices: Notices,
    next_address: u64,
    last_unique: u64,
    /// See [`take_news`](Self::take_news).
    news: bool,
    /// See [`bound_steps`](Self::bound_steps).
    steps_are_bounded: bool,
    /// The most bytes that are held as a rule, and how many more a wait has allowed.
    usual_limit: usize,
    extra_room: usize,
    ended: usize,
    /// The communicators for which something has been held, while that is noted.
    arrivals: Vec<u64>,
    notes_arrivals: bool,
}

#[derive(Debug)]
struct Peer {
    kind: RankKind,
    /// The longest payload that is taken from it, if it is an FPGA (U4).
    max_payload: usize,
    /// The message that is coming off the link, and how much of its payload has been taken.
    current: Option<(Header, usize)>,
    held: Held,
    /// The start of a stream message or notice whose end has not come.
    partial: Vec<u8>,
    /// What this peer may write to (R4).
    windows: Vec<Range<u64>>,
    /// The call that is halfway through a message to this peer.
    sender: Option<u64>,
    /// Why nothing more can be received, and why nothing more can be sent.
    failed: [Option<Cause>; 2],
}

impl Endpoint {
    /// The endpoint of `local`, in a cluster of these `kinds`.
    pub fn new(local: Node, kinds: impl IntoIterator<Item = RankKind>) -> Self {
        let peer = |kind| Peer {
            kind,
            max_payload: usize::MAX,
            current: None,
            held: Held::default(),
            partial: Vec::new(),
            windows: Vec::new(),
            sender: None,
            failed: [None, None],
        };
        let peers: Vec<Peer> = kinds.into_iter().map(peer).collect();
        Self {
            journal: Journal::new(JOURNAL),
            local,
            notices: Notices::default(),
            mail: Mail::new(peers.len()),
            freed: Freed::default(),
            peers,
            pool: Pool::default(),
            streams: Streams::default(),
            next_address: ADDRESSES.start,
            last_unique: 0,
            news: false,
            steps_are_bounded: false,
            usual_limit: MAX_HELD_BYTES,
            extra_room: 0,
            ended: 0,
            arrivals: Vec::new(),
            notes_arrivals: false,
        }
    }

    /// Has a longer message from an FPGA end its link (U4). No refusal foresees one that is for a
    /// stream, or one from an FPGA whose settings are not the cluster's.
    pub fn limit_fpga_payload(&mut self, bytes: usize) {
        for peer in self.peers.iter_mut().filter(|peer| peer.kind == RankKind::Fpga) {
            peer.max_payload = bytes;
        }
    }

    /// What has arrived for this rank's streams.
    pub fn streams(&mut self) -> &mut Streams {
        &mut self.streams
    }

    /// Whether input has left a link for a call other than the one that read it, since this was last
    /// asked. The links no longer show such input, so that call must be tried again before any sleep.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.news)
    }

    /// Starts or stops noting what [`next_arrival`](Self::next_arrival) reports.
    #[inline]
    pub fn note_arrivals(&mut self, noted: bool) {
        self.notes_arrivals = noted;
    }

    /// The context of a communicator for which something has been held since this last reported it.
    #[inline]
    pub fn next_arrival(&mut self) -> Option<u64> {
        self.arrivals.pop()
    }

    /// Whether the call `owner` is halfway through a message to `node`.
    pub(crate) fn is_sending(&self, owner: u64, node: Node) -> bool {
        self.peers[node].sender == Some(owner)
    }

    /// The first few messages that are held from `node`, in words.
    pub fn describe_held(&self, node: Node) -> Option<String> {
        self.peers[node].held.describe()
    }

    /// The headers of the messages from `node` that have come and that no call has taken: the first of
    /// each flow.
    pub fn untaken(&self, node: Node) -> impl Iterator<Item = &Header> {
        let peer = &self.peers[node];
        peer.held.firsts().chain(peer.current.iter().map(|(header, _)| header))
    }

    /// Those of them that belong to the communicator with `context`, notices apart.
    pub fn untaken_on(&self, node: Node, context: u64) -> impl Iterator<Item = &Header> {
        let peer = &self.peers[node];
        let current = peer.current.iter().map(|(header, _)| header).filter(move |header| {
            header.kind != Kind::Notice && communicator(header.stamp.context.get()) == context
        });
        peer.held.firsts_on(context).chain(current)
    }

    /// Whether nothing more can be received from `node`.
    pub fn has_ended(&self, node: Node) -> bool {
        self.peers[node].failed[0].is_some()
    }

    /// How often a link could not be read. It changes when a receive that is not being tried may have failed.
    pub fn ended(&self) -> usize {
        self.ended
    }

    /// A link that has ended in a way that may have cost stream data, and how.
    pub fn stream_failure(&self) -> Option<(Node, &Cause)> {
        self.peers.iter().enumerate().find_map(|(node, peer)| {
            let clean = |cause: &&Cause| **cause == Cause::Link(LinkError::Closed) && peer.partial.is_empty();
            Some((node, peer.failed[0].as_ref().filter(|cause| !clean(cause))?))
        })
    }

    /// A number above zero that has not been given out before.
    #[inline]
    pub(crate) fn unique(&mut self) -> u64 {
        self.last_unique += 1;
        self.last_unique
    }

    /// Sends or continues a message, unless another call is halfway through one to this node.
    #[inline]
    pub(crate) fn send<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        (owner, to): (u64, Node),
        header: &Header,
        payload: &[u8],
        hint: Hint,
    ) -> Result<Taken, Cause> {
        if to == self.local {
            self.hold(to, header, 0, payload)?;
            if is_envelope(header) {
                self.mail.arrive(to, header);
            }
            return Ok(Taken::All);
        }
        let (starts, time) = (self.peers[to].sender.is_none(), self.journal.time());
        let taken = self.hand_over(links, (owner, to), header, payload, hint)?;
        if starts && taken != Taken::Nothing {
            self.journal.note(time, to, true, header);
        }
        Ok(taken)
    }

    #[inline]
    fn hand_over<L: Links + ?Sized>(
        &mut self,
        links: &mut L,
        (owner, to): (u64, Node),
        header: &Header,
        payload: &[u8],
        hint: Hint,
    ) -> Result<Taken, Cause> {
        let peer = &mut self.peers[to];
        if let Some(cause) = &peer.failed[1] {
            return Err(cause.clone());
        } else if peer.sender.is_some_and(|sender| sender != owner) {
            return Ok(Taken::Nothing);
        }
        // The link may have taken part of the message, so nothing can follow.
        let taken = links
            .send(to, header, payload, hint)
            .map_err(|error| peer.failed[1].insert(error.into()).clone())?;
        match taken {
            Taken::Nothing => {}
            Taken::Part => peer.sender = Some(owner),
            Taken::All => peer.sender = None,
        }
        Ok(taken)
    }

    #[inline]
    pub(crate) fn flush<L: Links + ?Sized>(&mut self, links: &mut L, to: Node) -> Result<bool, LinkError> {
        if to == self.local { Ok(true) } else { links.flush(to) }
    }

    pub(crate) fn recall<L: Links + ?Sized>(&mut self, links: &mut L, to: Node) {
        if to != self.local {
            links.recall(to);
        }
    }

    /// Gives up the call `owner`, which may be halfway through a message to `node`.
    pub(crate) fn abandon(&mut self, owner: u64, node: Node) {
        let peer = &mut self.peers[node];
        if peer.sender == Some(owner) {
            peer.failed[1] = Some(Cause::Torn);
        }
    }

    /// Lets `node` write `len` bytes, and returns where.
    pub(crate) fn open_window(&mut self, node: Node, len: usize) -> u64 {
        let span = (len as u64).next_multiple_of(4096);
        if self.next_address + span > ADDRESSES.end {
            self.next_address = ADDRESSES.start;
            self.close_abandoned_windows();
        }
        let start = self.next_address;
        self.next_address += span;
        self.peers[node].windows.push(start..start + len as u64);
        start
    }

    pub(crate) fn close_window(&mut self, node: Node, start: u64) {
        self.peers[node].windows.retain(|window| window.start != start);
    }
}

/// Whether `header` starts a send that receives are matched with (X7).
#[inline]
fn is_envelope(header: &Header) -> bool {
    Channel::Matched.carries(header) && header.seqn == 0 && header.stream.is_none()
}
