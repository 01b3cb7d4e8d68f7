//! The real `accl-emu` binary, driven through libzmq as upstream's driver drives it (Z6 to Z9).
//!
//! Requests and addresses are written out here from the specification, and share no code with the server.

mod calls;
mod requests;
mod rig;
mod zmq;

use std::process::ExitCode;

fn main() -> ExitCode {
    let obstacle = zmq::library().as_ref().err().map(|error| format!("they need libzmq: {error}"));
    accl_testbed::run_unless(obstacle, None, requests::TESTS.iter().chain(calls::TESTS).copied())
}

/// The named functions, as a list of tests.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[$((stringify!($name), $name)),*];
    };
}
use tests;
