//! The host of one of this library's ranks.

use std::time::Duration;

use accl_peer::{Cause, Communicator, Input, Operation, Output, Source, SubsetOptions, Target};
use accl_protocol::Node;
use accl_protocol::call::{Call, Op};
use accl_protocol::element::DType;
use accl_protocol::links::LinkError;

use super::{Device, Host, HostError, Limit, Memory, Order, Result, timed};
use crate::trace::Hex;

/// Makes calls on a rank in this process. A call's deadline is the rank's own timeout.
pub struct CpuHost {
    comms: Vec<Communicator>,
    calls: Vec<Prepared>,
}

impl CpuHost {
    /// The host of the rank that holds `world`.
    pub fn new(world: Communicator) -> Self {
        Self { comms: vec![world], calls: Vec::new() }
    }
}

impl Host for CpuHost {
    fn device(&self) -> Device {
        Device::Software
    }

    fn communicator(&mut self, nodes: &[Node], _: &Limit) -> Result<usize> {
        let options = SubsetOptions::default().kept_apart();
        self.comms.push(self.comms[0].subset_with(nodes, options).map_err(HostError::failed)?);
        Ok(self.comms.len() - 1)
    }

    fn prepare(&mut self, orders: Vec<Order>, _: &Limit) -> Result<()> {
        let prepare = |order: Order| {
            let comm = self.comms.get(order.comm);
            let comm =
                comm.ok_or_else(|| HostError::Failed(format!("there is no communicator {}", order.comm)))?;
            let stream = |memory, id| (memory == Memory::Stream).then_some((id, order.count));
            let sink = if order.op == Op::Recv { order.tag as u8 } else { 0 };
            Ok(Prepared {
                comm: comm.clone(),
                call: order.call(),
                input: Operands {
                    bytes: order.input.contents(),
                    operand: order.operand.contents(),
                    stream: stream(order.input.memory, order.stream_id).filter(|_| order.input.bytes > 0),
                },
                output: Operands {
                    bytes: order.output.contents(),
                    operand: Vec::new(),
                    stream: stream(order.output.memory, sink),
                },
            })
        };
        self.calls = orders.into_iter().map(prepare).collect::<Result<_>>()?;
        Ok(())
    }

    fn run(&mut self, repeat: usize, limit: &Limit) -> Result<Vec<Duration>> {
        // Closing tells the CPU ranks that wait for this one. The first failure is the one to report.
        timed(&mut self.calls, repeat, |call| call.make(limit))
            .inspect_err(|_| drop(self.comms[0].clone().close()))
    }

    fn outputs(&mut self, _: &Limit) -> Result<Vec<Hex>> {
        Ok(self.calls.iter().map(|call| Hex(call.output.bytes.clone())).collect())
    }
}

struct Prepared {
    comm: Communicator,
    call: Call,
    input: Operands,
    output: Operands,
}

impl Prepared {
    fn make(&mut self, limit: &Limit) -> Result<()> {
        if let Some((id, count)) = self.input.stream {
            // This is the loopback kernel of upstream's test designs.
            let (stream, mut missing) =
                (self.comm.stream(id), count.saturating_mul(self.call.types.input.width()));
            while missing > 0 {
                limit.check(format_args!("the wait for {missing} bytes of stream {id}"))?;
                if let Some(chunk) = stream.next_chunk(Limit::GLANCE).map_err(HostError::failed)? {
                    stream.write_bytes(&chunk.bytes).map_err(HostError::failed)?;
                    missing = missing.saturating_sub(chunk.bytes.len());
                }
            }
        }
        self.comm.run(Operation::new(self.call, &self.input, &mut self.output)).map_err(|error| {
            match error.peer_cause() {
                Some(Cause::Link(LinkError::Closed)) => HostError::Abandoned(error.to_string()),
                _ => HostError::failed(error),
            }
        })
    }
}

/// Memory, or a stream's id and count. The types are the call's.
struct Operands {
    bytes: Vec<u8>,
    operand: Vec<u8>,
    stream: Option<(u8, usize)>,
}

impl Input for Operands {
    fn dtype(&self) -> Option<DType> {
        None
    }

    fn source(&self) -> Source<'_> {
        self.stream.map_or(Source::Bytes(&self.bytes), |(id, count)| Source::Stream { id, count })
    }

    fn operand(&self) -> Option<(DType, &[u8])> {
        Some((DType::F32, &self.operand))
    }
}

impl Output for Operands {
    fn dtype(&self) -> Option<DType> {
        None
    }

    fn target(&mut self) -> Target<'_> {
        self.stream.map_or(Target::Bytes(&mut self.bytes), |(id, count)| Target::Stream { id, count })
    }
}
