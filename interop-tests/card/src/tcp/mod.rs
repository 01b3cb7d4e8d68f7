//! EasyNet's TCP engine, with ACCL's handlers on both sides of it.

mod input;
mod receiver;
mod ring;
mod sender;

use std::collections::{BTreeSet, VecDeque};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use self::receiver::Receiver;
use self::sender::Sender;
use crate::buffers::Buffers;
use crate::depacketizer::{Notification, TcpDepacketizer};
use crate::frame::{Control, Segment};
use crate::message::{Message, words};
use crate::{SessionId, TcpOptions};

/// What the engine advertises and sends, whatever the other side's is.
const MSS: usize = 4096;
/// The window scale of a scaled build.
const WINDOW_SCALE: u8 = 2;
/// The port of the first connection that it opens after a reset (N5).
const FIRST_PORT: u16 = 32768;
/// The seed of its sequence numbers after a reset (N5).
const SEED: u32 = 0x5623_01af;

/// The states of a session. A card never closes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are TCP's own")]
pub enum State {
    SynSent,
    SynReceived,
    Established,
    LastAck,
    Closed,
}

/// What a session is, seen from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The card's end.
    pub local: SocketAddrV4,
    /// The other end.
    pub remote: SocketAddrV4,
    /// How far it has come.
    pub state: State,
}

impl Connection {
    /// Whether the card opened it.
    pub fn is_dialled(&self) -> bool {
        self.local.port() >= FIRST_PORT
    }
}

struct Session {
    connection: Connection,
    receiver: Receiver,
    sender: Sender,
    /// When a delayed acknowledgement is due.
    ack_deadline: Option<Duration>,
}

pub struct Engine {
    options: TcpOptions,
    ip: Ipv4Addr,
    now: Duration,
    listening: BTreeSet<u16>,
    next_port: u16,
    /// Counts up with each segment, and is stirred by each SYN.
    random: u32,
    /// In order of creation, whoever dialled (N6). No number is used again before a thousand others.
    sessions: Vec<Session>,
    /// Those that `tcp_rxHandler` has not taken.
    notifications: VecDeque<Notification>,
    /// In a bypass build: the packets of all sessions that have not been read.
    fifo: VecDeque<Vec<u8>>,
    receive_jammed: bool,
    /// What `tcp_txHandler` has yet to send, for all sessions in one line.
    unsent: VecDeque<(SessionId, Vec<u8>)>,
    send_jammed: bool,
    pub depacketizer: TcpDepacketizer,
    pub outgoing: Vec<Segment>,
}

impl Engine {
    pub fn new(options: TcpOptions, ip: Ipv4Addr) -> Self {
        Self {
            options,
            ip,
            now: Duration::ZERO,
            listening: BTreeSet::new(),
            next_port: FIRST_PORT,
            random: SEED,
            sessions: Vec::new(),
            notifications: VecDeque::new(),
            fifo: VecDeque::new(),
            receive_jammed: false,
            unsent: VecDeque::new(),
            send_jammed: false,
            depacketizer: TcpDepacketizer::default(),
            outgoing: Vec::new(),
        }
    }

    pub fn listen(&mut self, port: u16) {
        self.listening.insert(port);
    }

    pub fn dial(&mut self, remote: SocketAddrV4) -> SessionId {
        let local = SocketAddrV4::new(self.ip, self.next_port);
        self.next_port += 1;
        let id = self.create(Connection { local, remote, state: State::SynSent });
        self.send_syn(id);
        id
    }

    pub fn connections(&self) -> Vec<Connection> {
        self.sessions.iter().map(|session| session.connection).collect()
    }

    pub fn send(&mut self, message: &Message) {
        self.unsent.extend(message.packets().into_iter().map(|packet| (message.session, packet)));
    }

