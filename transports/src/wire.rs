//! The transports' own parsers, for programs that read packets from a capture.

pub use crate::greeting::Greeting;
pub use crate::packets::{LINE, MAX_PACKET, MIN_PACKET};

/// Datagrams of the transport `udp` (D4, D8).
pub mod udp {
    pub use crate::udp::datagram::{PREFIX, Prefix, Purpose};
    pub use crate::udp::reassembly::is_neighbour;
}

/// Packets of RoCE v2 (Q1, Q3, Q4).
pub mod roce {
    pub use crate::rdma::operation::HOST_BIT;
    pub use crate::rdma::queue_pair::ROCE_PORT;
    pub use crate::roce::icrc::{COYOTE, Flow};
    pub use crate::roce::packet::{Body, OVERHEAD, Packet, Psn, Request, Syndrome, Target};
}
