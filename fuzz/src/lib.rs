//! A fuzz target for each parser, as plain functions. See `README.md`.
#![cfg(feature = "targets")]

// The `accl` binary has no library to take it from.
#[allow(dead_code)]
#[path = "../../cli/src/arrays/mod.rs"]
mod arrays;
mod files;
mod machine;
mod sockets;

use accl_transports::fuzzing as links;

/// What a target may hold at once, whatever its input: the fixed buffers of a few links.
const BASE_BYTES: u64 = 24 << 20;

/// What it may hold beyond that for each byte of input.
const BYTES_PER_BYTE: u64 = 1000;

/// One parser, and what stands behind it.
pub struct Target {
    /// Its folder in `corpus/` and `finds/`.
    pub name: &'static str,
    body: fn(&[u8]),
}

/// Every target.
pub const TARGETS: &[Target] = &[
    Target { name: "header", body: machine::header },
    Target { name: "machine", body: machine::calls },
    Target { name: "tcp", body: sockets::tcp },
    Target { name: "member", body: sockets::member },
    Target { name: "udp_fpga", body: links::udp_fpga },
    Target { name: "udp_cpu", body: links::udp_cpu },
    Target { name: "roce", body: links::roce },
    Target { name: "queue_pair", body: links::queue_pair },
    Target { name: "emulator_packets", body: files::emulator_packets },
    Target { name: "zmtp", body: sockets::zmtp },
    Target { name: "command_socket", body: sockets::command_socket },
    Target { name: "agent_server", body: sockets::agent_server },
    Target { name: "agent_client", body: sockets::agent_client },
    Target { name: "trace", body: files::trace },
    Target { name: "cluster", body: files::cluster },
    Target { name: "results", body: files::results },
    Target { name: "records", body: files::records },
    Target { name: "npy", body: files::npy },
    Target { name: "decode", body: files::capture },
];

impl Target {
    /// Runs one input. It panics if the target does, or holds memory out of proportion to the input.
    pub fn run(&self, input: &[u8]) {
        let held = allocation_counter::measure(|| (self.body)(input)).bytes_max;
        let len = input.len() as u64;
        assert!(held <= BASE_BYTES + BYTES_PER_BYTE * len, "{len} bytes of input took {held} of memory");
    }
}
