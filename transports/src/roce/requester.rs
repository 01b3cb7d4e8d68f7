//! The sending half of a connection: it cuts operations into packets, and repeats them until they
//! are acknowledged (Q5). It does no I/O, and its caller tells it the time.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use accl_protocol::links::{LinkError, Taken};

use super::connection::Path;
use super::packet::{self, ICRC, OVERHEAD, Psn, Request, Syndrome, Target};
use crate::rdma::{Dialect, Operation};
use crate::udp::port::{SEND_BYTES, SEND_DATAGRAMS};

/// The most packets in flight. Towards Coyote it is what Coyote allows itself (Q10).
const WINDOW: usize = 2 * SEND_DATAGRAMS;
const COYOTE_WINDOW: usize = 16;

/// The packets in flight at the start, and the fewest that a gap leaves.
const SMALL_WINDOW: usize = 8;

/// The silence after which packets are repeated. It doubles up to its limit while no reply comes.
const TIMEOUT: Duration = Duration::from_millis(4);
const MAX_TIMEOUT: Duration = Duration::from_millis(256);

/// The longest WRITE to a CPU rank, which can hold its sender back only between operations (Q15).
const MAX_WRITE: usize = 256 << 10;

pub(super) struct Requester {
    path: Path,
    /// The packets that are not acknowledged, end to end in a ring, oldest first.
    ring: Vec<u8>,
    packets: VecDeque<Range<usize>>,
    /// The number of the oldest.
    psn: Psn,
    /// The number that an FPGA may expect in its place, until a reply has settled that (Q12).
    other_start: Option<Psn>,
    /// How many of the packets have been sent, and the index of the one to send next.
    sent: usize,
    next: usize,
    unsent_bytes: usize,
    /// Bytes of the current message that were cut already.
    cut: usize,
    window: Window,
    /// When to repeat the packets that have been sent.
    deadline: Option<Duration>,
    timeout: Duration,
    /// Whether the peer has asked for nothing to be sent before the deadline.
    paused: bool,
}

/// How many packets may be in flight. Loss narrows it, since its usual cause is a full buffer.
struct Window {
    size: usize,
    /// Up to here it doubles with each round trip, and beyond it grows by one.
    threshold: usize,
    limit: usize,
    acknowledged: usize,
}

impl Requester {
    pub fn new(path: Path, psn: Psn, other_start: Option<Psn>) -> Self {
        let limit = if path.dialect == Dialect::Coyote { COYOTE_WINDOW } else { WINDOW };
        Self {
            path,
            // Besides a window it holds the next send, and loses up to another at its end.
            ring: Vec::with_capacity(limit * (path.mtu + OVERHEAD) + 2 * SEND_BYTES),
            packets: VecDeque::with_capacity(limit + SEND_DATAGRAMS),
            psn,
            other_start,
            sent: 0,
            next: 0,
            unsent_bytes: 0,
            cut: 0,
            window: Window { size: SMALL_WINDOW, threshold: limit, limit, acknowledged: 0 },
            deadline: None,
            timeout: TIMEOUT,
            paused: false,
        }
    }

    /// Cuts as much of `operation` as one send can carry.
    pub fn take(&mut self, operation: &Operation<'_>) -> Taken {
        let Path { dialect, mtu, peer, .. } = self.path;
        let is_write = operation.address.is_some();
        let piece = if is_write { peer.max_send().max(MAX_WRITE) } else { peer.max_send() };
        let mut taken = Taken::Nothing;
        while self.cut < operation.len() {
            let start = if self.cut < piece { 0 } else { self.cut / piece * piece };
            let rest = (operation.len() - start).min(piece) - (self.cut - start);
            let (len, first) = (rest.min(mtu), self.cut == start);
            // Coyote states the length of the first packet (Q8).
            let stated = if dialect == Dialect::Coyote { len } else { rest };
            let padding = len.wrapping_neg() % 4;
            let target = operation.address.filter(|_| first).map(|address| Target {
                address: address.wrapping_add(start as u64),
                rkey: peer.end.rkey,
                len: stated as u32,
            });
            let request = Request { is_write, first, last: len == rest, target };
            let Some(place) = self.place(request.header_len() + len + padding + ICRC) else { return taken };
            let packet = &mut self.ring[place];
            request.encode(peer.end.number, padding, packet);
            let (payload, tail) = packet[request.header_len()..].split_at_mut(len);
            operation.copy(self.cut, payload);
            tail.fill(0);
            (self.cut, taken) = (self.cut + len, Taken::Part);
        }
        self.cut = 0;
        Taken::All
    }

