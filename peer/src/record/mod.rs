//! The record of a rank's latest calls and messages, as it is stored. See `docs/diagnosis.md`.
//!
//! Every rank keeps one. It is written when a call times out or meets a mismatch, on `SIGUSR1`, and
//! by [`Communicator::write_record`](crate::Communicator::write_record). Ranks in it are world ranks,
//! but for those in a call's own words.

mod capped;
mod recorder;

use std::path::PathBuf;

use accl_protocol::Node;
use serde::{Deserialize, Serialize};

pub(crate) use recorder::{Recorder, Summary};

/// The environment variable that names the folder for records.
pub const FOLDER_VARIABLE: &str = "ACCL_RECORDS";

/// The environment variable that asks for long records with exact times, and names their folder.
pub const TIMELINE_VARIABLE: &str = "ACCL_TIMELINE";

/// The version of the format that this release writes.
pub const FORMAT: u32 = 1;

/// Where this process's records go.
pub fn folder() -> PathBuf {
    variable(TIMELINE_VARIABLE).or_else(|| variable(FOLDER_VARIABLE)).unwrap_or_else(std::env::temp_dir)
}

/// The name of the file that holds a rank's record.
pub fn file_name(job: &str, rank: Node) -> String {
    format!("accl-{job}-rank-{rank}.json")
}

/// The job that a file of this name is about, if it is named like a record.
pub fn job_of(name: &str) -> Option<&str> {
    Some(name.strip_prefix("accl-")?.strip_suffix(".json")?.split_once("-rank-")?.0)
}

/// One rank's record.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// See [`FORMAT`].
    pub format: u32,
    /// The same for all ranks of one start-up.
    pub job: String,
    /// Whose record it is.
    pub rank: Node,
    /// How many ranks the cluster has.
    pub size: usize,
    /// Those of them that are FPGAs, which keep no record.
    pub fpgas: Vec<Node>,
    /// The Unix time, in seconds, from which the other times count.
    pub epoch: u64,
    /// When it was written.
    pub written_ns: u64,
    /// Whether times are exact. Otherwise they may be some milliseconds early.
    pub exact: bool,
    /// The first failure on each communicator that had one, up to a limit.
    pub failures: Vec<String>,
    /// The communicators in use, and the latest that were dropped.
    pub communicators: Vec<Members>,
    /// The calls that have been stuck for a while, or failed.
    pub waits: Vec<Wait>,
    /// How many calls and messages came before those that are kept.
    pub forgotten: usize,
    /// The latest calls, in the order issued.
    pub calls: Vec<CallEntry>,
    /// The latest messages, in the order begun.
    pub messages: Vec<MessageEntry>,
}

/// A communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Members {
    /// The same on all its ranks.
    pub id: String,
    /// Its ranks, in order.
    pub ranks: Vec<Node>,
    /// How many collectives this rank has issued on it, modulo 2³².
    pub collectives: u32,
}

/// A call, and the ranks that it could not go on without.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// The call.
    pub call: CallEntry,
    /// The ranks. None are named for a receive from any source.
    pub ranks: Vec<Node>,
}

/// A call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallEntry {
    /// The call in words. Those of a collective are the same on ranks that agree.
    pub call: String,
    /// See [`Members::id`].
    pub communicator: String,
    /// For a collective: how many came before it on the communicator.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collective: Option<u32>,
    /// When it was issued.
    pub start_ns: u64,
    /// When it ended, if it has.
    pub end_ns: Option<u64>,
    /// Whether it ended in an error.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failed: bool,
}

/// A message. The last five fields are from its header (H1, X1).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MessageEntry {
    /// When this rank began to send or receive it.
    pub time_ns: u64,
    /// The sender.
    pub from: Node,
    /// The receiver.
    pub to: Node,
    /// `eager`, `write`, `offer` or `done`.
    pub kind: String,
    /// Its bytes; of an offer, its elements.
    pub count: u32,
    /// Its tag.
    pub tag: u32,
    /// Its sequence number.
    pub seqn: u32,
    /// Its communicator and channel, in hex. It is 0 with an FPGA.
    pub context: String,
    /// The number of its collective or send.
    pub serial: u32,
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
