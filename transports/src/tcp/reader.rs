//! Reading messages from one connection, under any segmentation (T6).

use std::io::IoSliceMut;
use std::net::TcpStream;
use std::sync::Arc;

use accl_protocol::header::{Header, WORD};
use accl_protocol::links::LinkError;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::LARGE;
use crate::Watch;
use crate::inbox::Inbox;
use crate::process::Descriptor;
use crate::route::link_error;

/// The most bytes read at once: a run that stays in the second-level cache while it is reduced.
const RUN: usize = 256 << 10;

/// How far to read into a message that may be large. Up to here, a copy costs less than a second system call.
const GLANCE: usize = WORD + (64 << 10);

/// What a [lazy](Reader::lazy) reader asks for at first.
const FIRST_READ: usize = 2 << 10;

/// The receiving side of a connection.
pub(super) struct Reader {
    pub socket: Arc<Descriptor<TcpStream>>,
    pub inbox: Inbox,
    /// Whether the last header was that of a small message.
    small: bool,
    /// Whether the last read got all that it asked for, so that more is likely to wait.
    backlog: bool,
    /// How much is read when the size of the next message is not known.
    glance: usize,
    /// The most bytes to read at once.
    most: usize,
}

impl Reader {
    pub fn new(socket: Arc<Descriptor<TcpStream>>) -> Self {
        Self { socket, inbox: Inbox::new(RUN + WORD), small: true, backlog: false, glance: GLANCE, most: RUN }
    }

    /// A reader of messages that should have at most `payload` bytes.
    pub fn of_at_most(payload: usize, socket: Arc<Descriptor<TcpStream>>) -> Self {
        Self { glance: if payload <= LARGE { RUN } else { GLANCE }, ..Self::new(socket) }
    }

    /// A reader that touches little memory until a read fills what it has.
    pub fn lazy(socket: Arc<Descriptor<TcpStream>>) -> Self {
        Self {
            socket,
            inbox: Inbox::lazy(RUN + WORD),
            small: true,
            backlog: false,
            glance: GLANCE,
            most: FIRST_READ,
        }
    }

    #[inline]
    pub fn header(&mut self) -> Result<Option<Header>, LinkError> {
        self.fill();
        let header = self.inbox.header()?;
        if let Some(header) = &header {
            self.small = header.payload_len() <= LARGE;
        }
        Ok(header)
    }

    #[inline]
    pub fn payload(&mut self) -> Result<&[u8], LinkError> {
        if self.inbox.left() > 0 {
            self.fill();
        }
        self.inbox.payload()
    }

    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, LinkError> {
        let left = self.inbox.left();
        if self.small || into.len().min(left) < LARGE / 4 || self.inbox.ready() {
            self.payload()?;
            return self.inbox.read(into);
        }
        let wanted = into.len().min(left);
        // The next header comes with the end of this payload, which saves a system call.
        let next = self.inbox.spare(if wanted == left { WORD } else { 0 });
        let result = rustix::io::readv(
            &*self.socket,
            &mut [IoSliceMut::new(&mut into[..wanted]), IoSliceMut::new(next)],
        );
        let len = self.received(result);
        let direct = len.min(wanted);
        self.inbox.bypassed(direct);
        self.inbox.filled(len - direct);
        if len == 0 { self.inbox.read(into) } else { Ok(direct) }
    }

    /// Reads the socket once, unless the caller has something to take already.
    #[inline]
    pub fn fill(&mut self) {
        if self.inbox.ready() {
            return;
        }
        let wanted = match self.inbox.left() {
            _ if self.small && self.backlog => RUN,
            0 => self.glance,
            _ if self.small => self.glance,
            left => (left + WORD).min(RUN),
        };
        self.backlog = self.receive(wanted) == wanted;
    }

    /// Throws away what has arrived: a socket that is closed with unread data resets its connection (T9).
    pub fn discard(&mut self) {
        // A peer that never stops sending must not keep the caller from its deadline.
        for _ in 0..64 {
            self.inbox.discard();
            if self.inbox.ending().is_some() || self.receive(RUN) == 0 {
                break;
            }
        }
        self.inbox.discard();
    }

    pub fn watch(&self, watch: &mut Watch) {
        if self.inbox.ready() {
            watch.at_most(std::time::Duration::ZERO);
        } else {
            watch.readable(&self.socket);
        }
    }

    #[inline]
    fn receive(&mut self, wanted: usize) -> usize {
        let result = net::recv(&*self.socket, self.inbox.spare(wanted.min(self.most)), RecvFlags::empty());
        let len = self.received(result.map(|(len, _)| len));
        self.inbox.filled(len);
        if len == self.most {
            self.most = RUN;
        }
        len
    }

    #[inline]
    fn received(&mut self, result: Result<usize, Errno>) -> usize {
        match result {
            Ok(0) => self.inbox.end(LinkError::Closed),
            Ok(len) => return len,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(error) => self.inbox.end(link_error(error)),
        }
        0
    }
}