    /// The packets to send now, end to end, and the size of each but the last, which may be shorter.
    pub fn poll(&mut self, now: Duration) -> Option<(&[u8], usize)> {
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            if !std::mem::take(&mut self.paused) {
                self.timeout = (2 * self.timeout).min(MAX_TIMEOUT);
            }
            // A lone packet shows whether the peer is back, and cannot be the one in many that is lost.
            (self.next, self.window.size, self.deadline) = (0, 1, None);
        }
        // Sends of half a window keep both ends busy, and a smaller one is not worth its system call.
        let wanted = (self.packets.len() - self.next).min(self.window.size.div_ceil(2));
        if wanted == 0 || self.paused || self.next + wanted > self.window.size {
            return None;
        }
        let mut run = self.packets[self.next].clone();
        let segment = run.len();
        for packet in self.packets.range(self.next + 1..self.next + wanted) {
            let follows = packet.start == run.end && run.len().is_multiple_of(segment);
            if !follows || packet.len() > segment || run.len() + packet.len() > SEND_BYTES {
                break;
            }
            run.end = packet.end;
        }
        let (bytes, Path { dialect, outbound, .. }) = (&mut self.ring[run], self.path);
        let count = bytes.len().div_ceil(segment);
        for (index, packet) in bytes.chunks_mut(segment).enumerate() {
            let asks = dialect == Dialect::Coyote || index + 1 == count;
            packet::number(packet, self.psn.plus((self.next + index) as isize), asks);
            outbound.seal(dialect, packet, index);
        }
        Some((bytes, segment))
    }

    /// Notes that the first `count` packets of the last [`poll`](Self::poll) have gone.
    pub fn sent(&mut self, count: usize, now: Duration) {
        self.next += count;
        while self.sent < self.next {
            self.unsent_bytes -= self.packets[self.sent].len();
            self.sent += 1;
        }
        self.deadline.get_or_insert(now + self.timeout);
    }

    /// Takes a reply. One that names no packet in flight is late or repeated, and changes nothing.
    pub fn handle(&mut self, psn: Psn, syndrome: Syndrome, now: Duration) -> Result<(), LinkError> {
        if syndrome == Syndrome::Gap && self.other_start == Some(psn) {
            self.psn = psn;
        }
        let Some(index) = usize::try_from(psn.since(self.psn)).ok().filter(|&index| index < self.sent) else {
            return Ok(());
        };
        let arrived = index + usize::from(syndrome == Syndrome::Ack);
        self.packets.drain(..arrived);
        (self.psn, self.other_start) = (self.psn.plus(arrived as isize), None);
        (self.sent, self.next) = (self.sent - arrived, self.next.saturating_sub(arrived));
        (self.timeout, self.paused) = (TIMEOUT, false);
        self.deadline = (self.sent > 0).then(|| now + TIMEOUT);
        match syndrome {
            Syndrome::Ack => self.window.widen(arrived),
            Syndrome::Gap => {
                self.window.narrow();
                self.next = 0;
            }
            Syndrome::NotReady(code) => {
                (self.paused, self.deadline) = (true, Some(now + packet::pause(code)))
            }
            Syndrome::NO_ACCESS => return Err(LinkError::System("it refused a write to its memory".into())),
            Syndrome::Fatal(code) => {
                return Err(LinkError::System(format!("it refused packet {} with NAK code {code}", psn.0)));
            }
        }
        Ok(())
    }

    /// When [`poll`](Self::poll) has something to send even if no reply comes.
    pub fn deadline(&self) -> Option<Duration> {
        self.deadline
    }

    /// Whether every packet has been sent at least once.
    pub fn is_flushed(&self) -> bool {
        self.sent == self.packets.len()
    }

    /// Whether packets that were lost wait to be sent again.
    pub fn is_repeating(&self) -> bool {
        self.next < self.sent
    }

    /// Whether the peer has everything, as far as it will ever say: Coyote does not acknowledge a
    /// SEND twice, so long silence may only mean that its reply was lost (Q11).
    pub fn is_settled(&self) -> bool {
        self.packets.is_empty()
            || (self.path.dialect == Dialect::Coyote && self.is_flushed() && self.timeout == MAX_TIMEOUT)
    }

    /// Adds a packet of `len` bytes, unless the unsent ones fill a send already.
    fn place(&mut self, len: usize) -> Option<Range<usize>> {
        let unsent = self.packets.len() - self.sent;
        if unsent == self.window.limit / 2 || self.unsent_bytes + len > SEND_BYTES {
            return None;
        }
        // The packets of one send stay together. The ring's size keeps them from reaching the oldest.
        let end = self.packets.back().map_or(0, |packet| packet.end);
        let start =
            if end + (if unsent == 0 { SEND_BYTES } else { len }) <= self.ring.capacity() { end } else { 0 };
        if self.ring.len() < start + len {
            self.ring.resize(start + len, 0);
        }
        self.unsent_bytes += len;
        self.packets.push_back(start..start + len);
        Some(start..start + len)
    }
}

impl Window {
    fn widen(&mut self, acknowledged: usize) {
        if self.size < self.threshold {
            self.size = (self.size + acknowledged).min(self.threshold);
            return;
        }
        self.acknowledged += acknowledged;
        if self.acknowledged >= self.size {
            (self.size, self.acknowledged) = ((self.size + 1).min(self.limit), 0);
        }
    }

    fn narrow(&mut self) {
        self.threshold = (self.size / 2).max(SMALL_WINDOW);
        self.size = self.threshold;
    }
}
