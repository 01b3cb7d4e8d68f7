//! Spreads heat over a plate by Jacobi iteration. Each rank has a band of rows, and swaps the rows at
//! its edges with its neighbours. The result must equal that of one rank, to the bit.
//!
//! ```sh
//! cargo build --release --bin accl --example stencil
//! target/release/accl run -n 4 -- target/release/examples/stencil
//! ```

use std::error::Error;
use std::ops::Range;

use accl_peer::{Communicator, Function};

const WIDTH: usize = 64;
const STEPS: usize = 100;
const HALO: u32 = 0;

type Row = [f64; WIDTH];

/// Runs one rank.
pub fn main() -> Result<(), Box<dyn Error>> {
    let world = accl_peer::init()?;
    let (size, height) = (world.size(), world.size().max(61));
    let band = |rank: usize| height * rank / size..height * (rank + 1) / size;
    let (own, change) = solve(&world, band(world.rank()))?;

    let counts: Vec<usize> = (0..size).map(|rank| band(rank).len() * WIDTH).collect();
    let mut plate = vec![0.0f64; if world.rank() == 0 { height * WIDTH } else { 0 }];
    world.gatherv(&own, &mut plate, &counts, 0)?;
    if world.rank() == 0 {
        let (alone, change_alone) = solve(&world.subset(&[0])?, 0..height)?;
        let identical = |(a, b): (&f64, &f64)| a.to_bits() == b.to_bits();
        if !plate.iter().zip(&alone).chain([(&change, &change_alone)]).all(identical) {
            return Err(format!("{size} ranks and one rank disagree").into());
        }
        println!("{size} ranks match one rank to the bit; the last step changed at most {change:.6}");
    }
    Ok(world.close()?)
}

/// This rank's `rows` after all steps, and the largest change anywhere in the last step.
fn solve(ranks: &Communicator, rows: Range<usize>) -> accl_peer::Result<(Vec<f64>, f64)> {
    // The band lies between two halo rows. Those at the plate's edges stay cold.
    let (len, cold) = (rows.len(), [[0.0; WIDTH]]);
    let mut old: Vec<Row> = cold.into_iter().chain(rows.map(first_heat)).chain(cold).collect();
    let (mut new, mut change) = (old.clone(), [0.0f64]);
    let above = ranks.rank().checked_sub(1);
    let below = Some(ranks.rank() + 1).filter(|&rank| rank < ranks.size());
    for _ in 0..STEPS {
        // Even ranks start with the neighbour below and odd ranks with the one above, so pairs meet at once.
        let mut sides = [(below, len, len + 1), (above, 1, 0)];
        sides.rotate_left(ranks.rank() % 2);
        for (neighbour, edge, halo) in sides {
            if let Some(neighbour) = neighbour {
                ranks.sendrecv(old[edge], (neighbour, HALO), &mut old[halo], (neighbour, HALO))?;
            }
        }
        change = [0.0];
        for y in 1..=len {
            for x in 1..WIDTH - 1 {
                new[y][x] = (old[y - 1][x] + old[y + 1][x] + old[y][x - 1] + old[y][x + 1]) / 4.0;
                change[0] = change[0].max((new[y][x] - old[y][x]).abs());
            }
        }
        std::mem::swap(&mut old, &mut new);
    }
    ranks.allreduce_in_place(&mut change, Function::Max)?;
    Ok((old[1..=len].concat(), change[0]))
}

fn first_heat(y: usize) -> Row {
    std::array::from_fn(|x| ((x * 7 + y * y * 13) % 101) as f64 / 3.0)
}
