//! The calls of `twin.c`, made with this library on the same inputs. Rank 0 prints every rank's results.

use std::error::Error;

use accl_peer::DType::{self, I8, I32, I64, U8, U32, U64};
use accl_peer::Function::{Max, Min, Product, Sum};
use accl_peer::{ANY_SOURCE, Communicator, Layout, Reduction, Result, TAG_ANY, Untyped};

/// How many results each rank has: six calls for each of 25 reductions, and six that only move data.
pub const RESULTS: usize = 6 * 25 + 6;
const BYTES: usize = 512;

struct Twin {
    world: Communicator,
    input: [u8; BYTES],
    output: [u8; BYTES],
}

/// Runs one rank.
pub fn main() -> Result<(), Box<dyn Error>> {
    let world = accl_peer::init()?;
    let mut state = world.rank() as u32 + 1;
    let input = std::array::from_fn(|_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    });
    let mut twin = Twin { world, input, output: [0; BYTES] };
    for dtype in [I8, U8, I32, U32, I64, U64] {
        for function in [Sum, Max, Min, Product] {
            twin.reductions(dtype, &format!("{dtype} {function}"), &function.into())?;
        }
    }
    let compose = |f: u64, g: u64| {
        let [high, low] = [f >> 32, f & 0xffff_ffff].map(|half| half * (g >> 32));
        high << 32 | u64::from((low as u32).wrapping_add(g as u32))
    };
    twin.reductions(U64, "u64 ordered", &Reduction::ordered(compose))?;
    twin.moves()?;
    Ok(twin.world.close()?)
}

/// Makes a call on so many elements of the input and the output, and reports it.
macro_rules! call {
    ($twin:ident, $label:expr, $dtype:expr, $name:ident($reads:expr, $writes:expr $(, $argument:expr)*)) => {
        let input = Untyped($dtype, &$twin.input[..$reads * $dtype.width()]);
        let output = Untyped($dtype, &mut $twin.output[..$writes * $dtype.width()]);
        $twin.world.$name(input, output $(, $argument)*)?;
        $twin.report($label, stringify!($name))?;
    };
}

impl Twin {
    fn reductions(&mut self, dtype: DType, label: &str, function: &Reduction) -> Result<()> {
        let (me, size) = (self.world.rank(), self.world.size());
        let blocks = Layout::packed(&Vec::from_iter((0..size).map(count)));
        call!(self, label, dtype, reduce(50, 50, size - 1, function));
        call!(self, label, dtype, allreduce(50, 50, function));
        call!(self, label, dtype, reduce_scatter(7 * size, 7, function));
        call!(self, label, dtype, reduce_scatterv(blocks.extent(), count(me), &blocks, function));
        call!(self, label, dtype, scan(50, 50, function));
        call!(self, label, dtype, exscan(50, 50, function));
        Ok(())
    }

    fn moves(&mut self) -> Result<()> {
        let (me, size, label) = (self.world.rank(), self.world.size(), "i32 -");
        let spread = |count: &dyn Fn(usize) -> usize| {
            Layout::placed((0..size).map(|other| ((size - 1 - other) * 9, count(other))))
        };
        let (sent, received) = (spread(&|to| (2 * me + to) % 4), spread(&|from| (2 * from + me) % 4));
        call!(self, label, I32, scatterv(9 * size, count(me), spread(&count), 1));
        call!(self, label, I32, gatherv(count(me), 9 * size, spread(&count), 1));
        call!(self, label, I32, allgatherv(count(me), 9 * size, spread(&count)));
        call!(self, label, I32, alltoallv(9 * size, 9 * size, sent, received));

        let (input, output) = (Untyped(I32, &self.input[..36]), Untyped(I32, &mut self.output[..36]));
        let status =
            self.world.sendrecv(input, ((me + 1) % size, 20 + me as u32), output, (ANY_SOURCE, TAG_ANY))?;
        self.output[BYTES - 2..].copy_from_slice(&[status.source as u8, status.tag as u8]);
        self.report(label, "sendrecv")?;

        let team = self.world.split(Some(me as u32 % 2), -(me as i64 / 3))?.expect("it gave a colour");
        team.allgather(Untyped(I32, &self.input[..8]), Untyped(I32, &mut self.output[..8 * team.size()]))?;
        self.report(label, "split")
    }

    /// Prints each rank's output, and clears it for the next call.
    fn report(&mut self, label: &str, call: &str) -> Result<()> {
        let mut all = vec![0u8; if self.world.rank() == 0 { BYTES * self.world.size() } else { 0 }];
        self.world.gather(std::mem::replace(&mut self.output, [0; BYTES]), &mut all, 0)?;
        for (rank, bytes) in all.chunks(BYTES).enumerate() {
            let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            println!("{label} {call} on rank {rank}: {digits}");
        }
        Ok(())
    }
}

fn count(rank: usize) -> usize {
    (rank + 1) % 3 * 4
}
