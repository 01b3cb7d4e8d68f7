//! `accl credentials`, and ranks that use what it makes.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use accl_peer::cluster::{Cluster, TransportKind};
use tempfile::{TempDir, tempdir};

use crate::{accl, assert_ends, text};

#[test]
fn a_new_file_is_private_and_nothing_is_replaced() {
    let folder = job(1);
    let key = folder.path().join("cluster.key");
    assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);
    let before = fs::read(&key).unwrap();
    std::os::unix::fs::symlink("elsewhere", folder.path().join("link")).unwrap();
    for name in ["cluster.key", "link"] {
        assert_ends(&make(folder.path(), name), 2, "exists and was left as it is");
    }
    assert_eq!(fs::read(&key).unwrap(), before);
    assert!(!folder.path().join("elsewhere").exists());
    assert_ends(&make(folder.path(), "missing/key"), 2, "missing/key: cannot write it");
}

/// The second rank's copy has been through an editor, and is named by the environment.
#[test]
fn ranks_keep_their_copies_where_they_like_and_log_no_key() {
    let folder = job(2);
    let key = fs::read_to_string(folder.path().join("cluster.key")).unwrap();
    let copy = folder.path().join("copy");
    fs::write(&copy, format!("\u{feff}{}\r\n", key.replace('\n', "\r\n"))).unwrap();
    fs::set_permissions(&copy, Permissions::from_mode(0o400)).unwrap();
    let first = rank(&folder, 0).stderr(Stdio::piped()).spawn().unwrap();
    let second = rank(&folder, 1).env("ACCL_CREDENTIALS", copy).env("ACCL_LOG", "trace").output().unwrap();
    assert_ends(&first.wait_with_output().unwrap(), 0, "");
    assert_ends(&second, 0, "TRACE");
    assert!(!text(&second.stderr).contains(key.lines().nth(1).unwrap()));
}

#[test]
fn a_rank_with_other_credentials_is_refused() {
    let folder = job(2);
    assert_ends(&make(folder.path(), "other.key"), 0, "Wrote other.key");
    let first = rank(&folder, 0).stderr(Stdio::piped()).spawn().unwrap();
    let second = rank(&folder, 1).env("ACCL_CREDENTIALS", folder.path().join("other.key")).output().unwrap();
    for output in [first.wait_with_output().unwrap(), second] {
        assert_ends(&output, 2, "it has other credentials than this rank");
    }
}

#[test]
fn credentials_that_cannot_be_used_are_explained() {
    let folder = job(1);
    let (key, file) = (folder.path().join("cluster.key"), folder.path().join("cluster.toml"));
    let ends = |status, message| assert_ends(&rank(&folder, 0).output().unwrap(), status, message);
    ends(0, "");
    fs::set_permissions(&key, Permissions::from_mode(0o640)).unwrap();
    ends(2, "cluster.key: the file is open to other users (mode 0640); run `chmod 600` on it");
    fs::write(&key, "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n").unwrap();
    ends(2, "cluster.key: the file holds no Ed25519 private key");
    fs::remove_file(&key).unwrap();
    ends(2, "cluster.key: cannot read them: No such file");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("credentials =", "#")).unwrap();
    ends(2, "transport quic needs credentials: make them with `accl credentials FILE`");
}

#[test]
fn a_local_job_makes_its_own() {
    let mut job = accl("run -n 3 --transport quic --timeout 60s --");
    job.args([crate::ACCL, "call", "barrier"]).env("ACCL_CREDENTIALS", "another-job.key");
    assert_ends(&job.output().unwrap(), 0, "");
}

/// A folder with a cluster file, and the credentials that it names.
fn job(ranks: usize) -> TempDir {
    let (folder, mut cluster) = (tempdir().unwrap(), Cluster::local(ranks, TransportKind::Quic).unwrap());
    cluster.credentials = None;
    let file = format!("credentials = 'cluster.key'\n{}", cluster.to_toml());
    fs::write(folder.path().join("cluster.toml"), file).unwrap();
    assert_ends(&make(folder.path(), "cluster.key"), 0, "");
    folder
}

fn make(folder: &Path, name: &str) -> Output {
    accl("credentials").arg(name).current_dir(folder).output().unwrap()
}

/// A rank that does not run in the cluster file's folder.
fn rank(folder: &TempDir, rank: usize) -> Command {
    let mut command = accl(&format!("call barrier --timeout 60s --rank {rank} --cluster"));
    command.arg(folder.path().join("cluster.toml"));
    command
}
