//! What the two RDMA transports share: settings, start-up, closing, and how a message maps to an operation.
//!
//! Their ranks can be in one cluster. Between CPU ranks a TCP connection carries the queue pairs, and
//! then only shows that the other rank still runs (Q13, Q16).

mod life;
pub(crate) mod operation;
pub(crate) mod queue_pair;

use std::sync::Arc;

use accl_protocol::Node;
use accl_protocol::links::{LinkError, Links};

pub(crate) use self::life::listen;
pub(crate) use self::operation::{Operation, Peer, send_len};
pub use self::queue_pair::ENDPOINT_BYTES;
pub(crate) use self::queue_pair::{QueuePair, ROCE_PORT};
use crate::shm::Arena;
use crate::{StartError, Watch};

/// The largest SEND between CPU ranks, which is what a card's receive buffer must hold (Q14).
pub(crate) const MAX_SEND: usize = 32 << 10;

/// A CPU rank is made to wait while the caller leaves this many bytes untaken (Q15).
pub(crate) const BACKLOG: usize = 1 << 20;

/// The most untaken bytes kept from a peer that cannot be made to wait.
pub(crate) const MAX_UNTAKEN: usize = 256 << 20;

/// The settings of `roce` and `verbs`. They are each rank's own, and are not compared.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The RoCE that the FPGAs speak.
    pub dialect: Dialect,
    /// For `verbs`: the device. By default, the one that has the rank's address.
    pub device: Option<String>,
    /// For `verbs`: the device's port, counted from 1.
    pub port: Option<u8>,
    /// For `verbs`: the entry in the port's GID table.
    pub gid_index: Option<u8>,
    /// For `verbs`: the partition, whatever the bit for full membership. By default, the port's first.
    pub partition_key: Option<u16>,
    /// For `verbs`: the service level, up to [`MAX_SERVICE_LEVEL`](Self::MAX_SERVICE_LEVEL).
    pub service_level: u8,
    /// For `verbs`: the traffic class, which on RoCE v2 is IP's type of service.
    pub traffic_class: u8,
    /// For `verbs`: the bytes of registered memory that each other rank can write to.
    pub window_size: usize,
}

impl Settings {
    /// The largest [`window_size`](Self::window_size).
    pub const MAX_WINDOW_SIZE: usize = 1 << 30;

    /// The largest [`service_level`](Self::service_level).
    pub const MAX_SERVICE_LEVEL: u8 = 15;
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            dialect: Dialect::Coyote,
            device: None,
            port: None,
            gid_index: None,
            partition_key: None,
            service_level: 0,
            traffic_class: 0,
            window_size: 1 << 20,
        }
    }
}

/// A kind of RoCE v2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Dialect {
    /// As RDMA cards and CPU ranks speak it.
    Standard,
    /// As the Coyote that ACCL pins speaks it (Q7 to Q12).
    Coyote,
}

/// A reliable connection to each other rank.
pub(crate) trait Connections: Links + Send + 'static {
    /// Whether it sends only to RoCE's own UDP port.
    const IS_CARD: bool;

    /// Prepares for a CPU rank that is a card, before any is described or joined.
    fn expect_card(&mut self) -> Result<(), StartError> {
        Ok(())
    }

    /// This rank's end of the connection to `node`.
    fn describe(&mut self, node: Node) -> QueuePair;

    /// Connects that end to `theirs`, or says why they do not fit.
    fn join(&mut self, node: Node, theirs: &QueuePair) -> Result<(), String>;

    /// As [`Transport::progress`](crate::Transport::progress).
    fn progress(&mut self);

    /// As [`Transport::watch`](crate::Transport::watch).
    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch);

    /// Ends the link to `node`, after what has arrived on it.
    fn end(&mut self, node: Node, cause: LinkError);

    /// Drops what has arrived from `node`. True once it has all that was sent to it, or never will.
    fn wind_down(&mut self, node: Node) -> bool;

    /// Whether `node` has acknowledged all that was sent to it.
    fn is_settled(&mut self, node: Node) -> bool;

    /// The PSN that this rank expects next from `node`, if it knows. A closing rank says it over TCP, since
    /// nobody stays to repeat a last acknowledgement that gets lost (Q16).
    fn expected(&mut self, _node: Node) -> Option<u32> {
        None
    }

    /// Takes what `node` gave as its [`expected`](Self::expected) PSN for an acknowledgement.
    fn acknowledged(&mut self, _node: Node, _expected: u32) {}

    /// As [`Transport::lossy`](crate::Transport::lossy).
    fn lossy(&self) -> bool;

    /// As [`Transport::arena`](crate::Transport::arena).
    fn arena(&self) -> Option<Arc<Arena>> {
        None
    }
}
