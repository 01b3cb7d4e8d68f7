//! Sending to an FPGA, which cannot ask its senders to slow down (D2).

use std::io;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{LinkError, Taken};
use socket2::SockAddr;

use super::port::{Port, SEND_BYTES, SEND_DATAGRAMS};
use crate::packets::{Packets, Sender};
use crate::route::link_error;
use crate::settle::Settle;
use crate::{Network, Watch};

/// What UDP, IPv4 and Ethernet add to a datagram on the wire, with the preamble and the gap after it.
const FRAMING: usize = 8 + 20 + 38;

/// The sending side of a link to an FPGA.
pub(super) struct Paced {
    pub settle: Settle,
    port: Port,
    to: SockAddr,
    packets: Packets,
    /// The most datagrams that leave back to back.
    burst: usize,
    seconds_per_byte: f64,
    /// When the next burst may leave.
    due: Instant,
    held_by: Option<Obstacle>,
    pub has_sent: bool,
}

enum Obstacle {
    Settle,
    Pace,
    Socket,
}

impl Paced {
    /// A sender to `node`, over a route whose datagrams hold `room` bytes.
    pub fn new(network: &Network, node: Node, port: Port, room: usize) -> Self {
        Self {
            settle: Settle::new(network.settle),
            port,
            to: network.members[node].address.into(),
            packets: Packets::new(room, true),
            burst: network.rx_buffer_count.clamp(1, SEND_DATAGRAMS),
            seconds_per_byte: 8.0 / network.pacing_rate.max(1) as f64,
            due: Instant::now(),
            held_by: None,
            has_sent: false,
        }
    }

    /// Stops watching for room, which a call that has failed was waiting for.
    pub fn give_up(&mut self) {
        self.held_by = None;
    }

    /// Whether a message waits for the end of `settle`.
    pub fn is_settling(&self) -> bool {
        !self.packets.is_empty() && !self.settle.is_over()
    }

    pub fn watch(&self, watch: &mut Watch) {
        match self.held_by {
            Some(Obstacle::Settle) => self.settle.watch(watch),
            Some(Obstacle::Pace) => watch.at_most(self.due.saturating_duration_since(Instant::now())),
            Some(Obstacle::Socket) => watch.writable(&self.port.socket),
            None => {}
        }
    }

    /// The bytes that can go in one send: datagrams of `segment` bytes, and perhaps a shorter one.
    fn run(&self, segment: usize) -> usize {
        let mut len = 0;
        for size in self.packets.sizes().take(self.burst) {
            if size > segment || len + size > SEND_BYTES {
                break;
            }
            len += size;
            if size < segment {
                break;
            }
        }
        len
    }
}

impl Sender for Paced {
    #[inline]
    fn take(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        self.packets.take(header, payload)
    }

    fn flush(&mut self) -> Result<bool, LinkError> {
        self.held_by = None;
        loop {
            let Some(segment) = self.packets.sizes().next() else { return Ok(true) };
            if self.settle.holds() {
                self.held_by = Some(Obstacle::Settle);
                return Ok(false);
            }
            let now = Instant::now();
            if now < self.due {
                self.held_by = Some(Obstacle::Pace);
                return Ok(false);
            }
            let run = &self.packets.bytes()[..self.run(segment)];
            let count = match self.port.send(Some(&self.to), run, segment) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.held_by = Some(Obstacle::Socket);
                    return Ok(false);
                }
                result => result.map_err(link_error)?,
            };
            self.has_sent = true;
            let on_wire = self.packets.sent(count) + count * FRAMING;
            self.due = now + Duration::from_secs_f64(on_wire as f64 * self.seconds_per_byte);
        }
    }
}
