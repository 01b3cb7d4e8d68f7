//! The link to an FPGA: two connections, either of which may carry its messages (T2, T4).

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::header::Header;
use accl_protocol::links::LinkError;
use rustix::event::{self, PollFd, PollFlags, Timespec};
use smallvec::SmallVec;

use super::reader::Reader;
use super::segments::Segments;
use crate::Watch;

/// The most connections kept with one FPGA, which has use for two.
const CONNECTIONS: usize = 4;

/// How long an FPGA that has closed our connection, and has never dialled, is given to do so.
const GRACE: Duration = Duration::from_secs(1);

pub(super) struct FpgaLink {
    /// Absent until our dial succeeds.
    pub segments: Option<Segments>,
    /// The first is the one that the current message is on.
    pub readers: Vec<Reader>,
    /// Whether the last look found a message, so that the next is likely to.
    busy: bool,
    has_dialled: bool,
    /// When and why the last connection ended.
    last_end: Option<(Instant, LinkError)>,
    ending: Option<LinkError>,
}

impl FpgaLink {
    pub fn new() -> Self {
        Self {
            segments: None,
            readers: Vec::new(),
            busy: false,
            has_dialled: false,
            last_end: None,
            ending: None,
        }
    }

    /// Adds the connection that this rank dialled.
    pub fn dialled(&mut self, socket: Arc<TcpStream>) -> io::Result<()> {
        self.segments = Some(Segments::new(socket.clone())?);
        self.readers.push(Reader::new(socket));
        Ok(())
    }

    /// Adds a connection that the FPGA dialled, and what was read from it. False if there are too many.
    pub fn accepted(&mut self, socket: Arc<TcpStream>, first_bytes: &[u8]) -> bool {
        if self.readers.len() >= CONNECTIONS {
            return false;
        }
        let mut reader = Reader::new(socket);
        reader.inbox.push(first_bytes);
        self.readers.push(reader);
        self.has_dialled = true;
        true
    }

    pub fn header(&mut self) -> Result<Option<Header>, LinkError> {
        if let Some(ending) = &self.ending {
            return Err(ending.clone());
        }
        if !self.readers.iter().any(|reader| reader.inbox.ready()) {
            self.fill();
        }
        let found = self.readers.iter().position(|reader| reader.inbox.has_next());
        self.busy = found.is_some();
        let Some(index) = found else {
            return self.retire().map(|()| None);
        };
        self.readers.swap(0, index);
        self.readers[0].header()
    }

    /// The connection that the current message is on.
    pub fn current(&mut self) -> Result<&mut Reader, LinkError> {
        self.readers.first_mut().ok_or(LinkError::Closed)
    }

    /// Ends a link that has no connection left, unless one may yet come (T4).
    pub fn review(&mut self, caller_waits: impl FnOnce() -> bool) {
        if let (true, Some((when, cause))) = (self.readers.is_empty(), &self.last_end)
            && (self.has_dialled || (when.elapsed() >= GRACE && !caller_waits()))
        {
            self.ending = Some(cause.clone());
        }
    }

    pub fn watch(&self, reading: bool, watch: &mut Watch) {
        if let Some(segments) = &self.segments {
            segments.watch(watch);
        }
        match self.readers.first() {
            _ if !reading => {}
            _ if self.ending.is_some() => watch.at_most(Duration::ZERO),
            None => watch.at_most(if self.has_dialled { Duration::ZERO } else { GRACE / 4 }),
            Some(current) if current.inbox.left() > 0 => current.watch(watch),
            Some(_) => self.readers.iter().for_each(|reader| reader.watch(watch)),
        }
    }

    /// Reads what has arrived, with one system call if nothing has.
    fn fill(&mut self) {
        if self.busy || self.readers.len() < 2 {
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
