//! Ranks that disagree, stay silent or leave.

use accl_peer::ErrorKind::{Config, Interrupted, Mismatch, PeerLost, TimedOut};
use accl_peer::Function::{Max, Sum};
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Communicator, Family, Result, interruptible, op, wait_any};

use crate::rig::*;

/// X1. Rank 1 makes each call in place of a sum of four f32 to root 0.
#[test]
fn mismatched_calls_give_both_values() {
    type Wrong = fn(&Communicator) -> Result<()>;
    let cases: [(Wrong, &str); 6] = [
        (|comm| comm.reduce([0f32; 5], (), 0, Sum), "count: 4 here, 5 there"),
        (|comm| comm.reduce([0i32; 4], (), 0, Sum), "type: f32 here, i32 there"),
        (|comm| comm.reduce([0f32; 4], (), 0, Max), "function: sum here, max there"),
        (|comm| comm.gather([0f32; 4], (), 0), "call: reduce here, gather there"),
        (
            |comm| comm.run(op::reduce([0f32; 4], (), 0, Sum).compressed()),
            "f32 here, f32 with compression there",
        ),
        (
            |comm| comm.bcast(&mut [0f32; 0], 0).and_then(|()| comm.reduce([0f32; 4], (), 0, Sum)),
            "number of earlier collectives: 0 here, 1 there",
        ),
    ];
    for ranks in each_setup(2).map(|cluster| pair(&cluster)) {
        for (wrong, words) in cases {
            let [first, second] = ranks.each_ref().map(|world| world.subset(&[0, 1]).unwrap());
            wrong(&second).unwrap();
            let result = first.reduce_in_place(&mut [0f32; 4], 0, Sum);
            fails(result, Mismatch, &["rank 0: reduce (sum) of 4 f32", "from rank 1", words]);
        }
    }
}

/// X1, M2.
#[test]
fn mismatched_sends_and_roots_give_both_values() {
    for ranks in each_setup(3).map(|cluster| join_all(&cluster)) {
        let fresh = || [0, 1].map(|rank| ranks[rank].subset(&[0, 1]).unwrap());
        let [first, second] = fresh();
        second.send([1, 2], 0, 3).unwrap();
        if first.family() == accl_peer::Family::Firmware {
            fails(
                first.recv(&mut [0; 2], 1, 4),
                Mismatch,
                &["expected tag 4", "has tag 3", "the firmware's rule"],
            );
        }
        let [first, second] = fresh();
        second.send([1, 2], 0, 3).unwrap();
        fails(first.recv(&mut [0; 3], 1, 3), Mismatch, &["count: 3 here, 2 there"]);
        let [first, second] = fresh();
        first.bcast(&mut [1], 0).unwrap();
        second.bcast(&mut [1], 1).unwrap();
        fails(first.bcast(&mut [1], 1), Mismatch, &["in an earlier bcast", "root: 0 here, 1 there"]);
    }
}

/// X2.
#[test]
fn different_cluster_files_give_both_values() {
    type Change = fn(&mut Cluster);
    let cases: [(Change, &[&str]); 3] = [
        (|cluster| cluster.firmware.rx_buffer_count = 32, &["rx_buffer_count = 16", "rx_buffer_count = 32"]),
        (|cluster| cluster.schedule = Family::Firmware, &["tuned", "firmware"]),
        (|cluster| cluster.ranks[1].max_segment_size = 512, &["entry of rank 1", "= 512", "= 1024"]),
    ];
    for (change, words) in cases {
        for ours in each_transport(2) {
            let mut theirs = ours.clone();
            change(&mut theirs);
            side_by_side([ours, theirs].into_iter().enumerate(), |(rank, cluster)| {
                let other = format!("rank {} has another cluster file", 1 - rank);
                fails(accl_peer::join(&cluster, rank), Mismatch, &[words, &[&other]].concat());
            });
        }
    }
}

#[test]
fn start_up_names_the_rank_that_is_wrong_or_missing() {
    side_by_side(each_transport(2), |mut cluster| {
        cluster.timeout = SHORT;
        fails(accl_peer::join(&cluster, 2), Config, &["there is no rank 2 in a cluster of 2"]);
        let listener = accl_peer::listen(&cluster, 0).unwrap();
        fails(accl_peer::listen(&cluster, 0), Config, &["rank 0 (127.0.0.1:"]);
        fails(listener.connect(), TimedOut, &["rank 0: start-up: rank 1", "not reached"]);
    });
}

#[test]
fn a_timeout_names_the_rank_the_call_the_step_and_the_peer() {
    side_by_side(TRANSPORTS, |transport| {
        let [first, second] = impatient_pair(transport);
        let reversed = first.subset(&[1, 0]).unwrap();
        second.send([1], 0, 8).unwrap();
        let words = [
            "rank 1 of the communicator of world ranks 1, 0: bcast of 3 i64 with root 0",
            "timed out after 200ms while receiving 3 elements from rank 0",
            "Rank 0 has sent what this step cannot use: eager with count 4, tag 8",
        ];
        fails(reversed.bcast(&mut [0i64; 3], 0), TimedOut, &words);
    });
}

#[test]
fn a_failure_poisons_its_communicator_and_no_other() {
    for ranks in each_setup(2).map(|cluster| pair(&cluster)) {
        let others = ranks.each_ref().map(|world| world.subset(&[0, 1]).unwrap());
        let [first, second] = ranks;
        let pending = first.start(op::recv([0], 0, 0));
        second.send([1], 0, 1).unwrap();
        fails(first.recv(&mut [0; 2], 1, 1), Mismatch, &["count: 2 here"]);
        let words = ["the communicator failed earlier", "count: 2 here"];
        fails(promptly(|| pending.wait()), Mismatch, &words);
        fails(first.send([1], 1, 0), Mismatch, &words);
        fails(first.clone().start(op::nop()).wait(), Mismatch, &words);
        side_by_side(others, |other| other.barrier().unwrap());
    }
}

#[test]
fn a_peer_that_closes_ends_a_sleeping_call() {
    for large in [false, true] {
        run(each_transport(2), |world| match (world.rank(), large) {
            (1, _) => std::thread::sleep(NAP),
            (_, false) => drop(fails(promptly(|| world.recv(&mut [0], 1, 0)), PeerLost, &["from rank 1"])),
            (_, true) => {
                drop(fails(promptly(|| world.send(vec![0; 16 << 20], 1, 0)), PeerLost, &["to rank 1"]))
            }
        });
    }
}

#[test]
fn a_shared_buffer_of_a_failed_send_is_never_delivered() {
    let [first, second] = impatient_pair(TransportKind::Shm);
    let mut buffer = first.shared_buffer::<i32>(5000).unwrap();
    fails(first.send(&buffer, 1, 0), TimedOut, &["sending to rank 1"]);
    buffer.fill(1);
    fails(second.recv(&mut vec![0; 5000], 0, 0), PeerLost, &["one of its calls failed"]);
}

#[test]
fn an_interruption_fails_a_blocking_call_and_leaves_a_request_running() {
    for [first, second] in each_transport(2).map(|cluster| pair(&cluster)) {
        let request = first.start(op::recv([0], 1, 0));
        assert!(!interruptible(|| true, || request.wait_for(PATIENCE)));
        assert_eq!(interruptible(|| true, || wait_any(&[&request])), None);
        second.send([7], 0, 0).unwrap();
        assert_eq!(request.wait().unwrap().output, [7]);

        fails(interruptible(|| true, || first.barrier()), Interrupted, &["rank 0: barrier", "interrupted"]);
        fails(first.send([1], 1, 0), Interrupted, &["the communicator failed earlier"]);
    }
}
