//! Keeping the record, at a few stores for each call, and writing it out.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use accl_protocol::Node;
use accl_protocol::call::Call;
use accl_protocol::journal::{Journal, Recent};
use accl_protocol::roster::Roster;
use accl_protocol::settings::RankKind;
use accl_transports::process::Descriptor;
use rustix::time::{ClockId, clock_gettime};

use super::capped::Capped;
use super::{CallEntry, FORMAT, Members, MessageEntry, Record, TIMELINE_VARIABLE, Wait};
use crate::cluster::Cluster;
use crate::{Error, ErrorKind, Result};

/// How many calls are kept, and how many calls and messages for a timeline.
const CALLS: usize = 256;
const TIMELINE: [usize; 2] = [1 << 18, 1 << 20];

/// How many dropped communicators, and how many failures, are kept.
const KEPT: usize = 32;

const NANOSECONDS: u64 = 1_000_000_000;

pub(crate) struct Recorder {
    /// The parts that never change.
    blank: Record,
    folder: PathBuf,
    calls: Recent<Entry>,
    dropped: Recent<Summary>,
    /// Each with its call's number.
    waits: Vec<(usize, Entry, Vec<Node>)>,
}

/// A communicator's context, members and count of collectives.
pub(crate) type Summary = (u64, Arc<Roster>, u32);

#[derive(Clone, Copy)]
struct Entry {
    call: Call,
    context: u64,
    start: u64,
    /// 0 until it ends.
    end: u64,
    collective: u32,
    failed: bool,
}

