//! `accl supervise`: the process that [`launch`](crate::launch::launch) puts between itself and the ranks.

use std::ffi::OsString;

use crate::failure::Failure;

/// The inner half of `accl run`
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    ranks: usize,
    #[arg(required = true, last = true)]
    program: Vec<OsString>,
}

pub fn run(args: Args) -> Result<(), Failure> {
    crate::launch::supervise(args.ranks, &args.program)
}
