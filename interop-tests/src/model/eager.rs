//! The eager collectives (C3 to C9).

use accl_protocol::call::Op;

use super::{Array, Scene};

impl Scene<'_> {
    /// Each rank's output. It means nothing for a rank that has none.
    pub(super) fn eager(&mut self, inputs: &[Array]) -> Vec<Array> {
        let (size, op, root, count) = (self.size, self.call.op, self.call.root, self.call.count);
        let from_root = |rank| match op {
            Op::Bcast if rank == root => inputs[root].clone(),
            Op::Bcast => self.in_pieces(root, rank, &inputs[root]),
            _ if rank == root => inputs[root].block(rank, count),
            _ => self.transfer(root, rank, &inputs[root].block(rank, count)),
        };
        match op {
            Op::Bcast | Op::Scatter => (0..size).map(from_root).collect(),
            Op::Gather => vec![self.gather(inputs); size],
            Op::Allgather => {
                self.circulate(inputs.into(), 0).iter().map(|blocks| self.joined(blocks)).collect()
            }
            Op::Reduce => vec![self.chain(inputs); size],
            Op::ReduceScatter => self.accumulate(inputs, count, size - 1),
            _ => self.allreduce(inputs),
        }
    }

    /// C5: the nearest rank's block travels first, so it is first on every link.
    fn gather(&mut self, inputs: &[Array]) -> Array {
        let mut blocks = inputs.to_vec();
        for start in (1..self.size).rev() {
            let block = &mut blocks[self.after(self.call.root, start)];
            for place in start..self.size {
                *block = self.transfer(
                    self.after(self.call.root, place),
                    self.after(self.call.root, place + 1),
                    block,
                );
            }
        }
        self.joined(&blocks)
    }

    /// C7.
    fn chain(&mut self, inputs: &[Array]) -> Array {
        let (size, root) = (self.size, self.call.root);
        let at = |place| (root + place) % size;
        let mut received = self.in_pieces(at(1), at(2), &inputs[at(1)]);
        for place in 2..size {
            received = self.transfer(at(place), at(place + 1), &self.reduce(&inputs[at(place)], &received));
        }
        self.reduce(&inputs[root], &received)
    }

    /// C9.
    fn allreduce(&mut self, inputs: &[Array]) -> Vec<Array> {
        let piece = (self.piece() / self.size).max(1) * self.size;
        let mut outputs = vec![Vec::new(); self.size];
        for index in 0..self.call.count.div_ceil(piece) {
            let pieces = Vec::from_iter(inputs.iter().map(|input| input.block(index, piece)));
            let finished = self.accumulate(&pieces, pieces[0].bits.len().div_ceil(self.size), 0);
            outputs
                .iter_mut()
                .zip(self.circulate(finished, 1))
                .for_each(|(output, chunks)| output.extend(chunks));
        }
        outputs.iter().map(|chunks| self.joined(chunks)).collect()
    }

    /// The ring that reduces blocks of `len` elements (C8, C9). Rank `r` starts by sending block
    /// `r + first`, and ends with block `r + first + 1`, which is returned.
    fn accumulate(&mut self, inputs: &[Array], len: usize, first: usize) -> Vec<Array> {
        let mut held =
            Vec::from_iter((0..self.size).map(|rank| inputs[rank].block(self.after(rank, first), len)));
        for round in 1..self.size {
            held = self.pass_on(&held);
            for (rank, held) in held.iter_mut().enumerate() {
                *held =
                    self.reduce(&inputs[rank].block(self.after(rank, first + self.size - round), len), held);
            }
        }
        held
    }

    /// The ring that gives every rank every block (C6, C9). Rank `r` starts with block `r + first`.
    fn circulate(&mut self, mut held: Vec<Array>, first: usize) -> Vec<Vec<Array>> {
        let mut blocks = Vec::from_iter(held.iter().map(|own| vec![own.clone(); self.size]));
        for round in 1..self.size {
            // A block is passed on from the output buffer.
            held = self.pass_on(&held).iter().map(|block| self.stored(block)).collect();
            for (rank, held) in held.iter().enumerate() {
                blocks[rank][self.after(rank, first + self.size - round)] = held.clone();
            }
        }
        blocks
    }

    /// Each rank sends what it holds to the next. Returns what each receives.
    fn pass_on(&mut self, held: &[Array]) -> Vec<Array> {
        let size = self.size;
        (0..size)
            .map(|to| ((to + size - 1) % size, to))
            .map(|(from, to)| self.transfer(from, to, &held[from]))
            .collect()
    }
}
