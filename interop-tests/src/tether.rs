//! Children that are signalled when their parent dies.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use rustix::io::Errno;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// Starts a child that gets `signal` when the calling thread ends.
pub fn spawn(command: &mut Command, signal: Signal) -> io::Result<Child> {
    let parent = getpid();
    let tether = move || {
        set_parent_process_death_signal(Some(signal))?;
        // The parent may have died before the signal was asked for.
        if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec, the closure makes two system calls and neither allocates nor locks.
    unsafe { command.pre_exec(tether) }.spawn()
}
