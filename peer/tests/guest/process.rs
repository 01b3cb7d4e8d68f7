//! Processes for tests that change what a whole process shares.

use std::panic::{AssertUnwindSafe, catch_unwind};

use accl_peer::Family;
use accl_peer::cluster::{Cluster, TransportKind};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, waitpid};

pub use crate::ordinary_user::alone;
use crate::rig::{PATIENCE, TRANSPORTS, cluster};

/// A cluster of `size` on each transport that needs no card.
pub fn clusters(size: usize) -> impl Iterator<Item = Cluster> {
    TRANSPORTS
        .into_iter()
        .chain([TransportKind::Roce])
        .map(move |transport| cluster(size, transport, Family::Tuned))
}

/// A forked child, which is killed if it is dropped.
pub struct Child(Option<Pid>);

/// Runs `work` in a child, which then calls `exit`. In the parent `work` is leaked.
pub fn fork(work: impl FnOnce()) -> Child {
    // SAFETY: under `alone` the only other threads are the library's, which must bear this, and one that sleeps.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            libc::exit(i32::from(catch_unwind(AssertUnwindSafe(work)).is_err()));
        }
        std::mem::forget(work);
        Child(Pid::from_raw(pid))
    }
}

impl Child {
    pub fn signal(&self, signal: Signal) {
        kill_process(self.0.unwrap(), signal).unwrap();
    }

    /// Stops it, and returns once it has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        assert!(waitpid(self.0, WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
    }

    pub fn status(mut self) -> WaitStatus {
        waitpid(self.0.take(), WaitOptions::empty()).unwrap().unwrap().1
    }

    #[track_caller]
    pub fn succeeds(self) {
        let status = self.status();
        assert_eq!(status.exit_status(), Some(0), "{status:?}");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.0 {
            let _ = kill_process(pid, Signal::KILL);
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
