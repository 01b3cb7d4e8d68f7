//! Dialling a card: once, no sooner than another card would, and with chosen sequence numbers (N1, N6).

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::WORD;
use rustix::net::sockopt;

use super::close;
use super::sequence::{self, Steered};
use crate::packets::{LINE, MAX_PACKET, padded_len};
use crate::process::Descriptor;
use crate::route::patience;
use crate::tcp::HEADERS;
use crate::tcp::dial::{begin, is_connected};
use crate::tcp::door::new_socket;
use crate::{Network, Watch, arp, sys};

/// The SYNs that one try sends again. The kernel ends a try, not this rank: a SYN that still waited
/// for ARP would later open a session on the card, and its answer would draw a reset (N7).
const SYN_RETRIES: libc::c_int = 2;

/// How long a try that is under way has to succeed once the card has dialled, before a fresh one joins it.
const GRACE: Duration = Duration::from_millis(5);

/// Where the order of the card's sessions matters, its own dial is the cue. Without one, the first try comes
/// after this long, and the others after that pause.
const DEFERRAL: Duration = Duration::from_secs(5);
const SLOW_RETRY: Duration = Duration::from_secs(1);

/// The bytes that timestamps take from each segment.
const TIMESTAMPS: usize = 12;

/// The smallest packet that is chosen so that it divides a message, and the largest message for which one is.
const SMALLEST_DIVISOR: usize = 12 * WORD;
const LARGEST_DIVIDED: usize = 2 * LINE + WORD;

pub(super) struct CardDial {
    node: Node,
    /// The payload that the connection is prepared for.
    payload: usize,
    /// What happened on the last try.
    pub outcome: String,
    /// When it was first advanced.
    began: Option<Instant>,
    tries: Vec<Dialled>,
    /// Whether no try has succeeded yet, and when the next then starts.
    wanted: bool,
    next: Option<Instant>,
    /// Whether tries keep out of the way of the card's own dials.
    defers: bool,
}

/// A connection to a card.
pub(super) struct Dialled {
    pub socket: Arc<Descriptor<TcpStream>>,
    /// The sequence number of its first byte, or why that could not be chosen.
    pub first: Result<u32, String>,
    /// The segments that it is limited to.
    pub packet: usize,
}

impl CardDial {
    /// The dial at start-up.
    pub fn first(network: &Network, node: Node) -> Self {
        let card = network.members[node];
        let mut dial = Self::new(node, card.max_segment_size);
        // Between two ranks every session leads to the right one.
        dial.defers =
            network.members.len() > 2 && !network.settle.is_zero() && !card.address.ip().is_loopback();
        dial
    }

    /// A dial for a connection whose messages will have `payload` bytes.
    pub fn new(node: Node, payload: usize) -> Self {
        Self {
            node,
            payload,
            outcome: "it did not answer".into(),
            began: None,
            tries: Vec::new(),
            wanted: true,
            next: None,
            defers: false,
        }
    }

    /// The card has dialled this rank, so it listens, and may soon send on the session that this dial opens.
    pub fn hurry(&mut self) {
        self.defers = false;
        self.next = Some(Instant::now() + if self.tries.is_empty() { Duration::ZERO } else { GRACE });
    }

    /// Goes as far as it can without waiting, and returns the connections that are open: hardly ever more than one.
    ///
    /// A try that is under way when another succeeds goes on, since the card may have made a session for it.
    pub fn advance(&mut self, network: &Network) -> Vec<Dialled> {
        if self.began.is_none() {
            let now = *self.began.insert(Instant::now());
            self.next = Some(if self.defers { now + DEFERRAL.min(network.timeout / 4) } else { now });
        }
        let mut open = self.collect();
        if open.is_empty() && self.wanted && self.next.take_if(|next| *next <= Instant::now()).is_some() {
            match self.start(network) {
                Ok(dialled) => self.tries.push(dialled),
                Err(error) => self.failed(&error),
            }
            open = self.collect();
        }
        self.wanted &= open.is_empty();
        open
    }

    pub fn watch(&self, watch: &mut Watch) {
        self.tries.iter().for_each(|dialled| watch.writable(&dialled.socket));
        if let Some(next) = self.next.filter(|_| self.wanted) {
            watch.at_most(next.saturating_duration_since(Instant::now()));
        }
    }

    fn collect(&mut self) -> Vec<Dialled> {
        let mut open = Vec::new();
        for dialled in std::mem::take(&mut self.tries) {
            match is_connected(&dialled.socket) {
                Ok(true) => open.push(dialled),
                Ok(false) => self.tries.push(dialled),
                Err(error) => self.failed(&error),
            }
        }
        open
    }

    fn failed(&mut self, error: &io::Error) {
        self.outcome = match error.kind() {
            io::ErrorKind::HostUnreachable => format!("it {}", arp::SILENT),
            io::ErrorKind::ConnectionRefused => {
                format!("it is up, but its host has not opened this port: {error}")
            }
            io::ErrorKind::TimedOut => "it did not answer".into(),
            _ => error.to_string(),
        };
        let pause = if self.defers {
            SLOW_RETRY
        } else {
            patience(self.began.map(|began| began.elapsed()).unwrap_or_default())
        };
        self.next.get_or_insert(Instant::now() + pause);
    }

    fn start(&self, network: &Network) -> io::Result<Dialled> {
        let card = network.members[self.node];
        let room = network.mtu(self.node).map_err(io::Error::other)?.saturating_sub(HEADERS);
        let packet = packet_size(card.max_segment_size, room);
        let (socket, first, options) =
            match sequence::steer(network.address().ip(), first_offset(self.payload)) {
                // No card has timestamps, but a program on this host that stands in for one does.
                Ok(Steered { socket, first, timestamps }) => (
                    socket,
                    Ok(first),
                    if timestamps && card.address.ip().is_loopback() { TIMESTAMPS } else { 0 },
                ),
                Err(error) => (new_socket(card.address)?, Err(error.to_string()), 0),
            };
        socket.set_tcp_mss((packet + options) as u32)?;
        sys::set_option(&socket, libc::IPPROTO_TCP, libc::TCP_SYNCNT, SYN_RETRIES)?;
        // The card's window is the limit, and a default such as BBR would pace with timers. A refusal costs only speed.
        let _ = sockopt::set_tcp_congestion(&socket, "reno");
        let socket = begin(socket, network, self.node)?.socket;
        close::guard(&socket);
        Ok(Dialled { socket, first, packet })
    }
}

/// The size of packets, on a route with `room`, to a card whose full messages have `payload` bytes.
///
/// One that divides a full message lets a single write hold many of them.
fn packet_size(payload: usize, room: usize) -> usize {
    let (message, most) = (padded_len(payload), room.min(MAX_PACKET) / WORD * WORD);
    if message <= most {
        return message;
    }
    let mut sizes = (SMALLEST_DIVISOR..=most).rev().step_by(WORD);
    sizes.find(|&size| message <= LARGEST_DIVIDED && message.is_multiple_of(size)).unwrap_or(most)
}

/// How far behind a line a stream should start, to carry the most messages of `payload` bytes (N2).
///
/// Messages of an even number of words that start at a line never end one word before one. With an odd
/// number every 1024th does, so the stream starts as if one just had.
fn first_offset(payload: usize) -> usize {
    let message = padded_len(payload);
    if message.is_multiple_of(2 * WORD) { 0 } else { (message - WORD) % LINE }
}

/// A try may have succeeded since it was last looked at.
impl Drop for CardDial {
    fn drop(&mut self) {
        self.tries.iter().for_each(|dialled| _ = close::silence(&dialled.socket));
    }
}
