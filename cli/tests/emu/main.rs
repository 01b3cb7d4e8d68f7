//! The real `accl-emu` binary, driven through libzmq as upstream's driver drives it (Z6 to Z9).
//!
//! Requests and addresses are written out here from the specification, and share no code with the server.

mod calls;
mod requests;
mod rig;
mod zmq;

use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

fn main() -> ExitCode {
    let obstacle = zmq::library().as_ref().err();
    if let Some(obstacle) = obstacle {
        eprintln!("the tests of accl-emu did NOT run, since they need libzmq: {obstacle}");
    }
    let trial = |&(name, test): &(&str, fn())| {
        let run = move || {
            test();
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(obstacle.is_some())
    };
    let trials = requests::TESTS.iter().chain(calls::TESTS).map(trial).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// The named functions, as a list of tests.
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[(&str, fn())] = &[$((stringify!($name), $name)),*];
    };
}
use tests;
