//! Starts the ranks and watches them end.

use std::collections::HashMap;
use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{io, thread};

use accl_interop::tether;
use accl_peer::cluster::RANK_VARIABLE;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, wait, waitpid};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::origin::{Origin, WithOrigin};
use signal_hook::low_level::signal_name;

use super::{cannot_launch, descendants};
use crate::failure::Failure;

/// Runs `ranks` copies of `program`. If it fails, it has ended every descendant of this process.
pub fn supervise(ranks: usize, program: &[OsString]) -> Result<(), Failure> {
    let mut job = Job::new().map_err(cannot_launch)?;
    let outcome = (0..ranks).try_for_each(|rank| job.start(rank, program)).and_then(|()| job.finish());
    if outcome.is_err() {
        descendants::end_all();
    }
    outcome
}

/// How long the others may go on after a rank fails, to say what they saw or finish their output.
const LAST_WORDS: Duration = Duration::from_millis(250);
/// How many failures are listed after the first.
const LISTED: usize = 3;

struct Job {
    signals: SignalsInfo<WithOrigin>,
    running: HashMap<Pid, usize>,
    /// What became of each rank that failed, in the order in which they ended.
    failures: Vec<String>,
    interruption: Option<i32>,
}

impl Job {
    fn new() -> io::Result<Self> {
        descendants::adopt_orphans()?;
        let signals = SignalsInfo::new([SIGINT, SIGTERM, SIGCHLD, SIGUSR1])?;
        Ok(Self { signals, running: HashMap::new(), failures: Vec::new(), interruption: None })
    }

    fn start(&mut self, rank: usize, program: &[OsString]) -> Result<(), Failure> {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).env(RANK_VARIABLE, rank.to_string());
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        let child = tether::spawn(&mut command, Signal::KILL).map_err(|error| {
            let message = format!("cannot start {} as rank {rank}: {error}", program[0].display());
            if rank == 0 { Failure::Refused(message) } else { Failure::Failed(message) }
        })?;
        self.running.insert(Pid::from_child(&child), rank);
        self.poll();
        self.check_interruption()
    }

    fn finish(&mut self) -> Result<(), Failure> {
        while !self.running.is_empty() && self.failures.is_empty() {
            let signals = self.signals.wait();
            self.take(signals);
            self.check_interruption()?;
        }
        let failed_at = Instant::now();
        while !self.running.is_empty() && failed_at.elapsed() < LAST_WORDS {
            thread::sleep(Duration::from_millis(5));
            self.poll();
        }
        // Ctrl-C reaches the ranks too, and their dying of it is no failure of theirs.
        self.poll();
        self.check_interruption()?;
        let Some((first, later)) = self.failures.split_first() else { return Ok(()) };
        let mut lines = vec![first.clone()];
        lines.extend(later.iter().take(LISTED).map(|failure| format!("then {failure}")));
        if later.len() > LISTED {
            lines.push(format!("then {} more failed", later.len() - LISTED));
        }
        if !self.running.is_empty() {
            lines.push(format!("ended the {} still running", self.running.len()));
        }
        Err(Failure::Failed(lines.join("\n  ")))
    }

    fn poll(&mut self) {
        let signals = self.signals.pending();
        self.take(signals);
    }

    /// Collects the children that have ended. `wait` gives them in the order in which they were
    /// started, so those that a SIGCHLD names come first.
    fn take(&mut self, signals: impl Iterator<Item = Origin>) {
        for origin in signals {
            if origin.signal == SIGUSR1 {
                descendants::ask_for_records(|pid| self.running.contains_key(&pid));
            } else if origin.signal != SIGCHLD {
                self.interruption.get_or_insert(origin.signal);
            } else if let Some(pid) = origin.process.and_then(|process| Pid::from_raw(process.pid))
                && let Ok(Some((_, status))) = waitpid(Some(pid), WaitOptions::NOHANG)
            {
                self.record(pid, status);
            }
        }
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            self.record(pid, status);
        }
    }

    fn record(&mut self, pid: Pid, status: WaitStatus) {
        let Some(rank) = self.running.remove(&pid) else { return };
        let how = match (status.exit_status(), status.terminating_signal()) {
            (_, Some(signal)) => format!("was killed by {}", name(signal)),
            (Some(code @ 1..), None) => format!("exited with status {code}"),
            _ => return,
        };
        let first = if self.failures.is_empty() { " failed first: it" } else { "" };
        self.failures.push(format!("rank {rank}{first} {how}"));
    }

    fn check_interruption(&self) -> Result<(), Failure> {
        match self.interruption {
            Some(signal) => {
                Err(Failure::failed(format!("interrupted by {}; ended every rank", name(signal))))
            }
            None => Ok(()),
        }
    }
}

fn name(signal: i32) -> String {
    signal_name(signal).map_or_else(|| format!("signal {signal}"), str::to_owned)
}
