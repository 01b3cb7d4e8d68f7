//! The host of an emulator rank, which does what upstream's driver does (Z8, Z9).

use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use accl_peer::cluster::Cluster;
use accl_protocol::Node;
use accl_protocol::call::{Call, Op};
use accl_protocol::element::DType;
use accl_transports::emulator::Backend;
use accl_transports::emulator::command::{Arguments, Request, Setting, layout};

use super::driver::Driver;
use super::process::Process;
use super::{Buffer, Device, Host, HostError, Limit, Memory, Order, Result, timed};
use crate::trace::Hex;

/// Upstream's driver starts each buffer at a multiple of this.
const PAGE: usize = 4096;

/// Room for the buffers of calls, in each memory. Growing it would move it under a running transfer.
const CALL_MEMORY: usize = 2 << 20;

/// One `cclo_emu` process. Dropping it ends the process, and so does the end of the thread that started it.
pub struct EmulatorHost {
    driver: Driver,
    cluster: Cluster,
    node: Node,
    /// The first free address of the configuration memory.
    configured: u32,
    comms: Vec<u32>,
    arithmetic: Vec<((DType, DType), u32)>,
    /// Where the buffers of calls start, in both memories.
    base: usize,
    calls: Vec<(Call, Arguments, Buffer)>,
}

impl EmulatorHost {
    /// Starts the emulator at `path` as `node` of `cluster`, with its streams looped back.
    pub fn start(path: &Path, backend: Backend, cluster: &Cluster, node: Node) -> std::io::Result<Self> {
        let mut command = Command::new(path);
        let (nodes, port) = (cluster.ranks.len(), cluster.ranks[0].address.port());
        command.args(format!("-s {nodes} -r {node} -p {port} -c {backend} -l 0 -b").split(' '));
        Ok(Self {
            driver: Driver::new(Process::start(&mut command)?, cluster.ranks[node].address),
            cluster: cluster.clone(),
            node,
            configured: 0,
            comms: Vec::new(),
            arithmetic: Vec::new(),
            base: 0,
            calls: Vec::new(),
        })
    }

    /// Waits for the emulator to answer, and sets it up (Z8). That works once in a process (Z10).
    pub fn set_up(&mut self, limit: &Limit) -> Result<()> {
        let firmware = self.cluster.firmware.clone();
        let (count, stride) = (firmware.rx_buffer_count, firmware.rx_buffer_size.next_multiple_of(PAGE));
        let spare = |index| count * stride + index * firmware.max_rendezvous_bytes.next_multiple_of(PAGE);
        self.configure(Setting::Reset, 0, limit)?;
        self.base = spare(3);
        for host in [false, true] {
            self.driver.demand(&Request::Allocate { addr: 0, len: self.base + CALL_MEMORY, host }, limit)?;
        }
        self.configured = layout::rx_buffer(0) as u32;
        for index in 0..count {
            self.append(&layout::rx_buffer_words((index * stride) as u64), limit)?;
        }
        self.driver.write_words(layout::RX_BUFFER_SIZE, &[firmware.rx_buffer_size as u32], limit)?;
        self.driver.write_words(layout::RX_BUFFER_COUNT, &[count as u32], limit)?;
        let spares = [0, 1, 2].map(|index| layout::address_words(spare(index) as u64));
        self.driver.write_words(layout::SPARE_BUFFERS, spares.as_flattened(), limit)?;
        self.communicator(&Vec::from_iter(0..self.cluster.ranks.len()), limit)?;
        for (types, words) in layout::ARITHMETIC {
            let address = self.append(&words, limit)?;
            self.arithmetic.push((types, address));
        }
        self.driver.write_words(layout::TUNING, &layout::tuning(&firmware.tuning), limit)?;
        self.driver.write_words(layout::CONFIGURED, &[1], limit)?;
        self.configure(Setting::Timeout, 1_000_000, limit)?;
        self.configure(Setting::MaxEager, firmware.max_eager_bytes, limit)?;
        self.configure(Setting::MaxRendezvous, firmware.max_rendezvous_bytes, limit)?;
        self.configure(Setting::Enable, 0, limit)
    }

    fn configure(&mut self, setting: Setting, value: usize, limit: &Limit) -> Result<()> {
        self.driver.call(
            Arguments::configure(setting, value as u32),
            &format!("the set-up call {setting:?}"),
            limit,
        )
    }

    /// Writes `words` to the free configuration memory, and returns where.
    fn append(&mut self, words: &[u32], limit: &Limit) -> Result<u32> {
        let start = self.configured;
        self.configured += 4 * words.len() as u32;
        if self.configured > layout::TUNING {
            return Err(HostError::failed("the configuration memory is full"));
        }
        self.driver.write_words(start, words, limit).map(|()| start)
    }

