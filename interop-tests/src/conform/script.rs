//! A case on one cluster: whether it can run there, each host's orders, and what they must give.

use std::collections::{HashMap, VecDeque};

use accl_peer::cluster::Cluster;
use accl_protocol::call::{Call, Op};
use accl_protocol::element::DType;
use accl_protocol::faults::{self, F7_SLOTS};
use accl_protocol::roster::Roster;
use accl_protocol::settings::{Family, Fault};
use accl_protocol::{Node, Rank};

use super::case::{Act, Case, Step, Values};
use super::report::Verdict;
use crate::host::{Memory, Order};
use crate::model::{self, Array, Model};

/// The most bytes in the buffers of one call, over all ranks. Only a cluster file's sizes reach it.
const MAX_CALL_BYTES: usize = 128 << 20;

/// The most messages in one transfer of a card that is a C simulation (F9).
const MAX_SIMULATED_SEGMENTS: usize = 16;

/// A case whose seats have been given nodes.
pub(super) struct Script<'a> {
    pub case: &'a Case,
    /// The node in each seat.
    pub nodes: Vec<Node>,
    /// The members of each step's communicator.
    pub comms: Vec<Vec<Node>>,
    /// By node: the entries that the case leaves in an FPGA's queue (F7).
    pub leaks: Vec<usize>,
    pub rosters: Vec<Roster>,
}

/// One call of one rank.
pub(super) struct Line {
    pub order: Order,
    /// What the call gives. For a stream_put, what the stream gets.
    pub result: Array,
}

impl<'a> Script<'a> {
    /// Seats `case` in `cluster`, where `other` says which nodes are not this process's.
    /// `native` are the settings that the case is written for.
    pub fn new(
        case: &'a Case,
        cluster: &Cluster,
        native: &Cluster,
        other: impl Fn(Node) -> bool,
    ) -> Result<Self, Verdict> {
        let unsupported = |reason: String| Err(Verdict::Unsupported(reason));
        let Some(nodes) = seat(case, cluster.ranks.len(), other) else {
            return unsupported(format!("it needs {} ranks", case.ranks()));
        };
        if native.firmware.host_buffers && !cluster.firmware.host_buffers {
            return unsupported("it needs host_buffers".into());
        }
        let comms = Vec::from_iter(
            case.steps.iter().map(|step| Vec::from_iter(step.members.iter().map(|&at| nodes[at]))),
        );
        let rosters = Vec::from_iter(comms.iter().map(|nodes| subset(&cluster.roster(), nodes)));
        let mut script =
            Self { case, nodes, comms, leaks: vec![0; cluster.ranks.len()], rosters: Vec::new() };
        for (step, roster) in case.steps.iter().zip(&rosters) {
            let meant = subset(&native.roster(), &vec![0; roster.size()]);
            step.acts
                .iter()
                .try_for_each(|act| script.screen(act, [roster, &meant], cluster.transport.is_emulator()))?;
        }
        match script.leaks.iter().position(|&leaks| leaks >= F7_SLOTS) {
            Some(rank) => {
                Err(Verdict::KnownFault(format!("F7: its receives would fill a queue of FPGA rank {rank}")))
            }
            None => Ok(Self { rosters, ..script }),
        }
    }

    /// For each step, each rank's calls. Their messages go to `model`.
    pub fn lines(&self, model: &mut Model) -> Vec<Vec<Vec<Line>>> {
        let mut writer =
            Writer { model, values: self.case.values, streams: HashMap::new(), rng: seed(&self.case.id) };
        self.case.steps.iter().zip(&self.rosters).map(|(step, roster)| writer.step(step, roster)).collect()
    }

