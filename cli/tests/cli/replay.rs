//! `accl replay`.

use std::fs;
use std::path::Path;
use std::process::Output;

use crate::{accl, assert_ends, text};

const TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../interop-tests/traces");

fn replay(paths: &[&Path]) -> Output {
    accl("replay").args(paths).output().unwrap()
}

#[test]
fn the_good_traces_pass() {
    let output = replay(&[Path::new(TRACES)]);
    assert_ends(&output, 0, "");
    assert_eq!(text(&output.stdout), "298 passed, 0 failed\n");
}

#[test]
fn faults_that_no_call_reveals_are_skipped() {
    let output = replay(&[&Path::new(TRACES).join("extra/upstream-faults")]);
    assert_ends(&output, 0, "");
    assert_eq!(text(&output.stdout), "7 passed, 0 failed, 7 skipped\n");
}

#[test]
fn one_changed_bit_fails() {
    let (folder, good) =
        (tempfile::tempdir().unwrap(), Path::new(TRACES).join("extra/tcp-gather-n6-i64-c7-root4.json"));
    let mut trace = fs::read_to_string(&good).unwrap();
    // The last digit of the last packet, which is payload.
    let key = trace.rfind("\"hex\"").unwrap() + 5;
    let digit = key + trace[key..].match_indices('"').nth(1).unwrap().0 - 1;
    let changed = u8::from_str_radix(&trace[digit..=digit], 16).unwrap() ^ 1;
    trace.replace_range(digit..=digit, &format!("{changed:x}"));
    fs::write(folder.path().join("changed.json"), trace).unwrap();

    let output = replay(&[&good, folder.path()]);
    assert_ends(&output, 1, "");
    let [failure, total] = text(&output.stdout).lines().collect::<Vec<_>>()[..] else { panic!("{output:?}") };
    assert!(failure.starts_with("FAILED ") && failure.contains("changed.json: as rank "), "{failure}");
    assert_eq!(total, "1 passed, 1 failed");
}

#[test]
fn a_bad_file_is_a_failure_with_its_reason() {
    let folder = tempfile::tempdir().unwrap();
    let (cut, missing) = (folder.path().join("cut.txt"), folder.path().join("missing.json"));
    fs::write(&cut, "{\"format\": 1,").unwrap();
    let output = replay(&[&cut, &missing, folder.path()]);
    assert_ends(&output, 1, "");
    let lines: Vec<&str> = text(&output.stdout).lines().collect();
    let expected =
        ["cut.txt: EOF", "missing.json: No such file", "holds no .json file", "0 passed, 3 failed"];
    assert!(
        lines.len() == 4 && lines.iter().zip(expected).all(|(line, part)| line.contains(part)),
        "{lines:?}"
    );
}
