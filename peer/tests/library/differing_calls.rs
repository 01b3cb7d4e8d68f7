//! Two CPU ranks beside an FPGA, whose calls may differ in all but what the wire carries (X1, X8).

use std::net::UdpSocket;
use std::time::Duration;

use accl_peer::ErrorKind::Mismatch;
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, Fault, RankKind, Result, Streamed, TAG_ANY, f16, op};

use crate::fpga::{message, with_fpgas};
use crate::rig::*;

/// Longer than a stuck call takes to tell the other rank, and that rank to compare calls.
const LATE: Duration = Duration::from_millis(1500);

/// The FPGA's rank.
const FPGA: usize = 2;

/// The FPGA's pieces are those of f16 buffers, and twice as long as rank 1's own.
#[test]
fn one_rank_widens_what_a_late_fpga_broadcasts() {
    let data = input::<f16>(FPGA, 1024);
    beside_fpga(
        32768,
        |send| {
            std::thread::sleep(LATE);
            for (seqn, piece) in (0..).zip(data.chunks(512)) {
                send(0, seqn, piece);
                send(1, seqn, piece);
            }
        },
        |world| match world.rank() {
            0 => {
                let mut output = blank::<f16>(1024);
                world.bcast(&mut output, FPGA).unwrap();
                same(&output, &data);
            }
            _ => same(&widening_bcast(world, 1024, FPGA).unwrap(), &input(FPGA, 1024)),
        },
    );
}

/// Over the eager limit, one rank is eager for its stream and the other for its compression.
#[test]
fn one_rank_streams_what_a_late_fpga_scatters() {
    let data = input::<f16>(FPGA, 512);
    beside_fpga(
        512,
        |send| {
            std::thread::sleep(LATE);
            send(0, 0, &data);
            send(1, 0, &data);
        },
        |world| match world.rank() {
            0 => {
                world.scatter((), Streamed::<f16>::new(3, 512), FPGA).unwrap();
                let chunk = world.stream(3).next_chunk(PATIENCE).unwrap().unwrap();
                same(&chunk.bytes, bytemuck::cast_slice(&data));
            }
            _ => {
                let scatter = op::scatter((), blank::<f32>(512), FPGA).compressed();
                same(&world.start(scatter).wait().unwrap().output, &input(FPGA, 512));
            }
        },
    );
}

#[test]
fn messages_between_the_two_need_only_the_same_wire() {
    beside_fpga(
        32768,
        |send| send(0, 0, &input(FPGA, 64)),
        |world| {
            // The chain of a reduce to rank 1 goes from the FPGA through rank 0.
            if world.rank() == 0 {
                world.reduce(input::<f16>(0, 64), (), 1, Sum).unwrap();
                world.bcast(&mut input::<f16>(0, 700), 0).unwrap();
                // On an f32 wire, this rank alone has an f16 buffer.
                world.scatter(input::<f16>(0, 3 * 64), &mut [0f32; 64], 0).unwrap();
            } else {
                let reduce = op::reduce(input::<f32>(1, 64), blank::<f32>(64), 1, Sum).compressed();
                same(&world.start(reduce).wait().unwrap().output, &sum(0..3, 64));
                same(&widening_bcast(world, 700, 0).unwrap(), &input(0, 700));
                let mut block = blank::<f32>(64);
                world.scatter((), &mut block, 0).unwrap();
                same(&block, &input(0, 128)[64..]);
            }
        },
    );
}

#[test]
fn what_changes_the_messages_is_still_named() {
    type Attempt = fn(&Communicator) -> Result<()>;
    let widening: Attempt = |world| widening_bcast(world, 8, FPGA).map(drop);
    let cases: [(Attempt, Attempt, &str); 5] = [
        (|world| world.bcast(&mut [0f32; 8], FPGA), widening, "the type"),
        (|world| world.bcast(&mut [f16::ZERO; 9], FPGA), widening, "the count"),
        (|world| world.scatter((), &mut [f16::ZERO; 8], FPGA), widening, "the call"),
        (|world| world.bcast(&mut [0f32; 8], FPGA), |world| world.bcast(&mut [0; 8], FPGA), "the type"),
        // The pieces, and so the blocks, differ (C9).
        (
            |world| world.allreduce_in_place(&mut [f16::ZERO; 300], Sum),
            |world| {
                let allreduce = op::allreduce([0f32; 300], [0f32; 300], Sum).compressed();
                Ok(world.start(allreduce).wait().map(drop)?)
            },
            "f32 with compression",
        ),
    ];
    side_by_side(cases, |(first, second, words)| {
        beside_fpga(
            32768,
            |_| (),
            |world| _ = fails([first, second][world.rank()](world), Mismatch, &[words]),
        );
    });
}

fn widening_bcast(world: &Communicator, count: usize, root: usize) -> Result<Vec<f32>> {
    Ok(world.start(op::bcast(blank::<f32>(count), root).compressed()).wait()?.output)
}

/// Runs `cpu` on ranks 0 and 1, while `fpga` sends payloads to ranks with sequence numbers.
fn beside_fpga(
    max_eager_bytes: usize,
    fpga: impl FnOnce(&dyn Fn(usize, u32, &[f16])) + Send,
    cpu: impl Fn(&Communicator) + Sync,
) {
    let mut cluster = with_fpgas(2, TransportKind::Udp);
    cluster.ranks[1].kind = RankKind::Cpu;
    cluster.firmware.max_eager_bytes = max_eager_bytes;
    // The mock broadcasts rightly from the last rank.
    cluster.firmware.fixed_faults.push(Fault::F2);
    let socket = UdpSocket::bind(cluster.ranks[FPGA].address).unwrap();
    let ranks = side_by_side(0..2, |rank| accl_peer::join(&cluster, rank).unwrap());
    let send = |rank: usize, seqn, payload: &[f16]| {
        let words: Vec<i32> = payload.as_chunks::<2>().0.iter().map(|&pair| bytemuck::cast(pair)).collect();
        socket.send_to(&message(FPGA as u32, seqn, TAG_ANY, &words), cluster.ranks[rank].address).unwrap();
    };
    std::thread::scope(|scope| {
        scope.spawn(|| fpga(&send));
        side_by_side(&ranks, cpu);
    });
}
