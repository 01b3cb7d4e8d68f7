//! The state machine that runs any schedule.

mod inbound;
mod memory;
mod outbound;
mod script;

use std::num::NonZeroU64;

pub use accl_simd::{View, ViewMut};
use memory::Memory;
pub use memory::{Buffers, CustomReduction};
use script::Scripts;

use crate::arithmetic::Arithmetic;
use crate::call::{Call, Op};
use crate::endpoint::{Endpoint, Envelope, Posting};
use crate::failure::{Cause, Failure};
use crate::group::{Channel, Group, Sequence};
use crate::header::{Stamp, TAG_ANY};
use crate::layout::Layouts;
use crate::links::{Hint, Links};
use crate::schedule::{Action, After, Algorithm, Schedule, Step};
use crate::settings::RankKind;
use crate::stamp::{self, Collective};
use crate::{Node, Rank};

/// A scratch or staging buffer larger than this is freed at the end of its call.
const MAX_KEPT_BYTES: usize = 64 << 20;

/// An output this large would only pass through the cache, so copies from shared memory go round it.
const MIN_STREAMED_BYTES: usize = 8 << 20;

/// What one attempt at some work came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It is finished.
    Done,
    /// It moved on, and now waits for a link.
    Moved,
    /// Nothing could be done.
    Stuck,
}

/// What a call runs on.
pub struct Ports<'a, L: ?Sized> {
    /// The communicator.
    pub group: &'a mut Group,
    /// The state of the links.
    pub endpoint: &'a mut Endpoint,
    /// The links.
    pub links: &'a mut L,
}

/// Runs one call at a time. It keeps its memory between calls, so later ones allocate nothing.
#[derive(Debug, Default)]
pub struct Machine {
    scripts: Scripts,
    /// One for each step of the round.
    cursors: Vec<Cursor>,
    /// The number of the next round.
    next_round: usize,
    /// The first step of the round that is not over.
    first: usize,
    /// Counts the sweeps over a round's steps.
    pass: u64,
    scratch: Vec<u8>,
    state: State,
}

/// How far one step has come.
#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    /// Payload bytes sent or received.
    bytes: usize,
    /// The start of an element that was cut by the network.
    carry: [u8; 8],
    /// The address of a write message that has been taken in part.
    message: Option<u64>,
    over: bool,
}

/// What the steps of a call share.
#[derive(Debug, Default)]
struct State {
    /// Numbers that no other call, and no other round, has on this rank.
    owner: u64,
    edition: u64,
    stamp: Stamp,
    channel: Channel,
    /// On the matched channel, the numbers of this call's own messages.
    sequence: Sequence,
    /// A recv on that channel, and the send that it has got.
    posting: Option<Posting>,
    envelope: Option<Envelope>,
    lanes: Vec<Lane>,
    /// The ranks that have been sent something and have not had all of it flushed.
    unflushed: Vec<Rank>,
    /// Whether one of them was sent something since the last flush.
    fresh: bool,
    /// The ranks that have an open window.
    offered: Vec<Rank>,
    /// The rank whose write is being reduced, among those that take turns.
    turn: Option<Rank>,
    /// A transfer converted to the wire's type, and the rank that it is for.
    staging: (Vec<u8>, Option<Rank>),
    send_blocked: bool,
    /// How often a round's last step looks for its message in one attempt, and the same if the
    /// step at work is that one.
    persistence: (u32, u32),
}

/// What a call knows about one other rank.
#[derive(Clone, Copy, Debug, Default)]
struct Lane {
    /// The last pass in which a step that receives from it, or sends to it, did not finish.
    blocked: [u64; 2],
    unflushed: bool,
    /// The address that it was offered.
    window: u64,
    /// The address that it offered, and whether that is in host memory.
    target: (u64, bool),
}

/// One step at work.
struct Worker<'a, 'b, L: ?Sized> {
    ports: &'a mut Ports<'b, L>,
    memory: Memory<'a>,
    state: &'a mut State,
    call: &'a Call,
    layouts: &'a Layouts,
}

impl Machine {
    /// Begins `call`. The one before must be done or abandoned.
    #[inline]
    pub fn start(&mut self, call: &Call, group: &mut Group, endpoint: &mut Endpoint) {
        let channel = group.roster.channel(group.rank, call);
        let receives = channel == Channel::Matched && call.op == Op::Recv;
        let posting = receives.then(|| endpoint.post(group.pattern(call.peer, call.tag), false));
        self.start_on(channel, posting, call, group, endpoint);
    }

