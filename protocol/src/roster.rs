//! What every rank of a communicator knows about it, and all that a schedule may depend on.

use crate::call::{ANY_SOURCE, Call, InvalidCall, Op};
use crate::group::Channel;
use crate::header::WORD;
use crate::settings::{Family, Firmware, RankKind};
use crate::{Node, Rank};

/// The largest payload of one message in the `tuned` family.
pub(crate) const TUNED_SEGMENT: usize = 1 << 30;

/// An FPGA cuts a message into datagrams of this many bytes (D3).
const DATAGRAM: usize = 4096;

/// More than any block that fits an address space, and few enough to multiply by the ranks.
const MAX_BYTES: usize = 1 << 47;

/// One rank of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    /// Its place in the cluster.
    pub node: Node,
    /// Whether it is an FPGA.
    pub kind: RankKind,
    /// The largest eager payload that it is sent (E3).
    pub max_segment_size: usize,
    /// Ranks with the same number are on the same host.
    pub host: usize,
    /// Whether its host runs more ranks than it has cores for.
    pub crowded: bool,
    /// On such a host, the core that it is pinned to, if it is.
    pub core: Option<usize>,
}

/// What the links can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Medium {
    /// Links to FPGAs carry rendezvous, as only RDMA does (U1).
    pub rdma: bool,
    /// They are Coyote's dialect of RoCE, which carries only whole groups of 4 bytes (F23).
    pub coyote: bool,
    /// Ranks on one host talk through shared memory.
    pub shared_memory: bool,
    /// The FPGAs are cards, whose drivers differ from the emulator's (V1).
    pub cards: bool,
    /// An FPGA's messages come as datagrams that may change places (U4).
    pub reorders: bool,
}

impl Medium {
    /// The longest payload that is safe to take from an FPGA (U4).
    ///
    /// Only a message's first datagram has a header. With one word more than this, the second and
    /// third are both full, and nothing shows their order.
    pub fn max_fpga_payload(self) -> usize {
        if self.reorders { 3 * DATAGRAM - 2 * WORD } else { usize::MAX }
    }
}

/// A communicator's ranks and settings. It is the same on each of them.
#[derive(Clone, Debug)]
pub struct Roster {
    seats: Vec<Seat>,
    firmware: Firmware,
    family: Family,
    /// What two CPU ranks use for sends and receives, whoever else is in the communicator.
    pair_family: Family,
    medium: Medium,
    has_fpga: bool,
    sites: Sites,
}

/// The ranks grouped by host, for schedules that cross the network as little as they can.
///
/// If all share one host, ranks that are pinned to one core are a site, since they share its cache
/// and cannot run at once. Otherwise each rank is a site of its own.
#[derive(Clone, Debug)]
pub(crate) struct Sites {
    /// The ranks, site after site.
    pub order: Vec<Rank>,
    /// Where each rank is in `order`.
    pub position: Vec<usize>,
    /// Where each site starts in `order`, and then its length.
    pub starts: Vec<usize>,
    /// Each rank's site.
    pub site: Vec<usize>,
    pub one_host: bool,
    pub crowded: bool,
}

impl Roster {
    /// A roster of `seats` in rank order. `family` applies wherever no FPGA takes part.
    pub fn new(seats: Vec<Seat>, firmware: Firmware, family: Family, medium: Medium) -> Self {
        let has_fpga = seats.iter().any(|seat| seat.kind == RankKind::Fpga);
        let (pair_family, family) = (family, if has_fpga { Family::Firmware } else { family });
        Self { sites: Sites::new(&seats), seats, firmware, family, pair_family, medium, has_fpga }
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.seats.len()
    }

    /// The ranks, in order.
    #[inline]
    pub fn seats(&self) -> &[Seat] {
        &self.seats
    }

    /// The FPGAs' settings.
    #[inline]
    pub fn firmware(&self) -> &Firmware {
        &self.firmware
    }

    /// Replaces the FPGAs' settings, and each rank's `max_segment_size`.
    pub fn set_firmware(&mut self, firmware: &Firmware, max_segment_sizes: &[usize]) {
        self.firmware.clone_from(firmware);
        self.seats.iter_mut().zip(max_segment_sizes).for_each(|(seat, &size)| seat.max_segment_size = size);
    }

    /// The schedules in use.
    #[inline]
    pub fn family(&self) -> Family {
        self.family
    }

