//! Scatters a vector, doubles each block where it lands, and gathers the blocks. The cluster file alone
//! says which ranks are CPUs, emulators or FPGAs.
//!
//! Every CPU rank runs this program, and the first of them is the root. The host of each FPGA makes the
//! same three calls on 64 f32: `scatter`, `combine` of the block with itself by sum, and `gather`.
//!
//! ```sh
//! cargo build --release --bin accl --example mixed
//! target/release/accl run -n 4 -- target/release/examples/mixed
//! ACCL_CLUSTER=cluster.toml ACCL_RANK=0 target/release/examples/mixed
//! ```

use std::error::Error;

use accl_peer::{Function, RankKind};

/// Elements in a block. They fit one eager message, which every network stack of an FPGA can carry.
pub const COUNT: usize = 64;

/// Runs one CPU rank.
pub fn main() -> Result<(), Box<dyn Error>> {
    let world = accl_peer::init()?;
    let root = world.members().take_while(|(_, kind)| *kind == RankKind::Fpga).count();
    let input: Vec<f32> = (0..COUNT * world.size()).map(|index| index as f32 + 0.25).collect();
    let (mut block, mut doubled, mut output) = ([0.0f32; COUNT], [0.0f32; COUNT], vec![0.0f32; input.len()]);

    world.scatter(&input, &mut block, root)?;
    world.combine(block, block, &mut doubled, Function::Sum)?;
    world.gather(doubled, &mut output, root)?;

    if world.rank() == root {
        if let Some(index) = input.iter().zip(&output).position(|(input, output)| 2.0 * input != *output) {
            return Err(format!("rank {} returned a wrong block", index / COUNT).into());
        }
        let fpgas = world.members().filter(|(_, kind)| *kind == RankKind::Fpga).count();
        println!("all {} blocks are correct, {fpgas} of them from FPGAs", world.size());
    }
    Ok(world.close()?)
}
