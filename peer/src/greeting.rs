//! What CPU ranks tell each other at start-up (X2). Nothing of it goes to an FPGA.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{Hint, LinkError, Taken};
use accl_protocol::settings::RankKind;
use accl_transports::{Transport, Watch};
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::{Error, ErrorKind, Result};

/// Changes whenever ranks of two releases could not work together: with the `tuned` table, for one.
const VERSION: u32 = 1;

/// The longest greeting, which holds a cluster file.
const MAX_BYTES: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Greeting {
    version: u32,
    /// A checksum of the settings that ranks must share.
    settings: u32,
    /// Equal for ranks that run on one kernel.
    machine: String,
    /// The cores that the rank may run on.
    cores: Vec<usize>,
}

/// Checks that all CPU ranks have the same cluster, and returns for each rank whether its machine
/// runs more ranks than they have cores.
pub(crate) fn exchange(cluster: &Cluster, local: Node, transport: &mut dyn Transport) -> Result<Vec<bool>> {
    let settings = shared_settings(cluster);
    let cores = rustix::thread::sched_getaffinity(None).map_err(std::io::Error::from)?;
    let ours = Greeting {
        version: VERSION,
        settings: crc32fast::hash(settings.as_bytes()),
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

    all.push((local, ours));
    all.sort_by(|a, b| a.1.machine.cmp(&b.1.machine));
    let mut crowded = vec![false; cluster.ranks.len()];
    for machine in all.chunk_by(|a, b| a.1.machine == b.1.machine) {
        let cores: BTreeSet<_> = machine.iter().flat_map(|(_, greeting)| &greeting.cores).collect();
        machine.iter().for_each(|(node, _)| crowded[*node] = machine.len() > cores.len());
    }
    Ok(crowded)
}

/// The cluster file without what each rank may choose for itself.
fn shared_settings(cluster: &Cluster) -> String {
    let mut cluster = cluster.clone();
    (cluster.timeout, cluster.linger, cluster.pacing_rate) = (Duration::from_secs(1), Duration::ZERO, 1);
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
    let start = Instant::now();
    let mut swaps: Vec<Swap> = peers.iter().map(|&node| Swap { node, ..Swap::default() }).collect();
    loop {
        transport.progress();
        let mut missing = None;
        for swap in &mut swaps {
            let (node, lost) = (swap.node, ErrorKind::PeerLost);
            if !swap
                .advance(transport, text)
                .map_err(|error| Error::new(lost, format!("greeting rank {node}: {error}")))?
            {
                missing.get_or_insert(node);
            }
        }
        let Some(node) = missing else { return Ok(swaps.into_iter().map(|swap| swap.received).collect()) };
        let Some(left) = timeout.checked_sub(start.elapsed()) else {
            return Err(Error::new(
                ErrorKind::TimedOut,
                format!("rank {node} did not greet this rank within {timeout:?}"),
            ));
        };
        let mut watch = Watch::new(left);
        let reading = |node| peers.binary_search(&node).is_ok_and(|at| !swaps[at].has_received());
        transport.watch(&reading, &mut watch);
        watch.sleep();
    }
}

#[derive(Default)]
struct Swap {
    node: Node,
    sent: bool,
    flushed: bool,
    expected: Option<usize>,
    received: Vec<u8>,
}

impl Swap {
    /// Does what can be done now, and says whether both directions are over.
    fn advance(&mut self, transport: &mut dyn Transport, text: &[u8]) -> Result<bool, LinkError> {
        let header = Header { kind: Kind::Hello, count: text.len() as u32, ..Header::default() };
        while !self.sent {
            match transport.send(self.node, &header, text, Hint::default())? {
                Taken::Nothing => break,
                taken => self.sent = taken == Taken::All,
            }
        }
        if !self.flushed {
            self.flushed = transport.flush(self.node)? && self.sent;
        }
        if self.expected.is_none() {
            self.expected = match transport.header(self.node)? {
                Some(header) if header.kind != Kind::Hello || header.payload_len() > MAX_BYTES => {
                    return Err(LinkError::Malformed(
                        "its first message is no greeting; is it an FPGA?".into(),
                    ));
                }
                header => header.map(|header| header.payload_len()),
            };
        }
        while self.expected.is_some() && !self.has_received() {
            let bytes = transport.payload(self.node)?;
            let len = bytes.len();
            if len == 0 {
                break;
            }
            self.received.extend_from_slice(bytes);
            transport.consume(self.node, len)?;
        }
        Ok(self.flushed && self.has_received())
    }

    fn has_received(&self) -> bool {
        self.expected == Some(self.received.len())
    }
}
