//! `accl diagnose`, on the records of real jobs.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Output, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{ACCL, accl, assert_ends, text};

/// Written by the first release with this format, while rank 1 of three was late.
const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/records/format-1");

fn diagnose(folder: &Path, arguments: &str) -> Output {
    accl(&format!("diagnose {arguments}")).current_dir(folder).env("ACCL_RECORDS", folder).output().unwrap()
}

/// A rank's collectives with their numbers, the call that it is stuck in, and whom that awaits.
type Story<'a> = (&'a [(u32, &'a str)], &'a str, &'a [usize]);

fn findings(ranks: &[Story<'_>]) -> String {
    let folder = tempfile::tempdir().unwrap();
    for (rank, (collectives, stuck, awaited)) in ranks.iter().enumerate() {
        let calls = collectives.iter().map(|(number, call)| {
            json!({"call": call, "communicator": "4", "collective": number, "start_ns": 1, "end_ns": 2})
        });
        let record = json!({
            "format": 1, "job": "1", "rank": rank, "size": ranks.len(), "fpgas": [], "epoch": 0,
            "written_ns": 9, "exact": false, "failures": [], "communicators": [], "forgotten": 0,
            "waits": [{"call": {"call": stuck, "communicator": "4", "start_ns": 3}, "ranks": awaited}],
            "calls": Vec::from_iter(calls), "messages": [],
        });
        fs::write(folder.path().join(format!("accl-1-rank-{rank}.json")), record.to_string()).unwrap();
    }
    text(&diagnose(folder.path(), "").stdout).split_once('\n').unwrap().1.to_owned()
}

#[test]
fn receives_from_any_source_are_stuck_and_close_no_circle() {
    let stuck = "these calls are stuck, and the records show no rank to be late:\n  rank 0: a\n  rank 1: b\n";
    assert_eq!(findings(&[(&[], "a", &[]), (&[], "b", &[])]), stuck);
    let chain = findings(&[(&[], "a", &[1]), (&[], "b", &[2]), (&[], "c", &[])]);
    assert_eq!(chain, format!("{stuck}  rank 2: c\n"));
}

#[test]
fn a_communicator_that_was_made_anew_is_not_compared_with_its_past() {
    let calls = [(0, "bcast"), (1, "scan"), (0, "barrier")];
    let said = findings(&[(&calls, "a", &[1]), (&calls, "b", &[0])]);
    assert!(said.starts_with("each of these ranks waits for another"), "{said}");
}

#[test]
fn a_signal_to_the_launcher_has_every_rank_write_its_record() {
    let folder = tempfile::tempdir().unwrap();
    // The shell stays, and has no handler.
    let script = format!("{ACCL} call recv --peer $((1 - ACCL_RANK)) --count 3 --dtype i32; exit $?");
    let mut job = accl("run -n 2 --timeout 1m -- sh -c");
    job.arg(script).env("ACCL_RECORDS", folder.path()).stderr(Stdio::null());
    let mut job = job.spawn().unwrap();
    // Until the ranks have joined, the launcher may have no handler yet.
    let listening = |entry: fs::DirEntry| {
        let ours = fs::read(entry.path().join("environ")).ok()?;
        let threads = fs::read_dir(entry.path().join("task")).ok()?.flatten();
        let names: Vec<_> = threads.filter_map(|thread| fs::read(thread.path().join("comm")).ok()).collect();
        (String::from_utf8_lossy(&ours).contains(folder.path().to_str()?)
            && names.contains(&b"accl-signal\n".into()))
        .then_some(())
    };
    let said = (0..600).find_map(|_| {
        std::thread::sleep(Duration::from_millis(100));
        (fs::read_dir("/proc").unwrap().flatten().filter_map(listening).count() == 2).then_some(())?;
        kill_process(Pid::from_child(&job), Signal::USR1).unwrap();
        Some(String::from_utf8(diagnose(folder.path(), "").stdout).unwrap())
            .filter(|said| said.contains("deadlock"))
    });
    assert!(job.try_wait().unwrap().is_none(), "the signal ended the job");
    job.kill().and_then(|()| job.wait()).unwrap();
    let calls = "\n  rank 0: recv of 3 i32 from rank 1\n  rank 1: recv of 3 i32 from rank 0\n";
    assert!(said.as_ref().is_some_and(|said| said.ends_with(calls)), "{said:?}");
    for file in fs::read_dir(folder.path()).unwrap().flatten() {
        assert!(file.metadata().map_or(true, |metadata| metadata.permissions().mode() & 0o077 == 0));
    }
}

#[test]
fn roots_that_both_only_send_get_both_values() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), [0; 8]).unwrap();
    let script =
        format!("exec {ACCL} call bcast --root $ACCL_RANK --dtype i32 --input in --output out$ACCL_RANK");
    let output = accl("run -n 2 -- sh -c").arg(script).current_dir(&folder).output().unwrap();
    assert_ends(&output, 1, "in an earlier bcast, the ranks disagreed on the root: ");
}

