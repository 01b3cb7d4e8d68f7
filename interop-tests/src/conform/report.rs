//! What a run found, as JSON and as JUnit XML.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Duration;

use quick_junit::{NonSuccessKind, Property, TestCase, TestCaseStatus, TestSuite};
use serde::Serialize;

use crate::host::Device;

/// The version of the JSON format.
pub const FORMAT: u32 = 1;

/// How a case ended. Only [`Fail`](Self::Fail) counts against the target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", content = "detail", rename_all = "snake_case")]
pub enum Verdict {
    /// It ran, and every output and every message that was seen is right.
    Pass,
    /// It did not: what was wrong, a finding on each line.
    Fail(String),
    /// It was not run, because the target has no way to.
    Unsupported(String),
    /// It would lead an FPGA into a fault of `spec/faults.md`, and was not run; or it met the race F22.
    KnownFault(String),
}

/// One case on one transport.
#[derive(Clone, Debug, Serialize)]
pub struct CaseResult {
    /// The case's id.
    pub id: String,
    /// The rule in `spec/` that it is about.
    pub rule: String,
    /// The test of upstream's suite that it stands for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<&'static str>,
    /// The transport.
    pub transport: String,
    /// How it ended.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The cluster's rank in each seat, if it ran. Findings name these.
    pub ranks: Vec<usize>,
    /// What ran each of them.
    pub devices: Vec<Device>,
    /// Whether a trace was written.
    pub recorded: bool,
    /// How long it took.
    pub seconds: f64,
}

/// How many cases had each outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "each is a kind of verdict")]
pub struct Tally {
    pub pass: usize,
    pub fail: usize,
    pub unsupported: usize,
    pub known_fault: usize,
}

/// A whole run. It is the JSON file.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// See [`FORMAT`].
    pub format: u32,
    /// The release that ran it.
    pub version: &'static str,
    /// What the target was, in words.
    pub target: String,
    /// The least like software of all that ran a rank. It is `hardware` only if an FPGA did.
    pub tested: Option<Device>,
    /// The outcomes over all transports.
    pub tally: Tally,
    /// Every case on every transport.
    pub results: Vec<CaseResult>,
}

impl Report {
    pub(super) fn new(target: String, results: Vec<CaseResult>) -> Self {
        let tested = results.iter().flat_map(|result| &result.devices).max().copied();
        Self {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION"),
            target,
            tested,
            tally: tally(&results),
            results,
        }
    }

    /// What was tested, in a sentence.
    pub fn subject(&self) -> String {
        let ran = match self.tested {
            Some(Device::Hardware) => "FPGA hardware took part",
            Some(Device::Emulator) => "upstream's emulator took part, and no hardware",
            Some(Device::Software) => "only CPU ranks took part: no emulator and no hardware",
            None => "no case ran",
        };
        format!("{}; {ran}", self.target)
    }

    /// The outcomes on each transport.
    pub fn by_transport(&self) -> Vec<(&str, Tally)> {
        let transports: BTreeSet<&str> = self.results.iter().map(|result| &*result.transport).collect();
        transports.into_iter().map(|transport| (transport, tally(self.on(transport)))).collect()
    }

    /// Writes the report as JSON.
    pub fn write_json(&self, to: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer_pretty(&mut *to, self)?;
        writeln!(to)
    }

    /// Writes the report as JUnit XML, with a suite for each transport. A case that was not run is
    /// skipped, with the type `unsupported` or `known_fault`.
    pub fn write_junit(&self, to: &mut dyn Write) -> io::Result<()> {
        let mut report = quick_junit::Report::new("accl conform");
        for (transport, _) in self.by_transport() {
            let mut suite = TestSuite::new(transport);
            suite.add_property(Property::new("target", self.subject()));
            suite.add_properties(self.tested.map(|device| Property::new("tested", device.to_string())));
            suite.add_test_cases(self.on(transport).map(junit_case));
            report.add_test_suite(suite);
        }
        report.serialize(to).map_err(io::Error::other)
    }

    fn on(&self, transport: &str) -> impl Iterator<Item = &CaseResult> {
        self.results.iter().filter(move |result| result.transport == transport)
    }
}

fn tally<'a>(results: impl IntoIterator<Item = &'a CaseResult>) -> Tally {
    let mut tally = Tally::default();
    for result in results {
        *match result.verdict {
            Verdict::Pass => &mut tally.pass,
            Verdict::Fail(_) => &mut tally.fail,
            Verdict::Unsupported(_) => &mut tally.unsupported,
            Verdict::KnownFault(_) => &mut tally.known_fault,
        } += 1;
    }
    tally
}

fn junit_case(result: &CaseResult) -> TestCase {
    let (mut status, kind, detail) = match &result.verdict {
        Verdict::Pass => (TestCaseStatus::success(), "pass", ""),
        Verdict::Fail(detail) => (TestCaseStatus::non_success(NonSuccessKind::Failure), "fail", &**detail),
        Verdict::Unsupported(detail) => (TestCaseStatus::skipped(), "unsupported", &**detail),
        Verdict::KnownFault(detail) => (TestCaseStatus::skipped(), "known_fault", &**detail),
    };
    if result.verdict != Verdict::Pass {
        status.set_type(kind).set_message(detail.lines().next().unwrap_or_default()).set_description(detail);
    }
    let mut case = TestCase::new(&result.id, status);
    case.set_classname(format!("{}.{}", result.transport, result.rule));
    case.set_time(Duration::from_secs_f64(result.seconds));
    case
}
