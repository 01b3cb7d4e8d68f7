//! Communicators: what they are, and making one from another.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::time::Duration;

use accl_peer::{Communicator, Family, RankKind, SubsetOptions};

use crate::argument::{answer, array, create, number, required};
use crate::cluster::accl_cluster;
use crate::error::{Result, accl_error, free, guard, invalid};

/// The schedules that the cluster file names.
pub const ACCL_SCHEDULE_DEFAULT: c_int = 0;
/// The messages that an FPGA would send. A communicator with an FPGA always uses these.
pub const ACCL_SCHEDULE_FIRMWARE: c_int = 1;
/// The fastest schedules for CPU ranks.
pub const ACCL_SCHEDULE_TUNED: c_int = 2;
/// In `accl_comm_split`, the colour of a rank that joins nothing.
pub const ACCL_NO_COLOUR: c_int = -1;

/// A set of ranks that make calls together. Any thread may use it.
pub struct accl_comm(pub(crate) Communicator);

/// One rank of a communicator.
#[repr(C)]
pub struct accl_member {
    /// Its rank in the world communicator.
    pub world_rank: c_int,
    /// Whether it is an FPGA.
    pub fpga: bool,
}

/// This rank.
#[unsafe(no_mangle)]
pub extern "C" fn accl_comm_rank(
    comm: Option<&accl_comm>,
    rank: Option<&mut MaybeUninit<c_int>>,
) -> accl_error {
    answer(rank, || Ok(communicator(comm)?.rank() as c_int))
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub extern "C" fn accl_comm_size(
    comm: Option<&accl_comm>,
    size: Option<&mut MaybeUninit<c_int>>,
) -> accl_error {
    answer(size, || Ok(communicator(comm)?.size() as c_int))
}

/// Who `rank` is.
#[unsafe(no_mangle)]
pub extern "C" fn accl_comm_member(
    comm: Option<&accl_comm>,
    rank: c_int,
    member: Option<&mut MaybeUninit<accl_member>>,
) -> accl_error {
    answer(member, || {
        let found = communicator(comm)?.members().nth(number(rank, "rank")?);
        let (node, kind) = found.ok_or_else(|| invalid(format_args!("there is no rank {rank}")))?;
        Ok(accl_member { world_rank: node as c_int, fpga: kind == RankKind::Fpga })
    })
}

/// The schedules in use: `ACCL_SCHEDULE_FIRMWARE` or `ACCL_SCHEDULE_TUNED`.
#[unsafe(no_mangle)]
pub extern "C" fn accl_comm_schedule(
    comm: Option<&accl_comm>,
    schedule: Option<&mut MaybeUninit<c_int>>,
) -> accl_error {
    answer(schedule, || match communicator(comm)?.family() {
        Family::Firmware => Ok(ACCL_SCHEDULE_FIRMWARE),
        Family::Tuned => Ok(ACCL_SCHEDULE_TUNED),
    })
}

/// A copy of the cluster that this rank joined.
#[unsafe(no_mangle)]
pub extern "C" fn accl_comm_cluster(
    comm: Option<&accl_comm>,
    cluster: Option<&mut MaybeUninit<*mut accl_cluster>>,
) -> accl_error {
    create(cluster, || Ok(accl_cluster(communicator(comm)?.cluster().clone())))
}

/// Sets the deadline of this rank's calls, on every communicator.
#[unsafe(no_mangle)]
pub extern "C" fn accl_set_timeout(comm: Option<&accl_comm>, timeout_ms: u64) -> accl_error {
    guard(|| communicator(comm).map(|comm| comm.set_timeout(Duration::from_millis(timeout_ms))))
}

/// The communicator of `ranks`, numbered in that order. Only they call it, and it sends nothing.
/// `schedule` is an `ACCL_SCHEDULE_` value. `kept_apart` states that its calls never overlap in time
/// with those on another communicator that shares an FPGA with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_comm_subset(
    comm: Option<&accl_comm>,
    ranks: *const c_int,
    count: usize,
    schedule: c_int,
    kept_apart: bool,
    subset: Option<&mut MaybeUninit<*mut accl_comm>>,
) -> accl_error {
    create(subset, || {
        // SAFETY: the header asks for an array of `count` ranks.
        let ranks = unsafe { array(ranks, count, "ranks") }?;
        let ranks = ranks.iter().map(|&rank| number(rank, "rank")).collect::<Result<Vec<_>>>()?;
        let mut options = SubsetOptions::default();
        options.kept_apart = kept_apart;
        options.schedule = match schedule {
            ACCL_SCHEDULE_DEFAULT => None,
            ACCL_SCHEDULE_FIRMWARE => Some(Family::Firmware),
            ACCL_SCHEDULE_TUNED => Some(Family::Tuned),
            _ => return Err(invalid(format_args!("there is no schedule {schedule}"))),
        };
        Ok(accl_comm(communicator(comm)?.subset_with(&ranks, options)?))
    })
}

/// Divides the ranks by `colour` and orders them by `key`. It is a collective, for CPU ranks only.
/// With `ACCL_NO_COLOUR`, `part` is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn accl_comm_split(
    comm: Option<&accl_comm>,
    colour: c_int,
    key: i64,
    part: Option<&mut MaybeUninit<*mut accl_comm>>,
) -> accl_error {
    create(part, || {
        let colour = (colour != ACCL_NO_COLOUR).then(|| number(colour, "colour")).transpose()?;
        Ok(communicator(comm)?.split(colour, key)?.map(accl_comm))
    })
}

/// A communicator of the same ranks, whose messages never mix with this one's. Every rank calls it.
#[unsafe(no_mangle)]
pub extern "C" fn accl_comm_duplicate(
    comm: Option<&accl_comm>,
    duplicate: Option<&mut MaybeUninit<*mut accl_comm>>,
) -> accl_error {
    create(duplicate, || Ok(accl_comm(communicator(comm)?.duplicate()?)))
}

/// Frees a communicator. The rank closes with the last of its communicators and requests.
#[unsafe(no_mangle)]
pub extern "C" fn accl_comm_free(comm: Option<Box<accl_comm>>) {
    free(comm);
}

#[inline]
pub(crate) fn communicator(comm: Option<&accl_comm>) -> Result<&Communicator> {
    Ok(&required(comm, "comm")?.0)
}
