//! Rings that visit each host once, so that every network link carries the least it can.

use super::stage;
use crate::call::Op;
use crate::schedule::ring::Ring;
use crate::schedule::{Role, Round};

/// Each chunk, or for allreduce each stripe of one chunk per rank, makes all its hops in turn.
pub(super) fn fill(role: &Role<'_>, chunk: usize, index: usize, round: &mut Round) -> bool {
    let Role { size, count, input, output, .. } = *role;
    let sites = role.roster.sites();
    let own = sites.position[role.rank];
    let ring =
        Ring { previous: sites.order[(own + size - 1) % size], next: sites.order[(own + 1) % size], size };
    if role.call.op == Op::Allreduce {
        let hops = 2 * ring.hops();
        let stripe = stage(role, chunk.saturating_mul(size), index / hops, 0);
        return stripe.map(|stripe| ring.allreduce(role, round, index % hops, own, stripe)).is_some();
    }
    let Some((start, len)) = stage(role, chunk, index / ring.hops(), 0) else { return false };
    let (hop, input, output) = (index % ring.hops(), input.skip(start), output.skip(start));
    let at = |block: usize| sites.order[block] * count;
    if role.call.op == Op::ReduceScatter {
        ring.reduce(round, hop, (own, output), len, |block| (input.skip(at(block)), len));
    } else {
        ring.gather(round, hop, (own, input), |block| (output.skip(at(block)), len));
        if hop == 0 {
            round.copy(input, output.skip(at(own)), len);
        }
    }
    true
}
