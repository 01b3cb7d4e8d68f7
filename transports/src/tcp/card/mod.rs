//! The link to an FPGA: two connections, either of which may carry its messages (T2, T4).

mod close;
mod connection;
mod dial;
mod engine;
mod reserve;
mod retransmission;
mod sender;
mod sequence;

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::LinkError;
use rustix::event::{self, PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

pub(super) use self::close::LAST_ACKS;
use self::dial::CardDial;
use self::sender::Sender;
use super::HEADERS;
use super::reader::Reader;
use crate::process::Descriptor;
use crate::route::{USUAL_MTU, no_link};
use crate::{Network, Symptom, Watch, arp};

/// The most connections kept with one FPGA, which has use for two.
const CONNECTIONS: usize = 4;

/// How long an FPGA that has closed our connection, and has never dialled, is given to do so.
const GRACE: Duration = Duration::from_secs(1);

/// How far this rank's dial may lag behind the card's before its host may have sent a message.
const LATE: Duration = Duration::from_millis(50);

/// Why upstream's EasyNet hosts send to the wrong rank, and the cure (N6).
const SESSION_TABLE: &str = "upstream's configure_tcp() for EasyNet takes a rank's number for that of its session, \
    which holds only for two ranks on freshly reset cards, and otherwise sends data to the wrong rank; make it store \
    the number that it reads after each dial in ranks[i].session_id";

pub(super) struct CardLink {
    /// Absent until our dial succeeds.
    sender: Option<Sender>,
    node: Node,
    /// The largest payload that it should send.
    payload: usize,
    dial: CardDial,
    /// The first is the one that the current message is on.
    readers: Vec<Reader>,
    /// Whether the last look found a message, so that the next is likely to.
    busy: bool,
    /// When the FPGA first dialled.
    dialled: Option<Instant>,
    /// How long after that this rank's own dial succeeded.
    lag: Duration,
    has_spoken: bool,
    /// The window scale in its own dial.
    scale: u8,
    /// When and why the last connection ended.
    last_end: Option<(Instant, LinkError)>,
    ending: Option<LinkError>,
}

impl CardLink {
    pub fn new(network: &Network, node: Node) -> Self {
        Self {
            sender: None,
            node,
            payload: network.members[network.local].max_segment_size,
            dial: CardDial::first(network, node),
            readers: Vec::new(),
            busy: false,
            dialled: None,
            lag: Duration::ZERO,
            has_spoken: false,
            scale: 0,
            last_end: None,
            ending: None,
        }
    }

    /// Goes on dialling, without waiting.
    pub fn dial(&mut self, network: &Network) -> io::Result<()> {
        for dialled in self.dial.advance(network) {
            self.readers.push(Reader::of_at_most(self.payload, dialled.socket.clone()));
            if self.sender.is_none() {
                let sender = self.sender.insert(Sender::new(network, self.node, dialled)?);
                if let Some(dialled) = self.dialled {
                    self.lag = dialled.elapsed();
                    sender.note_dial(self.scale);
                }
                // Without `settle` the program has barriers of its own, and so knows its hosts.
                if sender.engine.is_card && network.members.len() > 2 && !network.settle.is_zero() {
                    tracing::warn!(
                        "rank {} is one of {} ranks on TCP: {SESSION_TABLE}",
                        self.node,
                        network.members.len()
                    );
                }
            }
        }
        Ok(())
    }

    /// The sending side, once this rank's dial has succeeded.
    #[inline]
    pub fn sender(&mut self) -> Result<&mut Sender, LinkError> {
        self.sender.as_mut().ok_or_else(|| no_link(self.node))
    }

    /// Whether nothing has been sent yet, and the card's own dial may still have something to tell.
    #[inline]
    pub fn is_unmet(&self) -> bool {
        self.dialled.is_none() && self.sender.as_ref().is_some_and(|sender| !sender.has_sent())
    }

    /// Why this rank's dial has not succeeded, if it has not.
    pub fn unreached(&self) -> Option<&str> {
        self.sender.is_none().then_some(&self.dial.outcome)
    }

    /// Adds a connection that the FPGA dialled, and what was read from it. False if there are too many.
    pub fn accepted(&mut self, socket: Arc<Descriptor<TcpStream>>, first_bytes: &[u8]) -> bool {
        if self.readers.len() >= CONNECTIONS {
            return false;
        }
        self.scale = self.scale.max(engine::offered_scale(&socket));
        close::guard(&socket);
        let mut reader = Reader::of_at_most(self.payload, socket);
        reader.inbox.push(first_bytes);
        self.readers.push(reader);
        let is_first = self.dialled.is_none();
        self.dialled.get_or_insert_with(Instant::now);
        match &mut self.sender {
            None => self.dial.hurry(),
            Some(sender)
                if is_first && sender.engine.is_card && sender.has_released() && !self.has_spoken =>
            {
                let cause = "its host set it up only after this rank had given up waiting for that, and had sent messages";
                self.ending = Some(sender.fail(LinkError::Lost(cause.into())));
            }
            Some(sender) => sender.note_dial(self.scale),
        }
        true
    }

    #[inline]
    pub fn header(&mut self) -> Result<Option<Header>, LinkError> {
        let is_next = self.busy && self.ending.is_none() && self.readers[0].inbox.has_next();
        if is_next || self.find_message()? { self.readers[0].header() } else { Ok(None) }
    }

    /// Puts first a connection that has a header, if any has.
    fn find_message(&mut self) -> Result<bool, LinkError> {
        if let Some(ending) = &self.ending {
            return Err(ending.clone());
        }
        if !self.readers.iter().any(|reader| reader.inbox.ready()) {
            self.fill();
        }
        let found = self.readers.iter().position(|reader| reader.inbox.has_next());
        self.busy = found.is_some();
        let Some(index) = found else {
            return self.retire().map(|()| false);
        };
        self.readers.swap(0, index);
        if !std::mem::replace(&mut self.has_spoken, true)
            && let Some(sender) = &mut self.sender
        {
            sender.settle.end();
        }
        Ok(true)
    }

    /// The connection that the current message is on.
    #[inline]
    pub fn current(&mut self) -> Result<&mut Reader, LinkError> {
        self.readers.first_mut().ok_or(LinkError::Closed)
    }

    /// Whether [`review`](Self::review) must also run between calls.
    pub fn needs_review(&self) -> bool {
        self.sender.as_ref().is_some_and(|sender| sender.engine.has_ring() || !sender.settle.is_over())
    }

    /// Ends a link whose card has been harmed (N8), or that has no connection left, unless one may yet come (T4).
    pub fn review(&mut self, network: &Network, caller_waits: impl FnOnce() -> bool) {
        if let Some(sender) = &mut self.sender {
            if let Some(loss) = sender.review() {
                self.ending.get_or_insert_with(|| loss.clone());
                self.readers.iter_mut().for_each(|reader| reader.inbox.end(loss.clone()));
            }
            // Only the first connection can make this fail.
            let _ = self.dial(network);
        }
        if let (true, Some((when, cause))) = (self.readers.is_empty(), &self.last_end)
            && (self.dialled.is_some() || (when.elapsed() >= GRACE && !caller_waits()))
        {
            self.ending = Some(cause.clone());
        }
    }

    pub fn watch(&self, reading: bool, watch: &mut Watch) {
        self.dial.watch(watch);
        if let Some(sender) = &self.sender {
            sender.watch(watch);
        }
        match self.readers.first() {
            _ if !reading => {}
            _ if self.ending.is_some() => watch.at_most(Duration::ZERO),
            None => watch.at_most(if self.dialled.is_some() { Duration::ZERO } else { GRACE / 4 }),
            Some(current) if current.inbox.left() > 0 => current.watch(watch),
            Some(_) => self.readers.iter().for_each(|reader| reader.watch(watch)),
        }
    }

    /// What may have stopped the card, the likeliest first.
    pub fn diagnose(&mut self, network: &Network) -> Vec<Symptom> {
        let Some(sender) = &mut self.sender else { return Vec::new() };
        let mut symptoms =
            Vec::from_iter(arp::symptom(network.address().ip(), network.members[self.node].address.ip()));
        if !sender.engine.is_card {
            symptoms.extend(sender.symptom());
            return symptoms;
        } else if self.dialled.is_some() || self.has_spoken {
            symptoms.extend(sender.symptom());
        } else {
            symptoms.extend(sender.symptom().filter(|_| sender.has_sent()));
            symptoms.push(Symptom::Cause(
                "has accepted this rank's connection but made none of its own: its host has not started, dialled \
                 before this rank listened, or is held off for a minute by the TIME_WAIT of a rank that was killed. Until it does, messages to it are held unless `settle` is 0s"
                    .into(),
            ));
        }
        let mtu = network.needed_mtu(HEADERS, 1);
        let narrow = format!("sends packets that need MTU {mtu}, which a switch on the way may lack");
        let narrow = Some(narrow).filter(|_| mtu > USUAL_MTU);
        if self.readers.first().is_some_and(|reader| reader.inbox.left() > 0) {
            let why = narrow.iter().map(|narrow| format!(", and {narrow}")).collect::<String>();
            symptoms.push(Symptom::Cause(format!("has stopped in the middle of a message{why}")));
        } else if !self.has_spoken && sender.has_sent() {
            symptoms.push(sender.settle.too_short());
        }
        if self.lag > LATE && !self.has_spoken {
            let lag = self.lag;
            symptoms.push(Symptom::Cause(format!("accepted this rank's connection only {lag:.1?} after making its own, and hangs if it sent on that session before: {SESSION_TABLE}")));
        } else if network.members.len() > 2 || !self.has_spoken {
            symptoms.push(Symptom::Hint(format!("may send on the wrong connection: {SESSION_TABLE}")));
        }
        symptoms.extend(narrow.map(Symptom::Hint));
        symptoms
    }

    /// Sends what waits and drops what arrives. True once the card has everything.
    pub fn wind_down(&mut self) -> Result<bool, LinkError> {
        self.readers.iter_mut().for_each(|reader| reader.discard());
        self.sender.as_mut().map_or(Ok(true), Sender::is_delivered)
    }

    /// Readies every connection to be dropped, and says whether the card will not notice that (N7).
    pub fn silence(&self) -> bool {
        let reading = self.readers.iter().map(|reader| &**reader.socket);
        let sending = self.sender.iter().flat_map(Sender::sockets);
        reading.chain(sending).filter(|socket| !close::silence(socket)).count() == 0
    }

    /// Reads what has arrived, with one system call if nothing has. Unlike a read, a poll does not contend
    /// with the arriving segments for the socket's lock.
    fn fill(&mut self) {
        if self.busy {
            self.readers.iter_mut().take(1).for_each(Reader::fill);
            return;
        }
        let mut fds: SmallVec<[_; CONNECTIONS + 1]> =
            self.readers.iter().map(|reader| PollFd::new(&*reader.socket, PollFlags::IN)).collect();
        if event::poll(&mut fds, Some(&Timespec::default())).is_ok_and(|count| count > 0) {
            let events: SmallVec<[_; CONNECTIONS + 1]> = fds.into_iter().map(|fd| fd.revents()).collect();
            let stirring = self.readers.iter_mut().zip(events).filter(|(_, events)| !events.is_empty());
            stirring.for_each(|(reader, _)| reader.fill());
        }
    }

    /// Drops the connections that ended between messages. One that ended within a header ends the link.
    fn retire(&mut self) -> Result<(), LinkError> {
        for reader in self.readers.extract_if(.., |reader| reader.inbox.ending().is_some()) {
            let cause = reader.inbox.ending().cloned().unwrap_or(LinkError::Closed);
            if reader.inbox.len() > 0 {
                self.ending = Some(cause.clone());
            }
            self.last_end = Some((Instant::now(), cause));
        }
        self.ending.clone().map_or(Ok(()), Err)
    }
}

/// A start-up that fails must not upset the card either.
impl Drop for CardLink {
    fn drop(&mut self) {
        self.silence();
    }
}
