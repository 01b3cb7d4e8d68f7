//! Starting beside plain upstream hosts, which share no barrier with the CPU rank. `settle` is the default.

use std::thread::sleep;
use std::time::Duration;

use accl_card::{Build, CardHost, SessionTable};

use crate::job::{Data, Job};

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

/// What upstream's host does after it has opened its ports.
fn set_up(job: &Job, card: &mut CardHost<'_>) -> Result<(), String> {
    card.connect(SessionTable::ByRank)?;
    sleep(BEFORE_INITIALIZE);
    job.initialize(card);
    Ok(())
}
