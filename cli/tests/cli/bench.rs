//! `accl bench`: its flags and its files. `tests/sweeps.rs` runs it on every transport.

use std::fs;
use std::process::Output;

use accl_benches::results::{Report, Row};
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{DType, Function};
use tempfile::{TempDir, tempdir};

use crate::{accl, assert_ends, text};

fn bench(folder: &TempDir, flags: &str) -> Output {
    accl(&format!("bench --budget 1ms --timeout 60s {flags}")).current_dir(folder).output().unwrap()
}

fn read(folder: &TempDir, name: &str) -> String {
    fs::read_to_string(folder.path().join(name)).unwrap()
}

#[track_caller]
fn rows(flags: &str) -> Vec<Row> {
    let folder = tempdir().unwrap();
    assert_ends(&bench(&folder, &format!("{flags} --json r.json")), 0, "");
    serde_json::from_str::<Report>(&read(&folder, "r.json")).unwrap().rows
}

#[test]
fn every_type_is_right_in_both_families() {
    for (schedule, function) in [("tuned", Function::Sum), ("firmware", Function::Max)] {
        let flags = "pingpong,allreduce -n 2 --iterations 1 --dtype f16,f32,f64,i32,i64 --sizes 70K";
        let rows = rows(&format!("{flags} --schedule {schedule} --function {function}"));
        let shown: Vec<_> = rows.iter().map(|row| (row.count, row.function)).collect();
        let counts = [35840, 17920, 8960, 17920, 8960];
        assert_eq!(
            shown,
            [None, Some(function)].map(|function| counts.map(|count| (count, function))).concat()
        );
        assert!(rows.iter().all(|row| row.schedule == schedule && row.iterations == 1));
    }
}

#[test]
fn every_call_is_right_in_shared_buffers() {
    let rows = rows("-n 3 --iterations 1 --shared-buffers --sizes 70K");
    assert_eq!(rows.iter().filter(|row| row.shared_buffers).count(), 11);
}

#[test]
fn every_call_is_right_with_compression_in_both_families() {
    for family in ["tuned", "firmware"] {
        let rows = rows(&format!("-n 3 --iterations 1 --wire-dtype f16 --sizes 5000 --schedule {family}"));
        assert_eq!(
            rows.iter().filter(|row| (row.dtype, row.wire_dtype) == (DType::F32, DType::F16)).count(),
            10
        );
    }
}

#[test]
fn sizes_are_ranges_of_the_largest_buffer_and_the_budget_sets_the_iterations() {
    let rows = rows("allgather -n 3 --sizes 1,24:96,1K:20K:4");
    let sizes: Vec<_> = rows.iter().map(|row| (row.bytes, row.count)).collect();
    assert_eq!(sizes, [(1, 1), (24, 2), (48, 4), (96, 8), (1024, 85), (4096, 341), (16384, 1365)]);
    for row in rows {
        assert!((7..=5000).contains(&row.iterations));
        assert!(0.0 < row.min_us && row.min_us <= row.median_us && row.median_us <= row.p99_us);
        assert!((row.algbw_gb_s - (row.count * 12) as f64 / row.median_us / 1e3).abs() < 1e-5);
        assert!((row.busbw_gb_s - row.algbw_gb_s * 2.0 / 3.0).abs() < 1e-5);
    }
}

#[test]
fn the_three_files_hold_the_same_times_and_read_back_as_cpu_time() {
    let folder = tempdir().unwrap();
    let flags = "pingpong,barrier,gather,allreduce -n 2 --transport tcp --sizes 1K --iterations 3";
    assert_ends(&bench(&folder, &format!("{flags} --csv r.csv --json r.json --coyote-log accl0.log")), 0, "");
    let report: Report = serde_json::from_str(&read(&folder, "r.json")).unwrap();
    assert_eq!(Cluster::parse(&report.cluster).unwrap().transport, TransportKind::Tcp);
    assert!(read(&folder, "r.csv").starts_with("op,ranks,bytes,median_us,"));

    let log = read(&folder, "accl0.log");
    let lines: Vec<Vec<_>> = log.lines().map(|line| line.split(',').collect()).collect();
    let expected = [("sendrecv", "1024", 0), ("gather", "512", 2), ("allreduce", "1024", 3)];
    assert_eq!(lines.len(), expected.len());
    for (line, (name, size, row)) in lines.iter().zip(expected) {
        assert_eq!([line[0], line[1], line[2], line[4]], [name, "2", "0", size]);
        assert_eq!(line[10..], ["host", "tuned", "cpu-tcp-f32"]);
        let (us, gb_s) = (line[8].parse::<f64>().unwrap(), line[9].parse::<f64>().unwrap());
        assert_eq!(us, report.rows[row].median_us);
        assert!((gb_s - if name == "sendrecv" { 1024.0 * 8.0 / us / 1e3 } else { 0.0 }).abs() < 1e-4);
    }

    let output = accl("compare r.csv r.json accl0.log").current_dir(&folder).output().unwrap();
    let shown = text(&output.stdout);
    assert_eq!(shown.matches("The other is level with the baseline").count(), 4 + 3, "{shown}");
    assert!(shown.contains("accl0.log (CPU, wall time") && !shown.contains("FPGA"), "{shown}");
}

#[test]
fn bad_flags_are_refused_and_leave_no_file() {
    let folder = tempdir().unwrap();
    for (flags, message) in [
        ("", "no cluster"),
        ("-n 0", "1 to 16384 ranks"),
        ("-n 2 --cluster c.toml", "leave out --cluster and --rank"),
        ("-n 2 --rank 1", "leave out --cluster and --rank"),
        ("alreduce -n 2", "did you mean \"allreduce\"?"),
        ("pingpong -n 1", "need two ranks"),
        ("-n 2 --sizes 0", "sizes start from 1"),
        ("-n 2 --sizes 1M:1K", "sizes start from 1"),
        ("-n 2 --sizes 1:8:1", "factor of at least 2"),
        ("-n 2 --sizes 1:2:3:4", "FROM:TO:FACTOR"),
        ("-n 2 --sizes big", "is not a size"),
        ("-n 2 --iterations 0", "--iterations"),
        ("-n 2 --dtype i32 --wire-dtype f16", "the only compression is f32 to f16"),
        ("-n 2 --json missing/r.json", "missing/r.json: cannot write it"),
        ("-n 2 --json ./r.csv", "is named twice"),
        ("barrier -n 2 --coyote-log r.log", "would be empty"),
    ] {
        assert_ends(&bench(&folder, &format!("{flags} --csv r.csv")), 2, message);
    }
    assert_ends(&bench(&folder, "-n 2 --sizes 100000G --csv r.csv"), 1, "no memory");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
#[cfg(not(feature = "verbs"))]
fn what_no_rank_can_start_is_said_once() {
    let output = accl("bench -n 3 --transport verbs").output().unwrap();
    assert_ends(&output, 2, "this build has no transport `verbs`");
    assert_eq!(text(&output.stderr).lines().count(), 1);
}
