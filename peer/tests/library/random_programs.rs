//! Seeded random programs that are legal, with threads, splits, cancels, forks and stops.
//!
//! Each rank is a process. Its threads each draw their steps from a seed that all ranks share, and work
//! out every result from the ranks' inputs alone. `ACCL_PROGRAM_SEED` and `ACCL_PROGRAM_STEPS` vary them.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;

use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind::{self, Auto, Quic, Shm, Tcp, Udp};
use accl_peer::{ANY_SOURCE, Communicator, ErrorKind, Family, Request, TAG_ANY, op, wait_all, wait_any};
use fastrand::Rng;

use crate::rig::*;
use crate::suspension::{briefed, launch, schedule, stop};

const RANKS: usize = 4;
const THREADS: u64 = 3;
const TIMEOUT: Duration = Duration::from_secs(4);

/// The tags of a receive that is matched only at the end, and of one that never is.
const LAST: u32 = 1;
const NEVER: u32 = 2;

macro_rules! transports {
    ($($name:ident: $transport:expr),*) => {$(
        #[test]
        fn $name() {
            job($transport);
        }
    )*};
}

transports!(auto: Auto, shm: Shm, tcp: Tcp, udp: Udp, quic: Quic);

fn job(transport: TransportKind) {
    let Some((cluster, rank)) = briefed() else {
        let mut cluster = cluster(RANKS, transport, Family::Tuned);
        cluster.timeout = TIMEOUT;
        let mut pauses = [TIMEOUT + SHORT].into_iter();
        assert!(schedule(launch(&cluster), || pauses.next().unwrap_or(NAP)) > 0);
        return;
    };
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (seed, steps) = (setting("ACCL_PROGRAM_SEED", transport as u64), setting("ACCL_PROGRAM_STEPS", 300));
    println!("rank {rank}, seed {seed}");
    let world = accl_peer::join(&cluster, rank).unwrap();
    let (before, after) = ((rank + RANKS - 1) % RANKS, (rank + 1) % RANKS);
    let [last, _never] = [LAST, NEVER].map(|tag| world.start(op::recv([0], before, tag)));
    let parents = Vec::from_iter((0..THREADS).map(|thread| (thread, world.duplicate().unwrap())));
    side_by_side(parents, |(thread, parent)| Program::new(parent, seed * THREADS + thread).run(steps));
    world.send([rank as i32], after, LAST).unwrap();
    assert_eq!(last.wait().unwrap().output, [before as i32]);
    world.close().unwrap();
}

type Collective = Request<Vec<u32>, Vec<u32>>;

/// One thread of one rank.
struct Program {
    parent: Communicator,
    comm: Communicator,
    /// The world rank of each rank of `comm`, worked out here.
    members: Vec<usize>,
    /// The same on every rank. Each step gets a generator of its own from it.
    common: Rng,
    own: Rng,
    /// Sets this step's data apart from that of every other.
    salt: u32,
    /// Collectives under way, with their results.
    pending: VecDeque<(Collective, Vec<u32>)>,
}

impl Program {
    fn new(parent: Communicator, seed: u64) -> Self {
        Self {
            comm: parent.clone(),
            members: (0..RANKS).collect(),
            common: Rng::with_seed(seed),
            own: Rng::with_seed(!seed ^ ((parent.rank() as u64) << 32)),
            salt: 0,
            pending: VecDeque::new(),
            parent,
        }
    }

    fn run(mut self, steps: u64) {
        for step in 0..steps {
            let mut rng = self.common.fork();
            self.salt = rng.u32(..);
            match rng.u32(..100) {
                0..45 => self.collective(&mut rng),
                45..70 => self.exchange(&mut rng),
                70..85 => self.cancel(&mut rng),
                85..97 => self.split(&mut rng),
                _ => self.fork(&mut rng),
            }
            if step % 100 == 50 && rng.usize(..RANKS) == self.parent.rank() {
                stop();
            }
            let kept = self.own.usize(..6);
            self.finish(kept);
        }
        self.finish(0);
    }

    /// The input of `rank` in this step. Its elements are small enough to add up.
    fn data(&self, rank: usize, len: usize) -> Vec<u32> {
        let start = self.salt ^ (self.members[rank] as u32).wrapping_mul(0x9e37_79b9);
        (0..len as u32).map(|index| start.wrapping_add(index).wrapping_mul(0x85eb_ca6b) >> 8).collect()
    }

    fn collective(&mut self, rng: &mut Rng) {
        let (me, size, len) = (self.comm.rank(), self.members.len(), length(rng));
        let root = rng.usize(..size);
        let total = |ranks: usize| {
            let inputs = Vec::from_iter((0..ranks).map(|rank| self.data(rank, len)));
            Vec::from_iter((0..len).map(|index| inputs.iter().map(|input| input[index]).sum::<u32>()))
        };
        let (own, whole) = (self.data(me, len), vec![0; size * len]);
        let (operation, expected) = match rng.u32(..5) {
            0 => (op::allreduce(own, vec![0; len], Sum), total(size)),
            1 => (op::scan(own, vec![0; len], Sum), total(me + 1)),
            2 => (op::allgather(own, whole), (0..size).flat_map(|rank| self.data(rank, len)).collect()),
            3 => (
                op::scatter(self.data(me, size * len), vec![0; len], root),
                self.data(root, size * len)[me * len..][..len].to_vec(),
            ),
            _ => (
                op::alltoall(self.data(me, size * len), whole),
                (0..size).flat_map(|rank| self.data(rank, size * len)[me * len..][..len].to_vec()).collect(),
            ),
        };
        self.pending.push_back((self.comm.start(operation), expected));
        if rng.bool() {
            let mut buffer = self.comm.shared_buffer::<u32>(len).unwrap();
            buffer.copy_from_slice(&self.data(me, len));
            self.comm.bcast(&mut buffer, root).unwrap();
            same(&buffer, &self.data(root, len));
        }
    }

