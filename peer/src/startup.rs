//! From a cluster to a world communicator.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use accl_protocol::call::Call;
use accl_protocol::roster::{Medium, Roster, Seat};
use accl_protocol::schedule::Algorithm;
use accl_protocol::settings::RankKind;
use accl_protocol::{Node, Rank};
use accl_transports::emulator::{self, Backend};
use accl_transports::process::{Descriptor, Origin, SignalThread};
use accl_transports::rdma::ENDPOINT_BYTES;
use accl_transports::{Listening, Member, Network, Transport};

use crate::cluster::{self, Cluster, TransportKind};
use crate::communicator::{self, Session};
use crate::engine::{Constructor, HASTY, Shared, inherited};
use crate::greeting::Sharing;
use crate::{Communicator, Error, ErrorKind, Result, greeting};

/// The environment variable that names the socket of a program that exchanges RDMA endpoints.
const ENDPOINTS_VARIABLE: &str = "ACCL_ENDPOINTS";

/// Joins the cluster in `ACCL_CLUSTER`, as the rank that the launcher's variables name.
pub fn init() -> Result<Communicator> {
    let cluster = Cluster::from_env()?;
    join(&cluster, cluster::rank_from_env(&cluster)?)
}

/// Joins `cluster` as `rank`, and returns the world communicator once every rank is reached.
pub fn join(cluster: &Cluster, rank: Rank) -> Result<Communicator> {
    listen(cluster, rank)?.connect()
}

/// The first half of [`join`]: claims the rank's address, and sends nothing.
///
/// An FPGA host gives up if its connection is refused, so a mixed job calls this before the barriers
/// of upstream's network set-up, and [`Listener::connect`] after them.
pub fn listen(cluster: &Cluster, rank: Rank) -> Result<Listener> {
    cluster.check_rank(rank)?;
    cluster::warn_of_eager_limit(cluster);
    let network = network(cluster, rank);
    let listening = match cluster.transport {
        TransportKind::Auto => accl_transports::auto::listen(&network),
        TransportKind::Shm => accl_transports::shm::listen(&network),
        TransportKind::Tcp => accl_transports::tcp::listen(&network),
        TransportKind::Roce => accl_transports::roce::listen(&network, &cluster.rdma),
        #[cfg(feature = "verbs")]
        TransportKind::Verbs => accl_transports::verbs::listen(&network, &cluster.rdma),
        #[cfg(not(feature = "verbs"))]
        TransportKind::Verbs => {
            let advice = "this build has no transport `verbs`; build with `--features verbs`, or use `roce`";
            return Err(Error::new(ErrorKind::Config, advice));
        }
        TransportKind::EmulatorTcp => emulator::listen(&network, Backend::Tcp),
        TransportKind::EmulatorUdp => emulator::listen(&network, Backend::Udp),
        TransportKind::EmulatorRdma => emulator::listen(&network, Backend::CytRdma),
        TransportKind::Udp => accl_transports::udp::listen(&network),
        TransportKind::Quic => accl_transports::quic::listen(&network, &cluster.load_credentials()?),
    };
    Ok(Listener {
        cluster: cluster.clone(),
        rank,
        listening: Claim { listening: Some(listening?), origin: Origin::here() },
        takes_signal: !SignalThread::is_blocked(),
    })
}

/// A rank that holds its address and has not yet reached the others.
///
/// ```
/// use accl_peer::cluster::{Cluster, TransportKind};
///
/// let listener = accl_peer::listen(&Cluster::local(1, TransportKind::Auto)?, 0)?;
/// // A job with FPGAs joins the barriers of upstream's network set-up here.
/// let world = listener.connect()?;
/// // With a barrier here that the FPGA hosts pass after `initialize()`, `settle` can be zero.
/// assert_eq!(world.size(), 1);
/// # Ok::<(), accl_peer::Error>(())
/// ```
pub struct Listener {
    cluster: Cluster,
    rank: Rank,
    listening: Claim,
    /// Whether the program's thread, which need not be the one that connects, leaves `SIGUSR1` unblocked.
    takes_signal: bool,
}

