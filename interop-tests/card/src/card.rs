//! One card: a network stack and the receive buffers behind it.

use std::net::SocketAddrV4;
use std::time::Duration;

use crate::buffers::Buffers;
use crate::depacketizer::UdpDepacketizer;
use crate::frame::{Frame, Mac, Packet};
use crate::interface::Interface;
use crate::tcp::{Connection, Engine};
use crate::udp::Vnx;
use crate::{Build, Message, SessionId};

/// A card from its reset on. It does no I/O, and knows the time only from [`advance`](Self::advance).
pub struct Card {
    ranks: Vec<SocketAddrV4>,
    interface: Interface,
    stack: Stack,
    buffers: Buffers,
}

enum Stack {
    Tcp(Box<Engine>),
    Udp(Box<Vnx>),
}

impl Card {
    /// A card that has been given the address of `rank`. It answers ARP, and has no receive buffers yet.
    pub fn new(build: Build, ranks: &[SocketAddrV4], rank: usize) -> Self {
        let ip = *ranks[rank].ip();
        let stack = match build {
            Build::Tcp(options) => Stack::Tcp(Box::new(Engine::new(options, ip))),
            Build::Udp => Stack::Udp(Box::new(Vnx::new(ranks, rank))),
        };
        Self { ranks: ranks.into(), interface: Interface::new(ip), stack, buffers: Buffers::default() }
    }

    /// Over TCP: listens on the ports of all ranks.
    pub fn open_ports(&mut self) {
        if let Stack::Tcp(engine) = &mut self.stack {
            self.ranks.iter().for_each(|rank| engine.listen(rank.port()));
        }
    }

    /// The session for `rank`: over TCP a connection that it starts to open, over UDP the rank's slot.
    pub fn dial(&mut self, rank: usize) -> SessionId {
        let Stack::Tcp(engine) = &mut self.stack else { return rank };
        let session = engine.dial(self.ranks[rank]);
        self.run();
        session
    }

    /// VNx's ARP discovery.
    pub fn scan(&mut self) {
        self.interface.scan();
    }

    /// The driver's `initialize()`. Its soft reset loses whatever the receive path holds (N4).
    pub fn initialize(&mut self, buffer_count: usize, buffer_size: usize) {
        self.buffers = Buffers::new(buffer_count, buffer_size);
        match &mut self.stack {
            Stack::Tcp(engine) => engine.soft_reset(),
            Stack::Udp(vnx) => vnx.depacketizer = UdpDepacketizer::default(),
        }
        self.run();
    }

    /// Hands a message to the packetizer.
    pub fn send(&mut self, message: &Message) {
        match &mut self.stack {
            Stack::Tcp(engine) => engine.send(message),
            Stack::Udp(vnx) => vnx.send(message, &mut self.interface),
        }
        self.run();
    }

    /// Whether a message has yet to leave.
    pub fn is_sending(&self) -> bool {
        matches!(&self.stack, Stack::Tcp(engine) if engine.is_sending())
    }

    /// Takes the oldest whole message that is `wanted`, which frees its buffer.
    pub fn take(&mut self, wanted: impl Fn(&Message) -> bool) -> Option<Message> {
        let index = self.buffers.ready.iter().position(wanted)?;
        let message = self.buffers.ready.remove(index);
        self.run();
        message
    }

    /// Every TCP session since the reset, by number.
    pub fn connections(&self) -> Vec<Connection> {
        match &self.stack {
            Stack::Tcp(engine) => engine.connections(),
            Stack::Udp(_) => Vec::new(),
        }
    }

    /// The rank at the other end of each session. Ranks must differ in their IP addresses.
    pub fn peers(&self) -> Vec<Option<usize>> {
        let rank =
            |connection: &Connection| self.ranks.iter().position(|at| at.ip() == connection.remote.ip());
        match &self.stack {
            Stack::Tcp(engine) => engine.connections().iter().map(rank).collect(),
            Stack::Udp(_) => (0..self.ranks.len()).map(Some).collect(),
        }
    }

    /// Takes a frame from the wire.
    pub fn receive(&mut self, frame: &Frame) {
        match (self.interface.receive(frame), &mut self.stack) {
            (Some(Packet::Tcp(segment)), Stack::Tcp(engine)) => engine.receive(segment),
            (Some(Packet::Udp(datagram)), Stack::Udp(vnx)) => vnx.receive(datagram, &mut self.buffers),
            _ => return,
        }
        self.run();
    }

    /// Its Ethernet address.
    pub fn mac(&self) -> Mac {
        self.interface.mac
    }

    /// Whether it has a frame for the wire.
    pub fn has_frames(&self) -> bool {
        !self.interface.outgoing.is_empty()
    }

    /// The next frame for the wire.
    pub fn poll_transmit(&mut self) -> Option<Frame> {
        self.interface.outgoing.pop_front()
    }

    /// When a timer next runs out.
    pub fn deadline(&self) -> Option<Duration> {
        match &self.stack {
            Stack::Tcp(engine) => engine.deadline(),
            Stack::Udp(_) => None,
        }
    }

    /// Sets the clock, which may start anywhere, and runs the timers.
    pub fn advance(&mut self, now: Duration) {
        if let Stack::Tcp(engine) = &mut self.stack {
            engine.advance(now);
            self.run();
        }
    }

    fn run(&mut self) {
        match &mut self.stack {
            Stack::Tcp(engine) => {
                engine.run(&mut self.buffers);
                for segment in engine.outgoing.drain(..) {
                    self.interface.send(Packet::Tcp(segment));
                }
            }
            Stack::Udp(vnx) => vnx.depacketizer.run(&mut self.buffers),
        }
    }
}
