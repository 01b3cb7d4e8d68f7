//! `accl bench` on every transport and under mpirun. What this build or host lacks shows as ignored.

use std::fs;
use std::process::{Command, Output};

use accl_peer::cluster::{Cluster, TransportKind};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use strum::VariantNames;

const ACCL: &str = env!("CARGO_BIN_EXE_accl");
const SWEEP: &str = "bench --sizes 5000 --budget 1ms --iterations 1 --window 2 --timeout 60s";

fn main() {
    // Verbs needs an RDMA device.
    let transports = TransportKind::VARIANTS.iter().filter(|&&transport| transport != "verbs");
    let mut trials: Vec<_> = transports
        .map(|transport| Trial::test(format!("transport_{transport}"), || on_transport(transport)))
        .collect();
    trials.push(Trial::ignorable_test("under_mpirun", under_mpirun));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn on_transport(transport: &str) -> Result<(), Failed> {
    for (ranks, family) in [(1, "tuned"), (2, "firmware"), (3, "tuned")] {
        let flags = format!("{SWEEP} -n {ranks} --transport {transport} --schedule {family}");
        let output = Command::new(ACCL).args(flags.split(' ')).env_clear().output()?;
        assert_swept(&output, ranks, &format!("transport {transport}, {family} schedules"));
    }
    Ok(())
}

fn under_mpirun() -> Result<Completion, Failed> {
    if Command::new("mpirun").arg("--version").output().is_err() {
        return Ok(Completion::ignored_with("did NOT run: mpirun is not installed"));
    }
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("cluster.toml"), Cluster::local(3, TransportKind::Tcp)?.to_toml())?;
    let output = Command::new("mpirun")
        .args(["-n", "3", ACCL])
        .args(format!("{SWEEP} --cluster cluster.toml --csv cpu.csv").split(' '))
        .env_remove("ACCL_RANK")
        .env_remove("RANK")
        // Open MPI needs these in a container with few cores, and is kept to loopback. Others ignore them.
        .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
        .envs([("OMPI_MCA_rmaps_base_oversubscribe", "1"), ("OMPI_MCA_oob_tcp_if_include", "lo")])
        .env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
        .current_dir(&folder)
        .output()?;
    assert_swept(&output, 3, "transport tcp");
    assert_eq!(fs::read_to_string(folder.path().join("cpu.csv"))?.lines().count(), 1 + 11);
    Ok(Completion::Completed)
}

/// Asserts one table, with a row for every call that `ranks` can make.
#[track_caller]
fn assert_swept(output: &Output, ranks: usize, settings: &str) {
    let (table, errors) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{ranks} ranks, {settings}: {errors}");
    assert!(table.starts_with(&format!("# {ranks} rank")) && table.contains(settings), "{table}");
    assert_eq!(table.lines().count(), 2 + if ranks == 1 { 9 } else { 11 }, "{table}");
}
