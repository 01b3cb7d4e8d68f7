//! Calls between ranks, streams, failures and resets (Z6, Z8 to Z10).

use std::fs;
use std::net::UdpSocket;

use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Function, op};
use serde_json::{Value, json};

use crate::rig::*;
use crate::zmq::{SUB, Socket, XPUB};

crate::tests![
    a_second_program_has_its_own_settings_and_sequence_numbers,
    rendezvous_works_on_the_rdma_network,
    a_reset_drops_what_a_killed_program_left,
    a_refused_call_never_looks_finished,
    a_failed_call_never_looks_finished,
    streams_loop_back_in_the_order_of_arrival,
    a_kernel_feeds_and_reads_the_streams,
    a_cluster_file_joins_programs_of_the_library,
    endpoints_of_an_fpga_go_through_files,
];

fn a_second_program_has_its_own_settings_and_sequence_numbers() {
    for backend in ["tcp", "udp", "cyt_rdma"] {
        let (_emulators, _first, port) = network(2, &format!("-c {backend}"));
        // E2: the same 1000 bytes are one message, or four.
        for (buffer, messages) in [(1024, 1), (256, 4)] {
            let drivers = [0, 1].map(|rank| Driver::set_up(port, rank, 2, buffer));
            drivers.iter().for_each(|driver| driver.configure(3, 1024));
            let data = bytes((0..250).map(|index| index * messages as i32));
            drivers[0].write(INPUT, true, &data);
            drivers[0].call(
                json!({"scenario": SEND, "count": 250, "root_src_dst": 1, "tag": 5, "stream_flags": 0x100}),
            );
            drivers[1].call(json!({"scenario": RECV, "count": 250, "tag": 5}));
            assert_eq!(drivers[1].read(OUTPUT, false, 1000), data);
            assert_eq!([drivers[0].sequences(1), drivers[1].sequences(0)], [[0, messages], [messages, 0]]);
        }
    }
}

fn rendezvous_works_on_the_rdma_network() {
    let (_emulators, drivers, _) = network(2, "-c cyt_rdma");
    drivers[0].write(INPUT, false, &bytes(0..2000));
    drivers[1].write(INPUT, false, &bytes([7; 2000]));
    together(&drivers, json!({"scenario": ALLREDUCE, "count": 2000, "addr_1": INPUT, "addr_2": INPUT}));
    together(&drivers, json!({"scenario": BARRIER, "arithcfg": 0}));
    for (driver, other) in drivers.iter().zip([1, 0]) {
        assert_eq!((driver.read(INPUT, false, 8000), driver.sequences(other)), (bytes(7..2007), [0, 0]));
    }
}

fn a_reset_drops_what_a_killed_program_left() {
    let (_emulators, _first, port) = network(2, "-b");
    for left in [
        json!({"scenario": RECV, "count": 1, "root_src_dst": 1}),
        json!({"scenario": COPY, "count": 1, "stream_flags": 1}),
        json!({"scenario": COPY, "count": 1, "stream_flags": 2}),
    ] {
        assert_eq!(Driver::set_up(port, 0, 2, 1024).start(&left), 0);
        let drivers = [0, 1].map(|rank| Driver::set_up(port, rank, 2, 1024));
        assert_eq!(drivers[0].poll(0), 1);
        drivers[0].write(OUTPUT, false, &bytes([0]));
        drivers[1].write(INPUT, false, &bytes([42]));
        drivers[1].call(json!({"scenario": SEND, "count": 1}));
        drivers[0].call(json!({"scenario": RECV, "count": 1, "root_src_dst": 1, "stream_flags": 2}));
        drivers[0].call(json!({"scenario": COPY, "count": 1, "stream_flags": 1}));
        assert_eq!(drivers[0].read(OUTPUT, false, 4), bytes([42]));
    }
}

