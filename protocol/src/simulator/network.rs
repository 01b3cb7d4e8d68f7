//! Links in memory, as awkward as a seed makes them.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, LinkedList};
use std::num::NonZeroU64;
use std::sync::Arc;

use fastrand::Rng;

use super::flaw::Flaw;
use super::labels::LABEL;
use crate::header::{Header, Kind, WORD};
use crate::links::{Hint, LinkError, Links, Taken};
use crate::roster::Roster;
use crate::{Node, Rank};

/// What crossed one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The sender.
    pub from: Rank,
    /// The receiver.
    pub to: Rank,
    /// Messages of every kind. A write counts as one, and its done as another.
    pub messages: usize,
    /// Payload bytes.
    pub bytes: usize,
}

/// A message that was sent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sent {
    /// The sender.
    pub from: Rank,
    /// The receiver.
    pub to: Rank,
    /// Its header.
    pub header: Header,
    /// Its payload.
    pub payload: Vec<u8>,
}

/// All links, and the order in which ranks get their turns.
pub(super) struct Network {
    roster: Arc<Roster>,
    /// The real bytes that one label stands for.
    label_bytes: usize,
    /// By receiver, then by sender.
    links: Vec<Link>,
    weather: Weather,
    turns: Turns,
    /// By sender, its latest edition.
    editions: Vec<Edition>,
    /// Lent payloads that their receivers have just finished reading.
    pub loans: Vec<Loan>,
    pub flaw: Option<Flaw>,
    pub log: Option<Vec<Sent>>,
}

/// A payload that was sent as [`Hint::stable`]. Shared memory would read it from `address`.
pub(super) struct Loan {
    pub from: Rank,
    pub to: Rank,
    pub address: usize,
    pub bytes: Vec<u8>,
}

/// The payloads that were sent with one [`Hint::edition`], by address and length.
#[derive(Clone, Default)]
struct Edition {
    number: Option<NonZeroU64>,
    payloads: HashMap<(usize, usize), Vec<u8>>,
}

/// The ways in which one seed's network is awkward.
struct Weather {
    rng: Rng,
    /// Whether messages are late and payloads are cut.
    rough: bool,
    /// Bytes that a link holds.
    capacity: usize,
    /// Whether links act on hints.
    lends: bool,
}

/// The ranks that have news, each with the time of its next turn.
struct Turns {
    queue: BinaryHeap<Reverse<(u64, Rank)>>,
    queued: Vec<bool>,
    /// By rank, the longest time from news to its turn.
    slowness: Vec<u64>,
    now: u64,
}

#[derive(Default)]
struct Link {
    queue: LinkedList<Message>,
    /// Bytes that take up its capacity.
    used: usize,
    loans: u32,
    /// Whether the sender waits for room.
    full: bool,
    messages: usize,
    bytes: usize,
}

struct Message {
    header: Header,
    /// What the sender has handed over so far.
    bytes: Vec<u8>,
    /// How much of that the receiver has used, once it has the header.
    read: Option<usize>,
    /// Where a lent payload is in the sender's memory.
    lent: Option<usize>,
}

impl Network {
    pub fn new(roster: Arc<Roster>, seed: u64, label_bytes: usize) -> Self {
        let (size, rough, mut rng) = (roster.size(), seed != 0, Rng::with_seed(seed));
        let capacity = if seed.is_multiple_of(3) { usize::MAX } else { WORD << rng.u8(..6) };
        let slowness = (0..size).map(|_| if rough { 4 << (3 * rng.u8(..3)) } else { 1 }).collect();
        Self {
            roster,
            label_bytes,
            links: (0..size * size).map(|_| Link::default()).collect(),
            weather: Weather { rng, rough, capacity, lends: seed % 2 == 1 },
            turns: Turns { queue: BinaryHeap::new(), queued: vec![false; size], slowness, now: 0 },
            editions: vec![Edition::default(); size],
            loans: Vec::new(),
            flaw: None,
            log: None,
        }
    }

