//! One connection that this rank has dialled to a card, on which every segment is one packet (T5).

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::links::LinkError;
use accl_protocol::settings::TcpBuild;
use socket2::SockRef;

use super::close::{LAST_ACKS, silence};
use super::dial::Dialled;
use super::engine::Engine;
use super::reserve::Reserve;
use super::retransmission::{Retransmissions, Verdict, Written};
use super::sequence;
use crate::packets::{MIN_PACKET, Packets};
use crate::process::Descriptor;
use crate::route::{USUAL_MTU, link_error};
use crate::sys::{self, TcpInfo};
use crate::tcp::HEADERS;
use crate::{Symptom, Watch};

/// The most bytes in one write. More could need more pages than one of the kernel's buffers has, and be cut there.
pub(super) const RECORD: usize = (64 << 10) - 512;

/// The way out of every fault that only DRAM builds have.
pub(super) const IF_BYPASS: &str =
    "if the card was built with TCP_RX_BYPASS=1, state tcp_build = \"bypass\" under [firmware]";

pub(super) struct Connection {
    pub socket: Arc<Descriptor<TcpStream>>,
    /// The sequence number of its first byte, or why that could not be chosen.
    first: Result<u32, String>,
    check: Check,
    /// The size of the segments that the kernel cuts, if that is fixed for good.
    offload: Option<usize>,
    /// The latest sample.
    info: TcpInfo,
    /// What [`TcpInfo::acknowledged`] counts before the first byte, and after the last that was written.
    origin: u64,
    written: u64,
    last_write: Instant,
    reserve: Reserve,
    retransmissions: Retransmissions,
    recovering: bool,
}

/// How far the check of the first segment's sequence number has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Check {
    Unsent,
    Sent,
    Over,
}

impl Connection {
    /// Takes over a new connection, and says what is at its other end.
    pub fn new(
        Dialled { socket, first, packet }: Dialled,
        build: Option<TcpBuild>,
    ) -> io::Result<(Self, Engine)> {
        let info = sys::tcp_info(&*socket)?;
        if info.segment < MIN_PACKET {
            let segment = info.segment;
            return Err(io::Error::other(format!(
                "its segments hold {segment} bytes, and packets need {MIN_PACKET}"
            )));
        }
        let engine = Engine::new(&info, build);
        // A bypass build drops segments for as long as its host is late, and only a call has a deadline.
        sys::set_option(&*socket, libc::IPPROTO_TCP, libc::TCP_USER_TIMEOUT, libc::c_int::MAX)?;
        let connection = Self {
            socket,
            first,
            check: if engine.has_ring() { Check::Unsent } else { Check::Over },
            offload: Some(packet).filter(|&packet| packet == info.segment),
            info,
            origin: info.acknowledged,
            written: info.acknowledged,
            last_write: Instant::now(),
            reserve: Reserve::new(info.window, engine.is_card && build != Some(TcpBuild::Dram)),
            retransmissions: Retransmissions::new(info),
            recovering: false,
        };
        Ok((connection, engine))
    }

    /// Takes over from the connection `before`, all of whose bytes are acknowledged.
    pub fn follow(&mut self, before: &Self) {
        self.reserve.follow(&before.reserve, self.written);
    }

    /// Readies a connection that is no longer used to be dropped, and says whether the card will not notice that (N7).
    pub fn retire(&self) -> bool {
        self.last_write.elapsed() > 2 * LAST_ACKS && silence(&self.socket)
    }

    /// The largest segment.
    pub fn segment(&self) -> usize {
        self.info.segment
    }

    /// The sequence number of the next byte.
    pub fn next_number(&self) -> Result<u32, LinkError> {
        match &self.first {
            Ok(first) => Ok(first.wrapping_add((self.written - self.origin) as u32)),
            Err(reason) => Err(unaligned(reason)),
        }
    }

    /// The bytes that are worth a write: one of the kernel's buffers, or half of what may be in flight if that is less.
    #[inline]
    pub fn burst(&self) -> usize {
        (self.reserve.most_in_flight() / 2).min(RECORD).saturating_sub(self.info.segment).max(MIN_PACKET)
    }

    /// How far the stream has come.
    #[inline]
    pub fn written(&self) -> u64 {
        self.written
    }

