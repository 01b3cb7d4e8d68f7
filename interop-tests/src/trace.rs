//! The trace format: one recorded case, as `traces/README.md` describes it.

use std::io::Read;
use std::path::{Path, PathBuf};

use accl_protocol::Rank;
use accl_protocol::call::{Call, Op, Types};
use accl_protocol::element::{DType, Function};
use accl_protocol::header::TAG_ANY;
use accl_protocol::roster::{Medium, Roster, Seat};
use accl_protocol::settings::{Family, Firmware, RankKind, Rounding, Tuning};
pub use accl_transports::emulator::Backend;
use serde::{Deserialize, Serialize};

/// The version of the format.
pub const FORMAT: u32 = 1;
/// The largest trace file.
pub const MAX_FILE_BYTES: u64 = 256 << 20;
/// The most nodes in a trace.
pub(crate) const MAX_NODES: usize = 4096;

/// One recorded case. `traces/README.md` describes each field.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Trace {
    pub format: u32,
    pub name: String,
    #[serde(default)]
    pub upstream_commit: String,
    pub backend: Backend,
    pub node_count: usize,
    pub world_size: usize,
    pub config: Config,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_order: Option<Vec<Rank>>,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspected_cause: Option<SuspectedCause>,
    pub ranks: Vec<RankRecord>,
}

/// How the case ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Outcome {
    Ok,
    Hang,
    Error,
    WrongResult,
}

/// The recorder's reading of a fault.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct SuspectedCause {
    pub kind: String,
    pub text: String,
}

/// The settings of every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Config {
    pub rx_buffer_count: usize,
    pub rx_buffer_size: usize,
    pub max_eager_bytes: usize,
    pub max_rendezvous_bytes: usize,
    #[serde(default)]
    pub sessions: Vec<usize>,
    pub max_segment_size: Vec<usize>,
    pub tuning: Tuning,
    #[serde(default)]
    pub spare_buffer_addrs: Vec<u64>,
    /// Absent in recordings of the emulator, which rounds toward zero.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub f16_rounds_to_nearest: bool,
}

/// What one rank did.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RankRecord {
    pub rank: Rank,
    pub node: usize,
    pub seq_before: Sequences,
    pub seq_after: Sequences,
    pub calls: Vec<CallRecord>,
    pub packets: Vec<Packet>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stream_out: Vec<StreamRecord>,
}

/// The next sequence numbers from and to each rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Sequences {
    pub inbound: Vec<u32>,
    pub outbound: Vec<u32>,
}

/// One call and its buffers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct CallRecord {
    pub op: Op,
    #[serde(default)]
    pub count: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dtype: Option<DType>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_dtype: Option<DType>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wire_dtype: Option<DType>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub root: Option<Rank>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<Rank>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tag: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream_id: Option<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub function: Option<Function>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub host_memory: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input: Option<Hex>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Hex>,
    #[serde(default)]
    pub return_code: Option<u32>,
}

/// One packet as it was emitted.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Packet {
    pub order: u64,
    pub dest: usize,
    pub hex: Hex,
}

/// Bytes delivered to a stream.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct StreamRecord {
    pub stream_id: u8,
    pub hex: Hex,
}

/// Bytes, written in hexadecimal.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hex(#[serde(with = "hex")] pub Vec<u8>);

/// Why a file is not a trace.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct TraceError {
    /// The file or folder.
    pub path: PathBuf,
    /// What is wrong with it.
    pub reason: String,
}

