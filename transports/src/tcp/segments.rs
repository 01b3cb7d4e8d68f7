//! Sending to an FPGA so that every TCP segment is one packet (T5).

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::header::Header;
use accl_protocol::links::{LinkError, Taken};
use rustix::net::sockopt;

use crate::packets::{MIN_PACKET, Packets, Sender};
use crate::route::{link_error, patience};
use crate::{Watch, sys};

/// How often a peer whose window stays shut is asked about it.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Unanswered probes that end the connection: the most that Linux allows.
const PROBES: u32 = 127;

/// The sending side of the connection that this rank dialled.
pub(super) struct Segments {
    pub socket: Arc<TcpStream>,
    packets: Packets,
    /// Bytes known to fit the peer's window. Its edge only advances, so this never overstates.
    room: usize,
    /// Since when nothing could be sent.
    stalled: Option<Instant>,
    probing: bool,
    failure: Option<LinkError>,
}

impl Segments {
    pub fn new(socket: Arc<TcpStream>) -> io::Result<Self> {
        let segment = sys::tcp_info(&*socket)?.segment;
        if segment < MIN_PACKET {
            return Err(io::Error::other(format!(
                "its segments hold {segment} bytes, and packets need {MIN_PACKET}"
            )));
        }
        sockopt::set_tcp_keepidle(&*socket, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(&*socket, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepcnt(&*socket, PROBES)?;
        Ok(Self {
            socket,
            packets: Packets::new(segment, false),
            room: 0,
            stalled: None,
            probing: false,
            failure: None,
        })
    }

    pub fn watch(&self, watch: &mut Watch) {
        // No event tells that a window has opened.
        if let (Some(since), None) = (self.stalled, &self.failure) {
            watch.at_most(patience(since.elapsed()));
        }
    }

    /// Hands the kernel only packets that fit the window: its window probe would cut any other.
    fn push(&mut self) -> io::Result<()> {
        let first = self.packets.sizes().next().unwrap_or_default();
        if self.room < first {
            self.measure_room(first)?;
        }
        let fitting = &self.packets.bytes()[..self.packets.bytes().len().min(self.room)];
        let records = self.packets.sizes().scan(fitting, |rest, size| rest.split_off(..size));
        let (count, len) = sys::send_records(&*self.socket, records)?;
        self.room -= len;
        if self.packets.sent(count) != len {
            return Err(io::Error::other("the kernel ran out of socket memory and cut a packet"));
        }
        Ok(())
    }

    fn measure_room(&mut self, needed: usize) -> io::Result<()> {
        // In this order, an acknowledgement between the two calls makes the room look smaller, not larger.
        let unacknowledged = sys::unacknowledged(&*self.socket)?;
        let info = sys::tcp_info(&*self.socket)?;
        if !info.open {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if info.segment < self.packets.packet() {
            return Err(io::Error::other(format!("the route's segments shrank to {} bytes", info.segment)));
        }
        self.room = info.window.saturating_sub(unacknowledged);
        // With nothing in flight, only a keepalive recovers a window update that was lost.
        let probing = self.room < needed && unacknowledged == 0;
        if probing != self.probing {
            sockopt::set_socket_keepalive(&*self.socket, probing)?;
            self.probing = probing;
        }
        if self.room < needed { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
    }
}

impl Sender for Segments {
    fn take(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        self.packets.take(header, payload)
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        while self.failure.is_none() && !self.packets.is_empty() {
            match self.push() {
                Ok(()) => self.stalled = None,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.stalled.get_or_insert_with(Instant::now);
                    return Ok(false);
                }
                Err(error) => self.failure = Some(link_error(error)),
            }
        }
        self.failure.clone().map_or(Ok(true), Err)
    }
}
