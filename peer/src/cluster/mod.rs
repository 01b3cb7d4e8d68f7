//! Who takes part, where they listen and how the FPGAs were set up. See `docs/cluster-file.md`.
//!
//! ```
//! use accl_peer::cluster::{Cluster, TransportKind};
//!
//! let cluster = Cluster::parse(
//!     r#"
//!     transport = "udp"
//!     rank = [
//!         { kind = "fpga", address = "192.0.2.10:5500" },
//!         { kind = "cpu", address = "192.0.2.11:5501" },
//!     ]
//!     "#,
//! )?;
//! assert_eq!((cluster.transport, cluster.ranks.len()), (TransportKind::Udp, 2));
//! # Ok::<(), accl_peer::cluster::ClusterError>(())
//! ```

mod address;
mod builder;
mod credentials;
mod error;
mod lists;
mod ports;
mod preset;
mod rank;
#[cfg(test)]
mod tests;
mod toml_file;
mod validate;
pub mod values;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

pub use accl_protocol::settings::{Family, Fault, Firmware, RankKind, Rounding, TcpBuild, Tuning};
pub use accl_transports::rdma::{Dialect, Settings as Rdma};
pub use builder::ClusterBuilder;
pub use credentials::CredentialsFile;
pub use error::ClusterError;
pub use preset::Preset;
pub use rank::{RankClaim, rank_from_env};
pub(crate) use validate::{check_sizes, warn_of_eager_limit};

/// The environment variable that names the cluster file.
pub const CLUSTER_VARIABLE: &str = "ACCL_CLUSTER";
/// The environment variable that names the credentials file, and outranks the cluster file.
pub const CREDENTIALS_VARIABLE: &str = "ACCL_CREDENTIALS";
/// The environment variable that holds this process's rank.
pub const RANK_VARIABLE: &str = "ACCL_RANK";
/// The environment variable that is added to a launcher's rank.
pub const RANK_OFFSET_VARIABLE: &str = "ACCL_RANK_OFFSET";
/// The most ranks in a cluster.
pub const MAX_RANKS: usize = 16_384;
/// The most bytes in a cluster file.
pub const MAX_FILE_BYTES: usize = 4 << 20;

/// The effective settings of a cluster, with every default filled in and every name resolved.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Cluster {
    /// What carries the messages.
    pub transport: TransportKind,
    /// What the ranks of transport `quic` prove that they hold. Each may keep it elsewhere.
    pub credentials: Option<CredentialsFile>,
    /// The deadline of every wait.
    pub timeout: Duration,
    /// How long links to FPGAs stay open at the end.
    pub linger: Duration,
    /// How long after a card's first sign of life the first message to it is held. With zero, no sign is awaited.
    pub settle: Duration,
    /// The schedules of communicators that hold CPU ranks only.
    pub schedule: Family,
    /// The most bits a second sent to one FPGA over a link that has no flow control.
    pub pacing_rate: u64,
    /// Whether the network never reorders datagrams, which long UDP messages from an FPGA need (U4).
    pub ordered_network: bool,
    /// What the FPGA hosts passed to `initialize()`.
    pub firmware: Firmware,
    /// The settings of the transports `roce` and `verbs`.
    pub rdma: Rdma,
    /// Every rank, in order.
    pub ranks: Vec<RankEntry>,
}

impl Cluster {
    /// Reads a cluster file. Upstream's address lists need more settings: see [`ClusterBuilder`].
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ClusterError> {
        ClusterBuilder::new().load(path)
    }

    /// Reads the text of a cluster file. It blocks while host names are resolved.
    pub fn parse(text: &str) -> Result<Self, ClusterError> {
        ClusterBuilder::new().parse(text)
    }

    /// Reads the file that `ACCL_CLUSTER` names.
    pub fn from_env() -> Result<Self, ClusterError> {
        match std::env::var_os(CLUSTER_VARIABLE).filter(|path| !path.is_empty()) {
            Some(path) => Self::load(path),
            None => Err(ClusterError::new(format!(
                "{CLUSTER_VARIABLE} is not set: set it to a cluster file, or start this program with `accl run`"
            ))),
        }
    }

    /// A cluster of `ranks` CPU ranks on free loopback ports.
    ///
    /// The ports lie below those that the kernel hands out. No other call of this function, in any
    /// process, gets them until this process ends or has taken some thousands more.
    /// With `quic` it has [temporary](CredentialsFile::temporary) credentials.
    pub fn local(ranks: usize, transport: TransportKind) -> Result<Self, ClusterError> {
        ClusterBuilder::new().transport(transport).local(ranks)
    }

    /// Checks that the settings can work together, without touching the network.
    ///
    /// Every constructor does this. Call it again after changing a field.
    pub fn validate(&self) -> Result<(), ClusterError> {
        validate::cluster(self)
    }

    /// Every effective setting, one per line, as a file that [`parse`](Self::parse) reads back.
    pub fn to_toml(&self) -> String {
        toml_file::Written(self).to_string()
    }

    /// Whether any rank is an FPGA.
    pub fn has_fpga(&self) -> bool {
        self.ranks.iter().any(|entry| entry.kind == RankKind::Fpga)
    }

    /// Whether any rank is an FPGA that is reached as a card is, and not as upstream's emulator.
    pub fn has_cards(&self) -> bool {
        self.has_fpga() && !self.transport.is_emulator()
    }
}

/// One rank of a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RankEntry {
    /// Whether it is an FPGA.
    pub kind: RankKind,
    /// Where it listens. On the emulator transports, its command socket.
    pub address: SocketAddr,
    /// The largest eager payload that the firmware's schedules send to it.
    pub max_segment_size: usize,
}

/// What carries a cluster's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum TransportKind {
    /// The library's choice, for CPU ranks only.
    Auto,
    /// TCP, as EasyNet and Coyote speak it.
    Tcp,
    /// UDP, as VNx speaks it.
    Udp,
    /// Shared memory, for CPU ranks on one host.
    Shm,
    /// The network of upstream's emulator, started with `-c tcp`.
    EmulatorTcp,
    /// The network of upstream's emulator, started with `-c udp`.
    EmulatorUdp,
    /// The network of upstream's emulator, started with `-c cyt_rdma`.
    EmulatorRdma,
    /// RoCE v2 over a UDP socket.
    Roce,
    /// RDMA through libibverbs.
    Verbs,
    /// QUIC, for CPU ranks only: encrypted, among those that hold [`Cluster::credentials`].
    Quic,
}

impl TransportKind {
    /// The transport that other ranks see. Ranks of `verbs` and of `roce` can be in one cluster (Q13).
    pub fn on_the_wire(self) -> Self {
        if self == Self::Verbs { Self::Roce } else { self }
    }

    /// Whether this is the network of upstream's emulator.
    pub fn is_emulator(self) -> bool {
        matches!(self, Self::EmulatorTcp | Self::EmulatorUdp | Self::EmulatorRdma)
    }
}

/// The emulator has a run of ports each for commands, packets, stream output and stream input.
const EMULATOR_PORTS_PER_RANK: usize = 4;
