//! What upstream's host program does with a card (`accl_network_utils.cpp`).

use std::thread;
use std::time::Duration;

use crate::{Build, Message, Network, SessionId, State};

/// How long a host gives ARP replies to come. Upstream's has a barrier there.
const SCAN_PAUSE: Duration = Duration::from_millis(50);

/// Which session a host names for each rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionTable {
    /// The one with the rank's number, as upstream's host does (N6).
    ByRank,
    /// The one that it opened to that rank.
    True,
}

/// The host of one card for one run. Its steps are methods, so that a test can choose when each happens.
pub struct CardHost<'a> {
    /// The network that the card is on.
    pub network: &'a Network,
    /// The card's rank.
    pub rank: usize,
    /// The session for each rank.
    pub sessions: Vec<SessionId>,
    /// How long each step may take.
    pub timeout: Duration,
    buffer_size: usize,
    /// By rank: the next sequence number to it.
    outbound: Vec<u32>,
    /// By rank: the next sequence number from it.
    inbound: Vec<u32>,
}

impl<'a> CardHost<'a> {
    /// Resets the card of `rank`, and opens its ports.
    pub fn boot(network: &'a Network, rank: usize, timeout: Duration) -> Self {
        network.reset(rank);
        Self::attach(network, rank, timeout)
    }

    /// Like [`boot`](Self::boot), for a card that stays as the last run left it.
    pub fn attach(network: &'a Network, rank: usize, timeout: Duration) -> Self {
        network.with(rank, |card| card.open_ports());
        let size = network.ranks.len();
        let sessions = Vec::from_iter(0..size);
        Self {
            network,
            rank,
            sessions,
            timeout,
            buffer_size: 0,
            outbound: vec![0; size],
            inbound: vec![0; size],
        }
    }

    /// Over TCP dials each other rank in turn, and fails if one refuses. Over UDP scans for them twice.
    pub fn connect(&mut self, table: SessionTable) -> Result<(), String> {
        if self.network.build == Build::Udp {
            for _ in 0..2 {
                self.network.with(self.rank, |card| card.scan());
                thread::sleep(SCAN_PAUSE);
            }
            return Ok(());
        }
        for other in (0..self.sessions.len()).filter(|&other| other != self.rank) {
            let session = self.network.with(self.rank, |card| card.dial(other));
            let state = self.network.wait(self.rank, self.timeout, |card| {
                Some(card.connections()[session].state).filter(|&state| state != State::SynSent)
            });
            match state {
                None => return Err(self.timed_out(&format!("its connection to rank {other}"))),
                Some(State::Closed) => return Err(format!("card {}: rank {other} refused it", self.rank)),
                Some(_) if table == SessionTable::True => self.sessions[other] = session,
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// The driver's `initialize()`.
    pub fn initialize(&mut self, buffer_count: usize, buffer_size: usize) {
        self.buffer_size = buffer_size;
        self.network.with(self.rank, |card| card.initialize(buffer_count, buffer_size));
    }

    /// An eager send, in messages of a buffer's size (E2). It returns when the last has left.
    pub fn send(&mut self, to: usize, bytes: &[u8]) -> Result<(), String> {
        for payload in bytes.chunks(self.buffer_size) {
            let message = Message::new(self.sessions[to], self.rank, self.outbound[to], payload);
            self.outbound[to] += 1;
            self.network.with(self.rank, |card| card.send(&message));
            let sent = self.network.wait(self.rank, self.timeout, |card| (!card.is_sending()).then_some(()));
            sent.ok_or_else(|| self.timed_out(&format!("room for message {} to rank {to}", message.seqn())))?;
        }
        Ok(())
    }

    /// An eager receive of `len` bytes. Like `rxbuf_seek.cpp`, it takes no note of a message's session.
    pub fn recv(&mut self, from: usize, len: usize) -> Result<Vec<u8>, String> {
        let mut bytes = Vec::new();
        while bytes.len() < len {
            let seqn = self.inbound[from];
            let is_next = |message: &Message| message.src() == from && message.seqn() == seqn;
            let message = self.network.wait(self.rank, self.timeout, |card| card.take(is_next));
            let message = message.ok_or_else(|| self.timed_out(&format!("message {seqn} of rank {from}")))?;
            bytes.extend(message.payload);
            self.inbound[from] += 1;
        }
        Ok(bytes)
    }

    fn timed_out(&self, awaited: &str) -> String {
        format!("card {}: it waited {:?} for {awaited}", self.rank, self.timeout)
    }
}
