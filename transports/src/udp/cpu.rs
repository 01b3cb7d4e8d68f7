//! The link to another CPU rank: numbered datagrams, sent against credit (D8 to D12).

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{LinkError, Taken};
use zerocopy::{IntoBytes, TryFromBytes};

use super::datagram::{Batch, PREFIX, Prefix, Purpose, cost};
use super::port::{Port, READ, with_scratch};
use crate::delivery::{cut_short, holds_data};
use crate::greeting::Greeting;
use crate::inbox::Inbox;
use crate::packets::{MAX_PACKET, Sender};
use crate::process::Descriptor;
use crate::route::{USUAL_MTU, link_error};
use crate::{Watch, sys};

/// Socket memory that is kept for datagrams other than data.
const RESERVE: u64 = 16 * cost(PREFIX);

/// The most credit that a peer holds, which is at most half as many bytes.
const MAX_WINDOW: u64 = 2 << 20;

/// The least credit that keeps a link moving, given that it is returned by quarters.
const MIN_WINDOW: u64 = 2 * cost(MAX_PACKET);

/// No credit is returned while the caller leaves this many bytes untaken.
const BACKLOG: usize = 256 << 10;

/// The silence after which a waiting rank asks for a status. It doubles while no answer comes.
const PROBE_AFTER: Duration = Duration::from_millis(250);

/// The most links of a rank that knock at one time. Each takes a descriptor and an ephemeral port.
const KNOCKERS: usize = 16;

/// The most reads in one call: more than a window holds.
const READS: usize = (MAX_WINDOW / cost(0)) as usize + 64;

pub(super) struct CpuLink {
    pub inbox: Inbox,
    /// The peer's greeting, once it has come.
    pub greeting: Option<Greeting>,
    /// Whether anything has come, which shows that the peer is bound.
    pub heard: bool,
    own_greeting: [u8; WORD],
    port: Port,
    peer: Option<SocketAddr>,
    batch: Batch,
    outgoing: Flow,
    incoming: Flow,
    /// Credit that fits this rank's socket.
    window: u64,
    held_by: Option<Obstacle>,
    /// Whether the peer's host has reported its port closed.
    pub gone: bool,
    probe_at: Option<Instant>,
    probe_after: Duration,
    /// While probes go unanswered: the socket that knocks, and when it last did.
    knocker: Option<Knocker>,
    probing: Probing,
    /// Whether the batch holds any of the program's data.
    batch_has_data: bool,
    /// The total cost up to the last of that data, and up to what the peer has sent a receipt for (D12).
    owed: u64,
    receipted: u64,
    /// Whether this rank is closing, and so probes for a receipt.
    closing: bool,
}

/// What the links of one rank share, so that its probes and knocks do not grow with the job.
#[derive(Clone)]
pub(super) struct Probing {
    /// The first silence after which a peer is probed.
    period: Duration,
    knockers: Arc<Permits>,
}

/// Each [`Knocker`] holds a clone of what is inside.
#[derive(Default)]
struct Permits(Arc<()>);

impl Probing {
    /// Probes that are `spacing` times rarer than in a small job.
    pub fn new(spacing: u32) -> Self {
        Self { period: PROBE_AFTER * spacing, knockers: Arc::default() }
    }
}

struct Knocker {
    socket: Descriptor<UdpSocket>,
    last: Instant,
    _permit: Arc<()>,
}

/// One direction's accounts, from the start of the link.
#[derive(Default)]
struct Flow {
    datagrams: u32,
    spent: u64,
    credit: u64,
}

#[derive(PartialEq)]
enum Obstacle {
    Credit,
    Socket,
}

impl CpuLink {
    /// A link over `port`, whose route's datagrams hold `room` bytes.
    pub fn new(port: Port, room: usize, own_greeting: [u8; WORD], probing: Probing) -> io::Result<Self> {
        let buffer = port.socket.recv_buffer_size()? as u64;
        // Linux may go on charging a quarter of the buffer for datagrams that were read.
        let window = (buffer * 3 / 4).saturating_sub(RESERVE).min(MAX_WINDOW);
        if window < MIN_WINDOW {
            return Err(io::Error::other(format!(
                "a socket gets only {buffer} bytes; raise net.core.rmem_max"
            )));
        }
        Ok(Self {
            inbox: Inbox::lazy(2 * READ),
            greeting: None,
            heard: false,
            own_greeting,
            peer: port.socket.peer_addr()?.as_socket(),
            port,
            batch: Batch::new(room.clamp(PREFIX + WORD, MAX_PACKET)),
            outgoing: Flow::default(),
            incoming: Flow::default(),
            window,
            held_by: None,
            gone: false,
            probe_at: None,
            probe_after: probing.period,
            knocker: None,
            probing,
            batch_has_data: false,
            owed: 0,
            receipted: 0,
            closing: false,
        })
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.port.socket.as_fd()
    }

