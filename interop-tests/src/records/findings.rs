//! Which rank is late, or made another call.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use accl_peer::record::{CallEntry, Record, Wait};
use accl_protocol::Node;
use accl_protocol::words::Ranks;

use super::{Job, time};

/// Something that records show to be wrong. Ranks are world ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finding {
    /// Ranks made different calls in the same place.
    Differs {
        /// The collective, such as `collective 7`.
        place: String,
        /// Each call and the ranks that made it, the commonest first.
        calls: Vec<(String, Vec<Node>)>,
    },
    /// A rank had not made a call that others waited for.
    Late {
        /// That rank.
        rank: Node,
        /// What it did instead.
        evidence: String,
    },
    /// CPU ranks that others waited for have no record.
    Unrecorded(Vec<Node>),
    /// Others waited for these FPGAs.
    Fpgas(Vec<Node>),
    /// Each of these ranks waited, in this call, only for others of them.
    Circle(Vec<(Node, String)>),
    /// These ranks are still stuck in these calls, and nothing shows why.
    Stuck(Vec<(Node, String)>),
}

impl Job {
    /// What kept the job's calls from ending, the likeliest cause first.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = self.differences();
        let waits: Vec<(&Record, &Wait)> =
            self.records().flat_map(|record| record.waits.iter().map(move |wait| (record, wait))).collect();
        let mut late = BTreeMap::new();
        let awaited: BTreeSet<Node> = waits.iter().flat_map(|(_, wait)| &wait.ranks).copied().collect();
        for (waiter, wait) in witnesses(&waits) {
            // A collective needs all its ranks, and not only those that the waiter has come to.
            let members = wait.call.collective.and(members(waiter, &wait.call)).unwrap_or(&wait.ranks);
            for other in members.iter().filter_map(|rank| self.records.get(rank)) {
                if other.rank != waiter.rank && !late.contains_key(&other.rank) {
                    late.extend(lateness(waiter, &wait.call, other).map(|evidence| (other.rank, evidence)));
                }
            }
        }
        // A rank that was itself waiting before anything failed is held up by another, and is not the cause.
        let first_failure = self.records().map(failed_at).min().unwrap_or(i128::MAX);
        let is_held = |record: &Record| {
            record.waits.iter().any(|wait| time(record, wait.call.start_ns) < first_failure)
        };
        late.retain(|rank, _| !is_held(&self.records[rank]));
        findings.extend(late.into_iter().map(|(rank, evidence)| Finding::Late { rank, evidence }));

        let absent = awaited.iter().filter(|rank| !self.records.contains_key(rank));
        let (fpgas, cpus): (Vec<Node>, Vec<Node>) =
            absent.partition(|rank| self.first().fpgas.contains(rank));
        findings.extend((!cpus.is_empty()).then_some(Finding::Unrecorded(cpus)));
        findings.extend((!fpgas.is_empty()).then_some(Finding::Fpgas(fpgas)));
        if findings.is_empty() {
            findings.extend(standstill(&waits, &awaited));
        }
        findings
    }

    /// The first collective of each communicator on which the records differ.
    fn differences(&self) -> Vec<Finding> {
        let mut places = BTreeMap::<(&str, u32), (&Record, &CallEntry, BTreeMap<&str, Vec<Node>>)>::new();
        for record in self.records() {
            // A communicator that is made anew with the same generation counts from 0 again.
            let mut floors = BTreeMap::new();
            for call in record.calls.iter().rev() {
                let Some(number) = call.collective else { continue };
                let floor = floors.entry(&call.communicator).or_insert(u64::MAX);
                if u64::from(number) >= *floor {
                    *floor = 0;
                    continue;
                }
                *floor = number.into();
                let place =
                    places.entry((&call.communicator, number)).or_insert((record, call, BTreeMap::new()));
                place.2.entry(&call.call).or_default().push(record.rank);
            }
        }
        let mut reported = BTreeSet::new();
        let differing =
            places.into_iter().filter(|((id, _), (.., calls))| calls.len() > 1 && reported.insert(*id));
        differing
            .map(|(_, (record, call, calls))| {
                let mut calls: Vec<_> =
                    calls.into_iter().map(|(call, ranks)| (call.to_owned(), ranks)).collect();
                calls.sort_by_key(|(_, ranks)| (std::cmp::Reverse(ranks.len()), ranks[0]));
                Finding::Differs { place: place(record, call), calls }
            })
            .collect()
    }

    /// The error of the rank whose call failed first.
    pub fn first_failure(&self) -> Option<&str> {
        let failed = self.records().filter(|record| !record.failures.is_empty());
        Some(&failed.min_by_key(|record| failed_at(record))?.failures[0])
    }
}

/// The `waits` that other ranks are measured against: of those in one collective, the first to give up.
fn witnesses<'a>(waits: &[(&'a Record, &'a Wait)]) -> Vec<(&'a Record, &'a Wait)> {
    let (mut witnesses, mut places) = (waits.to_vec(), BTreeSet::new());
    witnesses.sort_by_key(|(record, wait)| wait.call.end_ns.map_or(i128::MAX, |end| time(record, end)));
    witnesses.retain(|(_, Wait { call, .. })| {
        call.collective.is_none_or(|number| places.insert((&call.communicator, number)))
    });
    witnesses
}

