//! Joins a file, the caller's settings, a preset and the defaults into a [`Cluster`].

use std::fs::File;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use accl_protocol::settings::CARD_EAGER_LIMIT;

use super::address::Address;
use super::preset::Defaults;
use super::{
    Cluster, ClusterError, CredentialsFile, Dialect, EMULATOR_PORTS_PER_RANK, Family, Fault, Firmware,
    MAX_FILE_BYTES, Preset, RankEntry, RankKind, Rdma, Rounding, TcpBuild, TransportKind, Tuning,
    credentials, lists, ports, toml_file, validate,
};

/// Declares the builder's settings, each with its field, its setter and its place in `or`.
macro_rules! settings {
    ($(#[$outer:meta])* pub struct $builder:ident { $($(#[$doc:meta])* $name:ident: $type:ty,)* }) => {
        $(#[$outer])*
        pub struct $builder {
            $(pub(super) $name: Option<$type>,)*
        }

        impl $builder {
            $(
                $(#[$doc])*
                #[must_use]
                pub fn $name(mut self, value: impl Into<Option<$type>>) -> Self {
                    self.$name = value.into();
                    self
                }
            )*

            /// Takes from `other` what `self` leaves open.
            fn or(self, other: Self) -> Self {
                Self { $($name: self.$name.or(other.$name),)* }
            }
        }
    };
}

settings! {
    /// Settings that complete one of upstream's address lists, or override a cluster file's.
    ///
    /// A setting comes from here, else from the file, else from the preset, else from the defaults.
    /// Each setter takes a value or an `Option`.
    ///
    /// ```
    /// use accl_peer::cluster::{ClusterBuilder, Preset, RankKind, TransportKind};
    ///
    /// let cluster = ClusterBuilder::new()
    ///     .transport(TransportKind::Tcp)
    ///     .preset(Preset::CoyoteEager)
    ///     .own_rank(1)
    ///     .parse(r#"{"ips": ["192.0.2.10", "192.0.2.11"]}"#)?;
    /// assert_eq!(cluster.ranks[0].kind, RankKind::Fpga);
    /// assert_eq!(cluster.ranks[1].address.to_string(), "192.0.2.11:5006");
    /// # Ok::<(), accl_peer::cluster::ClusterError>(())
    /// ```
    #[derive(Clone, Debug, Default)]
    pub struct ClusterBuilder {
        /// Sets [`Cluster::transport`].
        transport: TransportKind,
        /// Sets [`Cluster::credentials`], and outranks `ACCL_CREDENTIALS`.
        credentials: PathBuf,
        /// Sets [`Cluster::timeout`].
        timeout: Duration,
        /// Sets [`Cluster::linger`].
        linger: Duration,
        /// Sets [`Cluster::settle`].
        settle: Duration,
        /// Sets [`Cluster::schedule`].
        schedule: Family,
        /// Sets [`Cluster::pacing_rate`].
        pacing_rate: u64,
        /// Sets [`Cluster::ordered_network`].
        ordered_network: bool,
        /// Takes sizes and ports from one of upstream's programs.
        preset: Preset,
        /// Sets the port of rank 0, from which the others count up.
        start_port: u16,
        /// Names this process's rank, which in an address list is a CPU.
        own_rank: usize,
        /// Names ranks that are CPUs.
        cpu_ranks: Vec<usize>,
        /// Sets every rank's [`RankEntry::max_segment_size`].
        max_segment_size: usize,
        /// Sets [`Firmware::rx_buffer_count`].
        rx_buffer_count: usize,
        /// Sets [`Firmware::rx_buffer_size`].
        rx_buffer_size: usize,
        /// Sets [`Firmware::max_eager_bytes`].
        max_eager_bytes: usize,
        /// Sets [`Firmware::max_rendezvous_bytes`].
        max_rendezvous_bytes: usize,
        /// Sets [`Firmware::host_buffers`].
        host_buffers: bool,
        /// Sets [`Firmware::f16_rounding`].
        f16_rounding: Rounding,
        /// Sets [`Firmware::fixed_faults`].
        fixed_faults: Vec<Fault>,
        /// Sets [`Firmware::tcp_build`].
        tcp_build: TcpBuild,
        /// Sets [`Tuning::gather_flat_tree_max_fanin`].
        gather_flat_tree_max_fanin: usize,
        /// Sets [`Tuning::gather_flat_tree_max_bytes`].
        gather_flat_tree_max_bytes: usize,
        /// Sets [`Tuning::bcast_flat_tree_max_ranks`].
        bcast_flat_tree_max_ranks: usize,
        /// Sets [`Tuning::reduce_flat_tree_max_ranks`].
        reduce_flat_tree_max_ranks: usize,
        /// Sets [`Tuning::reduce_flat_tree_max_bytes`].
        reduce_flat_tree_max_bytes: usize,
        /// Sets [`Rdma::dialect`].
        dialect: Dialect,
        /// Sets [`Rdma::device`].
        device: String,
        /// Sets [`Rdma::port`].
        device_port: u8,
        /// Sets [`Rdma::gid_index`].
        gid_index: u8,
        /// Sets [`Rdma::partition_key`].
        partition_key: u16,
        /// Sets [`Rdma::service_level`].
        service_level: u8,
        /// Sets [`Rdma::traffic_class`].
        traffic_class: u8,
        /// Sets [`Rdma::window_size`].
        window_size: usize,
    }
}

impl ClusterBuilder {
    /// A builder that overrides nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a file in any of the formats of [`parse`](Self::parse).
    pub fn load(self, path: impl AsRef<Path>) -> Result<Cluster, ClusterError> {
        let path = path.as_ref();
        let folder = path.parent().unwrap_or(path);
        read(path).and_then(|text| self.parse_in(folder, &text)).map_err(|error| error.in_file(path))
    }

    /// Reads a cluster file, `{"ips": [...]}` or one address per line. The text shows which it is.
    ///
    /// It blocks while host names are resolved.
    pub fn parse(self, text: &str) -> Result<Cluster, ClusterError> {
        self.parse_in(Path::new(""), text)
    }

    /// [`Cluster::local`] with these settings.
    pub fn local(self, ranks: usize) -> Result<Cluster, ClusterError> {
        validate::rank_count(ranks)?;
        let ports = if self.transport.is_some_and(TransportKind::is_emulator) {
            let start = ports::reserve(1, EMULATOR_PORTS_PER_RANK * ranks)?[0];
            (start..).take(ranks).collect()
        } else {
            ports::reserve(ranks, 1)?
        };
        let entries = ports.into_iter().map(|port| Entry {
            kind: Some(RankKind::Cpu),
            address: Address { ip: Ipv4Addr::LOCALHOST.into(), port: Some(port) },
            max_segment_size: None,
            line: None,
        });
        let mut cluster = self.build(entries.collect())?;
        if cluster.transport == TransportKind::Quic && cluster.credentials.is_none() {
            let failed = |error| ClusterError::new(format!("cannot make credentials: {error}"));
            cluster.credentials = Some(CredentialsFile::temporary().map_err(failed)?);
        }
        Ok(cluster)
    }

    /// Reads the text of a file that is in `folder`.
    fn parse_in(mut self, folder: &Path, text: &str) -> Result<Cluster, ClusterError> {
        self.credentials = self.credentials.or_else(credentials::from_env);
        check_length(text.len())?;
        let text = text.trim_start_matches('\u{feff}');
        if text.trim_start().starts_with('{') {
            self.build(lists::json(text)?)
        } else if lists::content_lines(text).any(|(_, line)| line.contains('=')) {
            lists::refuse_host_file(text)?;
            let (mut file, entries) = toml_file::read(text)?;
            file.credentials = file.credentials.map(|path| folder.join(path));
            self.or(file).build(entries)
        } else {
            self.build(lists::plain(text)?)
        }
    }

    fn build(self, entries: Vec<Entry>) -> Result<Cluster, ClusterError> {
        let transport = self.transport.unwrap_or(TransportKind::Auto);
        let defaults = Defaults::new(self.preset, entries.len(), transport);
        let firmware = self.firmware(&defaults.firmware, transport);
        let locate = |error: ClusterError| {
            let line = error.rank().and_then(|rank| entries[rank].line);
            error.at_line(line)
        };
        let mut ranks = Vec::with_capacity(entries.len());
        for (rank, entry) in entries.iter().enumerate() {
            let port = self.port(rank, entry, &defaults).map_err(|error| locate(error.of_rank(rank)))?;
            let listed = if self.own_rank == Some(rank) { RankKind::Cpu } else { RankKind::Fpga };
            let segment = self.max_segment_size.or(entry.max_segment_size).or(defaults.max_segment_size);
            ranks.push(RankEntry {
                kind: entry.kind.unwrap_or(listed),
                address: SocketAddr::new(entry.address.ip, port),
                max_segment_size: segment.unwrap_or(firmware.rx_buffer_size),
            });
        }
        for &rank in self.cpu_ranks.iter().flatten() {
            let missing = || format!("rank {rank} is named a CPU, but there are {} ranks", entries.len());
            ranks.get_mut(rank).ok_or_else(|| ClusterError::new(missing()))?.kind = RankKind::Cpu;
        }
        // Absolute, so that the program may change its directory before it joins.
        let credentials = self.credentials.clone().filter(|_| transport == TransportKind::Quic);
        let credentials = credentials.map(|path| std::path::absolute(&path).unwrap_or(path));
        let mut cluster = Cluster {
            transport,
            credentials: credentials.map(CredentialsFile::at),
            timeout: self.timeout.unwrap_or(Duration::from_secs(600)),
            linger: self.linger.unwrap_or(Duration::from_secs(1)),
            settle: self.settle.unwrap_or(Duration::from_secs(2)),
            schedule: self.schedule.unwrap_or(Family::Tuned),
            pacing_rate: self.pacing_rate.unwrap_or(DEFAULT_PACING_RATE),
            ordered_network: self.ordered_network.unwrap_or(false),
            firmware,
            rdma: self.rdma(Rdma::default()),
            ranks,
        };
        if cluster.has_cards() {
            // What a preset's program passes to `initialize()` does not reach a card (V2).
            cluster.firmware.max_eager_bytes = self.max_eager_bytes.unwrap_or(CARD_EAGER_LIMIT);
        }
        cluster.validate().map_err(locate)?;
        validate::warn_of_high_ports(&cluster);
        Ok(cluster)
    }

    fn port(&self, rank: usize, entry: &Entry, defaults: &Defaults) -> Result<u16, ClusterError> {
        let start = match (self.start_port, entry.address.port) {
            (Some(start), _) => start,
            (None, Some(port)) => return Ok(port),
            (None, None) if entry.kind.is_none() || self.preset.is_some() => defaults.start_port,
            (None, None) => {
                let example = SocketAddr::new(entry.address.ip, defaults.start_port);
                return Err(ClusterError::new(format!("the address needs a port, as in \"{example}\"")));
            }
        };
        u16::try_from(usize::from(start) + rank * defaults.port_step)
            .map_err(|_| ClusterError::new(format!("start port {start} puts its port above 65535")))
    }

    fn firmware(&self, base: &Firmware, transport: TransportKind) -> Firmware {
        let max_rendezvous_bytes = self.max_rendezvous_bytes.unwrap_or(base.max_rendezvous_bytes);
        let rounding = if transport.is_emulator() { Rounding::Zero } else { base.f16_rounding };
        // In one order, so that files that mean the same compare equal.
        let mut fixed_faults = self.fixed_faults.clone().unwrap_or_default();
        fixed_faults.sort_by_key(|fault| *fault as usize);
        fixed_faults.dedup();
        Firmware {
            rx_buffer_count: self.rx_buffer_count.unwrap_or(base.rx_buffer_count),
            rx_buffer_size: self.rx_buffer_size.unwrap_or(base.rx_buffer_size),
            max_eager_bytes: self.max_eager_bytes.unwrap_or(base.max_eager_bytes),
            max_rendezvous_bytes,
            host_buffers: self.host_buffers.unwrap_or(base.host_buffers),
            f16_rounding: self.f16_rounding.unwrap_or(rounding),
            tuning: self.tuning(Tuning::for_rendezvous_limit(max_rendezvous_bytes)),
            fixed_faults,
            tcp_build: self.tcp_build,
        }
    }

    fn rdma(&self, base: Rdma) -> Rdma {
        Rdma {
            dialect: self.dialect.unwrap_or(base.dialect),
            device: self.device.clone(),
            port: self.device_port,
            gid_index: self.gid_index,
            partition_key: self.partition_key,
            service_level: self.service_level.unwrap_or(base.service_level),
            traffic_class: self.traffic_class.unwrap_or(base.traffic_class),
            window_size: self.window_size.unwrap_or(base.window_size),
        }
    }

    fn tuning(&self, base: Tuning) -> Tuning {
        Tuning {
            gather_flat_tree_max_fanin: self
                .gather_flat_tree_max_fanin
                .unwrap_or(base.gather_flat_tree_max_fanin),
            gather_flat_tree_max_bytes: self
                .gather_flat_tree_max_bytes
                .unwrap_or(base.gather_flat_tree_max_bytes),
            bcast_flat_tree_max_ranks: self
                .bcast_flat_tree_max_ranks
                .unwrap_or(base.bcast_flat_tree_max_ranks),
            reduce_flat_tree_max_ranks: self
                .reduce_flat_tree_max_ranks
                .unwrap_or(base.reduce_flat_tree_max_ranks),
            reduce_flat_tree_max_bytes: self
                .reduce_flat_tree_max_bytes
                .unwrap_or(base.reduce_flat_tree_max_bytes),
        }
    }
}

/// A rank as its file gives it.
pub(super) struct Entry {
    /// `None` in an address list.
    pub kind: Option<RankKind>,
    pub address: Address,
    pub max_segment_size: Option<usize>,
    pub line: Option<usize>,
}

/// Low, because one lost datagram ends the job: about 9 µs per default buffer, and the 15 senders
/// that an FPGA can have fill under a sixth of its 100 Gb/s port.
const DEFAULT_PACING_RATE: u64 = 1_000_000_000;

fn read(path: &Path) -> Result<String, ClusterError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| ClusterError::new(format!("cannot read the cluster file: {error}")))?;
    check_length(bytes.len())?;
    String::from_utf8(bytes).map_err(|_| ClusterError::new("the file is not UTF-8 text: save it as UTF-8"))
}

fn check_length(bytes: usize) -> Result<(), ClusterError> {
    if bytes > MAX_FILE_BYTES {
        return Err(ClusterError::new(format!("a cluster file holds at most {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(())
}