/// The trace files that `path` names: itself, or the `.json` files directly in it, in order.
pub fn files(path: &Path) -> Result<Vec<PathBuf>, TraceError> {
    let fail = |reason: String| TraceError { path: path.into(), reason };
    if !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let entries = path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(|error| fail(error.to_string()))?;
    files.retain(|file| file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")));
    files.sort();
    if files.is_empty() { Err(fail("the folder holds no .json file".into())) } else { Ok(files) }
}

impl Trace {
    /// Reads and checks a trace file.
    pub fn load(path: &Path) -> Result<Self, TraceError> {
        let file = std::fs::File::open(path).map_err(|error| error.to_string());
        file.and_then(Self::read).map_err(|reason| TraceError { path: path.into(), reason })
    }

    /// Reads and checks the trace that is all of `input`.
    pub fn read(input: impl Read) -> Result<Self, String> {
        let mut text = String::new();
        match input.take(MAX_FILE_BYTES + 1).read_to_string(&mut text) {
            Ok(len) if len as u64 > MAX_FILE_BYTES => {
                Err(format!("it is over the limit of {MAX_FILE_BYTES} bytes"))
            }
            Ok(_) => Self::parse(&text),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Reads and checks a trace.
    pub fn parse(text: &str) -> Result<Self, String> {
        let trace: Self =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| error.to_string())?;
        let (size, config) = (trace.world_size, &trace.config);
        let require = |holds: bool, reason: &str| if holds { Ok(()) } else { Err(reason.to_string()) };
        require(
            trace.format == FORMAT,
            &format!("its format is {}; this release reads {FORMAT}", trace.format),
        )?;
        require(trace.node_count <= MAX_NODES, &format!("node_count is over the limit of {MAX_NODES}"))?;
        require(size > 0 && trace.ranks.len() == size, "ranks must have world_size entries")?;
        require(config.max_segment_size.len() == size, "max_segment_size must have world_size entries")?;
        require(
            config.rx_buffer_size >= 8 && !config.max_segment_size.contains(&0),
            "a size in config is too small",
        )?;
        let mut taken = vec![false; trace.node_count];
        for (rank, record) in trace.ranks.iter().enumerate() {
            let own_node = taken.get_mut(record.node).is_some_and(|taken| !std::mem::replace(taken, true));
            require(
                record.rank == rank && own_node,
                &format!("rank {rank} has a wrong rank or node number"),
            )?;
            let lists =
                [&record.seq_before, &record.seq_after].map(|both| [both.inbound.len(), both.outbound.len()]);
            require(
                lists == [[size; 2]; 2],
                &format!("rank {rank} needs world_size sequence numbers in each list"),
            )?;
        }
        Ok(trace)
    }

    /// The communicator, with `cpu` as its one CPU rank.
    pub fn roster(&self, cpu: Option<Rank>) -> Roster {
        let config = &self.config;
        let seats = self.ranks.iter().map(|record| Seat {
            node: record.node,
            kind: if cpu == Some(record.rank) { RankKind::Cpu } else { RankKind::Fpga },
            max_segment_size: config.max_segment_size[record.rank],
            host: record.node,
            crowded: false,
            core: None,
        });
        let firmware = Firmware {
            rx_buffer_count: config.rx_buffer_count,
            rx_buffer_size: config.rx_buffer_size,
            max_eager_bytes: config.max_eager_bytes,
            max_rendezvous_bytes: config.max_rendezvous_bytes,
            host_buffers: self.ranks.iter().flat_map(|record| &record.calls).any(|call| call.host_memory),
            f16_rounding: if config.f16_rounds_to_nearest { Rounding::Nearest } else { Rounding::Zero },
            tuning: config.tuning,
            ..Firmware::default()
        };
        let medium = Medium { rdma: self.backend == Backend::CytRdma, ..Medium::default() };
        Roster::new(seats.collect(), firmware, Family::Firmware, medium)
    }
}

impl CallRecord {
    /// The call that was made.
    pub fn call(&self) -> Call {
        let mut call = Call::new(self.op, self.count, self.dtype.unwrap_or(DType::F32));
        call.types = Types::between(call.types.input, self.output_dtype.unwrap_or(call.types.input));
        call.types.wire = self.wire_dtype.unwrap_or(call.types.wire);
        (call.root, call.peer) = (self.root.unwrap_or(0), self.peer.unwrap_or(0));
        (call.tag, call.stream_id) = (self.tag.unwrap_or(TAG_ANY), self.stream_id.unwrap_or(0));
        call.function = self.function.unwrap_or_default();
        call
    }
}
