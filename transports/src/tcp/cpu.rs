//! The link to another CPU rank: one connection, and messages end to end on it (T8).

use std::io::IoSlice;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::{LinkError, Taken};
use rustix::io::Errno;
use rustix::net::{self, SendAncillaryBuffer, SendFlags};

use super::LARGE;
use super::reader::Reader;
use crate::delivery::{cut_short, holds_data};
use crate::process::Descriptor;
use crate::route::link_error;
use crate::{Watch, sys};

/// The most bytes of small messages that wait for one system call.
const BATCH: usize = 256 << 10;

pub(super) struct CpuLink {
    pub reader: Reader,
    batch: Vec<u8>,
    /// Bytes of the batch that the kernel has.
    batch_sent: usize,
    /// Bytes of the current large message that the kernel has, header included.
    large_sent: usize,
    /// Whether the kernel took less than it was last offered.
    full: bool,
    /// The bytes of the messages that were taken after the last one with data.
    dispensable: usize,
    /// Whether the FIN has been written.
    is_shut: bool,
}

impl CpuLink {
    pub fn new(socket: Arc<Descriptor<TcpStream>>, same_host: bool) -> Self {
        if same_host {
            // Nothing congests within a host, and a default such as BBR paces large messages with timers.
            // A refusal costs only speed.
            let _ = net::sockopt::set_tcp_congestion(&*socket, "reno");
        }
        Self {
            reader: Reader::lazy(socket),
            batch: Vec::with_capacity(BATCH),
            batch_sent: 0,
            large_sent: 0,
            full: false,
            dispensable: 0,
            is_shut: false,
        }
    }

    #[inline]
    pub fn send(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        let taken = if payload.len() > LARGE {
            self.send_large(&header.encode(), payload)?
        } else {
            self.send_small(header, payload)?
        };
        if taken == Taken::All {
            self.dispensable = if holds_data(header) { 0 } else { self.dispensable + WORD + payload.len() };
        }
        Ok(taken)
    }

    /// Sends what waits and drops what arrives. True once closing could lose nothing more (T9).
    ///
    /// # Errors
    ///
    /// If the connection has ended with data that the peer did not acknowledge.
    pub fn wind_down(&mut self) -> Result<bool, LinkError> {
        self.reader.discard();
        let flushed = self.flush();
        if flushed == Ok(true) && !self.is_shut {
            // The FIN has the peer acknowledge at once. This fails only on a connection that is gone already.
            self.is_shut = self.reader.socket.shutdown(Shutdown::Write).is_ok();
        }
        let is_open = sys::tcp_info(&*self.reader.socket).is_ok_and(|info| info.open);
        if !self.owes_data() {
            let is_settled = flushed != Ok(false) && self.unacknowledged() == 0;
            return Ok(is_settled || !is_open);
        }
        match flushed {
            Ok(_) if is_open => Ok(false),
            Ok(_) => Err(cut_short(self.reader.inbox.ending().unwrap_or(&LinkError::Closed))),
            Err(cause) => Err(cut_short(&cause)),
        }
    }

    /// Whether the peer's kernel has yet to acknowledge some of the program's data.
    pub fn owes_data(&self) -> bool {
        let unsent = self.batch.len() - self.batch_sent;
        (unsent + self.unacknowledged()).saturating_sub(self.large_sent) > self.dispensable
    }

    /// The FIN counts as one byte, and need not be awaited.
    fn unacknowledged(&self) -> usize {
        sys::unacknowledged(&self.reader.socket).saturating_sub(usize::from(self.is_shut))
    }

    #[inline]
    fn send_small(&mut self, header: &Header, payload: &[u8]) -> Result<Taken, LinkError> {
        if self.batch.len() + WORD + payload.len() > BATCH && !self.flush()? {
            return Ok(Taken::Nothing);
        }
        self.batch.extend_from_slice(&header.encode());
        self.batch.extend_from_slice(payload);
        Ok(Taken::All)
    }

    #[inline]
    pub fn flush(&mut self) -> Result<bool, LinkError> {
        let waiting = &self.batch[self.batch_sent..];
        if !waiting.is_empty() {
            self.full = false;
            let len = written(net::send(&*self.reader.socket, waiting, SendFlags::NOSIGNAL))?;
            self.full = len < waiting.len();
            self.advance_batch(len);
        }
        Ok(self.batch.is_empty())
    }

    /// Stops watching for room, which a call that has failed was waiting for.
    pub fn give_up(&mut self) {
        self.full = false;
    }

    pub fn watch(&self, reading: bool, watch: &mut Watch) {
        if reading {
            self.reader.watch(watch);
        }
        if self.full {
            watch.writable(&self.reader.socket);
        }
    }

    /// Writes the batch, the header and the caller's own slice in one system call.
    fn send_large(&mut self, header: &[u8; WORD], payload: &[u8]) -> Result<Taken, LinkError> {
        let parts = [
            &self.batch[self.batch_sent..],
            &header[self.large_sent.min(WORD)..],
            &payload[self.large_sent.saturating_sub(WORD)..],
        ];
        let control = &mut SendAncillaryBuffer::default();
        self.full = false;
        let len = written(net::sendmsg(
            &*self.reader.socket,
            &parts.map(IoSlice::new),
            control,
            SendFlags::NOSIGNAL,
        ))?;
        let of_batch = len.min(parts[0].len());
        self.advance_batch(of_batch);
        self.large_sent += len - of_batch;
        if self.large_sent == WORD + payload.len() {
            self.large_sent = 0;
            return Ok(Taken::All);
        }
        self.full = true;
        Ok(if len > of_batch { Taken::Part } else { Taken::Nothing })
    }

    #[inline]
    fn advance_batch(&mut self, len: usize) {
        self.batch_sent += len;
        if self.batch_sent == self.batch.len() {
            self.batch.clear();
            self.batch_sent = 0;
        }
    }
}

#[inline]
fn written(result: Result<usize, Errno>) -> Result<usize, LinkError> {
    match result {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => other.map_err(link_error),
    }
}