    /// Turns down a call that cannot run on `roster`, or would not be what it is on `meant`.
    fn screen(&mut self, act: &Act, [roster, meant]: [&Roster; 2], emulated: bool) -> Result<(), Verdict> {
        let (call, rank) = (act.resolve(roster), act.rank.unwrap_or(0));
        let unsupported = |reason: &str| Err(Verdict::Unsupported(reason.into()));
        let blocks = (0..roster.size())
            .map(|rank| call.blocks(rank, roster.size()))
            .map(|(reads, writes)| reads + writes);
        if blocks.sum::<usize>().saturating_mul(call.count * call.types.full().width()) > MAX_CALL_BYTES {
            return unsupported(&format!("with these settings its buffers take over {MAX_CALL_BYTES} bytes"));
        } else if self.case.values == Values::Ties && !order_is_fixed(roster, &call) {
            return unsupported("these schedules choose their own order of operands");
        }
        if call.op == Op::Nop && roster.is_fpga(rank) && roster.medium().cards {
            return unsupported("a card's driver turns nop into a reset, or into the call before it (V4)");
        }
        if act.sends > 1 && !roster.has_fpga() {
            return unsupported("CPU ranks check that a recv has the count of its send (X1)");
        }
        match [model::is_rendezvous(roster, &call), model::is_rendezvous(meant, &act.resolve(meant))] {
            [true, false] => return unsupported("it is about an eager call, and max_eager_bytes is too low"),
            [false, true] => return unsupported("it is about a rendezvous, and max_eager_bytes is too high"),
            _ => {}
        }
        if let Err(refusal) = faults::check(roster, rank, &call) {
            let text = format!("{}: FPGA rank {} {}", refusal.fault, refusal.rank, refusal.effect);
            let lacking = matches!(refusal.fault, Fault::U1 | Fault::U2 | Fault::U4);
            return Err(if lacking { Verdict::Unsupported(text) } else { Verdict::KnownFault(text) });
        }
        if let Some(risk) =
            faults::risks(roster, rank, &call, emulated).iter().find(|risk| risk.fault == Fault::F9)
        {
            return Err(Verdict::KnownFault(format!("F9: FPGA rank {} {}", risk.rank, risk.condition)));
        }
        if hangs_a_simulated_card(roster, rank, &call) {
            return unsupported(&format!(
                "with these settings a transfer has over {MAX_SIMULATED_SEGMENTS} messages, which hangs a card \
                 in C simulation (F9); on hardware, run it with --fixed-faults F9"
            ));
        }
        if !matches!(call.op, Op::Send | Op::StreamPut)
            && !roster.firmware().fixed_faults.contains(&Fault::F7)
        {
            faults::receives(roster, rank, &call, |receive| {
                if roster.is_fpga(receive.to) {
                    self.leaks[roster.seats()[receive.to].node] +=
                        (receive.messages - 1) * receive.times + act.sends - 1;
                }
            });
        }
        Ok(())
    }
}

/// Nothing tells a simulated card from a real one. A card's eager limit is 32 buffers of the default
/// size, so the cases at that limit would reach this.
fn hangs_a_simulated_card(roster: &Roster, rank: Rank, call: &Call) -> bool {
    let mut longest = 0;
    faults::receives(roster, rank, call, |receive| {
        if roster.is_fpga(receive.from) {
            longest = longest.max(receive.segments);
        }
    });
    longest > MAX_SIMULATED_SEGMENTS && !roster.firmware().fixed_faults.contains(&Fault::F9)
}

/// Gives each seat a node of its kind, or of the other kind if there are too few.
fn seat(case: &Case, size: usize, other: impl Fn(Node) -> bool) -> Option<Vec<Node>> {
    let mut free = Vec::from_iter(0..size);
    let mut take = |kind: Option<char>| {
        let at = free.iter().position(|&node| kind.is_none_or(|kind| other(node) == (kind == 'f')))?;
        Some(free.remove(at))
    };
    let preferred = Vec::from_iter(case.seats.chars().map(|kind| take(Some(kind))));
    let mut nodes: Vec<Node> =
        preferred.into_iter().map(|node| node.or_else(|| take(None))).collect::<Option<_>>()?;
    if nodes.iter().all(|&node| other(node) == other(nodes[0])) {
        nodes.sort_unstable();
    }
    Some(nodes)
}

