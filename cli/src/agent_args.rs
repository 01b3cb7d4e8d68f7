//! The flag that says where the agents of a cluster are.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};

use crate::failure::Failure;

/// The ranks that other processes run.
#[derive(Clone, Debug, clap::Args)]
pub struct AgentArgs {
    /// The agent of a rank; one for each FPGA. This process runs the ranks that have none
    #[arg(long = "agent", value_name = "R=HOST:PORT", value_delimiter = ',', value_parser = agent)]
    agents: Vec<(usize, SocketAddr)>,
}

impl AgentArgs {
    /// Each agent's address, by rank.
    pub fn by_rank(&self) -> Result<BTreeMap<usize, SocketAddr>, Failure> {
        let mut agents = BTreeMap::new();
        for &(rank, address) in &self.agents {
            if agents.values().any(|&other| other == address) {
                return Err(Failure::refused(format!(
                    "--agent names {address} twice; an agent serves one rank"
                )));
            } else if agents.insert(rank, address).is_some() {
                return Err(Failure::refused(format!("--agent names rank {rank} twice")));
            }
        }
        Ok(agents)
    }
}

/// Reads `HOST:PORT`. Of a name's addresses it takes an IPv4 one if there is any.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let found = text.trim().to_socket_addrs().map_err(|error| format!("expected HOST:PORT: {error}"))?;
    found.min().ok_or_else(|| "the host has no address".into())
}

fn agent(text: &str) -> Result<(usize, SocketAddr), String> {
    let parts = text.split_once('=').and_then(|(rank, rest)| Some((rank.trim().parse().ok()?, rest)));
    let (rank, rest) = parts.ok_or("expected a rank and an address, as in 0=fpga-host:7000")?;
    Ok((rank, address(rest)?))
}
