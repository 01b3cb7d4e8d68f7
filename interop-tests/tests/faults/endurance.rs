//! Many lives, many calls and many ranks.

use accl_peer::cluster::TransportKind;

use crate::Fault;
use crate::job::{Job, PATIENCE, right};

pub const FAULTS: &[Fault] = &[
    Fault::new("200 rounds of start, call and close", lives).heavy(),
    Fault::new("Random calls on 8 ranks", soak).heavy(),
    Fault::new("64 ranks", many_ranks).heavy(),
];

/// What a rank's memory may gain once it is warm: buffers that only rare calls reach.
const MAX_GAIN_KIBIBYTES: usize = 16 << 10;

fn lives(transport: TransportKind) -> String {
    let mut job = Job::new(transport, 3);
    job.start(0..3, &job.cluster(PATIENCE));
    right(&job.all("lives 200"))
}

/// `ACCL_SOAK_CALLS` sets the number of calls. The first fifth of them warms the ranks up.
fn soak(transport: TransportKind) -> String {
    let calls: usize = std::env::var("ACCL_SOAK_CALLS").map_or(2500, |calls| calls.parse().unwrap());
    let job = Job::joined(transport, 8);
    let held = || {
        job.all_do(&format!("soak {}", calls / 5));
        let ranks: Vec<_> =
            (0..8).map(|rank| (job.rank(rank).kibibytes("VmRSS"), job.rank(rank).descriptors())).collect();
        println!("{transport}: KiB and descriptors of each rank: {ranks:?}");
        ranks
    };
    let warm = held();
    for _ in 1..5 {
        for (now, warm) in held().into_iter().zip(&warm) {
            // Each thread that has ever slept keeps one descriptor to be woken by.
            assert!(
                now.0 < warm.0 + MAX_GAIN_KIBIBYTES && now.1 <= warm.1 + 2,
                "{warm:?} has become {now:?}"
            );
        }
    }
    right(&job.all("close")) + ", flat"
}

/// They are on eight hosts.
fn many_ranks(transport: TransportKind) -> String {
    let job = Job::joined(transport, 64);
    let outcome = right(&job.all("allreduce 1 2; allreduce 700 2; allreduce 20000 1; close"));
    (0..64).map(|rank| job.rank(rank).log()).for_each(|log| assert!(!log.contains("dropped"), "{log}"));
    outcome
}
