//! The words for a call, and for what it is stuck on.

use std::collections::HashSet;
use std::fmt::Write;

use accl_protocol::Node;
use accl_protocol::call::{Call, Types};
use accl_protocol::element::DType;
use accl_protocol::faults::{self, F7_SLOTS};
use accl_protocol::group::Group;
use accl_protocol::roster::Roster;
use accl_protocol::schedule::{Algorithm, FirmwareAlgorithm, Plan};
use accl_protocol::settings::Fault;
use accl_protocol::words::Ranks;
use accl_transports::Symptom;

use super::notices::{Waiting, other_cpus};
use super::{Core, Run};

/// How many steps or ranks a report lists.
const LISTED: usize = 8;

/// How many other ranks' waits, and how many causes on the links, it quotes.
const CHAINED: usize = 3;

/// Among how many of a rank's waits on other communicators it looks for a fresh one.
const SEARCHED: usize = 256;

/// Names the rank, its communicator if that is not in world order, and the call.
#[cold]
pub(crate) fn call(group: &Group, call: &Call) -> String {
    let seats = group.roster().seats();
    if is_in_world_order(group.roster()) {
        return format!("rank {}: {call}", group.rank());
    }
    let nodes = list(seats.iter().map(|seat| seat.node.to_string()), ", ");
    format!("rank {} of the communicator of world ranks {nodes}: {call}", group.rank())
}

/// What `run` waits for, what has come instead, and what may have stopped an FPGA.
#[cold]
pub(super) fn stall(core: &mut Core, run: &Run) -> String {
    let (roster, awaited) = (core.group(run.comm).roster().clone(), run.stuck_on(core));
    let mut text = match (&run.machine, run.staging.as_ref().and_then(|staging| staging.source)) {
        (None, Some((id, bytes))) => format!("for {bytes} bytes to be written to stream {id}"),
        (None, None) => "while no message that fits has arrived".into(),
        (Some(machine), _) => {
            let steps = machine.waiting().filter(|step| step.lane().is_some());
            let mut steps: Vec<_> = steps.map(ToString::to_string).collect();
            if steps.is_empty() {
                steps.extend(machine.unflushed().iter().map(|rank| format!("sending to rank {rank}")));
            }
            format!("while {}", list(steps.into_iter(), ", and "))
        }
    };
    let seats = roster.seats().iter().enumerate();
    for (rank, seat) in seats.filter(|(_, seat)| awaited.contains(&seat.node)).take(LISTED) {
        if let Some(held) = core.endpoint.describe_held(seat.node) {
            let _ = write!(text, ". Rank {rank} has sent what this step cannot use: {held}");
        }
    }
    if core.endpoint.is_short_of_memory() {
        text.push_str(". This rank has no memory to take in more of its peers' messages; see `ulimit -v`");
    }
    let context = core.group(run.comm).context();
    for sentence in others(core, &roster, context, awaited.clone()) {
        let _ = write!(text, ". {sentence}");
    }
    if roster.has_fpga() && run.machine.is_some() {
        let (mut causes, hints) = symptoms(core, &roster, &awaited);
        if causes.is_empty() {
            causes = suspects(core, &roster, run);
            causes.splice(1..1, hints);
        }
        let _ = write!(text, ". Likely causes: {}", causes.join("; "));
    }
    text
}

/// World ranks in words.
pub(super) fn ranks(nodes: &[Node]) -> String {
    format!("{:.LISTED$}", Ranks(nodes))
}

