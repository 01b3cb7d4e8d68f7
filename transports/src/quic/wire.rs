//! The socket to one peer, and the QUIC endpoint that sorts its datagrams.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::{
    AckFrequencyConfig, ClientConfig, Connection, ConnectionError, ConnectionEvent, ConnectionHandle,
    DatagramEvent, Endpoint, EndpointConfig, EndpointEvent, Event, Incoming, MtuDiscoveryConfig,
    RandomConnectionIdGenerator, ServerConfig, TransportConfig,
};

use super::Credentials;
use super::blocks::Blocks;
use super::tls::Tls;
use super::window::{Advisory, MAX_WINDOW};
use crate::udp::port::{Port, READ, SEND_BYTES, SEND_DATAGRAMS, with_scratch};
use crate::{Watch, sys};

/// The datagram that every route must carry (RFC 9000, section 14).
pub(super) const MIN_DATAGRAM: usize = 1200;

/// The largest datagram, on loopback: two fill one send.
const MAX_DATAGRAM: usize = SEND_BYTES / 2;

/// What is assumed until a round trip has been timed. It sets how soon a handshake is repeated.
const FIRST_RTT: Duration = Duration::from_millis(10);

/// How long a peer may sit on an acknowledgement, which adds to the time that a lost last packet costs.
pub(super) const ACK_DELAY: Duration = Duration::from_millis(1);

/// A connection, and its name at the endpoint.
pub(super) struct Session {
    pub handle: ConnectionHandle,
    pub connection: Connection,
}

/// What one datagram was.
#[allow(clippy::large_enum_variant, reason = "the large one is the common one")]
pub(super) enum Arrival {
    /// Part of a connection.
    Known(ConnectionHandle, ConnectionEvent),
    /// The start of a handshake, which [`Wire::accept`] or [`Wire::refuse`] must answer.
    Caller(Box<Incoming>),
}

pub(super) struct Wire {
    /// The last failure that the socket reported. The datagrams concerned count as lost.
    pub trouble: Option<io::Error>,
    pub peer: SocketAddr,
    port: Port,
    endpoint: Endpoint,
    client: ClientConfig,
    arrivals: Blocks,
    /// Datagrams of `segment` bytes, of which the socket has taken `sent` bytes.
    outgoing: Vec<u8>,
    segment: usize,
    sent: usize,
}

impl Wire {
    /// A wire over `port`, from one address to the other, on a route whose datagrams hold `room` bytes.
    pub fn new(
        port: Port,
        [own, peer]: [SocketAddr; 2],
        room: usize,
        tls: &Tls,
        secret: &Credentials,
    ) -> Self {
        let transport = Arc::new(settings(room.min(MAX_DATAGRAM) as u16));
        let mut client = ClientConfig::new(tls.client.clone());
        client.transport_config(transport.clone());
        let mut server = ServerConfig::with_crypto(tls.server.clone());
        server.transport_config(transport).migration(false);
        // With this key, the next process at this address can tell the peer that this one has ended (K9).
        let mut endpoint = EndpointConfig::new(Arc::new(secret.derive(&format!("reset {own} {peer}"))));
        endpoint.cid_generator(|| Box::new(RandomConnectionIdGenerator::new(8)));
        endpoint.max_udp_payload_size(MAX_DATAGRAM as u16).expect("the size is within QUIC's limits");
        Self {
            trouble: None,
            peer,
            port,
            endpoint: Endpoint::new(Arc::new(endpoint), Some(Arc::new(server)), true, None),
            client,
            arrivals: Blocks::new(READ),
            outgoing: Vec::new(),
            segment: 0,
            sent: 0,
        }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.port.socket.as_fd()
    }

    /// Starts a handshake.
    pub fn dial(&mut self, now: Instant) -> Result<Session, quinn_proto::ConnectError> {
        // The name is neither sent nor checked.
        let (handle, connection) = self.endpoint.connect(now, self.client.clone(), self.peer, "rank")?;
        Ok(Session { handle, connection })
    }

    /// Joins a handshake, once the caller has shown that it receives at the peer's address (K4).
    pub fn accept(&mut self, now: Instant, caller: Incoming) -> Result<Option<Session>, ConnectionError> {
        let mut answer = Vec::new();
        let session = if caller.may_retry() {
            let _ = self.endpoint.retry(caller, &mut answer).expect("it may be asked to retry");
            Ok(None)
        } else {
            let accepted = self.endpoint.accept(caller, now, &mut answer, None);
            accepted
                .map(|(handle, connection)| Some(Session { handle, connection }))
                .map_err(|error| error.cause)
        };
        self.tell(&answer);
        session
    }

