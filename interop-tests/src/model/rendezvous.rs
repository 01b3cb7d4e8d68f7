//! The rendezvous collectives (C3 to C11).

use accl_protocol::Rank;
use accl_protocol::call::{Call, Op};
use accl_protocol::roster::Roster;

use super::{Array, Scene};

/// Whether the reduce in `call` is a flat tree (C7, C8).
pub(super) fn reduce_is_flat(roster: &Roster, call: &Call) -> bool {
    let (tuning, blocks) =
        (roster.firmware().tuning, if call.op == Op::ReduceScatter { roster.size() } else { 1 });
    roster.size() <= tuning.reduce_flat_tree_max_ranks
        || blocks * call.count * call.types.full().width() <= tuning.reduce_flat_tree_max_bytes
}

impl Scene<'_> {
    /// Each rank's output. It means nothing for a rank that has none.
    pub(super) fn rendezvous(&mut self, inputs: &[Array]) -> Vec<Array> {
        let (size, root, count) = (self.size, self.call.root, self.call.count);
        match self.call.op {
            Op::Bcast => self.spread(root, &inputs[root]),
            Op::Scatter => self.deal(root, &inputs[root]),
            Op::Gather => vec![self.collect(root, inputs); size],
            Op::Allgather => self.ring(inputs),
            Op::Reduce => vec![self.tree(root, inputs); size],
            Op::Alltoall => {
                let blocks = |to| Vec::from_iter(inputs.iter().map(|input| input.block(to, count)));
                (0..size).map(|to| self.collect(to, &blocks(to))).collect()
            }
            op => {
                let reduced = self.tree(0, inputs);
                if op == Op::Allreduce { self.spread(0, &reduced) } else { self.deal(0, &reduced) }
            }
        }
    }

    /// C11. It has no outputs.
    pub(super) fn barrier(&mut self) -> Vec<Array> {
        for rank in 1..self.size {
            self.offer(rank, 0, 0);
            self.offer(0, rank, 0);
        }
        Vec::new()
    }

    /// C3.
    fn spread(&mut self, root: Rank, data: &Array) -> Vec<Array> {
        let flat = self.size <= self.roster.firmware().tuning.bcast_flat_tree_max_ranks;
        for place in 1..self.size {
            let parent = if flat { 0 } else { place & (place - 1) };
            self.offer_and_write(self.after(root, parent), self.after(root, place), data);
        }
        vec![data.clone(); self.size]
    }

    /// C4.
    fn deal(&mut self, root: Rank, data: &Array) -> Vec<Array> {
        let count = self.call.count;
        (0..self.size).map(|rank| self.offer_and_write(root, rank, &data.block(rank, count))).collect()
    }

    /// C5, and one rank's part of C10.
    fn collect(&mut self, root: Rank, blocks: &[Array]) -> Array {
        let blocks =
            Vec::from_iter((0..self.size).map(|rank| self.offer_and_write(rank, root, &blocks[rank])));
        self.joined(&blocks)
    }

    /// C6.
    fn ring(&mut self, inputs: &[Array]) -> Vec<Array> {
        let block_bytes = self.call.count * self.wire.width();
        for rank in 0..self.size {
            let next = self.after(rank, 1);
            let window = self.offer(next, rank, self.call.count);
            for back in 0..self.size - 1 {
                let block = self.after(rank, self.size - back);
                self.write(rank, next, window + (block * block_bytes) as u64, &inputs[block]);
            }
        }
        vec![self.joined(inputs); self.size]
    }

    /// C7. A flat tree takes the ranks in the order of their places, which is one that timing allows.
    fn tree(&mut self, root: Rank, inputs: &[Array]) -> Array {
        let size = self.size;
        let mut edges = Vec::from_iter((1..size).map(|place| (0, place)));
        if !reduce_is_flat(self.roster, self.call) {
            edges.iter_mut().for_each(|(parent, child)| *parent = *child & (*child - 1));
            edges.sort_by_key(|(parent, child)| child - parent);
        }
        let mut results = inputs.to_vec();
        for (parent, child) in
            edges.into_iter().map(|(parent, child)| ((root + parent) % size, (root + child) % size))
        {
            let received = self.offer_and_write(child, parent, &results[child]);
            results[parent] = self.reduce(&results[parent], &received);
        }
        results.swap_remove(root)
    }
}
