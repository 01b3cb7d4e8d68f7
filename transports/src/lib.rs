//! The links that carry ACCL messages: bytes in and out, and nothing about collectives.
//!
//! A transport starts in two steps, so that a program can place its own barriers between them:
//! its module's `listen` claims the rank's address, and [`Listening::connect`] reaches the others.

mod arp;
pub mod auto;
mod awaited;
mod deadline;
mod delivery;
mod dropped;
pub mod emulator;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod greeting;
mod inbox;
mod packets;
pub mod process;
pub mod quic;
pub mod rdma;
pub mod roce;
mod route;
mod settle;
pub mod shm;
mod swap;
mod sys;
pub mod tcp;
pub mod udp;
#[cfg(feature = "verbs")]
pub mod verbs;
mod watch;
pub mod wire;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::links::{LinkError, Links};
use accl_protocol::settings::{RankKind, TcpBuild};

pub use deadline::Deadline;
pub use swap::{SwapError, swap};
pub use watch::{Bell, Watch};

/// A connected set of links. No method but [`close`](Self::close) and [`acknowledge`](Self::acknowledge) blocks.
pub trait Transport: Links + Send {
    /// Does the work that no single link asks for: accepting, draining a shared socket, timers.
    ///
    /// It is called now and then during a wait and after every sleep, not once per message.
    /// A failure is kept, and reported by the links that it affects.
    fn progress(&mut self);

    /// Says what to sleep on: input from the nodes that `reading` selects, room on the links whose
    /// last send or flush fell short, and whatever [`progress`](Self::progress) attends to.
    ///
    /// The sleep happens without the transport, which other threads may use meanwhile.
    fn watch(&mut self, reading: &dyn Fn(Node) -> bool, watch: &mut Watch);

    /// Whether data is lost unless [`progress`](Self::progress) also runs between calls.
    fn lossy(&self) -> bool {
        false
    }

    /// The memory that the ranks on this host can read in place, if the transport has any.
    fn arena(&self) -> Option<Arc<shm::Arena>> {
        None
    }

    /// What the link to the FPGA `node` shows of why a call does not move, the likeliest cause first.
    fn diagnose(&mut self, _node: Node) -> Vec<Symptom> {
        Vec::new()
    }

    /// Ends every link, after [`Network::linger`] if that could upset an FPGA. What was flushed is not
    /// lost, unless its receiver has not taken it within `limit`.
    fn close(&mut self, limit: Duration);

    /// Tells peers what has arrived, where no kernel would: the process is about to exit without closing.
    fn acknowledge(&mut self) {
        self.progress();
    }

    /// After [`close`](Self::close): a node that may not have got all the data that was flushed to it, and why.
    /// Greetings, notices and offers are not data.
    fn undelivered(&self) -> Option<(Node, LinkError)> {
        None
    }
}

/// Something that a link to an FPGA shows, in words that follow "FPGA rank 3".
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Symptom {
    /// It is enough to stop a call.
    Cause(String),
    /// A healthy job can show it too.
    Hint(String),
}

/// A transport that holds its address and has not yet reached the other ranks.
pub trait Listening: Send {
    /// Over RDMA: this rank's end of its connection to `to`, as Coyote's record (Q6).
    fn export(&mut self, _to: Node) -> Result<[u8; rdma::ENDPOINT_BYTES], StartError> {
        Err(StartError::NoEndpoints)
    }

    /// Over RDMA: connects that end to the one that `from` has exported.
    fn import(&mut self, _from: Node, _endpoint: &[u8]) -> Result<(), StartError> {
        Err(StartError::NoEndpoints)
    }

    /// Reaches every other rank, or fails at [`Network::timeout`].
    fn connect(self: Box<Self>) -> Result<Box<dyn Transport>, StartError>;
}

/// What a transport knows of the cluster.
#[derive(Clone, Debug)]
pub struct Network {
    /// This rank.
    pub local: Node,
    /// Every rank, in order.
    pub members: Vec<Member>,
    /// The deadline for start-up.
    pub timeout: Duration,
    /// How long links to FPGAs stay open at the end, where they cannot be closed in silence.
    pub linger: Duration,
    /// How long after a card's first sign of life the first message to it is held (N4).
    pub settle: Duration,
    /// How the cards' TCP engine was built, if that is known.
    pub tcp_build: Option<TcpBuild>,
    /// How many eager messages an FPGA can hold.
    pub rx_buffer_count: usize,
    /// The most bits a second sent to one FPGA over a link that has no flow control.
    pub pacing_rate: u64,
}

impl Network {
    /// How much rarer than in a small job a rank's probes of each peer are, so that together they stay as many.
    fn probe_spacing(&self) -> u32 {
        self.members.len().div_ceil(16) as u32
    }

    /// Whether `node` is on this rank's host.
    fn is_neighbour(&self, node: Node) -> bool {
        host(self.members[node].address) == host(self.members[self.local].address)
    }
}

/// What the addresses of ranks on one host have in common: their IP address, or being loopback.
pub fn host(address: SocketAddr) -> Option<IpAddr> {
    Some(address.ip()).filter(|ip| !ip.is_loopback())
}

/// One rank's place on the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    /// Whether it is an FPGA.
    pub kind: RankKind,
    /// Where it listens.
    pub address: SocketAddr,
    /// The largest eager payload that is sent to it, by an FPGA or as an FPGA would.
    pub max_segment_size: usize,
}

/// Why a transport did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// This host cannot serve an entry of the cluster file. Nothing was sent.
    #[error("rank {rank} ({address}): {reason}")]
    Unusable {
        /// The entry at fault.
        rank: Node,
        /// Its address.
        address: SocketAddr,
        /// What is wrong, and what to do about it.
        reason: String,
    },
    /// Another rank could not be reached in time.
    #[error("rank {rank} ({address}) was not reached within {waited:?}: {reason}")]
    Unreached {
        /// The first rank that is missing.
        rank: Node,
        /// Its address.
        address: SocketAddr,
        /// How long this rank tried.
        waited: Duration,
        /// What happened on the last try.
        reason: String,
    },
    /// Endpoints were exchanged on a transport that has none.
    #[error("only the transports roce and verbs have endpoints to exchange")]
    NoEndpoints,
    /// The operating system reported a failure.
    #[error(transparent)]
    System(#[from] io::Error),
}