fn a_refused_call_never_looks_finished() {
    for (arguments, cause) in [
        (json!({"scenario": ALLREDUCE, "count": 1}), "fault F1"),
        (json!({"scenario": BARRIER}), "fault U1"),
        (json!({"scenario": BCAST, "count": 1, "root_src_dst": 2}), "there is no rank 2"),
        (json!({"scenario": 0, "function": 3, "count": 1023}), "an eager limit of 1023"),
        (json!({"scenario": 0, "function": 4, "count": 1024}), "a rendezvous limit of 1024"),
    ] {
        let (mut emulators, drivers, _) = network(2, "");
        together(&drivers, json!({"scenario": BCAST, "count": 1}));
        assert_eq!(drivers[0].start(&arguments), -1);
        emulators[0].ends(2, cause);
    }
}

fn a_failed_call_never_looks_finished() {
    let (mut emulators, drivers, _) = network(2, "");
    together(&drivers, json!({"scenario": BCAST, "count": 1}));
    assert_eq!(drivers[0].start(&json!({"scenario": RECV, "count": 1, "root_src_dst": 1})), 0);
    drivers[0].0.send(&[br#"{"type": 6, "ctrl_id": 0}"#]);
    drop(emulators.pop());
    emulators[0].ends(1, "recv of 1 i32 from rank 1");
    let reply: Value = serde_json::from_slice(&drivers[0].0.receive().unwrap()).unwrap();
    assert_ne!(reply["status"], 0);

    let (mut emulators, drivers, _) = network(1, "--timeout 1s");
    assert_eq!(drivers[0].start(&json!({"scenario": COPY, "count": 1, "stream_flags": 1})), 0);
    emulators[0].ends(1, "0 of 4 bytes of stream input");
}

fn streams_loop_back_in_the_order_of_arrival() {
    let (_emulators, drivers, _) = network(2, "-b");
    drivers[0].write(INPUT, false, &bytes(0..48));
    // Two puts, to streams 9 and 3, and then a send that is received into a stream.
    for (index, tag, flags) in [(0, 9, 2), (1, 3, 2), (2, 1, 0)] {
        let from = INPUT + 64 * index;
        drivers[0].call(json!({"scenario": SEND, "count": 16, "root_src_dst": 1, "tag": tag, "stream_flags": flags, "addr_0": from}));
    }
    drivers[1].call(json!({"scenario": RECV, "count": 16, "tag": 1, "stream_flags": 2}));
    drivers[1].call(json!({"scenario": COPY, "count": 48, "stream_flags": 1}));
    assert_eq!(drivers[1].read(OUTPUT, false, 192), bytes(0..48));
}

fn a_kernel_feeds_and_reads_the_streams() {
    let (_emulators, drivers, port) = network(1, "");
    let (driver, output, input) = (&drivers[0], Socket::connect(SUB, port + 2), Socket::bind(XPUB, port + 3));
    output.subscribe("9");
    assert_eq!(input.receive().unwrap(), [1], "the emulator subscribes to everything");

    // A call takes whole words, so the second starts at element 16.
    assert_eq!(driver.start(&json!({"scenario": COPY, "count": 3, "stream_flags": 1})), 0);
    assert_eq!(driver.poll(0), 1);
    input.send(&[b"0", json!({"data": bytes(0..32)}).to_string().as_bytes()]);
    assert_eq!(driver.wait(0), 0);
    driver.call(json!({"scenario": COPY, "count": 2, "stream_flags": 1, "addr_2": OUTPUT + 12}));
    assert_eq!(driver.read(OUTPUT, false, 20), bytes([0, 1, 2, 16, 17]));

    // Nothing tells a subscriber that its subscription has arrived.
    output.set_patience(50);
    eventually(|| {
        for id in [8, 9] {
            driver
                .call(json!({"scenario": SEND, "count": 5, "tag": id, "stream_flags": 2, "addr_0": OUTPUT}));
        }
        output.receive().inspect(|id| assert_eq!(id, b"9")).is_some()
    });
    let data: Value = serde_json::from_slice(&output.receive().unwrap()).unwrap();
    assert_eq!(data, json!({"data": bytes([0, 1, 2, 16, 17])}));
}

fn a_cluster_file_joins_programs_of_the_library() {
    const COUNT: usize = 30_001;
    for transport in [TransportKind::Auto, TransportKind::Tcp, TransportKind::Udp] {
        let (mut cluster, file) =
            (Cluster::local(3, transport).unwrap(), tempfile::NamedTempFile::new().unwrap());
        cluster.timeout = PATIENCE;
        fs::write(&file, cluster.to_toml()).unwrap();
        let (port, flag) = (ports(3), format!("--cluster {}", file.path().display()));
        Emulator::start(&format!("-s 2 -r 0 -p {port} {flag}")).ends(2, "the cluster file has 3 ranks");
        let _emulators = [0, 1].map(|rank| Emulator::start(&format!("-r {rank} -p {port} {flag}")));
        let native = std::thread::spawn(move || {
            let world = accl_peer::join(&cluster, 2).unwrap();
            world.run(op::allreduce(vec![100; COUNT], &mut vec![0; COUNT], Function::Sum)).unwrap();
            // The drivers make two communicators of these ranks, and use the second first.
            let pairs = [(); 2].map(|()| world.subset(&[2, 0]).unwrap());
            [1, 0].map(|at| pairs[at].start(op::allgather([2], [0; 2])).wait().unwrap().output)
        });
        let drivers = [0, 1].map(|rank| Driver::set_up(port, rank, 3, 1024));
        drivers.iter().for_each(|driver| driver.write(INPUT, false, &bytes(0..COUNT as i32)));
        together(&drivers, json!({"scenario": ALLREDUCE, "count": COUNT}));
        assert!(drivers[1].read(OUTPUT, false, 4 * COUNT) == bytes((100..).step_by(2).take(COUNT)));
        [0x1100, 0x1200].into_iter().for_each(|comm| drivers[0].communicator(comm, 1, &[2, 0], 1024));
        for (comm, from) in [(0x1200, INPUT + 20), (0x1100, INPUT + 24)] {
            drivers[0].call(json!({"scenario": ALLGATHER, "count": 1, "comm": comm, "addr_0": from}));
        }
        assert_eq!(native.join().unwrap(), [[2, 5], [2, 6]]);
    }
}

/// Q1, Q6.
fn endpoints_of_an_fpga_go_through_files() {
    let (folder, port) = (tempfile::tempdir().unwrap(), ports(3));
    // RoCE has one port, so the addresses are this test's own.
    let [cpu, fpga] = [1, 2].map(|last| format!("127.{}.{}.{last}", port >> 8, port & 255));
    let entry = |kind, ip| format!("[[rank]]\nkind = \"{kind}\"\naddress = \"{ip}:{}\"\n", port + 8);
    let file = folder.path().join("cluster.toml");
    fs::write(&file, format!("transport = \"roce\"\n{}{}", entry("cpu", &cpu), entry("fpga", &fpga)))
        .unwrap();
    let flags = format!("-p {port} --cluster {}", file.display());
    Emulator::start(&flags).ends(2, "give --endpoints");

    let card = UdpSocket::bind((fpga.as_str(), 4791)).unwrap();
    card.set_read_timeout(Some(PATIENCE)).unwrap();
    let _emulator = Emulator::start(&format!("{flags} --endpoints {}", folder.path().display()));
    eventually(|| fs::read(folder.path().join("0-to-1")).is_ok_and(|record| record.len() == 64));
    let ip = 0x7f00_0002 | i32::from(port) << 8;
    let record = [bytes([ip, 0x123, 7, 0, 0, 0, 0]), format!("{ip:08x}").repeat(4).into(), vec![0; 4]];
    fs::write(folder.path().join("1-to-0"), record.concat()).unwrap();

    let driver = Driver::set_up(port, 0, 2, 1024);
    driver.write(INPUT, false, &bytes(0..16));
    assert_eq!(driver.start(&json!({"scenario": SEND, "count": 16, "root_src_dst": 1})), 0);
    let mut packet = [0; 12 + 64 + 64];
    card.recv(&mut packet).unwrap();
    assert_eq!((&packet[5..8], &packet[76..]), (&[0, 1, 0x23][..], &bytes(0..16)[..]));
}
