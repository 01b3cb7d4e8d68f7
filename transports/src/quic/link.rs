//! The link to a peer that has proved itself: one stream each way, with messages end to end (K6 to K10).

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{LinkError, Taken};
use bytes::Bytes;
use quinn_proto::{ConnectionError, Dir, Event, ReadError, StreamId, WriteError};

use super::outbox::Outbox;
use super::window::window;
use super::wire::{Arrival, MIN_DATAGRAM, Session, Wire, datagrams_per_send};
use crate::Watch;
use crate::delivery::{cut_short, holds_data};
use crate::greeting::Greeting;
use crate::inbox::Inbox;
use crate::packets::Sender;

/// The most bytes that move from the stream to the inbox at once.
const RUN: usize = 64 << 10;
/// The same until a run has filled it, so that an idle link touches little memory.
const FIRST_RUN: usize = 2 << 10;

/// The most reads in one call.
const READS: usize = 256;

/// What QUIC adds to a datagram at most, and room for an acknowledgement in each send.
const OVERHEAD: usize = 40;
const ACK_ROOM: usize = 128;

/// A rank acknowledges at once after this many bytes, and when it has run out of input after this many.
/// Less than that waits for a message to travel with, or for [`Link::progress`].
const ACK_BUSY: usize = 120 << 10;
const ACK_IDLE: usize = MIN_DATAGRAM;

/// A rank that only sends reads its acknowledgements after this many flushes.
const FLUSHES_PER_LOOK: u32 = 32;

/// The silence after which a peer is pinged, so that its host reports a process that has ended.
const PROBE_AFTER: Duration = Duration::from_millis(400);

/// How long a peer has to disprove such a report, which anybody can forge.
const DOUBT: Duration = Duration::from_millis(200);

/// How many times the last datagram is sent, since nobody stays to repeat it.
const GOODBYES: usize = 3;

pub(super) struct Link {
    pub inbox: Inbox,
    outbox: Outbox,
    pub wire: Wire,
    session: Session,
    /// The streams, once they are open.
    outgoing: Option<StreamId>,
    incoming: Option<StreamId>,
    /// Why the connection is over. What it has delivered can still be read.
    lost: Option<LinkError>,
    /// Whether the stream may have something that was not read.
    unread: bool,
    /// The most bytes to move to the inbox at once.
    most: usize,
    /// Bytes that have come since this rank last spoke, and flushes since it last listened.
    unanswered: usize,
    flushes: u32,
    /// If the last flush fell short: whether another might do better.
    held: Option<bool>,
    /// Whether the outbox has taken data since it was last found to be delivered.
    has_sent_data: bool,
    probe_after: Duration,
    probe_at: Instant,
    /// When the peer counts as gone, unless it is heard.
    gone_at: Option<Instant>,
}

impl Link {
    /// Takes over a connection, and sends `greeting` on it. Its pings are `spacing` times rarer than in a small job.
    pub fn new(wire: Wire, session: Session, greeting: &[u8; WORD], spacing: u32) -> Self {
        let datagram = usize::from(session.connection.current_mtu());
        let one_send = datagrams_per_send(&session.connection) * (datagram - OVERHEAD) - ACK_ROOM;
        let mut link = Self {
            inbox: Inbox::lazy(RUN + 2 * WORD),
            outbox: Outbox::new(one_send, greeting),
            wire,
            session,
            outgoing: None,
            incoming: None,
            lost: None,
            unread: true,
            most: FIRST_RUN,
            unanswered: 0,
            flushes: 0,
            held: None,
            has_sent_data: false,
            probe_after: PROBE_AFTER * spacing,
            probe_at: Instant::now() + PROBE_AFTER * spacing,
            gone_at: None,
        };
        link.speak(Instant::now());
        link
    }

    /// Takes the peer's greeting, which precedes its messages, if it has come.
    pub fn greeting(&mut self) -> Result<Option<Greeting>, LinkError> {
        self.pull(WORD - self.inbox.len(), None);
        let Some(word) = self.inbox.word() else {
            return self.inbox.ending().cloned().map_or(Ok(None), Err);
        };
        Greeting::decode(&word).map(Some).ok_or_else(|| LinkError::Malformed("it sent no greeting".into()))
    }

    /// The inbox, after a look at the stream and the socket if it had nothing to offer.
    #[inline]
    pub fn fill(&mut self) -> &mut Inbox {
        if !self.inbox.ready() {
            self.look(|link| {
                link.pull(RUN, None);
                link.inbox.ready()
            });
        }
        &mut self.inbox
    }

    /// The same with no look at the socket.
    pub fn unpack(&mut self) -> &mut Inbox {
        if !self.inbox.ready() {
            self.pull(RUN, None);
        }
        &mut self.inbox
    }

