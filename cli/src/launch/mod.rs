//! Starts the ranks of a cluster on this host, and sees to it that none outlives the job.
//!
//! A process that is killed cannot clean up, so the launcher starts a supervisor, which starts the
//! ranks and ends them when the launcher dies. All stay in the launcher's process group, so the
//! terminal treats them as one job: rank 0 can read from it, and Ctrl-Z stops them all.

mod descendants;
mod supervisor;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use accl_interop::tether;
use accl_peer::cluster::{CLUSTER_VARIABLE, CREDENTIALS_VARIABLE, Cluster, RANK_OFFSET_VARIABLE};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

pub use supervisor::supervise;

use crate::failure::Failure;

/// Runs `program`, a name and its arguments, once per rank of `cluster`, and waits for all of them.
///
/// The first rank to fail is named on standard error. After SIGINT or SIGTERM this does not
/// return: the process dies of that signal once the ranks are gone, as a shell expects.
pub fn launch(cluster: &Cluster, program: &[OsString]) -> Result<(), Failure> {
    let status = run_supervisor(cluster, program).map_err(cannot_launch)?;
    match status.code().and_then(|code| u8::try_from(code).ok()) {
        Some(0) => Ok(()),
        Some(code) => Err(Failure::Reported(code)),
        None => Err(Failure::failed(format!("the ranks' supervisor ended with {status}"))),
    }
}

fn run_supervisor(cluster: &Cluster, program: &[OsString]) -> io::Result<process::ExitStatus> {
    // The file lives in memory, so that nothing is left behind however the job ends.
    let mut file = File::from(memfd_create("cluster.toml", MemfdFlags::CLOEXEC)?);
    file.write_all(cluster.to_toml().as_bytes())?;
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGCHLD, SIGUSR1])?;
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0("accl")
        .args(["supervise", &cluster.ranks.len().to_string(), "--"])
        .args(program)
        .env(CLUSTER_VARIABLE, format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd()))
        .env_remove(CREDENTIALS_VARIABLE)
        .env_remove(RANK_OFFSET_VARIABLE);
    let mut supervisor = tether::spawn(&mut command, Signal::TERM)?;
    let mut interruption = None;
    loop {
        for signal in signals.wait().filter(|&signal| signal != SIGCHLD) {
            interruption = Some(signal).filter(|_| signal != SIGUSR1).or(interruption);
            kill_process(
                Pid::from_child(&supervisor),
                Signal::from_named_raw(signal).unwrap_or(Signal::TERM),
            )?;
        }
        if let Some(status) = supervisor.try_wait()? {
            interruption.map_or(Ok(()), emulate_default_handler)?;
            return Ok(status);
        }
    }
}

fn cannot_launch(error: io::Error) -> Failure {
    Failure::failed(format!("cannot launch the ranks: {error}"))
}
