//! Times calls among CPU ranks, and checks their results.
//!
//! An iteration is a barrier and then one timed call, and its time is the slowest rank's. Outputs
//! are spoiled after the warm-up and checked after the last iteration, outside the timed part.

use std::time::Duration;

use accl_peer::{
    Call, Communicator, DType, Family, Function, Layout, Op, Operation, SharedBuffer, SubsetOptions, Untyped,
};

use crate::pattern::Pattern;
use crate::results::Row;
use crate::timing::{self, now};
use crate::workload::{Cell, Workload};

/// What to measure, and how.
#[derive(Clone, Debug)]
pub struct Sweep {
    /// The calls.
    pub workloads: Vec<Workload>,
    /// Bytes in a rank's largest buffer.
    pub sizes: Vec<usize>,
    /// The element types.
    pub dtypes: Vec<DType>,
    /// Whether f32 crosses the wire as f16.
    pub compressed: bool,
    /// The reduction.
    pub function: Function,
    /// Whether the buffers come from the library.
    pub shared_buffers: bool,
    /// About how long one cell is timed for.
    pub budget: Duration,
    /// A number of timed iterations, in place of what fits the budget.
    pub iterations: Option<usize>,
    /// Messages in a window of [`Workload::Bandwidth`].
    pub window: usize,
}

/// Why a sweep stopped.
#[derive(Debug, thiserror::Error)]
pub enum SweepError {
    /// A call failed.
    #[error(transparent)]
    Call(#[from] accl_peer::Error),
    /// A call gave a wrong result.
    #[error("{0}")]
    Wrong(String),
    /// The buffers do not fit in memory.
    #[error("there is no memory for two buffers of {0} bytes")]
    Memory(usize),
}

impl Sweep {
    /// The cells for `ranks` ranks, in order. One rank has no pair to measure.
    pub fn cells(&self, ranks: usize) -> Vec<Cell> {
        let mut cells = Vec::new();
        for &workload in self.workloads.iter().filter(|workload| ranks > 1 || !workload.is_pair()) {
            let most = if workload == Workload::Barrier { 1 } else { usize::MAX };
            let cell =
                |(&dtype, &bytes)| Cell::new(workload, bytes, ranks, (dtype, self.compressed), self.function);
            let pairs =
                self.dtypes.iter().flat_map(|dtype| self.sizes.iter().map(move |bytes| (dtype, bytes)));
            cells.extend(pairs.take(most).map(cell));
        }
        cells
    }

    /// Measures every cell on `world`, whose ranks must all be CPU ranks that do the same.
    /// `measured` gets each row, on every rank.
    pub fn run(&self, world: &Communicator, mut measured: impl FnMut(Row)) -> Result<(), SweepError> {
        let (ranks, cells) = (world.size(), self.cells(world.size()));
        let everyone: Vec<usize> = (0..ranks).collect();
        let control = world.subset_with(&everyone, SubsetOptions::default().schedule(Family::Tuned))?;
        let largest = cells.iter().map(|cell| cell.buffer_bytes(ranks)).max().unwrap_or(0);
        let (mut input, mut output) = (self.buffer(world, largest)?, self.buffer(world, largest)?);
        for cell in &cells {
            let algorithm = world.check(&cell.call)?.to_string();
            let mut trial = Trial::new(world, &control, cell, self.window, input.bytes(), output.bytes());
            let fitting = timing::warm_up(&control, self.budget, || trial.iterate().map(drop))?;
            let mut times = trial.time(self.iterations.unwrap_or(fitting))?;
            trial.check()?;
            measured(Row::new(world.cluster(), cell, algorithm, self.shared_buffers, &mut times));
        }
        Ok(control.barrier()?)
    }

    fn buffer(&self, world: &Communicator, bytes: usize) -> Result<Buffer, SweepError> {
        if self.shared_buffers {
            return Ok(Buffer::Shared(world.shared_buffer(bytes.div_ceil(8))?));
        }
        let (mut plain, len) = (Vec::new(), bytes.saturating_add(PAGE));
        plain.try_reserve_exact(len).map_err(|_| SweepError::Memory(bytes))?;
        plain.resize(len, 0);
        Ok(Buffer::Plain(plain))
    }
}

const PAGE: usize = 4096;

enum Buffer {
    Plain(Vec<u8>),
    Shared(SharedBuffer<i64>),
}

impl Buffer {
    /// The buffer from its first page boundary, as other benchmarks align theirs.
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Plain(bytes) => {
                let skip = bytes.as_ptr().align_offset(PAGE);
                &mut bytes[skip..]
            }
            Self::Shared(words) => bytemuck::cast_slice_mut(words),
        }
    }
}

/// One rank's part in one cell.
struct Trial<'a> {
    world: &'a Communicator,
    control: &'a Communicator,
    workload: Workload,
    /// Between two ranks, a send to the other; `None` on the ranks in between.
    call: Option<Call>,
    window: usize,
    pattern: Pattern,
    /// Equal blocks, for the calls that take a layout.
    layout: Layout,
    input: &'a [u8],
    output: &'a mut [u8],
}