    /// Sends what waits and drops what arrives. True once closing could lose nothing more (D12).
    ///
    /// # Errors
    ///
    /// If the link has ended with data for which no receipt came.
    pub fn wind_down(&mut self) -> Result<bool, LinkError> {
        // A peer that is closing too may need credit to finish.
        self.inbox.discard();
        self.drain();
        let flushed = self.flush();
        if !self.owes_data() {
            return Ok(flushed != Ok(false));
        }
        // A report of a closed port comes ahead of the receipt that the peer has left.
        self.drain();
        if let Some(cause) = self.inbox.ending().or(flushed.as_ref().err()) {
            return if self.owes_data() { Err(cut_short(cause)) } else { Ok(true) };
        }
        if flushed == Ok(true) && !self.closing {
            self.closing = true;
            self.tell(Purpose::Query);
        }
        Ok(!self.owes_data())
    }

    /// Whether some of the program's data is not known to have arrived.
    pub fn owes_data(&self) -> bool {
        self.batch_has_data || self.receipted < self.owed
    }

    /// Reads until there is something for the caller, or the socket is empty.
    #[inline]
    pub fn fill(&mut self) -> &mut Inbox {
        if !self.inbox.ready() {
            let _ = (0..READS).any(|_| !self.receive() || self.inbox.ready());
            self.return_credit();
        }
        &mut self.inbox
    }

    /// Moves what the socket holds to the inbox, and answers the peer.
    pub fn drain(&mut self) {
        let _ = (0..READS).any(|_| !self.receive());
        self.return_credit();
    }

    /// Sends a datagram that holds no data. The loss of one is made good by a later one.
    pub fn tell(&mut self, purpose: Purpose) {
        let mut datagram = [0; PREFIX + WORD];
        let credit = if purpose == Purpose::Receipt {
            self.incoming.spent
        } else {
            self.incoming.credit = self.grant();
            self.incoming.credit
        };
        let prefix = Prefix::new(purpose, self.outgoing.datagrams, credit);
        datagram[..PREFIX].copy_from_slice(prefix.as_bytes());
        datagram[PREFIX..].copy_from_slice(&self.own_greeting);
        let len = if matches!(purpose, Purpose::Hello | Purpose::Welcome) { PREFIX + WORD } else { PREFIX };
        if let Err(error) = self.port.send(None, &datagram[..len], len) {
            self.gone |= self.is_started() && error.kind() == ErrorKind::ConnectionRefused;
        }
    }

    /// Stops watching for room, which a call that has failed was waiting for.
    pub fn give_up(&mut self) {
        self.held_by = None;
    }

    pub fn watch(&mut self, reading: bool, watch: &mut Watch) {
        if self.inbox.ending().is_none()
            && (reading || self.closing || self.held_by == Some(Obstacle::Credit))
        {
            watch.at_most(self.probe());
        }
        let ended = self.inbox.ending().is_some();
        let unblocked = match self.held_by {
            Some(Obstacle::Credit) => ended || self.affordable() > 0,
            Some(Obstacle::Socket) => {
                watch.writable(&self.port.socket);
                ended
            }
            None => false,
        };
        if unblocked || (reading && self.inbox.ready()) || (self.gone && !ended) {
            watch.at_most(Duration::ZERO);
        }
        if !ended {
            watch.readable(&self.port.socket);
        }
    }

    /// Asks a silent peer for its status, which shows a lost last datagram, lost credit or a process
    /// that has ended. Returns the time until the next probe.
    fn probe(&mut self) -> Duration {
        let now = Instant::now();
        if self.probe_at.is_some_and(|at| at <= now) {
            // Draining first lets the peer take any datagram but data as a sign that this socket has room.
            self.drain();
            self.tell(if self.closing { Purpose::Query } else { Purpose::Probe });
            self.probe_after = self.probe_after.saturating_mul(2);
            self.probe_at = None;
        }
        let next = *self.probe_at.get_or_insert(now + self.probe_after) - now;
        if self.probe_after == self.probing.period || !self.heard {
            self.knocker = None;
            return next;
        }
        self.gone |= self.knock(now).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        next.min(PROBE_AFTER)
    }

