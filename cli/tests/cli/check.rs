//! `accl check`.

use std::process::Output;

use crate::{accl, assert_ends, text};

/// Checks a call on three ranks, of which rank 0 is a CPU.
fn check(arguments: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "127.0.0.1\n127.0.0.2\n127.0.0.3\n").unwrap();
    accl(&format!("check {arguments} --rank 0 --cluster")).arg(file.path()).output().unwrap()
}

#[track_caller]
fn assert_prints(output: &Output, status: i32, parts: &[&str]) {
    assert_ends(output, status, "");
    for part in parts {
        assert!(text(&output.stdout).contains(part), "expected {part:?} in\n{}", text(&output.stdout));
    }
}

#[test]
fn a_safe_call_shows_its_settings_messages_and_buffers() {
    let output = check("bcast --count 700 --transport tcp --preset test");
    let parts = [
        "  rx_buffer_size = 3072\n",
        "  ranks 1 to 2: fpga, max_segment_size = 1024\n",
        "algorithm: eager\n",
        "  rank 0 to rank 2: 3, with 2800 bytes\n",
        "  rank 1: 3 of 16\n",
        "\nok: ",
    ];
    assert_prints(&output, 0, &parts);
}

#[test]
fn a_fault_is_refused_unless_it_is_fixed() {
    let call = "allreduce --count 256 --transport tcp";
    assert_prints(
        &check(call),
        2,
        &["refused: firmware fault F1: FPGA rank 1 ", "nearest safe count is 255"],
    );
    assert_prints(&check(&format!("{call} --fixed-faults F1")), 0, &["\nok: "]);
}

#[test]
fn a_sweep_has_a_row_for_each_count() {
    let output = check("allreduce --count 3..6,9K --transport tcp");
    assert_prints(
        &output,
        2,
        &["first at count 4, firmware fault F1", "first at count 9216, firmware fault U1"],
    );
    let rows = text(&output.stdout).lines().skip_while(|line| !line.ends_with("remarks")).skip(1);
    let verdicts: Vec<_> = rows.map_while(|row| row.split_whitespace().last()).collect();
    assert_eq!(verdicts, ["ok", "F1", "ok", "ok", "U1"]);
}

#[test]
fn an_overflow_fails_only_where_it_loses_data() {
    let call = "bcast --count 5K --max-eager-bytes 30K --transport";
    assert_prints(
        &check(&format!("{call} tcp")),
        0,
        &["note: overflow: 20 messages can wait for FPGA rank 1"],
    );
    assert_prints(&check(&format!("{call} udp")), 1, &["fails: overflow: ", "UDP loses"]);
    let output = check("scatter --count 5K --max-eager-bytes 30K --transport tcp");
    assert_prints(&output, 2, &["fault F12", "deadlock: one receive of FPGA rank 1 needs 20 of its 16"]);
}

#[test]
fn many_links_are_summarised() {
    let output = accl("check alltoall -n 100 --count 1K").output().unwrap();
    assert_prints(
        &output,
        0,
        &["ranks 0 to 99: cpu", "links used: 9900\n  most:  rank 0 to rank 1: 1, with 4096"],
    );
}

#[test]
fn bad_arguments_name_their_cause() {
    for (arguments, message) in [
        ("allreduce --count 4", "no cluster"),
        ("allreduce -n 2", "--count"),
        ("allreduce -n 2 --count 9..3", "rising range"),
        ("allreduce -n 2 --count 4KB", "not bytes"),
        ("allreduce -n 2 --count 1..1G", "at most 65536 counts"),
        ("allreduce -n 2 --count 65G", "limit is"),
        ("allreduce -n 5000 --count 1", "1 to 2048 ranks"),
        ("bcast -n 2 --count 1 --root 2", "no rank 2"),
        ("send -n 2 --count 1", "--peer"),
        ("send -n 2 --count 1 --peer 0 --rank 7", "rank 7"),
        ("gather -n 2 --count 1 --dtype i32 --wire-dtype f16", "cannot be mixed"),
    ] {
        assert_ends(&accl(&format!("check {arguments}")).output().unwrap(), 2, message);
    }
    let output = accl("check allreduce -n 2 --count 67108865").output().unwrap();
    assert_prints(&output, 2, &["over the simulator's limit"]);
}

#[test]
fn what_the_firmware_lacks_is_for_cpu_ranks_only() {
    for (call, lacking) in [
        ("scan", "scan"),
        ("exscan", "exscan"),
        ("reduce --function product", "function `product`"),
        ("bcast --dtype bf16", "type bf16"),
    ] {
        assert_prints(
            &check(&format!("{call} --count 8 --transport tcp")),
            2,
            &["U3", &format!("has no {lacking}")],
        );
        assert_prints(&accl(&format!("check {call} --count 0,8,64K -n 5")).output().unwrap(), 0, &["ok: "]);
    }
    assert_ends(&check("alltoallv --count 8"), 2, "use alltoall");
    assert_ends(
        &check(&format!("recv --count 8 --transport tcp --peer {}", usize::MAX)),
        2,
        "there is no rank",
    );
}
