//! The receiving half of a connection: it takes packets in order, turns them into messages, and
//! replies (Q2, Q5, Q10, Q15). It does no I/O and needs no clock.

use accl_protocol::header::{Header, Kind, WORD};
use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind;

use super::batch::{Delivery, INBOX};
use super::connection::Path;
use super::packet::{Psn, REPLY, Request, Syndrome};
use crate::inbox::Inbox;
use crate::rdma::{BACKLOG, Dialect, MAX_UNTAKEN, send_len};
use crate::udp::port::SEND_DATAGRAMS;

/// The codes of the first and the longest wait that is asked for: 0.16 ms and 10.24 ms.
const PAUSES: [u8; 2] = [8, 20];

/// An acknowledgement of this many packets does not wait for an idle moment.
const PROMPT_AFTER: usize = 16;

pub(super) struct Responder {
    pub inbox: Inbox,
    path: Path,
    rkey: u32,
    pub expected: Psn,
    /// The number that an FPGA may start with in its place, until its first packet (Q12).
    other_start: Option<Psn>,
    /// How far ahead the latest packet was, while the expected one has been asked for.
    gap: Option<isize>,
    current: Option<Current>,
    /// How many operations have arrived.
    messages: u32,
    replies: Vec<[u8; REPLY]>,
    /// How many packets the last of the replies stands for, if a later reply can replace it.
    covered: usize,
    urgent: bool,
    pause: u8,
}

/// The operation that is arriving.
#[derive(Clone, Copy)]
struct Current {
    /// Where the next byte goes, if it is a WRITE.
    address: Option<u64>,
    /// Bytes still to come, if its first packet told.
    left: Option<usize>,
}

impl Responder {
    pub fn new(path: Path, rkey: u32, expected: Psn, other_start: Option<Psn>) -> Self {
        Self {
            inbox: if path.peer.kind == RankKind::Fpga { Inbox::new(INBOX) } else { Inbox::lazy(INBOX) },
            path,
            rkey,
            expected,
            other_start,
            gap: None,
            current: None,
            messages: 0,
            replies: Vec::with_capacity(SEND_DATAGRAMS),
            covered: 0,
            urgent: false,
            pause: PAUSES[0],
        }
    }

