//! Times messages of growing size there and back between exactly two ranks, and checks what returns.
//!
//! ```sh
//! cargo build --release --bin accl --example pingpong
//! target/release/accl run -n 2 -- target/release/examples/pingpong
//! ```

use std::error::Error;
use std::time::Instant;

const TRIPS: u32 = 50;
const TAG: u32 = 0;

/// Runs one rank.
pub fn main() -> Result<(), Box<dyn Error>> {
    let world = accl_peer::init()?;
    if world.size() != 2 {
        return Err(format!("pingpong needs exactly 2 ranks, not {}", world.size()).into());
    }
    for bytes in [8, 1 << 10, 1 << 15, 1 << 20] {
        // Only rank 0 has the payload. Rank 1 counts its trips in the first element.
        let mut ball: Vec<u32> =
            (0..bytes / 4).map(|index| if world.rank() == 0 { index } else { 0 }).collect();
        let mut back = ball.clone();
        world.barrier()?;
        let start = Instant::now();
        for _ in 0..TRIPS {
            if world.rank() == 0 {
                world.send(&ball, 1, TAG)?;
                world.recv(&mut back, 1, TAG)?;
                std::mem::swap(&mut ball, &mut back);
            } else {
                world.recv(&mut ball, 0, TAG)?;
                ball[0] += 1;
                world.send(&ball, 0, TAG)?;
            }
        }
        let one_way = start.elapsed() / (2 * TRIPS);
        if ball[0] != TRIPS || !ball[1..].iter().copied().eq(1..bytes / 4) {
            return Err(format!("rank {}: a message of {bytes} bytes is wrong", world.rank()).into());
        } else if world.rank() == 0 {
            println!("{bytes:>8} bytes: {one_way:.2?} one way, and correct");
        }
    }
    Ok(world.close()?)
}