    /// Learns whether the peer's port is still open. Probes take room in the socket that holds this
    /// link's data, and so grow rare. A knock comes from another port, and takes none (D11).
    fn knock(&mut self, now: Instant) -> io::Result<()> {
        let Some(Knocker { socket, last, .. }) = &mut self.knocker else {
            if Arc::strong_count(&self.probing.knockers.0) > KNOCKERS {
                return Ok(());
            }
            let own = self.port.socket.local_addr()?.as_socket().zip(self.peer);
            let (own, peer) = own.ok_or(ErrorKind::NotConnected)?;
            let socket = Descriptor::open(|| UdpSocket::bind((own.ip(), 0)))?;
            socket.connect(peer).and_then(|()| socket.set_nonblocking(true))?;
            let knocker = Knocker { socket, last: now, _permit: Arc::clone(&self.probing.knockers.0) };
            return self.knocker.insert(knocker).socket.send(&[]).map(drop);
        };
        if now - *last >= PROBE_AFTER {
            *last = now;
            socket.send(&[])?;
        }
        socket.take_error()?.map_or(Ok(()), Err)
    }

    /// Reads once. False if nothing more can be read now.
    fn receive(&mut self) -> bool {
        self.inbox.ending().is_none() && with_scratch(|scratch| self.receive_into(scratch))
    }

