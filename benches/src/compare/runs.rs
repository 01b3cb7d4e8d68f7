//! From files to series: which files are one run, and how its ranks' samples become one time.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use accl_peer::DType;

use super::formats::{self, Sample};
use super::series::{Clock, Point, Series, Source, Work, printable};
use super::table::Layout;
use super::{CompareError, MAX_FILE_BYTES};
use crate::results::Platform;
use crate::workload::Workload;

/// What upstream's bench CSV does not say. Each list has a value for each such run, in order.
#[derive(Clone, Debug, Default)]
pub struct Stated {
    /// The numbers of ranks.
    pub ranks: Vec<usize>,
    /// What ran them.
    pub platforms: Vec<Platform>,
}

/// `paths`, with each folder replaced by its `acclRANK.log` and `profile_RANK.csv` files.
pub fn files(paths: &[PathBuf]) -> Result<Vec<PathBuf>, CompareError> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut found: Vec<PathBuf> = entries.map_err(|error| about(&name(path), error))?;
        found.retain(|file| {
            let pattern =
                numbered(file).and_then(|(pattern, _)| Some(pattern.file_name()?.to_ascii_lowercase()));
            pattern.is_some_and(|pattern| pattern == "accl*.log" || pattern == "profile_*.csv")
        });
        if found.is_empty() {
            return Err(about(&name(path), "this folder has no acclRANK.log or profile_RANK.csv"));
        }
        found.sort();
        files.append(&mut found);
    }
    Ok(files)
}

/// The series of each run, in the order of the runs' first files.
pub(super) fn read(files: &[PathBuf], stated: &Stated) -> Result<Vec<Vec<Series>>, CompareError> {
    let (mut runs, mut places) = (Vec::<Run>::new(), HashMap::new());
    for path in files {
        let run = Run::read(path).map_err(|error| about(&name(path), error))?;
        let place = *places.entry((run.name.clone(), run.layout)).or_insert(runs.len());
        match runs.get_mut(place) {
            Some(earlier) => earlier.samples.extend(run.samples),
            None => runs.push(run),
        }
    }
    let mut profiles: Vec<_> = runs.iter_mut().filter(|run| run.layout == Layout::Profile).collect();
    if stated.ranks.len() != profiles.len() || stated.platforms.len() != profiles.len() {
        let names: Vec<_> = profiles.iter().map(|run| &*run.name).collect();
        return Err(CompareError(match names[..] {
            [] => {
                "--ranks and --platform are for upstream's bench CSV; these files say both themselves".into()
            }
            _ => format!(
                "{}: upstream's bench CSV says neither how many ranks ran nor whether they were emulated: \
                 give --ranks N and --platform hardware or --platform emulator, once for each such run",
                names.join(", ")
            ),
        }));
    }
    for ((run, &ranks), &platform) in profiles.iter_mut().zip(&stated.ranks).zip(&stated.platforms) {
        if let Some(rank) = run.samples.iter().filter_map(|sample| sample.rank).find(|&rank| rank >= ranks) {
            return Err(about(&run.name, format!("there is a file of rank {rank}, but --ranks is {ranks}")));
        }
        for sample in &mut run.samples {
            (sample.ranks, sample.platform) = (Some(ranks), Some(platform));
        }
    }
    runs.iter().map(|run| run.series().map_err(|error| about(&run.name, error))).collect()
}

struct Run {
    name: String,
    layout: Layout,
    samples: Vec<Sample>,
}

/// Each rank's samples at one size, in the order in which they were taken.
type ByRank = BTreeMap<usize, Vec<f64>>;

impl Run {
    /// Reads one file. That of one rank among several is named by a pattern, which the others share.
    fn read(path: &Path) -> io::Result<Self> {
        let mut bytes = Vec::new();
        if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let (layout, mut samples) = formats::samples(&String::from_utf8_lossy(&bytes))
            .map_err(|error| io::Error::other(printable(&error)))?;
        let of_rank = numbered(path).filter(|(pattern, rank)| match layout {
            Layout::Ours => false,
            Layout::Coyote => samples.iter().all(|one| one.clock == Clock::Engine && one.rank == Some(*rank)),
            Layout::Profile => pattern.to_string_lossy().to_lowercase().ends_with("profile_*.csv"),
        });
        if let Some((_, rank)) = of_rank {
            samples.iter_mut().for_each(|sample| sample.rank = Some(rank));
        }
        Ok(Self { name: name(of_rank.as_ref().map_or(path, |(pattern, _)| pattern)), layout, samples })
    }

