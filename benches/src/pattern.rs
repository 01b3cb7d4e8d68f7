//! Inputs that differ by rank and position, and whose reductions are exact in any order.

use accl_peer::{Call, DType, Function, Op, bf16, f16};

/// The inputs of one call, and what its outputs must be.
pub struct Pattern {
    call: Call,
    ranks: usize,
    /// Values are below this.
    range: usize,
}

impl Pattern {
    /// The pattern for `call` among `ranks`.
    pub fn new(call: Call, ranks: usize) -> Self {
        // An f16 holds every whole number up to 2048, and a bf16 up to 256. Sums of bytes wrap.
        let range = match call.types.arithmetic() {
            DType::F16 => (2048 / ranks + 1).min(1021),
            DType::Bf16 => 256 / ranks + 1,
            DType::I8 | DType::U8 => 127,
            _ => 1021,
        };
        Self { call, ranks, range }
    }

    /// Writes the input of `rank`.
    pub fn fill(&self, rank: usize, input: &mut [u8]) {
        let table = self.encoded(|first| self.of_rank(first, rank));
        let width = self.call.types.input.width();
        for (element, first) in input.chunks_exact_mut(width).zip(self.firsts(0)) {
            element.copy_from_slice(&table[first][..width]);
        }
    }

    /// Says where the output of `rank` is wrong. That of a send or recv is the input of `call.peer`.
    pub fn check(&self, rank: usize, output: &[u8]) -> Result<(), String> {
        let Call { op, count, root, peer, types, .. } = self.call;
        let (op, width) = (op.even(), types.output.width());
        for (block, output) in output.chunks((count * width).max(1)).enumerate() {
            let source = match op {
                Op::Bcast | Op::Scatter => root,
                Op::Send | Op::Recv => peer,
                _ => block,
            };
            let start =
                if matches!(op, Op::Scatter | Op::ReduceScatter | Op::Alltoall) { rank * count } else { 0 };
            let value = |first: usize| {
                if op.reduces() { self.reduced(first, rank) } else { self.of_rank(first, source) }
            };
            let table = self.encoded(value);
            let elements = output.chunks_exact(width).zip(self.firsts(start)).enumerate();
            let mut wrong = elements.filter(|(_, (element, first))| **element != table[*first][..width]);
            if let Some((index, (element, first))) = wrong.next() {
                let (index, expected) = (block * count + index, value(first));
                return Err(format!(
                    "element {index} has the bytes {element:02x?}; expected {expected}; {} more in its block differ",
                    wrong.count()
                ));
            }
        }
        Ok(())
    }

    /// Rank 0's values from position `start`. They skip ahead now and then, so that they have no
    /// short period and a misplaced chunk shows.
    fn firsts(&self, start: usize) -> impl Iterator<Item = usize> {
        let range = self.range as u32;
        (start..).map(move |at| ((at + (at >> 10) * 13 + (at >> 20) * 5) as u32 % range) as usize)
    }

    /// What `rank` must get where rank 0's value is `first`.
    fn reduced(&self, first: usize, rank: usize) -> usize {
        let ranks = match self.call.op {
            Op::Scan => rank + 1,
            Op::Exscan => rank,
            _ => self.ranks,
        };
        let values = (0..ranks).map(|rank| self.of_rank(first, rank));
        match self.call.function {
            Function::Max => values.max().unwrap_or(0),
            Function::Min => values.min().unwrap_or(0),
            _ => values.sum(),
        }
    }

    fn of_rank(&self, first: usize, rank: usize) -> usize {
        (first + rank * (self.range / self.ranks).clamp(1, 7)) % self.range
    }

    /// The bytes of `value` for each of rank 0's values.
    fn encoded(&self, value: impl Fn(usize) -> usize) -> Vec<[u8; 8]> {
        let bits = |value: usize| match self.call.types.input {
            DType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            DType::F64 => (value as f64).to_bits(),
            _ => value as u64,
        };
        (0..self.range).map(|first| bits(value(first)).to_le_bytes()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_element_or_a_missing_rank_is_found() {
        let pattern = Pattern::new(Call::new(Op::Allreduce, 3000, DType::I32), 3);
        let mut sums = vec![0i32; 3000];
        for rank in 0..3 {
            let bytes = |sums: &[i32]| sums.iter().flat_map(|sum| sum.to_le_bytes()).collect::<Vec<_>>();
            assert!(pattern.check(0, &bytes(&sums)).is_err());
            let mut input = vec![0; 12000];
            pattern.fill(rank, &mut input);
            sums.iter_mut()
                .zip(input.as_chunks().0)
                .for_each(|(sum, element)| *sum += i32::from_le_bytes(*element));
            if rank == 2 {
                assert_eq!(pattern.check(0, &bytes(&sums)), Ok(()));
                sums[2999] += 1;
                assert!(pattern.check(0, &bytes(&sums)).unwrap_err().starts_with("element 2999 "));
            }
        }
    }
}
