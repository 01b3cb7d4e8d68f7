//! Clusters of threads, their inputs, and checks that many tests share.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use accl_peer::cluster::{Cluster, ClusterBuilder, TransportKind};
use accl_peer::{Communicator, Element, Error, ErrorKind, Family, f16};

pub const TRANSPORTS: [TransportKind; 4] =
    [TransportKind::Shm, TransportKind::Tcp, TransportKind::Udp, TransportKind::Quic];

/// The deadline of a wait that should succeed, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The deadline of a wait that should fail.
pub const SHORT: Duration = Duration::from_millis(200);

/// Long enough for a waiting rank to fall asleep.
pub const NAP: Duration = Duration::from_millis(30);

pub fn cluster(size: usize, transport: TransportKind, family: Family) -> Cluster {
    ClusterBuilder::new().transport(transport).schedule(family).timeout(PATIENCE).local(size).unwrap()
}

/// A cluster for each transport, with the `tuned` schedules.
pub fn each_transport(size: usize) -> impl Iterator<Item = Cluster> {
    TRANSPORTS.into_iter().map(move |transport| cluster(size, transport, Family::Tuned))
}

/// A cluster for each transport and family.
pub fn each_setup(size: usize) -> impl Iterator<Item = Cluster> {
    each_transport(size).chain(TRANSPORTS.map(|transport| cluster(size, transport, Family::Firmware)))
}

/// Runs `work` on a thread for each rank of each of `clusters`.
pub fn run(clusters: impl IntoIterator<Item = Cluster>, work: impl Fn(Communicator) + Sync) {
    for cluster in clusters {
        side_by_side(join_all(&cluster), &work);
    }
}

/// Every rank's world communicator, for a test that plays them in turn.
pub fn join_all(cluster: &Cluster) -> Vec<Communicator> {
    println!("{} ranks, {}, {}", cluster.ranks.len(), cluster.transport, cluster.schedule);
    side_by_side(0..cluster.ranks.len(), |rank| accl_peer::join(cluster, rank).unwrap())
}

/// [`join_all`] for a cluster of two.
pub fn pair(cluster: &Cluster) -> [Communicator; 2] {
    join_all(cluster).try_into().unwrap()
}

/// Two ranks whose waits time out after [`SHORT`].
pub fn impatient_pair(transport: TransportKind) -> [Communicator; 2] {
    let start = |_| {
        let mut cluster = cluster(2, transport, Family::Tuned);
        cluster.timeout = SHORT;
        let ranks = side_by_side(0..2, |rank| accl_peer::join(&cluster, rank).ok());
        ranks.into_iter().collect::<Option<Vec<_>>>()?.try_into().ok()
    };
    // Start-up has the same deadline, which a loaded machine may miss a few times.
    (0..20).find_map(start).expect("start-up never kept its deadline")
}

/// Maps `items`, each on a thread of its own.
pub fn side_by_side<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(move || work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Fails if `work` took so long that it must have missed a wake-up, after which a rank sleeps for 10 s.
#[track_caller]
pub fn promptly<T>(work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    assert!(start.elapsed() < Duration::from_secs(8), "a wake-up was lost");
    result
}

/// Polls `condition`, which makes no call of its own, until it holds.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Checks that `result` is an error of `kind` that holds all of `words`.
#[track_caller]
pub fn fails<T, E: Into<Error>>(result: Result<T, E>, kind: ErrorKind, words: &[&str]) -> Error {
    let error: Error = result.err().expect("it should have failed").into();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "`{word}` is not in: {error}");
    }
    error
}

/// Like `assert_eq`, but shows only the first difference.
#[track_caller]
pub fn same<T: PartialEq + Debug>(actual: &[T], expected: &[T]) {
    assert_eq!(actual.len(), expected.len());
    if let Some(at) = actual.iter().zip(expected).position(|(actual, expected)| actual != expected) {
        panic!("element {at} of {} is {:?}, not {:?}", actual.len(), actual[at], expected[at]);
    }
}

/// An element type that holds small integers exactly.
pub trait Value: Element + PartialEq + Debug {
    fn of(value: i16) -> Self;
}

macro_rules! values {
    ($($type:ty: $convert:expr),*) => {$(
        impl Value for $type {
            fn of(value: i16) -> Self {
                $convert(value)
            }
        }
    )*};
}

values!(f16: |value| f16::from_f32(f32::from(value)), f32: f32::from, f64: f64::from, i32: i32::from, i64: i64::from);

/// The input of `rank`. It differs between ranks, and does not repeat at any power of two.
pub fn input<T: Value>(rank: usize, len: usize) -> Vec<T> {
    (0..len).map(|index| T::of(element(rank, index))).collect()
}

/// The sum of the inputs of `ranks`.
pub fn sum<T: Value>(ranks: impl IntoIterator<Item = usize> + Clone, len: usize) -> Vec<T> {
    (0..len).map(|index| T::of(ranks.clone().into_iter().map(|rank| element(rank, index)).sum())).collect()
}

/// The maximum of the inputs of `size` ranks.
pub fn max<T: Value>(size: usize, len: usize) -> Vec<T> {
    (0..len).map(|index| T::of((0..size).map(|rank| element(rank, index)).max().unwrap())).collect()
}

/// An output that holds what no call produces.
pub fn blank<T: Value>(len: usize) -> Vec<T> {
    vec![T::of(-2000); len]
}

fn element(rank: usize, index: usize) -> i16 {
    ((rank * 37 + index * (rank + 3) + index / 251) % 211) as i16 - 100
}

/// Makes a call, blocking or as a `request`, and returns its output.
macro_rules! call {
    ($world:expr, $request:expr, $name:ident($($input:expr)? => $output:expr $(, $argument:expr)*)) => {{
        let mut output = $output;
        if $request {
            $world.start(accl_peer::op::$name($($input.clone(),)? output $(, $argument)*)).wait().unwrap().output
        } else {
            $world.$name($(&$input,)? &mut output $(, $argument)*).unwrap();
            output
        }
    }};
}
pub(crate) use call;
