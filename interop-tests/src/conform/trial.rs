//! Running one script on a rig, and judging what happened.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::call::Op;
use accl_protocol::header::{Kind, Stamp};
use accl_protocol::settings::{Family, RankKind};

use super::script::{Line, Script};
use crate::host::{Device, Limit, Order};
use crate::messages::{self, Message};
use crate::model::{Array, Model};
use crate::rig::{Rig, RigError};
use crate::tap::Traffic;
use crate::trace::Hex;

/// How long after the others a late rank starts.
const LATE: Duration = Duration::from_millis(40);
/// After this long with no packet an emulator has no more to send, since it pauses 10 ms after each.
const QUIET: Duration = Duration::from_millis(25);

/// What happened in one run of a script.
pub(super) struct Trial {
    /// For each step, each rank's calls.
    pub lines: Vec<Vec<Vec<Line>>>,
    /// For each step that ended, the output of each call of each rank.
    pub outputs: Vec<Vec<Vec<Hex>>>,
    /// The messages, with no stamps between CPU ranks.
    pub traffic: Traffic,
    /// Why it stopped early.
    pub error: Option<RigError>,
    /// Whether nothing went wrong but data, at an emulator that had been written to (F22).
    pub overtaken: bool,
    /// What was wrong, most telling first.
    pub findings: Vec<String>,
}

impl Trial {
    /// Runs `script`. `model` must have followed the rig's earlier cases.
    pub fn run(script: &Script<'_>, rig: &mut Rig, model: &mut Model, deadline: Duration) -> Self {
        model.links.clear();
        let lines = script.lines(model);
        let mut trial = Self {
            lines,
            outputs: Vec::new(),
            traffic: Traffic::new(),
            error: None,
            overtaken: false,
            findings: Vec::new(),
        };
        let limit = Limit::new(deadline);
        trial.error =
            (0..script.comms.len()).try_for_each(|step| trial.step(script, step, rig, &limit)).err();
        let garbled = await_packets(rig, model, &limit).err();
        trial.traffic = rig.log.take();
        let is_cpu = |node: Node| rig.cluster.ranks[node].kind == RankKind::Cpu;
        for (_, flow) in trial.traffic.iter_mut().filter(|((from, to), _)| is_cpu(*from) && is_cpu(*to)) {
            flow.messages.iter_mut().for_each(|message| message.header.stamp = Stamp::default());
        }

        let judged = script.rosters.iter().all(|roster| roster.family() == Family::Firmware);
        let messages = |complete| judged.then(|| trial.wrong_message(rig, model, complete)).flatten();
        let (suspect, wrong) = messages(trial.error.is_none()).unzip();
        let missing = if wrong.is_none() { messages(true).map(|(_, text)| text) } else { None };
        let (holder, output) = trial.wrong_output(script).unzip();
        let was_written_to = |node: Node| {
            let mut arrivals =
                trial.traffic.iter().filter(|((_, to), _)| *to == node).flat_map(|(_, flow)| &flow.messages);
            rig.device(node) == Device::Emulator && arrivals.any(|message| message.header.kind == Kind::Write)
        };
        trial.overtaken =
            trial.error.is_none() && output.is_some() && suspect.or(holder).is_some_and(was_written_to);
        let error = trial.error.as_ref().map(RigError::to_string);
        let findings = [garbled, wrong, error, output, missing];
        trial.findings.splice(..0, findings.into_iter().flatten());
        trial
    }

    fn step(
        &mut self,
        script: &Script<'_>,
        index: usize,
        rig: &mut Rig,
        limit: &Limit,
    ) -> Result<(), RigError> {
        let (nodes, lines, late) = (&script.comms[index], &self.lines[index], script.case.steps[index].late);
        let comms = rig.communicator(nodes, limit)?;
        let orders = |rank: usize| {
            lines[rank].iter().map(|line| Order { comm: comms[rank], ..line.order.clone() }).collect()
        };
        rig.each(nodes, limit, |rank, host| host.prepare(orders(rank), limit))?;
        let times = rig.each(nodes, limit, |rank, host| {
            std::thread::sleep(if late == Some(rank) { LATE } else { Duration::ZERO });
            let entered = Instant::now();
            host.run(1, limit).map(|_| (entered, Instant::now()))
        })?;
        if let Some(late) = late.filter(|_| lines[0].iter().any(|line| line.order.op == Op::Barrier))
            && let Some(early) = times.iter().position(|&(_, left)| left < times[late].0)
        {
            self.findings.push(format!(
                "rank {} left the barrier before rank {} entered it",
                nodes[early], nodes[late]
            ));
        }
        self.outputs.push(rig.each(nodes, limit, |_, host| host.outputs(limit))?);
        Ok(())
    }

