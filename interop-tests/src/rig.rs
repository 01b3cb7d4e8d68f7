//! A running cluster, with a host for every rank, all driven from this process.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Listener, RankKind};
use accl_protocol::Node;
use accl_transports::emulator::Backend;
use accl_transports::emulator::command::layout;
use accl_transports::emulator::packet::Ports;
use parking_lot::Mutex;

use crate::agent::{Agent, Setup};
use crate::host::{CpuHost, Device, EmulatorHost, Host, HostError, Limit};
use crate::intercept::Interceptor;
use crate::tap::{Log, PacketTap, Tapped};

/// How long after its first answer an emulator may still be reconnecting to the others (Z2).
/// libzmq tries again after 100 to 200 ms.
const RECONNECT: Duration = Duration::from_millis(250);

/// Who runs the ranks that this process does not.
#[derive(Clone, Debug)]
pub enum Others {
    /// Processes of this `cclo_emu`, one for each FPGA of the cluster.
    Emulators(PathBuf),
    /// The agents at these addresses. Every FPGA needs one, and a CPU rank may have one.
    Agents(BTreeMap<Node, SocketAddr>),
}

impl Others {
    /// Whether `node` of `cluster` is one of them.
    pub fn run(&self, cluster: &Cluster, node: Node) -> bool {
        cluster.ranks[node].kind == RankKind::Fpga
            || matches!(self, Self::Agents(agents) if agents.contains_key(&node))
    }

    /// Checks that every rank of `cluster` has a host.
    pub fn check(&self, cluster: &Cluster) -> Result<(), RigError> {
        let Self::Agents(agents) = self else { return Ok(()) };
        let size = cluster.ranks.len();
        if let Some(rank) = agents.keys().find(|&&rank| rank >= size) {
            return Err(RigError::Refused(format!(
                "an agent is given for rank {rank} of a cluster of {size}"
            )));
        }
        match (0..size).find(|&node| self.run(cluster, node) && !agents.contains_key(&node)) {
            Some(rank) => Err(RigError::Refused(format!(
                "rank {rank} is an FPGA, and has no agent: give --agent {rank}=HOST:PORT"
            ))),
            None => Ok(()),
        }
    }
}

/// Why a cluster did not start, or did not do as it was told.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RigError {
    /// The settings cannot work. Nothing was sent.
    #[error("{0}")]
    Refused(String),
    /// A host has no way to do it.
    #[error("{0}")]
    Unsupported(String),
    /// A rank failed, and the cluster is of no more use.
    #[error("{0}")]
    Failed(String),
}

/// A running cluster. Dropping it stops every rank.
pub struct Rig {
    /// Its settings.
    pub cluster: Cluster,
    /// What has been seen on the links, if they are watched.
    pub log: Log,
    /// By node: whether all that it sends is seen, and not only what it sends this process.
    tapped: Vec<bool>,
    packet_taps: Vec<PacketTap>,
    hosts: Vec<Box<dyn Host>>,
    /// For each list of members, each one's number for the communicator.
    comms: HashMap<Vec<Node>, Vec<usize>>,
}

/// How a [`Rig`] starts.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    /// How long start-up may take.
    pub timeout: Duration,
    /// The timeout of this process's ranks after that.
    pub call_timeout: Duration,
    /// Whether to log messages.
    pub watched: bool,
}

/// A rank that holds its address, or whose host has been started.
enum Starting {
    Cpu(Box<Listener>),
    Emulator(Box<EmulatorHost>, Backend),
    Agent(Agent),
}

