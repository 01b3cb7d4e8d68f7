//! `accl run`, with shell scripts as ranks.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Output, Stdio};

use accl_peer::cluster::{Cluster, Family, TransportKind};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{accl, assert_ends, text};

/// A rank with a child in a session of its own. Both hold standard output, so reading it to its
/// end waits for them, and shows whether they were ended.
const LINGERING: &str = "setsid sh -c 'echo up; sleep 30; echo survived' & sleep 30; echo survived";

fn start(flags: &str, script: &str) -> Child {
    let mut command = accl(&format!("run {flags} -- sh -c"));
    command.arg(script).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.process_group(0).spawn().unwrap()
}

fn finish(job: Child) -> Output {
    let output = job.wait_with_output().unwrap();
    assert!(!text(&output.stdout).contains("survived"));
    output
}

fn await_ranks(job: &mut Child, ranks: usize) {
    let lines = BufReader::new(job.stdout.as_mut().unwrap()).lines();
    assert_eq!(lines.take(ranks).map(Result::unwrap).collect::<Vec<_>>(), vec!["up"; ranks]);
}

fn cluster_of(output: &Output) -> Cluster {
    Cluster::parse(text(&output.stdout)).unwrap()
}

#[test]
fn each_rank_has_its_number_and_rank_0_has_the_input() {
    let mut job = start("-n 3", r#"echo "$ACCL_RANK:$(cat)""#);
    job.stdin.take().unwrap().write_all(b"typed").unwrap();
    let output = finish(job);
    assert_ends(&output, 0, "");
    assert_eq!(text(&output.stdout).lines().collect::<HashSet<_>>(), ["0:typed", "1:", "2:"].into());
}

#[test]
fn the_cluster_holds_the_flags_and_goes_with_the_job() {
    let script = r#"[ $ACCL_RANK = 0 ] || { cat "$ACCL_CLUSTER"; printf %s "$ACCL_CLUSTER" >&2; }"#;
    let output = finish(start("-n 2 --transport UDP --schedule firmware", script));
    let cluster = cluster_of(&output);
    assert_eq!((cluster.transport, cluster.schedule), (TransportKind::Udp, Family::Firmware));
    assert_eq!(cluster.ranks.len(), 2);
    assert!(!std::fs::exists(text(&output.stderr)).unwrap());
}

#[test]
fn jobs_that_run_together_share_no_port() {
    let mut jobs: Vec<_> = (0..6)
        .map(|_| start("-n 5", r#"[ $ACCL_RANK != 0 ] || { echo up; read go; cat "$ACCL_CLUSTER"; }"#))
        .collect();
    jobs.iter_mut().for_each(|job| await_ranks(job, 1));
    let ranks = jobs.into_iter().flat_map(|job| cluster_of(&finish(job)).ranks);
    assert_eq!(ranks.map(|entry| entry.address).collect::<HashSet<_>>().len(), 30);
}

#[test]
fn a_failing_rank_is_named_and_ends_the_others() {
    for (failure, how) in [("exit 7", "exited with status 7"), ("kill -KILL $$", "was killed by SIGKILL")] {
        let mut job =
            start("-n 3", &format!("if [ $ACCL_RANK = 0 ]; then read go; {failure}; fi; {LINGERING}"));
        await_ranks(&mut job, 2);
        assert_ends(&finish(job), 1, &format!("rank 0 failed first: it {how}\n  ended the 2 still running"));
    }
}

#[test]
fn the_first_failure_need_not_be_the_lowest_rank() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "cd '{}'; if [ $ACCL_RANK = 1 ]; then echo $$ >new; mv new pid; exit 3; fi
         until [ -e pid ] && ! kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done; exit 4",
        folder.path().display()
    );
    assert_ends(&finish(start("-n 2", &script)), 1, "rank 1 failed first: it exited with status 3");
}

#[test]
fn ctrl_c_ends_every_rank_and_blames_none() {
    let mut job = start("-n 2", LINGERING);
    await_ranks(&mut job, 2);
    kill_process_group(Pid::from_child(&job), Signal::INT).unwrap();
    let output = finish(job);
    assert_eq!(output.status.signal(), Some(Signal::INT.as_raw()));
    assert!(text(&output.stderr).ends_with("error: interrupted by SIGINT; ended every rank\n"));
}

#[test]
fn no_rank_outlives_the_launcher() {
    let stubborn = format!("trap '' TERM; {LINGERING}");
    for (signal, script) in [(Signal::TERM, &*stubborn), (Signal::KILL, LINGERING), (Signal::HUP, LINGERING)]
    {
        let mut job = start("-n 2", script);
        await_ranks(&mut job, 2);
        kill_process(Pid::from_child(&job), signal).unwrap();
        assert_eq!(finish(job).status.signal(), Some(signal.as_raw()));
    }
}

#[test]
fn what_cannot_start_is_refused() {
    for (arguments, message) in [
        ("run -n 2 -- /no/such/program", "cannot start /no/such/program as rank 0"),
        ("run -n 0 -- true", "this one has 0"),
        ("run -n 2 --transport udb -- true", "did you mean \"udp\"?"),
    ] {
        assert_ends(&accl(arguments).output().unwrap(), 2, message);
    }
}
