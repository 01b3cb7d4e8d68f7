//! Signals and ends the processes below this one.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, set_child_subreaper, wait};

/// Makes orphans the children of this process, so that not even a daemon drops out of the tree.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Asks every descendant to end, and kills those that are left after [`GRACE`].
pub fn end_all() {
    signal_all(Signal::TERM);
    let start = Instant::now();
    // The second limit is for a process that cannot be killed, such as another user's.
    while any_child_left() && start.elapsed() < 5 * GRACE {
        if start.elapsed() > GRACE {
            signal_all(Signal::KILL);
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Sends SIGUSR1 to the descendants that have joined a cluster, and to the ranks that have a handler
/// of their own. It would end the others: a script that started a rank, or a rank that is starting.
pub fn ask_for_records(is_rank: impl Fn(Pid) -> bool) {
    let answers = |&pid: &Pid| has_joined(pid) || (is_rank(pid) && has_handler(pid));
    list().into_iter().filter(answers).for_each(|pid| _ = kill_process(pid, Signal::USR1));
}

/// How long a process has to clean up after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);

/// Collects the children that have ended.
fn any_child_left() -> bool {
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}

fn signal_all(signal: Signal) {
    // A process may have ended since the list was made.
    list().into_iter().for_each(|pid| _ = kill_process(pid, signal));
}

/// Every descendant, parents first.
fn list() -> Vec<Pid> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for (pid, parent) in fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(pid_and_parent) {
        children.entry(parent).or_default().push(pid);
    }
    let (mut pending, mut all) = (children.remove(&getpid()).unwrap_or_default(), Vec::new());
    while let Some(pid) = pending.pop() {
        all.push(pid);
        pending.extend(children.remove(&pid).unwrap_or_default());
    }
    all
}

/// Whether the process has the library's thread that awaits SIGUSR1.
fn has_joined(pid: Pid) -> bool {
    let threads =
        fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).into_iter().flatten().flatten();
    threads
        .filter_map(|thread| fs::read(thread.path().join("comm")).ok())
        .any(|name| name == b"accl-signal\n")
}

fn has_handler(pid: Pid) -> bool {
    let status = fs::read(format!("/proc/{}/status", pid.as_raw_nonzero())).unwrap_or_default();
    let mask = |line: &str| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok();
    let caught = String::from_utf8_lossy(&status).lines().find_map(mask);
    caught.is_some_and(|mask| mask >> (Signal::USR1.as_raw() - 1) & 1 == 1)
}

fn pid_and_parent(entry: fs::DirEntry) -> Option<(Pid, Pid)> {
    let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
    let stat = fs::read(entry.path().join("stat")).ok()?;
    // The line reads `pid (name) state parent ...`, and the name may hold any byte.
    let stat = String::from_utf8_lossy(&stat);
    let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?;
    Some((pid, Pid::from_raw(parent.parse().ok()?)?))
}
