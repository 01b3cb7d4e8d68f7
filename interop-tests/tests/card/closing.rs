//! What a CPU rank leaves behind when it has finished. `linger` is the default.

use std::io::{BufRead, BufReader};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::thread::sleep;
use std::time::Duration;

use accl_card::{Build, CardHost};
use accl_peer::Communicator;
use accl_peer::cluster::Cluster;

use crate::job::{Data, Job, SHORT_SETTLE, TIMEOUT, connect};

/// Holds the cluster file of a process that is to be the CPU rank.
const CHILD_VARIABLE: &str = "ACCL_TEST_CARD_CLUSTER";

/// Longer than a card takes to retransmit what the CPU rank did not acknowledge, which would draw a reset.
const AFTERWARDS: Duration = Duration::from_millis(1500);

/// N5: the card dials from the same port with the same sequence number.
pub fn a_second_run_starts_at_once_after_a_reset(build: Build) {
    let job = Job::new(build, "fc", SHORT_SETTLE);
    for run in 0..3 {
        echo(&job, run, job.ready_cards());
    }
}

/// N6, N7: the first run's sessions are still there, and the receive path is whole.
pub fn a_second_run_needs_no_reset_with_true_sessions(build: Build) {
    let job = Job::new(build, "fc", SHORT_SETTLE);
    echo(&job, 0, job.ready_cards());
    let mut card = CardHost::attach(&job.network, 0, TIMEOUT);
    job.initialize(&mut card);
    echo(&job, 1, vec![card]);
}

fn echo(job: &Job, seed: u64, mut cards: Vec<CardHost<'_>>) {
    let data = Data::even(seed, 8, 100);
    job.succeed(
        |world| {
            data.ping(&world, 0)?;
            world.close()
        },
        || {
            connect(&mut cards)?;
            data.pong(&mut cards[0], 1)
        },
    );
}

/// N7.
pub fn cards_go_on_after_a_rank_has_closed(build: Build) {
    let job = Job::new(build, "fcf", SHORT_SETTLE);
    let mut cards = job.ready_cards();
    let (closing, closed) = mpsc::channel::<()>();
    job.succeed(
        move |world| {
            cpu_part(&world)?;
            let result = world.close();
            drop(closing);
            result
        },
        || {
            cards_part(&mut cards, || {
                closed.recv().expect_err("nothing is sent");
            })
        },
    );
}

/// N7: the program exits with its rank open, and the kernel closes what is left.
pub fn cards_go_on_after_a_ranks_process_has_ended(build: Build) {
    let job = Job::new(build, "fcf", SHORT_SETTLE);
    let mut cards = job.ready_cards();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(CHILD_VARIABLE, job.cluster.to_toml()).stdout(Stdio::piped());
    let mut child = job.network.host.enter(|| command.spawn()).unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let result = cards_part(&mut cards, || assert!(child.wait().unwrap().success()));
    child.wait().unwrap();
    assert_eq!(result, Ok(()));
}

/// Is the CPU rank, if this process was started for that.
pub fn run_as_child() -> Option<ExitCode> {
    let cluster = Cluster::parse(&std::env::var(CHILD_VARIABLE).ok()?).unwrap();
    accl_testbed::drop_capabilities();
    let listener = accl_peer::listen(&cluster, 1).unwrap();
    println!("listening");
    let world = listener.connect().unwrap();
    cpu_part(&world).unwrap();
    std::process::exit(0)
}

fn greeting() -> Data {
    Data::even(7, 3, 64)
}

/// It ends with a receive, so that an acknowledgement is still owed.
fn cpu_part(world: &Communicator) -> accl_peer::Result<()> {
    [0, 2].into_iter().try_for_each(|card| greeting().ping(world, card))
}

fn cards_part(cards: &mut [CardHost<'_>], await_cpus_end: impl FnOnce()) -> Result<(), String> {
    connect(cards)?;
    cards.iter_mut().try_for_each(|card| greeting().pong(card, 1))?;
    await_cpus_end();
    sleep(AFTERWARDS);
    let data = Data::even(8, 12, 64);
    data.send_from_card(&mut cards[0], 2)?;
    data.pong(&mut cards[1], 0)?;
    data.expect_on_card(&mut cards[0], 2)
}