    /// Whether the latest sample showed all bytes acknowledged.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.info.acknowledged >= self.written
    }

    /// Looks at the connection. No message starts, and no line falls, between `last_start` and the end.
    #[inline]
    pub fn sample(&mut self, engine: &mut Engine, last_start: u64) -> Result<(), LinkError> {
        let before = self.info.retransmissions;
        self.info = sys::tcp_info(&**self.socket).map_err(link_error)?;
        if self.check == Check::Sent {
            self.verify()?;
        } else if self.info.retransmissions != before {
            sequence::discard_reports(&self.socket);
        }
        self.reserve.see(self.info.acknowledged, self.info.window);
        self.recovering = false;
        if engine.has_ring() {
            let written = Written { end: self.written, last_start };
            match self.retransmissions.judge(&self.info, written, engine.build) {
                Verdict::Harmless => {}
                Verdict::Open => self.recovering = true,
                Verdict::Bypass => engine.build = Some(TcpBuild::Bypass),
                Verdict::Joined => return Err(joined(engine)),
            }
        }
        if self.info.retransmissions != before {
            self.reserve.note_drop();
        }
        Ok(())
    }

    /// Fails if the latest sample showed that the connection has ended.
    #[inline]
    pub fn check_open(&self) -> Result<(), LinkError> {
        if self.info.open { Ok(()) } else { Err(LinkError::Closed) }
    }

    /// Writes the packets that the latest sample has room for. False if there were none.
    ///
    /// The kernel gets only what fits the window, since its window probe would cut a packet.
    pub fn write(&mut self, packets: &mut Packets, engine: Engine) -> Result<bool, LinkError> {
        self.check_open()?;
        if self.info.segment < packets.packet() {
            return Err(LinkError::System(format!(
                "the route's segments shrank to {} bytes",
                self.info.segment
            )));
        }
        let Some(first) = packets.sizes().next() else { return Ok(false) };
        // The first packet goes alone. Its acknowledgement shows the whole of a scaled window, which no handshake does.
        let is_first = self.written == self.origin;
        let awaits_window =
            engine.is_card && engine.scale > 0 && self.info.acknowledged == self.origin && !is_first;
        if self.recovering || self.check == Check::Sent || awaits_window {
            return Ok(false);
        }
        let (mut budget, mut count) = (self.reserve.usable(self.room()), self.reserve.usable_packets());
        // A write costs much the same at any size, and an acknowledgement is on its way.
        if !self.is_idle() && budget < packets.bytes().len().min(self.burst()) {
            return Ok(false);
        }
        let probes = budget < first || count == 0;
        if probes {
            if !self.is_idle() || self.until_probe() > Duration::ZERO {
                return Ok(false);
            }
            budget = packets.shorten_first();
            count = 1;
            // The engine drops a segment that fills its window exactly.
            if budget >= self.room() {
                return Ok(false);
            }
        }
        let checks = self.check == Check::Unsent;
        if checks {
            self.next_number()?;
            sequence::report_segments(&*self.socket, true).map_err(link_error)?;
        }
        if is_first {
            count = 1;
        }
        let len = match sys::send_records(&*self.socket, records(packets, budget, count, self.offload)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            result => result.map_err(link_error)?,
        };
        self.written += len as u64;
        self.last_write = Instant::now();
        let cut = || LinkError::System("the kernel ran out of socket memory and cut a packet".into());
        let sent = packets.sent_bytes(len).ok_or_else(cut)?;
        if probes {
            self.reserve.note_probe(len);
        } else {
            self.reserve.note_packets(self.written, if engine.has_ring() { sent } else { 0 });
        }
        if checks {
            self.check = Check::Sent;
            sequence::report_segments(&*self.socket, false).map_err(link_error)?;
            self.verify()?;
        }
        Ok(true)
    }

    /// Wakes a sender that has packets left, or one whose bytes are in flight. No event tells of an acknowledgement.
    pub fn watch(&self, watch: &mut Watch) {
        watch.at_most(crate::route::patience(self.last_write.elapsed()));
    }

    /// Why the card takes nothing, if the latest sample shows that. `waiting` says whether packets are ready.
    pub fn symptom(&self, waiting: bool) -> Option<Symptom> {
        let (unacknowledged, timeouts) =
            (self.written.saturating_sub(self.info.acknowledged), self.info.timeouts);
        let mtu = self.info.segment + HEADERS;
        let text = if timeouts > 0 {
            let switch =
                if mtu > USUAL_MTU { format!(", a switch's MTU is below {mtu}") } else { String::new() };
            format!(
                "has not acknowledged {unacknowledged} bytes after {timeouts} retransmissions: it was reset, its link \
                 is down{switch}, or it is a bypass build whose host does not receive"
            )
        } else if waiting && self.is_idle() {
            format!(
                "has shut its window to {} bytes, so its receive buffers are full: its host has not made the call \
                 that takes those messages",
                self.info.window
            )
        } else {
            return None;
        };
        Some(Symptom::Cause(text))
    }

    #[inline]
    fn room(&self) -> usize {
        (self.info.acknowledged + self.info.window as u64).saturating_sub(self.written) as usize
    }

    fn until_probe(&self) -> Duration {
        self.reserve.pause().saturating_sub(self.last_write.elapsed())
    }

    /// Compares the first segment's number with the one that was chosen, once the kernel has sent it.
    fn verify(&mut self) -> Result<(), LinkError> {
        match sequence::reported_number(&SockRef::from(&*self.socket)).map_err(link_error)? {
            Some(number) if Ok(number) == self.first => self.check = Check::Over,
            Some(_) => {
                return Err(unaligned("the kernel gave the connection other numbers than it was led to"));
            }
            None if self.is_idle() => return Err(unaligned("the kernel did not show the first segment")),
            None => {}
        }
        Ok(())
    }
}

/// The first packets, up to `budget` bytes and `count` of them, in runs that the kernel cuts back into them if it has `offload`.
fn records(
    packets: &Packets,
    budget: usize,
    count: usize,
    offload: Option<usize>,
) -> impl Iterator<Item = &[u8]> {
    let mut rest = &packets.bytes()[..packets.bytes().len().min(budget)];
    let mut sizes = packets.sizes().take(count).peekable();
    std::iter::from_fn(move || {
        let (most, mut len) = (rest.len().min(RECORD), 0);
        while let Some(size) = sizes.next_if(|size| len + size <= most) {
            len += size;
            if Some(size) != offload {
                break;
            }
        }
        rest.split_off(..len).filter(|record| !record.is_empty())
    })
}

fn unaligned(reason: &str) -> LinkError {
    LinkError::System(format!(
        "a card that receives into DRAM garbles a stream whose sequence numbers are not aligned, and they cannot \
         be aligned here, since {reason}; {IF_BYPASS}"
    ))
}

fn joined(engine: &Engine) -> LinkError {
    let advice = if engine.build.is_none() { format!(", or {IF_BYPASS}") } else { String::new() };
    LinkError::Lost(format!(
        "a TCP segment needed a retransmission while later messages were on their way, and a card that receives \
         into DRAM joins those and then hangs or gives wrong data; reset the card, and mend the network's loss{advice}"
    ))
}
