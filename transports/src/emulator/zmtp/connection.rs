//! One TCP connection between two ZeroMQ sockets.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

use super::frame::{self, COMMAND, GREETING, MORE, malformed};
use crate::Watch;
use crate::process::Descriptor;

/// The longest message that is received. The emulator's JSON takes up to ten bytes for one.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// The longest request, which holds a whole buffer of a driver's.
const MAX_REQUEST_BYTES: usize = 1 << 30;
const MAX_FRAMES: usize = 16;
const READ: usize = 32 << 10;
/// On loopback a connection is made or refused at once, unless the listener's queue is full.
const DIAL: Duration = Duration::from_millis(100);

/// The frames of one message.
pub type Message = Vec<Vec<u8>>;

/// The type of the socket at this end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Sends, and receives the other end's subscriptions as messages, as an XPUB socket does.
    Pub,
    /// Receives what it [`subscribe`](Connection::subscribe)s to.
    Sub,
    /// Sends requests and receives replies.
    Req,
    /// Receives requests and sends replies.
    Rep,
}

/// A connection. Only [`dial`](Self::dial) and [`wait`](Self::wait) block.
///
/// It queues whatever it is given: the caller bounds the [`backlog`](Self::backlog).
#[derive(Debug)]
pub struct Connection {
    socket: Arc<Descriptor<TcpStream>>,
    role: Role,
    stage: Stage,
    input: Vec<u8>,
    /// How much of `input` has been parsed.
    parsed: usize,
    /// The frames so far of the next message.
    partial: Message,
    output: Vec<u8>,
    written: usize,
    /// Whether a PING is unanswered.
    pinged: bool,
    /// Whether the other end has said that it is this library too.
    pub is_accl_peer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Greeting,
    Handshake,
    Open,
}

impl Connection {
    /// Connects to a socket that is bound on this host.
    pub fn dial(address: SocketAddr, role: Role) -> io::Result<Self> {
        let socket = Descriptor::open(|| Socket::new(Domain::for_address(address), Type::STREAM, None))?;
        socket.connect_timeout(&address.into(), DIAL)?;
        Self::start(socket.convert(), role)
    }

    /// Starts the handshake on a new TCP connection.
    pub fn new(socket: TcpStream, role: Role) -> io::Result<Self> {
        Self::start(Descriptor::adopt(socket)?, role)
    }

    pub(super) fn start(socket: Descriptor<TcpStream>, role: Role) -> io::Result<Self> {
        let mut opening = GREETING.to_vec();
        frame::write(&mut opening, COMMAND, &frame::ready(role.name()));
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        // The buffer of a new socket has room for this.
        (&*socket).write_all(&opening)?;
        Ok(Self {
            socket: Arc::new(socket),
            role,
            stage: Stage::Greeting,
            input: Vec::new(),
            parsed: 0,
            partial: Vec::new(),
            output: Vec::new(),
            written: 0,
            pinged: false,
            is_accl_peer: false,
        })
    }

    /// Queues a message. A request or a reply gets its empty first frame here.
    pub fn send(&mut self, frames: &[&[u8]]) {
        if self.role.has_envelope() {
            frame::write(&mut self.output, MORE, &[]);
        }
        for (index, body) in frames.iter().enumerate() {
            frame::write(&mut self.output, if index + 1 < frames.len() { MORE } else { 0 }, body);
        }
    }

    /// Asks for the messages whose first frame starts with `topic`.
    pub fn subscribe(&mut self, topic: &[u8]) {
        self.send(&[&[&[1], topic].concat()]);
        // A subscription has no reply, but the PONG comes only after it was read.
        frame::write(&mut self.output, COMMAND, &frame::command(b"PING", &[0, 0]));
        self.pinged = true;
    }

    /// Whether the handshake is over and every subscription has arrived.
    /// [`receive`](Self::receive) brings that about.
    pub fn is_settled(&self) -> bool {
        self.stage == Stage::Open && !self.pinged
    }

    /// Bytes that wait to be sent.
    pub fn backlog(&self) -> usize {
        self.output.len() - self.written
    }

    /// Sends what it can, and says whether that was all.
    pub fn flush(&mut self) -> io::Result<bool> {
        // libzmq takes a message that comes before it has sent its READY for a broken handshake.
        while self.stage == Stage::Open && self.backlog() > 0 {
            match rustix::net::send(
                &*self.socket,
                &self.output[self.written..],
                rustix::net::SendFlags::NOSIGNAL,
            ) {
                Ok(len) => self.written += len,
                Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => break,
                Err(error) => return Err(error.into()),
            }
        }
        if self.written >= self.backlog() {
            self.output.drain(..std::mem::take(&mut self.written));
        }
        Ok(self.backlog() == 0)
    }

