//! What all of a rank's communicators and threads share, behind one lock.
//!
//! Whoever waits drives it: a blocking call advances its own state machine and every request's, and
//! a progress thread stands in when nobody waits.

mod closing;
mod communicators;
mod failure;
mod memory;
mod notices;
mod order;
mod parking;
mod posted;
mod process;
mod progress;
mod report;
mod requests;
mod run;
mod search;
mod staging;
mod stall;
mod timer;
mod wait;

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::endpoint::{Endpoint, Streams};
use accl_protocol::group::Group;
use accl_protocol::machine::Machine;
use accl_protocol::roster::Roster;
use accl_transports::Transport;
use accl_transports::process::{Mutex, Origin, SignalThread};
use accl_transports::shm::Arena;

use crate::cluster::Cluster;
use crate::greeting::Agreement;
use crate::record::{Recorder, Summary};
use crate::{Error, ErrorKind, Result};
pub(crate) use closing::HASTY;
use communicators::Children;
pub(crate) use communicators::Constructor;
use notices::{Failed, Notices};
use order::Order;
use posted::Usage;
pub(crate) use process::inherited;
use progress::{Background, Standby};
use requests::Requests;
pub(crate) use requests::{Work, settle};
pub(crate) use run::{Run, Task};
pub(crate) use timer::{Awaited, RunId, Timer};
use wait::Sleepers;
pub(crate) use wait::{Patience, Waiter};

/// The engine, and what can be read without its lock.
pub(crate) struct Shared {
    pub engine: Mutex<Engine>,
    /// Wakes the progress thread.
    standby: Standby,
    signal_thread: Mutex<Option<SignalThread>>,
    origin: Origin,
    pub cluster: Cluster,
    pub local: Node,
    pub born: Instant,
    pub arena: Arc<Arena>,
    /// Whether this machine has more ranks than cores, so that a wait must give way at once.
    crowded: bool,
    /// By node: whether it is known to run on another core, so that giving way does not help it.
    elsewhere: Vec<bool>,
}

pub(crate) struct Engine {
    pub core: Core,
    requests: Requests,
    sleepers: Sleepers,
    background: Background,
}

/// What a running call uses.
pub(crate) struct Core {
    pub transport: Box<dyn Transport>,
    pub endpoint: Endpoint,
    /// What the program has written to its streams.
    pub sources: Streams,
    comms: Vec<Option<Comm>>,
    /// The places in `comms` that are free.
    vacant: Vec<usize>,
    /// Machines between calls, which keep their memory. They are boxed to move cheaply.
    #[allow(clippy::vec_box)]
    machines: Vec<Box<Machine>>,
    /// By node: the entries that this rank's calls have left in an FPGA's queue (F7).
    leaked: Vec<usize>,
    local: Node,
    pub timeout: Duration,
    emulated: bool,
    notices: Notices,
    recorder: Recorder,
    /// The latest failure, and how many calls had been issued by then.
    last_failure: Option<(usize, Failed)>,
    /// When a failure last had the record written, and where.
    last_record: Option<(Instant, PathBuf)>,
    /// How many calls have failed, here or on ranks that said so, each of which may doom a receive that is not being tried.
    failures: usize,
    usage: Usage,
    pub closed: bool,
}

struct Comm {
    group: Group,
    order: Order,
    /// The first failure, after which the ranks are out of step for good.
    poison: Option<Error>,
    /// The first refusal, which poisons only the calls issued after it.
    refusal: Option<Error>,
    /// Its handle, and its calls that are not over.
    users: usize,
    /// The rank that a search of any source starts with.
    next_source: usize,
    /// How many collectives have been issued.
    collectives: u32,
    /// When other ranks were last told of a stuck call, and of a stuck collective.
    told: [Option<Instant>; 2],
    /// Whether no other communicator has had its context, as one may whose generation was stated.
    is_unique: bool,
    children: Children,
}

