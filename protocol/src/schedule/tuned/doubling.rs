//! Recursive doubling: as many exchanges as the logarithm of the number of ranks.

use super::stage;
use super::tree::{Shape, Tree};
use crate::call::Op;
use crate::schedule::{Landing, Place, Role, Round};

pub(super) fn fill(role: &Role<'_>, chunk: usize, index: usize, round: &mut Round) -> bool {
    match role.call.op {
        Op::Allgather => return allgather(role, index, round),
        Op::ReduceScatter if index == 0 => {
            // It is small, so it costs little for every rank to get every block.
            allreduce(role, role.input, Place::scratch(0), role.size * role.count, round);
            round.fence();
            round.copy(Place::scratch(role.rank * role.count), role.output, role.count);
        }
        Op::ReduceScatter => return false,
        _ => {
            let Some((start, len)) = stage(role, chunk, index, 0) else { return false };
            allreduce(role, role.input.skip(start), role.output.skip(start), len, round);
        }
    }
    true
}

#[inline]
fn allreduce(role: &Role<'_>, input: Place, output: Place, len: usize, round: &mut Round) {
    // Only a power of two of the leaders exchange; every other rank reports to one of them.
    let tops = 1 << role.roster.sites().count().ilog2();
    let tree = Tree::new(role, Shape::Forest(tops));
    let mut partial = tree.up(input, output, len, round);
    if tree.parent().is_none() {
        for other in (0..tops.ilog2()).map(|level| tree.depth ^ (1 << level)) {
            round.fence();
            let sent = round.send(tree.leader(other), partial, len);
            let landing = Landing { received_first: other < tree.depth, ..Landing::reduce(partial, output) };
            round.after(sent).recv(tree.leader(other), landing, len);
            partial = output;
        }
    }
    round.fence();
    tree.down(output, len, round);
}

/// Bruck's allgather. A rank that holds the d blocks from its own onwards gives them to the rank d
/// before it, and takes the next d from the rank d after it.
fn allgather(role: &Role<'_>, index: usize, round: &mut Round) -> bool {
    let Role { rank, size, count, .. } = *role;
    let distance = 1 << index;
    if distance >= size {
        return false;
    }
    // Blocks that wrap past the last rank go as two messages.
    let runs = |first: usize| {
        let blocks = distance.min(size - distance);
        let straight = blocks.min(size - first);
        [(role.output.skip(first * count), straight * count), (role.output, (blocks - straight) * count)]
    };
    let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
    if index == 0 {
        round.lend(to, role.input, count);
        round.copy(role.input, role.output.skip(rank * count), count);
    } else {
        runs(rank).into_iter().for_each(|(place, len)| _ = round.lend(to, place, len));
    }
    runs(from).into_iter().for_each(|(place, len)| _ = round.recv(from, Landing::store(place), len));
    true
}
