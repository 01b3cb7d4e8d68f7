//! Calls that do not match, and messages that break the rules, each end in their own cause.

use accl_protocol::call::{Call, Op, Types};
use accl_protocol::element::{DType, Function};
use accl_protocol::failure::Cause;
use accl_protocol::header::{Header, Kind, TAG_ANY};
use accl_protocol::links::LinkError;
use accl_protocol::machine::Buffers;
use accl_protocol::schedule::Plan;
use accl_protocol::settings::Family;
use accl_protocol::simulator::{Flaw, Job, World};

use crate::rosters::{Setup, call};

/// The address of a rank's first window.
const WINDOW: u64 = 1 << 32;

/// Makes `calls`, each by its rank, after rank 1 has sent `messages` to rank 0.
fn outcome(setup: &Setup, calls: &[(usize, Call)], messages: &[Header], seed: u64) -> Result<(), Flaw> {
    let roster = setup.roster();
    let mut world = World::new(&roster, seed);
    messages.iter().for_each(|header| world.inject(1, 0, *header, &vec![7; header.payload_len()]));
    let buffers = |&(rank, call): &(usize, Call)| {
        let (input, output) = call.lengths(rank, roster.size());
        (vec![0; input * call.types.input.width()], vec![0; output * call.types.output.width()])
    };
    let mut memory: Vec<_> = calls.iter().map(buffers).collect();
    let jobs = calls.iter().zip(&mut memory).map(|(&(rank, call), (input, output))| Job {
        rank,
        schedule: Plan::new(&roster, rank, call),
        buffers: Buffers::new(input, output),
    });
    world.run(jobs).map_err(|finding| finding.flaw)
}

/// The rank that fails first, and why.
fn failure(setup: &Setup, calls: &[(usize, Call)], messages: &[Header], seed: u64) -> (usize, Cause) {
    match outcome(setup, calls, messages, seed) {
        Err(Flaw::Failed { rank, failure }) if failure.peer == 1 - rank => (rank, failure.cause),
        other => panic!("seed {seed}: {other:?}"),
    }
}

fn changed(mut call: Call, change: impl FnOnce(&mut Call)) -> Call {
    change(&mut call);
    call
}

/// Asserts why a recv of `count` f32 with tag 5 fails when an FPGA sends `messages`.
#[track_caller]
fn assert_recv_fails(count: usize, messages: &[Header], cause: Cause) {
    let recv = changed(call(Op::Recv, count, 1), |call| call.tag = 5);
    for seed in 0..8 {
        assert_eq!(failure(&Setup::with_fpgas(2, [1]), &[(0, recv)], messages, seed), (0, cause.clone()));
    }
}

fn eager(count: u32, tag: u32, seqn: u32) -> Header {
    Header { count, tag, seqn, src: 1, ..Header::default() }
}

fn rendezvous(kind: Kind, count: u32, address: u64) -> Header {
    Header { kind, address, ..eager(count, 5, 0) }
}

/// X1.
#[test]
fn mismatched_collectives_name_the_argument() {
    let base = call(Op::Allreduce, 8, 0);
    let compressed = Types { wire: DType::F16, ..base.types };
    let differences = [
        (call(Op::Allgather, 8, 0), "call", ["allreduce", "allgather"]),
        (call(Op::Allreduce, 10, 0), "count", ["8", "10"]),
        (Call::new(Op::Allreduce, 8, DType::I32), "type", ["f32", "i32"]),
        (changed(base, |call| call.types = compressed), "type", ["f32", "f32 with compression"]),
        (changed(base, |call| call.function = Function::Max), "function", ["sum", "max"]),
    ];
    for (other, what, values) in differences {
        for (family, seed) in [Family::Firmware, Family::Tuned].into_iter().flat_map(|f| [(f, 1), (f, 2)]) {
            let (rank, cause) = failure(&Setup::cpus(2, family), &[(0, base), (1, other)], &[], seed);
            let (ours, theirs) = (values[rank].into(), values[1 - rank].into());
            assert_eq!(cause, Cause::Mismatch { what, ours, theirs });
        }
    }
}

