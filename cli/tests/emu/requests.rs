//! One emulator: its flags, its memories, and requests that are wrong (Z1, Z7).

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::rig::*;
use crate::zmq::{DEALER, Socket};

crate::tests![
    the_memories_are_apart_and_grow_only_where_written,
    a_wrong_request_gets_an_error_and_changes_nothing,
    local_calls_need_no_other_rank,
    each_controller_hears_once_of_each_of_its_calls,
    a_dealer_may_ask_ahead,
    it_listens_on_loopback_and_ends_when_interrupted,
    wrong_flags_are_refused,
];

fn the_memories_are_apart_and_grow_only_where_written() {
    let (emulators, drivers, _) = network(1, "");
    let (driver, all) = (&drivers[0], Vec::from_iter((0..=255).cycle().take(9000)));
    driver.write(OUTPUT, false, &all);
    driver.write(OUTPUT, true, &[200]);
    assert_eq!(driver.read(OUTPUT, false, all.len()), all);
    assert_eq!(
        driver.demand(json!({"type": 2, "addr": OUTPUT - 1, "len": 3, "host": 1})),
        json!([0, -56, 0])
    );
    driver.write(OUTPUT, true, &[0]);
    assert_eq!(driver.read(OUTPUT, true, 1), [0]);
    driver.demand(json!({"type": 3, "addr": 0, "host": false, "wdata": null}));

    driver.demand(json!({"type": 4, "addr": 1u64 << 33, "len": u32::MAX, "host": false}));
    driver.write(3 << 32, false, &[7]);
    assert_eq!(driver.read((3 << 32) - 2, false, 3), [0, 0, 7]);
    let status = fs::read_to_string(format!("/proc/{}/status", emulators[0].0.id())).unwrap();
    let peak = status.split_whitespace().skip_while(|&word| word != "VmHWM:").nth(1).unwrap();
    assert!(peak.parse::<usize>().unwrap() < 64 << 10, "it has used {peak} KiB");
}

fn a_wrong_request_gets_an_error_and_changes_nothing() {
    let (_emulators, drivers, port) = network(1, "");
    let driver = &drivers[0];
    let deep = format!("{{\"type\": 0, \"host\": {}", "[".repeat(100_000));
    for text in ["", "{", "[0, 0, 0, 0, 0]", "{}", "\u{0}\u{ff}", &deep] {
        assert_eq!(driver.ask_raw(&[text.as_bytes()])["status"], -1);
    }
    assert_eq!(driver.ask_raw(&[b"{\"type\": 0,", b"\"addr\": 0}"])["status"], -1);
    for (status, request) in [
        (-1, json!({"type": 7})),
        (-1, json!({"type": 0})),
        (-1, json!({"type": 0, "addr": -4})),
        (-1, json!({"type": 1, "addr": 1u64 << 32, "wdata": 1})),
        (-1, json!({"type": 3, "addr": 0, "wdata": [1, 256]})),
        (-1, json!({"type": 5, "scenario": 1})),
        (-1, json!({"type": 6, "ctrl_id": 3})),
        (1, json!({"type": 0, "addr": 0x2000})),
        (1, json!({"type": 1, "addr": 0x2000, "wdata": 1})),
        (1, json!({"type": 3, "addr": u64::MAX, "wdata": [1, 2]})),
        (1, json!({"type": 4, "addr": 0, "len": 1u64 << 32})),
        (1, json!({"type": 4, "addr": 1u64 << 40, "len": 1})),
        (1, json!({"type": 2, "addr": 4 << 20, "len": 1})),
        (1, json!({"type": 2, "addr": 1, "len": u64::MAX})),
    ] {
        assert_eq!(driver.ask(&request)["status"], status, "{request}");
    }
    // Upstream's test_multicomm does this on every rank from 4 up.
    driver.communicator(0x1100, 3, &[0, 2, 3], 1024);
    for arguments in [
        json!({"scenario": 14}),
        json!({"scenario": 0, "function": 9}),
        json!({"scenario": COPY, "ctrl_id": 3}),
        json!({"scenario": COPY, "count": u32::MAX}),
        json!({"scenario": COPY, "count": 1, "addr_2": 4 << 20}),
        json!({"scenario": COPY, "count": u32::MAX, "stream_flags": 3}),
        json!({"scenario": COPY, "arithcfg": 0x1ffc}),
        json!({"scenario": COMBINE, "function": 2}),
        json!({"scenario": BARRIER, "comm": 0x1ffc}),
        json!({"scenario": BARRIER, "comm": 0x1100}),
    ] {
        assert_eq!(driver.start(&arguments), -1, "{arguments}");
    }
    assert_eq!(driver.poll(0), 1);

    let mut stranger = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stranger.set_read_timeout(Some(PATIENCE)).unwrap();
    stranger.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    stranger.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!((driver.word(0), driver.read(0, false, 1)), (16, vec![0]));
    driver.call(json!({"scenario": BARRIER}));
}

