//! `accl run`: several ranks of a program on this host.

use std::ffi::OsString;

use crate::cluster_args::Settings;
use crate::failure::Failure;
use crate::launch::launch;

/// Start N ranks of a program on this host
///
/// Each rank finds its cluster in ACCL_CLUSTER and its rank in ACCL_RANK. Rank 0 gets standard
/// input. When one rank fails, or this command is interrupted or killed, every rank is ended
/// along with its children.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  accl run -n 4 --transport udp -- accl call barrier")]
pub struct Args {
    /// How many ranks
    #[arg(short = 'n', long, value_name = "N")]
    ranks: usize,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(args: Args) -> Result<(), Failure> {
    launch(&args.settings.builder().local(args.ranks)?, &args.program)
}
