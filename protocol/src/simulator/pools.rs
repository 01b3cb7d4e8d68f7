//! How many of an FPGA's receive buffers one call can fill.
//!
//! Senders run as far ahead as causality allows. Each transfer carries a vector *clock*: for every
//! FPGA, how many receives it must have finished before the transfer can be sent. The transfer may
//! fill buffers from that moment until its own receive ends (F12).

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use crate::Rank;
use crate::roster::Roster;
use crate::schedule::{Action, Algorithm, FirmwareAlgorithm, Plan, Round, Schedule, Step};

/// The worst case of one FPGA's receive buffers, in a call that starts with all of them free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pool {
    /// The FPGA.
    pub rank: Rank,
    /// How many buffers it has.
    pub buffers: usize,
    /// The most messages that can be waiting for it at once.
    pub peak: usize,
    /// The most messages that one of its receives spans.
    pub longest_receive: usize,
}

impl Pool {
    /// Whether a message can arrive with no buffer free.
    pub fn overflows(&self) -> bool {
        self.peak > self.buffers
    }

    /// Whether it would wait for ever for a free buffer (F12). In an eager call a rank hears from
    /// only one other, so later messages cannot crowd out the ones that it waits for.
    pub fn deadlocks(&self) -> bool {
        self.longest_receive > self.buffers
    }
}

pub(super) fn worst_cases(roster: &Roster, parts: &[Vec<Plan>]) -> Vec<Pool> {
    let fpgas: Vec<Rank> = (0..roster.size()).filter(|&rank| roster.is_fpga(rank)).collect();
    let start = Rc::new(vec![0; fpgas.len()]);
    let mut walkers: Vec<Walker<'_>> = (parts.iter().enumerate())
        .map(|(rank, plans)| Walker {
            rank,
            column: fpgas.binary_search(&rank).ok(),
            plans,
            clock: start.clone(),
            ..Walker::default()
        })
        .collect();
    let (mut flights, mut ready) = (Flights::new(), VecDeque::from_iter(0..roster.size()));
    while let Some(rank) = ready.pop_front() {
        walkers[rank].walk(roster, &mut flights, &mut ready);
    }
    let pool = |&rank: &Rank| {
        let Walker { changes, longest_receive, .. } = &walkers[rank];
        let levels = changes.iter().scan(0, |level, change| {
            *level += change;
            Some(*level as usize)
        });
        let buffers = roster.firmware().rx_buffer_count;
        Pool { rank, buffers, peak: levels.max().unwrap_or(0), longest_receive: *longest_receive }
    };
    fpgas.iter().map(pool).collect()
}

/// The transfers under way, by sender and receiver.
type Flights = HashMap<(Rank, Rank), VecDeque<Transfer>>;

struct Transfer {
    elements: usize,
    messages: usize,
    clock: Rc<Vec<i32>>,
}

/// Takes one rank's eager steps one at a time, as the firmware does.
#[derive(Default)]
struct Walker<'a> {
    rank: Rank,
    /// An FPGA's place in the clocks.
    column: Option<usize>,
    plans: &'a [Plan],
    round: Round,
    next_round: usize,
    next_step: usize,
    clock: Rc<Vec<i32>>,
    /// The elements and messages that the current receive has taken.
    taken: (usize, usize),
    /// By number of finished receives, the change in the messages that can be waiting.
    changes: Vec<isize>,
    longest_receive: usize,
}

impl Walker<'_> {
    /// Goes on until a receive lacks its transfer.
    fn walk(&mut self, roster: &Roster, flights: &mut Flights, ready: &mut VecDeque<Rank>) {
        while let Some(Step { action, len, .. }) = self.step(roster) {
            match action {
                Action::Send { to, piece, .. } => {
                    let flight = flights.entry((self.rank, to)).or_default();
                    ready.extend(flight.is_empty().then_some(to));
                    for start in (0..len).step_by(piece.max(1)) {
                        let elements = piece.min(len - start);
                        let bytes = elements * self.plans[0].call.types.wire.width();
                        let messages = bytes.div_ceil(roster.segment(self.rank, to, bytes));
                        flight.push_back(Transfer { elements, messages, clock: self.clock.clone() });
                    }
                }
                Action::Recv { from, .. } => {
                    while self.taken.0 < len {
                        match flights.get_mut(&(from, self.rank)).and_then(VecDeque::pop_front) {
                            Some(transfer) => self.take(transfer),
                            None => return,
                        }
                    }
                    self.finish_receive();
                }
                _ => {}
            }
            self.next_step += 1;
        }
    }

    fn step(&mut self, roster: &Roster) -> Option<Step> {
        while self.next_step >= self.round.steps.len() {
            let (plan, later) = self.plans.split_first()?;
            let eager = plan.algorithm == Algorithm::Firmware(FirmwareAlgorithm::Eager);
            if eager && plan.fill(roster, self.next_round, &mut self.round) {
                (self.next_round, self.next_step) = (self.next_round + 1, 0);
            } else {
                self.round.steps.clear();
                (self.plans, self.next_round) = (later, 0);
            }
        }
        Some(self.round.steps[self.next_step])
    }

    fn take(&mut self, Transfer { elements, messages, mut clock }: Transfer) {
        self.taken = (self.taken.0 + elements, self.taken.1 + messages);
        if let Some(column) = self.column {
            self.changes.resize(self.clock[column] as usize + 2, 0);
            self.changes[clock[column] as usize] += messages as isize;
        }
        // Merging into the transfer's clock spares a copy, since ours is usually still in flight.
        let merged = Rc::make_mut(&mut clock);
        merged.iter_mut().zip(self.clock.iter()).for_each(|(theirs, &ours)| *theirs = ours.max(*theirs));
        self.clock = clock;
    }

    fn finish_receive(&mut self) {
        let (_, messages) = std::mem::take(&mut self.taken);
        if let Some(column) = self.column {
            let finished = &mut Rc::make_mut(&mut self.clock)[column];
            *finished += 1;
            self.changes[*finished as usize] -= messages as isize;
            self.longest_receive = self.longest_receive.max(messages);
        }
    }
}
