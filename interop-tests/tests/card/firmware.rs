//! The part of a card that runs collectives: this library's firmware schedules, over the model's datapath.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use accl_card::{CardHost, Message, Network, SessionId};
use accl_peer::Communicator;
use accl_peer::cluster::{Cluster, Fault, RankKind, TransportKind};
use accl_protocol::Node;
use accl_protocol::header::Header;
use accl_protocol::links::{Hint, LinkError, Links, Taken};
use accl_transports::{Bell, Transport, Watch};
use strum::VariantNames;

/// The world communicator of the card that `host` has set up.
///
/// It is a rank that takes all others for FPGAs, and so sends and expects only what an FPGA would.
pub fn start(
    network: &Arc<Network>,
    host: &CardHost<'_>,
    cluster: &Cluster,
) -> accl_peer::Result<Communicator> {
    // The transport that it starts on is dropped unused.
    let mut cluster = cluster.clone();
    cluster.transport = TransportKind::Udp;
    cluster.settle = Duration::ZERO;
    cluster.linger = Duration::ZERO;
    // The suite has screened each call for the real seats, and a card refuses nothing.
    cluster.firmware.fixed_faults = Fault::VARIANTS.iter().map(|name| name.parse().unwrap()).collect();
    for (rank, entry) in cluster.ranks.iter_mut().enumerate() {
        entry.kind = if rank == host.rank { RankKind::Cpu } else { RankKind::Fpga };
        entry.address = SocketAddr::from((Ipv4Addr::LOCALHOST, entry.address.port()));
    }
    let bell = Bell::new()?;
    let observed = bell.clone();
    network.observe(host.rank, move || observed.ring());
    let datapath = Datapath {
        network: network.clone(),
        rank: host.rank,
        sessions: host.sessions.clone(),
        payloads: vec![VecDeque::new(); cluster.ranks.len()],
        bell,
    };
    accl_peer::listen(&cluster, host.rank)?.connect_through(|_| Box::new(datapath))
}

struct Datapath {
    network: Arc<Network>,
    rank: Node,
    sessions: Vec<SessionId>,
    /// By sender: what is left of the current message.
    payloads: Vec<VecDeque<u8>>,
    bell: Arc<Bell>,
}

impl Links for Datapath {
    fn send(&mut self, to: Node, header: &Header, payload: &[u8], _: Hint) -> Result<Taken, LinkError> {
        let session = self.sessions[to];
        let header = Header { session: session as u16, ..*header }.encode();
        self.network.with(self.rank, |card| {
            if card.is_sending() {
                return Ok(Taken::Nothing);
            }
            card.send(&Message { session, header, payload: payload.into() });
            Ok(Taken::All)
        })
    }

    fn flush(&mut self, _: Node) -> Result<bool, LinkError> {
        Ok(self.network.with(self.rank, |card| !card.is_sending()))
    }

    fn header(&mut self, from: Node) -> Result<Option<Header>, LinkError> {
        let message = self.network.with(self.rank, |card| {
            let peers = card.peers();
            card.take(|message| peers[message.session] == Some(from))
        });
        let Some(message) = message else { return Ok(None) };
        if message.payload.len() < message.count() {
            return Err(LinkError::Malformed(format!("{} bytes overran a buffer", message.count())));
        }
        self.payloads[from] = message.payload.into();
        Ok(Some(Header::decode(&message.header)?))
    }

    fn payload(&mut self, from: Node) -> Result<&[u8], LinkError> {
        Ok(self.payloads[from].make_contiguous())
    }

    fn consume(&mut self, from: Node, len: usize) -> Result<(), LinkError> {
        self.payloads[from].drain(..len);
        Ok(())
    }
}

impl Transport for Datapath {
    fn progress(&mut self) {}

    /// Frames may have moved since the caller last looked, so a bell that has rung allows no sleep.
    fn watch(&mut self, _: &dyn Fn(Node) -> bool, watch: &mut Watch) {
        if self.bell.clear() {
            watch.at_most(Duration::ZERO);
        }
        watch.readable(&self.bell);
    }

    fn close(&mut self, _: Duration) {}
}