    fn series(&self) -> Result<Vec<Series>, String> {
        let (mut groups, mut places) = (Vec::<(_, BTreeMap<u64, ByRank>)>::new(), HashMap::new());
        for sample in self.samples.iter().filter(|sample| sample.us > 0.0) {
            let (ranks, platform) = sample.ranks.zip(sample.platform).expect("`read` filled these in");
            let (work, bytes) = sample.work(ranks);
            let settings = printable(&sample.settings);
            let key = (
                work,
                sample.dtype,
                Source {
                    name: self.name.clone(),
                    platform,
                    clock: sample.clock,
                    hosts: sample.hosts,
                    settings,
                },
            );
            let place = *places.entry(key.clone()).or_insert(groups.len());
            if place == groups.len() {
                groups.push((key, BTreeMap::new()));
            }
            groups[place]
                .1
                .entry(bytes)
                .or_default()
                .entry(sample.rank.unwrap_or(0))
                .or_default()
                .push(sample.us);
        }
        if groups.is_empty() {
            return Err("it holds no time above zero".into());
        }
        groups.into_iter().map(|(key, sizes)| self.summarise(key, sizes)).collect()
    }

    fn summarise(
        &self,
        (work, dtype, source): (Work, DType, Source),
        mut sizes: BTreeMap<u64, ByRank>,
    ) -> Result<Series, String> {
        let mut caveats = Vec::new();
        if matches!(work.op, Workload::Reduce | Workload::Gather) {
            // The other ranks are done once they have sent, so only the root times the whole call.
            sizes.values_mut().for_each(|ranks| ranks.retain(|&rank, _| rank == 0));
            if sizes.values().any(ByRank::is_empty) {
                return Err(format!("{work} lacks a time of its root: give the file of rank 0 too"));
            }
        } else if source.clock == Clock::Engine && sizes.values().any(|ranks| ranks.len() < work.ranks) {
            caveats.push(format!("{} lacks the times of some ranks, so it may look too fast.", self.name));
        }
        if source.clock == Clock::Engine && sizes.values().any(|ranks| ranks.values().all(|us| us.len() == 1))
        {
            caveats.push(format!("{} has sizes that were timed only once, with no warm-up.", self.name));
        }
        let point = |(&bytes, ranks)| Point { bytes, us: slowest_median(ranks), measured: true };
        Ok(Series { work, dtype, source, points: sizes.iter().map(point).collect(), caveats })
    }
}

/// The median over the repetitions of the slowest rank's time.
///
/// Upstream logs no time of 1 us or less. If that has left the ranks with unequal numbers of samples,
/// the repetitions cannot be matched, and this is the largest of the ranks' medians.
fn slowest_median(ranks: &ByRank) -> f64 {
    let repetitions = ranks.values().map(Vec::len).max().unwrap_or(0);
    if ranks.values().all(|times| times.len() == repetitions) {
        median((0..repetitions).map(|at| ranks.values().map(|times| times[at]).fold(0.0, f64::max)).collect())
    } else {
        ranks.values().cloned().map(median).fold(0.0, f64::max)
    }
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_unstable_by(f64::total_cmp);
    times[(times.len() - 1) / 2].midpoint(times[times.len() / 2])
}

/// For `logs/accl3.log`, the pattern `logs/accl*.log` and 3.
fn numbered(path: &Path) -> Option<(PathBuf, usize)> {
    let (stem, extension) = (path.file_stem()?.to_str()?, path.extension()?.to_str()?);
    let prefix = stem.trim_end_matches(|c: char| c.is_ascii_digit());
    Some((path.with_file_name(format!("{prefix}*.{extension}")), stem[prefix.len()..].parse().ok()?))
}

/// `path` as one line that cannot start a spreadsheet's formula.
fn name(path: &Path) -> String {
    let name = printable(&path.to_string_lossy());
    if name.trim_start().starts_with(['=', '+', '-', '@']) { format!("./{name}") } else { name }
}

fn about(name: &str, error: impl std::fmt::Display) -> CompareError {
    CompareError(format!("{name}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slowest_rank_is_taken_in_each_repetition_if_they_can_be_matched() {
        let mut ranks = ByRank::from([(0, vec![9.0, 1.0, 2.0]), (1, vec![1.0, 7.0, 3.0])]);
        assert_eq!(slowest_median(&ranks), 7.0);
        ranks.insert(1, vec![7.0, 3.0]);
        assert_eq!(slowest_median(&ranks), 5.0);
    }
}
