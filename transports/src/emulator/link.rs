//! The link to one other node: our subscription to its packets, and its subscription to ours.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::{Header, Kind, WORD};
use accl_protocol::links::{LinkError, Taken};

use super::packet::{self, Backend, Unpacker};
use super::zmtp::{Connection, Publisher, Role};
use crate::Watch;
use crate::inbox::Inbox;
use crate::packets::MAX_PACKET;
use crate::route::link_error;

/// Bytes of JSON that may wait to be sent to one node.
const MAX_BACKLOG: usize = 256 << 10;

/// Bytes that are read ahead from an emulator, whose PUB socket drops packets if nobody reads. It
/// takes an emulator over two minutes to send as many.
const READ_AHEAD: usize = 64 << 20;

/// The emulator's own pause after a packet. Without it a done could overtake its write (Z5).
const PAUSE: Duration = Duration::from_millis(10);

/// The longest packet that the `tcp` back end forwards before it has announced the next (Z4).
const SHORT_PACKET: usize = 3 * WORD;

/// The most packets of any length that it can take at once (Z4).
const BURST: usize = 3;

pub(super) struct Link {
    pub inbox: Inbox,
    /// What the node subscribes to.
    pub topic: String,
    /// Whether the node is an emulator, and not a CPU rank.
    pub emulated: bool,
    backend: Backend,
    local: Node,
    pub node: Node,
    subscription: Option<Connection>,
    unpacker: Unpacker,
    /// Bytes of the current payload that were sent already.
    cut: usize,
    /// Whether the last send or flush fell short for lack of room.
    blocked: bool,
    /// Packets since the last pause, from the first that was not short.
    burst: usize,
    /// When the pause after a packet ends, and whether a send waits for that.
    resume: Option<(Instant, bool)>,
}

impl Link {
    pub fn new(backend: Backend, local: Node, node: Node, emulated: bool) -> Self {
        Self {
            inbox: Inbox::new(0),
            topic: packet::topic(node),
            emulated,
            backend,
            local,
            node,
            subscription: None,
            unpacker: Unpacker::new(backend),
            cut: 0,
            blocked: false,
            burst: 0,
            resume: None,
        }
    }

    /// Works toward a subscription to the packets at `address`, and says whether the node has it (Z2).
    pub fn subscribe(&mut self, address: SocketAddr) -> io::Result<bool> {
        let mut connection = match self.subscription.take() {
            Some(connection) => connection,
            None => {
                let mut connection = Connection::dial(address, Role::Sub)?;
                connection.subscribe(packet::topic(self.local).as_bytes());
                connection
            }
        };
        while !connection.is_settled() {
            match connection.receive() {
                Ok(Some(frames)) => self.accept(&frames),
                Ok(None) => break,
                // A node that has finished already is no failure of start-up.
                Err(_) if connection.is_settled() => {}
                Err(error) => return Err(error),
            }
        }
        connection.flush()?;
        Ok(self.subscription.insert(connection).is_settled())
    }

    /// Stops receiving, which tells a CPU rank that this one has gone.
    pub fn unsubscribe(&mut self) {
        self.subscription = None;
    }

    pub fn send(&mut self, out: &mut Publisher, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        if self.emulated && payload.is_empty() && matches!(header.kind, Kind::Eager | Kind::Write) {
            return Err(LinkError::System("a message with no payload would hang the emulator (E4)".into()));
        }
        let can_stall = self.backend == Backend::Tcp && self.needs_pauses();
        // A kernel that reads a stream sees where packets end, so those are cut as an FPGA would.
        let limit = if can_stall && header.stream.is_none() { SHORT_PACKET } else { MAX_PACKET };
        let mut taken = Taken::Nothing;
        while self.has_room(out)? {
            let (packet, len) = self.backend.pack_within(limit, self.node, header, payload, self.cut);
            out.send(&[
                self.topic.as_bytes(),
                self.local.to_string().as_bytes(),
                &packet::encode_data(&packet),
            ]);
            (self.cut, taken) = (self.cut + len, Taken::Part);
            if can_stall && (self.burst > 0 || packet.len() > SHORT_PACKET) {
                self.burst += 1;
            }
            if self.burst == BURST || (self.needs_pauses() && header.kind == Kind::Write) {
                out.flush();
                self.burst = 0;
                self.resume = Some((Instant::now() + PAUSE, false));
            }
            if self.cut == payload.len() {
                self.cut = 0;
                return Ok(Taken::All);
            }
        }
        Ok(taken)
    }

