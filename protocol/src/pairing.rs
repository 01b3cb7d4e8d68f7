//! Noticing that a send and its receive, between CPU ranks, have chosen different protocols (E1, X8).
//!
//! Neither then gets a message that it could check: a rendezvous receive passes over eager data,
//! and a rendezvous send and an eager receive send nothing at all.

use crate::Rank;
use crate::call::{Call, Op};
use crate::endpoint::Endpoint;
use crate::failure::Cause;
use crate::group::{Channel, Group};
use crate::header::{Kind, Stamp, TAG_ANY};
use crate::schedule::{Algorithm, Plan};
use crate::stamp;

/// What a rendezvous send that waits tells its receiver.
#[derive(Clone, Copy, Debug)]
pub struct WaitingSend {
    /// Its stamp.
    pub stamp: Stamp,
    /// How many rendezvous sends to that rank have started, this one included, modulo 2³².
    pub number: u32,
    /// The sequence number of the next eager message to that rank.
    pub seqn: u32,
}

impl WaitingSend {
    /// That of `plan`, which has started, if it is a rendezvous send to a CPU rank.
    pub fn new(group: &Group, plan: &Plan) -> Option<Self> {
        let peer = cpu_peer(group, plan, Op::Send).filter(|_| plan.algorithm.is_rendezvous())?;
        Some(Self {
            stamp: stamp_of(group, &plan.call),
            number: group.rendezvous[peer].outbound,
            seqn: group.sequences[peer][Channel::Firmware as usize].outbound,
        })
    }
}

/// How the receive of `plan`, which has started and is stuck, differs from a send by the other
/// protocol. `waiting` is the last that its sender has told of.
pub fn mismatch(
    group: &Group,
    endpoint: &Endpoint,
    plan: &Plan,
    waiting: Option<&WaitingSend>,
) -> Option<Cause> {
    let (peer, call) = (cpu_peer(group, plan, Op::Recv)?, &plan.call);
    let rendezvous = plan.algorithm.is_rendezvous();
    let theirs = if rendezvous {
        // Sends to one rank run in order, so one that came after the awaited write would be behind it.
        let mut untaken = endpoint.untaken_on(group.roster.seats()[peer].node, group.context);
        let next = untaken.find(|header| {
            header.kind == Kind::Eager && header.stream.is_none() && Channel::Firmware.carries(header)
        })?;
        let fits = next.tag == call.tag || next.tag == TAG_ANY || call.tag == TAG_ANY;
        (fits && next.stamp.op == Op::Send as u8).then_some(next.stamp)?
    } else {
        let send = waiting?;
        let unanswered = send.number == group.rendezvous[peer].inbound.wrapping_add(1);
        let is_next = send.seqn == group.sequences[peer][Channel::Firmware as usize].inbound;
        (unanswered && is_next).then_some(send.stamp)?
    };
    Some(stamp::across_protocols(&stamp_of(group, call), rendezvous, &theirs))
}

/// The other rank, if `plan` is an `op` with a CPU rank by the firmware's schedules.
fn cpu_peer(group: &Group, Plan { call, algorithm, .. }: &Plan, op: Op) -> Option<Rank> {
    let is_firmware = call.op == op && matches!(algorithm, Algorithm::Firmware(_));
    (is_firmware && !group.roster.is_fpga(call.peer)).then_some(call.peer)
}

fn stamp_of(group: &Group, call: &Call) -> Stamp {
    stamp::of(call, group.context | Channel::Firmware as u64, 0)
}
