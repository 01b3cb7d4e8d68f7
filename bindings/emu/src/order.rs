//! From the arguments of a driver's call (Z9) to a call of the library and the places of its buffers.

use accl_peer::{Call, DType, Function, Op, Types};
use accl_transports::emulator::command::{Arguments, Setting};

use crate::exchange::Exchange;
use crate::memory::{Memory, Span};
use crate::streams::MAX_BYTES;

/// What a driver has asked for.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    Configure(Setting, usize),
    Call(Work),
}

/// A call that moves data, or a barrier or nop.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub call: Call,
    /// The address of its communicator, unless the call needs none.
    pub comm: Option<u32>,
    pub input: Place,
    pub operand: Span,
    pub output: Place,
    /// Whether any buffer is in host memory.
    pub in_host_memory: bool,
}

/// Where a buffer is. One that this rank does not use is an empty span.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Memory(Span),
    /// So many bytes of a stream. There is one input stream, so only an output has an id.
    Stream {
        id: u8,
        len: usize,
    },
}

impl Order {
    /// Reads the arguments of a call on `node`, or says what is malformed about them.
    pub fn read(
        arguments: &Arguments,
        node: usize,
        exchange: &Exchange,
        memory: &Memory,
    ) -> Result<Self, String> {
        let &Arguments { scenario, function, count, stream_flags, .. } = arguments;
        if scenario == 0 {
            let setting =
                Setting::from_repr(function).ok_or_else(|| format!("there is no setting {function}"))?;
            return Ok(Self::Configure(setting, count as usize));
        }
        let call = call(arguments, exchange)?;
        let comm = (call.op.is_collective() || call.op.is_point_to_point()).then_some(arguments.comm);
        let table = comm.map(|address| exchange.communicator(address, node)).transpose()?;
        let (rank, size) = table.map_or((0, 1), |table| (table.rank, table.entries.len()));
        let (reads, writes) = call.lengths(rank, size);

        let span = |slot: usize, len| {
            let addr = if len > 0 { [arguments.addr_0, arguments.addr_1, arguments.addr_2][slot] } else { 0 };
            let span = Span { host: stream_flags & Arguments::IN_HOST_MEMORY[slot] != 0, addr, len };
            memory.check(span).map(|()| span)
        };
        // A recv delivers to the stream of its tag, of which the emulator routes eight bits (C1).
        let id = if call.op == Op::Recv { call.tag as u8 } else { 0 };
        let place = |slot, stream: u32, len| match len {
            _ if stream_flags & stream == 0 || len == 0 => span(slot, len).map(Place::Memory),
            ..=MAX_BYTES => Ok(Place::Stream { id, len }),
            _ => Err(format!("{len} bytes are more than a stream holds, {MAX_BYTES}")),
        };
        let operand = if call.op == Op::Combine { call.count } else { 0 };
        Ok(Self::Call(Work {
            call,
            comm,
            input: place(0, Arguments::FROM_STREAM, reads * call.types.input.width())?,
            operand: span(1, operand * call.types.operand.width())?,
            output: place(output_slot(call.op), Arguments::TO_STREAM, writes * call.types.output.width())?,
            in_host_memory: Arguments::IN_HOST_MEMORY.iter().any(|flag| stream_flags & flag != 0),
        }))
    }
}

impl Place {
    /// Its bytes.
    pub fn len(self) -> usize {
        let (Self::Memory(Span { len, .. }) | Self::Stream { len, .. }) = self;
        len
    }
}

fn call(arguments: &Arguments, exchange: &Exchange) -> Result<Call, String> {
    let &Arguments { scenario, function, tag, stream_flags, .. } = arguments;
    let upstream_has = |&op: &Op| op as u8 <= Op::Alltoall as u8 || op == Op::Nop;
    let op = match Op::from_repr(scenario).filter(upstream_has) {
        None => return Err(format!("there is no call with scenario {scenario}")),
        Some(op @ (Op::Barrier | Op::Nop)) => return Ok(Call::new(op, 0, DType::F32)),
        Some(Op::Send) if stream_flags & Arguments::TO_STREAM != 0 => Op::StreamPut,
        Some(op) => op,
    };
    let (full, compressed) = exchange.arithmetic(arguments.arithcfg)?;
    let dtype = |flag: u32| if arguments.compression_flags & flag != 0 { compressed } else { full };
    // A buffer that the call does not have takes the type of one that it has.
    let (input, output) = match op {
        Op::Send | Op::StreamPut => (0, 0),
        Op::Recv => (2, 2),
        _ => (0, output_slot(op)),
    };
    let operand = if op == Op::Combine { 1 } else { input };
    let [input, operand, output] = [input, operand, output].map(|slot| dtype(Arguments::COMPRESSED[slot]));

    let mut call = Call::new(op, arguments.count as usize, full);
    call.types = Types { input, operand, output, wire: dtype(Arguments::WIRE_COMPRESSED) };
    call.streamed = stream_flags & (Arguments::FROM_STREAM | Arguments::TO_STREAM) != 0;
    match op {
        Op::StreamPut => {
            call.stream_id = u8::try_from(tag).map_err(|_| format!("there is no stream {tag}"))?
        }
        Op::Send | Op::Recv => call.tag = tag,
        _ => {}
    }
    if op.is_point_to_point() {
        call.peer = arguments.root_src_dst as usize;
    } else if op.is_rooted() {
        call.root = arguments.root_src_dst as usize;
    }
    if op.reduces() {
        let known = [Function::Sum, Function::Max].into_iter().find(|&known| known as u32 == function);
        call.function = known.ok_or_else(|| format!("there is no reduction function {function}"))?;
    }
    Ok(call)
}

/// Which of the three addresses is the output. The firmware's bcast knows only the first.
fn output_slot(op: Op) -> usize {
    if op == Op::Bcast { 0 } else { 2 }
}
