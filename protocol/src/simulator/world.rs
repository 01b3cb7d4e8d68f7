//! Every rank of one communicator, taking turns on one thread.

use std::collections::VecDeque;
use std::sync::Arc;

use super::flaw::{Finding, Flaw, Wait};
use super::labels::LABEL;
use super::network::{Loan, Network, Sent, Traffic};
use crate::Rank;
use crate::endpoint::{Endpoint, Streams};
use crate::group::{Group, Sequence};
use crate::header::Header;
use crate::machine::{Buffers, Machine, Ports, Progress, View};
use crate::roster::{Roster, Seat};
use crate::schedule::Schedule;
use crate::settings::RankKind;

/// One call of one rank.
pub struct Job<'a, S> {
    /// The rank that makes it.
    pub rank: Rank,
    /// Its part in the call.
    pub schedule: S,
    /// Its buffers.
    pub buffers: Buffers<'a>,
}

/// The ranks of a communicator, and a network between them.
pub struct World {
    seed: u64,
    network: Network,
    players: Vec<Player>,
}

struct Player {
    group: Group,
    endpoint: Endpoint,
    machine: Machine,
    /// Whether the machine is in a call.
    busy: bool,
}

impl World {
    /// The ranks of `roster`, which takes memory in proportion to the square of their number.
    ///
    /// Seed 0 gives an ideal network. With any other, some ranks are slow, messages are late, payloads
    /// are cut anywhere, and links are small unless the seed is a multiple of 3. With an odd seed, they
    /// act on [`Hint`](crate::links::Hint)s as shared memory does, and a false one is a flaw.
    pub fn new(roster: &Roster, seed: u64) -> Self {
        Self::build(roster, seed, LABEL, |seat| seat.max_segment_size)
    }

    /// A world in which each label stands for `label_bytes`, and the network counts the cuts.
    pub(super) fn for_labels(roster: &Roster, seed: u64, label_bytes: usize) -> Self {
        Self::build(roster, seed, label_bytes, |_| super::MAX_LABELS * LABEL)
    }