#[test]
fn a_timeline_joins_the_ends_of_every_message_whatever_the_clocks_say() {
    let folder = tempfile::tempdir().unwrap();
    let mut job = accl("bench allreduce,alltoall -n 3 --transport tcp --sizes 96,96K --iterations 3");
    assert_ends(&job.env("ACCL_TIMELINE", folder.path()).output().unwrap(), 0, "");
    let file = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let mut record: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    record["epoch"] = (record["epoch"].as_u64().unwrap() - 3600).into();
    fs::write(file, record.to_string()).unwrap();

    let output = diagnose(folder.path(), "--timeline out.json");
    assert!(text(&output.stdout).contains("no call is stuck"), "{output:?}");
    let timeline: Value = serde_json::from_slice(&fs::read(folder.path().join("out.json")).unwrap()).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let ends = |side: &str| -> HashMap<_, _> {
        events
            .iter()
            .filter(|event| event[side] == true)
            .map(|event| (event["bind_id"].as_u64(), event))
            .collect()
    };
    let (sends, arrivals) = (ends("flow_out"), ends("flow_in"));
    assert!(sends.len() > 50);
    assert_eq!(events.iter().filter(|event| event["cat"] == "message").count(), 2 * sends.len());
    for (id, send) in sends {
        let latency = arrivals[&id]["ts"].as_f64().unwrap() - send["ts"].as_f64().unwrap();
        assert!((0.0..60e6).contains(&latency), "{send} took {latency} us");
        assert!(
            ["from", "to", "tag", "seqn", "count"]
                .iter()
                .all(|key| send["args"][key] == arrivals[&id]["args"][key])
        );
    }
    let calls = events.iter().filter(|event| event["name"] == "allreduce (sum) of 24 f32");
    assert!(calls.filter(|call| call["dur"].as_f64() > Some(0.0)).count() >= 9);
}

#[test]
fn each_call_has_a_span() {
    let output = accl(&format!("run -n 2 -- {ACCL} call barrier")).env("ACCL_LOG", "debug").output().unwrap();
    assert_ends(&output, 0, "call{rank=1 number=0 op=barrier call=barrier}");
}

#[test]
fn stored_records_open() {
    let output = diagnose(STORED.as_ref(), "");
    let late = "rank 1 is late: it entered collective 2, allreduce (sum) of 4 f32, ";
    assert!(text(&output.stdout).contains(late), "{output:?}");
}

#[test]
fn what_is_not_one_jobs_record_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert_ends(&diagnose(folder.path(), ""), 2, "it holds no file named accl-JOB-rank-N.json");
    let stored = fs::read_dir(STORED).unwrap().next().unwrap().unwrap().path();
    let record = fs::read_to_string(&stored).unwrap();
    for (changed, reason) in [
        (record.replace("\"format\":1", "\"format\":2"), "its format is 2, and this release reads 1"),
        (record.replace("\"job\":\"", "\"job\":\"x"), "but an earlier file is of job"),
        (record[..200].into(), "it is not a rank's record: EOF"),
    ] {
        fs::write(folder.path().join("other.json"), changed).unwrap();
        assert_ends(&diagnose(folder.path(), &format!("{} other.json", stored.display())), 2, reason);
    }
    assert_ends(&diagnose(folder.path(), "other.json --timeline other.json"), 2, "named twice");
}
