//! Refusing the calls that would hang an FPGA or make it return wrong data (`spec/faults.md`).
//!
//! The decision depends only on the roster and the call, so all CPU ranks reach the same one. The
//! FPGAs are taken to make the same call, with the same types.

mod eager;
mod receives;
mod rendezvous;
mod risks;

use std::fmt;

pub use receives::{Receive, receives};
pub use risks::{Risk, risks};

use crate::Rank;
use crate::call::{Call, Op};
use crate::element::{DType, Function};
use crate::roster::Roster;
use crate::schedule::{Algorithm, FirmwareAlgorithm};
use crate::settings::Fault;

/// An FPGA stops when the queue of F7 holds this many unread entries.
pub const F7_SLOTS: usize = 16;

/// The two ways out of U4.
pub(crate) const DATAGRAM_ORDER_ADVICE: &str = "give CPU ranks a max_segment_size of at most 12160, here and \
    on the FPGA hosts, or set ordered_network = true if the network never reorders datagrams";

/// Why a call is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The fault.
    pub fault: Fault,
    /// The FPGA that would have it, within the communicator.
    pub rank: Rank,
    /// What that FPGA would do.
    pub effect: String,
    /// How to avoid it, other than by changing the count.
    pub advice: &'static str,
    /// The nearest count at which the same call is safe.
    pub safe_count: Option<usize>,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "firmware fault {}: FPGA rank {} {}. ", self.fault, self.rank, self.effect)?;
        match self.safe_count {
            Some(count) => write!(f, "The nearest safe count is {count}; or {}", self.advice),
            None => write!(f, "To avoid it, {}", self.advice),
        }
    }
}

impl std::error::Error for Refusal {}

/// Refuses `call`, as made by `rank`, if it would lead an FPGA into a fault. The call must be valid.
#[inline]
pub fn check(roster: &Roster, rank: Rank, call: &Call) -> Result<(), Box<Refusal>> {
    if !roster.has_fpga() {
        return Ok(());
    }
    check_support(roster, call)?;
    Inquiry::new(roster, rank, *call).run().map_err(|mut refusal| {
        refusal.safe_count = nearest_safe_count(roster, rank, call);
        refusal
    })
}

/// Refuses `what`, which the firmware lacks, if one of `ranks` is an FPGA (U3).
pub fn unsupported(
    roster: &Roster,
    mut ranks: impl Iterator<Item = Rank>,
    what: impl fmt::Display,
) -> Result<(), Box<Refusal>> {
    let Some(rank) = ranks.find(|&rank| roster.is_fpga(rank)) else { return Ok(()) };
    let advice = "use only what the firmware has, or a communicator of CPU ranks";
    Err(Box::new(Refusal {
        fault: Fault::U3,
        rank,
        effect: format!("has no {what}"),
        advice,
        safe_count: None,
    }))
}

/// Refuses the communicator `new` if an FPGA in it could take its messages for those of `other`.
///
/// An FPGA knows a message's communicator only by the sender's rank number (F11).
pub fn check_overlap(new: &Roster, other: &Roster) -> Result<(), Box<Refusal>> {
    if new.firmware().fixed_faults.contains(&Fault::F11) {
        return Ok(());
    }
    for rank in (0..new.size()).filter(|&rank| new.is_fpga(rank)) {
        let Some(alias) = other.seats().iter().position(|seat| seat.node == new.seats()[rank].node) else {
            continue;
        };
        if let Some(number) =
            (0..new.size().min(other.size())).find(|&number| number != rank && number != alias)
        {
            return Err(Box::new(Refusal {
                fault: Fault::F11,
                rank,
                effect: format!(
                    "would hear from a rank {number} in two communicators, and could swap their messages"
                ),
                advice: "keep the calls on the two apart in time, and state that when creating this one",
                safe_count: None,
            }));
        }
    }
    Ok(())
}