fn subset(world: &Roster, nodes: &[Node]) -> Roster {
    let seats = nodes.iter().map(|&node| world.seats()[node]).collect();
    Roster::new(seats, world.firmware().clone(), world.family(), world.medium())
}

/// Whether the model's result is the only right one whatever the data.
fn order_is_fixed(roster: &Roster, call: &Call) -> bool {
    match roster.family() {
        _ if !call.op.is_collective() => true,
        Family::Firmware => !model::reduces_in_arrival_order(roster, call),
        Family::Tuned => !call.op.reduces() && !call.types.compressed(),
    }
}

fn seed(id: &str) -> fastrand::Rng {
    fastrand::Rng::with_seed(crc32fast::hash(id.as_bytes()).into())
}

/// Makes up the inputs, and follows them through the model and the ranks' streams.
struct Writer<'a> {
    model: &'a mut Model,
    values: Values,
    streams: HashMap<Node, VecDeque<u8>>,
    rng: fastrand::Rng,
}

impl Writer<'_> {
    fn step(&mut self, step: &Step, roster: &Roster) -> Vec<Vec<Line>> {
        let mut lines = Vec::from_iter((0..roster.size()).map(|_| Vec::new()));
        for act in &step.acts {
            let (call, ranks) =
                (act.resolve(roster), act.rank.map_or(0..roster.size(), |rank| rank..rank + 1));
            let memory = act.memory.map(|memory| memory.unwrap_or(Memory::usual(roster.firmware())));
            let orders = Vec::from_iter(ranks.clone().map(|rank| self.order(roster, rank, &call, memory)));
            let results = match (act.rank, &orders[..]) {
                (Some(rank), [(order, input)]) => {
                    let operand = Array::from_bytes(order.operand.dtype, &order.operand.data.0);
                    vec![self.model.single(roster, rank, &call, input, &operand).expect("a send comes first")]
                }
                _ => self.model.collective(
                    roster,
                    &call,
                    &Vec::from_iter(orders.iter().map(|pair| pair.1.clone())),
                ),
            };
            for ((rank, (order, _)), result) in ranks.zip(orders).zip(results) {
                if call.op == Op::StreamPut || memory[1] == Memory::Stream {
                    let owner = if call.op == Op::StreamPut { call.peer } else { rank };
                    self.streams.entry(roster.seats()[owner].node).or_default().extend(result.bytes());
                }
                lines[rank].push(Line { order, result });
            }
        }
        lines
    }

    /// The order of `rank`, and its input.
    fn order(&mut self, roster: &Roster, rank: Rank, call: &Call, memory: [Memory; 2]) -> (Order, Array) {
        let mut order = Order::new(0, call, (rank, roster.size()), memory);
        let exact = !order_is_fixed(roster, call);
        for buffer in [&mut order.input, &mut order.operand] {
            buffer.data.0 = self.data(buffer.dtype, buffer.stored() / buffer.dtype.width(), exact).bytes();
        }
        let mut input = order.input.data.0.clone();
        if memory[0] == Memory::Stream {
            input.extend(
                self.streams.entry(roster.seats()[rank].node).or_default().drain(..order.input.bytes),
            );
        }
        (order, Array::from_bytes(call.types.input, &input))
    }

    fn data(&mut self, dtype: DType, len: usize, exact: bool) -> Array {
        let (rng, ties) = (&mut self.rng, self.values == Values::Ties);
        if matches!(dtype, DType::I32 | DType::I64) {
            let bytes = Vec::from_iter(std::iter::repeat_with(|| rng.u8(..)).take(len * dtype.width()));
            return Array::from_bytes(dtype, &bytes);
        }
        let value = |_| match () {
            () if ties => [0.0, -0.0, 0.0, -0.0, f64::NAN, -1.0][rng.usize(..6)],
            // The sum of eight is exact even in f16.
            () if exact => rng.i32(-200..=200).into(),
            // Neither these nor their sums are subnormal, which an FPGA may flush.
            () => (1.0 + rng.f64() * 99.0) * if rng.bool() { 1.0 } else { -1.0 },
        };
        Array::from_values(dtype, (0..len).map(value))
    }
}
