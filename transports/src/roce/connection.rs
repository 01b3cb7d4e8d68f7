//! One reliable connection. It does no I/O, and its caller tells it the time.

use std::net::SocketAddrV4;
use std::time::Duration;

use accl_protocol::header::{Header, Kind};
use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind;

use super::batch::Delivery;
use super::icrc::{self, Flow};
use super::packet::{Body, Packet, Psn};
use super::requester::Requester;
use super::responder::Responder;
use crate::rdma::{Dialect, Operation, Peer, QueuePair};

pub(super) struct Connection {
    pub path: Path,
    pub requester: Requester,
    pub responder: Responder,
}

/// What both halves know about their connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Path {
    pub dialect: Dialect,
    pub peer: Peer,
    /// The payload of every packet but an operation's last.
    pub mtu: usize,
    pub outbound: Flow,
}

impl Path {
    /// The operation that takes a message along this path.
    #[inline]
    pub fn operation<'a>(&self, header: &Header, payload: &'a [u8]) -> Result<Operation<'a>, LinkError> {
        let len = payload.len();
        if self.dialect == Dialect::Coyote && header.kind == Kind::Write && !len.is_multiple_of(4) {
            // Coyote takes padding for data, and without padding takes the checksum for data (Q9).
            return Err(LinkError::System(format!(
                "a write of {len} bytes would overrun the FPGA's buffer, and was not sent; use an even count"
            )));
        }
        self.peer.operation(header, payload)
    }
}

impl Connection {
    /// Connects the queue pair `own` to `peer`, to which datagrams go by `outbound`.
    pub fn new(own: &QueuePair, peer: Peer, dialect: Dialect, outbound: Flow) -> Self {
        let path = Path { dialect, peer, mtu: own.mtu.min(peer.end.mtu) as usize, outbound };
        let (ours, theirs) = (Psn(own.psn), Psn(peer.end.psn));
        // Coyote expects the number that it gave out, though later ones may not (Q12).
        let (sends, expects) = if dialect == Dialect::Coyote { (theirs, ours) } else { (ours, theirs) };
        let doubt = |other| (peer.kind == RankKind::Fpga).then_some(other);
        Self {
            path,
            requester: Requester::new(path, sends, doubt(expects)),
            responder: Responder::new(path, own.rkey, expects, doubt(sends)),
        }
    }

    /// Takes `packet`, which is the `datagram` that came `from` there, or says why it was dropped.
    ///
    /// The caller adds what it returns to the responder's inbox.
    #[inline]
    pub fn handle<'a>(
        &mut self,
        from: SocketAddrV4,
        datagram: &[u8],
        packet: Packet<'a>,
        now: Duration,
    ) -> Result<Option<Delivery<'a>>, &'static str> {
        let Path { dialect, outbound, .. } = self.path;
        if from.ip() != outbound.to.ip() {
            return Err("its queue pair is connected to another address");
        } else if dialect == Dialect::Standard && !(Flow { from, to: outbound.from }).verifies(datagram) {
            return Err(match datagram.ends_with(&icrc::COYOTE) {
                true => "it has Coyote's constant for a checksum; set dialect = \"coyote\"",
                false => "its checksum is wrong",
            });
        }
        Ok(match packet.body {
            _ if self.responder.inbox.ending().is_some() => None,
            Body::Request(request, payload) => self.responder.handle(packet.psn, Ok((request, payload))),
            Body::Unused(opcode) => self.responder.handle(packet.psn, Err(opcode)),
            Body::Reply(syndrome) => {
                if let Err(cause) = self.requester.handle(packet.psn, syndrome, now) {
                    self.responder.inbox.end(cause);
                }
                None
            }
        })
    }
}
