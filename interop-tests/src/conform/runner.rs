//! Sharing the cases out among networks, and starting each network afresh when it must be.

use std::collections::btree_map::{BTreeMap, Entry};
use std::time::{Duration, Instant};

use accl_peer::cluster::{Cluster, Family, RankKind, TransportKind};
use accl_protocol::faults::F7_SLOTS;
use parking_lot::Mutex;

use super::case::{Case, Profile};
use super::report::{CaseResult, Report, Verdict};
use super::script::Script;
use super::trial::Trial;
use super::{Options, Target, record};
use crate::model::Model;
use crate::rig::{Others, Rig, RigError, Start};

/// The most cases that one job takes at a time, so that the jobs end together.
const BATCH: usize = 40;
/// After this many starts in a row have failed, the remaining cases fail without another.
const START_TRIES: usize = 3;
/// How often a case is tried while its failure looks like the emulator's race F22.
const RACE_TRIES: usize = 6;

/// Runs `cases` on `target`, and tells `progress` of each result as it comes.
///
/// # Errors
///
/// If the first network does not start, or a trace cannot be written. Any later failure is a case's.
pub fn run(
    target: &Target,
    cases: &[Case],
    options: &Options,
    progress: &(dyn Fn(&CaseResult) + Sync),
) -> Result<Report, RigError> {
    let others = match target {
        Target::Own { .. } => Others::Agents(BTreeMap::new()),
        Target::Emulator { path, .. } => Others::Emulators(path.clone()),
        Target::Cluster { cluster, agents } => {
            let others = Others::Agents(agents.clone());
            others.check(cluster).map(|()| others)?
        }
    };
    let batches = batches(target, cases);
    let jobs = options.jobs.clamp(1, batches.len().max(1));
    let run =
        Run { target, others, options, progress, state: Mutex::new(State { batches, ..State::default() }) };
    std::thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(|| run.job()))));
    let State { mut results, fatal, .. } = run.state.into_inner();
    results.sort_by_key(|(index, _)| *index);
    fatal.map_or_else(
        || Ok(Report::new(target.to_string(), results.into_iter().map(|pair| pair.1).collect())),
        Err,
    )
}

/// Cases that can share a network, each with its place in the report.
struct Batch<'a> {
    transport: TransportKind,
    cases: Vec<(usize, &'a Case)>,
}

/// The batches, the longest last.
fn batches<'a>(target: &Target, cases: &'a [Case]) -> Vec<Batch<'a>> {
    let mut batches = Vec::new();
    for (index, &transport) in target.transports().iter().enumerate() {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (at, case) in cases.iter().enumerate() {
            let network = match target {
                Target::Own { .. } => Some((case.profile, case.ranks(), 0)),
                Target::Emulator { .. } => {
                    Some((case.profile, case.ranks(), case.seats.matches('f').count()))
                }
                Target::Cluster { .. } => None,
            };
            alike.entry(network).or_default().push((index * cases.len() + at, case));
        }
        for (network, cases) in alike {
            let chunks = cases.chunks(if network.is_some() { BATCH } else { cases.len() });
            batches.extend(chunks.map(|cases| Batch { transport, cases: cases.into() }));
        }
    }
    batches.sort_by_key(|batch| batch.cases.iter().map(|(_, case)| case.ranks()).sum::<usize>());
    batches
}

struct Run<'a> {
    target: &'a Target,
    others: Others,
    options: &'a Options,
    progress: &'a (dyn Fn(&CaseResult) + Sync),
    state: Mutex<State<'a>>,
}

#[derive(Default)]
struct State<'a> {
    batches: Vec<Batch<'a>>,
    results: Vec<(usize, CaseResult)>,
    started: bool,
    /// The failures to start since the last success.
    false_starts: Vec<RigError>,
    fatal: Option<RigError>,
}

/// A rig, and what its cases so far have left behind.
struct Network {
    rig: Rig,
    model: Model,
    leaks: Vec<usize>,
}