    fn receive_into(&mut self, scratch: &mut [u8]) -> bool {
        match sys::receive_datagrams(&*self.port.socket, scratch) {
            // Between its bind and its connect, the socket took anybody's datagrams (D1).
            Ok(arrival) if arrival.source != self.peer => return true,
            Ok(arrival) => {
                let mut datagrams = scratch[..arrival.len].chunks(arrival.segment);
                if let Err(cause) = datagrams.try_for_each(|datagram| self.admit(datagram)) {
                    self.inbox.end(cause);
                }
                return true;
            }
            // The kernel reports this ahead of datagrams that came before it.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                self.gone |= self.is_started();
                return true;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock && self.gone => {
                self.inbox.end(LinkError::Closed)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock || !self.heard => {}
            Err(error) => self.inbox.end(path_error(error)),
        }
        false
    }

    fn admit(&mut self, datagram: &[u8]) -> Result<(), LinkError> {
        let malformed =
            |what: &str| LinkError::Malformed(format!("a datagram of {} bytes {what}", datagram.len()));
        let (prefix, body) =
            Prefix::try_ref_from_prefix(datagram).map_err(|_| malformed("is not a CPU rank's"))?;
        let (number, due) = (prefix.number.get(), self.incoming.datagrams);
        if !self.heard && number != 0 {
            // It is from an earlier job on these ports, which is still closing (D8).
            return Ok(());
        }
        self.heard = true;
        self.probe_at = None;
        let ahead = number.wrapping_sub(due).cast_signed();
        if ahead > 0 {
            return Err(LinkError::Lost(format!("datagram {due} is missing{}", self.mtu_hint())));
        }
        if prefix.purpose != Purpose::Receipt {
            self.outgoing.credit = self.outgoing.credit.max(prefix.credit.get());
        }
        match prefix.purpose {
            Purpose::Data if ahead < 0 => {
                return Err(LinkError::Lost(format!("datagram {number} came twice")));
            }
            Purpose::Data => {
                self.incoming.datagrams = due.wrapping_add(1);
                self.incoming.spent += cost(datagram.len());
                if self.incoming.spent > self.incoming.credit {
                    return Err(malformed("was sent without credit"));
                }
                self.inbox.push(body);
                return Ok(());
            }
            Purpose::Hello | Purpose::Welcome => {
                let greeting = Greeting::decode(body).ok_or_else(|| malformed("holds no greeting"))?;
                // No data is sent before the first greeting has come.
                if let Some(size) = greeting.datagram().filter(|_| self.greeting.is_none()) {
                    self.batch = Batch::new(size.clamp(PREFIX + WORD, self.batch.segment));
                }
                self.greeting = Some(greeting);
                if prefix.purpose == Purpose::Hello {
                    self.tell(Purpose::Welcome);
                }
            }
            Purpose::Probe => self.tell(Purpose::Status),
            Purpose::Status => {}
            Purpose::Query => self.tell(Purpose::Receipt),
            Purpose::Receipt => self.receipted = self.receipted.max(prefix.credit.get()),
            Purpose::Goodbye => return Err(LinkError::Closed),
        }
        self.probe_after = self.probing.period;
        self.knocker = None;
        Ok(())
    }

    /// A switch drops what is too large for it without a word.
    fn mtu_hint(&self) -> String {
        let (size, is_remote) = (self.batch.segment, self.peer.is_some_and(|peer| !peer.ip().is_loopback()));
        if size <= USUAL_MTU || !is_remote {
            return String::new();
        }
        format!(
            "; if that recurs, check that the MTU of every switch on the way allows datagrams of {size} bytes"
        )
    }

    /// Whether data has come. Until then a report of a closed port may be about a greeting from
    /// before the peer was bound, so only a knock can show that it has gone.
    fn is_started(&self) -> bool {
        self.incoming.spent > 0
    }

    /// The credit that the peer may have now.
    fn grant(&self) -> u64 {
        if self.inbox.len() < BACKLOG { self.incoming.spent + self.window } else { self.incoming.credit }
    }

    #[inline]
    pub fn return_credit(&mut self) {
        if self.heard
            && self.grant() - self.incoming.credit >= self.window / 4
            && self.inbox.ending().is_none()
        {
            self.tell(Purpose::Status);
        }
    }

    /// How many bytes of the batch the credit covers.
    fn affordable(&mut self) -> usize {
        let (segment, mut left) = (self.batch.segment, self.outgoing.credit - self.outgoing.spent);
        let sizes = self.batch.waiting().chunks(segment).map(<[u8]>::len);
        sizes.map_while(|size| left.checked_sub(cost(size)).map(|rest| left = rest).map(|()| size)).sum()
    }
}

impl Sender for CpuLink {
    fn take(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        let taken = self.batch.take(header, payload);
        self.batch_has_data |= taken != Taken::Nothing && holds_data(header);
        Ok(taken)
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        self.held_by = None;
        while !self.batch.waiting().is_empty() {
            if self.affordable() < self.batch.waiting().len() {
                self.drain();
            }
            if let Some(cause) = self.inbox.ending().or(self.gone.then_some(&LinkError::Closed)) {
                return Err(cause.clone());
            }
            let (len, segment, credit) = (self.affordable(), self.batch.segment, self.grant());
            if len == 0 {
                self.held_by = Some(Obstacle::Credit);
                return Ok(false);
            }
            let run = &mut self.batch.waiting()[..len];
            for (index, datagram) in run.chunks_mut(segment).enumerate() {
                let prefix =
                    Prefix::new(Purpose::Data, self.outgoing.datagrams.wrapping_add(index as u32), credit);
                datagram[..PREFIX].copy_from_slice(prefix.as_bytes());
            }
            match self.port.send(None, run, segment) {
                Ok(count) => {
                    self.incoming.credit = credit;
                    self.outgoing.datagrams = self.outgoing.datagrams.wrapping_add(count as u32);
                    self.outgoing.spent += self.batch.sent(count);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.held_by = Some(Obstacle::Socket);
                    return Ok(false);
                }
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => self.gone |= self.is_started(),
                Err(error) => return Err(path_error(error)),
            }
        }
        if std::mem::take(&mut self.batch_has_data) {
            self.owed = self.outgoing.spent;
        }
        Ok(true)
    }
}

fn path_error(error: io::Error) -> LinkError {
    match error.raw_os_error() {
        Some(libc::EMSGSIZE) => LinkError::Lost(
            "a router on the way has a lower MTU than both hosts; lower theirs, or use tcp".into(),
        ),
        _ => link_error(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// D10, with the buffer that an unprivileged process gets from an untuned kernel.
    #[test]
    fn a_full_window_fits_a_small_socket() {
        for (room, len) in
            [(1472, 1), (1472, 700), (1472, 100_000), (4096, 2000), (4096, 4016), (4096, 100_000)]
        {
            let [mut sender, mut receiver] = pair(room);
            let (header, payload) = (Header { count: len as u32, ..Header::default() }, vec![7; len]);
            for _ in 0..5 {
                receiver.tell(Purpose::Status);
                while sender.flush().unwrap() && sender.send(&header, &payload).unwrap() == Taken::All {}
                assert!(sender.held_by == Some(Obstacle::Credit));
                (0..16).for_each(|_| sender.tell(Purpose::Status));
                receiver.drain();
                assert_eq!(sys::drops(&*receiver.port.socket).unwrap(), 0);
                assert_eq!(receiver.incoming.datagrams, sender.outgoing.datagrams);
                receiver.inbox.discard();
            }
        }
    }

    /// D1.
    #[test]
    fn a_datagram_from_before_the_socket_was_connected_is_dropped() {
        let [ours, peer, other] = [(); 3].map(|()| Port::claim(([127, 0, 0, 1], 0).into(), &[]).unwrap().0);
        let status = Prefix::new(Purpose::Status, 0, 0);
        other.socket.send_to(status.as_bytes(), &ours.socket.local_addr().unwrap()).unwrap();
        ours.socket.connect(&peer.socket.local_addr().unwrap()).unwrap();
        let mut link = CpuLink::new(ours, 4096, [0; WORD], Probing::new(1)).unwrap();
        link.drain();
        assert!(!link.heard);
    }

    fn pair(room: usize) -> [CpuLink; 2] {
        let ports = [(); 2].map(|()| Port::claim(([127, 0, 0, 1], 0).into(), &[]).unwrap().0);
        for (port, other) in ports.iter().zip(ports.iter().rev()) {
            port.socket.connect(&other.socket.local_addr().unwrap()).unwrap();
            port.socket.set_recv_buffer_size(212_992).unwrap();
        }
        ports.map(|port| CpuLink::new(port, room, [0; WORD], Probing::new(1)).unwrap())
    }
}
