//! Hosts made of network namespaces, for tests that need a real MTU or a packet capture.
//!
//! A test binary sets `harness = false` and hands its tests to [`main`]. They need `ip` and `ethtool`,
//! and either root or user namespaces. Everything here panics on failure, as a test should.

mod capture;
mod host;
mod switch;
mod tap;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Trial};

pub use capture::Capture;
pub use host::{Host, INTERFACE, drop_capabilities, tool};
pub use switch::Switch;
pub use tap::tap_obstacle;

/// Runs `tests` by name. Where hosts cannot be made, it says why and reports each as ignored.
pub fn main(tests: &[(&str, fn())]) -> ExitCode {
    main_with(&[], tests)
}

/// Like [`main`], for tests that also need the programs `tools`.
pub fn main_with(tools: &[&str], tests: &[(&str, fn())]) -> ExitCode {
    run_unless(obstacle(tools), None, tests.iter().copied())
}

/// Why hosts cannot be made here, or one of `tools` cannot be run. If a user namespace would help,
/// the process starts again in one.
pub fn obstacle(tools: &[&str]) -> Option<String> {
    Host::obstacle(tools).inspect(|_| rerun_in_user_namespace())
}

/// Runs `tests`, on `threads` threads unless the command line says otherwise. If there is an
/// `obstacle`, it says so and reports each as ignored.
pub fn run_unless(
    obstacle: Option<String>,
    threads: Option<usize>,
    tests: impl IntoIterator<Item = (impl Into<String>, impl FnOnce() + Send + 'static)>,
) -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads = arguments.test_threads.or(threads);
    if let Some(obstacle) = &obstacle {
        eprintln!("these tests did NOT run: {obstacle}");
    }
    let trials = tests.into_iter().map(|(name, test)| {
        let run = move || {
            test();
            Ok(())
        };
        Trial::test(name, run).with_ignored_flag(obstacle.is_some())
    });
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

/// Replaces this process by one that is root of a user namespace. It returns if that cannot help.
fn rerun_in_user_namespace() {
    let unshare = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net"]);
        command
    };
    if !rustix::process::geteuid().is_root()
        && unshare().arg("true").output().is_ok_and(|run| run.status.success())
    {
        eprintln!("cannot run unshare: {}", unshare().args(std::env::args_os()).exec());
    }
}