impl Run<'_> {
    fn job(&self) {
        for batch in std::iter::from_fn(|| self.state.lock().batches.pop()) {
            if let Err(error) = self.batch(&batch) {
                let mut state = self.state.lock();
                state.fatal.get_or_insert(error);
                state.batches.clear();
            }
        }
    }

    fn batch(&self, batch: &Batch<'_>) -> Result<(), RigError> {
        let (mut network, first) = (None, batch.cases[0].1);
        let mut natives = BTreeMap::<Profile, Cluster>::new();
        let cluster = self.cluster(first, batch.transport)?;
        for &(index, case) in &batch.cases {
            let native = match natives.entry(case.profile) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => entry.insert(case.profile.builder(false).local(1).map_err(refused)?),
            };
            let mut result = CaseResult {
                id: case.id.clone(),
                rule: case.rule().into(),
                upstream: case.upstream,
                transport: batch.transport.to_string(),
                verdict: Verdict::Pass,
                ranks: Vec::new(),
                devices: Vec::new(),
                recorded: false,
                seconds: 0.0,
            };
            result.verdict = match Script::new(case, &cluster, native, |node| self.others.run(&cluster, node))
            {
                Ok(script) => self.case(&script, batch.transport, &mut network, &mut result, RACE_TRIES)?,
                Err(verdict) => verdict,
            };
            (self.progress)(&result);
            self.state.lock().results.push((index, result));
        }
        Ok(())
    }

    /// The cluster that `case` runs on, with ports of its own. Emulators are its first nodes.
    fn cluster(&self, case: &Case, transport: TransportKind) -> Result<Cluster, RigError> {
        let (family, emulated) = match self.target {
            Target::Cluster { cluster, .. } => return Ok((**cluster).clone()),
            Target::Own { family, .. } => (*family, false),
            Target::Emulator { .. } => (Family::Firmware, true),
        };
        let builder =
            case.profile.builder(emulated).transport(transport).schedule(family).linger(Duration::ZERO);
        let mut cluster = builder.local(case.ranks()).map_err(refused)?;
        let fpgas = if emulated { case.seats.matches('f').count() } else { 0 };
        cluster.ranks[..fpgas].iter_mut().for_each(|entry| entry.kind = RankKind::Fpga);
        Ok(cluster)
    }

    /// Runs one case, on the network in `slot` if that will do.
    fn case(
        &self,
        script: &Script<'_>,
        transport: TransportKind,
        slot: &mut Option<Network>,
        result: &mut CaseResult,
        tries: usize,
    ) -> Result<Verdict, RigError> {
        slot.take_if(|Network { rig, leaks, .. }| {
            let overflows = leaks.iter().zip(&script.leaks).any(|(old, new)| old + new >= F7_SLOTS);
            overflows || !rig.has_room(&script.comms)
        });
        let Network { rig, model, leaks } = match slot {
            Some(network) => network,
            None => match self.start(&self.cluster(script.case, transport)?)? {
                Ok(network) => slot.insert(network),
                Err(reason) => return Ok(Verdict::Fail(reason)),
            },
        };
        let (before, began) = (model.clone(), Instant::now());
        let trial = Trial::run(script, rig, model, self.options.deadline);
        result.seconds = began.elapsed().as_secs_f64();
        if let Some(RigError::Unsupported(reason)) = &trial.error {
            *model = before;
            slot.take_if(|_| !trial.outputs.is_empty());
            return Ok(Verdict::Unsupported(reason.clone()));
        }
        leaks.iter_mut().zip(&script.leaks).for_each(|(old, new)| *old += new);
        (result.ranks, result.devices) = script.nodes.iter().map(|&node| (node, rig.device(node))).unzip();
        if let Some(folder) = &self.options.record
            && let Some(trace) = record::trace(script, &trial, rig, [&before, model])
        {
            let path = folder.join(format!("{}.json", trace.name));
            let written =
                serde_json::to_vec(&trace).map_err(Into::into).and_then(|json| std::fs::write(&path, json));
            written.map_err(|error| RigError::Failed(format!("{}: {error}", path.display())))?;
            result.recorded = true;
        }
        if trial.findings.is_empty() {
            return Ok(Verdict::Pass);
        }
        // A rank that has hung cannot be reset (Z10).
        *slot = None;
        let findings = trial.findings.join("\n");
        if !trial.overtaken {
            return Ok(Verdict::Fail(findings));
        } else if tries == 1 {
            let hint =
                format!("it may be the race F22, but all {RACE_TRIES} tries failed; use a less busy machine");
            return Ok(Verdict::Fail(format!("{findings}\n{hint}")));
        }
        Ok(match self.case(script, transport, slot, result, tries - 1)? {
            Verdict::Pass => Verdict::KnownFault(format!(
                "F22: an emulator's data was wrong after a write, and right on the next try\n{findings}"
            )),
            other => other,
        })
    }

    /// A new network, or why a case must fail without one.
    fn start(&self, cluster: &Cluster) -> Result<Result<Network, String>, RigError> {
        if let Some(error) = self.state.lock().false_starts.get(START_TRIES - 1) {
            return Ok(Err(format!("it was not run, because the ranks no longer start: {error}")));
        }
        let watched = cluster.roster().family() == Family::Firmware;
        let start =
            Start { timeout: self.options.start_timeout, call_timeout: self.options.deadline, watched };
        let outcome = Rig::start(cluster, &self.others, start);
        let mut state = self.state.lock();
        match outcome {
            Ok(rig) => {
                (state.started, state.false_starts) = (true, Vec::new());
                Ok(Ok(Network { rig, model: Model::default(), leaks: vec![0; cluster.ranks.len()] }))
            }
            Err(error) if !state.started => Err(error),
            Err(error) => {
                state.false_starts.push(error.clone());
                Ok(Err(format!("the ranks did not start: {error}")))
            }
        }
    }
}

fn refused(cause: impl ToString) -> RigError {
    RigError::Refused(cause.to_string())
}