    /// As [`start`](Self::start), given the call's channel. A recv on the matched channel has been
    /// posted already, and the machine ends that `posting`.
    #[inline]
    pub fn start_on(
        &mut self,
        channel: Channel,
        posting: Option<Posting>,
        call: &Call,
        group: &mut Group,
        endpoint: &mut Endpoint,
    ) {
        let state = &mut self.state;
        (state.owner, state.channel, state.posting, state.envelope) =
            (endpoint.unique(), channel, posting, None);
        state.sequence = Sequence::default();
        let serial = match channel {
            Channel::Matched if call.op == Op::Send => {
                Some(&mut group.sequences[call.peer][channel as usize].outbound)
            }
            _ => call.op.is_collective().then_some(&mut group.serial),
        };
        let serial = serial.map_or(0, |next| std::mem::replace(next, next.wrapping_add(1)));
        state.stamp = stamp::of(call, group.context | channel as u64, serial);
        let firmware = channel == Channel::Firmware;
        let rendezvous = firmware && Algorithm::choose(&group.roster, group.rank, call).is_rendezvous();
        if call.op.is_collective() {
            group.history.push(Collective { stamp: state.stamp, rendezvous });
        }
        if rendezvous {
            group.count_rendezvous(call);
        } else if firmware {
            group.largest_eager.include(call, group.roster.size());
        }
        if state.lanes.len() < group.roster.size() {
            state.lanes.resize(group.roster.size(), Lane::default());
        }
        self.cursors.clear();
        (self.next_round, self.first) = (0, 0);
    }

    /// Does all that can be done without waiting.
    ///
    /// Every attempt at one call takes the same schedule, communicator and buffers. After a failure
    /// the call must be abandoned.
    #[inline]
    pub fn advance<L: Links + ?Sized>(
        &mut self,
        schedule: &impl Schedule,
        ports: &mut Ports<'_, L>,
        buffers: &mut Buffers<'_>,
    ) -> Result<Progress, Box<Failure>> {
        let progress = self.run(schedule, ports, buffers)?;
        if progress == Progress::Done {
            self.release(ports.group, ports.endpoint);
        }
        Ok(progress)
    }

    /// Lets each attempt look `times` more for a message that is all that the call waits for.
    ///
    /// That notices it sooner than new attempts would, and suits a caller with nothing else to do.
    #[inline]
    pub fn persist(&mut self, times: u32) {
        self.state.persistence.0 = times;
    }

    /// Gives up the call. A link on which it sent half a message can send no more.
    pub fn abandon<L: Links + ?Sized>(&mut self, group: &Group, endpoint: &mut Endpoint, links: &mut L) {
        for rank in self.state.unflushed.drain(..) {
            endpoint.recall(links, group.roster.seats()[rank].node);
        }
        for (seat, lane) in group.roster.seats().iter().zip(&mut self.state.lanes) {
            lane.unflushed = false;
            endpoint.abandon(self.state.owner, seat.node);
            if lane.window != 0 && seat.kind == RankKind::Cpu {
                endpoint.abandon_window(seat.node, std::mem::take(&mut lane.window));
            }
        }
        (self.state.turn, self.state.staging.1, self.state.fresh) = (None, None, false);
        self.release(group, endpoint);
    }

    /// The steps that the last attempt stopped at.
    pub fn waiting(&self) -> impl Iterator<Item = &Step> {
        let steps = self.scripts.round().steps.iter().zip(&self.cursors).enumerate().skip(self.first);
        let open = steps.take_while(|(index, (step, _))| step.after != After::Fence || *index == self.first);
        open.filter(|(_, (step, cursor))| !cursor.over && may_start(step, &self.cursors))
            .map(|(_, (step, _))| step)
    }

    /// Whether the call has sent or taken anything.
    pub fn has_begun(&self) -> bool {
        self.next_round > 1
            || self.cursors.iter().any(|cursor| cursor.over || cursor.bytes > 0)
            || self.send_blocked()
    }

    /// The send that the call got, if it is a recv on the matched channel.
    #[inline]
    pub fn envelope(&self) -> Option<Envelope> {
        self.state.envelope
    }