impl Shared {
    pub fn new(
        cluster: Cluster,
        local: Node,
        transport: Box<dyn Transport>,
        Agreement { sharing, job }: &Agreement,
        takes_signal: bool,
    ) -> Result<Arc<Self>> {
        let (nodes, lossy) = (cluster.ranks.len(), transport.lossy());
        let arena = transport.arena().unwrap_or_else(Arena::private);
        let mut endpoint = Endpoint::new(local, cluster.ranks.iter().map(|rank| rank.kind));
        endpoint.limit_fpga_payload(cluster.medium().max_fpga_payload());
        let core = Core {
            transport,
            recorder: Recorder::new(&cluster, local, *job, &mut endpoint.journal)?,
            endpoint,
            notices: Notices::default(),
            last_failure: None,
            last_record: None,
            sources: Streams::default(),
            comms: Vec::new(),
            vacant: Vec::new(),
            machines: Vec::new(),
            leaked: vec![0; nodes],
            local,
            timeout: cluster.timeout,
            emulated: cluster.transport.is_emulator(),
            failures: 0,
            usage: Usage::default(),
            closed: false,
        };
        let engine = Engine {
            core,
            requests: Requests::default(),
            sleepers: Sleepers::new(nodes)?,
            background: Background::default(),
        };
        let shared = Arc::new(Self {
            engine: Mutex::new(engine),
            standby: Standby::default(),
            signal_thread: Mutex::new(None),
            origin: Origin::here(),
            cluster,
            local,
            arena,
            born: Instant::now(),
            crowded: sharing[local].crowded,
            elsewhere: sharing
                .iter()
                .map(|other| sharing[local].core.is_some() && other.core != sharing[local].core)
                .collect(),
        });
        if takes_signal {
            let weak = Arc::downgrade(&shared);
            *shared.signal_thread.lock() =
                SignalThread::start(move || weak.upgrade().iter().for_each(|shared| shared.answer_signal()))?;
        }
        if lossy {
            shared.acknowledge_at_exit();
            shared.rouse(&mut shared.engine.lock())?;
        }
        Ok(shared)
    }

    /// Writes this rank's record, and says where on standard error: whoever sent the signal is
    /// looking there, whether or not the program logs.
    fn answer_signal(&self) {
        let (rank, written) = (self.local, self.engine.lock().core.write_record());
        let line = match written {
            Ok(path) => format!("accl-peer: the record of rank {rank} is {}\n", path.display()),
            Err(error) => format!("accl-peer: rank {rank}: {error}\n"),
        };
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

impl Core {
    pub fn write_record(&self) -> Result<PathBuf> {
        self.recorder.write(&self.endpoint.journal, self.comms.iter().flatten().map(Comm::summary))
    }

    pub fn rosters(&self) -> impl Iterator<Item = &Roster> {
        self.comms.iter().flatten().map(|comm| &**comm.group.roster())
    }

    pub fn group(&mut self, index: usize) -> &mut Group {
        &mut comm(&mut self.comms, index).group
    }

    /// Whether a communicator that has a handle also has calls that are not over.
    pub fn is_busy(&mut self, index: usize) -> bool {
        comm(&mut self.comms, index).users > 1
    }

    pub fn abandon(&mut self, index: usize, error: Error) {
        comm(&mut self.comms, index).poison.get_or_insert(error);
        self.failures += 1;
    }

    #[inline]
    pub fn check_open(&self) -> Result<()> {
        if self.closed { Err(Error::new(ErrorKind::Closed, "this rank has been closed")) } else { Ok(()) }
    }
}

impl Comm {
    fn summary(&self) -> Summary {
        (self.group.context(), self.group.roster().clone(), self.collectives)
    }
}

#[inline]
fn comm(comms: &mut [Option<Comm>], index: usize) -> &mut Comm {
    comms[index].as_mut().expect("a communicator stays while it has users")
}