    pub fn is_sending(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Clears what lies on ACCL's side of the engine (N4).
    pub fn soft_reset(&mut self) {
        self.depacketizer = TcpDepacketizer::default();
        self.unsent.clear();
        self.send_jammed = false;
    }

    /// When [`advance`](Self::advance) next has something to do.
    pub fn deadline(&self) -> Option<Duration> {
        let open = self.sessions.iter().filter(|session| session.connection.state != State::Closed);
        open.flat_map(|session| [session.ack_deadline, session.sender.deadline]).flatten().min()
    }

    /// Sets the clock, and runs the timers.
    pub fn advance(&mut self, now: Duration) {
        self.now = now;
        let is_due = |deadline: Option<Duration>| deadline.is_some_and(|deadline| deadline <= now);
        for id in 0..self.sessions.len() {
            if self.sessions[id].connection.state == State::Closed {
                continue;
            }
            if is_due(self.sessions[id].ack_deadline) {
                self.send_ack(id);
            }
            if is_due(self.sessions[id].sender.deadline) {
                self.time_out(id);
            }
        }
    }

    /// Lets ACCL's handlers read and send as far as they can.
    pub fn run(&mut self, buffers: &mut Buffers) {
        self.depacketizer.run(buffers);
        while self.depacketizer.has_room()
            && let Some(notification) = self.notifications.pop_front()
        {
            let packet = self.read(notification);
            self.depacketizer.push(notification, words(&packet));
            self.depacketizer.run(buffers);
        }
        while !self.send_jammed
            && let Some((id, packet)) = self.unsent.pop_front()
        {
            let session = self.sessions.get(id).filter(|found| found.connection.state == State::Established);
            if !session.is_some_and(|session| session.sender.has_room(packet.len())) {
                // The handler asks again for room, but never again for a session that was not there (N6).
                self.send_jammed = session.is_none();
                self.unsent.push_front((id, packet));
                break;
            }
            let seq = self.sessions[id].sender.next;
            self.sessions[id].sender.push(&packet);
            self.emit(id, Control::Ack, seq, packet);
        }
    }

    fn read(&mut self, Notification { session, len }: Notification) -> Vec<u8> {
        if len == 0 {
            return Vec::new();
        }
        match self.sessions[session].receiver.read(len) {
            Some(packet) => packet,
            None => self.fifo.pop_front().expect("a bypass build queues a packet with each notification"),
        }
    }

    /// A session whose data starts at a multiple of 64, so that no ring's end falls within a word.
    fn create(&mut self, connection: Connection) -> SessionId {
        let size = 1 << (16 + self.window_scale().unwrap_or(0));
        let first = (self.random.wrapping_add(1) << 6).wrapping_sub(1);
        self.sessions.push(Session {
            connection,
            receiver: Receiver::new(size, self.options.bypass),
            sender: Sender::new(first, size as usize),
            ack_deadline: None,
        });
        self.sessions.len() - 1
    }

    fn window_scale(&self) -> Option<u8> {
        self.options.scaled.then_some(WINDOW_SCALE)
    }

    /// The first SYN or SYN-ACK of a session that was just created.
    fn send_syn(&mut self, id: SessionId) {
        self.retransmit(id);
        self.random ^= self.random << 3;
    }

    fn time_out(&mut self, id: SessionId) {
        let session = &mut self.sessions[id];
        if session.sender.time_out() {
            self.retransmit(id);
        } else {
            self.abort(id);
        }
    }

    fn abort(&mut self, id: SessionId) {
        let connection = &mut self.sessions[id].connection;
        if connection.state != State::SynSent {
            self.notifications.push_back(Notification { session: id, len: 0 });
        }
        connection.state = State::Closed;
    }

    fn retransmit(&mut self, id: SessionId) {
        let Session { connection, sender, .. } = &mut self.sessions[id];
        let (control, seq) = match connection.state {
            State::SynSent => (Control::Syn, sender.oldest),
            State::SynReceived => (Control::SynAck, sender.oldest),
            State::LastAck => (Control::FinAck, sender.next.wrapping_sub(1)),
            State::Established | State::Closed => {
                for (seq, payload) in sender.retransmission() {
                    self.emit(id, Control::Ack, seq, payload);
                }
                return;
            }
        };
        self.emit(id, control, seq, Vec::new());
    }

    fn send_ack(&mut self, id: SessionId) {
        self.emit(id, Control::Ack, self.sessions[id].sender.next, Vec::new());
    }

    fn emit(&mut self, id: SessionId, control: Control, seq: u32, payload: Vec<u8>) {
        let offered_scale = self.window_scale();
        let Session { connection, receiver, sender, ack_deadline } = &mut self.sessions[id];
        *ack_deadline = None;
        if control != Control::Ack || !payload.is_empty() {
            sender.start_timer(self.now);
        }
        let is_syn = matches!(control, Control::Syn | Control::SynAck);
        let segment = Segment {
            source: connection.local,
            destination: connection.remote,
            control,
            seq,
            ack: receiver.next,
            window: if is_syn { u16::MAX } else { receiver.window() },
            mss: is_syn.then_some(MSS as u16),
            window_scale: match control {
                Control::Syn => offered_scale,
                Control::SynAck if receiver.shift != 0 => offered_scale,
                _ => None,
            },
            payload,
        };
        self.transmit(segment);
    }

    fn transmit(&mut self, segment: Segment) {
        self.random = self.random.wrapping_add(1);
        self.outgoing.push(segment);
    }
}