    /// Moves the next bytes of the current payload to `into`, past the inbox if that is empty.
    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let (wanted, mut len) = (into.len().min(self.inbox.left()), 0);
        if wanted > 0 && !self.inbox.ready() {
            self.look(|link| {
                len = link.pull(wanted, Some(into));
                len > 0 || link.inbox.ready()
            });
            self.inbox.bypassed(len);
        }
        if len > 0 { Ok(len) } else { self.inbox.read(into) }
    }

    /// Empties the socket, runs the timers and answers the peer.
    pub fn progress(&mut self) {
        let now = Instant::now();
        let emptied = self.listen(now);
        if self.lost.is_some() {
            return;
        }
        let refused =
            self.wire.trouble.take().is_some_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        if emptied && self.gone_at.is_some_and(|at| at <= now) {
            return self.lose(LinkError::Closed);
        } else if self.probe_at <= now || (refused && self.gone_at.is_none()) {
            self.session.connection.ping();
            self.probe_at = now + self.probe_after;
        }
        if refused {
            self.gone_at.get_or_insert(now + DOUBT);
        }
        self.speak(now);
    }

    /// Whether [`progress`](Self::progress) has something to do at `now` even if the socket is empty.
    pub fn is_due(&mut self, now: Instant) -> bool {
        !self.is_sent() || self.next_timer(now).is_some_and(|due| due <= now)
    }

    /// Stops watching for room, which a call that has failed was waiting for.
    pub fn give_up(&mut self) {
        self.held = None;
    }

    pub fn watch(&mut self, reading: bool, watch: &mut Watch) {
        if reading && !self.inbox.ready() {
            self.pull(RUN, None);
        }
        let room = self.held.as_mut().is_some_and(std::mem::take);
        if room || (reading && self.inbox.ready()) {
            watch.at_most(Duration::ZERO);
        }
        if self.lost.is_none() {
            let now = Instant::now();
            if let Some(due) = self.next_timer(now) {
                watch.at_most(due.saturating_duration_since(now));
            }
            self.wire.watch(watch);
        }
    }

    /// Sends what waits and drops what arrives. True once closing could lose nothing more (K10).
    ///
    /// # Errors
    ///
    /// If the connection has ended with data that the peer did not acknowledge.
    pub fn wind_down(&mut self) -> Result<bool, LinkError> {
        self.progress();
        // A peer that is closing too may need room to finish.
        while self.pull(RUN, None) > 0 {
            self.inbox.discard();
        }
        match self.lost.clone() {
            Some(cause) if self.owes_data() => Err(cut_short(&cause)),
            Some(_) => Ok(true),
            None => Ok(self.outbox.is_delivered()),
        }
    }

    /// Whether some of the program's data is not known to have arrived.
    pub fn owes_data(&mut self) -> bool {
        self.has_sent_data = self.has_sent_data && !self.outbox.is_delivered();
        self.has_sent_data
    }

    fn next_timer(&mut self, now: Instant) -> Option<Instant> {
        let owed = (self.unanswered > 0 || self.wire.trouble.is_some()).then_some(now);
        let timers = [Some(self.probe_at), self.gone_at, self.session.connection.poll_timeout(), owed];
        timers.into_iter().flatten().min()
    }

    /// Reads the socket until `found` has something for the caller.
    #[inline]
    fn look(&mut self, mut found: impl FnMut(&mut Self) -> bool) {
        if found(self) {
            return;
        }
        let now = Instant::now();
        let idle = (0..READS)
            .find_map(|_| if self.receive(now) { found(self).then_some(false) } else { Some(true) });
        if self.unanswered >= if idle == Some(false) { ACK_BUSY } else { ACK_IDLE } {
            self.speak(now);
        }
    }

    /// Moves up to `limit` bytes from the stream to `into`, or else to the inbox, and says how many.
    #[inline]
    fn pull(&mut self, limit: usize, into: Option<&mut [u8]>) -> usize {
        if !self.unread {
            return 0;
        }
        let limit = if into.is_some() { limit } else { limit.min(self.most) };
        let connection = &mut self.session.connection;
        self.incoming = self.incoming.or_else(|| connection.streams().accept(Dir::Uni));
        let (mut len, mut more_room, mut broken) = (0, false, false);
        if let Some(id) = self.incoming
            && let Ok(mut chunks) = connection.recv_stream(id).read(true)
        {
            let direct = into.is_some();
            let into = into.unwrap_or_else(|| self.inbox.spare(limit));
            while len < limit {
                match chunks.next(limit - len) {
                    Ok(Some(chunk)) => {
                        into[len..][..chunk.bytes.len()].copy_from_slice(&chunk.bytes);
                        len += chunk.bytes.len();
                    }
                    other => {
                        broken = !matches!(other, Err(ReadError::Blocked));
                        break;
                    }
                }
            }
            more_room = chunks.finalize().should_transmit();
            self.inbox.filled(if direct { 0 } else { len });
        }
        if broken {
            self.lose(LinkError::Malformed("it ended its stream and not the connection".into()));
        } else if more_room {
            self.speak(Instant::now());
        }
        self.unread = len == limit;
        if len == self.most {
            self.most = RUN;
        }
        if let Some(cause) = self.lost.as_ref().filter(|_| !self.unread) {
            self.inbox.end(cause.clone());
        }
        len
    }

    /// Reads the socket, and says whether that emptied it.
    fn listen(&mut self, now: Instant) -> bool {
        self.flushes = 0;
        (0..READS).any(|_| !self.receive(now))
    }

    /// Reads once. False if nothing more can be read now.
    #[inline]
    fn receive(&mut self, now: Instant) -> bool {
        if self.lost.is_some() {
            return false;
        }
        let mut heard = false;
        let read = self.wire.receive(now, |wire, arrival| match arrival {
            Arrival::Known(_, event) => {
                self.session.connection.handle_event(event);
                heard = true;
            }
            // It belongs to the next job on these ports.
            Arrival::Caller(caller) => wire.refuse(*caller),
        });
        if heard {
            (self.probe_at, self.gone_at) = (now + self.probe_after, None);
            (self.unread, self.flushes, self.held) = (true, 0, self.held.and(Some(true)));
            self.unanswered += read.unwrap_or(0);
            while let Some(event) = self.wire.event(&mut self.session) {
                if let Event::ConnectionLost { reason } = event {
                    // If this end broke the connection off, the peer learns why.
                    self.wire.transmit(now, &mut self.session.connection);
                    self.lose(link_error(reason));
                }
            }
        }
        read.is_some()
    }

    /// Hands quinn what the window allows, and sends that with whatever else is due.
    #[inline]
    fn speak(&mut self, now: Instant) {
        if self.lost.is_some() {
            return;
        }
        let (was_sent, mut stopped) = (self.is_sent(), false);
        let connection = &mut self.session.connection;
        self.outgoing = self.outgoing.or_else(|| connection.streams().open(Dir::Uni));
        if let Some(id) = self.outgoing.filter(|_| !self.outbox.is_empty()) {
            let window = window(connection);
            connection.set_send_window(window);
            // A piece takes up window until all of it is acknowledged.
            self.outbox.offer(window as usize / 4, |piece| {
                let written = connection.send_stream(id).write_chunks(&mut [piece]);
                stopped = !matches!(written, Ok(_) | Err(WriteError::Blocked));
                written.map_or(0, |written| written.bytes)
            });
        }
        self.wire.transmit(now, connection);
        self.unanswered = 0;
        if stopped {
            self.lose(LinkError::Malformed("it stopped this rank's stream".into()));
        } else if !was_sent && self.is_sent() {
            self.held = self.held.and(Some(true));
        }
    }

    fn is_sent(&self) -> bool {
        self.outbox.is_empty() && !self.wire.is_full()
    }

    fn lose(&mut self, cause: LinkError) {
        self.lost.get_or_insert(cause);
        (self.unread, self.held) = (true, self.held.and(Some(true)));
    }
}

