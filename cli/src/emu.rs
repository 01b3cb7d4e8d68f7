//! The `accl-emu` command: arguments and printing. See `docs/accl-emu.md`.

#[allow(dead_code, reason = "shared with accl, which uses the rest")]
mod cluster_args;
#[cfg(test)]
mod examples;
#[allow(dead_code, reason = "shared with accl, which uses the rest")]
mod failure;

use std::path::PathBuf;
use std::process::ExitCode;

use accl_emu::{Config, Emulator};
use accl_peer::cluster::{CLUSTER_VARIABLE, Cluster, MAX_RANKS, TransportKind};
use clap::Parser;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::Level;

use crate::cluster_args::{ClusterArgs, Settings};
use crate::failure::Failure;

/// A CPU rank for programs that use upstream's ACCL driver. It stands in for cclo_emu.
#[derive(Parser)]
#[command(name = "accl-emu", version, after_help = AFTER_HELP)]
struct Cli {
    /// The number of ranks [default: 1, or the cluster file's]
    #[arg(short = 's', long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_RANKS as i64))]
    worldsize: Option<u16>,
    /// This rank [default: 0; with a cluster file, from ACCL_RANK, torchrun, mpirun or srun]
    #[arg(short = 'r', long, value_name = "R")]
    localrank: Option<usize>,
    /// The first of 4N ports on 127.0.0.1. Rank R takes commands at PORT + R [default: 5500]
    #[arg(short, long)]
    port: Option<u16>,
    /// The emulator's network stack. A cluster file's transport replaces it
    #[arg(short, long, value_enum, default_value = "tcp", ignore_case = true)]
    comms: Comms,
    /// Feeds stream output back as stream input
    #[arg(short = 'b', long)]
    loopback: bool,
    /// 0 errors, 1 and 2 warnings, 3 start-up, 4 and above every call
    #[arg(short, long, value_name = "LEVEL", default_value_t = 3)]
    loglevel: u32,
    /// Reaches the other ranks as this cluster file says, and not over the emulator's network
    #[arg(long, value_name = "FILE", env = CLUSTER_VARIABLE)]
    cluster: Option<PathBuf>,
    /// With FPGAs over RDMA: the folder in which their hosts and this rank exchange endpoints
    #[arg(long, value_name = "FOLDER")]
    endpoints: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Clone, Copy, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum Comms {
    Tcp,
    Udp,
    CytRdma,
}

const DEFAULT_PORT: u16 = 5500;

const AFTER_HELP: &str = "\
Example:
  accl-emu -s 2 -r 0 -b & accl-emu -s 2 -r 1 -b &

The driver's buffer sizes and limits replace those of the cluster file and of these flags.
It runs until it is interrupted, or until a call fails (exit status 1) or is refused (2).";

fn main() -> ExitCode {
    run(Cli::parse()).map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn run(cli: Cli) -> Result<(), Failure> {
    let level = match cli.loglevel {
        0 => Level::ERROR,
        1 | 2 => Level::WARN,
        3 => Level::INFO,
        _ => Level::DEBUG,
    };
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).with_max_level(level).init();
    let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(Failure::failed)?;

    let (cluster, rank) = if cli.cluster.is_some() { cli.listed()? } else { cli.emulated()? };
    let own_port = cluster.transport.is_emulator().then(|| cluster.ranks[0].address.port());
    let port = cli.port.or(own_port).unwrap_or(DEFAULT_PORT);
    let emulator =
        Emulator::start(Config { cluster, rank, port, loopback: cli.loopback, endpoints: cli.endpoints })?;
    let interrupted = emulator.clone();
    std::thread::spawn(move || signals.forever().for_each(|_| interrupted.stop()));
    Ok(emulator.wait()?)
}

impl Cli {
    /// The cluster of the file, and this rank in it.
    fn listed(&self) -> Result<(Cluster, usize), Failure> {
        let (cluster, settings) = (self.cluster.clone(), self.settings.clone());
        let (cluster, rank) =
            ClusterArgs { cluster, rank: self.localrank, rank_offset: None, settings }.resolve()?;
        match self.worldsize.filter(|&size| usize::from(size) != cluster.ranks.len()) {
            Some(size) => Err(Failure::refused(format!(
                "-s is {size}, but the cluster file has {} ranks",
                cluster.ranks.len()
            ))),
            None => Ok((cluster, rank)),
        }
    }

    /// The network of emulators that the flags describe, in which the other ranks count as FPGAs.
    fn emulated(&self) -> Result<(Cluster, usize), Failure> {
        if self.settings.transport.is_some() {
            return Err(Failure::refused(
                "--transport needs a cluster file; -c chooses the emulator's network",
            ));
        }
        let transport = match self.comms {
            Comms::Tcp => TransportKind::EmulatorTcp,
            Comms::Udp => TransportKind::EmulatorUdp,
            Comms::CytRdma => TransportKind::EmulatorRdma,
        };
        let (size, rank) = (self.worldsize.unwrap_or(1).into(), self.localrank.unwrap_or(0));
        let builder = self.settings.builder().transport(transport).own_rank(rank);
        let builder = builder.start_port(self.port.unwrap_or(DEFAULT_PORT));
        Ok((builder.parse(&"127.0.0.1\n".repeat(size))?, rank))
    }
}

impl From<accl_emu::Error> for Failure {
    fn from(error: accl_emu::Error) -> Self {
        match error {
            accl_emu::Error::Peer(error) => error.into(),
            accl_emu::Error::Refused(_) => Self::refused(error),
            _ => Self::failed(error),
        }
    }
}
