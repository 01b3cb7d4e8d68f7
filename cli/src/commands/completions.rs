//! `accl completions`: a script that completes commands and flags in a shell.

use std::io::{self, Write};

use clap::{Command, CommandFactory};
use clap_complete::aot::{Shell, generate};

use crate::Cli;
use crate::failure::Failure;

/// Print a script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    accl completions bash > ~/.local/share/bash-completion/completions/accl\n  \
    accl completions fish > ~/.config/fish/completions/accl.fish")]
pub struct Args {
    /// The shell
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn run(args: Args) -> Result<(), Failure> {
    // The generators would offer hidden commands, and panic if they cannot write.
    let all = Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set());
    let mut command = Command::new("accl").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    generate(args.shell, &mut command, "accl", &mut script);
    io::stdout().write_all(&script).map_err(Failure::output)
}