fn check_support(roster: &Roster, call: &Call) -> Verdict {
    // Where messages do not match as in MPI, that is for the sake of the communicator's FPGAs.
    let everyone = call.op.is_collective() || (call.is_open() && !roster.matches(call.peer, call.peer));
    let involved =
        (0..roster.size()).filter(|&rank| everyone || (call.op.is_point_to_point() && rank == call.peer));
    if call.is_open() {
        unsupported(roster, involved, "receive from any source or of an unknown count")
    } else if call.op.reduces() && !Function::FIRMWARE.contains(&call.function) {
        unsupported(roster, involved, format_args!("function `{}`", call.function))
    } else if !call.has_firmware_schedule() {
        unsupported(roster, involved, call.op)
    } else if call.op != Op::Barrier && !DType::FIRMWARE.contains(&call.types.wire) {
        unsupported(roster, involved, format_args!("type {}", call.types.wire))
    } else {
        Ok(())
    }
}

fn nearest_safe_count(roster: &Roster, rank: Rank, call: &Call) -> Option<usize> {
    let safe = |&count: &usize| {
        let call = Call { count, ..*call };
        count > 0 && roster.validate(&call).is_ok() && Inquiry::new(roster, rank, call).run().is_ok()
    };
    // F1 spares every multiple of the size. The other faults start at a limit, which bisection
    // finds, and those of eager calls end where rendezvous begins.
    let mut near = (1..=roster.size()).flat_map(|away| [call.count.saturating_sub(away), call.count + away]);
    near.find(safe).or_else(|| {
        let stride = if call.op == Op::Allreduce { roster.size() } else { 1 };
        let (mut low, mut high) = (0, call.count.div_ceil(stride));
        while high - low > 1 {
            let middle = low.midpoint(high);
            if safe(&(middle * stride)) { low = middle } else { high = middle }
        }
        let below = (low * stride..high * stride).rev().find(safe);
        let rendezvous = Some(roster.firmware().max_eager_bytes / call.types.full().width() + 1).filter(safe);
        below.into_iter().chain(rendezvous).min_by_key(|count| count.abs_diff(call.count))
    })
}

type Verdict = Result<(), Box<Refusal>>;

/// One call, as the rules see it.
#[derive(Clone, Copy)]
struct Inquiry<'a> {
    roster: &'a Roster,
    rank: Rank,
    call: Call,
    size: usize,
    algorithm: Algorithm,
}

impl<'a> Inquiry<'a> {
    fn new(roster: &'a Roster, rank: Rank, call: Call) -> Self {
        Self { roster, rank, call, size: roster.size(), algorithm: Algorithm::choose(roster, rank, &call) }
    }

    fn run(&self) -> Verdict {
        match self.algorithm {
            Algorithm::Firmware(FirmwareAlgorithm::Eager) => self.eager(),
            Algorithm::Firmware(algorithm) => self.rendezvous(algorithm == FirmwareAlgorithm::Tree),
            _ => Ok(()),
        }
    }

    /// Refuses a payload of `bytes` that Coyote could not carry between one of `ranks` and a CPU rank.
    fn whole_words(&self, bytes: usize, ranks: impl IntoIterator<Item = Rank>) -> Verdict {
        let ragged = self.roster.medium().coyote && !bytes.is_multiple_of(4);
        self.refuse(Fault::F23, ragged, ranks, "put an even count of f16 in every message", || {
            "would mangle a packet that is no multiple of 4 bytes".into()
        })
    }

    /// Refuses if `applies`, the firmware has `fault`, and one of `ranks` is an FPGA.
    fn refuse(
        &self,
        fault: Fault,
        applies: bool,
        ranks: impl IntoIterator<Item = Rank>,
        advice: &'static str,
        effect: impl FnOnce() -> String,
    ) -> Verdict {
        match self.victim(fault, applies, ranks) {
            Some(rank) => Err(Box::new(Refusal { fault, rank, effect: effect(), advice, safe_count: None })),
            None => Ok(()),
        }
    }

    /// The first FPGA among `ranks`, if `applies` and the firmware has `fault`.
    fn victim(&self, fault: Fault, applies: bool, ranks: impl IntoIterator<Item = Rank>) -> Option<Rank> {
        if !applies || self.roster.firmware().fixed_faults.contains(&fault) {
            return None;
        }
        ranks.into_iter().find(|&rank| self.roster.is_fpga(rank))
    }
}