    pub fn flush(&mut self, out: &mut Publisher) -> Result<bool, LinkError> {
        out.flush();
        self.blocked = self.backlog(out).is_ok_and(|backlog| backlog > 0);
        if out.was_cut_short(self.topic.as_bytes()) { Err(LinkError::Closed) } else { Ok(!self.blocked) }
    }

    /// Reads until the caller has something to take.
    pub fn fill(&mut self) {
        while !self.inbox.ready() && self.read() {}
    }

    /// Reads what an emulator has sent, whether or not a call wants it.
    pub fn drain(&mut self) {
        while self.reads_ahead() && self.read() {}
    }

    pub fn watch(&mut self, reading: bool, out: &Publisher, watch: &mut Watch) {
        // A connection may hold a whole packet that no descriptor shows.
        self.drain();
        if reading {
            self.fill();
        }
        let unblocked = self.blocked && !self.backlog(out).is_ok_and(|backlog| backlog > 0);
        if (reading && self.inbox.ready()) || unblocked {
            self.blocked &= !unblocked;
            watch.at_most(Duration::ZERO);
        } else if reading || self.reads_ahead() {
            self.watch_subscription(watch);
        }
        if let Some((resume, awaited @ true)) = &mut self.resume {
            let left = resume.saturating_duration_since(Instant::now());
            *awaited = !left.is_zero();
            watch.at_most(left);
        }
    }

    pub fn watch_subscription(&self, watch: &mut Watch) {
        self.subscription.iter().for_each(|connection| connection.watch(watch));
    }

    /// Whether the node has this rank's subscription.
    pub fn is_subscribed(&self) -> bool {
        self.subscription.as_ref().is_some_and(Connection::is_settled)
    }

    /// Whether the node is upstream's program, which has races (Z4, Z5), and not `accl-emu`.
    fn needs_pauses(&self) -> bool {
        self.emulated && !self.subscription.as_ref().is_some_and(|connection| connection.is_accl_peer)
    }

    fn has_room(&mut self, out: &mut Publisher) -> Result<bool, LinkError> {
        self.resume = self.resume.filter(|(resume, _)| Instant::now() < *resume).map(|(at, _)| (at, true));
        if self.backlog(out)? >= MAX_BACKLOG {
            out.flush();
        }
        self.blocked = self.backlog(out)? >= MAX_BACKLOG;
        Ok(!self.blocked && self.resume.is_none())
    }

    fn backlog(&self, out: &Publisher) -> Result<usize, LinkError> {
        out.backlog(self.topic.as_bytes()).ok_or(LinkError::Closed)
    }

    fn reads_ahead(&self) -> bool {
        self.emulated && self.inbox.held() < READ_AHEAD
    }

    /// Takes one packet, and says whether there was one.
    fn read(&mut self) -> bool {
        let Some(connection) = &mut self.subscription else { return false };
        match connection.receive() {
            Ok(None) => return false,
            Ok(Some(frames)) => self.accept(&frames),
            Err(error) => self.inbox.end(match error.kind() {
                ErrorKind::UnexpectedEof => LinkError::Closed,
                ErrorKind::InvalidData => LinkError::Malformed(error.to_string()),
                _ => link_error(error),
            }),
        }
        if self.inbox.ending().is_some() {
            self.unsubscribe();
        }
        true
    }

    fn accept(&mut self, frames: &[Vec<u8>]) {
        let outcome = packet::decode(frames).and_then(|(to, packet)| {
            // A subscription is to a prefix, so node 1000 is also sent the packets of node 10000.
            if to == self.local && self.inbox.ending().is_none() {
                let (header, payload) = self.unpacker.unpack(&packet)?;
                header.iter().for_each(|header| self.inbox.push(&header.encode()));
                self.inbox.push(payload);
            }
            Ok(())
        });
        if let Err(reason) = outcome {
            self.inbox.end(LinkError::Malformed(reason));
        }
    }
}
