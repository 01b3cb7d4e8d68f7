//! What this host's addresses and routes allow, and errors that name the entry at fault.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::header::WORD;
use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind;
use rustix::net::sockopt;

use crate::packets::{MAX_PACKET, MIN_PACKET};
use crate::process::{Descriptor, is_out_of_descriptors};
use crate::{Network, StartError};

impl Network {
    /// This rank's address.
    pub(crate) fn address(&self) -> SocketAddr {
        self.members[self.local].address
    }

    /// The other ranks of one kind.
    pub(crate) fn others(&self, kind: RankKind) -> impl Iterator<Item = Node> {
        (0..self.members.len()).filter(move |&node| node != self.local && self.members[node].kind == kind)
    }

    pub(crate) fn unusable(&self, rank: Node, reason: impl Into<String>) -> StartError {
        StartError::Unusable { rank, address: self.members[rank].address, reason: reason.into() }
    }

    pub(crate) fn unreached(&self, rank: Node, reason: impl Into<String>) -> StartError {
        let address = self.members[rank].address;
        StartError::Unreached { rank, address, waited: self.timeout, reason: reason.into() }
    }

    /// Explains a failure to claim this rank's address.
    pub(crate) fn unbound(&self, error: io::Error) -> StartError {
        if is_out_of_descriptors(&error) {
            return error.into();
        }
        let reason = match error.kind() {
            io::ErrorKind::AddrNotAvailable => {
                "this host has no such address; check the rank number, and the entry against `ip address`"
                    .into()
            }
            io::ErrorKind::AddrInUse => {
                "the port is in use; end the program that holds it, or choose another".into()
            }
            _ => format!("cannot listen there: {error}"),
        };
        self.unusable(self.local, reason)
    }

    /// The MTU of the route to `node`. Nothing is sent to learn it.
    pub(crate) fn mtu(&self, node: Node) -> Result<usize, StartError> {
        let (mut from, to) = (self.address(), self.members[node].address);
        from.set_port(0);
        let probe = Descriptor::open(|| UdpSocket::bind(from)).map_err(|error| self.unbound(error))?;
        probe
            .connect(to)
            .map_err(|error| self.unusable(node, format!("no route from {}: {error}", from.ip())))?;
        let mtu = if to.is_ipv4() { sockopt::ip_mtu(&probe) } else { sockopt::ipv6_mtu(&probe) };
        Ok(mtu.map_err(io::Error::from)? as usize)
    }

    /// Checks that the route to the FPGA `node` carries its packets, and returns the room in a frame (P6).
    ///
    /// `headers` is what IP and the transport add to a packet, and `granule` what the FPGA pads it to.
    pub(crate) fn fpga_frame(&self, node: Node, headers: usize, granule: usize) -> Result<usize, StartError> {
        let mtu = self.mtu(node)?;
        let needed = self.needed_mtu(headers, granule);
        let room = mtu.saturating_sub(headers);
        if mtu >= needed {
            return Ok(room);
        }
        let payload = self.members[self.local].max_segment_size;
        let fits = (room / granule * granule).saturating_sub(WORD);
        Err(self.unusable(
            node,
            format!(
                "the route to this FPGA has MTU {mtu}, but its payloads of up to {payload} bytes need MTU {needed}; \
                 raise the MTU, or lower this rank's max_segment_size to {fits} here and on the FPGAs"
            ),
        ))
    }

    /// The least MTU that carries the packets of an FPGA to this rank (P6).
    pub(crate) fn needed_mtu(&self, headers: usize, granule: usize) -> usize {
        let message = self.members[self.local].max_segment_size.saturating_add(WORD);
        message.clamp(MIN_PACKET, MAX_PACKET).next_multiple_of(granule) + headers
    }
}

/// The MTU of a switch or a port that nobody has configured.
pub(crate) const USUAL_MTU: usize = 1500;

/// What a failed system call means for a link.
pub(crate) fn link_error(error: impl Into<io::Error>) -> LinkError {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset};
    let error = error.into();
    match error.kind() {
        BrokenPipe | ConnectionAborted | ConnectionReset => LinkError::Closed,
        _ => LinkError::System(error.to_string()),
    }
}

/// The error for a node that is this rank, or for any node once the transport is closed.
pub(crate) fn no_link(node: Node) -> LinkError {
    LinkError::System(format!("there is no open link to rank {node}"))
}

/// How long to sleep before looking again at something that raises no event and has taken `so_far`.
pub(crate) fn patience(so_far: Duration) -> Duration {
    (so_far / 4).clamp(Duration::from_micros(100), Duration::from_millis(20))
}