    /// Runs `jobs` to their ends, each rank's in order. After a flaw the world is of no more use.
    pub fn run<'a, S: Schedule>(
        &mut self,
        jobs: impl IntoIterator<Item = Job<'a, S>>,
    ) -> Result<(), Finding> {
        let mut queues: Vec<VecDeque<Job<'a, S>>> = self.players.iter().map(|_| VecDeque::new()).collect();
        jobs.into_iter().for_each(|job| queues[job.rank].push_back(job));
        self.play(&mut queues).map_err(|flaw| Finding { seed: self.seed, flaw })
    }

    /// The seed of its network.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// What has crossed each link that was used, in order of sender and then receiver.
    pub fn traffic(&self) -> Vec<Traffic> {
        self.network.traffic()
    }

    /// Keeps a copy of every message from now on.
    pub fn record(&mut self) {
        self.network.log.get_or_insert_default();
    }

    /// The messages since [`record`](Self::record), in the order that they were sent.
    pub fn recorded(&self) -> &[Sent] {
        self.network.log.as_deref().unwrap_or_default()
    }

    /// Puts a message on a link, as a peer that is not simulated might.
    ///
    /// # Panics
    ///
    /// If the payload is not as long as the header says.
    pub fn inject(&mut self, from: Rank, to: Rank, header: Header, payload: &[u8]) {
        assert_eq!(header.payload_len(), payload.len());
        self.network.inject(from, to, header, payload);
    }

    /// Sets every sequence number of every rank.
    pub fn set_sequences(&mut self, next: u32) {
        for player in &mut self.players {
            player.group.sequences.as_flattened_mut().fill(Sequence { inbound: next, outbound: next });
        }
    }

    /// What has arrived for the streams of `rank`.
    pub fn streams(&mut self, rank: Rank) -> &mut Streams {
        self.players[rank].endpoint.streams()
    }

    fn build(roster: &Roster, seed: u64, label_bytes: usize, segment: impl Fn(&Seat) -> usize) -> Self {
        let view = |kind: Option<RankKind>| {
            let seats = roster.seats().iter().enumerate().map(|(node, seat)| Seat {
                node,
                kind: kind.unwrap_or(seat.kind),
                max_segment_size: segment(seat),
                ..*seat
            });
            Arc::new(Roster::new(
                seats.collect(),
                roster.firmware().clone(),
                roster.family(),
                roster.medium(),
            ))
        };
        // An FPGA takes every rank for another FPGA.
        let views = [view(None), view(Some(RankKind::Fpga))];
        let players = (0..roster.size()).map(|rank| {
            let view = &views[usize::from(roster.is_fpga(rank))];
            Player {
                group: Group::new(view.clone(), rank, 0),
                endpoint: Endpoint::new(rank, view.seats().iter().map(|seat| seat.kind)),
                machine: Machine::default(),
                busy: false,
            }
        });
        Self {
            seed,
            network: Network::new(Arc::new(roster.clone()), seed, label_bytes),
            players: players.collect(),
        }
    }

    fn play<S: Schedule>(&mut self, queues: &mut [VecDeque<Job<'_, S>>]) -> Result<(), Flaw> {
        let ranks = 0..self.players.len();
        ranks.clone().for_each(|rank| self.network.wake(rank));
        // Once no rank has news, each attends to its other links, as a wait does after a while.
        while !self.network.is_quiet() {
            while let Some(rank) = self.network.next_turn() {
                self.turn(rank, &mut queues[rank])?;
                self.audit(queues)?;
            }
            let finished = queues.iter().all(VecDeque::is_empty);
            for rank in ranks.clone() {
                self.sweep(rank, finished);
                self.audit(queues)?;
            }
        }
        let waits: Vec<Wait> = ranks.clone().filter_map(|rank| self.players[rank].wait(rank)).collect();
        if queues.iter().any(|queue| !queue.is_empty()) {
            return Err(Flaw::Deadlock(waits));
        }
        for (to, player) in self.players.iter().enumerate() {
            for from in ranks.clone() {
                if let Some(messages) = player.endpoint.describe_held(from) {
                    return Err(Flaw::Unclaimed { from, to, messages });
                }
            }
        }
        Ok(())
    }

    fn turn<S: Schedule>(&mut self, rank: Rank, queue: &mut VecDeque<Job<'_, S>>) -> Result<(), Flaw> {
        let Some(job) = queue.front_mut() else { return Ok(()) };
        let Player { group, endpoint, machine, busy } = &mut self.players[rank];
        if !std::mem::replace(busy, true) {
            machine.start(job.schedule.call(), group, endpoint);
        }
        let mut ports = Ports { group, endpoint, links: &mut self.network.port(rank) };
        let progress = machine.advance(&job.schedule, &mut ports, &mut job.buffers);
        match progress.map_err(|failure| Flaw::Failed { rank, failure })? {
            Progress::Done => {
                *busy = false;
                queue.pop_front();
                self.network.wake(rank);
            }
            Progress::Stuck if self.network.chance() => self.sweep(rank, false),
            Progress::Moved | Progress::Stuck => {}
        }
        Ok(())
    }

    fn sweep(&mut self, rank: Rank, everything: bool) {
        let Player { endpoint, machine, busy, .. } = &mut self.players[rank];
        if endpoint.sweep(&mut self.network.port(rank), everything || (*busy && machine.send_blocked())) {
            self.network.wake(rank);
        }
    }

    /// Checks that what the last turn read of other ranks' loans is still in their memory.
    fn audit<S>(&mut self, queues: &[VecDeque<Job<'_, S>>]) -> Result<(), Flaw> {
        for Loan { from, to, address, bytes } in self.network.loans.drain(..) {
            let holds = |memory: View<'_>| {
                let range = address.checked_sub(memory.address()).map(|at| at..at + bytes.len());
                range.is_some_and(|range| range.end <= memory.size() && memory.get(range) == bytes)
            };
            let kept = queues[from].front().is_some_and(|Job { buffers, .. }| {
                [buffers.input, buffers.output.view(), self.players[from].machine.scratch().into()]
                    .into_iter()
                    .any(holds)
            });
            if !kept {
                return Err(Flaw::FalseHint { from, to, hint: "stable" });
            }
        }
        self.network.flaw.take().map_or(Ok(()), Err)
    }
}

impl Player {
    fn wait(&self, rank: Rank) -> Option<Wait> {
        let machine = Some(&self.machine).filter(|_| self.busy)?;
        let step = machine.waiting().find_map(|step| Some((step.lane()?.0, step.to_string())));
        let unflushed = || machine.unflushed().first().map(|&peer| (peer, format!("sending to rank {peer}")));
        step.or_else(unflushed).map(|(peer, step)| Wait { rank, peer, step })
    }
}
