//! Sending to a card: cutting packets for its engine, and choosing the connection that can carry them.

use std::net::TcpStream;
use std::sync::{Arc, Weak};
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{LinkError, Taken};
use accl_protocol::settings::RankKind;

use super::connection::{Connection, IF_BYPASS, RECORD};
use super::dial::{CardDial, Dialled};
use super::engine::Engine;
use crate::packets::{LINE, Packets, strands};
use crate::process::Descriptor;
use crate::route::link_error;
use crate::settle::Settle;
use crate::{Network, Symptom, Watch};

/// The further sessions that the CPU ranks together may open on one card. ACCL has room for 512, and
/// the engine frees none without upsetting it (N7).
const SPARE_SESSIONS: usize = 256;

/// The connections that stay open for messages of other sizes.
const PARKED: usize = 3;

pub(in crate::tcp) struct Sender {
    pub(super) engine: Engine,
    pub settle: Settle,
    node: Node,
    first: Weak<Descriptor<TcpStream>>,
    current: Connection,
    packets: Packets,
    /// How many bytes wait when the next write is tried.
    write_at: usize,
    /// Where in the current stream the latest two messages start.
    message_starts: [u64; 2],
    /// Connections on which the message that came next would have ended one word before a line (N2).
    parked: Vec<Connection>,
    /// The dial for another, and how many have been opened.
    dial: Option<CardDial>,
    spares: usize,
    /// Whether a message waits for `settle`, or for another connection.
    held: bool,
    /// Whether the last flush fell short.
    blocked: bool,
    has_sent: bool,
    failure: Option<LinkError>,
}

impl Sender {
    pub(super) fn new(network: &Network, node: Node, dialled: Dialled) -> std::io::Result<Self> {
        let (current, engine) = Connection::new(dialled, network.tcp_build)?;
        let mut settle = Settle::new(network.settle);
        if engine.is_card {
            // Its port may be open from an earlier run, so the sign is its own dial. Coyote's host goes on
            // without one if it started first.
            settle.await_sign(network.timeout / 2);
        } else {
            settle.sign_of_life();
        }
        Ok(Self {
            engine,
            settle,
            node,
            packets: packets_for(&current, engine),
            first: Arc::downgrade(&current.socket),
            write_at: current.burst(),
            current,
            message_starts: [0; 2],
            parked: Vec::new(),
            dial: None,
            spares: 0,
            held: false,
            blocked: false,
            has_sent: false,
            failure: None,
        })
    }

    /// Notes the card's own dial, which offered `scale`, and which its host makes before `initialize()`.
    pub fn note_dial(&mut self, scale: u8) {
        self.settle.sign_of_life();
        if scale > self.engine.scale && !self.has_sent {
            self.engine.scale = scale;
            self.packets = packets_for(&self.current, self.engine);
        }
    }

    /// Takes a message, and writes whenever another burst is ready, so that the card is never left waiting for the cutting.
    #[inline]
    pub fn send(&mut self, network: &Network, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        self.held = self.settle.holds()
            || (self.packets.would_strand(payload.len())
                && !self.guarded(|sender| sender.change_connection(network, payload.len()))?);
        if self.held {
            return Ok(Taken::Nothing);
        }
        self.has_sent = true;
        // A write that ended within a short message would often leave a short packet to a write of its own.
        let is_short = payload.len() < RECORD;
        if is_short && self.packets.bytes().len() + payload.len() > self.write_at {
            self.flush()?;
        }
        let mut so_far = Taken::Nothing;
        loop {
            if !self.packets.is_within_message() {
                let start = self.current.written() + self.packets.bytes().len() as u64;
                if start != self.message_starts[1] {
                    self.message_starts = [self.message_starts[1], start];
                }
            }
            match self.packets.take_until(
                header,
                payload,
                if is_short { usize::MAX } else { self.write_at },
            )? {
                Taken::All => return Ok(Taken::All),
                Taken::Part => so_far = Taken::Part,
                Taken::Nothing => {}
            }
            if !self.flush()? && self.packets.is_full() {
                return Ok(so_far);
            }
        }
    }

    /// Hands the kernel what it can of the buffer. True if that was all.
    pub fn flush(&mut self) -> Result<bool, LinkError> {
        let flushed = self.guarded(|sender| {
            while !sender.packets.is_empty() {
                sender.sample()?;
                if !sender.current.write(&mut sender.packets, sender.engine)? {
                    return Ok(false);
                }
            }
            Ok(true)
        });
        self.write_at = self.packets.bytes().len() + self.current.burst();
        self.blocked = flushed == Ok(false);
        flushed
    }

    /// Whether the card has acknowledged everything that was taken.
    pub fn is_delivered(&mut self) -> Result<bool, LinkError> {
        Ok(self.flush()? && self.guarded(Self::is_acknowledged)?)
    }

    /// Follows the bytes that are in flight, and returns the loss that ends the link in both directions.
    pub fn review(&mut self) -> Option<&LinkError> {
        if self.engine.has_ring() {
            // The failure is kept.
            let _ = self.guarded(Self::is_acknowledged);
        }
        self.failure.as_ref().filter(|failure| matches!(failure, LinkError::Lost(_)))
    }

    /// Stops watching for room, which a call that has failed was waiting for.
    pub fn give_up(&mut self) {
        self.held = false;
        self.blocked = false;
    }

