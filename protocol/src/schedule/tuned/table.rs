//! The one table that picks a method, by the call, its size and where the ranks are.

use super::{Method, TunedAlgorithm};
use crate::call::{Call, Op};
use crate::element::Function;
use crate::roster::Roster;

const K: usize = 1024;
const M: usize = K * K;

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
        // Some ranks share a host, or on one host a core, so that two levels pay.
        let grouped = sites.count() < size;
        let (flat, chain) = (Tree { radix: size }, Tree { radix: 1 });

        let (method, chunk) = match (call.op, placement) {
            (Scan | Exscan, Memory) if size == 2 || bytes >= 16 * K * size => (chain, 64 * K),
            (Scan | Exscan, Memory) if size <= 8 && bytes <= 4 * K => (Exchange, 64 * K),
            (Scan | Exscan, Network) if size == 2 || bytes >= 64 * K * size => (chain, 256 * K),
            (Scan | Exscan, Crowded) => (chain, 256 * K),
            (Scan | Exscan, _) => (Doubling, 64 * K),

            (Allreduce, _) if call.function == Function::Ordered && whole <= 16 * K => (Exchange, 64 * K),
            (Reduce | Allreduce | ReduceScatter, _) if call.function == Function::Ordered => (Direct, 64 * K),

            (Barrier, _) if size == 2 => (Exchange, K),
            (Barrier, Memory) if size <= 8 && !grouped => (Exchange, K),
            (Barrier, Crowded) if !grouped => (flat, K),
            (Barrier, _) => (Doubling, K),

            (Allreduce, Memory) if size == 2 && bytes <= 4 * M => (Exchange, 64 * K),
            (Allreduce, Memory) if grouped && bytes <= 128 * K => (Doubling, 64 * K),
            (Allreduce, Memory) if size <= 8 && whole <= 16 * K => (Exchange, 64 * K),
            (Allreduce, Memory) if bytes <= 2 * K => (Doubling, 64 * K),
            (Allreduce, Memory) => (Direct, 64 * K),
            (Allreduce, _) if size == 2 => (Exchange, 512 * K),
            (Allreduce, Crowded) if !grouped && bytes <= 128 * K => (flat, 256 * K),
            (Allreduce, Crowded) if grouped && bytes <= 512 * K => (Doubling, 512 * K),
            (Allreduce, _) if bytes <= 64 * K => (Doubling, 256 * K),
            (Allreduce, Network) if bytes <= 16 * K * size => (Tree { radix: 2 }, 256 * K),
            (Allreduce, _) => (Ring, M),

            (Bcast, Memory) if size == 2 && bytes <= 128 * K => (flat, 32 * K),
            (Bcast | Reduce, Memory) => (flat, 64 * K),
            (Bcast | Reduce, Network) if sites.count() > 2 && bytes >= 128 * K * sites.count() => {
                (chain, 128 * K)
            }
            (Bcast, _) if size == 2 => (flat, M),
            (Bcast | Reduce, _) => (Tree { radix: 2 }, 256 * K),

            (Allgather, Memory) if star && grouped && whole <= 16 * K => (Star, K),
            (Alltoall, Memory) if star && grouped && whole <= 4 * K && size <= 32 => (Star, K),
            (ReduceScatter, Memory) if grouped && whole <= 8 * K * size.min(16) => (Doubling, K),
            (Allgather, Crowded) if star && whole <= 256 * K => (Star, K),
            (Alltoall, Crowded) if star && bytes <= 8 * K && size <= 16 => (Star, K),
            (ReduceScatter, Crowded) if !grouped && size > 2 && whole <= 64 * K => (Star, K),
            (Allgather, Network) if star && grouped && whole <= 64 * K => (Star, K),
            (Allgather, Crowded | Network) if whole <= 256 * K => (Doubling, K),
            (ReduceScatter, Crowded) if grouped && whole <= 128 * K => (Doubling, K),
            (ReduceScatter, Crowded | Network) if size > 2 && whole <= 16 * K => (Doubling, K),
            (Allgather | ReduceScatter, Crowded | Network) if size > 2 && bytes >= 128 * K => (Ring, M),

            (Send | Recv, Memory) if bytes <= 128 * K => (Direct, 32 * K),
            (_, Memory) => (Direct, 64 * K),
            _ => (Direct, M),
        };
        Self { method, chunk: chunk >> width.trailing_zeros() }
    }
}