    /// The first link whose messages are not the model's, and its sender. Unless the case ran until it
    /// was `complete`, what has not been sent yet does not count.
    fn wrong_message(&self, rig: &Rig, model: &Model, complete: bool) -> Option<(Node, String)> {
        let seen = |link| self.traffic.get(&link).map_or(&[][..], |flow| &flow.messages);
        let links: BTreeSet<_> = model.links.keys().chain(self.traffic.keys()).copied().collect();
        let mut differences =
            Vec::from_iter(links.into_iter().filter(|&link| rig.sees(link)).filter_map(|(from, to)| {
                let (sent, mut expected) = (seen((from, to)), model.resolve((from, to), seen((to, from))));
                if !complete {
                    expected = so_far(expected, sent);
                }
                let difference = messages::difference(sent, &expected)?;

                let is_wrong = |&count: &usize| {
                    messages::difference(&sent[..count], &so_far(expected.clone(), &sent[..count])).is_some()
                };
                let order = (1..=sent.len()).find(is_wrong).map_or(u64::MAX, |count| sent[count - 1].order);
                Some((from, to, order, difference))
            }));
        // One wrong message leads to others. The cause is a sender that was sent nothing wrong, or else
        // the first that was seen. An emulator's packets are seen late.
        let misled = BTreeSet::from_iter(differences.iter().map(|&(_, to, ..)| to));
        differences.sort_by_key(|&(from, _, order, _)| (misled.contains(&from), !rig.drains(from), order));
        let finding =
            |(from, to, _, difference)| (from, format!("from rank {from} to rank {to}, {difference}"));
        first_of(differences.into_iter().map(finding), "links differ")
    }

    /// The first wrong output, and the node that has it.
    fn wrong_output(&self, script: &Script<'_>) -> Option<(Node, String)> {
        let steps = self.lines.iter().zip(&self.outputs).zip(&script.comms);
        let ranks = steps.flat_map(|((lines, outputs), nodes)| lines.iter().zip(outputs).zip(nodes));
        let differences = ranks.flat_map(|((lines, outputs), node)| {
            let stored = lines.iter().enumerate().filter(|(_, line)| line.order.output.stored() > 0);
            stored.filter_map(move |(index, Line { order, result })| {
                let output = Array::from_bytes(result.dtype, outputs.get(index).map_or(&[], |hex| &hex.0));
                Some((
                    *node,
                    format!("rank {node}: the output of {}: {}", order.call(), output.difference(result)?),
                ))
            })
        });
        first_of(differences, "outputs differ")
    }
}

/// Waits for the emulators' packets, which leave after their calls have returned (Z3).
fn await_packets(rig: &mut Rig, model: &Model, limit: &Limit) -> Result<(), String> {
    let owed = |rig: &Rig| {
        model.links.iter().any(|(&link, messages)| rig.drains(link.0) && !rig.log.has(link, messages.len()))
    };
    loop {
        let (more, patient) = (rig.drain(QUIET)?, limit.check("").is_ok());
        if !patient || !(more || owed(rig)) {
            return Ok(());
        }
    }
}

/// The part of `expected` that stands for `sent`, when the rest may have been on its way.
fn so_far(mut expected: Vec<Message>, sent: &[Message]) -> Vec<Message> {
    let class = |message: &Message| usize::from(message.header.kind == Kind::Offer);
    let mut counterparts = [0, 1].map(|wanted| sent.iter().filter(move |message| class(message) == wanted));
    expected.retain_mut(|message| {
        let Some(sent) = counterparts[class(message)].next() else { return false };
        message.payload.truncate(sent.payload.len());
        true
    });
    expected
}

fn first_of(mut findings: impl Iterator<Item = (Node, String)>, plural: &str) -> Option<(Node, String)> {
    let (node, first) = findings.next()?;
    Some(match findings.count() {
        0 => (node, first),
        more => (node, format!("{first}; {more} more {plural}")),
    })
}
