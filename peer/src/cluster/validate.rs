//! Settings that cannot work, found from the cluster alone.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use accl_protocol::settings::CARD_EAGER_LIMIT;

use super::{
    Cluster, ClusterError, EMULATOR_PORTS_PER_RANK, Firmware, MAX_RANKS, RankEntry, RankKind, Rdma,
    TransportKind,
};

pub(super) fn cluster(cluster: &Cluster) -> Result<(), ClusterError> {
    rank_count(cluster.ranks.len())?;
    times_and_rate(cluster).and_then(|()| firmware(cluster)).map_err(ClusterError::new)?;
    rdma(&cluster.rdma).map_err(ClusterError::new)?;
    let has_fpga = cluster.has_fpga();
    let remote = cluster.ranks.iter().position(|entry| !entry.address.ip().is_loopback());
    let mut seen = HashMap::new();
    for (rank, entry) in cluster.ranks.iter().enumerate() {
        reachable(entry)
            .and_then(|()| if has_fpga { beside_fpga(cluster.transport, rank, entry) } else { Ok(()) })
            .and_then(|()| on_emulator(cluster, rank))
            .and_then(|()| among_others(cluster, entry, remote, seen.insert(entry.address, rank)))
            .and_then(|()| holds_an_element("max_segment_size", entry.max_segment_size))
            .map_err(|reason| ClusterError::new(reason).of_rank(rank))?;
    }
    Ok(())
}

pub(super) fn rank_count(ranks: usize) -> Result<(), ClusterError> {
    require!(
        (1..=MAX_RANKS).contains(&ranks),
        "a cluster has 1 to {MAX_RANKS} ranks, and this one has {ranks}"
    )
    .map_err(ClusterError::new)
}

/// Upstream's hosts make each FPGA listen on the ports of all ranks. Only EasyNet's stop if that fails.
pub(super) fn warn_of_high_ports(cluster: &Cluster) {
    if cluster.transport == TransportKind::Tcp
        && cluster.has_fpga()
        && let Some(rank) = cluster.ranks.iter().position(|entry| entry.address.port() >= FPGA_TCP_PORTS)
    {
        tracing::warn!(
            "rank {rank} has a port of {FPGA_TCP_PORTS} or more, on which upstream's EasyNet set-up fails"
        );
    }
}

/// A stated limit is obeyed. If the cards have another, a rank that only sends to them never learns it.
pub(crate) fn warn_of_eager_limit(cluster: &Cluster) {
    let limit = cluster.firmware.max_eager_bytes;
    if cluster.has_cards() && limit != CARD_EAGER_LIMIT {
        tracing::warn!(
            "max_eager_bytes is {limit}, but a card's limit is {CARD_EAGER_LIMIT} whatever its host passes to \
             initialize(); leave it out unless the hosts set the limit in another way"
        );
    }
}

/// The FPGA's TCP engine keeps the ports from here up for its outgoing connections.
const FPGA_TCP_PORTS: u16 = 32768;
/// The slots in the socket table of the FPGA's UDP stack.
const FPGA_UDP_RANKS: usize = 16;
/// The bytes of an f64 or i64.
const LARGEST_ELEMENT: usize = 8;
/// Far below what would overflow a deadline.
const LONGEST_WAIT: Duration = Duration::from_secs(366 * 24 * 3600);

/// `Ok` if the condition holds, and otherwise the formatted reason.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if $condition { Ok(()) } else { Err(format!($($reason)+)) }
    };
}
use require;

fn times_and_rate(cluster: &Cluster) -> Result<(), String> {
    require!(!cluster.timeout.is_zero(), "timeout must be above zero, since every wait has a deadline")?;
    require!(cluster.timeout <= LONGEST_WAIT, "timeout must be at most a year")?;
    require!(cluster.linger <= LONGEST_WAIT, "linger must be at most a year")?;
    require!(cluster.settle <= LONGEST_WAIT, "settle must be at most a year")?;
    require!(
        cluster.pacing_rate >= 1_000_000,
        "pacing_rate is {} bits a second, and must be at least 1Mb/s",
        cluster.pacing_rate
    )
}

/// What schedules need of the firmware's settings, and of these segment sizes.
pub(crate) fn check_sizes(firmware: &Firmware, max_segment_sizes: &[usize]) -> Result<(), String> {
    let &Firmware { rx_buffer_count, rx_buffer_size, max_eager_bytes, max_rendezvous_bytes, .. } = firmware;
    require!(rx_buffer_count > 0, "rx_buffer_count must be at least 1")?;
    require!(
        firmware.tuning.gather_flat_tree_max_fanin > 0,
        "gather_flat_tree_max_fanin must be at least 1"
    )?;
    fits_a_register("rx_buffer_count", rx_buffer_count)?;
    holds_an_element("rx_buffer_size", rx_buffer_size)?;
    fits_a_register("max_eager_bytes", max_eager_bytes)?;
    fits_a_register("max_rendezvous_bytes", max_rendezvous_bytes)?;
    max_segment_sizes.iter().try_for_each(|&bytes| holds_an_element("max_segment_size", bytes))
}

