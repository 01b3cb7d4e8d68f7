//! What CPU ranks tell each other at start-up (X2). Nothing of it goes to an FPGA.

use std::collections::BTreeSet;
use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::settings::RankKind;
use accl_transports::{SwapError, Transport};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, Rdma};
use crate::{Error, ErrorKind, Result};

/// Changes whenever ranks of two releases could not work together: with the `tuned` table, for one.
const VERSION: u32 = 3;

#[derive(Serialize, Deserialize)]
struct Greeting {
    version: u32,
    /// A checksum of the settings that ranks must share.
    settings: u32,
    /// A random number. The lowest rank's names the job.
    job: u32,
    /// Equal for ranks that run on one kernel.
    machine: String,
    /// The cores that the rank may run on.
    cores: Vec<usize>,
}

/// What the CPU ranks have learnt from each other.
pub(crate) struct Agreement {
    /// By node.
    pub sharing: Vec<Sharing>,
    /// Tells this start-up from others, in the names of records.
    pub job: u32,
}

/// How a rank shares its machine.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sharing {
    /// Whether the machine runs more ranks than they have cores.
    pub crowded: bool,
    /// If so and the rank is pinned: the lowest rank that is pinned to the same core.
    pub core: Option<Node>,
}

/// Checks that all CPU ranks have the same cluster.
pub(crate) fn exchange(cluster: &Cluster, local: Node, transport: &mut dyn Transport) -> Result<Agreement> {
    let settings = shared_settings(cluster);
    let cores = rustix::thread::sched_getaffinity(None).map_err(std::io::Error::from)?;
    let ours = Greeting {
        version: VERSION,
        settings: crc32fast::hash(settings.as_bytes()),
        job: fastrand::u32(..),
        machine: std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        cores: (0..CpuSet::MAX_CPU).filter(|&core| cores.is_set(core)).collect(),
    };
    let is_peer = |&node: &Node| node != local && cluster.ranks[node].kind == RankKind::Cpu;
    let peers: Vec<Node> = (0..cluster.ranks.len()).filter(is_peer).collect();
    let text = serde_json::to_vec(&ours).map_err(std::io::Error::from)?;
    let mut all = Vec::new();
    for (&node, text) in peers.iter().zip(swap(transport, &peers, &text, cluster.timeout)?) {
        let theirs =
            serde_json::from_slice::<Greeting>(&text).ok().filter(|theirs| theirs.version == VERSION);
        let message = || format!("rank {node} runs a release of accl-peer that cannot work with this one");
        all.push((node, theirs.ok_or_else(|| Error::new(ErrorKind::Mismatch, message()))?));
    }

    // Each side of a difference sees it, so both send their settings to find where it is.
    let differing: Vec<Node> =
        all.iter().filter(|(_, theirs)| theirs.settings != ours.settings).map(|pair| pair.0).collect();
    if let Some(theirs) = swap(transport, &differing, settings.as_bytes(), cluster.timeout)?.first() {
        return Err(difference(differing[0], &settings, &String::from_utf8_lossy(theirs)));
    }

    let job = all.first().filter(|(node, _)| *node < local).map_or(ours.job, |(_, lowest)| lowest.job);
    all.push((local, ours));
    all.sort_by(|a, b| a.1.machine.cmp(&b.1.machine));
    let mut sharing = vec![Sharing::default(); cluster.ranks.len()];
    for machine in all.chunk_by(|a, b| a.1.machine == b.1.machine) {
        let cores: BTreeSet<_> = machine.iter().flat_map(|(_, greeting)| &greeting.cores).collect();
        let crowded = machine.len() > cores.len();
        let pinned = crowded && machine.iter().all(|(_, greeting)| greeting.cores.len() == 1);
        for (node, greeting) in machine {
            let mates = machine.iter().filter(|(_, other)| pinned && other.cores == greeting.cores);
            sharing[*node] = Sharing { crowded, core: mates.map(|(mate, _)| *mate).min() };
        }
    }
    Ok(Agreement { sharing, job })
}

/// The cluster file without what each rank may choose for itself.
fn shared_settings(cluster: &Cluster) -> String {
    let mut cluster = cluster.clone();
    (cluster.timeout, cluster.linger, cluster.pacing_rate) = (Duration::from_secs(1), Duration::ZERO, 1);
    (cluster.transport, cluster.rdma) = (cluster.transport.on_the_wire(), Rdma::default());
    cluster.credentials = None;
    cluster.settle = Duration::ZERO;
    cluster.to_toml()
}

fn difference(node: Node, ours: &str, theirs: &str) -> Error {
    fn lines(text: &str) -> impl Iterator<Item = &str> {
        text.lines().chain(["nothing more"])
    }
    let line = lines(ours).zip(lines(theirs)).position(|(ours, theirs)| ours != theirs).unwrap_or(0);
    let [here, there] = [ours, theirs].map(|text| lines(text).nth(line).unwrap_or_default());
    let entry = ours.lines().take(line).filter(|line| line.starts_with("[[rank]]")).count().checked_sub(1);
    let place = entry.map(|rank| format!(" in the entry of rank {rank}")).unwrap_or_default();
    Error::new(
        ErrorKind::Mismatch,
        format!("rank {node} has another cluster file{place}: `{here}` here, `{there}` there"),
    )
}

/// Sends `text` to each of `peers`, and returns what each sent.
fn swap(
    transport: &mut dyn Transport,
    peers: &[Node],
    text: &[u8],
    timeout: Duration,
) -> Result<Vec<Vec<u8>>> {
    accl_transports::swap(transport, peers, |_| text, timeout).map_err(
        |SwapError { node, cause }| match cause {
            Some(cause) => Error::new(ErrorKind::PeerLost, format!("greeting rank {node}: {cause}")),
            None => Error::new(
                ErrorKind::TimedOut,
                format!("rank {node} did not greet this rank within {timeout:?}"),
            ),
        },
    )
}
