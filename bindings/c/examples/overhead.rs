//! Times a small allreduce on one rank, as overhead.c does in C.

use std::hint::black_box;
use std::time::{Duration, Instant};

use accl_peer::Function;
use accl_peer::cluster::{Cluster, TransportKind};

const CALLS: u32 = 100_000;

fn main() -> accl_peer::Result<()> {
    let world = accl_peer::join(&Cluster::local(1, TransportKind::Auto)?, 0)?;
    let (input, mut output, mut best) = ([0.0f32; 16], [0.0f32; 16], Duration::MAX);
    for _ in 0..50 {
        let start = Instant::now();
        for _ in 0..CALLS {
            world.allreduce(black_box(&input), &mut output, Function::Sum)?;
        }
        best = best.min(start.elapsed() / CALLS);
    }
    println!("Rust: {} ns", best.as_nanos());
    world.close()
}
