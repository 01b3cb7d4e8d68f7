//! A CPU rank behind the sockets of upstream's `cclo_emu` (Z1, Z6 to Z9), so that programs written
//! for upstream's driver run on it unchanged. See `docs/accl-emu.md`.
//!
//! A thread for each client answers requests, and queues calls. One thread makes those calls, in
//! order, with [`accl_peer`]. One more reaches the other ranks and then collects their stream data,
//! and the last serves the kernel's stream sockets.

mod commands;
mod device;
mod exchange;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod kernel;
mod links;
mod memory;
mod order;
mod streams;
mod worker;

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use accl_peer::cluster::{Cluster, ClusterError};
use accl_transports::emulator::packet::{Ports, Socket};
use accl_transports::emulator::zmtp::Publisher;

use crate::device::Device;

/// How long the end waits for other ranks to read what they were sent, beyond the cluster's linger.
const CLOSING: Duration = Duration::from_secs(2);
/// How long clients have after a failure to hear of it.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// Which rank to be, and where to serve it.
#[derive(Clone, Debug)]
pub struct Config {
    /// The ranks and their transport. The driver's settings replace its firmware sizes and thresholds.
    pub cluster: Cluster,
    /// This rank.
    pub rank: usize,
    /// The first of the emulator's ports on 127.0.0.1, which is its `-p` (Z1).
    pub port: u16,
    /// Whether stream output comes back as stream input, which is the emulator's `-b`.
    pub loopback: bool,
    /// Over RDMA: a folder in which this rank and the FPGAs' hosts leave their endpoints.
    pub endpoints: Option<PathBuf>,
}

/// Why the emulator did not start, or had to stop.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// It cannot work as it was set up. Nothing was sent.
    #[error("{0}")]
    Refused(String),
    /// The system or a stream failed.
    #[error("{0}")]
    Failed(String),
    /// The rank did not start, or a call was refused or failed.
    #[error(transparent)]
    Peer(#[from] accl_peer::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<ClusterError> for Error {
    fn from(error: ClusterError) -> Self {
        Self::Refused(error.to_string())
    }
}

/// A running emulator. Its threads and sockets last as long as the process.
#[derive(Clone)]
pub struct Emulator(Arc<Device>);

impl Emulator {
    /// Binds the sockets and starts to answer. The other ranks are reached meanwhile.
    pub fn start(config: Config) -> Result<Self, Error> {
        let (rank, nodes) = (config.rank, config.cluster.ranks.len());
        if config.port == 0 || usize::from(config.port) + 4 * nodes > 1 << 16 {
            let (ports, port) = (4 * nodes, config.port);
            return Err(Error::Refused(format!("{ports} ports from {port} up do not lie within 1 to 65535")));
        }
        let listener = accl_peer::listen(&config.cluster, rank)?;
        let ports = Ports { start: SocketAddr::from((Ipv4Addr::LOCALHOST, config.port)), nodes };
        let commands = bind(rank, "command", ports.address(Socket::Commands, rank), TcpListener::bind)?;
        let output = bind(rank, "stream", ports.address(Socket::StreamOut, rank), Publisher::bind)?;
        let input = (!config.loopback).then(|| ports.address(Socket::StreamIn, rank));
        tracing::info!("rank {rank} of {nodes} takes commands at {}", ports.address(Socket::Commands, rank));

        let emulator = Self(Arc::new(Device::new(config)?));
        emulator.spawn("accl-commands", move |device| commands::accept(device, &commands))?;
        emulator.spawn("accl-calls", |device| worker::run(device))?;
        emulator.spawn("accl-links", |device| links::run(device, listener))?;
        emulator.spawn("accl-kernel", move |device| kernel::run(device, output, input))?;
        Ok(emulator)
    }

    /// Makes [`wait`](Self::wait) return. No call finishes after this.
    pub fn stop(&self) {
        self.0.end(Ok(()));
    }

    /// Blocks until a failure or [`stop`](Self::stop), and closes the links. The process should then exit.
    pub fn wait(&self) -> Result<(), Error> {
        let (outcome, world) = self.0.await_end();
        if outcome.is_err() {
            std::thread::sleep(LAST_WORDS);
        }
        if let Some(world) = world {
            let (closed, closing) = mpsc::channel();
            std::thread::spawn(move || closed.send(world.close()));
            // A rank that does not read must not keep this process alive.
            let _ = closing.recv_timeout(self.0.config.cluster.linger + CLOSING);
        }
        outcome
    }

    /// Starts a thread whose failure, or panic, ends the emulator.
    fn spawn(
        &self,
        name: &'static str,
        work: impl FnOnce(&Arc<Device>) -> Result<(), Error> + Send + 'static,
    ) -> io::Result<()> {
        let device = self.0.clone();
        let guarded = move || match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&device))) {
            Ok(Ok(())) => {}
            Ok(failure) => device.end(failure),
            Err(_) => device.end(Err(Error::Failed(format!("the thread {name} panicked")))),
        };
        std::thread::Builder::new().name(name.into()).spawn(guarded).map(drop)
    }
}

fn bind<T>(
    rank: usize,
    name: &str,
    address: SocketAddr,
    bind: fn(SocketAddr) -> io::Result<T>,
) -> Result<T, Error> {
    bind(address).map_err(|error| {
        Error::Refused(format!(
            "rank {rank} cannot bind its {name} socket, {address}: {error}; choose ports with -p that \
             neither another emulator nor the cluster file uses"
        ))
    })
}