impl Recorder {
    /// Follows the environment. For a timeline it makes `journal` long and exact.
    pub fn new(cluster: &Cluster, rank: Node, job: u32, journal: &mut Journal) -> Result<Self> {
        let (folder, exact) = (super::folder(), super::variable(TIMELINE_VARIABLE).is_some());
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        if exact {
            // It would be a pity to learn this at the end of the job.
            fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder)).map_err(|error| {
                Error::new(ErrorKind::Config, format!("{TIMELINE_VARIABLE}={}: {error}", folder.display()))
            })?;
            *journal = Journal::new(TIMELINE[1]);
            journal.clock = Some(|| read(ClockId::Realtime));
        }
        Self::tick(journal);
        let size = cluster.ranks.len();
        let blank = Record {
            format: FORMAT,
            job: format!("{job:08x}"),
            rank,
            size,
            fpgas: (0..size).filter(|&node| cluster.ranks[node].kind == RankKind::Fpga).collect(),
            epoch: journal.now / NANOSECONDS,
            exact,
            ..Record::default()
        };
        let calls = Recent::new(if exact { TIMELINE[0] } else { CALLS });
        Ok(Self { blank, folder, calls, dropped: Recent::new(KEPT), waits: Vec::new() })
    }

    /// Moves the journal's time on. The coarse clock costs a fifth of what the exact one does.
    #[inline]
    pub fn tick(journal: &mut Journal) {
        journal.now = read(ClockId::RealtimeCoarse);
    }

    /// Notes a call, and returns its number.
    #[inline]
    pub fn begin(&mut self, journal: &mut Journal, call: &Call, context: u64, collective: u32) -> usize {
        Self::tick(journal);
        self.calls.push(Entry {
            call: *call,
            context,
            start: journal.time(),
            end: 0,
            collective,
            failed: false,
        })
    }

    #[inline]
    pub fn end(&mut self, journal: &Journal, number: usize, failed: bool) {
        if let Some(entry) = self.calls.get_mut(number) {
            (entry.end, entry.failed) = (journal.time(), failed);
        }
        if !self.waits.is_empty() {
            self.end_wait(journal, number, failed);
        }
    }

    /// How many calls there have been.
    pub fn issued(&self) -> usize {
        self.calls.total()
    }

    /// Whether the record is for a timeline, and so is always written at the end.
    pub fn is_timeline(&self) -> bool {
        self.blank.exact
    }

    /// Notes whom the call `number` is stuck on.
    pub fn note_wait(&mut self, number: usize, ranks: &[Node]) {
        if let Some(wait) = self.waits.iter_mut().find(|wait| wait.0 == number) {
            wait.2 = ranks.to_vec();
        } else if let Some(entry) = self.calls.get_mut(number) {
            self.waits.push((number, *entry, ranks.to_vec()));
        }
    }

    pub fn note_failure(&mut self, error: &Error) {
        if self.blank.failures.len() < KEPT {
            self.blank.failures.push(error.to_string());
        }
    }

    pub fn note_dropped(&mut self, communicator: Summary) {
        self.dropped.push(communicator);
    }

    /// Writes the record in place of any earlier one of this rank. Only its owner can read it.
    pub fn write(&self, journal: &Journal, live: impl Iterator<Item = Summary>) -> Result<PathBuf> {
        let path = self.folder.join(super::file_name(&self.blank.job, self.blank.rank));
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.folder)?;
            let draft = tempfile::Builder::new().prefix(".accl-").make_in(&self.folder, |path| {
                Descriptor::open(|| fs::File::options().write(true).create_new(true).mode(0o600).open(path))
            })?;
            let mut file = BufWriter::new(Capped::new(&**draft.as_file()));
            serde_json::to_writer(&mut file, &self.record(journal, live))?;
            file.flush()?;
            drop(file);
            Ok(draft.persist(&path).map(drop)?)
        };
        match write() {
            Ok(()) => Ok(path),
            Err(error) => Err(Error::from(error).within(format_args!("cannot write {}", path.display()))),
        }
    }

    /// The waits of the first few calls that fail are kept for good.
    #[cold]
    fn end_wait(&mut self, journal: &Journal, number: usize, failed: bool) {
        let Some(index) = self.waits.iter().position(|wait| wait.0 == number) else { return };
        if failed && index < KEPT {
            (self.waits[index].1.end, self.waits[index].1.failed) = (journal.time(), true);
        } else {
            self.waits.remove(index);
        }
    }

    fn record(&self, journal: &Journal, live: impl Iterator<Item = Summary>) -> Record {
        let since = |time: u64| time.saturating_sub(self.blank.epoch * NANOSECONDS);
        let id = |context: u64| format!("{context:x}");
        let call = |entry: &Entry| CallEntry {
            call: words(&entry.call),
            communicator: id(entry.context),
            collective: entry.call.op.is_collective().then_some(entry.collective),
            start_ns: since(entry.start),
            end_ns: (entry.end > 0).then(|| since(entry.end)),
            failed: entry.failed,
        };
        let communicators =
            self.dropped.iter().cloned().chain(live).map(|(context, roster, collectives)| Members {
                id: id(context),
                ranks: roster.seats().iter().map(|seat| seat.node).collect(),
                collectives,
            });
        let messages = journal.messages.iter().map(|passage| {
            let (ours, theirs) = (self.blank.rank, passage.node as Node);
            let (from, to) = if passage.sent { (ours, theirs) } else { (theirs, ours) };
            MessageEntry {
                time_ns: since(passage.time),
                from,
                to,
                kind: passage.kind.to_string(),
                count: passage.count,
                tag: passage.tag,
                seqn: passage.seqn,
                context: id(passage.context),
                serial: passage.serial,
            }
        });
        let (calls, messages): (Vec<_>, Vec<_>) = (self.calls.iter().map(call).collect(), messages.collect());
        Record {
            written_ns: since(read(ClockId::Realtime)),
            communicators: communicators.collect(),
            waits: self
                .waits
                .iter()
                .map(|(_, entry, ranks)| Wait { call: call(entry), ranks: ranks.clone() })
                .collect(),
            forgotten: self.calls.total() - calls.len() + journal.messages.total() - messages.len(),
            calls,
            messages,
            ..self.blank.clone()
        }
    }
}

/// The call in words, without what ranks that agree may differ in.
fn words(call: &Call) -> String {
    match (call.op.is_varied(), call.op.is_rooted()) {
        (false, _) => call.to_string(),
        (true, false) => call.op.to_string(),
        (true, true) => format!("{} with root {}", call.op, call.root),
    }
}

/// Nanoseconds of Unix time.
#[inline]
fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * NANOSECONDS + time.tv_nsec as u64
}
