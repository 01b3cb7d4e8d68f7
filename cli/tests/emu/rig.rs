//! `accl-emu` processes, and a driver for them.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use accl_peer::cluster::{Cluster, TransportKind};
use serde_json::{Value, json};

use crate::zmq::{REQ, Socket};

pub const PATIENCE: Duration = Duration::from_secs(60);

// Scenarios (Z9).
pub const COPY: u32 = 1;
pub const COMBINE: u32 = 2;
pub const SEND: u32 = 3;
pub const RECV: u32 = 4;
pub const BCAST: u32 = 5;
pub const ALLGATHER: u32 = 9;
pub const ALLREDUCE: u32 = 10;
pub const BARRIER: u32 = 12;

// Where `Driver::set_up` puts things in exchange memory.
pub const WORLD: u32 = 8 + 28 * 16;
pub const F32: u32 = 0x1000;
pub const F32_F16: u32 = 0x1040;
pub const I32: u32 = 0x1080;

// Buffers that `Driver::set_up` allocates in both memories.
pub const INPUT: u64 = 0x10_0000;
pub const OUTPUT: u64 = 0x20_0ffe;

/// The first of the free ports for a network of `size` emulators.
pub fn ports(size: usize) -> u16 {
    Cluster::local(size, TransportKind::EmulatorTcp).unwrap().ranks[0].address.port()
}

pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it did not happen in time");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A process, which ends with this value.
pub struct Emulator(pub Child);

impl Emulator {
    pub fn start(arguments: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_accl-emu"));
        Self(command.args(arguments.split_whitespace()).env_clear().stderr(Stdio::piped()).spawn().unwrap())
    }

    /// Asserts that it exits with `status`, having printed `message`.
    #[track_caller]
    pub fn ends(&mut self, status: i32, message: &str) {
        eventually(|| self.0.try_wait().unwrap().is_some());
        let printed = self.printed();
        assert_eq!(self.0.wait().unwrap().code(), Some(status), "{printed}");
        assert!(printed.contains(message), "expected {message:?} in {printed:?}");
    }

    fn printed(&mut self) -> String {
        let mut text = String::new();
        self.0.stderr.as_mut().unwrap().read_to_string(&mut text).unwrap();
        text
    }
}

impl Drop for Emulator {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
        if std::thread::panicking() {
            eprintln!("{}", self.printed());
        }
    }
}

/// `size` emulators with `flags`, each with a driver that has set it up, and their first port.
pub fn network(size: usize, flags: &str) -> (Vec<Emulator>, Vec<Driver>, u16) {
    let port = ports(size);
    let start = |rank| Emulator::start(&format!("-s {size} -r {rank} -p {port} {flags}"));
    let emulators = (0..size).map(start).collect();
    (emulators, (0..size).map(|rank| Driver::set_up(port, rank, size, 1024)).collect(), port)
}

/// Starts a call on each driver, and then waits for them all.
pub fn together(drivers: &[Driver], arguments: Value) {
    drivers.iter().for_each(|driver| assert_eq!(driver.start(&arguments), 0));
    drivers.iter().for_each(|driver| assert_eq!(driver.wait(0), 0));
}

pub fn bytes(values: impl IntoIterator<Item = i32>) -> Vec<u8> {
    values.into_iter().flat_map(i32::to_le_bytes).collect()
}

/// One connection to a command socket.
pub struct Driver(pub Socket);

impl Driver {
    pub fn connect(port: u16) -> Self {
        Self(Socket::connect(REQ, port))
    }

