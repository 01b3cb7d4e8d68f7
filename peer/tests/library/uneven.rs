//! Calls whose blocks differ in length.

use accl_peer::ErrorKind::{Invalid, Mismatch};
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind::Shm;
use accl_peer::{Communicator, Family, Layout};

use crate::rig::*;

#[test]
fn every_uneven_call() {
    let others = [(1, Family::Tuned), (2, Family::Tuned), (4, Family::Firmware), (5, Family::Tuned)];
    run(each_transport(3).chain(others.map(|(size, family)| cluster(size, Shm, family))), |world| {
        for (turn, scale) in [0, 1, 1, 1, 7, 30_011].into_iter().enumerate() {
            for request in [false, true] {
                every_call(&world, request, turn, scale);
            }
        }
    });
}

#[test]
fn blocks_of_an_input_may_overlap() {
    run([cluster(3, Shm, Family::Tuned)], |world| {
        let (me, mut window) = (world.rank(), [0; 2]);
        world.scatterv([0, 1, 2, 3], &mut window, Layout::placed([(0, 2), (1, 2), (2, 2)]), 1).unwrap();
        assert_eq!(window, [me as i32, me as i32 + 1]);
    });
}

#[test]
fn a_bad_layout_is_invalid_and_poisons_nothing() {
    run([cluster(2, Shm, Family::Tuned)], |world| {
        let (me, mut all) = (world.rank(), [0; 4]);
        let mut bad =
            |layout: Layout, words| fails(world.allgatherv([1, 2], &mut all, layout), Invalid, &[words]);
        bad(Layout::packed(&[2]), "the layout of the output has 1 blocks, for 2 ranks");
        bad(Layout::packed(&[2, 3]), "needs 5 elements, but the buffer holds 4");
        bad(Layout::packed(&[usize::MAX, 2]), "but the buffer holds 4");
        bad(Layout::placed([(usize::MAX, 2), (0, 2)]), "but the buffer holds 4");
        bad(Layout::placed([(1, 2), (0, 2)]), "blocks that overlap");
        bad(Layout::packed(&[1, 1]), "the input holds 2 elements, but the call needs 1");
        fails(
            world.alltoallv([0; 4], &mut all, &[2, 2], &[1, 1]),
            Invalid,
            &["that of the input gives it 2"],
        );
        fails(world.reduce_scatterv([0; 3], &mut [0; 2], &[2, 2], Sum), Invalid, &["layout of the input"]);
        fails(world.gatherv([0], &mut all, &[1, 1], 2), Invalid, &["no rank 2"]);

        // Only the root's layout counts.
        let counts: &[usize] = if me == 0 { &[2, 2] } else { &[] };
        world.gatherv([me as i32 + 1; 2], &mut all, counts, 0).unwrap();
        assert_eq!(all, [[1, 1, 2, 2], [0; 4]][me]);
    });
}

#[test]
fn ranks_that_disagree_on_a_block_are_told() {
    let [root, other] = pair(&cluster(2, Shm, Family::Tuned));
    other.gatherv([0; 3], (), &[], 0).unwrap();
    fails(root.gatherv([0], &mut [0; 3], &[1, 2], 0), Mismatch, &["rank 1", "count: 2 here, 3 there"]);
}

/// Makes each call with blocks of 0 to 2 times `scale` elements. On odd turns they lie in reverse, with gaps.
fn every_call(world: &Communicator, request: bool, turn: usize, scale: usize) {
    let (me, size) = (world.rank(), world.size());
    let root = turn % size;
    let each = |count: &dyn Fn(usize) -> usize| {
        let counts = Vec::from_iter((0..size).map(|rank| (count(rank) + turn) % 3 * scale));
        let spread = |rank: usize| ((size - 1 - rank) * (2 * scale + 1), counts[rank]);
        if turn.is_multiple_of(2) { Layout::packed(&counts) } else { Layout::placed((0..size).map(spread)) }
    };
    let part =
        |all: &[i32], layout: &Layout, rank| all[layout.block(rank).0..][..layout.block(rank).1].to_vec();
    let placed = |layout: &Layout, block: &dyn Fn(usize) -> Vec<i32>| {
        let mut all = blank(layout.extent() + 1);
        for (rank, block) in (0..size).map(block).enumerate() {
            all[layout.block(rank).0..][..block.len()].copy_from_slice(&block);
        }
        all
    };

    let blocks = &each(&|rank| rank);
    let (len, count) = (blocks.extent() + 1, blocks.block(me).1);
    let block = |rank| input::<i32>(rank, blocks.block(rank).1);
    let (own, all) = (block(me), placed(blocks, &block));
    let only_own = placed(blocks, &|rank| if rank == me { block(me) } else { vec![] });
    let at_root = |there: &Vec<i32>, elsewhere: &Vec<i32>| if me == root { there } else { elsewhere }.clone();

    same(&call!(world, request, scatterv(at_root(&all, &vec![]) => blank::<i32>(count), blocks, root)), &own);
    let kept = at_root(&all, &own);
    same(&call!(world, request, scatterv_in_place(=> at_root(&all, &blank(count)), blocks, root)), &kept);
    same(
        &call!(world, request, gatherv(own => blank::<i32>(len), blocks, root)),
        &at_root(&all, &blank(len)),
    );
    same(&call!(world, request, gatherv_in_place(=> at_root(&only_own, &own), blocks, root)), &kept);
    same(&call!(world, request, allgatherv(own => blank::<i32>(len), blocks)), &all);
    same(&call!(world, request, allgatherv_in_place(=> only_own, blocks)), &all);

    let (mut terms, share) = (input::<i32>(me, len), part(&sum(0..size, len), blocks, me));
    same(&call!(world, request, reduce_scatterv(terms => blank::<i32>(count), blocks, Sum)), &share);
    let reduced = call!(world, request, reduce_scatterv_in_place(=> terms.clone(), blocks, Sum));
    terms[blocks.block(me).0..][..count].copy_from_slice(&share);
    same(&reduced, &terms);

    // With a weight of 1 a pair's length is the same both ways, as it must be in place.
    for weight in [2, 1] {
        let (sent, received) = (&each(&|to| weight * me + to), &each(&|from| weight * from + me));
        let outgoing = placed(sent, &|to| input(me * size + to, sent.block(to).1));
        let incoming = placed(received, &|from| input(from * size + me, received.block(from).1));
        same(
            &call!(world, request, alltoallv(outgoing => blank::<i32>(incoming.len()), sent, received)),
            &incoming,
        );
        if weight == 1 {
            same(&call!(world, request, alltoallv_in_place(=> outgoing, sent)), &incoming);
        }
    }
}