    /// Turns a caller away, which makes it try again soon.
    pub fn refuse(&mut self, caller: Incoming) {
        let mut answer = Vec::new();
        let _ = self.endpoint.refuse(caller, &mut answer);
        self.tell(&answer);
    }

    /// Drops a connection without a word.
    pub fn forget(&mut self, session: &Session) {
        if !session.connection.is_drained() {
            self.endpoint.handle_event(session.handle, EndpointEvent::drained());
        }
    }

    /// Reads once, and gives `take` each datagram. Returns their size, or `None` if the socket is empty.
    #[inline]
    pub fn receive(&mut self, now: Instant, mut take: impl FnMut(&mut Self, Arrival)) -> Option<usize> {
        let received: io::Result<_> = with_scratch(|scratch| {
            let read = sys::receive_datagrams(&*self.port.socket, scratch)?;
            Ok((read, self.arrivals.copy(&scratch[..read.len])))
        });
        let (read, mut datagrams) = match received {
            Ok((read, datagrams)) if read.source == Some(self.peer) => (read, datagrams),
            // Between its bind and its connect, the socket took anybody's datagrams.
            Ok(_) => return Some(0),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Err(error) => {
                self.trouble = Some(error);
                return Some(0);
            }
        };
        while !datagrams.is_empty() {
            let (datagram, mut answer) = (datagrams.split_to(read.segment.min(datagrams.len())), Vec::new());
            match self.endpoint.handle(now, self.peer, None, None, datagram, &mut answer) {
                Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                    take(self, Arrival::Known(handle, event))
                }
                Some(DatagramEvent::NewConnection(caller)) => take(self, Arrival::Caller(Box::new(caller))),
                Some(DatagramEvent::Response(_)) => self.tell(&answer),
                None => {}
            }
        }
        Some(read.len)
    }

    /// The next thing that has happened to a connection.
    pub fn event(&mut self, Session { handle, connection }: &mut Session) -> Option<Event> {
        while let Some(request) = connection.poll_endpoint_events() {
            self.endpoint
                .handle_event(*handle, request)
                .into_iter()
                .for_each(|reply| connection.handle_event(reply));
        }
        connection.poll()
    }

    /// Runs a connection's timers, and sends what it has until the socket is full.
    pub fn transmit(&mut self, now: Instant, connection: &mut Connection) {
        if connection.poll_timeout().is_some_and(|due| due <= now) {
            connection.handle_timeout(now);
        }
        while self.flush() {
            let count = datagrams_per_send(connection);
            let Some(transmit) = connection.poll_transmit(now, count, &mut self.outgoing) else { break };
            self.segment = transmit.segment_size.unwrap_or(transmit.size);
        }
    }

    /// Sends one datagram, if the socket takes it.
    pub fn tell(&mut self, datagram: &[u8]) {
        if !datagram.is_empty()
            && let Err(error) = self.port.send(None, datagram, datagram.len())
        {
            self.trouble = Some(error);
        }
    }

    /// Whether datagrams wait for room in the socket.
    pub fn is_full(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub fn watch(&self, watch: &mut Watch) {
        watch.readable(&self.port.socket);
        if self.is_full() {
            watch.writable(&self.port.socket);
        }
    }

    /// True once no datagram waits.
    fn flush(&mut self) -> bool {
        while self.sent < self.outgoing.len() {
            match self.port.send(None, &self.outgoing[self.sent..], self.segment) {
                Ok(count) => self.sent += count * self.segment,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) => (self.trouble, self.sent) = (Some(error), self.outgoing.len()),
            }
        }
        self.outgoing.clear();
        self.sent = 0;
        true
    }
}

/// How many of a connection's datagrams one system call takes.
pub(super) fn datagrams_per_send(connection: &Connection) -> usize {
    (SEND_BYTES / usize::from(connection.current_mtu())).min(SEND_DATAGRAMS)
}

/// One stream each way (K6), no idle timeout (K8), and datagrams as large as the route takes.
fn settings(datagram: u16) -> TransportConfig {
    let (mut settings, mut acks, mut discovery) =
        (TransportConfig::default(), AckFrequencyConfig::default(), MtuDiscoveryConfig::default());
    acks.max_ack_delay(Some(ACK_DELAY));
    discovery.upper_bound(datagram);
    settings
        .max_concurrent_uni_streams(1u8.into())
        .max_concurrent_bidi_streams(0u8.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(MAX_WINDOW.into())
        .congestion_controller_factory(Arc::new(Advisory))
        .max_idle_timeout(None)
        .initial_rtt(FIRST_RTT)
        .ack_frequency_config(Some(acks))
        .initial_mtu(datagram)
        .mtu_discovery_config(Some(discovery));
    settings
}
