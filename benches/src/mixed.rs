//! Times calls in a cluster with FPGAs, whose hosts are driven through their agents.
//!
//! The hosts keep iterations apart, since ACCL's barrier cannot (F10). The control network is slow
//! and uneven, so an iteration starts with an untimed eager allgather that lines the ranks up. Each
//! host times its own calls, and an iteration's time is the slowest rank's.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use accl_interop::host::{Device, Limit, Memory, Order};
use accl_interop::rig::{Others, Rig, RigError, Start};
use accl_peer::cluster::Cluster;
use accl_peer::{Call, DType, Fault, Op};
use accl_protocol::faults;
use accl_protocol::roster::Roster;
use accl_protocol::schedule::Algorithm;

use crate::pattern::Pattern;
use crate::results::{Platform, Row};
use crate::sweep::Sweep;
use crate::timing::{MAX_ITERATIONS, MIN_ITERATIONS};
use crate::workload::{Cell, Workload};

/// A running cluster whose ranks this process drives.
pub struct Mixed {
    rig: Rig,
    roster: Roster,
    timeout: Duration,
}

impl Mixed {
    /// Starts `cluster`. This process runs the ranks that have no agent.
    pub fn start(cluster: &Cluster, agents: BTreeMap<usize, SocketAddr>) -> Result<Self, RigError> {
        let timeout = cluster.timeout;
        let start = Start { timeout, call_timeout: timeout, watched: false };
        Ok(Self {
            rig: Rig::start(cluster, &Others::Agents(agents), start)?,
            roster: cluster.roster(),
            timeout,
        })
    }

    /// What runs the ranks, going by what the agents say.
    pub fn platform(&self) -> Platform {
        let any = |device| (0..self.roster.size()).any(|node| self.rig.device(node) == device);
        match () {
            () if any(Device::Emulator) => Platform::Emulator,
            () if any(Device::Hardware) => Platform::Hardware,
            () => Platform::Cpu,
        }
    }

    /// Measures `cell`, and checks its result.
    ///
    /// # Errors
    ///
    /// After [`RigError::Unsupported`], which says why the cell was skipped, other cells can follow.
    pub fn measure(&mut self, sweep: &Sweep, cell: &Cell) -> Result<Row, RigError> {
        if !cell.workload.is_in_firmware() {
            return Err(RigError::Unsupported("an FPGA has no such call".into()));
        }
        self.screen(&cell.call)?;
        let (size, began) = (self.roster.size(), Instant::now());
        let orders = Vec::from_iter((0..size).map(|rank| self.orders(rank, cell, sweep.window)));
        self.prepare(&orders)?;
        while self.iterate(cell, sweep.window).map(|_| began.elapsed() < sweep.budget / 4)? {}
        let (mut times, began) = (Vec::new(), Instant::now());
        let fitting =
            |done| done < MIN_ITERATIONS || (done < MAX_ITERATIONS && began.elapsed() < sweep.budget);
        while sweep.iterations.map_or(fitting(times.len()), |wanted| times.len() < wanted) {
            times.push(self.iterate(cell, sweep.window)?);
        }
        // The checked call has fresh buffers, since an FPGA's reduce_scatter spoils its input (C8).
        self.prepare(&orders)?;
        self.iterate(cell, sweep.window)?;
        self.check(&orders)?;
        let algorithm = Algorithm::choose(&self.roster, 0, &cell.call).to_string();
        Ok(Row {
            platform: self.platform(),
            ..Row::new(&self.rig.cluster, cell, algorithm, false, &mut times)
        })
    }

    /// Turns down a call that is refused, or that would hang an FPGA when it is repeated.
    fn screen(&self, call: &Call) -> Result<(), RigError> {
        let (roster, skip) = (&self.roster, |reason: String| RigError::Unsupported(reason));
        let mut sides = vec![(0, *call)];
        if call.op == Op::Send {
            sides.push((call.peer, Self::toward(0, Op::Send, call)));
        }
        for (rank, call) in sides {
            roster.validate(&call).map_err(|invalid| skip(invalid.to_string()))?;
            faults::check(roster, rank, &call).map_err(|refusal| skip(refusal.to_string()))?;
            let mut leaking = None;
            faults::receives(roster, rank, &call, |receive| {
                leaking =
                    leaking.or(Some(receive.to).filter(|&to| receive.messages > 1 && roster.is_fpga(to)));
            });
            let risks = faults::risks(roster, rank, &call, self.platform() == Platform::Emulator);
            if let Some(rank) = leaking.filter(|_| !roster.firmware().fixed_faults.contains(&Fault::F7)) {
                return Err(skip(format!(
                    "firmware fault F7: repeating it would fill a queue of FPGA rank {rank}"
                )));
            } else if let Some(risk) = risks.iter().find(|risk| risk.fault == Fault::F9) {
                return Err(skip(format!("firmware fault {risk}")));
            }
        }
        Ok(())
    }

