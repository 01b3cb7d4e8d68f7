//! Rank 2 of four disagrees with the others. Every rank must get an error with both values, from
//! its call or, if it only sent, when it closes.

use accl_interop::records::{self, Finding};
use accl_peer::cluster::TransportKind;

use crate::Fault;
use crate::job::{Job, PATIENCE, errors};

pub const FAULTS: &[Fault] = &[
    Fault::new("Cluster files differ", cluster_files),
    Fault::new("Calls differ", calls),
    Fault::new("Counts differ", |transport| differ(transport, "", "allreduce {} i32 0 sum", ["5", "900000"])),
    Fault::new("Types differ", |transport| differ(transport, "", "allgather 5 {} 0 sum", ["f32", "i32"])),
    Fault::new("Functions differ", |transport| differ(transport, "", "allreduce 5 i32 0 {}", ["sum", "max"])),
    Fault::new("Roots differ, so that all wait", roots_that_all_wait_for),
    Fault::new("Roots differ, so that none waits", roots_that_none_waits_for),
    Fault::new("One goes eager, one by rendezvous", |transport| {
        differ(transport, "schedule = \"firmware\"\n", "allgather {} i32 0 sum", ["4", "4000"])
    }),
];

fn cluster_files(transport: TransportKind) -> String {
    let mut job = Job::new(transport, 4);
    job.start([0, 1, 3], &job.cluster(PATIENCE));
    job.start([2], &(job.cluster(PATIENCE) + "[firmware]\nrx_buffer_count = 32\n"));
    both_values(&job.all("connect"), ["`rx_buffer_count = 16`", "`rx_buffer_count = 32`"])
}

/// The records show whose call is the odd one.
fn calls(transport: TransportKind) -> String {
    let job = Job::joined(transport, 4);
    job.all_do("allreduce 10 2");
    let outcome = make(&job, "{} 5 i32 0 sum", ["allreduce", "allgather"]);
    let findings = records::Job::load(&[job.folder.path().into()]).unwrap().findings();
    let Some(finding @ Finding::Differs { .. }) = findings.first() else { panic!("{findings:?}") };
    let expected = "rank 2 made a different call as collective 3:\n  \
                    ranks 0, 1, 3: allreduce (sum) of 5 i32\n  rank 2: allgather of 5 i32";
    assert_eq!(finding.to_string(), expected);
    outcome
}

fn differ(transport: TransportKind, settings: &str, call: &str, values: [&str; 2]) -> String {
    let mut job = Job::new(transport, 4);
    job.start(0..4, &(settings.to_owned() + &job.cluster(PATIENCE)));
    job.all_do("connect");
    make(&job, call, values)
}

/// No message is sent at all.
fn roots_that_all_wait_for(transport: TransportKind) -> String {
    make(&Job::joined(transport, 4), "bcast 5 i32 {} sum", ["2", "3"])
}

/// Two ranks, each of which sends and is done.
fn roots_that_none_waits_for(transport: TransportKind) -> String {
    let job = Job::joined(transport, 2);
    job.order([0], "call bcast 5 i32 0 sum");
    job.order([1], "call bcast 5 i32 1 sum");
    job.answers(0..2);
    both_values(&job.all("close"), ["0", "1"])
}

/// Makes `call` with the second of `values` on rank 2, and with the first on the others.
fn make(job: &Job, call: &str, values: [&str; 2]) -> String {
    let [usual, odd] = values.map(|value| format!("call {}", call.replace("{}", value)));
    job.order([0, 1, 3], &usual);
    job.order([2], &odd);
    both_values(&job.answers(0..4), values)
}

fn both_values(answers: &[String], [one, other]: [&str; 2]) -> String {
    errors(answers, &[&format!(": {one} here, {other} there"), &format!(": {other} here, {one} there")])
}