    /// The links as `rank` sees them.
    pub fn port(&mut self, rank: Rank) -> Port<'_> {
        Port { network: self, rank }
    }

    /// Gives `rank` a turn, unless it has one coming.
    pub fn wake(&mut self, rank: Rank) {
        let turns = &mut self.turns;
        if !std::mem::replace(&mut turns.queued[rank], true) {
            turns.queue.push(Reverse((turns.now + self.weather.rng.u64(1..=turns.slowness[rank]), rank)));
        }
    }

    pub fn next_turn(&mut self) -> Option<Rank> {
        let Reverse((time, rank)) = self.turns.queue.pop()?;
        (self.turns.now, self.turns.queued[rank]) = (time, false);
        Some(rank)
    }

    pub fn is_quiet(&self) -> bool {
        self.turns.queue.is_empty()
    }

    /// True one time in four, on a rough network.
    pub fn chance(&mut self) -> bool {
        self.weather.rough && self.weather.rng.u8(..4) == 0
    }

    /// Puts a whole message on a link, however full it is.
    pub fn inject(&mut self, from: Rank, to: Rank, header: Header, payload: &[u8]) {
        let link = self.link(from, to);
        link.used += WORD + payload.len();
        link.queue.push_back(Message { header, bytes: payload.to_vec(), read: None, lent: None });
    }

    pub fn traffic(&self) -> Vec<Traffic> {
        let size = self.roster.size();
        let pairs = (0..size).flat_map(|from| (0..size).map(move |to| (from, to)));
        let traffic = pairs.map(|(from, to)| {
            let Link { messages, bytes, .. } = self.links[to * size + from];
            Traffic { from, to, messages, bytes }
        });
        traffic.filter(|traffic| traffic.messages > 0).collect()
    }

    fn link(&mut self, from: Rank, to: Rank) -> &mut Link {
        &mut self.links[to * self.roster.size() + from]
    }

    /// Counts a message. One of labels is a whole transfer, which the real sender would cut (E3).
    fn count(&mut self, from: Rank, to: Rank, header: &Header, payload: &[u8]) {
        let bytes = payload.len() * self.label_bytes / LABEL;
        let cut = header.kind == Kind::Eager && bytes > 0;
        let messages = if cut { bytes.div_ceil(self.roster.segment(from, to, bytes)) } else { 1 };
        let link = self.link(from, to);
        (link.messages, link.bytes) = (link.messages + messages, link.bytes + bytes);
        if let Some(log) = &mut self.log {
            log.push(Sent { from, to, header: *header, payload: payload.to_vec() });
        }
    }

    /// Holds a sender to [`Hint::edition`].
    fn compare(&mut self, from: Rank, to: Rank, payload: &[u8], edition: NonZeroU64) {
        let Edition { number, payloads } = &mut self.editions[from];
        if number.replace(edition) != Some(edition) {
            payloads.clear();
        }
        let first =
            payloads.entry((payload.as_ptr().addr(), payload.len())).or_insert_with(|| payload.to_vec());
        if first != payload {
            self.flaw = Some(Flaw::FalseHint { from, to, hint: "shared" });
        }
    }

    /// Notes that the receiver has used `len` more bytes of the first message, or of its header.
    fn release(&mut self, from: Rank, to: Rank, len: usize) {
        let link = &mut self.links[to * self.roster.size() + from];
        let Some(message) = link.queue.front() else { return };
        let mut news = std::mem::take(&mut link.full);
        link.used -= if message.lent.is_some() { 0 } else { len };
        if message.read == Some(message.header.payload_len())
            && let Some(Message { lent: Some(address), bytes, .. }) = link.queue.pop_front()
        {
            (link.loans, news) = (link.loans - 1, true);
            self.loans.push(Loan { from, to, address, bytes });
        }
        if news {
            self.wake(from);
        }
    }
}

/// One rank's end of the network.
pub(super) struct Port<'a> {
    network: &'a mut Network,
    rank: Rank,
}

impl Port<'_> {
    /// Whether what has been sent to this rank is still on its way. It then gets another turn.
    fn is_late(&mut self) -> bool {
        let late = self.network.chance();
        if late {
            self.network.wake(self.rank);
        }
        late
    }
}

impl Links for Port<'_> {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], hint: Hint) -> Result<Taken, LinkError> {
        let (network, from) = (&mut *self.network, self.rank);
        let Weather { capacity, lends, .. } = network.weather;
        let link = network.link(from, to);
        // A long message takes a few turns, however small the link.
        let room = capacity.max(payload.len() / 4).saturating_sub(link.used);
        if room == 0 {
            link.full = true;
            return Ok(Taken::Nothing);
        }
        let lent = (lends && hint.stable && !payload.is_empty()).then(|| payload.as_ptr().addr());
        let fresh = link.queue.back().is_none_or(|last| last.bytes.len() == last.header.payload_len());
        if fresh {
            link.queue.push_back(Message { header: *header, bytes: Vec::new(), read: None, lent });
            link.used += if lent.is_some() { 0 } else { WORD };
            link.loans += u32::from(lent.is_some());
        }
        let message = link.queue.back_mut().expect("a message is under way");
        let rest = &payload[message.bytes.len()..];
        let len = if message.lent.is_some() { rest.len() } else { rest.len().min(room) };
        message.bytes.extend_from_slice(&rest[..len]);
        link.used += if message.lent.is_some() { 0 } else { len };
        link.full |= len < rest.len();
        if fresh {
            network.count(from, to, header, payload);
        }
        if let Some(edition) = hint.edition.filter(|_| lends) {
            network.compare(from, to, payload, edition);
        }
        network.wake(to);
        Ok(if len == rest.len() { Taken::All } else { Taken::Part })
    }

    fn flush(&mut self, to: Node) -> Result<bool, LinkError> {
        Ok(self.network.link(self.rank, to).loans == 0)
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        if self.network.link(from, self.rank).queue.is_empty() || self.is_late() {
            return Ok(None);
        }
        let message = self.network.link(from, self.rank).queue.front_mut().expect("the link is not empty");
        assert!(message.read.replace(0).is_none(), "a header was taken before the last payload's end");
        let header = message.header;
        self.network.release(from, self.rank, WORD);
        Ok(Some(header))
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        let (late, cut) = (self.is_late(), self.network.chance());
        let Network { links, weather, roster, .. } = &mut *self.network;
        let message = links[self.rank * roster.size() + from].queue.front().filter(|_| !late);
        let bytes = message.and_then(|message| message.bytes.get(message.read?..)).unwrap_or_default();
        Ok(if cut && bytes.len() > 1 { &bytes[..weather.rng.usize(1..bytes.len())] } else { bytes })
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        let message = self.network.link(from, self.rank).queue.front_mut();
        *message.and_then(|message| message.read.as_mut()).expect("a payload is under way") += len;
        self.network.release(from, self.rank, len);
        Ok(())
    }
}
