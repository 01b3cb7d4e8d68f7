//! A connection, and the socket that its packets leave by.

use std::io::{self, ErrorKind};
use std::time::Duration;

use accl_protocol::links::LinkError;
use socket2::SockAddr;

use super::connection::Connection;
use super::packet::REPLY;
use crate::Watch;
use crate::inbox::Inbox;
use crate::route::link_error;
use crate::udp::port::Port;

pub(super) struct Link {
    pub connection: Connection,
    port: Port,
    to: SockAddr,
    /// Whether the last flush fell short.
    held: bool,
    /// Whether the socket has had no room.
    full: bool,
}

impl Link {
    pub fn new(connection: Connection, port: Port) -> Self {
        Self { to: connection.path.outbound.to.into(), connection, port, held: false, full: false }
    }

    #[inline]
    pub fn inbox(&mut self) -> &mut Inbox {
        &mut self.connection.responder.inbox
    }

    /// Fails if the link has ended, which it does in both directions at once.
    #[inline]
    pub fn check(&self) -> Result<(), LinkError> {
        self.connection.responder.inbox.ending().cloned().map_or(Ok(()), Err)
    }

    /// Sends what the window allows. True if every packet has then been sent.
    pub fn flush(&mut self, now: Duration) -> Result<bool, LinkError> {
        self.transmit(now);
        self.held = !self.connection.requester.is_flushed();
        if self.held { self.check().map(|()| false) } else { Ok(true) }
    }

    /// Sends the packets that are due.
    pub fn transmit(&mut self, now: Duration) {
        while self.inbox().ending().is_none()
            && let Some((packets, segment)) = self.connection.requester.poll(now)
        {
            match self.port.send(Some(&self.to), packets, segment) {
                Ok(count) => self.connection.requester.sent(count, now),
                Err(error) => return self.note(error),
            }
        }
    }

    /// Sends the replies that are due, which are all of them if the caller is `idle`.
    pub fn reply(&mut self, idle: bool) {
        while let Some(replies) = self.connection.responder.poll(idle) {
            match self.port.send(Some(&self.to), replies, REPLY) {
                Ok(count) => self.connection.responder.sent(count),
                Err(error) => return self.note(error),
            }
        }
    }

    pub fn watch(&mut self, now: Duration, watch: &mut Watch) {
        self.full = false;
        self.reply(true);
        self.transmit(now);
        let (ended, requester) = (self.check().is_err(), &self.connection.requester);
        if self.held && (ended || requester.is_flushed()) {
            self.held = false;
            watch.at_most(Duration::ZERO);
        }
        if let Some(deadline) = requester.deadline().filter(|_| !ended) {
            watch.at_most(deadline.saturating_sub(now));
        }
        if self.full {
            watch.writable(&self.port.socket);
        }
    }

    fn note(&mut self, error: io::Error) {
        match error.kind() {
            ErrorKind::WouldBlock => self.full = true,
            _ => self.inbox().end(link_error(error)),
        }
    }
}