impl Rig {
    /// Starts every rank: first each listens, then all connect (G3).
    pub fn start(cluster: &Cluster, others: &Others, start: Start) -> Result<Self, RigError> {
        others.check(cluster)?;
        let (mut cluster, limit, log) = (cluster.clone(), Limit::new(start.timeout), Log::default());
        cluster.timeout = start.timeout;
        let nodes = Vec::from_iter(0..cluster.ranks.len());
        let mut starting =
            nodes.iter().map(|&node| begin(&cluster, others, node, &limit)).collect::<Result<Vec<_>, _>>()?;
        let ports = Ports { start: cluster.ranks[0].address, nodes: nodes.len() };
        let packet_taps = together(starting.iter_mut().enumerate(), &limit, |node, rank| match rank {
            Starting::Emulator(host, backend) => {
                host.set_up(&limit)?;
                PacketTap::open(ports, *backend, node, &limit).map(Some)
            }
            _ => Ok(None),
        })?;
        let packet_taps = Vec::from_iter(packet_taps.into_iter().flatten());
        let tapped =
            Vec::from_iter(starting.iter().map(|rank| start.watched && !matches!(rank, Starting::Agent(_))));
        let hosts = together(starting.into_iter().enumerate(), &limit, |local, rank| {
            Ok::<Box<dyn Host>, _>(match rank {
                Starting::Cpu(listener) => {
                    let untapped = tapped.iter().map(|tapped| !tapped).collect();
                    let readdressed = cluster.transport == TransportKind::Verbs;
                    let tap = Tapped { log: log.clone(), local, untapped, readdressed };
                    let wrap = |inner| if start.watched { tap.wrap(inner) } else { inner };
                    let world = listener.connect_through(wrap).map_err(HostError::failed)?;
                    world.set_timeout(start.call_timeout);
                    Box::new(CpuHost::new(world))
                }
                Starting::Emulator(host, _) => host,
                Starting::Agent(mut agent) => agent.connect(&limit).map(|()| Box::new(agent))?,
            })
        })?;
        if hosts.iter().filter(|host| host.device() == Device::Emulator).count() > 1 {
            std::thread::sleep(RECONNECT);
        }
        let comms = HashMap::from([(nodes.clone(), vec![0; nodes.len()])]);
        Ok(Self { cluster, log, tapped, packet_taps, hosts, comms })
    }

    /// What runs `node`.
    pub fn device(&self, node: Node) -> Device {
        self.hosts[node].device()
    }

    /// Whether the messages on a link reach the [`log`](Self::log).
    pub fn sees(&self, (from, to): (Node, Node)) -> bool {
        self.tapped[from] || self.tapped[to]
    }

    /// Whether an FPGA's configuration memory would hold these communicators beside those so far.
    pub fn has_room(&self, wanted: &[Vec<Node>]) -> bool {
        (0..self.hosts.len()).filter(|&node| self.cluster.ranks[node].kind == RankKind::Fpga).all(|node| {
            let new = wanted.iter().filter(|nodes| !self.comms.contains_key(*nodes));
            let own = self.comms.keys().chain(new);
            layout::fits(
                self.cluster.firmware.rx_buffer_count,
                own.filter(|nodes| nodes.contains(&node)).map(Vec::len),
            )
        })
    }

    /// Each member's number for the communicator of `nodes`, which is created if it is new.
    pub fn communicator(&mut self, nodes: &[Node], limit: &Limit) -> Result<Vec<usize>, RigError> {
        if !self.comms.contains_key(nodes) {
            let numbers = self.each(nodes, limit, |_, host| host.communicator(nodes, limit))?;
            self.comms.insert(nodes.into(), numbers);
        }
        Ok(self.comms[nodes].clone())
    }

    /// Gives `work` the hosts of `nodes`, all at once, each with its position among them.
    /// It returns when all have finished, which keeps one piece of work apart from the next.
    pub fn each<T: Send>(
        &mut self,
        nodes: &[Node],
        limit: &Limit,
        work: impl Fn(usize, &mut dyn Host) -> Result<T, HostError> + Sync,
    ) -> Result<Vec<T>, RigError> {
        let mut hosts = Vec::from_iter(self.hosts.iter_mut().map(Some));
        let chosen =
            nodes.iter().enumerate().filter_map(|(at, &node)| Some((node, (at, hosts[node].take()?))));
        together(chosen, limit, |_, (at, host)| work(at, &mut **host))
    }

    /// Logs the emulators' packets, after waiting up to `patience` for one. Says whether there was one.
    pub fn drain(&mut self, patience: Duration) -> Result<bool, String> {
        if self.packet_taps.is_empty() {
            Ok(false)
        } else {
            PacketTap::drain(&mut self.packet_taps, &self.log, patience)
        }
    }