    /// Takes a packet, or the opcode of one that ACCL does not use. One that breaks the rules ends the inbox.
    ///
    /// The caller adds what it returns to the inbox.
    #[inline]
    pub fn handle<'a>(&mut self, psn: Psn, request: Result<(Request, &'a [u8]), u8>) -> Option<Delivery<'a>> {
        let nearer =
            |other: &Psn| psn.since(*other).cast_unsigned() < psn.since(self.expected).cast_unsigned();
        self.expected = self.other_start.take().filter(nearer).unwrap_or(self.expected);
        let (ahead, coyote) = (psn.since(self.expected), self.path.dialect == Dialect::Coyote);
        if ahead < 0 {
            // A second reply would free a second place in Coyote's window (Q10).
            if !coyote && self.replies.is_empty() {
                self.reply(self.expected.plus(-1), Syndrome::Ack);
            }
            self.urgent |= !coyote;
            return None;
        } else if ahead > 0 {
            // Numbers that start over show a repeat whose first packet was lost too.
            if self.gap.replace(ahead).is_none_or(|before| ahead <= before) {
                self.reply(self.expected, Syndrome::Gap);
            }
            return None;
        } else if self.current.is_none()
            && self.inbox.len() >= BACKLOG
            && self.path.peer.kind == RankKind::Cpu
        {
            self.gap = Some(0);
            self.reply(psn, Syndrome::NotReady(self.pause));
            self.pause = (self.pause + 2).min(PAUSES[1]);
            return None;
        }
        let unused = |opcode| invalid(format!("a packet has opcode {opcode}, and is neither SEND nor WRITE"));
        match request.map_err(unused).and_then(|(request, payload)| self.admit(request, payload)) {
            Ok(delivery) => {
                (self.expected, self.gap, self.pause) = (psn.plus(1), None, PAUSES[0]);
                self.reply(psn, Syndrome::Ack);
                Some(delivery)
            }
            Err((syndrome, cause)) => {
                // Coyote answers every NAK by repeating the packet.
                if !coyote {
                    self.reply(psn, syndrome);
                }
                self.inbox.end(cause);
                None
            }
        }
    }

    /// The replies to send, end to end. Unless the caller is `idle`, those that can wait are kept back.
    pub fn poll(&mut self, idle: bool) -> Option<&[u8]> {
        if self.replies.is_empty() || !(idle || self.urgent) {
            return None;
        }
        let count = self.replies.len().min(SEND_DATAGRAMS);
        for (index, reply) in self.replies[..count].iter_mut().enumerate() {
            self.path.outbound.seal(self.path.dialect, reply, index);
        }
        Some(self.replies[..count].as_flattened())
    }

    /// Notes that the first `count` replies of the last [`poll`](Self::poll) have gone.
    pub fn sent(&mut self, count: usize) {
        self.replies.drain(..count);
        if self.replies.is_empty() {
            (self.covered, self.urgent) = (0, false);
        }
    }

    fn reply(&mut self, psn: Psn, syndrome: Syndrome) {
        if self.covered > 0 {
            self.replies.pop();
        }
        self.replies.push(syndrome.encode(self.path.peer.end.number, psn, self.messages));
        let can_wait = syndrome == Syndrome::Ack && self.path.dialect == Dialect::Standard;
        self.covered = if can_wait { self.covered + 1 } else { 0 };
        self.urgent |= !can_wait || self.covered >= PROMPT_AFTER || self.path.peer.kind == RankKind::Fpga;
    }

    /// Checks the expected packet.
    #[inline]
    fn admit<'a>(
        &mut self,
        request: Request,
        mut payload: &'a [u8],
    ) -> Result<Delivery<'a>, (Syndrome, LinkError)> {
        let (len, mtu) = (payload.len(), self.path.mtu);
        if len > mtu || (len < mtu && !request.last) {
            return Err(invalid(format!("a packet holds {len} bytes, and the path's MTU is {mtu}")));
        } else if self.inbox.len() + len > MAX_UNTAKEN {
            let cause = format!("it sent over {} MiB that no call has received", MAX_UNTAKEN >> 20);
            return Err((Syndrome::INVALID_REQUEST, LinkError::Lost(cause)));
        }
        let Current { address, left } = match self.current {
            None if request.first => self.begin(request, payload)?,
            Some(current) if !request.first && current.address.is_some() == request.is_write => current,
            _ => return Err(invalid("a packet does not continue the operation before it".into())),
        };
        if let Some(left) = left {
            // An FPGA's SEND may be filled up to a whole word.
            let slack = if request.is_write { 0 } else { WORD - 1 };
            if !(if request.last { (left..=left + slack).contains(&len) } else { len < left }) {
                return Err(invalid(format!("a packet holds {len} bytes, and its operation lacks {left}")));
            }
            payload = &payload[..len.min(left)];
        }
        let write =
            |address| Header { kind: Kind::Write, count: len as u32, address, ..Header::default() }.encode();
        let header = address.filter(|_| len > 0).map(write);
        self.current = (!request.last).then(|| Current {
            address: address.map(|address| address.wrapping_add(len as u64)),
            left: left.map(|left| left - len),
        });
        self.messages = self.messages.wrapping_add(request.last.into());
        Ok(Delivery { header, payload })
    }

    fn begin(&self, request: Request, payload: &[u8]) -> Result<Current, (Syndrome, LinkError)> {
        let (peer, standard) = (self.path.peer, self.path.dialect == Dialect::Standard);
        match request.target {
            // Coyote's length is that of the first packet, and it has no use for keys (Q8).
            Some(target) if !standard || target.rkey == self.rkey => Ok(Current {
                address: Some(peer.written_address(target.address)),
                left: standard.then_some(target.len as usize),
            }),
            Some(target) => {
                let cause = format!("a write to {:#x} has a key that it was not given", target.address);
                Err((Syndrome::NO_ACCESS, LinkError::Malformed(cause)))
            }
            None if peer.kind == RankKind::Cpu => Ok(Current { address: None, left: None }),
            None => match send_len(payload) {
                Ok(len) => Ok(Current { address: None, left: Some(len) }),
                Err(cause) => Err((Syndrome::INVALID_REQUEST, cause)),
            },
        }
    }
}

fn invalid(what: String) -> (Syndrome, LinkError) {
    (Syndrome::INVALID_REQUEST, LinkError::Malformed(what))
}
