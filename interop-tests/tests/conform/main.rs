//! The conformance suite: its judge, its cases, and what it finds in good and broken peers.

mod broken;
mod model;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use accl_interop::conform::{self, Case, Options, Report, Target, Verdict};
use accl_interop::replay::{self, replay};
use accl_interop::trace::{self, Trace};
use accl_peer::cluster::{Family, TransportKind};

#[test]
fn ids_are_unique_and_name_rules_of_the_spec() {
    let pages = Path::new(env!("CARGO_MANIFEST_DIR")).join("../spec").read_dir().unwrap();
    let spec: String = pages.map(|page| std::fs::read_to_string(page.unwrap().path()).unwrap()).collect();
    let (cases, mut ids) = (conform::cases(), HashSet::new());
    for case in &cases {
        assert!(ids.insert(&case.id), "{} is there twice", case.id);
        assert!(spec.contains(&format!("### {} ", case.rule())), "{} names no rule", case.id);
    }
    assert!(cases.len() >= 300 && (1..=8).all(|size| cases.iter().any(|case| case.ranks() == size)));
    // Upstream's test.cpp defines 38 tests.
    assert_eq!(cases.iter().filter_map(|case| case.upstream).collect::<HashSet<_>>().len(), 38);
}

#[test]
fn own_ranks_pass_and_their_recordings_replay() {
    let folder = tempfile::tempdir().unwrap();
    let target = Target::Own { transport: TransportKind::Tcp, family: Family::Firmware };
    let report = run(&target, &conform::cases(), Some(folder.path().into()));
    assert_no_failure(&report, 1300);
    let files = trace::files(folder.path()).unwrap();
    assert!(files.len() > 1100);
    for file in files {
        assert_eq!(replay(&Trace::load(&file).unwrap()), replay::Verdict::Matched, "{}", file.display());
    }
}

#[test]
fn own_ranks_pass_on_other_transports_and_with_tuned_schedules() {
    use TransportKind::{EmulatorRdma, EmulatorUdp, Roce, Shm, Udp};
    let some = Vec::from_iter(conform::cases().into_iter().step_by(5).filter(|case| case.ranks() <= 4));
    let firmware = [Udp, Roce, EmulatorUdp, EmulatorRdma].map(|transport| (transport, Family::Firmware));
    for (transport, family) in firmware.into_iter().chain([(Shm, Family::Tuned)]) {
        assert_no_failure(&run(&Target::Own { transport, family }, &some, None), 180);
    }
}

fn run(target: &Target, cases: &[Case], record: Option<PathBuf>) -> Report {
    let patience = Duration::from_secs(60);
    let options = Options { deadline: patience, start_timeout: patience, jobs: 4, record };
    conform::run(target, cases, &options, &|_| {}).unwrap()
}

#[track_caller]
fn assert_no_failure(report: &Report, passes: usize) {
    let failure = report.results.iter().find(|result| matches!(result.verdict, Verdict::Fail(_)));
    assert!(failure.is_none(), "{failure:#?}");
    assert!(report.tally.pass >= passes, "{}: {:?}", report.target, report.tally);
}