    /// Takes the next message, if all of it has come.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::UnexpectedEof`] once the other end has closed, after its last message, and
    /// [`ErrorKind::InvalidData`] if it breaks the protocol.
    pub fn receive(&mut self) -> io::Result<Option<Message>> {
        loop {
            if let Some(message) = self.parse()? {
                return Ok(Some(message));
            }
            self.input.drain(..std::mem::take(&mut self.parsed));
            let mut bytes = [0; READ];
            match (&**self.socket).read(&mut bytes) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
                Ok(len) => self.input.extend_from_slice(&bytes[..len]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Sends what is queued and waits for the next message, or fails with [`ErrorKind::TimedOut`].
    pub fn wait(&mut self, deadline: Instant) -> io::Result<Message> {
        loop {
            if let Some(message) = self.receive()? {
                return Ok(message);
            }
            self.flush()?;
            let left = deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::TimedOut)?;
            let mut watch = Watch::new(left);
            self.watch(&mut watch);
            watch.sleep();
        }
    }

    /// Ends a sleep when there is more to receive, or room to send. Call it once
    /// [`receive`](Self::receive) has returned nothing.
    pub fn watch(&self, watch: &mut Watch) {
        watch.readable(&self.socket);
        if self.stage == Stage::Open && self.backlog() > 0 {
            watch.writable(&self.socket);
        }
    }

    /// Tells the other end that nothing follows what was flushed.
    pub fn finish(&self) {
        // It fails only if the connection has ended already.
        let _ = self.socket.shutdown(Shutdown::Write);
    }

    fn parse(&mut self) -> io::Result<Option<Message>> {
        if self.stage == Stage::Greeting {
            if !frame::greeted(&self.input)? {
                return Ok(None);
            }
            (self.stage, self.parsed) = (Stage::Handshake, GREETING.len());
        }
        loop {
            let room = self.role.limit() - self.partial.iter().map(Vec::len).sum::<usize>();
            let Some(frame) = frame::parse(&self.input[self.parsed..], room)? else { return Ok(None) };
            let (flags, body) = (frame.flags, frame.body.to_vec());
            self.parsed += frame.len;
            if flags & COMMAND != 0 {
                self.obey(&body)?;
                continue;
            } else if self.stage != Stage::Open || self.partial.len() == MAX_FRAMES {
                return Err(malformed("a ZeroMQ message came before READY, or has too many frames"));
            }
            self.partial.push(body);
            if flags & MORE == 0 {
                let mut message = std::mem::take(&mut self.partial);
                if self.role.has_envelope() && !message.remove(0).is_empty() {
                    return Err(malformed("a ZeroMQ request or reply lacks its empty first frame"));
                }
                return Ok(Some(message));
            }
        }
    }

    fn obey(&mut self, command: &[u8]) -> io::Result<()> {
        match (self.stage, frame::split_name(command)) {
            (Stage::Handshake, Some((b"READY", properties))) => {
                let theirs = String::from_utf8_lossy(
                    frame::property(properties, frame::SOCKET_TYPE).unwrap_or_default(),
                );
                let dealer = self.role == Role::Rep && theirs == "DEALER";
                if theirs.trim_start_matches('X') != self.role.counterpart().name() && !dealer {
                    let expected = self.role.counterpart().name();
                    return Err(malformed(format!("its ZeroMQ socket is {theirs:?}; expected {expected}")));
                }
                self.is_accl_peer = frame::property(properties, frame::ACCL_PEER).is_some();
                self.stage = Stage::Open;
            }
            (Stage::Handshake, _) => return Err(malformed("it turned down the ZeroMQ handshake")),
            // One that does not read its answers gets no more of them.
            (_, Some((b"PING", [_, _, context @ ..]))) if self.backlog() < READ => {
                frame::write(&mut self.output, COMMAND, &frame::command(b"PONG", context));
            }
            (_, Some((b"PONG", _))) => self.pinged = false,
            _ => {}
        }
        Ok(())
    }
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Pub => "PUB",
            Self::Sub => "SUB",
            Self::Req => "REQ",
            Self::Rep => "REP",
        }
    }

    fn counterpart(self) -> Self {
        match self {
            Self::Pub => Self::Sub,
            Self::Sub => Self::Pub,
            Self::Req => Self::Rep,
            Self::Rep => Self::Req,
        }
    }

    fn has_envelope(self) -> bool {
        matches!(self, Self::Req | Self::Rep)
    }

    /// The longest message. A publisher receives only subscriptions.
    fn limit(self) -> usize {
        match self {
            Self::Pub => 1024,
            Self::Rep => MAX_REQUEST_BYTES,
            Self::Sub | Self::Req => MAX_MESSAGE_BYTES,
        }
    }
}