    /// Whether [`drain`](Self::drain) can bring more of what `node` has sent.
    pub fn drains(&self, node: Node) -> bool {
        !self.packet_taps.is_empty() && self.device(node) == Device::Emulator
    }
}

impl Drop for Rig {
    /// A rank may wait for the others as it closes.
    fn drop(&mut self) {
        std::thread::scope(|scope| self.hosts.drain(..).for_each(|host| drop(scope.spawn(|| drop(host)))));
    }
}

/// The emulator's back end that `transport` joins, if it joins one.
pub fn backend(transport: TransportKind) -> Option<Backend> {
    match transport {
        TransportKind::EmulatorTcp => Some(Backend::Tcp),
        TransportKind::EmulatorUdp => Some(Backend::Udp),
        TransportKind::EmulatorRdma => Some(Backend::CytRdma),
        _ => None,
    }
}

/// Claims a CPU rank's address. Among FPGAs, two CPU ranks also send each other what FPGAs would.
pub(crate) fn listen(cluster: &Cluster, node: Node) -> accl_peer::Result<accl_peer::Listener> {
    let mut cluster = cluster.clone();
    // No rank makes a call until every agent has answered `connect`, after its `initialize()` (G3, N4).
    cluster.settle = Duration::ZERO;
    if cluster.has_fpga() {
        cluster.schedule = accl_peer::Family::Firmware;
    }
    accl_peer::listen(&cluster, node)
}

fn begin(cluster: &Cluster, others: &Others, node: Node, limit: &Limit) -> Result<Starting, RigError> {
    match (others, backend(cluster.transport)) {
        _ if !others.run(cluster, node) => match listen(cluster, node) {
            Ok(listener) => Ok(Starting::Cpu(Box::new(listener))),
            Err(error) => Err(RigError::Refused(error.to_string())),
        },
        (Others::Agents(agents), _) => Agent::open(agents[&node], &Setup::new(cluster, node), limit)
            .map(Starting::Agent)
            .map_err(|error| RigError::Failed(format!("rank {node}: {error}"))),
        (Others::Emulators(path), Some(backend)) => EmulatorHost::start(path, backend, cluster, node)
            .map(|host| Starting::Emulator(Box::new(host), backend))
            .map_err(|error| RigError::Refused(format!("cannot start {}: {error}", path.display()))),
        (Others::Emulators(_), None) => {
            Err(RigError::Refused(format!("an emulator cannot join the transport {}", cluster.transport)))
        }
    }
}

/// Works on each node's item in a thread of its own. The first failure ends the others' waits.
fn together<I: Send, T: Send>(
    items: impl Iterator<Item = (Node, I)>,
    limit: &Limit,
    work: impl Fn(Node, I) -> Result<T, HostError> + Sync,
) -> Result<Vec<T>, RigError> {
    let failures = Mutex::new(Vec::new());
    let attempt = |node, item| {
        let fail = |error| {
            if matches!(error, HostError::Failed(_)) {
                limit.abandon();
            }
            failures.lock().push((node, error));
        };
        work(node, item).map_err(fail).ok()
    };
    let results = std::thread::scope(|scope| {
        let attempt = &attempt;
        let threads = Vec::from_iter(items.map(|(node, item)| scope.spawn(move || attempt(node, item))));
        let join = |thread: std::thread::ScopedJoinHandle<_>| {
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        Vec::from_iter(threads.into_iter().filter_map(join))
    });
    let mut failures = failures.into_inner();
    if failures.iter().any(|(_, error)| matches!(error, HostError::Failed(_))) {
        failures.retain(|(_, error)| matches!(error, HostError::Failed(_)));
    }
    // This library's errors name their rank already.
    let name = |(node, error): &(Node, HostError)| {
        let prefix = format!("rank {node}: ");
        format!("{prefix}{}", error.to_string().trim_start_matches(&prefix))
    };
    let text = Vec::from_iter(failures.iter().map(name)).join("\n");
    match failures.iter().all(|(_, error)| matches!(error, HostError::Unsupported(_))) {
        _ if failures.is_empty() => Ok(results),
        true => Err(RigError::Unsupported(name(&failures[0]))),
        false => Err(RigError::Failed(text)),
    }
}
