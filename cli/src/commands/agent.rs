//! `accl agent`: a CPU rank that `accl conform` or `accl bench` drives from another host.

use std::net::{SocketAddr, TcpListener};

use accl_interop::agent::{CpuRank, serve};

use crate::agent_args::address;
use crate::cluster_args::ClusterArgs;
use crate::failure::Failure;

/// Serve one CPU rank to `accl conform --agent` or `accl bench --agent`
///
/// It serves one session after another until it is stopped. Whoever reaches its address can make the
/// rank's calls, so listen on a network that you trust.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  accl agent --cluster cluster.toml --rank 2 --listen 198.51.100.12:7000")]
pub struct Args {
    /// Where to wait for the session
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    listen: SocketAddr,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let (cluster, rank) = args.cluster.resolve()?;
    // A rank that cannot start is better known now than when a session comes.
    drop(accl_peer::listen(&cluster, rank)?);
    let listener = TcpListener::bind(args.listen).and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) =
        listener.map_err(|error| Failure::refused(format!("cannot listen at {}: {error}", args.listen)))?;
    eprintln!("the agent of rank {rank} listens at {address}");
    loop {
        let (socket, client) = listener.accept().map_err(Failure::failed)?;
        if let Err(error) = serve(&socket, &mut CpuRank::new(&cluster, rank), cluster.timeout) {
            tracing::warn!("the session with {client}: {error}");
        }
    }
}
