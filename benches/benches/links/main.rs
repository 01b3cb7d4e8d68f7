//! The socket transports against bare socket loops, on loopback and between network namespaces.
//! `docs/performance.md` has the method.
//!
//! `cargo bench -p accl-benches --bench links [-- FILTER]` runs the cases whose names contain FILTER.

mod bare;
mod card;
mod fpga;
mod pingpong;
mod quic;
mod receiving;
mod roce;

use std::sync::Barrier;
use std::time::Instant;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Rounds of each side, which take turns. The first is a warm-up.
const ROUNDS: usize = 22;

/// One thread's part in a round.
type Part = Box<dyn FnMut() + Send>;

/// The same work, done through the product and by a bare loop.
struct Contest {
    ours: [Part; 2],
    bare: [Part; 2],
}

fn main() {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with('-')).unwrap_or_default();
    println!("{:<44} {:>14} {:>14} {:>6} {:>7}", "case", "ours", "bare", "ratio", "target");
    match accl_testbed::obstacle(&[]) {
        Some(obstacle) => println!("the cases beside a stand-in card did NOT run: {obstacle}"),
        None => {
            card::run(&filter);
            receiving::run(&filter);
        }
    }
    for case in fpga::cases().filter(|case| case.to_string().contains(&filter)) {
        case.contest().print_speed(&case.to_string(), case.round_bytes(), 0.9);
    }
    for case in roce::cases().filter(|case| case.to_string().contains(&filter)) {
        case.contest().print_speed(&case.to_string(), case.round_bytes(), 0.9);
    }
    let (link, library) = (("link", quic::link as pingpong::Players), ("library", quic::library as _));
    for ((layer, ours), bytes) in [(link, 1024), (link, 65_536), (library, 65_536), (library, 1 << 20)] {
        let name = format!("quic stream {layer} {bytes}");
        if name.contains(&filter) {
            Contest { ours: ours(bytes), bare: quic::bare(bytes) }.print_speed(&name, quic::ROUND_BYTES, 0.8);
        }
    }
    let layers = [("library", pingpong::library as pingpong::Players), ("link", pingpong::link)];
    for (bytes, (layer, players)) in
        [8, 1024, 65_536].into_iter().flat_map(|bytes| layers.map(|layer| (bytes, layer)))
    {
        let name = format!("tcp pingpong {layer} {bytes}");
        if name.contains(&filter) {
            let [ours, bare, ratio] = Contest { ours: players(bytes), bare: pingpong::bare(bytes) }.run();
            let [ours, bare] = [ours, bare].map(|seconds| seconds * 1e6 / (2 * pingpong::TRIPS) as f64);
            println!(
                "{name:<44} {ours:>11.2} us {bare:>11.2} us {ratio:>6.2}  <= 1.1 {}",
                verdict(ratio <= 1.1)
            );
        }
    }
}

impl Contest {
    /// Runs a contest whose rounds each move `bytes`.
    fn print_speed(self, name: &str, bytes: usize, target: f64) {
        print_speed(name, bytes, target, self.run());
    }

    fn run(mut self) -> [f64; 3] {
        alternate(|| round(&mut self.ours), || round(&mut self.bare))
    }
}

fn print_speed(name: &str, bytes: usize, target: f64, [ours, bare, ratio]: [f64; 3]) {
    let [ours, bare] = [ours, bare].map(|seconds| bytes as f64 / seconds / 1e9);
    let verdict = verdict(1.0 / ratio >= target);
    println!("{name:<44} {ours:>9.2} GB/s {bare:>9.2} GB/s {:>6.2}  >= {target} {verdict}", 1.0 / ratio);
}

/// The median seconds of our rounds and of the bare ones, and the median ratio of neighbouring rounds.
fn alternate(mut ours: impl FnMut() -> f64, mut bare: impl FnMut() -> f64) -> [f64; 3] {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| (ours(), bare())).collect();
    let median = |figure: fn(&(f64, f64)) -> f64| {
        let mut figures: Vec<_> = rounds[1..].iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    };
    [median(|round| round.0), median(|round| round.1), median(|round| round.0 / round.1)]
}

/// Runs each part on a core of its own, and returns the seconds that the slower took.
fn round(parts: &mut [Part; 2]) -> f64 {
    let mut cores = 0..;
    let start = &Barrier::new(2);
    std::thread::scope(|scope| {
        let threads = parts.each_mut().map(|part| {
            let core = cores.next().unwrap();
            scope.spawn(move || {
                pin(core);
                start.wait();
                let began = Instant::now();
                part();
                began.elapsed().as_secs_f64()
            })
        });
        threads.map(|thread| thread.join().unwrap()).into_iter().fold(0.0, f64::max)
    })
}

/// Keeps this thread to one of the cores that it may use, counted from 0.
fn pin(index: usize) {
    let (allowed, mut only) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    only.set(cores.nth(index).expect("this benchmark needs two cores"));
    sched_setaffinity(None, &only).unwrap();
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}
