//! A call together with its buffers.

use accl_protocol::Rank;
use accl_protocol::call::{Call, InvalidCall, Op, Types};
use accl_protocol::element::DType;
use accl_protocol::machine::Buffers;

use crate::engine::Task;
use crate::operand::{Input, Output, Source, Target};

/// A call that has not been made yet. The functions in [`op`](crate::op) build one, and
/// [`Communicator::run`](crate::Communicator::run) or [`start`](crate::Communicator::start) makes it.
#[derive(Debug)]
#[must_use = "an operation does nothing until a communicator runs or starts it"]
pub struct Operation<I, O> {
    call: Call,
    /// Whether `call` has its count and types, or they come from the buffers.
    complete: bool,
    compressed: bool,
    pub(crate) input: I,
    pub(crate) output: O,
}

impl<I: Input, O: Output> Operation<I, O> {
    /// Any call, for programs that learn it at run time. The buffers that it uses on this rank must
    /// have exactly the lengths of [`Call::lengths`]; their own element types are not consulted.
    #[inline]
    pub fn new(call: Call, input: I, output: O) -> Self {
        Self { call, complete: true, compressed: false, input, output }
    }

    /// Sends f32 elements as f16, and reduces them in f16. Every rank of the call must do the same.
    ///
    /// Buffers are compressed by their types alone: an f16 input with an f32 output, or the reverse.
    #[inline]
    pub fn compressed(self) -> Self {
        Self { compressed: true, ..self }
    }

    /// A call whose count and types are those of its buffers.
    #[inline]
    pub(crate) fn inferred(op: Op, input: I, output: O, set: impl FnOnce(&mut Call)) -> Self {
        let mut call = Call::new(op, 0, DType::F32);
        set(&mut call);
        Self { complete: false, ..Self::new(call, input, output) }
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
            Source::Stream { id, count } => (Some(id), count.saturating_mul(types.input.width())),
        };
        let (sink, output) = match self.output.target() {
            Target::Bytes(bytes) => (None, bytes.len()),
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
        let (source, sink) = (source.filter(|_| reads > 0), sink.filter(|_| writes > 0));
        call.streamed |= source.is_some() || sink.is_some();
        if call.in_place && sink.is_some() {
            return Err((call, InvalidCall::StreamInPlace));
        }
        let operand = operand.map_or(0, |(_, bytes)| bytes.len());
        for (name, bytes, dtype, blocks) in [
            ("input", input, types.input, reads),
            ("second operand", operand, types.operand, usize::from(call.op == Op::Combine)),
            ("output", output, types.output, writes),
        ] {
            if blocks > 0 && bytes != call.count.saturating_mul(blocks * dtype.width()) {
                return Err((call, InvalidCall::Length { name, bytes, dtype, blocks, count: call.count }));
            }
        }
        Ok(Task { call, source, sink })
    }

    /// The memory among the buffers.
    #[inline]
    pub(crate) fn buffers(&mut self) -> Buffers<'_> {
        let mut buffers = Buffers::default();
        if let Source::Bytes(bytes) = self.input.source() {
            buffers.input = bytes;
        }
        if let Some((_, bytes)) = self.input.operand() {
            buffers.operand = bytes;
        }
        if let Target::Bytes(bytes) = self.output.target() {
            buffers.output = bytes;
        }
        buffers
    }
}