/// X1.
#[test]
fn other_mismatches_are_named_too() {
    let (setup, send, recv) = (Setup::cpus(2, Family::Tuned), call(Op::Send, 8, 0), call(Op::Recv, 8, 1));
    let mismatch =
        |what, ours: &str, theirs: &str| Cause::Mismatch { what, ours: ours.into(), theirs: theirs.into() };
    let cause = |setup, calls: &[_]| failure(setup, calls, &[], 0);
    assert_eq!(cause(&setup, &[(0, recv), (1, call(Op::Send, 7, 0))]), (0, mismatch("count", "8", "7")));
    let integers = changed(send, |call| call.types = Types::all(DType::I32));
    assert_eq!(cause(&setup, &[(0, recv), (1, integers)]), (0, mismatch("type on the wire", "f32", "i32")));

    let bcast = call(Op::Bcast, 8, 1);
    let skipped = [(0, bcast), (1, call(Op::Bcast, 0, 1)), (1, bcast)];
    assert_eq!(cause(&setup, &skipped), (0, mismatch("number of earlier collectives", "0", "1")));
    let three = Setup::cpus(3, Family::Firmware);
    let roots = [(0, call(Op::Gather, 8, 2)), (1, call(Op::Gather, 8, 1))];
    assert_eq!(cause(&three, &roots), (1, mismatch("root", "1", "2")));
}

/// M2.
#[test]
fn a_wrong_tag() {
    assert_recv_fails(4, &[eager(16, 6, 0)], Cause::Tag { expected: 5, arrived: 6 });
    let (setup, any) = (Setup::with_fpgas(2, [1]), call(Op::Recv, 4, 1));
    assert_eq!(
        failure(&setup, &[(0, any)], &[eager(16, 5, 0)], 0).1,
        Cause::Tag { expected: TAG_ANY, arrived: 5 }
    );
    assert_eq!(
        outcome(&setup, &[(0, changed(any, |call| call.tag = 5))], &[eager(16, TAG_ANY, 0)], 0),
        Ok(())
    );
}

/// M1.
#[test]
fn a_lost_or_repeated_message() {
    assert_recv_fails(4, &[eager(16, 5, 1)], Cause::Sequence { expected: 0, arrived: 1 });
    assert_recv_fails(4, &[eager(8, 5, 0), eager(8, 5, 0)], Cause::Sequence { expected: 1, arrived: 0 });
}

/// M3.
#[test]
fn an_overlong_message() {
    assert_recv_fails(4, &[eager(20, 5, 0)], Cause::Overlong { expected: 16, arrived: 20 });
    assert_recv_fails(4, &[eager(10, 5, 0), eager(7, 5, 1)], Cause::Overlong { expected: 6, arrived: 7 });
}

/// R3, R4.
#[test]
fn a_stray_write() {
    let write = |len, address| rendezvous(Kind::Write, len, address);
    for (len, address) in [(2000, 0), (2004, WINDOW), (2000, WINDOW + 4), (4, WINDOW + 2000), (4, u64::MAX)] {
        assert_recv_fails(500, &[write(len, address)], Cause::StrayWrite { address, len: len as usize });
    }
    assert_recv_fails(4, &[write(16, WINDOW)], Cause::StrayWrite { address: WINDOW, len: 16 });
    let short_done = [write(2000, WINDOW), rendezvous(Kind::Done, 1996, WINDOW)];
    assert_recv_fails(500, &short_done, Cause::StrayWrite { address: WINDOW, len: 1996 });
    let other_tag = [write(2000, WINDOW), Header { tag: 6, ..rendezvous(Kind::Done, 2000, WINDOW) }];
    assert_recv_fails(500, &other_tag, Cause::Tag { expected: 5, arrived: 6 });
}

/// R1.
#[test]
fn an_offer_for_another_count() {
    let send = changed(call(Op::Send, 500, 1), |call| call.tag = 5);
    let (_, cause) =
        failure(&Setup::with_fpgas(2, [1]), &[(0, send)], &[rendezvous(Kind::Offer, 400, 64)], 0);
    assert_eq!(cause, Cause::Mismatch { what: "count", ours: "500".into(), theirs: "400".into() });
}

#[test]
fn a_greeting_in_a_call() {
    let cause = Cause::Link(LinkError::Malformed("a greeting after start-up".into()));
    assert_recv_fails(4, &[rendezvous(Kind::Hello, 0, 0)], cause);
}
