//! Runs a test in processes of its own. Root is exempt from some limits, so they belong to an ordinary user.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::{env, fs};

use rustix::process::geteuid;

/// Set in each such process, to what the one that started it has to tell it.
const BRIEF: &str = "ACCL_TEST_BRIEF";

pub const NOBODY: u32 = 65534;

/// This binary, by a path that needs no access to its folder.
const SELF: &str = "/proc/self/exe";

/// Runs `work` where no other test's threads are.
pub fn alone(work: impl FnOnce()) {
    if env::var_os(BRIEF).is_some() {
        assert!(!geteuid().is_root());
        return work();
    }
    passes(again(""));
}

/// What [`again`] was told, in the process that it started.
pub fn brief() -> Option<String> {
    env::var(BRIEF).ok().filter(|brief| !brief.is_empty())
}

/// Starts the current test in another process.
pub fn again(brief: &str) -> Child {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(SELF);
    if geteuid().is_root() {
        // A strict umask leaves the binary to its owner.
        let mode = fs::metadata(SELF).unwrap().permissions().mode();
        if mode & 0o005 != 0o005 {
            fs::set_permissions(SELF, fs::Permissions::from_mode(mode | 0o005)).unwrap();
        }
        command.uid(NOBODY).gid(NOBODY).current_dir("/").env_remove("TMPDIR").env_remove("ACCL_RECORDS");
    }
    command.args(["--exact", &test]).env(BRIEF, brief).stdout(Stdio::piped()).spawn().unwrap()
}

/// Waits for a process from [`again`], and checks that its test has passed.
#[track_caller]
pub fn passes(process: Child) {
    let output = process.wait_with_output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{}: {report}", output.status);
}