/// What is left to say of `waits` when no rank is late or absent.
fn standstill(waits: &[(&Record, &Wait)], awaited: &BTreeSet<Node>) -> Option<Finding> {
    let words = |(record, wait): &(&Record, &Wait)| (record.rank, wait.call.call.clone());
    let inner: Vec<_> = waits
        .iter()
        .filter(|(record, wait)| awaited.contains(&record.rank) && !wait.ranks.is_empty())
        .collect();
    let ranks: BTreeSet<Node> = inner.iter().map(|(record, _)| record.rank).collect();
    if ranks.len() > 1 && inner.iter().all(|(_, wait)| wait.ranks.iter().any(|rank| ranks.contains(rank))) {
        return Some(Finding::Circle(inner.into_iter().map(words).collect()));
    }
    let stuck: Vec<_> = waits.iter().filter(|(_, wait)| wait.call.end_ns.is_none()).map(words).collect();
    (!stuck.is_empty()).then_some(Finding::Stuck(stuck))
}

/// When the rank's first call failed, or never.
fn failed_at(record: &Record) -> i128 {
    record.waits.iter().filter_map(|wait| Some(time(record, wait.call.end_ns?))).min().unwrap_or(i128::MAX)
}

/// What shows that `other` had not made its side of the `call` that `waiter` was stuck in.
fn lateness(waiter: &Record, call: &CallEntry, other: &Record) -> Option<String> {
    let last = || match other.calls.last() {
        None => "It has made no call".to_owned(),
        Some(last) => {
            let idle = last.end_ns.map(|end| seconds(i128::from(other.written_ns) - i128::from(end)));
            let state = idle.map_or("has not ended".into(), |idle| format!("ended {idle} before its record"));
            format!("Its last call, {}, {state}", last.call)
        }
    };
    let Some(number) = call.collective else {
        return Some(format!("rank {} waits for it in a {}. {}", waiter.rank, call.call, last()));
    };
    let (place, began) = (|| place(waiter, call), time(waiter, call.start_ns));
    let same =
        |theirs: &&CallEntry| theirs.collective == Some(number) && theirs.communicator == call.communicator;
    if let Some(theirs) = other.calls.iter().rev().find(same) {
        let entered = time(other, theirs.start_ns);
        let gave_up = time(waiter, call.end_ns?);
        return (entered >= gave_up).then(|| {
            format!(
                "it entered {}, {}, {} after rank {} did",
                place(),
                call.call,
                seconds(entered - began),
                waiter.rank
            )
        });
    }
    let made = other.communicators.iter().rfind(|members| members.id == call.communicator);
    (made.map_or(0, |members| members.collectives).wrapping_sub(number).cast_signed() <= 0).then(|| {
        format!(
            "it has not entered {}, {}, in which rank {} waits. {}",
            place(),
            call.call,
            waiter.rank,
            last()
        )
    })
}

fn members<'a>(record: &'a Record, call: &CallEntry) -> Option<&'a Vec<Node>> {
    Some(&record.communicators.iter().rfind(|members| members.id == call.communicator)?.ranks)
}

/// Names a collective by its number, counted from 1, and by its ranks unless they are the world.
fn place(record: &Record, call: &CallEntry) -> String {
    let number = u64::from(call.collective.unwrap_or_default()) + 1;
    match members(record, call) {
        Some(ranks) if !ranks.iter().copied().eq(0..record.size) => {
            format!("collective {number} of {}", Ranks(ranks))
        }
        _ => format!("collective {number}"),
    }
}

fn seconds(nanoseconds: i128) -> String {
    format!("{:.2} s", nanoseconds.max(0) as f64 / 1e9)
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Differs { place, calls } => {
                let odd: Vec<Node> = calls[1..].iter().flat_map(|(_, ranks)| ranks).copied().collect();
                match calls[0].1.len() > calls[1].1.len() {
                    true => write!(f, "{} made a different call as {place}:", Ranks(&odd))?,
                    false => write!(f, "the ranks made different calls as {place}:")?,
                }
                calls.iter().try_for_each(|(call, ranks)| write!(f, "\n  {}: {call}", Ranks(ranks)))
            }
            Self::Late { rank, evidence } => write!(f, "rank {rank} is late: {evidence}"),
            Self::Unrecorded(ranks) => write!(
                f,
                "others wait for {}, with no record here: late, stopped, killed or cut off. A rank that \
                 still runs writes one on SIGUSR1",
                Ranks(ranks)
            ),
            Self::Fpgas(ranks) => {
                write!(f, "others wait for FPGA {}, and FPGAs keep no record", Ranks(ranks))
            }
            Self::Circle(waits) | Self::Stuck(waits) => {
                f.write_str(match self {
                    Self::Stuck(_) => "these calls are stuck, and the records show no rank to be late:",
                    _ => "each of these ranks waits for another of them, as in a deadlock or across a cut link:",
                })?;
                waits.iter().try_for_each(|(rank, call)| write!(f, "\n  rank {rank}: {call}"))
            }
        }
    }
}
