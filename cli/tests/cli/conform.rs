//! `accl conform`, `accl agent`, and `accl bench` through an agent.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use accl_peer::cluster::{Cluster, TransportKind};

use crate::{accl, assert_ends, text};

#[test]
fn filters_select_whole_words() {
    let list = |arguments: &str| {
        text(&accl(&format!("conform --list {arguments}")).output().unwrap().stdout).to_owned()
    };
    assert!(list("c1").lines().count() > 10 && list("c1").lines().all(|line| line.starts_with("C1/")));
    assert_eq!(list("test_barrier --skip fc"), "C11/upstream-barrier/cf\ttest_barrier\n");
    assert!(list("bcast-eager --ranks 3").lines().all(|line| line.rsplit('/').next().unwrap().len() == 3));
    assert_ends(&accl("conform bcas").output().unwrap(), 2, "no case matches `bcas`");
}

#[test]
fn reports_keep_the_outcomes_apart() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = accl("conform test_barrier M3 --junit r.xml --json r.json --record traces");
    let output = command.current_dir(&folder).output().unwrap();
    assert_ends(&output, 0, "");
    assert!(text(&output.stdout).ends_with("2 passed, 0 failed, 2 unsupported, 0 known faults\n"));
    assert!(text(&output.stdout).contains("no emulator and no hardware"));
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(read("r.xml").matches("type=\"unsupported\"").count(), 2);
    assert_eq!(read("r.json").matches("\"outcome\": \"pass\"").count(), 2);
    let replayed = accl("replay traces").current_dir(&folder).output().unwrap();
    assert!(text(&replayed.stdout).ends_with("2 passed, 0 failed\n"));
}

#[test]
fn a_target_that_cannot_start_is_explained() {
    let cases = [
        ("--emulator /no/such/cclo_emu", 2, "cannot start /no/such/cclo_emu"),
        ("--emulator /bin/false", 1, "rank 0: the emulator ended"),
        ("--emulator /bin/false --transport tcp", 2, "emulator-tcp"),
        ("--rx-buffer-size 4096", 2, "only --transport and --schedule apply"),
        ("--agent 127.0.0.1:1", 2, "a rank and an address"),
    ];
    for (flags, status, message) in cases {
        assert_ends(&accl(&format!("conform test_bcast {flags}")).output().unwrap(), status, message);
    }
}

#[test]
fn an_agent_serves_conform_and_then_bench() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = Cluster::local(3, TransportKind::Tcp).unwrap().to_toml();
    std::fs::write(folder.path().join("c.toml"), &cluster).unwrap();
    std::fs::write(folder.path().join("fpga.toml"), cluster.replacen("\"cpu\"", "\"fpga\"", 1)).unwrap();
    let in_folder = |arguments: &str| {
        let mut command = accl(arguments);
        command.current_dir(&folder);
        command
    };
    let mut agent = in_folder("agent --cluster c.toml --rank 2 --schedule firmware --listen 127.0.0.1:0");
    let mut agent = agent.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(agent.stderr.take().unwrap()).lines();
    let flag = format!("--agent 2={}", lines.next().unwrap().unwrap().rsplit(' ').next().unwrap());
    let commands = [
        "conform upstream --cluster c.toml",
        "bench --cluster c.toml --schedule firmware --sizes 96,12K --iterations 2 --csv b.csv",
        "conform --cluster c.toml --rx-buffer-count 8",
        "conform --cluster fpga.toml",
    ];
    let [conform, bench, other, lacking] =
        commands.map(|command| in_folder(&format!("{command} {flag}")).output());
    agent.kill().and_then(|()| agent.wait()).unwrap();

    let conform = conform.unwrap();
    assert_ends(&conform, 0, "");
    assert!(text(&conform.stdout).contains("1 of them through agents"));
    assert_ends(&bench.unwrap(), 0, "");
    let rows = std::fs::read_to_string(folder.path().join("b.csv")).unwrap();
    assert_eq!(rows.matches(",cpu,").count(), 21, "{rows}");
    assert_ends(&other.unwrap(), 1, "rank 2: its agent has rx_buffer_count = 16, not 8");
    assert_ends(&lacking.unwrap(), 2, "rank 0 is an FPGA, and has no agent");
}

/// G3, G5, V2, V4, F9. The agent's rank and this one take each other for cards.
#[test]
fn a_card_has_its_own_eager_limit_no_nop_and_no_settle() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("two.txt"), "127.0.0.1\n127.0.0.2\n").unwrap();
    let port = Cluster::local(2, TransportKind::EmulatorUdp).unwrap().ranks[0].address.port();
    let in_cluster = |arguments: &str| {
        let settings = format!("--transport udp --start-port {port} --settle 1h --linger 0s --timeout 60s");
        let mut command = accl(&format!("{arguments} --cluster two.txt {settings}"));
        command.current_dir(&folder);
        command
    };
    let mut agent = in_cluster("agent --rank 0 --listen 127.0.0.1:0").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(agent.stderr.take().unwrap()).lines();
    let flags =
        format!("--cpu-ranks 1 --agent 0={}", lines.next().unwrap().unwrap().rsplit(' ').next().unwrap());
    let commands = [
        "conform test_perf_counter test_sendrcv_basic scatter-at-eager-limit --json r.json",
        "bench bcast --sizes 4K --iterations 2 --csv b.csv",
    ];
    let [conform, bench] = commands.map(|command| in_cluster(&format!("{command} {flags}")).output());
    agent.kill().and_then(|()| agent.wait()).unwrap();

    let conform = conform.unwrap();
    assert_ends(&conform, 0, "");
    assert!(text(&conform.stdout).contains("3 passed, 0 failed, 2 unsupported"));
    let report = std::fs::read_to_string(folder.path().join("r.json")).unwrap();
    assert!(report.contains("turns nop into a reset") && report.contains("--fixed-faults F9"), "{report}");
    assert_ends(&bench.unwrap(), 0, "");
    let rows = std::fs::read_to_string(folder.path().join("b.csv")).unwrap();
    assert!(rows.contains(",eager,") && rows.contains(",32768,"), "{rows}");
}
