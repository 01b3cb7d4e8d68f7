//! A process that does not outlive its owner.

use std::io;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::Signal;

use crate::tether;

/// A silent child that is killed when this is dropped, or when the thread that started it ends.
pub(super) struct Process(Child);

impl Process {
    pub fn start(command: &mut Command) -> io::Result<Self> {
        // An emulator never exits by itself, and spins on every core.
        tether::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()), Signal::KILL)
            .map(Self)
    }

    /// How it ended, if it has.
    pub fn ending(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok().flatten()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It fails only if the process has been reaped already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
