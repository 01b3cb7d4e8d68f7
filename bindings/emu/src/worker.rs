//! The thread that makes the driver's calls, one at a time (Z10).

use std::collections::HashMap;
use std::time::Instant;

use accl_peer::cluster::{ClusterBuilder, Firmware, TransportKind};
use accl_peer::{Communicator, Family, Operation, SubsetOptions, Untyped};
use accl_transports::emulator::command::Setting;
use parking_lot::MutexGuard;

use crate::Error;
use crate::device::{Device, Job, JobId, State};
use crate::exchange::Table;
use crate::order::{Order, Place, Work};

/// Both of the firmware's limits, until a driver sets them.
const FIRST_LIMIT: usize = 32 << 10;

type Guard<'a> = MutexGuard<'a, State>;

/// Runs until a call fails. That call is never marked as finished.
pub fn run(device: &Device) -> Result<(), Error> {
    let mut worker = Worker::new(device);
    let mut state = device.lock();
    loop {
        device.changed.wait_while(&mut state, |state| state.queue.is_empty() || state.outcome.is_some());
        let (job, start) = (state.queue[0], Instant::now());
        let outcome = worker.carry_out(&mut state, &job);
        // A call that a reset has dropped may end in any way.
        if state.current(job.id).is_some() {
            outcome?;
            state.exchange.record(start.elapsed());
            state.queue.pop_front();
            state.finished.push_back(job);
            device.changed.notify_all();
        }
    }
}

pub struct Worker<'a> {
    device: &'a Device,
    /// The cluster's settings, with the limits that the driver has set.
    firmware: Firmware,
    /// A cluster of one, so that local calls work before the other ranks are there.
    alone: Option<Communicator>,
    /// By address in exchange memory.
    comms: HashMap<u32, Communicator>,
}

impl<'a> Worker<'a> {
    pub fn new(device: &'a Device) -> Self {
        let cluster = &device.config.cluster;
        let max_eager_bytes =
            if cluster.has_cards() { cluster.firmware.max_eager_bytes } else { FIRST_LIMIT };
        let firmware =
            Firmware { max_eager_bytes, max_rendezvous_bytes: FIRST_LIMIT, ..cluster.firmware.clone() };
        Self { device, firmware, alone: None, comms: HashMap::new() }
    }

    /// Does the job that is first in the queue.
    pub fn carry_out(&mut self, state: &mut Guard<'_>, job: &Job) -> Result<(), Error> {
        let outcome = match job.order {
            Order::Configure(setting, value) => self.configure(state, setting, value),
            Order::Call(work) => self.call(state, job.id, &work),
        };
        state.in_use = None;
        outcome
    }

    /// Z8. The firmware keeps its limits over a reset.
    fn configure(&mut self, state: &mut State, setting: Setting, value: usize) -> Result<(), Error> {
        let Firmware { rx_buffer_size, max_eager_bytes, .. } = state.exchange.firmware(&self.firmware);
        let (rank, cards) = (self.device.config.rank, self.device.config.cluster.has_cards());
        let rejected = |reason| Err(Error::Refused(format!("rank {rank}: the firmware rejects {reason}")));
        match setting {
            Setting::Reset => {
                self.comms.clear();
                // Before a program has set this rank up, the input may be from a rank that is ahead of it.
                if state.exchange.reset() {
                    state.streams.clear_input();
                }
            }
            // The same program does not change the limit of the cards that this rank must agree with (V2).
            Setting::MaxEager if cards => {}
            Setting::MaxEager if value < rx_buffer_size => {
                return rejected(format!(
                    "an eager limit of {value} bytes, below the receive buffers' {rx_buffer_size}"
                ));
            }
            Setting::MaxRendezvous if value <= max_eager_bytes && !cards => {
                return rejected(format!(
                    "a rendezvous limit of {value} bytes, which is not above the eager limit, {max_eager_bytes}"
                ));
            }
            Setting::MaxEager => self.firmware.max_eager_bytes = value,
            Setting::MaxRendezvous => self.firmware.max_rendezvous_bytes = value,
            Setting::Enable | Setting::Timeout => {}
        }
        Ok(())
    }

