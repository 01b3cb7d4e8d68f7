//! The one table that picks a method, by the call, its size and where the ranks are.

use super::{Method, TunedAlgorithm};
use crate::call::{Call, Op};
use crate::roster::Roster;

const K: usize = 1024;

/// What limits a communicator.
#[derive(Clone, Copy)]
enum Placement {
    /// Shared memory. A message is nearly free, and a step costs a cache miss or a task switch.
    Memory,
    /// Sockets on one host with more ranks than cores. The cost is the total of all system calls.
    Crowded,
    /// Sockets, with a core for each rank. The cost is the longest path.
    Network,
}

impl TunedAlgorithm {
    #[inline]
    pub(in crate::schedule) fn choose(roster: &Roster, call: &Call) -> Self {
        use Method::*;
        use Op::*;
        use Placement::*;

        let (size, sites, width) = (roster.size(), roster.sites(), call.types.wire.width());
        let placement = match (sites.one_host, roster.medium().shared_memory, sites.crowded) {
            (true, true, _) => Memory,
            (true, false, true) => Crowded,
            _ => Network,
        };
        // Bytes in one rank's block, and in a block for each rank.
        let bytes = call.count * width;
        let whole = bytes.saturating_mul(size);
        // A star hands a rank its own block back, which compression would have rounded.
        let star = size > 2 && !call.types.compressed();
        let flat = Tree { radix: size };

        let (method, chunk) = match (call.op, placement) {
            (Barrier, _) if size == 2 => (Exchange, K),
            (Barrier, Memory) if size <= 16 => (Exchange, K),
            (Barrier, Crowded) => (flat, K),
            (Barrier, _) => (Doubling, K),

            (Allreduce, Memory) if size == 2 || (size <= 16 && whole <= 16 * K) => (Exchange, 32 * K),
            (Allreduce, Memory) if whole <= 16 * K => (Doubling, 32 * K),
            (Allreduce, Memory) => (Direct, 32 * K),
            (Allreduce, _) if size == 2 => (Exchange, 256 * K),
            (Allreduce, Crowded) if bytes <= 128 * K => (flat, 256 * K),
            (Allreduce, Network) if bytes <= 64 * K => (Doubling, 256 * K),
            (Allreduce, Network) if bytes <= 16 * K * size => (Tree { radix: 2 }, 256 * K),
            (Allreduce, _) => (Ring, 256 * K),

            (Bcast | Reduce, Memory) => (flat, 32 * K),
            (Bcast | Reduce, Crowded) => (Tree { radix: 2 }, 256 * K),
            (Bcast | Reduce, Network) if bytes >= 128 * K * sites.count() => (Tree { radix: 1 }, 128 * K),
            (Bcast | Reduce, Network) => (Tree { radix: 2 }, 128 * K),

            (Allgather | ReduceScatter | Alltoall, Crowded) if star && whole <= 64 * K && size <= 32 => {
                (Star, K)
            }
            (Allgather, Crowded | Network) if whole <= 256 * K => (Doubling, K),
            (ReduceScatter, Network) if star && size > 8 && whole <= 16 * K => (Star, K),
            (Allgather | ReduceScatter, Network) if bytes >= 16 * K => (Ring, 256 * K),

            (_, Memory) => (Direct, 32 * K),
            _ => (Direct, 256 * K),
        };
        Self { method, chunk: chunk >> width.trailing_zeros() }
    }
}
