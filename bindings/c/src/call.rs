//! One description for every call, and the three things to do with it: run, start or check.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use accl_peer::{Call, Communicator, DType, Function, Layout, Op, Operation, Output, Types};

use crate::argument::{self, create, number, offer, print, required, source, variant};
use crate::buffer::{Operand, accl_buffer};
use crate::cluster::accl_cluster;
use crate::communicator::{accl_comm, communicator};
use crate::error::{Result, accl_error, guard, invalid};
use crate::reduction::accl_reduction;
use crate::request::{accl_request, accl_status};

/// The tag that matches any other.
pub const ACCL_TAG_ANY: u32 = 0xFFFF_FFFF;
const _: () = assert!(ACCL_TAG_ANY == accl_peer::TAG_ANY);

/// Any call. Start from all zeros; fields that `op` has no use for are ignored.
#[repr(C)]
pub struct accl_call {
    /// An `accl_op`.
    pub op: c_int,
    /// Elements; where a buffer holds a block for each rank, elements in this rank's block.
    pub count: usize,
    /// An `accl_dtype`.
    pub dtype: c_int,
    /// `ACCL_F16` to send f32 elements as f16 and reduce them in f16, or else 0.
    pub compress_dtype: c_int,
    /// What it reads.
    pub input: accl_buffer,
    /// The second input of a combine, which must be in memory.
    pub operand: accl_buffer,
    /// What it writes, which may not overlap what it reads. The one buffer of a bcast.
    pub output: accl_buffer,
    /// Whether the output of a collective also holds its input. Of `input`, only the blocks are used.
    pub in_place: bool,
    /// Whether a recv also takes fewer than `count` elements.
    pub up_to: bool,
    /// The root of a bcast, scatter, gather or reduce.
    pub root: c_int,
    /// The other rank of a send, recv or stream_put.
    pub peer: c_int,
    /// The tag of a send or recv.
    pub tag: u32,
    /// The peer's stream, in a stream_put.
    pub stream_id: c_int,
    /// An `accl_function`.
    pub function: c_int,
    /// The caller's own reduction, which replaces `function`.
    pub reduction: *const accl_reduction,
}

/// Makes a call and waits for it. A recv fills `status`, which may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_run(
    comm: Option<&accl_comm>,
    call: Option<&accl_call>,
    status: Option<&mut MaybeUninit<accl_status>>,
) -> accl_error {
    guard(|| {
        let (comm, described) = (communicator(comm)?, required(call, "call")?);
        // SAFETY: the header asks for pointers that are valid until the call is over.
        let (call, inputs, mut output, extras) = unsafe { described.prepare(comm) }?;
        let received = comm.run_reporting(extras.apply(Operation::new(call, &inputs, &mut output)))?;
        if call.op == Op::Recv {
            offer(status, received.into());
        }
        Ok(())
    })
}

/// Starts a call and returns at once. Its buffers are the library's until it is over; `call`, and
/// the arrays and reduction that it names, are free at once. Most errors come from `accl_wait`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_start(
    comm: Option<&accl_comm>,
    call: Option<&accl_call>,
    request: Option<&mut MaybeUninit<*mut accl_request>>,
) -> accl_error {
    create(request, || {
        let comm = communicator(comm)?;
        // SAFETY: the header asks for pointers that are valid until the call is over.
        let (call, inputs, output, extras) = unsafe { required(call, "call")?.prepare(comm) }?;
        Ok(accl_request(comm.start(extras.apply(Operation::new(call, inputs, output)))))
    })
}

/// Says whether a call would be invalid or refused, with no side effect. It needs no buffers.
/// The name of the algorithm goes to `text` as by `snprintf`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_check(
    comm: Option<&accl_comm>,
    call: Option<&accl_call>,
    text: *mut c_char,
    capacity: usize,
) -> accl_error {
    // SAFETY: the header asks for pointers that are valid or null.
    guard(|| unsafe {
        let algorithm = communicator(comm)?.check(&required(call, "call")?.call()?)?;
        print(algorithm, text, capacity).map(drop)
    })
}

/// `accl_check` for the world communicator of `rank`, with no network.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_cluster_check(
    cluster: Option<&accl_cluster>,
    rank: c_int,
    call: Option<&accl_call>,
    text: *mut c_char,
    capacity: usize,
) -> accl_error {
    // SAFETY: the header asks for pointers that are valid or null.
    guard(|| unsafe {
        let call = required(call, "call")?.call()?;
        print(required(cluster, "cluster")?.0.check(number(rank, "rank")?, &call)?, text, capacity).map(drop)
    })
}

/// A send and a recv side by side, so that ranks in a ring cannot deadlock. `status` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_sendrecv(
    comm: Option<&accl_comm>,
    input: *const c_void,
    send_count: usize,
    to: c_int,
    send_tag: u32,
    output: *mut c_void,
    recv_count: usize,
    from: c_int,
    recv_tag: u32,
    dtype: c_int,
    status: Option<&mut MaybeUninit<accl_status>>,
) -> accl_error {
    guard(|| {
        let dtype = argument::dtype(dtype)?;
        // SAFETY: the header asks for buffers that are valid until the call is over.
        let memory = |data, count, name| unsafe { Operand::memory(data, count, dtype, name) };
        let (input, mut output) =
            (memory(input, send_count, "input")?, memory(output, recv_count, "output")?);
        output.check_apart(&input, &[None, None])?;
        let (to, from) = ((number(to, "rank")?, send_tag), (source(from)?, recv_tag));
        offer(status, communicator(comm)?.sendrecv(input, to, &mut output, from)?.into());
        Ok(())
    })
}

