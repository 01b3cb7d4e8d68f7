//! Rank 2 of four is absent, late, killed, frozen or cut off; or packets are lost.

use std::thread::sleep;
use std::time::{Duration, Instant};

use accl_interop::records::{self, Finding};
use accl_peer::cluster::TransportKind;
use rustix::process::Signal;

use crate::Fault;
use crate::job::{Job, PATIENCE, errors, right};

pub const FAULTS: &[Fault] = &[
    Fault::new("A rank is absent at start-up", |transport| at_start_up(transport, None)),
    Fault::new("A rank is killed at start-up", |transport| at_start_up(transport, Some(Signal::KILL))),
    Fault::new("A rank is frozen at start-up", |transport| at_start_up(transport, Some(Signal::STOP))),
    Fault::new("A rank starts late", starts_late),
    Fault::new("A rank is late for a call", is_late),
    Fault::new("A rank is later than the deadline", is_too_late),
    Fault::new("A rank is killed in mid-call", |transport| is_killed(transport, SMALL)),
    Fault::new("A rank is killed in mid-message", |transport| is_killed(transport, LARGE)),
    Fault::new("A rank is killed after a long silence", is_killed_while_idle),
    Fault::new("A rank is frozen in mid-call", |transport| is_frozen(transport, SMALL)),
    Fault::new("A rank is frozen in mid-message", |transport| is_frozen(transport, LARGE)),
    Fault::new("A rank is frozen, and goes on", goes_on),
    Fault::new("A host is cut off", is_cut_off).between_hosts(),
    Fault::new("One packet in twenty is lost", under_loss).between_hosts(),
];

const CULPRIT: usize = 2;
const OTHERS: [usize; 3] = [0, 1, 3];

/// Elements that make one packet, and that make messages longer than any link holds.
const SMALL: usize = 100;
const LARGE: usize = 4 << 20;

/// The deadline of a wait that should reach it.
const DEADLINE: Duration = Duration::from_secs(2);

/// Long enough for calls to get under way.
const MOMENT: Duration = Duration::from_millis(300);

/// Long enough for waiting ranks to tell each other so.
const WHILE: Duration = Duration::from_millis(1500);

/// How an error names the culprit as silent. On a loaded machine it may name others with it.
const SILENT: &[&str] =
    &["No word from rank 2,", "No word from ranks 2,", ", 2, which may", ", 2, 3, which may"];

/// How an error names the culprit's link as closed.
const CLOSED: &[&str] = &["rank 2: it closed the link"];

fn at_start_up(transport: TransportKind, signal: Option<Signal>) -> String {
    let mut job = Job::new(transport, 4);
    job.start(OTHERS.into_iter().chain(signal.map(|_| CULPRIT)), &job.cluster(DEADLINE));
    signal.into_iter().for_each(|signal| job.rank(CULPRIT).signal(signal));
    job.order(OTHERS, "connect");
    errors(&job.answers(OTHERS), &["start-up: rank 2 ("])
}

fn starts_late(transport: TransportKind) -> String {
    let mut job = Job::new(transport, 4);
    job.start(OTHERS, &job.cluster(PATIENCE));
    job.order(OTHERS, "connect; allreduce 1000 3; close");
    sleep(WHILE);
    job.start([CULPRIT], &job.cluster(PATIENCE));
    job.order([CULPRIT], "connect; allreduce 1000 3; close");
    right(&job.answers(0..4))
}

/// Meanwhile a signal has each rank write its record, and together they name the late one.
fn is_late(transport: TransportKind) -> String {
    let job = Job::joined(transport, 4);
    job.all_do("allreduce 10 2");
    job.order(OTHERS, "allreduce 1000 3; close");
    let began = Instant::now();
    let findings = loop {
        sleep(MOMENT);
        (0..4).for_each(|rank| job.rank(rank).signal(Signal::USR1));
        let merged = records::Job::load(&[job.folder.path().into()]).ok().filter(|merged| {
            merged.records().count() == 4
                && merged.records().filter(|record| !record.waits.is_empty()).count() == 3
        });
        match merged {
            Some(merged) => break merged.findings(),
            None => assert!(began.elapsed() < PATIENCE, "the records never showed three waits"),
        }
    };
    let [Finding::Late { rank: CULPRIT, evidence }] = &findings[..] else { panic!("{findings:?}") };
    assert!(
        evidence.starts_with("it has not entered collective 3, allreduce (sum) of 1000 i32"),
        "{evidence}"
    );
    assert!(job.rank(CULPRIT).log().contains("the record of rank 2 is"));
    job.order([CULPRIT], "allreduce 1000 3; close");
    right(&job.answers(0..4))
}