impl<'a> Trial<'a> {
    fn new(
        world: &'a Communicator,
        control: &'a Communicator,
        cell: &Cell,
        window: usize,
        input: &'a mut [u8],
        output: &'a mut [u8],
    ) -> Self {
        let (rank, ranks, mut call) = (world.rank(), world.size(), cell.call);
        let (mut reads, mut writes) = call.blocks(rank, ranks);
        let idle = cell.workload.is_pair() && rank != 0 && rank != call.peer;
        if cell.workload == Workload::Sendrecv {
            (call.peer, reads, writes) = ((rank + ranks - 1) % ranks, 1, 1);
        } else if call.op == Op::Send {
            call.peer -= rank.min(call.peer);
            (reads, writes) = (1, usize::from(!idle && (rank > 0 || cell.workload == Workload::Pingpong)));
        }
        let (pattern, block) = (Pattern::new(call, ranks), call.count * call.types.full().width());
        let (input, output) = (&mut input[..reads * block], &mut output[..writes * block]);
        pattern.fill(rank, input);
        Self {
            world,
            control,
            workload: cell.workload,
            call: (!idle).then_some(call),
            window,
            pattern,
            layout: Layout::packed(&vec![call.count; ranks]),
            input,
            output,
        }
    }

    /// Each iteration's time in nanoseconds, which every rank gets.
    fn time(&mut self, iterations: usize) -> accl_peer::Result<Vec<i64>> {
        self.output.fill(0xee);
        let (mut starts, mut times) = (vec![0; iterations], vec![0; iterations]);
        let offset = if self.workload == Workload::Bcast { timing::clock_offset(self.control)? } else { 0 };
        for (start, end) in starts.iter_mut().zip(&mut times) {
            (*start, *end) = self.iterate()?;
        }
        self.control.barrier()?;
        if self.workload == Workload::Bcast {
            // A rank that starts late finds the data waiting, so time runs from the root's start.
            self.control.bcast(&mut starts, 0)?;
        }
        let parts = match self.workload {
            Workload::Pingpong => 2,
            Workload::Bandwidth => self.window as i64,
            _ => 1,
        };
        let counts = !self.workload.is_pair() || self.world.rank() == 0;
        for (time, start) in times.iter_mut().zip(starts) {
            *time = if counts { (*time + offset - start) / parts } else { 0 };
        }
        self.control.allreduce_in_place(&mut times, Function::Max)?;
        Ok(times)
    }

    /// One iteration, and when its timed part started and ended.
    #[inline]
    fn iterate(&mut self) -> accl_peer::Result<(i64, i64)> {
        let Some(call) = self.call else { return Ok((0, 0)) };
        let (world, dtype, first) = (self.world, call.types.full(), self.world.rank() == 0);
        let mut make = |call| {
            world.run(Operation::new(call, Untyped(dtype, self.input), Untyped(dtype, &mut *self.output)))
        };
        let mut recv = call;
        recv.op = Op::Recv;
        if !self.workload.is_pair() {
            self.control.barrier()?;
        }
        let start = now();
        match (self.workload, first) {
            (Workload::Pingpong, true) => make(call).and_then(|()| make(recv))?,
            (Workload::Pingpong, false) => make(recv).and_then(|()| make(call))?,
            (Workload::Bandwidth, true) => {
                (0..self.window).try_for_each(|_| make(call))?;
                world.recv(&mut [0i32], call.peer, call.tag)?;
            }
            (Workload::Bandwidth, false) => {
                (0..self.window).try_for_each(|_| make(recv))?;
                world.send([0i32], call.peer, call.tag)?;
            }
            (Workload::Sendrecv, _) => {
                let (next, output) = ((world.rank() + 1) % world.size(), Untyped(dtype, &mut *self.output));
                world.sendrecv(
                    Untyped(dtype, self.input),
                    (next, call.tag),
                    output,
                    (call.peer, call.tag),
                )?;
            }
            _ if call.op.is_varied() => {
                let operation =
                    Operation::new(call, Untyped(dtype, self.input), Untyped(dtype, &mut *self.output));
                world.run(operation.input_blocks(&self.layout).output_blocks(&self.layout))?;
            }
            _ => make(call)?,
        }
        Ok((start, now()))
    }

    /// Fails on every rank if any rank's output is wrong.
    fn check(&self) -> Result<(), SweepError> {
        let rank = self.world.rank();
        let checked = self.pattern.check(rank, self.output);
        let mut wrong = [if checked.is_err() { rank as i64 } else { -1 }];
        self.control.allreduce_in_place(&mut wrong, Function::Max)?;
        match (checked, wrong) {
            (Err(reason), _) => Err(SweepError::Wrong(format!(
                "rank {rank}: {} gave a wrong result: {reason}",
                self.workload
            ))),
            (_, [rank @ (0..)]) => {
                Err(SweepError::Wrong(format!("{} gave a wrong result on rank {rank}", self.workload)))
            }
            _ => Ok(()),
        }
    }
}