/// A transport that holds its address. A forked child neither uses nor drops its copy.
struct Claim {
    /// Absent once it has been taken to connect.
    listening: Option<Box<dyn Listening>>,
    origin: Origin,
}

impl Claim {
    fn get(&mut self, rank: Rank) -> Result<&mut Box<dyn Listening>> {
        self.listening.as_mut().filter(|_| !self.origin.is_inherited()).ok_or_else(|| inherited(rank))
    }

    fn take(mut self, rank: Rank) -> Result<Box<dyn Listening>> {
        self.listening.take_if(|_| !self.origin.is_inherited()).ok_or_else(|| inherited(rank))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            std::mem::forget(self.listening.take());
        }
    }
}

impl Listener {
    /// This rank's end of its RDMA connection to `rank`, as the record that Coyote's hosts exchange.
    ///
    /// An FPGA's host needs it before [`connect`](Self::connect). CPU ranks exchange theirs by themselves.
    pub fn export_endpoint(&mut self, rank: Rank) -> Result<[u8; ENDPOINT_BYTES]> {
        self.check_other(rank)?;
        Ok(self.listening.get(self.rank)?.export(rank)?)
    }

    /// Connects this rank's end to the `endpoint` that the host of the FPGA `rank` has sent.
    ///
    /// That of a CPU rank is checked and not used, so that a program can treat all ranks alike.
    pub fn import_endpoint(&mut self, rank: Rank, endpoint: &[u8]) -> Result<()> {
        self.check_other(rank)?;
        Ok(self.listening.get(self.rank)?.import(rank, endpoint)?)
    }

    /// Reaches every other rank, and checks that the CPU ranks among them have the same cluster.
    ///
    /// A card loses what it is sent before its host's `initialize()`, so the first message to it waits
    /// for [`Cluster::settle`]. A job that passes a barrier after both sets that to zero.
    ///
    /// If `ACCL_ENDPOINTS` is set and FPGAs are reached over RDMA, it first exchanges endpoints through
    /// the program that set it. See `docs/rdma.md`.
    pub fn connect(self) -> Result<Communicator> {
        self.connect_through(|transport| transport)
    }

    /// [`connect`](Self::connect), after which the rank uses the transport that `wrap` makes of its
    /// own: one that logs messages, for example.
    pub fn connect_through(
        mut self,
        wrap: impl FnOnce(Box<dyn Transport>) -> Box<dyn Transport>,
    ) -> Result<Communicator> {
        let rank = self.rank;
        let context = |error: Error| error.within(format_args!("rank {rank}: start-up"));
        let rdma = self.cluster.transport.on_the_wire() == TransportKind::Roce;
        if let Some(path) = std::env::var_os(ENDPOINTS_VARIABLE).filter(|_| rdma && self.cluster.has_fpga()) {
            self.exchange_through(path.as_ref()).map_err(context)?;
        }
        let Self { cluster, listening, takes_signal, .. } = self;
        let mut transport = listening.take(rank)?.connect().map_err(|error| context(error.into()))?;
        let agreement = greeting::exchange(&cluster, rank, &mut *transport).map_err(|error| {
            transport.close(cluster.timeout.min(HASTY));
            context(error)
        })?;
        let roster = cluster.seated(|node| agreement.sharing[node]);
        let shared = Shared::new(cluster, rank, wrap(transport), &agreement, takes_signal)?;
        let core = &mut shared.engine.lock().core;
        Ok(Communicator::new(Arc::new(Session(shared.clone())), core, roster, rank, Constructor::World))
    }

