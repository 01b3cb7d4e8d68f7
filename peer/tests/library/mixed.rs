//! The calls of message-passing programs, in a communicator with a mock FPGA.

use std::io::{Read, Write};
use std::net::TcpListener;

use accl_peer::ErrorKind::{Mismatch, Refused};
use accl_peer::Function::{Min, Product, Sum};
use accl_peer::cluster::TransportKind::Tcp;
use accl_peer::{ANY_SOURCE, Communicator, Fault, RankKind, Reduction, Result, TAG_ANY, bf16, op, wait_any};

use crate::fpga::{message, start, with_fpgas};
use crate::matching::{in_reverse, parts};
use crate::rig::*;

/// U3.
#[test]
fn what_the_firmware_lacks_is_refused_with_nothing_sent() {
    type Attempt = fn(&Communicator) -> Result<()>;
    let attempts: [(&str, Attempt); 20] = [
        ("scan", |world| world.scan([1], &mut [0], Sum)),
        ("exscan", |world| world.exscan([1], &mut [0], Sum)),
        ("scatterv", |world| world.scatterv([1; 2], &mut [0], &[1, 1], 0)),
        ("gatherv", |world| world.gatherv([1], (), &[], 1)),
        ("allgatherv", |world| world.allgatherv([1], &mut [0; 2], &[1, 1])),
        ("reduce_scatterv", |world| world.reduce_scatterv([1; 2], &mut [0], &[1, 1], Sum)),
        ("alltoallv", |world| world.alltoallv_in_place(&mut [1; 2], &[1, 1])),
        ("function `min`", |world| world.allreduce_in_place(&mut [1; 2], Min)),
        ("function `product`", |world| world.reduce([1], (), 1, Product)),
        ("function `commutative`", |world| world.reduce([1], (), 1, Reduction::commutative(i32::min))),
        ("function `ordered`", |world| world.reduce([1], (), 1, Reduction::ordered(i32::min))),
        ("type u8", |world| world.send([1u8], 1, 0)),
        ("type i8", |world| world.bcast(&mut [1i8], 0)),
        ("type u32", |world| world.stream_put([1u32], 1, 9)),
        ("type u64", |world| world.sendrecv([1], (1, 0), &mut [0u64], (1, 0)).map(drop)),
        ("type bf16", |world| Ok(world.start(op::send([bf16::ONE], 1, 0)).wait().map(drop)?)),
        ("receive from any source", |world| world.recv(&mut [0], ANY_SOURCE, 0).map(drop)),
        ("receive from any source", |world| world.sendrecv([1], (1, 0), &mut [0], (ANY_SOURCE, 0)).map(drop)),
        ("receive from any source or of an unknown count", |world| {
            world.recv_up_to(&mut [0], 1, 0).map(drop)
        }),
        ("split", |world| world.split(Some(0), 0).map(drop)),
    ];
    for (what, attempt) in attempts {
        let (world, mut fpgas) = start(&with_fpgas(1, Tcp));
        let error = fails(attempt(&world), Refused, &[&format!("FPGA rank 1 has no {what}")]);
        assert_eq!(error.refusal().unwrap().fault, Fault::U3);
        fails(world.duplicate(), Refused, &["F11"]);
        world.close().unwrap();
        assert_eq!(fpgas[0].read_to_end(&mut Vec::new()).unwrap(), 0, "{what}");
    }
}

#[test]
fn probes_and_waits_work_with_fpgas() {
    let (world, mut fpgas) = start(&with_fpgas(2, Tcp));
    assert_eq!(world.try_probe(ANY_SOURCE, TAG_ANY).unwrap(), None);
    fpgas[1].write_all(&message(2, 0, 7, &[1, 2, 3])).unwrap();
    assert_eq!(parts(world.probe(ANY_SOURCE, TAG_ANY).unwrap()), (2, 7, 12));
    assert_eq!(parts(world.probe(2, 7).unwrap()), (2, 7, 12));

    let requests = [1, 2].map(|fpga| world.start(op::recv([0; 3], fpga, 7)));
    assert_eq!(wait_any(&requests), Some(1));
    // The first of these belongs to the pending receive.
    fpgas[0].write_all(&[message(1, 0, 7, &[4, 5, 6]), message(1, 1, 8, &[0])].concat()).unwrap();
    assert_eq!(parts(world.probe(1, 8).unwrap()), (1, 8, 4));
    assert_eq!(requests.map(|request| request.wait().unwrap().output), [[4, 5, 6], [1, 2, 3]]);
}

/// M2.
#[test]
fn an_error_names_the_firmwares_rule() {
    for tag in [2, TAG_ANY] {
        let (world, mut fpgas) = start(&with_fpgas(1, Tcp));
        fpgas[0].write_all(&[message(1, 0, 1, &[0]), message(1, 1, 2, &[0])].concat()).unwrap();
        let words = ["rank 1", "the next message has tag 1", "the firmware's rule"];
        fails(world.probe(1, 2), Mismatch, &words);
        fails(world.recv(&mut [0], 1, tag), Mismatch, &words);
        fails(world.recv(&mut [0], ANY_SOURCE, 0), Mismatch, &["the communicator failed earlier"]);
    }
}

/// X7.
#[test]
fn two_cpu_ranks_beside_an_fpga_match_by_tag() {
    let mut cluster = with_fpgas(2, Tcp);
    cluster.ranks[1].kind = RankKind::Cpu;
    let _fpga = TcpListener::bind(cluster.ranks[2].address).unwrap();
    let ranks = side_by_side(0..2, |rank| accl_peer::join(&cluster, rank).unwrap());
    side_by_side(&ranks, |world| [0, 3, 300_000].map(|len| in_reverse(world, len)));
    ranks[0].send([1u8, 2], 1, 6).unwrap();
    assert_eq!(parts(ranks[1].probe(ANY_SOURCE, 6).unwrap()), (0, 6, 2));
    assert_eq!(parts(ranks[1].recv_up_to(&mut [0u8; 9], 0, TAG_ANY).unwrap()), (0, 6, 2));
}