    /// Each rank sends three messages to another, which takes them in an order and a way of its own.
    fn exchange(&mut self, rng: &mut Rng) {
        let (to, from) = self.neighbours(rng);
        let (lengths, first_tag) = ([(); 3].map(|()| length(rng)), self.salt >> 4 << 2);
        let send = |at: usize| op::send(self.data(self.comm.rank(), lengths[at]), to, first_tag + at as u32);
        let sends = [0, 1, 2].map(|at| self.comm.start(send(at)));
        let mut order = [0, 1, 2];
        self.own.shuffle(&mut order);
        let mut posted = Vec::new();
        for at in order {
            let (tag, mut output) = (first_tag + at as u32, vec![0; lengths[at]]);
            let source = if self.own.bool() { from } else { ANY_SOURCE };
            if self.own.bool() {
                assert_eq!(self.comm.probe(source, tag).unwrap().count::<u32>(), lengths[at]);
            }
            if self.own.bool() {
                assert_eq!(self.comm.recv(&mut output, source, tag).unwrap().source, from);
                same(&output, &self.data(from, lengths[at]));
            } else {
                posted.push(Some(self.comm.start(op::recv(output, source, tag))));
            }
        }
        while let Some(index) = wait_any(&posted) {
            let finished = posted[index].take().unwrap().wait().unwrap();
            let at = (finished.status.unwrap().tag - first_tag) as usize;
            same(&finished.output, &self.data(from, lengths[at]));
        }
        wait_all(&sends);
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    }

    /// A cancel races with the send. Whichever wins, the message is received exactly once.
    fn cancel(&mut self, rng: &mut Rng) {
        let ((to, from), len) = (self.neighbours(rng), length(rng));
        let receive = self.comm.start(op::recv(vec![0; len], from, TAG_ANY));
        let send = self.comm.start(op::send(self.data(self.comm.rank(), len), to, 3));
        receive.wait_for(Duration::from_micros(self.own.u64(..300)));
        let output = if receive.cancel() {
            let mut failed = receive.wait().unwrap_err();
            assert_eq!(failed.error.kind(), ErrorKind::Cancelled);
            same(&failed.output, &vec![0; len]);
            self.comm.recv(&mut failed.output, from, TAG_ANY).unwrap();
            failed.output
        } else {
            receive.wait().unwrap().output
        };
        same(&output, &self.data(from, len));
        send.wait().unwrap();
    }

    /// Goes on in a part of the parent, while the other threads split theirs.
    fn split(&mut self, rng: &mut Rng) {
        let colours = rng.u32(1..=2);
        let choices = [(); RANKS].map(|()| (rng.u32(..colours), rng.i64(0..3)));
        let (colour, key) = choices[self.parent.rank()];
        self.comm = self.parent.split(Some(colour), key).unwrap().unwrap();
        self.members = (0..RANKS).filter(|&rank| choices[rank].0 == colour).collect();
        self.members.sort_by_key(|&rank| choices[rank].1);
        assert_eq!(self.members[self.comm.rank()], self.parent.rank());
        if rng.bool() {
            self.comm = self.comm.duplicate().unwrap();
        }
    }

    /// A child tries a call, frees a buffer and exits, while the other threads are in calls.
    fn fork(&mut self, rng: &mut Rng) {
        let (me, len) = (self.comm.rank(), 1 + length(rng));
        let mut buffer = self.comm.shared_buffer::<u32>(len).unwrap();
        buffer.copy_from_slice(&self.data(me, len));
        // SAFETY: the child uses only this library and the allocator, which are both meant to bear that.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let refused = self.comm.barrier().is_err() && self.comm.start(op::nop()).wait().is_err();
            drop(buffer);
            self.pending.clear();
            // SAFETY: it has no precondition.
            unsafe { libc::_exit(i32::from(!refused)) };
        }
        let mut status = -1;
        // SAFETY: `status` outlives the call.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        self.comm.bcast(&mut buffer, 0).unwrap();
        same(&buffer, &self.data(0, len));
    }

    /// The ranks that this one sends to and receives from, which may be itself.
    fn neighbours(&self, rng: &mut Rng) -> (usize, usize) {
        let (me, size) = (self.comm.rank(), self.members.len());
        let distance = rng.usize(..size);
        ((me + distance) % size, (me + size - distance) % size)
    }

    /// Checks all but the `kept` latest collectives.
    fn finish(&mut self, kept: usize) {
        for (request, expected) in self.pending.drain(..self.pending.len().saturating_sub(kept)) {
            same(&request.wait().unwrap().output, &expected);
        }
    }
}

/// Mostly short, and now and then more than a link holds.
fn length(rng: &mut Rng) -> usize {
    let bits = if rng.u32(..20) == 0 { rng.u32(..19) } else { rng.u32(..11) };
    rng.usize(..=1 << bits)
}
