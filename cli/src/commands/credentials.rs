//! `accl credentials`: the secret that the ranks of a `quic` cluster share.

use std::io::ErrorKind;
use std::path::PathBuf;

use accl_peer::cluster::CredentialsFile;

use crate::failure::Failure;

/// Make the credentials of a cluster that uses transport quic
///
/// Only you can read the file, and one that exists is never replaced. Copy it to every host, with
/// `scp -p` for example, and name it in the cluster file or in ACCL_CREDENTIALS. Whoever has it
/// can join the cluster as any rank.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  accl credentials cluster.key\n\n\
    Then, at the top of the cluster file beside it:\n  transport = \"quic\"\n  credentials = \"cluster.key\"")]
pub struct Args {
    /// The file to create
    file: PathBuf,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let name = args.file.display();
    CredentialsFile::create(&args.file).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => {
            Failure::refused(format!("{name} exists and was left as it is; remove it, or give another name"))
        }
        _ => Failure::refused(format!("{name}: cannot write it: {error}")),
    })?;
    eprintln!("Wrote {name}. Give every rank a copy, and keep it from everyone else.");
    Ok(())
}