    fn call(&mut self, state: &mut Guard<'_>, id: JobId, work: &Work) -> Result<(), Error> {
        let (call, rank) = (work.call, self.device.config.rank);
        tracing::debug!("rank {rank}: {call}");
        let (comm, table) = match work.comm {
            None => (self.alone()?, None),
            Some(address) => {
                if state.world.is_none() {
                    self.admit(state, id);
                    let pending = |state: &mut State| state.world.is_none() && state.current(id).is_some();
                    self.device.changed.wait_while(state, pending);
                }
                let Some(world) = state.world.clone() else { return Ok(()) };
                let table = state.exchange.communicator(address, rank).map_err(Error::Refused)?;
                (self.communicator(state, &world, &table, work)?, Some(table))
            }
        };
        comm.check(&call)?;
        self.admit(state, id);

        let Some(input) = self.input(state, id, work)? else { return Ok(()) };
        let operand = state.memory.read(work.operand);
        let mut output = vec![0; work.output.len()];
        state.in_use = table.is_some().then(|| comm.clone());
        let inputs = (Untyped(call.types.input, input), Untyped(call.types.operand, operand));
        MutexGuard::unlocked(state, || {
            comm.run(Operation::new(call, inputs, Untyped(call.types.output, &mut output)))
        })?;
        if state.current(id).is_none() {
            return Ok(());
        }

        if let Some(table) = table {
            state.exchange.set_sequences(table, &comm.sequences());
        }
        match work.output {
            Place::Memory(span) => state.memory.write(span, &output),
            Place::Stream { id, .. } => {
                // What other ranks have put there came first.
                state.collect_streams()?;
                state.streams.emit(id, output)?;
            }
        }
        Ok(())
    }

    /// The communicator of `table`, with the settings and sequence numbers in exchange memory.
    fn communicator(
        &mut self,
        state: &State,
        world: &Communicator,
        table: &Table,
        work: &Work,
    ) -> Result<Communicator, Error> {
        let unchanged = |comm: &&Communicator| comm.members().map(|(node, _)| node).eq(table.nodes());
        let comm = match self.comms.get(&table.address).filter(unchanged) {
            Some(comm) => comm.clone(),
            None => {
                // The driver has made the communicator already, and cannot be asked about F11.
                let options =
                    SubsetOptions::default().kept_apart().generation(state.exchange.generation(table));
                let comm = world.subset_with(&Vec::from_iter(table.nodes()), options)?;
                self.comms.insert(table.address, comm.clone());
                comm
            }
        };
        comm.set_sequences(&table.sequences())?;
        if comm.family() == Family::Firmware {
            let mut firmware = state.exchange.firmware(&self.firmware);
            // FPGAs work only if all ranks use the same memory (F14), so theirs is taken to be ours.
            firmware.host_buffers |= work.in_host_memory;
            comm.set_firmware(&firmware, &table.segments())?;
        }
        Ok(comm)
    }

    fn alone(&mut self) -> Result<Communicator, Error> {
        if let Some(alone) = &self.alone {
            return Ok(alone.clone());
        }
        let builder =
            ClusterBuilder::new().transport(TransportKind::Shm).f16_rounding(self.firmware.f16_rounding);
        // The address is only the name of a Unix socket (X6), which the command port makes unique.
        let port = self.device.config.port + self.device.config.rank as u16;
        let cluster = builder.own_rank(0).start_port(port).parse("127.255.255.254")?;
        Ok(self.alone.insert(accl_peer::join(&cluster, 0)?).clone())
    }

    /// The call's input, unless the call is dropped while it waits for that.
    fn input(&self, state: &mut Guard<'_>, id: JobId, work: &Work) -> Result<Option<Vec<u8>>, Error> {
        let len = work.input.len();
        let (rank, timeout) = (self.device.config.rank, self.device.config.cluster.timeout);
        if matches!(work.input, Place::Stream { .. }) {
            let starved = |state: &mut State| {
                state.streams.available() < len
                    && state.stream_failure.is_none()
                    && state.current(id).is_some()
            };
            self.device.changed.wait_while_for(state, starved, timeout);
        }
        let available = state.streams.available();
        match work.input {
            _ if state.current(id).is_none() => Ok(None),
            Place::Memory(span) => Ok(Some(state.memory.read(span))),
            Place::Stream { .. } if available >= len => Ok(Some(state.streams.take(len))),
            Place::Stream { .. } => Err(state.stream_failure.clone().map_or_else(
                || {
                    let wait = format!(
                        "timed out after {timeout:?} with {available} of {len} bytes of stream input"
                    );
                    Error::Failed(format!("rank {rank}: {}: {wait}", work.call))
                },
                Error::Peer,
            )),
        }
    }

    /// Lets the reply to the call's start go out.
    fn admit(&self, state: &mut State, id: JobId) {
        state.current(id).into_iter().for_each(|job| job.admitted = true);
        self.device.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    /// V2.
    #[test]
    fn the_drivers_eager_limit_counts_unless_there_are_cards() {
        for (transport, expected) in [(TransportKind::EmulatorTcp, 3072), (TransportKind::Tcp, 32768)] {
            let builder = ClusterBuilder::new().transport(transport).own_rank(0);
            let cluster = builder.parse("127.0.0.1\n127.0.0.1\n").unwrap();
            let config = Config { cluster, rank: 0, port: 5500, loopback: true, endpoints: None };
            let device = Device::new(config).unwrap();
            let mut worker = Worker::new(&device);
            worker.configure(&mut device.lock(), Setting::MaxEager, 3072).unwrap();
            worker.configure(&mut device.lock(), Setting::MaxRendezvous, 16384).unwrap();
            assert_eq!(worker.firmware.max_eager_bytes, expected);
        }
    }
}
