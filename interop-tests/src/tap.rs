//! Watching the messages that ranks send.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_transports::Watch;
use accl_transports::emulator::Backend;
use accl_transports::emulator::packet::{self, Ports, Socket, Unpacker};
use accl_transports::emulator::zmtp::{Connection, Role};
use parking_lot::Mutex;

use crate::host::{HostError, Limit};
use crate::intercept::Interceptor;
use crate::messages::Message;
use crate::trace::{Hex, Packet};

/// What was seen on each link, by sender and receiver.
pub type Traffic = BTreeMap<(Node, Node), Flow>;

/// What was seen on one link.
#[derive(Clone, Debug, Default)]
pub struct Flow {
    /// The messages. The payload of the last may be incomplete.
    pub messages: Vec<Message>,
    /// Their packets, if those were seen too.
    pub packets: Vec<Packet>,
}

/// Where taps put what they see.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<(Traffic, u64)>>);

impl Log {
    /// Takes what has been seen, but for notices (X8), which depend on timing and belong to no call.
    pub fn take(&self) -> Traffic {
        let mut traffic = std::mem::take(&mut *self.0.lock()).0;
        traffic.retain(|_, flow| {
            flow.messages.retain(|message| message.header.kind != Kind::Notice);
            !flow.messages.is_empty() || !flow.packets.is_empty()
        });
        traffic
    }

    /// Whether `link` has carried this many whole messages.
    pub fn has(&self, link: (Node, Node), count: usize) -> bool {
        let whole = |message: &&Message| {
            message.header.kind != Kind::Notice && message.payload.len() == message.header.payload_len()
        };
        self.0.lock().0.get(&link).map_or(0, |flow| flow.messages.iter().filter(whole).count()) >= count
    }

    /// Notes the start of a message, or more of its payload, or both.
    fn note(&self, link: (Node, Node), header: Option<Header>, payload: &[u8], packet: Option<&[u8]>) {
        let (traffic, order) = &mut *self.0.lock();
        let flow = traffic.entry(link).or_default();
        *order += 1;
        flow.packets.extend(packet.map(|bytes| Packet {
            order: *order,
            dest: link.1,
            hex: Hex(bytes.into()),
        }));
        match (header, flow.messages.last_mut().map(|last| &mut last.header)) {
            // An RDMA link may report one write in parts.
            (Some(next), Some(last))
                if [next.kind, last.kind] == [Kind::Write; 2]
                    && next.address == last.address.wrapping_add(last.count.into()) =>
            {
                last.count = last.count.wrapping_add(next.count);
            }
            (Some(header), _) => flow.messages.push(Message { header, payload: Vec::new(), order: 0 }),
            (None, _) => {}
        }
        if let Some(message) = flow.messages.last_mut() {
            message.payload.extend_from_slice(payload);
            message.order = *order;
        }
    }
}

/// Logs what a CPU rank sends, and what it gets from the nodes with no tap.
pub(crate) struct Tapped {
    pub log: Log,
    pub local: Node,
    /// By node: whether its messages are logged here.
    pub untapped: Vec<bool>,
    /// Whether links put addresses of their own in offers (Q15), so that only the receiver can log them.
    pub readdressed: bool,
}

impl Tapped {
    fn is_readdressed(&self, header: &Header) -> bool {
        self.readdressed && header.kind == Kind::Offer
    }
}

impl Interceptor for Tapped {
    fn send(
        &mut self,
        links: &mut dyn Links,
        to: Node,
        header: &Header,
        payload: &[u8],
        hint: Hint,
    ) -> Result<Taken, LinkError> {
        let taken = links.send(to, header, payload, hint)?;
        if taken == Taken::All && (self.untapped[to] || !self.is_readdressed(header)) {
            self.log.note((self.local, to), Some(*header), payload, None);
        }
        Ok(taken)
    }

    fn header(&mut self, links: &mut dyn Links, from: Node) -> Result<Option<Header>, LinkError> {
        let header = links.header(from)?;
        if header.is_some_and(|header| self.untapped[from] || self.is_readdressed(&header)) {
            self.log.note((from, self.local), header, &[], None);
        }
        Ok(header)
    }

    fn consume(&mut self, links: &mut dyn Links, from: Node, len: usize) -> Result<(), LinkError> {
        if self.untapped[from] {
            self.log.note((from, self.local), None, &links.payload(from)?[..len], None);
        }
        links.consume(from, len)
    }

    fn read(&mut self, links: &mut dyn Links, from: Node, into: &mut [u8]) -> Result<usize, LinkError> {
        let len = links.read(from, into)?;
        if self.untapped[from] {
            self.log.note((from, self.local), None, &into[..len], None);
        }
        Ok(len)
    }
}

/// A subscription to every packet of one emulator (Z3).
pub(crate) struct PacketTap {
    connection: Connection,
    node: Node,
    /// By destination.
    unpackers: Vec<Unpacker>,
}

impl PacketTap {
    /// Subscribes to `node`, which must be up and have sent nothing.
    pub fn open(ports: Ports, backend: Backend, node: Node, limit: &Limit) -> Result<Self, HostError> {
        let failed = |error: io::Error| HostError::Failed(format!("its packet port: {error}"));
        let mut connection =
            Connection::dial(ports.address(Socket::Packets, node), Role::Sub).map_err(failed)?;
        connection.subscribe(b"");
        loop {
            connection.receive().and_then(|_| connection.flush()).map_err(failed)?;
            if connection.is_settled() {
                return Ok(Self { connection, node, unpackers: vec![Unpacker::new(backend); ports.nodes] });
            }
            limit.check("the subscription to its packets")?;
            let mut watch = Watch::new(Limit::GLANCE);
            connection.watch(&mut watch);
            watch.sleep();
        }
    }

    /// Logs what has come, after waiting up to `patience` for it, and says whether anything had.
    pub fn drain(taps: &mut [Self], log: &Log, patience: Duration) -> Result<bool, String> {
        let (mut watch, mut any) = (Watch::new(patience), false);
        taps.iter().for_each(|tap| tap.connection.watch(&mut watch));
        watch.sleep();
        for tap in taps {
            while tap.take(log).map_err(|reason| format!("the packets of rank {}: {reason}", tap.node))? {
                any = true;
            }
        }
        Ok(any)
    }

    fn take(&mut self, log: &Log) -> Result<bool, String> {
        let Some(frames) = self.connection.receive().map_err(|error| error.to_string())? else {
            return Ok(false);
        };
        let (to, packet) = packet::decode(&frames)?;
        let unpacker = self.unpackers.get_mut(to).ok_or_else(|| format!("one goes to session {to}"))?;
        let (header, payload) = unpacker.unpack(&packet)?;
        log.note((self.node, to), header, payload, Some(&packet));
        Ok(true)
    }
}
