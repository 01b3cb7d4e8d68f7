//! The commands. Each module has an `Args`, whose doc is its help, and a `run` that takes it.

mod agent;
mod bench;
mod call;
mod check;
mod compare;
mod completions;
mod conform;
mod credentials;
mod decode;
mod diagnose;
mod replay;
mod run;
mod supervise;

use crate::failure::Failure;

macro_rules! commands {
    ($($name:ident => $module:ident,)*) => {
        /// One command with its arguments.
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($name(Box<$module::Args>),)*
        }

        impl Command {
            /// Carries the command out.
            pub fn run(self) -> Result<(), Failure> {
                match self {
                    $(Self::$name(args) => $module::run(*args),)*
                }
            }
        }
    };
}

commands! {
    Agent => agent,
    Bench => bench,
    Call => call,
    Conform => conform,
    Credentials => credentials,
    Check => check,
    Replay => replay,
    Decode => decode,
    Compare => compare,
    Diagnose => diagnose,
    Run => run,
    Completions => completions,
    Supervise => supervise,
}