    /// The arguments of `order`, whose input, operand and output are at `addresses` (Z9).
    fn arguments(&self, order: &Order, addresses: [u64; 3]) -> Result<Arguments> {
        let (call, buffers) = (order.call(), [&order.input, &order.operand, &order.output]);
        let only = usize::from(order.input.bytes == 0) * 2;
        let slots = match call.op {
            Op::Send | Op::StreamPut => [Some(0), None, None],
            Op::Recv => [None, None, Some(2)],
            Op::Bcast => [Some(only), None, Some(only)],
            Op::Combine => [Some(0), Some(1), Some(2)],
            Op::Allgather | Op::Allreduce | Op::Alltoall => [Some(0), Some(2), Some(2)],
            Op::Barrier | Op::Nop => [None; 3],
            _ => [Some(0), None, Some(2)],
        };
        let flags = |bits: [u32; 3], applies: &dyn Fn(&Buffer) -> bool| -> u32 {
            slots
                .iter()
                .zip(bits)
                .filter(|(slot, _)| slot.is_some_and(|at| applies(buffers[at])))
                .map(|pair| pair.1)
                .sum()
        };
        let types = (call.types.full(), call.types.arithmetic());
        let entry = self.arithmetic.iter().find(|entry| entry.0 == types);
        let [addr_0, addr_1, addr_2] = slots.map(|slot| slot.map_or(0, |at| addresses[at]));
        let streams = [Arguments::FROM_STREAM, 0, Arguments::TO_STREAM];
        Ok(Arguments {
            ctrl_id: 0,
            scenario: Arguments::scenario(call.op),
            count: call.count as u32,
            comm: *self.comms.get(order.comm).ok_or(HostError::failed("there is no such communicator"))?,
            root_src_dst: if call.op.is_point_to_point() { call.peer } else { call.root } as u32,
            function: call.function as u32,
            tag: if call.op == Op::StreamPut { call.stream_id.into() } else { call.tag },
            arithcfg: entry.ok_or(HostError::Unsupported(format!("it has no arithmetic for {}", types.0)))?.1,
            compression_flags: flags(Arguments::COMPRESSED, &|buffer| buffer.dtype != types.0)
                | if order.compressed { Arguments::WIRE_COMPRESSED } else { 0 },
            stream_flags: flags(streams, &|buffer| buffer.memory == Memory::Stream)
                | flags(Arguments::IN_HOST_MEMORY, &|buffer| buffer.memory == Memory::Host)
                | if call.op == Op::StreamPut { Arguments::TO_STREAM } else { 0 },
            addr_0,
            addr_1,
            addr_2,
        })
    }
}

impl Host for EmulatorHost {
    fn device(&self) -> Device {
        Device::Emulator
    }

    fn communicator(&mut self, nodes: &[Node], limit: &Limit) -> Result<usize> {
        let rank = nodes.iter().position(|&node| node == self.node);
        let rank = rank.ok_or(HostError::failed("this rank is not in the communicator"))?;
        let entry = |&node: &Node| layout::RankEntry {
            ip: Ipv4Addr::LOCALHOST.to_bits(),
            port: self.cluster.ranks[node].address.port().into(),
            session: node as u32,
            max_segment_size: self.cluster.ranks[node].max_segment_size as u32,
            ..layout::RankEntry::default()
        };
        let address =
            self.append(&layout::communicator(rank, &Vec::from_iter(nodes.iter().map(entry))), limit)?;
        self.comms.push(address);
        Ok(self.comms.len() - 1)
    }

    fn prepare(&mut self, orders: Vec<Order>, limit: &Limit) -> Result<()> {
        let mut next = self.base;
        self.calls.clear();
        for order in orders {
            let mut addresses = [0; 3];
            for (buffer, address) in
                [&order.input, &order.operand, &order.output].into_iter().zip(&mut addresses)
            {
                (*address, next) = (next as u64, next + buffer.stored().max(1).next_multiple_of(PAGE));
                if next > self.base + CALL_MEMORY {
                    return Err(HostError::Unsupported(format!("its buffers take over {CALL_MEMORY} bytes")));
                } else if buffer.stored() > 0 {
                    let host = buffer.memory == Memory::Host;
                    self.driver
                        .demand(&Request::Write { addr: *address, wdata: buffer.contents(), host }, limit)?;
                }
            }
            self.calls.push((order.call(), self.arguments(&order, addresses)?, order.output));
        }
        Ok(())
    }

    fn run(&mut self, repeat: usize, limit: &Limit) -> Result<Vec<Duration>> {
        timed(&mut self.calls, repeat, |(call, arguments, _)| {
            // The driver keeps an empty collective from the firmware (C13).
            let empty = call.count == 0 && call.op.is_collective() && call.op != Op::Barrier;
            if empty { Ok(()) } else { self.driver.call(*arguments, call, limit) }
        })
    }

    fn outputs(&mut self, limit: &Limit) -> Result<Vec<Hex>> {
        let read = |(_, arguments, output): &(Call, Arguments, Buffer)| match output.stored() {
            0 => Ok(Hex::default()),
            len => self.driver.read(arguments.addr_2, len, output.memory == Memory::Host, limit).map(Hex),
        };
        self.calls.iter().map(read).collect()
    }
}
