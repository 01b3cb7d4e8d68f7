//! A call together with its buffers.

use accl_protocol::Rank;
use accl_protocol::call::{Call, InvalidCall, Op, Types};
use accl_protocol::element::DType;
use accl_protocol::endpoint::MAX_HELD_BYTES;
use accl_protocol::layout::{Layout, LayoutProblem, Layouts};
use accl_protocol::machine::Buffers;

use crate::Reduction;
use crate::engine::Task;
use crate::operand::{Input, Output, Source, Target};

/// A call that has not been made yet. The functions in [`op`](crate::op) build one, and
/// [`Communicator::run`](crate::Communicator::run) or [`start`](crate::Communicator::start) makes it.
///
/// ```
/// # use accl_peer::cluster::{Cluster, TransportKind};
/// # let world = accl_peer::join(&Cluster::local(1, TransportKind::Auto)?, 0)?;
/// use accl_peer::{Function, op};
///
/// let mut largest = [1.5f32, -2.0];
/// world.run(op::allreduce_in_place(&mut largest, Function::Max).compressed())?;
/// assert_eq!(largest, [1.5, -2.0]);
/// # Ok::<(), accl_peer::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "an operation does nothing until a communicator runs or starts it"]
pub struct Operation<I, O> {
    call: Call,
    /// Whether `call` has its count and types, or they come from the buffers.
    complete: bool,
    compressed: bool,
    layouts: Layouts,
    custom: Option<Reduction>,
    pub(crate) input: I,
    pub(crate) output: O,
}

macro_rules! setters {
    ($($field:ident: $type:ty),*) => {$(
        #[inline]
        pub(crate) fn $field(mut self, $field: $type) -> Self {
            self.call.$field = $field;
            self
        }
    )*};
}

impl<I: Input, O: Output> Operation<I, O> {
    /// Any call, for programs that learn it at run time. The buffers that it uses on this rank must
    /// have exactly the lengths of [`Call::lengths`]; their own element types are not consulted.
    #[inline]
    pub fn new(call: Call, input: I, output: O) -> Self {
        Self { call, complete: true, compressed: false, layouts: [None, None], custom: None, input, output }
    }

    /// Sends f32 elements as f16, and reduces them in f16. Every rank of the call must do the same.
    ///
    /// Buffers are compressed by their types alone: an f16 input with an f32 output, or the reverse.
    #[inline]
    pub fn compressed(self) -> Self {
        Self { compressed: true, ..self }
    }

    /// Replaces the function of a reducing call, for example with the caller's own.
    #[inline]
    pub fn function(mut self, function: impl Into<Reduction>) -> Self {
        let reduction = function.into();
        self.call.function = reduction.function;
        self.custom = reduction.custom.is_some().then_some(reduction);
        self
    }

    /// Sets where each rank's block is in the input of a scatterv, reduce_scatterv or alltoallv.
    pub fn input_blocks(mut self, layout: impl Into<Layout>) -> Self {
        self.layouts[0] = Some(layout.into());
        self
    }

    /// Sets where each rank's block is in the output of a gatherv, allgatherv or alltoallv.
    pub fn output_blocks(mut self, layout: impl Into<Layout>) -> Self {
        self.layouts[1] = Some(layout.into());
        self
    }

    /// Sets where each rank's block is in the one buffer of a call in place.
    pub(crate) fn blocks(self, layout: impl Into<Layout>) -> Self {
        let layout = layout.into();
        self.input_blocks(&layout).output_blocks(layout)
    }

    setters!(peer: Rank, root: Rank, tag: u32, stream_id: u8, in_place: bool, up_to: bool);

    /// A call whose count and types are those of its buffers.
    #[inline]
    pub(crate) fn inferred(op: Op, input: I, output: O) -> Self {
        Self { complete: false, ..Self::new(Call::new(op, 0, DType::F32), input, output) }
    }

