//! A job that is suspended as a whole, for longer than its timeout.

use std::fs;
use std::process::Child;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use accl_peer::cluster::TransportKind::{Auto, Quic, Roce, Tcp, Udp};
use accl_peer::cluster::{Cluster, CredentialsFile};
use accl_peer::{Family, op, wait_all};
use rustix::process::{Pid, Signal, geteuid, getpid, kill_process};
use tempfile::NamedTempFile;

use crate::ordinary_user::{NOBODY, again, brief, passes};
use crate::rig::*;

const TIMEOUT: Duration = Duration::from_secs(3);

#[test]
fn no_deadline_passes_during_a_suspension() {
    let Some((cluster, rank)) = briefed() else {
        let jobs = [Auto, Tcp, Udp, Quic, Roce]
            .map(|transport| launch(&hasty(cluster(2, transport, Family::Tuned))));
        side_by_side(jobs, |job| assert_eq!(schedule(job, || TIMEOUT + SHORT), 3));
        return;
    };
    // Rank 0 keeps rank 1 waiting before and after each suspension.
    let suspend = || {
        if rank == 0 {
            sleep(3 * SHORT);
            stop();
            sleep(SHORT);
        }
    };
    suspend();
    let world = accl_peer::join(&cluster, rank).unwrap();
    if rank == 0 {
        suspend();
        (0..5).for_each(|tag| world.send([1], 1, tag).unwrap());
        world.stream_put([1], 1, 0).unwrap();
        world.barrier().unwrap();
        suspend();
        let mut last = blank::<i32>(4 << 20);
        world.recv(&mut last, 1, 0).unwrap();
        same(&last, &input(1, 4 << 20));
    } else {
        let request = |tag| world.start(op::recv([0], 0, tag));
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        scope(|scope| {
            scope.spawn(|| world.recv(&mut [0], 0, 0).unwrap());
            scope.spawn(|| world.probe(0, 1).unwrap());
            scope.spawn(|| request(2).wait().unwrap());
            scope.spawn(|| runtime.block_on(request(3)).unwrap());
            scope.spawn(|| wait_all(&[request(4)]));
            scope.spawn(|| world.stream(0).read(&mut [0]).unwrap());
            world.barrier().unwrap();
        });
        drop(world.start(op::send(input::<i32>(1, 4 << 20), 0, 0)));
    }
    world.close().unwrap();
}

fn hasty(mut cluster: Cluster) -> Cluster {
    cluster.timeout = TIMEOUT;
    cluster
}

/// The processes of a cluster's ranks.
pub struct Job {
    ranks: Vec<Child>,
    _credentials: NamedTempFile,
}

/// Starts the current test in a process for each rank.
pub fn launch(cluster: &Cluster) -> Job {
    // The ranks may belong to another user, who gets a copy of the credentials.
    let (mut cluster, copy) = (cluster.clone(), NamedTempFile::new_in("/tmp").unwrap());
    if let Some(credentials) = &mut cluster.credentials {
        fs::write(copy.path(), fs::read(credentials.path()).unwrap()).unwrap();
        *credentials = CredentialsFile::at(copy.path());
    }
    if geteuid().is_root() {
        std::os::unix::fs::chown(copy.path(), Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let ranks = (0..cluster.ranks.len()).map(|rank| again(&format!("{rank}\n{}", cluster.to_toml())));
    Job { ranks: ranks.collect(), _credentials: copy }
}

/// The cluster and the rank, in a process from [`launch`].
pub fn briefed() -> Option<(Cluster, usize)> {
    let brief = brief()?;
    let (rank, cluster) = brief.split_once('\n')?;
    Some((Cluster::parse(cluster).unwrap(), rank.parse().unwrap()))
}

/// Stops this process, which has [`schedule`] suspend the whole job.
pub fn stop() {
    kill_process(getpid(), Signal::STOP).unwrap();
}

/// Whenever a rank stops, suspends them all for a `pause`. Checks that all pass, and returns how
/// many suspensions there were.
pub fn schedule(job: Job, mut pause: impl FnMut() -> Duration) -> usize {
    let ranks = job.ranks;
    let signal = |signal| ranks.iter().for_each(|rank| kill_process(Pid::from_child(rank), signal).unwrap());
    let state = |rank: &Child| {
        let status = fs::read_to_string(format!("/proc/{}/stat", rank.id())).unwrap();
        status.rsplit_once(") ").unwrap().1.as_bytes()[0]
    };
    let (start, mut suspensions) = (Instant::now(), 0);
    while !ranks.iter().all(|rank| state(rank) == b'Z') {
        if start.elapsed() > 3 * PATIENCE {
            signal(Signal::KILL);
        } else if ranks.iter().any(|rank| state(rank) == b'T') {
            signal(Signal::STOP);
            sleep(pause());
            signal(Signal::CONT);
            suspensions += 1;
        }
        sleep(NAP / 3);
    }
    ranks.into_iter().for_each(passes);
    suspensions
}
