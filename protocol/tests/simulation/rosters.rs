//! The communicators and calls that the tests share.

use accl_protocol::Rank;
use accl_protocol::call::{Call, Op};
use accl_protocol::element::DType;
use accl_protocol::roster::{Medium, Roster, Seat};
use accl_protocol::settings::{Family, Firmware, RankKind};
use fastrand::Rng;

pub const COLLECTIVES: [Op; 9] = [
    Op::Bcast,
    Op::Scatter,
    Op::Gather,
    Op::Reduce,
    Op::Allgather,
    Op::Allreduce,
    Op::ReduceScatter,
    Op::Alltoall,
    Op::Barrier,
];

pub const DTYPES: [DType; 5] = [DType::F16, DType::F32, DType::F64, DType::I32, DType::I64];

/// The parts of a roster, for a test to change.
#[derive(Clone, Debug)]
pub struct Setup {
    pub seats: Vec<Seat>,
    pub firmware: Firmware,
    pub family: Family,
    pub medium: Medium,
}

impl Setup {
    /// CPU ranks on a host each, with upstream's default settings and RDMA.
    pub fn cpus(size: usize, family: Family) -> Self {
        let seat = |node| Seat {
            node,
            kind: RankKind::Cpu,
            max_segment_size: 1024,
            host: node,
            crowded: false,
            core: None,
        };
        let medium = Medium { rdma: true, ..Medium::default() };
        Self { seats: (0..size).map(seat).collect(), firmware: Firmware::default(), family, medium }
    }

    pub fn with_fpgas(size: usize, fpgas: impl IntoIterator<Item = Rank>) -> Self {
        let mut setup = Self::cpus(size, Family::Firmware);
        fpgas.into_iter().for_each(|rank| setup.seats[rank].kind = RankKind::Fpga);
        setup
    }

    /// Any mix of kinds, with small buffers and segments so that short calls are cut.
    pub fn any_firmware(size: usize, rng: &mut Rng) -> Self {
        let share = rng.u8(..=2);
        let mut setup = Self::with_fpgas(size, (0..size).filter(|_| rng.u8(..2) < share));
        setup.seats.iter_mut().for_each(|seat| seat.max_segment_size = pick(rng, &[36, 64, 100, 128, 1024]));
        setup.firmware.rx_buffer_size = pick(rng, &[64, 100, 128, 256]);
        setup
    }

    /// CPU ranks on one host, on a host each, or spread unevenly.
    pub fn any_placement(size: usize, rng: &mut Rng) -> Self {
        let mut setup = Self::cpus(size, Family::Tuned);
        let (hosts, crowded) = (pick(rng, &[1, 1, 0, 2, 3, size.div_ceil(2)]), rng.bool());
        let pinned = crowded && rng.bool();
        for seat in &mut setup.seats {
            (seat.host, seat.crowded) = (if hosts == 0 { seat.node } else { rng.usize(..hosts) }, crowded);
            seat.core = pinned.then(|| rng.usize(..3));
        }
        setup.medium.shared_memory = rng.bool();
        setup
    }

    pub fn roster(&self) -> Roster {
        Roster::new(self.seats.clone(), self.firmware.clone(), self.family, self.medium)
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A call of f32 with this root, or peer.
pub fn call(op: Op, count: usize, root: Rank) -> Call {
    let mut call = Call::new(op, count, DType::F32);
    (call.root, call.peer) = (root, root);
    call
}

/// A call of any type and root, in place or not.
pub fn any_call(op: Op, count: usize, size: usize, rng: &mut Rng) -> Call {
    let mut call = Call::new(op, count, pick(rng, &DTYPES));
    (call.root, call.peer) = (rng.usize(..size), rng.usize(..size));
    call.in_place = op.is_collective() && rng.bool();
    call
}