/// The late rank learns what happened too, and then the records show how late it was.
fn is_too_late(transport: TransportKind) -> String {
    let job = impatient(transport);
    job.order(OTHERS, "allreduce 1000 2");
    let mut answers = job.answers(OTHERS);
    let findings = || records::Job::load(&[job.folder.path().into()]).unwrap().findings();
    assert_eq!(findings(), [Finding::Unrecorded(vec![CULPRIT])]);
    sleep(MOMENT);
    job.order([CULPRIT], "allreduce 1000 2");
    answers.extend(job.answers([CULPRIT]));
    assert!(matches!(findings()[..], [Finding::Late { rank: CULPRIT, .. }]), "{:?}", findings());
    errors(&answers, SILENT)
}

fn is_killed(transport: TransportKind, count: usize) -> String {
    let job = Job::joined(transport, 4);
    job.order(0..4, &format!("allreduce-until-it-fails {count}"));
    sleep(MOMENT);
    kill(&job)
}

/// The others stay up after their errors, so only notices can tell those that do not await the culprit.
fn is_killed_while_idle(transport: TransportKind) -> String {
    let job = Job::joined(transport, 4);
    [(0, CULPRIT), (1, 0), (3, 1)]
        .iter()
        .for_each(|&(rank, from)| job.order([rank], &format!("recv {from} 1")));
    sleep(3 * WHILE);
    kill(&job)
}

/// It prints how long the errors took. A test asserts only that no deadline brought them.
fn kill(job: &Job) -> String {
    job.rank(CULPRIT).signal(Signal::KILL);
    let killed = Instant::now();
    let answers = job.answers(OTHERS);
    println!("{}: every rank had its error {:.0?} after the kill", job.transport, killed.elapsed());
    assert!(killed.elapsed() < PATIENCE / 10);
    errors(&answers, CLOSED)
}

/// The ranks close too, which must not wait for the frozen one.
fn is_frozen(transport: TransportKind, count: usize) -> String {
    let job = impatient(transport);
    job.order(0..4, &format!("allreduce-until-it-fails {count}"));
    sleep(MOMENT);
    job.rank(CULPRIT).signal(Signal::STOP);
    let frozen = Instant::now();
    let answers = job.answers(OTHERS);
    assert!(frozen.elapsed() < PATIENCE / 2);
    errors(&answers, SILENT)
}

fn goes_on(transport: TransportKind) -> String {
    let job = Job::joined(transport, 4);
    job.order(0..4, "allreduce 1000000 4; close");
    job.rank(CULPRIT).signal(Signal::STOP);
    sleep(WHILE);
    job.rank(CULPRIT).signal(Signal::CONT);
    right(&job.answers(0..4))
}

fn is_cut_off(transport: TransportKind) -> String {
    let job = impatient(transport);
    job.order(0..4, &format!("allreduce-until-it-fails {SMALL}"));
    sleep(MOMENT);
    job.switch.cut(job.place(CULPRIT));
    errors(&job.answers([CULPRIT]), &["No word from rank"]);
    errors(&job.answers(OTHERS), SILENT)
}

fn under_loss(transport: TransportKind) -> String {
    let job = Job::joined(transport, 4);
    job.switch.hosts.iter().for_each(|host| host.lose(5));
    let mut answers = job.all("allreduce 10 20; allreduce 300000 2");
    assert!(job.switch.hosts.iter().map(|host| host.lost()).sum::<usize>() > 0);
    match transport {
        TransportKind::Udp => errors(&answers, &["data was lost"]),
        _ => {
            answers.extend(job.all("close"));
            right(&answers)
        }
    }
}

/// Four ranks whose calls have [`DEADLINE`].
fn impatient(transport: TransportKind) -> Job {
    let job = Job::joined(transport, 4);
    job.all_do(&format!("timeout {}", DEADLINE.as_millis()));
    job
}
