//! A timeout beside a card names the cause that the rank can see, and not the others.

use std::time::Duration;

use accl_card::Build;

use crate::job::{Data, Job, SHORT_SETTLE, connect};

const NO_ARP: &str = "ARP";
const NO_DIAL: &str = "none of its own";
const NO_WINDOW: &str = "window";

pub fn an_absent_card_is_named(build: Build) {
    let job = impatient(build);
    let (cpu, _) = job.run(|world| Data::even(9, 1, 8).ping(&world, 0), || Ok(()));
    assert_names(&cpu.unwrap_err(), NO_ARP);
}

pub fn a_card_that_never_dialled_is_named(build: Build) {
    let job = impatient(build);
    job.ready_cards();
    let (cpu, _) = job.run(|world| Data::even(10, 1, 8).ping(&world, 0), || Ok(()));
    assert_names(&cpu.unwrap_err(), NO_DIAL);
}

pub fn a_shut_window_is_named(build: Build) {
    let job = impatient(build);
    let mut cards = job.ready_cards();
    let (cpu, card) = job.run(|world| Data::even(11, 400, 240).send(&world, 0), || connect(&mut cards));
    assert_eq!(card, Ok(()));
    assert_names(&cpu.unwrap_err(), NO_WINDOW);
}

/// Its timeout is longer than Linux tries ARP.
fn impatient(build: Build) -> Job {
    let mut job = Job::new(build, "fc", SHORT_SETTLE);
    job.cluster.timeout = Duration::from_secs(4);
    job
}

#[track_caller]
fn assert_names(error: &str, cause: &str) {
    let first =
        [NO_ARP, NO_DIAL, NO_WINDOW].into_iter().filter_map(|word| Some((error.find(word)?, word))).min();
    assert_eq!(first.map(|(_, word)| word), Some(cause), "{error}");
}
