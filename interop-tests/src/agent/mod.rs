//! The control protocol of a rank in another process (`spec/agent.md`).
//!
//! `agent/` holds the server for an FPGA's host, and [`serve`] is the server for a CPU rank.

mod client;
mod server;

use std::net::IpAddr;

use accl_peer::cluster::Cluster;
use accl_protocol::Node;
use serde::{Deserialize, Serialize};

pub use self::client::Agent;
pub use self::server::{Backer, CpuRank, serve};
use crate::host::{Device, HostError, Order};
use crate::trace::Hex;

/// The version of the protocol.
pub const VERSION: u32 = 1;
/// The longest request or reply (G1).
pub(crate) const MAX_LINE_BYTES: usize = 1 << 30;
/// The most bytes in the buffers of one `prepare` (G5).
pub(crate) const MAX_BUFFER_BYTES: usize = 256 << 20;
/// The most calls in one `prepare` (G5).
pub const MAX_CALLS: usize = 4096;
/// The most rounds in one `run` (G6).
pub(crate) const MAX_REPEAT: usize = 10_000;

/// What an agent is told of the cluster (G2).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "G2 describes each field")]
pub struct Setup {
    pub version: u32,
    pub rank: Node,
    pub transport: String,
    pub schedule: String,
    pub rx_buffer_count: usize,
    pub rx_buffer_size: usize,
    pub max_eager_bytes: usize,
    pub max_rendezvous_bytes: usize,
    pub ranks: Vec<Place>,
}

/// One rank in a [`Setup`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "G2 describes each field")]
pub struct Place {
    pub ip: IpAddr,
    pub port: u16,
    pub max_segment_size: usize,
}

impl Setup {
    /// What the agent of `rank` is told of `cluster`.
    pub fn new(cluster: &Cluster, rank: Node) -> Self {
        let places = cluster.ranks.iter().map(|entry| Place {
            ip: entry.address.ip(),
            port: entry.address.port(),
            max_segment_size: entry.max_segment_size,
        });
        Self {
            schedule: cluster.schedule.to_string(),
            version: VERSION,
            rank,
            transport: cluster.transport.on_the_wire().to_string(),
            rx_buffer_count: cluster.firmware.rx_buffer_count,
            rx_buffer_size: cluster.firmware.rx_buffer_size,
            max_eager_bytes: cluster.firmware.max_eager_bytes,
            max_rendezvous_bytes: cluster.firmware.max_rendezvous_bytes,
            ranks: places.collect(),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "lowercase")]
enum Request {
    Setup(Setup),
    Connect,
    Communicator { ranks: Vec<Node> },
    Prepare { calls: Vec<Order> },
    Run { repeat: usize },
    Read,
}

/// The fields of every reply. Each request has its own among them.
#[derive(Default, Serialize, Deserialize)]
struct Reply {
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<HostError>,
    #[serde(skip_serializing_if = "Option::is_none")]
    device: Option<Device>,
    #[serde(skip_serializing_if = "Option::is_none")]
    comm: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nanoseconds: Option<Vec<u64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    outputs: Option<Vec<Hex>>,
}

/// A request or a reply as it goes on the wire, in one write.
fn line(message: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}
