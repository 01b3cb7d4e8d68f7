//! Faults that are not refused, because they depend on timing, on other calls or on the emulator.

use std::fmt;

use super::{Inquiry, receives};
use crate::Rank;
use crate::call::{Call, Op};
use crate::header::WORD;
use crate::roster::Roster;
use crate::schedule::{Algorithm, FirmwareAlgorithm, bcast_is_flat};
use crate::settings::Fault;

/// The longest eager payload that shares one RDMA packet with its header (F19).
const ONE_PACKET: usize = 4096 - WORD;
/// From this many ranks, one late rank makes an FPGA set aside more than its queue holds (F20).
const CROWD: usize = 12;

/// A fault that a call may meet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Risk {
    /// The fault.
    pub fault: Fault,
    /// The first FPGA that is exposed to it.
    pub rank: Rank,
    /// When that FPGA has it.
    pub condition: String,
}

impl fmt::Display for Risk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, if FPGA rank {} {}", self.fault, self.rank, self.condition)
    }
}

/// The risks of `call` as made by `rank`, with FPGAs that are cards or `emulated`. The call must be valid.
pub fn risks(roster: &Roster, rank: Rank, call: &Call, emulated: bool) -> Vec<Risk> {
    let (inquiry, size, rdma) = (Inquiry::new(roster, rank, *call), roster.size(), roster.medium().rdma);
    let Algorithm::Firmware(algorithm) = inquiry.algorithm else { return Vec::new() };
    let mut risks = Vec::new();
    let mut add = |fault, applies, ranks: &mut dyn Iterator<Item = Rank>, condition: String| {
        risks.extend(inquiry.victim(fault, applies, ranks).map(|rank| Risk { fault, rank, condition }));
    };

    let (limit, mut senders) = (if rdma { 7 } else { 4 }, Vec::new());
    receives(roster, rank, call, |receive| {
        senders.extend((receive.segments >= limit).then_some(receive.from));
    });
    let condition = format!("is upstream's emulator, which hangs on a transfer of {limit} or more messages");
    add(Fault::F9, emulated, &mut senders.into_iter(), condition);

    let mut take_any_offer = match call.op {
        Op::Bcast | Op::Allreduce if !bcast_is_flat(roster) => 0..0,
        Op::Bcast | Op::Scatter => call.root..call.root + 1,
        Op::Allreduce | Op::ReduceScatter => 0..1,
        Op::Alltoall => 0..size,
        _ => 0..0,
    };
    let condition = "gets one rank's offer for a later call before another's for this one".into();
    add(Fault::F10, algorithm != FirmwareAlgorithm::Eager && size > 2, &mut take_any_offer, condition);

    // The long message may be another call's, and the third node outside this communicator.
    let third_node = roster.seats().iter().any(|seat| seat.node > 1);
    let takes_long = |&rank: &Rank| {
        roster.seats()[rank].max_segment_size.min(roster.firmware().rx_buffer_size) > ONE_PACKET
    };
    let condition = format!(
        "hears from another node in the middle of an eager message of over {ONE_PACKET} bytes, which a \
         max_segment_size of {ONE_PACKET} rules out"
    );
    add(Fault::F19, rdma && third_node, &mut (0..size).filter(takes_long), condition);

    let mut set_aside = match call.op {
        Op::Barrier => 0..1,
        Op::Alltoall => 0..size,
        _ => 0..0,
    };
    let condition = "has to set aside more than 9 offers and dones while one rank is late".into();
    add(Fault::F20, size >= CROWD && !emulated, &mut set_aside, condition);

    let is_written_to = |&other: &Rank| match call.op {
        Op::Send => other == call.peer,
        Op::Recv => other == rank,
        Op::Bcast | Op::Scatter => other != call.root,
        Op::Reduce if algorithm == FirmwareAlgorithm::Tree => {
            let place = (other + size - call.root) % size;
            place.is_multiple_of(2) && place + 1 < size
        }
        Op::Gather | Op::Reduce => other == call.root,
        op => op != Op::Barrier,
    };
    let condition =
        "is upstream's emulator on a busy machine, which can read a buffer before it is written".into();
    let writes = emulated && rdma && algorithm != FirmwareAlgorithm::Eager;
    add(Fault::F22, writes, &mut (0..size).filter(is_written_to), condition);
    risks
}