    /// Whether the call is halfway through a message to `node`, so that no other can send there.
    pub fn is_sending(&self, endpoint: &Endpoint, node: Node) -> bool {
        endpoint.is_sending(self.state.owner, node)
    }

    /// The ranks whose links have not yet delivered what the call sent.
    pub fn unflushed(&self) -> &[Rank] {
        &self.state.unflushed
    }

    /// The scratch buffer, for the simulator to check what was lent from it.
    pub(crate) fn scratch(&self) -> &[u8] {
        &self.scratch
    }

    /// Whether the last attempt stopped at a link that had no room.
    #[inline]
    pub fn send_blocked(&self) -> bool {
        self.state.send_blocked || !self.state.unflushed.is_empty()
    }

    #[inline]
    fn run<L: Links + ?Sized>(
        &mut self,
        schedule: &impl Schedule,
        ports: &mut Ports<'_, L>,
        buffers: &mut Buffers<'_>,
    ) -> Result<Progress, Box<Failure>> {
        let (call, mut moved) = (schedule.call(), false);
        self.state.send_blocked = false;
        loop {
            if self.first < self.cursors.len() {
                if !self.pass(call, schedule.layouts(), ports, buffers)? {
                    break;
                }
                moved = true;
            } else if self.scripts.turn(schedule, ports.group, self.next_round) {
                (self.next_round, self.first) = (self.next_round + 1, 0);
                self.state.edition = ports.endpoint.unique();
                self.cursors.clear();
                self.cursors.resize(self.scripts.round().steps.len(), Cursor::default());
                let scratch = self.scripts.round().scratch * call.types.wire.width();
                if self.scratch.len() < scratch {
                    let failure = |cause| {
                        Failure::new(ports.group.rank, "making room for partial results".into(), cause)
                    };
                    crate::heap::resize(&mut self.scratch, scratch).map_err(|limit| failure(limit.into()))?;
                }
            } else {
                self.cursors.clear();
                self.state.flush(ports)?;
                if self.state.unflushed.is_empty() {
                    return Ok(Progress::Done);
                }
                return Ok(Progress::unless_done(moved));
            }
        }
        self.state.flush(ports)?;
        Ok(Progress::unless_done(moved))
    }

    /// Tries each step that may run, and says whether any moved.
    #[inline(never)]
    fn pass<L: Links + ?Sized>(
        &mut self,
        call: &Call,
        layouts: &Layouts,
        ports: &mut Ports<'_, L>,
        buffers: &mut Buffers<'_>,
    ) -> Result<bool, Box<Failure>> {
        self.pass += 1;
        let rounding = ports.group.roster.firmware().f16_rounding;
        let memory = Memory {
            streaming: buffers.output.view().size() >= MIN_STREAMED_BYTES && ports.group.roster.in_memory(),
            input: buffers.input,
            operand: buffers.operand,
            output: buffers.output.reborrow(),
            scratch: &mut self.scratch,
            reduction: buffers.reduction,
            types: call.types,
            arithmetic: Arithmetic { dtype: call.types.arithmetic(), function: call.function, rounding },
        };
        let mut worker = Worker { ports, memory, state: &mut self.state, call, layouts };
        let mut moved = false;
        let steps = &self.scripts.round().steps;
        for (index, step) in steps.iter().enumerate().skip(self.first) {
            if step.after == After::Fence && index != self.first {
                break;
            }
            if !self.cursors[index].over {
                let lane = step.lane().map(|(rank, sends)| (rank, usize::from(sends)));
                let free = lane.is_none_or(|(rank, way)| worker.state.lanes[rank].blocked[way] != self.pass);
                if free && may_start(step, &self.cursors) {
                    if worker.state.fresh && !matches!(lane, Some((_, 1))) {
                        worker.state.flush(worker.ports)?;
                    }
                    let last = index == self.first
                        && steps.get(index + 1).is_none_or(|next| next.after != After::Nothing);
                    worker.state.persistence.1 = if last { worker.state.persistence.0 } else { 0 };
                    let cursor = &mut self.cursors[index];
                    let progress = worker.work(step, cursor).map_err(|cause| failure(step, cause))?;
                    cursor.over = progress == Progress::Done;
                    moved |= progress != Progress::Stuck;
                }
                if let Some((rank, way)) = lane.filter(|_| !self.cursors[index].over) {
                    worker.state.lanes[rank].blocked[way] = self.pass;
                }
            }
            if index == self.first && self.cursors[index].over {
                self.first += 1;
            }
        }
        Ok(moved)
    }

