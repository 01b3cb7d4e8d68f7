//! The words for a call, and for what it is stuck on.

use std::fmt::Write;

use accl_protocol::Rank;
use accl_protocol::call::{Call, Types};
use accl_protocol::element::DType;
use accl_protocol::faults::{self, F7_SLOTS};
use accl_protocol::group::Group;
use accl_protocol::roster::Roster;
use accl_protocol::schedule::{Algorithm, FirmwareAlgorithm, Plan};
use accl_protocol::settings::Fault;

use super::{Core, Run};

/// How many steps or ranks a report lists.
const LISTED: usize = 8;

/// Names the rank, its communicator if that is not in world order, and the call.
#[cold]
pub(crate) fn call(group: &Group, call: &Call) -> String {
    let seats = group.roster().seats();
    if seats.iter().enumerate().all(|(rank, seat)| seat.node == rank) {
        return format!("rank {}: {call}", group.rank());
    }
    let nodes = list(seats.iter().map(|seat| seat.node.to_string()), ", ");
    format!("rank {} of the communicator of world ranks {nodes}: {call}", group.rank())
}

/// What `run` waits for, what has come instead, and what may have stopped an FPGA.
#[cold]
pub(super) fn stall(core: &mut Core, run: &Run) -> String {
    let Some(machine) = &run.machine else {
        if run.posting.is_some() {
            return "while no message that fits has arrived".into();
        }
        let (id, bytes) = run.source.as_ref().map_or((0, 0), |(id, bytes)| (*id, bytes.len()));
        return format!("for {bytes} bytes to be written to stream {id}");
    };
    let roster = core.group(run.comm).roster().clone();
    let mut steps: Vec<(Rank, String)> =
        machine.waiting().filter_map(|step| Some((step.lane()?.0, step.to_string()))).collect();
    if steps.is_empty() {
        steps.extend(machine.unflushed().iter().map(|&rank| (rank, format!("sending to rank {rank}"))));
    }
    let mut text = format!("while {}", list(steps.iter().map(|(_, step)| step.clone()), ", and "));
    let mut peers: Vec<Rank> = steps.iter().map(|(rank, _)| *rank).collect();
    peers.sort_unstable();
    peers.dedup();
    for &rank in peers.iter().take(LISTED) {
        if let Some(held) = core.endpoint.describe_held(roster.seats()[rank].node) {
            let _ = write!(text, ". Rank {rank} has sent what this step cannot use: {held}");
        }
    }
    if roster.has_fpga() {
        let _ = write!(text, ". Likely causes: {}", suspects(core, &roster, run).join("; "));
    }
    text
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
        "an FPGA host that has not made the call, or that has other [firmware] settings".into(),
    ];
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