    /// Z8, with `buffer` bytes as the receive buffers' size, the segment size and the eager limit.
    pub fn set_up(port: u16, rank: usize, size: usize, buffer: u32) -> Self {
        let this = Self::connect(port + rank as u16);
        this.configure(0, 0);
        assert_eq!(this.word(0x1ff4), 0);
        for host in [false, true] {
            this.demand(json!({"type": 4, "addr": 0, "len": 4 << 20, "host": host}));
        }
        this.write_words(0, &[16, buffer]);
        this.communicator(WORLD, rank, &Vec::from_iter(0..size as u32), buffer);
        this.write_words(F32, &[4, 4, 0, 0, 0, 2, 0, 0, 5]);
        this.write_words(F32_F16, &[4, 2, 0, 0, 1, 2, 1, 4, 9]);
        this.write_words(I32, &[4, 4, 0, 0, 0, 2, 0, 2, 7]);
        this.write_words(0x1fc4, &[2, 32768, 3, 4, 32768]);
        this.write_words(0x1ff4, &[1]);
        for (function, count) in [(2, 1_000_000), (3, buffer), (4, 1 << 17), (1, 0)] {
            this.configure(function, count);
        }
        this
    }

    pub fn communicator(&self, address: u32, rank: usize, nodes: &[u32], segment: u32) {
        let entries = nodes.iter().flat_map(|&node| [0x7f00_0001, 5500 + node, 0, 0, node, segment]);
        self.write_words(
            address,
            &Vec::from_iter([nodes.len() as u32, rank as u32].into_iter().chain(entries)),
        );
    }

    /// The inbound and outbound sequence numbers for `rank` of the world.
    pub fn sequences(&self, rank: u32) -> [u32; 2] {
        [16, 20].map(|offset| self.word(WORLD + 24 * rank + offset))
    }

    pub fn ask_raw(&self, frames: &[&[u8]]) -> Value {
        self.0.send(frames);
        serde_json::from_slice(&self.0.receive().expect("no reply came")).unwrap()
    }

    pub fn ask(&self, request: &Value) -> Value {
        self.ask_raw(&[&serde_json::to_vec_pretty(request).unwrap()])
    }

    #[track_caller]
    pub fn demand(&self, request: Value) -> Value {
        let mut reply = self.ask(&request);
        assert_eq!(reply["status"], 0, "{request}");
        reply["rdata"].take()
    }

    pub fn word(&self, address: u32) -> u32 {
        serde_json::from_value(self.demand(json!({"type": 0, "addr": address}))).unwrap()
    }

    pub fn write_words(&self, start: u32, words: &[u32]) {
        for (address, word) in (start..).step_by(4).zip(words) {
            self.demand(json!({"type": 1, "addr": address, "wdata": word}));
        }
    }

    pub fn write(&self, address: u64, host: bool, bytes: &[u8]) {
        self.demand(json!({"type": 3, "addr": address, "host": host, "wdata": bytes}));
    }

    pub fn read(&self, address: u64, host: bool, len: usize) -> Vec<u8> {
        let chars = self.demand(json!({"type": 2, "addr": address, "host": host, "len": len}));
        serde_json::from_value::<Vec<i8>>(chars).unwrap().into_iter().map(i8::cast_unsigned).collect()
    }

    /// Starts a call, by default on i32 from [`INPUT`] to [`OUTPUT`] in the world, and returns the status.
    pub fn start(&self, arguments: &Value) -> i64 {
        let mut request = json!({
            "type": 5, "ctrl_id": 0, "count": 0, "comm": WORLD, "root_src_dst": 0, "function": 0,
            "tag": u32::MAX, "arithcfg": I32, "compression_flags": 0, "stream_flags": 0,
            "addr_0": INPUT, "addr_1": 0, "addr_2": OUTPUT,
        });
        request.as_object_mut().unwrap().extend(arguments.as_object().unwrap().clone());
        self.ask(&request)["status"].as_i64().unwrap()
    }

    pub fn poll(&self, controller: u32) -> i64 {
        self.ask(&json!({"type": 6, "ctrl_id": controller}))["status"].as_i64().unwrap()
    }

    /// The first status that is not "not yet".
    pub fn wait(&self, controller: u32) -> i64 {
        let mut status = 1;
        eventually(|| {
            status = self.poll(controller);
            status != 1
        });
        status
    }

    #[track_caller]
    pub fn call(&self, arguments: Value) {
        assert_eq!((self.start(&arguments), self.wait(0)), (0, 0), "{arguments}");
    }

    pub fn configure(&self, function: u32, count: u32) {
        self.call(json!({"scenario": 0, "function": function, "count": count}));
    }
}