    #[inline]
    fn release(&mut self, group: &Group, endpoint: &mut Endpoint) {
        if let Some(posting) = self.state.posting.take() {
            endpoint.end_receive(posting);
        }
        while let Some(rank) = self.state.offered.pop() {
            endpoint.close_window(
                group.roster.seats()[rank].node,
                std::mem::take(&mut self.state.lanes[rank].window),
            );
        }
        for buffer in [&mut self.scratch, &mut self.state.staging.0] {
            if buffer.len() > MAX_KEPT_BYTES {
                *buffer = Vec::new();
            }
        }
    }
}

impl State {
    /// The numbers of the call's messages to and from `rank`.
    #[inline]
    fn sequence<'a>(&'a mut self, group: &'a mut Group, rank: Rank) -> &'a mut Sequence {
        match self.channel {
            Channel::Matched => &mut self.sequence,
            channel => &mut group.sequences[rank][channel as usize],
        }
    }

    /// Pushes out what was sent, so that no peer waits while this rank computes or polls.
    #[inline]
    fn flush<L: Links + ?Sized>(&mut self, ports: &mut Ports<'_, L>) -> Result<(), Box<Failure>> {
        self.fresh = false;
        let mut kept = 0;
        for index in 0..self.unflushed.len() {
            let peer = self.unflushed[index];
            let flushed = ports.endpoint.flush(ports.links, ports.group.roster.seats()[peer].node).map_err(
                |error| {
                    Box::new(Failure { peer, step: format!("sending to rank {peer}"), cause: error.into() })
                },
            )?;
            self.lanes[peer].unflushed = !flushed;
            self.unflushed[kept] = peer;
            kept += usize::from(!flushed);
        }
        self.unflushed.truncate(kept);
        Ok(())
    }
}

impl<L: Links + ?Sized> Worker<'_, '_, L> {
    #[inline]
    fn work(&mut self, step: &Step, cursor: &mut Cursor) -> Result<Progress, Cause> {
        let len = step.len;
        match step.action {
            Action::Send { to, from, piece, stable, shared } => {
                let edition = NonZeroU64::new(self.state.edition).filter(|_| shared);
                let hint = Hint { stable, edition, ..Hint::default() };
                return self.send(to, (from, len, piece), hint, None, cursor);
            }
            Action::Put { to, from } => {
                return self.send(to, (from, len, len), Hint::default(), Some(self.call.stream_id), cursor);
            }
            Action::Offer { to, count } => return self.offer(to, count, len),
            Action::Write { to, from, offset } => return self.write(to, (from, len), offset, cursor),
            Action::Recv { from, ref landing } => return self.recv(from, landing, len, cursor),
            Action::AwaitOffer { from } => return self.await_offer(from, len),
            Action::AwaitWrite { from, ref landing, offset, takes_turns } => {
                return self.await_write(from, landing, (offset, len), takes_turns, cursor);
            }
            Action::Copy { from, into } => self.memory.copy(from, into, len),
            Action::Combine { left, right, into } => self.memory.combine(left, right, into, len),
        }
        Ok(Progress::Done)
    }

    /// Where blocks differ in length, makes the stamp name the one that crosses between this rank
    /// and `rank`. `side` is 0 for what is sent, and 1 for what is received.
    #[inline]
    fn restamp(&mut self, rank: Rank, side: usize) {
        if self.call.op.is_varied() {
            let count = self.layouts[side].as_ref().map_or(self.call.count, |layout| layout.block(rank).1);
            self.state.stamp.count = (count as u64).into();
        }
    }

    /// The tag of the call's messages (H3).
    #[inline]
    fn tag(&self) -> u32 {
        if self.call.op.is_collective() { TAG_ANY } else { self.call.tag }
    }
}

#[inline]
fn may_start(step: &Step, cursors: &[Cursor]) -> bool {
    !matches!(step.after, After::Step(earlier) if !cursors[earlier as usize].over)
}

#[cold]
fn failure(step: &Step, cause: Cause) -> Box<Failure> {
    Box::new(Failure { peer: step.lane().map_or(0, |(rank, _)| rank), step: step.to_string(), cause })
}

impl Progress {
    #[inline]
    fn unless_done(moved: bool) -> Self {
        if moved { Self::Moved } else { Self::Stuck }
    }
}
