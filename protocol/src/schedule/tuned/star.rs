//! Small calls through rank 0: two messages for each other rank, where a direct call needs one for
//! each pair. Nothing is cut into chunks.

use super::tree::{Shape, Tree};
use crate::call::Op;
use crate::schedule::{Landing, Place, Role, Round};

pub(super) fn fill(role: &Role<'_>, round: &mut Round) -> bool {
    let Role { size, root, count, input, output, .. } = *role;
    let whole = size * count;
    let tree = Tree::new(role, Shape::Nomial(size));
    match (role.call.op, role.is_root()) {
        (Op::Allgather, true) => {
            round.copy(input, output, count);
            role.others()
                .for_each(|from| _ = round.recv(from, Landing::store(output.skip(from * count)), count));
        }
        (Op::Allgather, false) => _ = round.send(root, input, count),
        (Op::ReduceScatter, _) => _ = tree.up(input, Place::scratch(0), whole, round),
        (_, true) => {
            round.copy(input, Place::scratch(0), whole);
            role.others()
                .for_each(|from| _ = round.recv(from, Landing::store(Place::scratch(from * whole)), whole));
        }
        (_, false) => _ = round.send(root, input, whole),
    }
    round.fence();
    match (role.call.op, role.is_root()) {
        (Op::Allgather, _) => tree.down(output, whole, round),
        (Op::ReduceScatter, true) => {
            role.others().for_each(|to| _ = round.send(to, Place::scratch(to * count), count));
            round.copy(Place::scratch(0), output, count);
        }
        (Op::ReduceScatter, false) => _ = round.recv(root, Landing::store(output), count),
        (_, true) => {
            for to in (0..size).rev() {
                let column = if to == root { output } else { Place::scratch((size + to) * whole) };
                for from in 0..size {
                    round.copy(Place::scratch(from * whole + to * count), column.skip(from * count), count);
                }
            }
            round.fence();
            role.others().for_each(|to| _ = round.send(to, Place::scratch((size + to) * whole), whole));
        }
        (_, false) => _ = round.recv(root, Landing::store(output), whole),
    }
    true
}
