//! The flags that say which cluster a command joins, and as which rank.

use std::path::PathBuf;
use std::time::Duration;

use accl_peer::cluster::values::{choice, duration, rate, size};
use accl_peer::cluster::{
    CLUSTER_VARIABLE, Cluster, ClusterBuilder, Family, Fault, Preset, RankClaim, Rounding, TcpBuild,
    TransportKind,
};

use crate::failure::Failure;

/// A cluster file, a rank in it, and settings that outrank the file's.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterArgs {
    /// A TOML cluster file, or upstream's {"ips": [...]} or address list
    #[arg(long, value_name = "FILE", env = CLUSTER_VARIABLE)]
    pub cluster: Option<PathBuf>,
    /// This process's rank [default: from ACCL_RANK, torchrun, mpirun or srun]
    #[arg(long, value_name = "R")]
    pub rank: Option<usize>,
    /// Added to the rank from torchrun, mpirun or srun [default: ACCL_RANK_OFFSET, or 0]
    #[arg(long, value_name = "N")]
    pub rank_offset: Option<usize>,
    #[command(flatten)]
    pub settings: Settings,
}

impl ClusterArgs {
    /// The cluster, and this process's rank in it.
    pub fn resolve(&self) -> Result<(Cluster, usize), Failure> {
        let path = self.cluster.as_ref().ok_or_else(|| {
            Failure::refused(format!("no cluster: give --cluster, set {CLUSTER_VARIABLE}, or use `accl run`"))
        })?;
        let claim = RankClaim::find(self.rank, self.rank_offset)?;
        let cluster = self.settings.builder().own_rank(claim.rank()).load(path)?;
        let rank = claim.rank_in(&cluster)?;
        Ok((cluster, rank))
    }
}

/// What completes an address list, or overrides a cluster file.
#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Settings that override the cluster file")]
pub struct Settings {
    /// auto, tcp, udp, quic, shm, roce, verbs, emulator-tcp, emulator-udp or emulator-rdma
    #[arg(long, value_name = "T", value_parser = choice::<TransportKind>)]
    pub transport: Option<TransportKind>,
    /// The schedules among CPU ranks: tuned or firmware
    #[arg(long, value_name = "S", value_parser = choice::<Family>)]
    pub schedule: Option<Family>,
    /// The deadline of every wait, such as 30s
    #[arg(long, value_name = "TIME", value_parser = duration)]
    timeout: Option<Duration>,
    /// How long links to FPGAs stay open at the end
    #[arg(long, value_name = "TIME", value_parser = duration)]
    linger: Option<Duration>,
    /// How long after a card's first sign of life the first message to it is held; 0s sends at once
    #[arg(long, value_name = "TIME", value_parser = duration)]
    settle: Option<Duration>,
    /// The most sent to one FPGA over UDP, such as 10Gb/s
    #[arg(long, value_name = "RATE", value_parser = rate)]
    pacing_rate: Option<u64>,
    /// The network never reorders datagrams, so an FPGA's UDP messages may be of any length
    #[arg(long)]
    ordered_network: bool,
    /// Sizes and ports of an upstream program: test, test-coyote, coyote-eager or coyote-rendezvous
    #[arg(long, value_name = "NAME", value_parser = choice::<Preset>)]
    preset: Option<Preset>,
    /// The port of rank 0, from which the others count up
    #[arg(long, value_name = "PORT")]
    start_port: Option<u16>,
    /// Other ranks that are CPUs, such as 2,3
    #[arg(long, value_name = "RANKS", value_delimiter = ',')]
    cpu_ranks: Option<Vec<usize>>,
    /// How many eager messages an FPGA can hold
    #[arg(long, value_name = "N")]
    rx_buffer_count: Option<usize>,
    /// Bytes in each of those buffers, such as 1024 or 4M
    #[arg(long, value_name = "SIZE", value_parser = size)]
    rx_buffer_size: Option<usize>,
    /// The FPGAs' eager limit. Cards have 32768, whatever their hosts pass to initialize()
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_eager_bytes: Option<usize>,
    /// The FPGAs' rendezvous limit
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_rendezvous_bytes: Option<usize>,
    /// The largest eager payload, for every rank
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_segment_size: Option<usize>,
    /// The FPGAs' call buffers are in host memory
    #[arg(long)]
    host_buffers: bool,
    /// How the FPGAs round to f16: nearest or zero
    #[arg(long, value_name = "MODE", value_parser = choice::<Rounding>)]
    f16_rounding: Option<Rounding>,
    /// Faults that the firmware has been patched not to have, such as F1,F2
    #[arg(long, value_name = "FAULTS", value_delimiter = ',', value_parser = choice::<Fault>)]
    fixed_faults: Option<Vec<Fault>>,
    /// Where the cards' TCP engine keeps received data: dram or bypass
    #[arg(long, value_name = "BUILD", value_parser = choice::<TcpBuild>)]
    tcp_build: Option<TcpBuild>,
}

impl Settings {
    /// Whether any other flag was given.
    pub fn has_more_than_transport_and_schedule(&self) -> bool {
        *self != Self { transport: self.transport, schedule: self.schedule, ..Self::default() }
    }

    /// A builder that holds the flags that were given.
    pub fn builder(&self) -> ClusterBuilder {
        ClusterBuilder::new()
            .transport(self.transport)
            .schedule(self.schedule)
            .timeout(self.timeout)
            .linger(self.linger)
            .settle(self.settle)
            .pacing_rate(self.pacing_rate)
            .ordered_network(self.ordered_network.then_some(true))
            .preset(self.preset)
            .start_port(self.start_port)
            .cpu_ranks(self.cpu_ranks.clone())
            .rx_buffer_count(self.rx_buffer_count)
            .rx_buffer_size(self.rx_buffer_size)
            .max_eager_bytes(self.max_eager_bytes)
            .max_rendezvous_bytes(self.max_rendezvous_bytes)
            .max_segment_size(self.max_segment_size)
            .host_buffers(self.host_buffers.then_some(true))
            .f16_rounding(self.f16_rounding)
            .fixed_faults(self.fixed_faults.clone())
            .tcp_build(self.tcp_build)
    }
}
