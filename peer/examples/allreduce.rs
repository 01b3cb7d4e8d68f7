//! Sums a vector over all ranks.
//!
//! ```sh
//! cargo build --release --bin accl --example allreduce
//! target/release/accl run -n 4 -- target/release/examples/allreduce
//! ```

use accl_peer::Function;

fn main() -> accl_peer::Result<()> {
    let world = accl_peer::init()?;
    let mut values = vec![world.rank() as f32; 1024];
    world.allreduce_in_place(&mut values, Function::Sum)?;
    println!("rank {} of {}: the sum of all rank numbers is {}", world.rank(), world.size(), values[0]);
    world.close()
}