    /// Works out the call as `rank` of `size` makes it, and checks the buffers against it.
    #[inline(always)]
    pub(crate) fn resolve(&mut self, rank: Rank, size: usize) -> Result<Task, (Call, InvalidCall)> {
        let mut call = self.call;
        let operand = self.input.operand();
        if !self.complete {
            let (input, output) = (self.input.dtype(), self.output.dtype());
            let input = input.or(output).unwrap_or(DType::F32);
            call.types = Types::between(input, output.unwrap_or(input));
            call.types.operand = operand.map_or(input, |(dtype, _)| dtype);
            call.types.wire = Types::between(call.types.wire, call.types.operand).wire;
        }
        if self.compressed {
            call.types.wire = DType::F16;
        }
        let types = call.types;
        let (source, input) = match self.input.source() {
            Source::Bytes(bytes) => (None, bytes.len()),
            Source::View(view) => (None, view.size()),
            Source::Stream { id, count } => (Some(id), count.saturating_mul(types.input.width())),
        };
        let (sink, output) = match self.output.target() {
            Target::Bytes(bytes) => (None, bytes.len()),
            Target::View(view) => (None, view.view().size()),
            Target::Stream { id, count } => (Some(id), count.saturating_mul(types.output.width())),
        };
        let (reads, writes) = call.blocks(rank, size);
        let (reads, writes) = if call.in_place { (0, reads.max(writes)) } else { (reads, writes) };
        if !self.complete {
            let (bytes, dtype, blocks) =
                if reads > 0 { (input, types.input, reads) } else { (output, types.output, writes) };
            let elements = bytes >> dtype.width().trailing_zeros();
            call.count = if blocks > 1 { elements / blocks } else { elements * blocks };
        }
        let mut blocks = [reads, writes];
        let layouts = match call.op.is_varied() {
            true => fit_layouts(
                &mut call,
                std::mem::take(&mut self.layouts),
                (rank, size),
                [input, output],
                &mut blocks,
            )
            .map_err(|invalid| (call, invalid))?,
            false => [None, None],
        };
        let source = source.filter(|_| reads > 0).map(|id| (id, input));
        let sink = sink.filter(|_| writes > 0).map(|id| (id, output));
        if let Some(bytes) = source.map(|(_, bytes)| bytes).max(sink.map(|(_, bytes)| bytes)) {
            call.streamed = true;
            if call.in_place {
                return Err((call, InvalidCall::StreamInPlace));
            } else if bytes > MAX_HELD_BYTES {
                return Err((call, InvalidCall::StreamLength(bytes)));
            }
        }
        if call.function.is_custom() && call.op.reduces() {
            let custom = self.custom.as_ref().and_then(|reduction| reduction.custom.as_ref());
            custom.filter(|custom| custom.dtype == types.input).ok_or((call, InvalidCall::Reduction))?;
        }
        let operand = operand.map_or(0, |(_, bytes)| bytes.len());
        let check = |name, bytes: usize, dtype: DType, blocks: usize| {
            let fits = blocks == 0 || bytes == call.count.saturating_mul(blocks * dtype.width());
            if fits {
                Ok(())
            } else {
                Err((call, InvalidCall::Length { name, bytes, dtype, blocks, count: call.count }))
            }
        };
        check("input", input, types.input, blocks[0])?;
        check("second operand", operand, types.operand, usize::from(call.op == Op::Combine))?;
        check("output", output, types.output, blocks[1])?;
        Ok(Task { call, layouts, source, sink })
    }

    /// The memory among the buffers.
    #[inline]
    pub(crate) fn buffers(&mut self) -> Buffers<'_> {
        let mut buffers = Buffers::default();
        if let Some(Reduction { custom: Some(custom), .. }) = &self.custom {
            buffers.reduction = Some(&*custom.apply);
        }
        match self.input.source() {
            Source::Bytes(bytes) => buffers.input = bytes.into(),
            Source::View(view) => buffers.input = view,
            Source::Stream { .. } => {}
        }
        if let Some((_, bytes)) = self.input.operand() {
            buffers.operand = bytes;
        }
        match self.output.target() {
            Target::Bytes(bytes) => buffers.output = bytes.into(),
            Target::View(view) => buffers.output = view,
            Target::Stream { .. } => {}
        }
        buffers
    }
}

/// Keeps the layouts that `rank` uses, checks them against buffers of so many `bytes`, and takes the
/// call's count from them. The `blocks` of a buffer that has a layout become 0.
fn fit_layouts(
    call: &mut Call,
    mut layouts: Layouts,
    (rank, size): (Rank, usize),
    bytes: [usize; 2],
    blocks: &mut [usize; 2],
) -> Result<Layouts, InvalidCall> {
    // With two ranks or more, the sides with more than one block are those with a block for each rank.
    let (reads, writes) = call.blocks(rank, 2);
    let mut own = None;
    for (side, name, per_rank) in [(0, "input", reads > 1), (1, "output", writes > 1)] {
        layouts[side].take_if(|_| !per_rank);
        let Some(layout) = &layouts[side] else { continue };
        let buffer = if call.in_place { 1 } else { side };
        let held = bytes[buffer] / [call.types.input, call.types.output][buffer].width();
        let problem = match own {
            _ if layout.ranks() != size => LayoutProblem::Ranks(layout.ranks(), size),
            _ if layout.extent() > held => LayoutProblem::Extent(layout.extent(), held),
            _ if layout.overlaps() && buffer == 1 => LayoutProblem::Overlap,
            Some(count) if count != layout.block(rank).1 => LayoutProblem::Own(layout.block(rank).1, count),
            _ => {
                (call.count, blocks[buffer]) = (layout.block(rank).1, 0);
                own = Some(call.count);
                continue;
            }
        };
        return Err(InvalidCall::Layout { name, problem });
    }
    Ok(layouts)
}