    /// What the links can do.
    #[inline]
    pub fn medium(&self) -> Medium {
        self.medium
    }

    /// Whether every link is shared memory.
    #[inline]
    pub(crate) fn in_memory(&self) -> bool {
        self.medium.shared_memory && self.sites.one_host
    }

    /// Whether any rank is an FPGA.
    #[inline]
    pub fn has_fpga(&self) -> bool {
        self.has_fpga
    }

    /// Whether `rank` is an FPGA.
    #[inline]
    pub fn is_fpga(&self, rank: Rank) -> bool {
        self.seats[rank].kind == RankKind::Fpga
    }

    /// The channel on which `rank` makes `call`.
    #[inline]
    pub fn channel(&self, rank: Rank, call: &Call) -> Channel {
        match call.op {
            Op::Send | Op::Recv if self.matches(rank, call.peer) => Channel::Matched,
            op if op.is_collective() && (self.family == Family::Tuned || !call.has_firmware_schedule()) => {
                Channel::Collective
            }
            _ => Channel::Firmware,
        }
    }

    /// Whether receives between `rank` and `peer`, which may be any source, match as in MPI (X7).
    #[inline]
    pub fn matches(&self, rank: Rank, peer: Rank) -> bool {
        let cpus = || peer != ANY_SOURCE && !self.is_fpga(rank) && !self.is_fpga(peer);
        self.pair_family == Family::Tuned && (!self.has_fpga || cpus())
    }

    /// The bytes after which a transfer of `len` bytes from `from` to `to` is cut (E3).
    ///
    /// An FPGA moves whole words, so a CPU rank cuts at a word for it (F8).
    #[inline]
    pub fn segment(&self, from: Rank, to: Rank, len: usize) -> usize {
        let limit = self.seats[to].max_segment_size;
        match self.family {
            Family::Tuned => TUNED_SEGMENT,
            _ if len > limit && limit > WORD && self.is_fpga(to) && !self.is_fpga(from) => {
                limit / WORD * WORD
            }
            _ => limit,
        }
    }

    /// Checks that `call` makes sense here, whatever the firmware's faults.
    #[inline]
    pub fn validate(&self, call: &Call) -> Result<(), InvalidCall> {
        call.validate(self.size())?;
        let bytes = match call.op {
            _ if self.family == Family::Tuned || !call.has_firmware_schedule() => MAX_BYTES,
            Op::Recv if call.is_open() && !self.has_fpga => return Err(InvalidCall::Open),
            Op::Send | Op::Recv if self.matches(call.peer, call.peer) => MAX_BYTES,
            Op::Copy | Op::Combine | Op::Nop => MAX_BYTES,
            // The firmware counts a call's bytes, and a header a write's, in 32 bits.
            Op::ReduceScatter => u32::MAX as usize / self.size(),
            _ => u32::MAX as usize,
        };
        let limit = bytes >> call.types.full().width().trailing_zeros();
        if call.count > limit {
            return Err(InvalidCall::TooLarge { count: call.count, limit });
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn sites(&self) -> &Sites {
        &self.sites
    }
}

impl Sites {
    fn new(seats: &[Seat]) -> Self {
        let one_host = seats.iter().all(|seat| seat.host == seats[0].host);
        let by_core = seats.iter().all(|seat| seat.core.is_some())
            && seats.iter().any(|seat| seat.core != seats[0].core);
        let key = |rank: Rank| match one_host {
            true => seats[rank].core.filter(|_| by_core).unwrap_or(rank),
            false => seats[rank].host,
        };
        let mut order: Vec<Rank> = (0..seats.len()).collect();
        order.sort_by_key(|&rank| key(rank));
        let (mut position, mut site, mut starts) = (order.clone(), order.clone(), Vec::new());
        for (at, &rank) in order.iter().enumerate() {
            if at == 0 || key(order[at - 1]) != key(rank) {
                starts.push(at);
            }
            (position[rank], site[rank]) = (at, starts.len() - 1);
        }
        starts.push(order.len());
        Self { order, position, starts, site, one_host, crowded: seats.iter().any(|seat| seat.crowded) }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.starts.len() - 1
    }

    #[inline]
    pub fn ranks(&self, site: usize) -> &[Rank] {
        &self.order[self.starts[site]..self.starts[site + 1]]
    }
}
