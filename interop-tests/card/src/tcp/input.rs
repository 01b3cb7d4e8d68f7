//! What the engine does with a segment that arrives (`rx_engine.cpp`, `ack_delay.cpp`).

use std::time::Duration;

use super::receiver::Outcome;
use super::{Connection, Engine, FIRST_PORT, State};
use crate::SessionId;
use crate::depacketizer::Notification;
use crate::frame::{Control, Segment};
use crate::message::WORD;

/// How long the acknowledgement of one segment waits for a second.
const ACK_DELAY: Duration = Duration::from_micros(64);
/// The depth of a bypass build's FIFO (`tcp_stack.sv:444`).
const FIFO_WORDS: usize = 1024;
/// It takes a segment while more words than this are free, whatever window it has advertised.
const FIFO_RESERVE: usize = 375;
/// With this many unread, the engine stalls, and frames are lost behind it (`gen_config.py:250`).
const NOTIFICATIONS: usize = 512;

impl Engine {
    pub fn receive(&mut self, segment: &Segment) {
        if self.receive_jammed || self.notifications.len() >= NOTIFICATIONS {
            return;
        }
        let found = self.sessions.iter().position(|session| {
            let Connection { local, remote, state } = session.connection;
            local == segment.destination && remote == segment.source && state != State::Closed
        });
        let Some(id) = found else { return self.receive_without_session(segment) };
        if !matches!(segment.control, Control::Syn | Control::Rst) {
            self.sessions[id].sender.restart_timer(segment.ack, self.now);
        }
        match segment.control {
            Control::Syn => self.receive_syn(id, segment),
            Control::SynAck => self.receive_syn_ack(id, segment),
            Control::Ack => self.receive_ack(id, segment),
            Control::FinAck => self.receive_fin(id, segment),
            Control::Rst => self.receive_rst(id, segment),
        }
    }

    /// A closed port answers with a reset. An open one ignores all but a SYN.
    fn receive_without_session(&mut self, segment: &Segment) {
        let port = segment.destination.port();
        if port >= FIRST_PORT || !self.listening.contains(&port) {
            if segment.control != Control::Rst {
                self.refuse(segment, 0);
            }
        } else if segment.control == Control::Syn {
            let state = State::SynReceived;
            let id = self.create(Connection { local: segment.destination, remote: segment.source, state });
            self.synchronize(id, segment);
            self.send_syn(id);
        }
    }

    fn receive_syn(&mut self, id: SessionId, syn: &Segment) {
        let session = &mut self.sessions[id];
        match session.connection.state {
            State::SynReceived if syn.seq.wrapping_add(1) == session.receiver.next => self.retransmit(id),
            State::SynReceived => {
                session.connection.state = State::Closed;
                self.refuse(syn, self.sessions[id].sender.next);
            }
            _ => self.send_ack(id),
        }
    }

    fn receive_syn_ack(&mut self, id: SessionId, segment: &Segment) {
        let session = &mut self.sessions[id];
        match session.connection.state {
            State::SynSent if segment.ack == session.sender.next => {
                session.connection.state = State::Established;
                self.synchronize(id, segment);
                self.sessions[id].sender.acknowledge(segment);
                self.send_ack(id);
            }
            State::SynSent => {
                session.connection.state = State::Closed;
                self.refuse(segment, self.sessions[id].sender.next);
            }
            _ => self.send_ack(id),
        }
    }

    fn receive_ack(&mut self, id: SessionId, segment: &Segment) {
        let session = &mut self.sessions[id];
        if session.connection.state == State::SynSent {
            // This reset is one short of ending the other side's TIME_WAIT (N5).
            return self.refuse(segment, self.sessions[id].sender.next);
        }
        let is_third_duplicate = session.sender.acknowledge(segment);
        if segment.ack == session.sender.next {
            session.connection.state = match session.connection.state {
                State::SynReceived => State::Established,
                State::LastAck => State::Closed,
                other => other,
            };
        }
        // An empty segment gets no answer, so neither does a keepalive or a window probe (N3).
        if is_third_duplicate {
            self.retransmit(id);
        } else if !segment.payload.is_empty() {
            self.receive_payload(id, segment);
        }
    }

    fn receive_payload(&mut self, id: SessionId, segment: &Segment) {
        let queued: usize = self.fifo.iter().map(|packet| packet.len().div_ceil(WORD)).sum();
        let fifo_has_room = queued + FIFO_RESERVE < FIFO_WORDS;
        let outcome = self.sessions[id].receiver.receive(segment, fifo_has_room);
        match outcome {
            Outcome::InOrder => self.announce(id, segment),
            Outcome::Filled(len) => self.notifications.push_back(Notification { session: id, len }),
            Outcome::Unannounced => {}
            Outcome::Jammed => self.receive_jammed = true,
        }
        let ack_deadline = &mut self.sessions[id].ack_deadline;
        if outcome == Outcome::InOrder && ack_deadline.is_none() {
            *ack_deadline = Some(self.now + ACK_DELAY);
        } else {
            self.send_ack(id);
        }
    }

    /// The engine closes its own side at once, and tells ACCL with an empty notification (N7).
    fn receive_fin(&mut self, id: SessionId, fin: &Segment) {
        let session = &mut self.sessions[id];
        if session.connection.state != State::Established || fin.seq != session.receiver.next {
            return self.send_ack(id);
        }
        session.sender.acknowledge(fin);
        session.sender.next = session.sender.next.wrapping_add(1);
        session.receiver.finish(fin);
        session.connection.state = State::LastAck;
        self.announce(id, fin);
        self.retransmit(id);
    }

    fn receive_rst(&mut self, id: SessionId, rst: &Segment) {
        let session = &self.sessions[id];
        let matches = match session.connection.state {
            State::SynSent => rst.ack == session.sender.next,
            _ => rst.seq == session.receiver.next,
        };
        if matches {
            self.abort(id);
        }
    }

    /// Each segment is a packet to the depacketizer.
    fn announce(&mut self, id: SessionId, segment: &Segment) {
        self.notifications.push_back(Notification { session: id, len: segment.payload.len() });
        if self.options.bypass && !segment.payload.is_empty() {
            self.fifo.push_back(segment.payload.clone());
        }
    }

    /// A scale of zero counts as no offer.
    fn synchronize(&mut self, id: SessionId, syn: &Segment) {
        let theirs = syn.window_scale.filter(|&shift| shift != 0);
        let (own, theirs) = self.window_scale().zip(theirs).unwrap_or((0, 0));
        let session = &mut self.sessions[id];
        session.receiver.synchronize(syn, own);
        session.sender.shift = theirs;
    }

    fn refuse(&mut self, segment: &Segment, seq: u32) {
        self.transmit(Segment {
            source: segment.destination,
            destination: segment.source,
            control: Control::Rst,
            seq,
            ack: segment.end().wrapping_add(u32::from(segment.control != Control::Ack)),
            window: 0,
            mss: None,
            window_scale: None,
            payload: Vec::new(),
        });
    }
}