impl Sender for Link {
    #[inline]
    fn take(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        if let Some(cause) = &self.lost {
            return Err(cause.clone());
        }
        // What the peer has acknowledged is noted before a message follows that it need not acknowledge.
        self.has_sent_data = holds_data(header) || self.owes_data();
        Ok(self.outbox.take(&header.encode(), payload))
    }

    /// True once everything has been sent once. [`Link::progress`] repeats what gets lost.
    fn flush(&mut self) -> Result<bool, LinkError> {
        if !self.is_sent() {
            let now = Instant::now();
            self.speak(now);
            self.flushes += 1;
            if !self.is_sent() || self.flushes >= FLUSHES_PER_LOOK {
                self.listen(now);
                self.speak(now);
            }
        }
        self.held = (!self.is_sent() && self.lost.is_none()).then_some(false);
        self.lost.clone().filter(|_| !self.is_sent()).map_or(Ok(self.is_sent()), Err)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let (connection, now, mut goodbye) = (&mut self.session.connection, Instant::now(), Vec::new());
        if !connection.is_closed() {
            connection.close(now, 0u8.into(), Bytes::new());
            let _ = connection.poll_transmit(now, 1, &mut goodbye);
            (0..GOODBYES).for_each(|_| self.wire.tell(&goodbye));
        }
    }
}

fn link_error(cause: ConnectionError) -> LinkError {
    match cause {
        ConnectionError::ApplicationClosed(_) | ConnectionError::Reset => LinkError::Closed,
        // A goodbye takes this form while the other end still holds the handshake's keys.
        ConnectionError::ConnectionClosed(close)
            if close.error_code == quinn_proto::TransportErrorCode::APPLICATION_ERROR =>
        {
            LinkError::Closed
        }
        ConnectionError::TransportError(error) => LinkError::Malformed(error.to_string()),
        other => LinkError::System(format!("the QUIC connection failed: {other}")),
    }
}