    /// Sends a record for each rank to the Unix socket at `path`, and imports those that come back (Q6).
    fn exchange_through(&mut self, path: &Path) -> Result<()> {
        let mut records = vec![[0; ENDPOINT_BYTES]; self.cluster.ranks.len()];
        let others: Vec<_> = (0..records.len()).filter(|&rank| rank != self.rank).collect();
        for &rank in &others {
            records[rank] = self.export_endpoint(rank)?;
        }
        let exchanged = UnixStream::connect(path).and_then(Descriptor::adopt).and_then(|socket| {
            let mut socket = &*socket;
            socket.set_read_timeout(Some(self.cluster.timeout))?;
            socket.set_write_timeout(Some(self.cluster.timeout))?;
            socket.write_all(records.as_flattened())?;
            socket.shutdown(Shutdown::Write)?;
            socket.read_exact(records.as_flattened_mut())
        });
        exchanged.map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                let message = format!("the FPGAs' hosts sent no endpoints within {:?}", self.cluster.timeout);
                Error::new(ErrorKind::TimedOut, message)
            }
            _ => Error::from(error).within(format_args!("exchanging endpoints through {ENDPOINTS_VARIABLE}")),
        })?;
        others.into_iter().try_for_each(|rank| self.import_endpoint(rank, &records[rank]))
    }

    fn check_other(&self, rank: Rank) -> Result<()> {
        let (own, size) = (self.rank, self.cluster.ranks.len());
        if rank == own || rank >= size {
            return Err(Error::new(
                ErrorKind::Invalid,
                format!("rank {own} of {size} has no link to rank {rank}"),
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("rank", &self.rank).finish_non_exhaustive()
    }
}

impl Cluster {
    /// [`Communicator::check`] for the world communicator of `rank`, with no network.
    pub fn check(&self, rank: Rank, call: &Call) -> Result<Algorithm> {
        self.check_rank(rank)?;
        communicator::check(&self.roster(), rank, call)
    }

    /// What schedules know of the world communicator, taking each rank to have a core of its own.
    pub fn roster(&self) -> Roster {
        self.seated(|_| Sharing::default())
    }

    fn seated(&self, sharing: impl Fn(Node) -> Sharing) -> Roster {
        let mut hosts = std::collections::HashMap::new();
        let seats = self.ranks.iter().enumerate().map(|(node, entry)| Seat {
            node,
            kind: entry.kind,
            max_segment_size: entry.max_segment_size,
            host: *hosts.entry(accl_transports::host(entry.address)).or_insert(node),
            crowded: sharing(node).crowded,
            core: sharing(node).core,
        });
        Roster::new(seats.collect(), self.firmware.clone(), self.schedule, self.medium())
    }

    pub(crate) fn medium(&self) -> Medium {
        use TransportKind::*;
        Medium {
            rdma: matches!(self.transport, Roce | Verbs | EmulatorRdma),
            coyote: matches!(self.transport, Roce | Verbs)
                && self.rdma.dialect == crate::cluster::Dialect::Coyote,
            shared_memory: matches!(self.transport, Auto | Shm),
            cards: self.has_cards(),
            reorders: self.transport == Udp && !self.ordered_network,
        }
    }

    fn check_rank(&self, rank: Rank) -> Result<()> {
        self.validate()?;
        let problem = match self.ranks.get(rank) {
            None => format!("there is no rank {rank} in a cluster of {}", self.ranks.len()),
            Some(entry) if entry.kind == RankKind::Fpga => {
                format!("rank {rank} is an FPGA in the cluster file, not a CPU")
            }
            Some(_) => return Ok(()),
        };
        Err(Error::new(ErrorKind::Config, problem))
    }
}

fn network(cluster: &Cluster, local: Node) -> Network {
    let firmware = &cluster.firmware;
    Network {
        local,
        members: cluster
            .ranks
            .iter()
            .map(|entry| Member {
                kind: entry.kind,
                address: entry.address,
                max_segment_size: entry.max_segment_size,
            })
            .collect(),
        timeout: cluster.timeout,
        linger: cluster.linger,
        settle: cluster.settle,
        tcp_build: firmware.tcp_build,
        rx_buffer_count: firmware.rx_buffer_count,
        pacing_rate: cluster.pacing_rate,
    }
}
