//! Starting beside plain upstream hosts, which share no barrier with the CPU rank. `settle` is the default.

use std::thread::sleep;
use std::time::Duration;

use accl_card::{Build, CardHost, SessionTable, State};

use crate::job::{Data, Job, connect};

/// What a host takes from its network's set-up to the soft reset in `initialize()`.
const BEFORE_INITIALIZE: Duration = Duration::from_millis(500);

/// N4: the card comes after Linux has given up on its address once.
pub fn the_cpu_may_start_first(build: Build) {
    let job = Job::new(build, "fc", "");
    let data = Data::even(3, 2, 8);
    job.succeed(
        |world| data.ping(&world, 0),
        || {
            sleep(Duration::from_millis(3500));
            let mut card = job.boot(0);
            set_up(&job, &mut card)?;
            data.pong(&mut card, 1)
        },
    );
}

/// N4: the card answers from the start, and its host goes on once the CPU rank listens.
pub fn the_card_may_start_first(build: Build) {
    let job = Job::new(build, "cf", "");
    let data = Data::even(4, 2, 8);
    let mut card = job.boot(1);
    job.succeed(
        |world| data.ping(&world, 1),
        || {
            set_up(&job, &mut card)?;
            data.pong(&mut card, 0)
        },
    );
}

/// N4: the ports are open for longer than `settle` before the host goes on, as they are on a card that an
/// earlier run has used, or on one that has other cards to dial first.
pub fn a_host_may_dial_long_after_its_ports_are_open(build: Build) {
    let job = Job::new(build, "fc", "");
    let data = Data::even(12, 2, 8);
    let mut card = job.boot(0);
    job.succeed(
        |world| data.ping(&world, 0),
        || {
            sleep(job.cluster.settle + Duration::from_secs(2));
            set_up(&job, &mut card)?;
            data.pong(&mut card, 1)
        },
    );
}

/// N6: upstream's table names session 1, which is there only if the CPU rank has dialled by then.
/// The card comes just after Linux's last ARP request of a series.
pub fn a_card_may_send_on_the_cpus_connection_at_once(build: Build) {
    let job = Job::new(build, "fc", "");
    let data = Data::even(5, 2, 8);
    job.succeed(
        |world| data.expect(&world, 0),
        || {
            sleep(Duration::from_millis(2200));
            let mut card = job.boot(0);
            set_up(&job, &mut card)?;
            data.send_from_card(&mut card, 1)
        },
    );
}

/// N6: a second card would dial after the hosts' barrier, and once.
pub fn the_cpu_dials_once_and_no_earlier_than_a_card(build: Build) {
    let job = Job::new(build, "fcf", "");
    let data = Data::even(6, 2, 8);
    let mut cards = job.ready_cards();
    let connections = |rank| job.network.with(rank, |card| card.connections());
    job.succeed(
        |world| [0, 2].into_iter().try_for_each(|card| data.ping(&world, card)),
        || {
            sleep(Duration::from_millis(1500));
            let early = [connections(0), connections(2)].concat();
            connect(&mut cards)?;
            for card in &mut cards {
                data.expect_on_card(card, 1)?;
                let seen = connections(card.rank);
                assert!(seen.iter().all(|connection| connection.state == State::Established), "{seen:#?}");
                let cpu = job.network.ranks[1].ip();
                let with_cpu = seen.iter().filter(|connection| connection.remote.ip() == cpu);
                assert_eq!(with_cpu.count(), 2, "{seen:#?}");
                data.send_from_card(card, 1)?;
            }
            assert_eq!(early, [], "the CPU rank dialled before any card had");
            Ok(())
        },
    );
}

/// What upstream's host does after it has opened its ports.
fn set_up(job: &Job, card: &mut CardHost<'_>) -> Result<(), String> {
    card.connect(SessionTable::ByRank)?;
    sleep(BEFORE_INITIALIZE);
    job.initialize(card);
    Ok(())
}