    /// The calls of `rank` in one iteration. The first lines the ranks up, and is not timed.
    fn orders(&self, rank: usize, cell: &Cell, window: usize) -> Vec<Order> {
        let (size, call) = (self.roster.size(), cell.call);
        // Allgather on one FPGA loses a receive buffer each time (C14), and a card has no nop (V4).
        let line_up = Call::new(if size > 1 { Op::Allgather } else { Op::Copy }, 1, DType::I32);
        let (other, mut answer) = (if rank == 0 { call.peer } else { 0 }, Call::new(Op::Send, 1, DType::I32));
        answer.tag = call.tag;
        let [send, recv] = [Op::Send, Op::Recv].map(|op| Self::toward(other, op, &call));
        let timed = match (cell.workload, rank == 0) {
            _ if call.op == Op::Send && rank != 0 && rank != call.peer => vec![],
            (Workload::Pingpong, true) => vec![send, recv],
            (Workload::Pingpong, false) => vec![recv, send],
            (Workload::Bandwidth, true) => {
                [vec![send; window], vec![Self::toward(other, Op::Recv, &answer)]].concat()
            }
            (Workload::Bandwidth, false) => [vec![recv; window], vec![answer]].concat(),
            _ if size == 1 && call.op == Op::Allgather => vec![Self::toward(0, Op::Copy, &call)],
            _ => vec![call],
        };
        let order = |call: Call| {
            let mut order = Order::new(0, &call, (rank, size), [Memory::usual(self.roster.firmware()); 2]);
            order.input.data.0 = order.input.contents();
            Pattern::new(call, size).fill(rank, &mut order.input.data.0);
            order
        };
        std::iter::once(line_up).chain(timed).map(order).collect()
    }

    fn toward(peer: usize, op: Op, like: &Call) -> Call {
        let mut call = *like;
        (call.op, call.peer) = (op, peer);
        call
    }

    fn prepare(&mut self, orders: &[Vec<Order>]) -> Result<(), RigError> {
        let (nodes, limit) = self.everyone();
        self.rig.each(&nodes, &limit, |rank, host| host.prepare(orders[rank].clone(), &limit)).map(drop)
    }

    /// One iteration, and its time in nanoseconds.
    fn iterate(&mut self, cell: &Cell, window: usize) -> Result<i64, RigError> {
        let (nodes, limit) = self.everyone();
        let times = self.rig.each(&nodes, &limit, |_, host| host.run(1, &limit))?;
        let of = |times: &Vec<Duration>| times.iter().skip(1).sum::<Duration>().as_nanos() as i64;
        Ok(match cell.workload {
            Workload::Pingpong => of(&times[0]) / 2,
            Workload::Bandwidth => of(&times[0]) / window as i64,
            _ => times.iter().map(of).max().unwrap_or(0),
        })
    }

    fn check(&mut self, orders: &[Vec<Order>]) -> Result<(), RigError> {
        let (nodes, limit) = self.everyone();
        let outputs = self.rig.each(&nodes, &limit, |_, host| host.outputs(&limit))?;
        for (rank, index, order) in nodes
            .iter()
            .flat_map(|&rank| orders[rank].iter().enumerate().map(move |(at, order)| (rank, at, order)))
        {
            let (call, output) = (order.call(), outputs[rank].get(index).map_or(&[][..], |hex| &hex.0));
            let checked = match output.len() {
                len if len == order.output.bytes => Pattern::new(call, nodes.len()).check(rank, output),
                len => Err(format!("it has {len} bytes; expected {}", order.output.bytes)),
            };
            checked.map_err(|reason| {
                RigError::Failed(format!("rank {rank}: {call} gave a wrong result: {reason}"))
            })?;
        }
        Ok(())
    }

    fn everyone(&self) -> (Vec<usize>, Limit) {
        ((0..self.roster.size()).collect(), Limit::new(self.timeout))
    }
}