fn local_calls_need_no_other_rank() {
    let port = ports(2);
    let _emulator = Emulator::start(&format!("-s 2 -r 1 -p {port}"));
    let driver = Driver::set_up(port, 1, 2, 1024);
    driver.write(INPUT, true, &bytes([1, 9]));
    driver.write(OUTPUT, false, &bytes([5, 6]));
    driver.call(json!({"scenario": COMBINE, "count": 2, "comm": 0, "function": 1, "addr_1": OUTPUT, "stream_flags": 0x100}));
    assert_eq!(driver.read(OUTPUT, false, 8), bytes([5, 9]));
    assert!(driver.word(0x1ffc) == 0 && driver.word(0x1ff0) > 0);

    // A3: the emulator rounds 2051 toward zero, to 2050.
    driver.write(INPUT, false, &2051f32.to_le_bytes());
    driver
        .call(json!({"scenario": COPY, "count": 1, "comm": 0, "arithcfg": F32_F16, "compression_flags": 4}));
    assert_eq!(driver.read(OUTPUT, false, 2), 0x6801u16.to_le_bytes());
}

fn each_controller_hears_once_of_each_of_its_calls() {
    let (_emulators, drivers, port) = network(1, "");
    let (host, kernel) = (&drivers[0], Driver::connect(port));
    for _ in 0..2 {
        assert_eq!(kernel.start(&json!({"scenario": 255, "ctrl_id": 2})), 0);
    }
    host.call(json!({"scenario": 255}));
    assert_eq!([host.poll(0), kernel.poll(2), kernel.poll(2), kernel.poll(2)], [1, 0, 0, 1]);
}

fn a_dealer_may_ask_ahead() {
    let (_emulators, _drivers, port) = network(1, "");
    let dealer = Socket::connect(DEALER, port);
    for address in [0, 4] {
        dealer.send(&[b"", json!({"type": 0, "addr": address}).to_string().as_bytes()]);
    }
    for word in [16, 1024] {
        assert_eq!(dealer.receive().unwrap(), b"");
        let reply: serde_json::Value = serde_json::from_slice(&dealer.receive().unwrap()).unwrap();
        assert_eq!(reply, json!({"status": 0, "rdata": word}));
    }
}

fn it_listens_on_loopback_and_ends_when_interrupted() {
    let (mut emulators, _drivers, port) = network(1, "--comms cyt_rdma --loopback --loglevel 3");
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    for port in port..port + 3 {
        let address = u32::from_ne_bytes([127, 0, 0, 1]);
        assert!(sockets.contains(&format!("{address:08X}:{port:04X} 00000000:0000 0A")));
    }
    kill_process(Pid::from_child(&emulators[0].0), Signal::INT).unwrap();
    emulators[0].ends(0, &format!("takes commands at 127.0.0.1:{port}"));
}

fn wrong_flags_are_refused() {
    let port = ports(2);
    let _taken = TcpListener::bind(("127.0.0.1", port)).unwrap();
    Emulator::start(&format!("-p {port}")).ends(2, "cannot bind its command socket");
    Emulator::start(&format!("-s 2 -r 2 -p {port}")).ends(2, "there is no rank 2");
    Emulator::start("-s 2 -p 65530").ends(2, "leaves no room");
    Emulator::start("-c roce").ends(2, "tcp, udp, cyt_rdma");
}
