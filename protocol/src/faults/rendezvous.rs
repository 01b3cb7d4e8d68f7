//! The faults of rendezvous calls. A rank's *place* is its distance after the root.

use super::{Inquiry, Verdict};
use crate::Rank;
use crate::call::{Call, Op};
use crate::schedule::gather_fan_in;
use crate::settings::{CARD_EAGER_LIMIT, Fault};

impl Inquiry<'_> {
    pub(super) fn rendezvous(&self, tree: bool) -> Verdict {
        let (Self { roster, size, .. }, Call { op, peer, root, count, types, .. }) = (*self, self.call);
        let (bytes, limit) = (count * types.full().width(), roster.firmware().max_eager_bytes);
        let unsupported = op == Op::Alltoall && (types.compressed() || self.call.streamed);
        self.refuse(Fault::U2, unsupported, 0..size, "use plain buffers, and convert with copy", || {
            "has no alltoall with compression or streams".into()
        })?;
        // Two CPU ranks carry a rendezvous over any link.
        let involved = (0..size).filter(|&rank| op.is_collective() || rank == peer || rank == self.rank);
        let advice = match op {
            Op::Barrier => "use RDMA, or an allgather of one element",
            Op::Alltoall => "use RDMA, or a scatter from each rank",
            _ if roster.medium().cards && bytes <= CARD_EAGER_LIMIT => {
                "set max_eager_bytes = 32768 or leave it out: that is a card's limit, whatever its host \
                 passes to initialize()"
            }
            _ if roster.medium().cards => {
                "make several smaller calls: a card's limit is 32768, whatever its host passes to initialize()"
            }
            _ => "raise max_eager_bytes here and on the FPGA hosts",
        };
        self.refuse(Fault::U1, !roster.medium().rdma, involved.clone(), advice, || {
            let cause = match op {
                Op::Barrier | Op::Alltoall => format!("every {op} is"),
                _ => format!("{bytes} bytes are over max_eager_bytes ({limit}) and so"),
            };
            format!("would hang, since {cause} a rendezvous, which only RDMA carries")
        })?;
        if op != Op::Barrier {
            self.whole_words(bytes, involved)?;
        }
        let reduce = if tree { Self::tree_reduce } else { Self::flat_reduce };
        match op {
            Op::Gather => self.gather(),
            Op::Reduce => reduce(self, root, bytes),
            Op::Allreduce => reduce(self, 0, bytes),
            Op::ReduceScatter => reduce(self, 0, bytes * size),
            _ => Ok(()),
        }
    }

    /// The root's bursts of offers skip the root only if they start there, and know no last rank.
    fn gather(&self) -> Verdict {
        let (size, root, fan_in) = (self.size, self.call.root, gather_fan_in(self.roster, &self.call));
        let (any_root, hangs) =
            (fan_in == 0 || fan_in >= size, fan_in == 0 || (fan_in < size && (1..fan_in).contains(&root)));
        let astray = any_root || hangs || (root == size - 2 && (2..=root).contains(&fan_in));
        let advice = if any_root {
            "make the root a CPU rank"
        } else {
            "use the first or last rank, or a CPU rank, as root"
        };
        self.refuse(Fault::F3, astray, [root], advice, || match hangs {
            true => "would hang as root, with a rank left out of its offers".into(),
            false => "would send an offer too many as root, which corrupts a later call".into(),
        })
    }

    fn flat_reduce(&self, root: Rank, bytes: usize) -> Verdict {
        // The root's own slot is unused, and it is the last one only for the last rank.
        self.spare_buffer(bytes * if root == self.size - 1 { self.size - 1 } else { self.size }, [root])
    }

    fn tree_reduce(&self, root: Rank, bytes: usize) -> Verdict {
        let (size, in_host_memory) = (self.size, self.roster.firmware().host_buffers);
        let at = |place: usize| (root + place) % size;
        let exposed =
            |&place: &usize| place.is_multiple_of(4) || self.roster.is_fpga(at(place & (place - 1)));
        let advice = "keep the FPGAs' buffers in device memory, or the call small enough for a flat reduce";
        self.refuse(Fault::F18, in_host_memory, (0..size).filter(exposed).map(at), advice, || {
            "would take a spare buffer of a tree reduce to be in host memory".into()
        })?;
        // One arrangement avoids all three, so that following the advice does not meet the next.
        let advice = "put CPU ranks at the root and at every fourth place after it";
        self.refuse(Fault::F4, size.is_power_of_two(), [root], advice, || {
            format!("would never write its output as the root of a tree of {size} ranks")
        })?;
        self.refuse(Fault::F5, !in_host_memory, (4..size).step_by(4).map(at), advice, || {
            "would read an operand of a tree reduce from host memory".into()
        })?;
        self.spare_buffer(bytes, (0..size - 1).step_by(2).map(at))?;
        self.refuse(Fault::F21, true, (0..size.saturating_sub(4)).step_by(8).map(at), advice, || {
            "would offer a buffer that holds its running result, which a fast rank can overwrite".into()
        })
    }

    fn spare_buffer(&self, needed: usize, ranks: impl IntoIterator<Item = Rank>) -> Verdict {
        let room = self.roster.firmware().max_rendezvous_bytes;
        self.refuse(
            Fault::F6,
            needed > room,
            ranks,
            "raise max_rendezvous_bytes here and on the FPGA hosts",
            || format!("would put {needed} bytes in a spare buffer of {room}"),
        )
    }
}
