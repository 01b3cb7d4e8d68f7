//! Tests against upstream's own programs, which are not part of this project.
//!
//! `ACCL_EMULATOR_PATH` names a `cclo_emu`, and `ACCL_AGENT_PATH` an `accl-agent` built on upstream's
//! driver. A test whose program is not named is reported as ignored.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

use accl_interop::conform::{self, Case, Options, Target, Verdict};
use accl_interop::host::Device;
use accl_interop::replay::{self, replay};
use accl_interop::trace::{self, Trace};
use accl_peer::cluster::TransportKind::{EmulatorRdma, EmulatorTcp, EmulatorUdp};
use accl_peer::cluster::{Cluster, RankKind};
use libtest_mimic::{Arguments, Trial};

fn main() -> ExitCode {
    let [emulator, agent] = ["ACCL_EMULATOR_PATH", "ACCL_AGENT_PATH"].map(|name| {
        let path = std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        if path.is_none() {
            eprintln!("the tests that need {name} did NOT run: it is not set");
        }
        path
    });
    let trial = |name: &str, programs: Option<Vec<PathBuf>>, test: fn(&[PathBuf])| {
        let missing = programs.is_none();
        let run = move || programs.map(|programs| test(&programs)).ok_or("its program is not named".into());
        Trial::test(name, run).with_ignored_flag(missing)
    };
    let trials = vec![
        trial(
            "upstreams_tests_pass_on_every_back_end",
            emulator.clone().map(|path| vec![path]),
            on_emulators,
        ),
        trial(
            "upstreams_tests_pass_through_the_agent",
            [emulator, agent].into_iter().collect(),
            through_the_agent,
        ),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn on_emulators(programs: &[PathBuf]) {
    let folder = tempfile::tempdir().unwrap();
    let transports = vec![EmulatorTcp, EmulatorUdp, EmulatorRdma];
    assert_passes(&Target::Emulator { path: programs[0].clone(), transports }, Some(folder.path()));
    for file in trace::files(folder.path()).unwrap() {
        let verdict = replay(&Trace::load(&file).unwrap());
        assert!(!matches!(verdict, replay::Verdict::Failed(_)), "{}: {verdict:?}", file.display());
    }
}

fn through_the_agent(programs: &[PathBuf]) {
    let mut cluster = Cluster::local(2, EmulatorRdma).unwrap();
    cluster.ranks[0].kind = RankKind::Fpga;
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
    let emulator = format!("-s 2 -r 0 -p {} -c cyt_rdma -l 0 -b", cluster.ranks[0].address.port());
    let agent = format!("--design emulator --listen {address}");
    let _running = [(&programs[0], emulator), (&programs[1], agent)].map(|(program, flags)| {
        Running(Command::new(program).args(flags.split(' ')).stdout(Stdio::null()).spawn().unwrap())
    });
    assert_passes(&Target::Cluster { cluster: Box::new(cluster), agents: [(0, address)].into() }, None);
}

fn assert_passes(target: &Target, record: Option<&Path>) {
    let chosen = |case: &Case| case.upstream.is_some() && case.ranks() <= 2;
    let cases = Vec::from_iter(conform::cases().into_iter().filter(chosen));
    // An emulator whose idle threads spin is slow to start, and leaves no core for a second network.
    let (deadline, start_timeout) = (Duration::from_secs(120), Duration::from_secs(300));
    let options = Options { deadline, start_timeout, jobs: 1, record: record.map(Path::to_path_buf) };
    let report = conform::run(target, &cases, &options, &|_| {}).unwrap();
    let failure = report.results.iter().find(|result| matches!(result.verdict, Verdict::Fail(_)));
    assert!(failure.is_none(), "{failure:#?}");
    assert_eq!(report.tested, Some(Device::Emulator));
    assert!(report.tally.pass * 10 > report.results.len() * 9, "{:?}", report.tally);
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}