fn firmware(cluster: &Cluster) -> Result<(), String> {
    check_sizes(&cluster.firmware, &[])?;
    if cluster.has_cards() {
        // A card's eager limit does not depend on its buffers, whichever are the larger (V2).
        return Ok(());
    }
    let Firmware { rx_buffer_size, max_eager_bytes, max_rendezvous_bytes, .. } = cluster.firmware;
    const ADVICE: &str = "the firmware rejects that, so set both to what the FPGA hosts pass to initialize()";
    require!(
        max_eager_bytes >= rx_buffer_size,
        "max_eager_bytes ({max_eager_bytes}) is below rx_buffer_size ({rx_buffer_size}); {ADVICE}"
    )?;
    require!(
        max_rendezvous_bytes > max_eager_bytes,
        "max_rendezvous_bytes ({max_rendezvous_bytes}) is not above max_eager_bytes ({max_eager_bytes}); {ADVICE}"
    )
}

fn rdma(rdma: &Rdma) -> Result<(), String> {
    require!(rdma.port != Some(0), "port is 0, but a device's ports count from 1")?;
    require!(
        !matches!(rdma.partition_key, Some(0 | 0x8000)),
        "partition_key names partition 0, which is invalid"
    )?;
    require!(
        rdma.service_level <= Rdma::MAX_SERVICE_LEVEL,
        "service_level ({}) must be at most 15",
        rdma.service_level
    )?;
    require!(
        (1..=Rdma::MAX_WINDOW_SIZE).contains(&rdma.window_size),
        "window_size ({}) must be from 1 byte to 1G",
        rdma.window_size
    )
}

fn holds_an_element(key: &str, bytes: usize) -> Result<(), String> {
    require!(bytes >= LARGEST_ELEMENT, "{key} ({bytes}) cannot hold one element of {LARGEST_ELEMENT} bytes")?;
    fits_a_register(key, bytes)
}

fn fits_a_register(key: &str, value: usize) -> Result<(), String> {
    require!(u32::try_from(value).is_ok(), "{key} ({value}) does not fit the firmware's 32 bits")
}

fn reachable(&RankEntry { address, .. }: &RankEntry) -> Result<(), String> {
    let ip = address.ip();
    require!(!ip.is_unspecified(), "{address} is a wildcard: give the address at which the others reach it")?;
    require!(
        !ip.is_multicast() && ip != Ipv4Addr::BROADCAST,
        "{address} is a multicast or broadcast address: give the rank's own"
    )?;
    require!(
        !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()),
        "{address} is link-local, so its meaning differs from host to host: give a routable address"
    )?;
    require!(address.port() != 0, "{address} has port 0: give the port at which the others reach it")
}

fn beside_fpga(transport: TransportKind, rank: usize, entry: &RankEntry) -> Result<(), String> {
    let (address, is_fpga) = (entry.address, entry.kind == RankKind::Fpga);
    require!(address.is_ipv4(), "{address} is IPv6, but the cluster has an FPGA, which speaks only IPv4")?;
    match transport {
        TransportKind::Auto | TransportKind::Shm | TransportKind::Quic if is_fpga => Err(format!(
            "{address} is an FPGA, and transport \"{transport}\" serves CPU ranks only: set the transport to \
             tcp, udp, roce, verbs, emulator-tcp, emulator-udp or emulator-rdma"
        )),
        TransportKind::Tcp if is_fpga => require!(
            address.port() < FPGA_TCP_PORTS,
            "{address} is an FPGA, which listens only on TCP ports below {FPGA_TCP_PORTS}"
        ),
        TransportKind::Udp => require!(
            rank < FPGA_UDP_RANKS,
            "{address} is one too many: an FPGA's UDP socket table holds {FPGA_UDP_RANKS} ranks"
        ),
        _ => Ok(()),
    }
}

fn on_emulator(cluster: &Cluster, rank: usize) -> Result<(), String> {
    if !cluster.transport.is_emulator() {
        return Ok(());
    }
    let (address, start) = (cluster.ranks[rank].address, usize::from(cluster.ranks[0].address.port()));
    let ports = EMULATOR_PORTS_PER_RANK * cluster.ranks.len();
    require!(start + ports <= 1 << 16, "{address} leaves no room for the emulator's {ports} ports")?;
    require!(
        address.ip() == Ipv4Addr::LOCALHOST && usize::from(address.port()) == start + rank,
        "{address} is not its emulator's command socket, which is at start port + rank: 127.0.0.1:{}",
        start + rank
    )
}

/// `remote` is the first rank that is not on loopback, and `twin` an earlier one with this address.
fn among_others(
    cluster: &Cluster,
    &RankEntry { address, .. }: &RankEntry,
    remote: Option<usize>,
    twin: Option<usize>,
) -> Result<(), String> {
    if let Some(twin) = twin {
        return Err(format!("{address} is also the address of rank {twin}"));
    }
    if let Some(remote) = remote.filter(|_| address.ip().is_loopback() && !cluster.transport.is_emulator()) {
        return Err(format!(
            "{address} is a loopback address, which rank {remote} ({}) cannot reach; \
             if the file has a host name here, /etc/hosts may map it to loopback",
            cluster.ranks[remote].address
        ));
    }
    let first = cluster.ranks[0].address;
    require!(address.is_ipv4() == first.is_ipv4(), "{address} and rank 0 ({first}) mix IPv4 and IPv6")
}