/// Follows the waits of other ranks from those that are `awaited`, to the ranks that wait for nobody.
fn others(core: &Core, roster: &Roster, context: u64, awaited: Vec<Node>) -> Vec<String> {
    let world = if is_in_world_order(roster) { "" } else { "world " };
    let (mut sentences, mut silent, mut reached) = (Vec::new(), Vec::new(), awaited);
    if reached.is_empty() {
        let is_gone = |node: &Node| core.endpoint.has_ended(*node) || core.notices.has_failed(*node);
        let gone: Vec<_> = other_cpus(roster, core.local).filter(is_gone).collect();
        sentences
            .extend((!gone.is_empty()).then(|| format!("Already closed or failed: {world}{}", ranks(&gone))));
    }
    let mut seen: HashSet<Node> = reached.iter().copied().chain([core.local]).collect();
    let mut next = 0;
    while let Some(&node) = reached.get(next) {
        next += 1;
        let notices = core.notices.waits_on(node, context).chain(core.notices.waits(node).take(SEARCHED));
        let fresh = notices.filter(|(_, _, heard)| heard.elapsed() < 2 * core.notice_period());
        match fresh.max_by_key(|(_, stamp, _)| stamp.op) {
            Some((Waiting { call, ranks: awaits, .. }, ..)) => {
                let whom =
                    if awaits.is_empty() { "any rank".into() } else { format!("{world}{}", ranks(awaits)) };
                if sentences.len() < CHAINED {
                    sentences.push(format!("In its {call}, {world}rank {node} waits for {whom}"));
                }
                reached.extend(awaits.iter().filter(|&&other| seen.insert(other)));
            }
            None if other_cpus(roster, core.local).any(|other| other == node) => silent.push(node),
            None => {}
        }
    }
    if !silent.is_empty() {
        silent.sort_unstable();
        sentences
            .push(format!("No word from {world}{}, which may be late, stopped or cut off", ranks(&silent)));
    }
    sentences
}

fn is_in_world_order(roster: &Roster) -> bool {
    roster.seats().iter().enumerate().all(|(rank, seat)| seat.node == rank)
}

/// What the links to FPGAs show: the causes, and the hints. Those of the nodes that are `awaited` come first.
fn symptoms(core: &mut Core, roster: &Roster, awaited: &[Node]) -> (Vec<String>, Vec<String>) {
    let mut fpgas: Vec<_> = (0..roster.size()).filter(|&rank| roster.is_fpga(rank)).collect();
    fpgas.sort_by_key(|&rank| !awaited.contains(&roster.seats()[rank].node));
    let (mut causes, mut hints) = (Vec::new(), Vec::new());
    for (index, rank) in fpgas.into_iter().enumerate() {
        for symptom in core.transport.diagnose(roster.seats()[rank].node) {
            match symptom {
                Symptom::Cause(text) => causes.push(format!("FPGA rank {rank} {text}")),
                // The others' would be much the same.
                Symptom::Hint(text) if index == 0 => hints.push(format!("FPGA rank {rank} {text}")),
                Symptom::Hint(_) => {}
            }
        }
    }
    causes.truncate(CHAINED);
    (causes, hints)
}

/// The faults that no rank can rule out before a call.
fn suspects(core: &Core, roster: &Roster, run: &Run) -> Vec<String> {
    let fpgas = (0..roster.size()).filter(|&rank| roster.is_fpga(rank));
    let worst = fpgas
        .map(|rank| (core.leaked[roster.seats()[rank].node], rank))
        .max()
        .filter(|(leaked, _)| *leaked > 0);
    let buffers = roster.firmware().rx_buffer_count;
    let mut suspects = vec![
        match worst {
            Some((leaked, rank)) => format!(
                "F7, since receives that span messages have left at least {leaked} entries in a queue of \
                 {F7_SLOTS} on FPGA rank {rank}, which only a reset clears"
            ),
            None => "F7, if receives that span messages have filled a queue on an FPGA".into(),
        },
        format!("a full receive pool, if an FPGA holds {buffers} messages that it has not asked for"),
    ];
    // The commonest cause comes first, unless there is evidence for another.
    let host =
        "an FPGA host that has not made the call, or that has another count, type or [firmware] settings";
    suspects.insert(usize::from(worst.is_some()), host.into());
    let Plan { call, rank, algorithm, .. } = run.plan;
    let risks = faults::risks(roster, rank, &call, core.emulated);
    // F22 gives wrong data, and never a hang.
    suspects.extend(risks.iter().filter(|risk| risk.fault != Fault::F22).map(ToString::to_string));
    let eager = algorithm == Algorithm::Firmware(FirmwareAlgorithm::Eager);
    if !eager && risks.iter().all(|risk| risk.fault != Fault::F10) {
        suspects.push("F10, if an FPGA took an offer of this call for an earlier one".into());
    }
    if call.types == Types::all(DType::F16) {
        suspects.push("F16, if an FPGA host names an f16 wire for its f16 buffers".into());
    }
    suspects
}

fn list(items: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    let more = items.len().saturating_sub(LISTED);
    let shown = items.take(LISTED).collect::<Vec<_>>().join(separator);
    if more == 0 { shown } else { format!("{shown}{separator}{more} more") }
}
