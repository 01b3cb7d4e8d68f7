//! Ends every process below this one.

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
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for (pid, parent) in fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(pid_and_parent) {
        children.entry(parent).or_default().push(pid);
    }
    let mut pending = children.remove(&getpid()).unwrap_or_default();
    while let Some(pid) = pending.pop() {
        // It may have ended since the list was made.
        let _ = kill_process(pid, signal);
        pending.extend(children.remove(&pid).unwrap_or_default());
    }
}

fn pid_and_parent(entry: fs::DirEntry) -> Option<(Pid, Pid)> {
    let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
    let stat = fs::read(entry.path().join("stat")).ok()?;
    // The line reads `pid (name) state parent ...`, and the name may hold any byte.
    let stat = String::from_utf8_lossy(&stat);
    let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?;
    Some((pid, Pid::from_raw(parent.parse().ok()?)?))
}
