//! Tests that run the real `accl` binary.

mod bench;
mod call;
mod check;
mod compare;
mod completions;
mod conform;
mod credentials;
mod decode;
mod diagnose;
mod endpoints;
mod replay;
mod run;

use std::process::{Command, Output};

const ACCL: &str = env!("CARGO_BIN_EXE_accl");

/// The binary with `arguments`, split at spaces, and nothing from the launcher of these tests.
fn accl(arguments: &str) -> Command {
    let mut command = Command::new(ACCL);
    command.args(arguments.split_whitespace()).env_clear();
    command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

/// Asserts the exit status, and that standard error holds `message`.
#[track_caller]
fn assert_ends(output: &Output, status: i32, message: &str) {
    let stderr = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert!(stderr.contains(message), "expected {message:?} in {stderr:?}");
}