/// A call's input and second operand.
pub(crate) type Inputs = (Operand, Operand);

/// What an operation has beside its call and its buffers.
struct Extras<'a> {
    layouts: [Option<Layout>; 2],
    reduction: Option<&'a accl_reduction>,
}

impl accl_call {
    /// # Safety
    ///
    /// Every pointer that the call uses is null or valid, and its buffers are left to it until it is over.
    #[inline(always)]
    unsafe fn prepare(&self, comm: &Communicator) -> Result<(Call, Inputs, Operand, Extras<'_>)> {
        // SAFETY: the caller's promise.
        let call = unsafe { self.call() }?;
        // SAFETY: likewise. A call that does not reduce may have anything there.
        let reduction = if call.op.reduces() { unsafe { self.reduction.as_ref() } } else { None };
        let (mut reads, mut writes) = call.lengths(comm.rank(), comm.size());
        let mut layouts = [None, None];
        if call.op.is_varied() {
            // With two ranks, a buffer of more than one block is one with a block for each rank.
            let blocks = call.blocks(comm.rank(), 2);
            // SAFETY: the caller's promise.
            let layout =
                |buffer: &accl_buffer, blocks| (blocks > 1).then(|| unsafe { buffer.layout(comm.size()) });
            let output = layout(&self.output, blocks.1).transpose()?;
            let input = match &output {
                Some(output) if call.in_place => Some(output.clone()),
                _ => layout(&self.input, blocks.0).transpose()?,
            };
            writes = output.as_ref().map_or(writes, Layout::extent);
            if let Some(input) = &input {
                *(if call.in_place { &mut writes } else { &mut reads }) = input.extent();
            }
            layouts = [input, output];
        }
        let second = if call.op == Op::Combine { call.count } else { 0 };
        // SAFETY: the caller's promise, and the output is not used unless it is apart from the inputs.
        let (input, operand, output) = unsafe {
            (
                self.input.operand(reads, call.types.input, "input")?,
                self.operand.operand(second, call.types.operand, "operand")?,
                self.output.operand(writes, call.types.output, "output")?,
            )
        };
        output.check_apart(&input, &layouts)?;
        output.check_apart(&operand, &[None, None])?;
        Ok((call, (input, operand), output, Extras { layouts, reduction }))
    }

    /// # Safety
    ///
    /// In a call that reduces, `reduction` is null or valid.
    #[inline(always)]
    unsafe fn call(&self) -> Result<Call> {
        let op = variant(self.op, "accl_op", Op::from_repr)?;
        let mut call = Call::new(op, 0, DType::F32);
        if matches!(op, Op::Barrier | Op::Nop) {
            return Ok(call);
        } else if self.in_place && !op.is_collective() {
            return Err(invalid(format_args!("{op} has no form in place")));
        }
        call.count = self.count;
        call.in_place = self.in_place || op == Op::Bcast;
        let reads = op != Op::Recv && !call.in_place;
        let writes = !matches!(op, Op::Send | Op::StreamPut);
        let [input, output] = [(reads, &self.input, &self.output), (writes, &self.output, &self.input)]
            .map(|(used, buffer, other)| if used { buffer } else { other });
        call.streamed = input.streamed || output.streamed;
        call.types = self.types(input, if op == Op::Combine { &self.operand } else { input }, output)?;
        if op.is_rooted() {
            call.root = number(self.root, "rank")?;
        }
        match op {
            Op::Send => (call.peer, call.tag) = (number(self.peer, "rank")?, self.tag),
            Op::Recv => (call.peer, call.tag, call.up_to) = (source(self.peer)?, self.tag, self.up_to),
            Op::StreamPut => {
                (call.peer, call.stream_id) = (number(self.peer, "rank")?, number(self.stream_id, "stream")?);
            }
            // SAFETY: the caller's promise.
            _ if op.reduces() => match unsafe { self.reduction.as_ref() } {
                Some(own) => call.function = own.function,
                None => {
                    let built_in =
                        |value| Function::from_repr(value).filter(|function| !function.is_custom());
                    call.function = variant(self.function, "accl_function", built_in)?;
                }
            },
            _ => {}
        }
        Ok(call)
    }

    #[inline(always)]
    fn types(&self, input: &accl_buffer, operand: &accl_buffer, output: &accl_buffer) -> Result<Types> {
        let or = |value, default| if value == 0 { Ok(default) } else { argument::dtype(value) };
        let all = argument::dtype(self.dtype)?;
        let (operand, types) =
            (or(operand.dtype, all)?, Types::between(or(input.dtype, all)?, or(output.dtype, all)?));
        Ok(Types {
            operand,
            wire: or(self.compress_dtype, Types::between(types.wire, operand).wire)?,
            ..types
        })
    }
}

impl Extras<'_> {
    #[inline(always)]
    fn apply<I: accl_peer::Input, O: Output>(self, mut operation: Operation<I, O>) -> Operation<I, O> {
        let [input, output] = self.layouts;
        if let Some(layout) = input {
            operation = operation.input_blocks(layout);
        }
        if let Some(layout) = output {
            operation = operation.output_blocks(layout);
        }
        if let Some(own) = self.reduction {
            operation = operation.function(&own.reduction);
        }
        operation
    }
}
