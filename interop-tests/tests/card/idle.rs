//! The model itself, while nothing happens.

use std::sync::mpsc;
use std::thread::sleep;
use std::time::Duration;

use accl_card::Build;

use crate::job::{Job, connect};

/// Only the few frames with which Linux announces a new interface wake it.
pub fn the_model_sleeps(build: Build) {
    let job = Job::new(build, "ffc", "");
    let mut cards = job.ready_cards();
    let refusal = connect(&mut cards).unwrap_err();
    assert_eq!(refusal, "card 0: rank 2 refused it");
    let (wake, wakes) = mpsc::channel();
    job.network.observe(0, move || wake.send(()).unwrap_or_default());
    sleep(Duration::from_secs(1));
    assert!(wakes.try_iter().count() < 20);
}