    /// Whether messages were held for `settle`, and have been sent since.
    pub fn has_released(&self) -> bool {
        self.has_sent && self.settle.is_set()
    }

    /// Ends the link for `cause`, and returns it.
    pub fn fail(&mut self, cause: LinkError) -> LinkError {
        self.failure.insert(cause).clone()
    }

    pub fn has_sent(&self) -> bool {
        self.has_sent
    }

    pub fn watch(&self, watch: &mut Watch) {
        let waits = self.blocked || self.held;
        if self.failure.is_some() {
            if waits {
                watch.at_most(Duration::ZERO);
            }
        } else if waits && !self.settle.is_over() {
            self.settle.watch(watch);
        } else if waits || (self.engine.has_ring() && !self.current.is_idle()) {
            self.current.watch(watch);
        }
    }

    /// Why the card takes nothing, if it does not.
    pub fn symptom(&mut self) -> Option<Symptom> {
        if self.held && !self.settle.is_over() {
            return Some(self.settle.holding());
        } else if let Some(dial) = self.dial.as_ref().filter(|_| self.held) {
            return Some(Symptom::Cause(format!("has not accepted a further connection: {}", dial.outcome)));
        }
        self.guarded(Self::sample).ok()?;
        self.current.symptom(!self.packets.is_empty())
    }

    /// Runs `step` unless the link has failed, and keeps its failure.
    #[inline]
    fn guarded<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T, LinkError>) -> Result<T, LinkError> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let result = step(self);
        if let Err(failure) = &result {
            self.failure = Some(failure.clone());
        }
        result
    }

    #[inline]
    fn sample(&mut self) -> Result<(), LinkError> {
        // A message that has not been written lies behind no hole.
        let [before, latest] = self.message_starts;
        let mut last_start = if latest < self.current.written() { latest } else { before };
        if self.engine.has_lines() {
            let behind_line = self.current.next_number()?.wrapping_sub(1) as usize % LINE + 1;
            last_start = last_start.max(self.current.written().saturating_sub(behind_line as u64));
        }
        self.current.sample(&mut self.engine, last_start)
    }

    fn is_acknowledged(&mut self) -> Result<bool, LinkError> {
        if !self.current.is_idle() {
            self.sample()?;
        }
        if self.current.is_idle() { Ok(true) } else { self.current.check_open().map(|()| false) }
    }

    /// Moves to a connection on which a payload of `len` bytes leaves room for the next header. True once it has.
    ///
    /// The card takes messages in the order in which they arrive, so all before must be acknowledged.
    #[cold]
    fn change_connection(&mut self, network: &Network, len: usize) -> Result<bool, LinkError> {
        if !self.is_delivered()? {
            return Ok(false);
        } else if !self.engine.has_lines() {
            // It has turned out to be a bypass build.
            self.packets = packets_for(&self.current, self.engine);
            return Ok(true);
        }
        let fits = |parked: &Connection| parked.next_number().is_ok_and(|next| !strands(next as usize, len));
        if !self.parked.iter().any(fits) {
            // One that was dialled for another message may not fit this one.
            let spare = self.open_spare(network, len)?;
            spare.iter().try_for_each(|spare| spare.next_number().map(drop))?;
            self.parked.extend(spare);
        }
        let Some(index) = self.parked.iter().position(fits) else { return Ok(false) };
        let mut next = self.parked.remove(index);
        next.follow(&self.current);
        self.packets = packets_for(&next, self.engine);
        self.message_starts = [next.written(); 2];
        self.parked.push(std::mem::replace(&mut self.current, next));
        // The first connection stays, since the card may send on it.
        let is_spare = |parked: &Connection| !std::ptr::eq(Arc::as_ptr(&parked.socket), self.first.as_ptr());
        while self.parked.len() > PARKED
            && let Some(index) = self.parked.iter().position(is_spare)
            && self.parked[index].retire()
        {
            self.parked.remove(index);
        }
        Ok(true)
    }

    fn open_spare(&mut self, network: &Network, len: usize) -> Result<Option<Connection>, LinkError> {
        let allowed = SPARE_SESSIONS / (1 + network.others(RankKind::Cpu).count());
        if self.spares >= allowed {
            let advice =
                if self.engine.build.is_none() { format!("; or {IF_BYPASS}") } else { String::new() };
            return Err(LinkError::System(format!(
                "a card that receives into DRAM and scales its window garbles a message whose header ends at a \
                 multiple of 64 KiB in the stream, and this rank has used all {allowed} connections that it may open \
                 to avoid that, so the message was not sent; make the card's max_segment_size 64 less than a multiple \
                 of 128, or build the card without window scaling{advice}"
            )));
        }
        let dial = self.dial.get_or_insert_with(|| CardDial::new(self.node, len));
        let Some(dialled) = dial.advance(network).pop() else { return Ok(None) };
        self.dial = None;
        self.spares += 1;
        Ok(Some(Connection::new(dialled, network.tcp_build).map_err(link_error)?.0))
    }

    /// The sockets of all its connections.
    pub fn sockets(&self) -> impl Iterator<Item = &TcpStream> {
        self.parked.iter().chain([&self.current]).map(|connection| &**connection.socket)
    }
}

fn packets_for(connection: &Connection, engine: Engine) -> Packets {
    let mut packets = Packets::new(connection.segment(), engine.is_card);
    if let (true, Ok(next)) = (engine.has_lines(), connection.next_number()) {
        packets.end_at_lines(next);
    }
    packets
}
