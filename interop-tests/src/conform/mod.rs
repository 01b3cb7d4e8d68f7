//! The conformance suite: cases, run on a target and judged by the [`model`](crate::model).
//! See `docs/conformance.md`.

mod case;
mod catalog;
mod record;
mod report;
mod runner;
mod script;
mod trial;

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use accl_peer::cluster::{Cluster, Family, TransportKind};
use accl_protocol::Node;

pub use self::case::Case;
pub use self::catalog::cases;
pub use self::report::{CaseResult, FORMAT, Report, Tally, Verdict};
pub use self::runner::run;

/// What the cases run on.
#[derive(Clone, Debug)]
pub enum Target {
    /// This library's ranks in every seat.
    Own {
        /// What carries their messages.
        transport: TransportKind,
        /// Their schedules. Messages are judged only with the firmware's.
        family: Family,
    },
    /// Processes of upstream's emulator, which the run starts and stops.
    Emulator {
        /// The `cclo_emu` program.
        path: PathBuf,
        /// The emulator transports. Each case runs on each.
        transports: Vec<TransportKind>,
    },
    /// One cluster. This process runs the ranks that have no agent.
    Cluster {
        /// Its settings, which take the place of each case's own.
        cluster: Box<Cluster>,
        /// The address of the agent of each of the other ranks.
        agents: BTreeMap<Node, SocketAddr>,
    },
}

/// How the cases run.
#[derive(Clone, Debug)]
pub struct Options {
    /// How long one case may take.
    pub deadline: Duration,
    /// How long the ranks may take to start.
    pub start_timeout: Duration,
    /// How many networks run at once. A [`Target::Cluster`] has only one.
    pub jobs: usize,
    /// The folder that gets a trace of each case that the format can hold.
    pub record: Option<PathBuf>,
}

impl Target {
    /// The transports that each case runs on.
    pub fn transports(&self) -> &[TransportKind] {
        match self {
            Self::Own { transport, .. } => std::slice::from_ref(transport),
            Self::Emulator { transports, .. } => transports,
            Self::Cluster { cluster, .. } => std::slice::from_ref(&cluster.transport),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own { transport, family } => {
                write!(f, "accl-peer's ranks over {transport}, with {family} schedules")
            }
            Self::Emulator { path, .. } => {
                write!(f, "accl-peer's ranks among processes of {}", path.display())
            }
            Self::Cluster { cluster, agents } => {
                let (size, transport) = (cluster.ranks.len(), cluster.transport);
                write!(
                    f,
                    "a cluster of {size} ranks over {transport}, {} of them through agents",
                    agents.len()
                )
            }
        }
    }
}
