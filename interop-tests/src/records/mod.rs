//! The [records](accl_peer::record) of several ranks, merged. See `docs/diagnosis.md`.

mod findings;
mod timeline;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use accl_peer::record::{self, FORMAT, Record};
use accl_protocol::Node;

pub use findings::Finding;

/// The largest record that is read. The longest that a rank writes is about a quarter of this.
const MAX_FILE_BYTES: u64 = 1 << 30;

/// The most ranks that a record may claim its job has.
const MAX_RANKS: usize = 1 << 16;

/// The records of one job.
#[derive(Debug)]
pub struct Job {
    /// By rank. There is at least one.
    records: BTreeMap<Node, Record>,
    /// How many other jobs had records in the folders.
    pub passed_over: usize,
}

/// Why records cannot be merged.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct RecordError {
    /// The file or folder at fault.
    pub path: PathBuf,
    /// What is wrong.
    pub reason: String,
}

impl Job {
    /// Reads records. Of those in folders it takes one job's: that of the files that are named, or
    /// else that of the newest.
    ///
    /// # Panics
    ///
    /// If there are no `paths`.
    pub fn load(paths: &[PathBuf]) -> Result<Self, RecordError> {
        let (folders, files): (Vec<_>, Vec<_>) = paths.iter().partition(|path| path.is_dir());
        let mut job = Self { records: BTreeMap::new(), passed_over: 0 };
        files.into_iter().try_for_each(|file| job.add(file))?;
        let mut found = Vec::new();
        for folder in folders {
            found.extend(list(folder).map_err(|error| problem(folder, error))?);
        }
        let named = job.records.values().next().map(|record| record.job.clone());
        let name = named.or_else(|| Some(found.iter().max()?.1.clone()));
        let name = name.ok_or_else(|| problem(&paths[0], "it holds no file named accl-JOB-rank-N.json"))?;
        let (ours, others): (Vec<_>, Vec<_>) = found.into_iter().partition(|(_, job, _)| *job == name);
        ours.iter().try_for_each(|(.., path)| job.add(path))?;
        job.passed_over =
            others.iter().map(|(_, job, _)| job).collect::<std::collections::HashSet<_>>().len();
        Ok(job)
    }

    /// The job of `records`, which are of different ranks. `None` if there are none.
    pub fn new(records: impl IntoIterator<Item = Record>) -> Option<Self> {
        let records: BTreeMap<_, _> = records.into_iter().map(|record| (record.rank, record)).collect();
        (!records.is_empty()).then_some(Self { records, passed_over: 0 })
    }

    /// The records, in the order of their ranks.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    /// The record of the lowest rank, for what all have in common.
    pub fn first(&self) -> &Record {
        self.records().next().expect("a job has a record")
    }

    /// Of two records of one rank, the later counts.
    fn add(&mut self, path: &Path) -> Result<(), RecordError> {
        let record = read(path).map_err(|reason| problem(path, reason))?;
        if let Some(other) = self.records().next().filter(|other| other.job != record.job) {
            let reason = format!("it is of job {}, but an earlier file is of job {}", record.job, other.job);
            return Err(problem(path, reason));
        }
        let written = |record: &Record| time(record, record.written_ns);
        if self.records.get(&record.rank).is_none_or(|other| written(other) < written(&record)) {
            self.records.insert(record.rank, record);
        }
        Ok(())
    }
}

/// Reads a record from its text.
pub fn parse(text: &[u8]) -> Result<Record, String> {
    #[derive(serde::Deserialize)]
    struct Version {
        format: u32,
    }
    let newer = |format| format!("its format is {format}, and this release reads {FORMAT}; upgrade accl");
    match serde_json::from_slice::<Record>(text) {
        Ok(record) if record.format > FORMAT => Err(newer(record.format)),
        Ok(Record { rank, size, .. }) if rank >= size || size > MAX_RANKS => {
            Err(format!("it is of rank {rank} of {size}, and no job has that"))
        }
        Ok(record) => Ok(record),
        Err(error) => Err(match serde_json::from_slice(text) {
            Ok(Version { format }) if format > FORMAT => newer(format),
            _ => format!("it is not a rank's record: {error}"),
        }),
    }
}

fn read(path: &Path) -> Result<Record, String> {
    use std::io::Read;
    let mut text = Vec::new();
    let file = fs::File::open(path).map_err(|error| error.to_string())?;
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut text).map_err(|error| error.to_string())?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("it is over {MAX_FILE_BYTES} bytes, which no record is"));
    }
    parse(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
}

/// When each record in `folder` was written, its job and its path. Other users' are left out.
fn list(folder: &Path) -> std::io::Result<Vec<(SystemTime, String, PathBuf)>> {
    let describe = |entry: fs::DirEntry| {
        let job = record::job_of(entry.file_name().to_str()?)?.to_owned();
        rustix::fs::access(entry.path(), rustix::fs::Access::READ_OK).ok()?;
        let metadata = fs::metadata(entry.path()).ok().filter(fs::Metadata::is_file)?;
        Some((metadata.modified().ok()?, job, entry.path()))
    };
    Ok(fs::read_dir(folder)?.flatten().filter_map(describe).collect())
}

fn problem(path: &Path, reason: impl ToString) -> RecordError {
    RecordError { path: path.into(), reason: reason.to_string() }
}

/// Nanoseconds of Unix time, by the clock of the record's host.
fn time(record: &Record, nanoseconds: u64) -> i128 {
    i128::from(record.epoch) * 1_000_000_000 + i128::from(nanoseconds)
}
