//! Exchanging RDMA endpoints through the socket in `ACCL_ENDPOINTS`.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use crate::{accl, assert_ends};

/// Q6, and Coyote's dialect at both ends: each rank takes the other for an FPGA.
#[test]
fn ranks_that_trade_endpoints_make_a_rendezvous() {
    let folder = tempfile::tempdir().unwrap();
    let [_, _, high, low] = std::process::id().to_be_bytes();
    let inputs = [vec![1; 40_000], vec![2; 40_000]];
    let call = |rank: usize| {
        let entry = |node: usize| {
            let kind = if node == rank { "cpu" } else { "fpga" };
            format!("[[rank]]\nkind = '{kind}'\naddress = '127.{}.{low}.{}:5005'\n", high | 128, 201 + node)
        };
        let cluster = format!("transport = 'roce'\ntimeout = '60s'\nlinger = '0s'\n{}{}", entry(0), entry(1));
        fs::write(folder.path().join(format!("cluster{rank}")), cluster).unwrap();
        fs::write(folder.path().join(format!("in{rank}")), &inputs[rank]).unwrap();
        let mut command = accl(&format!(
            "call allgather --dtype i32 --cluster cluster{rank} --input in{rank} --output out{rank}"
        ));
        command.current_dir(&folder).stderr(Stdio::piped());
        command
    };
    assert_ends(&call(0).output().unwrap(), 2, "this FPGA's endpoint was not imported");

    let door = UnixListener::bind(folder.path().join("socket")).unwrap();
    let mut ranks = [0, 1].map(|rank| {
        let child = call(rank).env("ACCL_ENDPOINTS", "socket").spawn().unwrap();
        let (mut socket, mut endpoints) = (door.accept().unwrap().0, Vec::new());
        socket.read_to_end(&mut endpoints).unwrap();
        assert_eq!((endpoints.len(), &endpoints[64 * rank..][..64]), (128, &[0; 64][..]));
        (child, socket, endpoints)
    });
    let replies = [&ranks[0].2[64..], &ranks[1].2[..64]].concat();
    ranks.iter_mut().for_each(|(_, socket, _)| socket.write_all(&replies).unwrap());
    for (rank, (child, ..)) in ranks.into_iter().enumerate() {
        assert_ends(&child.wait_with_output().unwrap(), 0, "");
        assert!(fs::read(folder.path().join(format!("out{rank}"))).unwrap() == inputs.concat());
    }
}
