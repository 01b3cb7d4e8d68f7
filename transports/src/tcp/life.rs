//! Opening every link, and closing them.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use accl_protocol::settings::RankKind;

use super::cpu::CpuLink;
use super::dial::Dial;
use super::door::Identity;
use super::{Link, Tcp};
use crate::greeting::Greeting;
use crate::packets::Sender;
use crate::route::patience;
use crate::{Listening, StartError, Transport, Watch, sys};

impl Listening for Tcp {
    fn connect(mut self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let began = Instant::now();
        let local = self.network.local;
        let lower = self.network.others(RankKind::Cpu).filter(|&node| node < local);
        let fpgas = (0..self.links.len()).filter(|&node| matches!(self.links[node], Link::Fpga(_)));
        let mut dials: Vec<_> = lower.chain(fpgas).map(Dial::new).collect();
        loop {
            self.answer(true)?;
            for mut dial in std::mem::take(&mut dials) {
                match (dial.advance(&self.network)?, &mut self.links[dial.node]) {
                    (None, _) => dials.push(dial),
                    (Some(socket), Link::Fpga(link)) => {
                        link.dialled(socket)
                            .map_err(|error| self.network.unusable(dial.node, error.to_string()))?;
                    }
                    (Some(socket), link) => {
                        *link = Link::Cpu(CpuLink::new(socket, self.network.is_neighbour(dial.node)))
                    }
                }
            }
            let unheard = self
                .network
                .others(RankKind::Cpu)
                .filter(|&node| node > local && matches!(self.links[node], Link::None));
            let unheard = unheard.map(|node| (node, "it did not dial this rank; is it running?"));
            let Some((node, reason)) =
                dials.iter().map(|dial| (dial.node, &*dial.outcome)).chain(unheard).min()
            else {
                return Ok(self);
            };
            let Some(left) = self.network.timeout.checked_sub(began.elapsed()) else {
                return Err(self.network.unreached(node, reason));
            };
            let mut watch = Watch::new(left);
            self.door.iter().for_each(|door| door.watch(&mut watch));
            dials.iter().for_each(|dial| dial.watch(&mut watch));
            watch.sleep();
        }
    }
}

impl Tcp {
    /// Takes in the ranks that have dialled. Fails if one that is awaited belongs to another cluster.
    ///
    /// CPU ranks are awaited only while `starting`. One that dials later belongs to the next job.
    pub(super) fn answer(&mut self, starting: bool) -> Result<(), StartError> {
        let Self { network, links, door: Some(door) } = self else { return Ok(()) };
        let mut result = Ok(());
        door.answer(network, |identity, caller| match identity {
            Identity::Fpga(node) => {
                let (socket, bytes) = (caller.word.socket.clone(), caller.word.bytes());
                let Link::Fpga(link) = &mut links[node] else {
                    return Err(format!("rank {node} has no TCP link to this rank"));
                };
                link.accepted(socket, bytes)
                    .then_some(())
                    .ok_or_else(|| format!("rank {node} has too many already"))
            }
            Identity::Cpu(greeting) => {
                let node = greeting.sender();
                let awaited = starting
                    && node > network.local
                    && matches!(links.get(node), Some(Link::None))
                    && network.members[node].address.ip() == caller.address.ip();
                let verdict = greeting.check(network, node);
                if verdict.is_ok() && !awaited {
                    return Err(format!("it calls itself rank {node}, which is not awaited from there"));
                }
                // A rank of another cluster is answered too, so that it can tell its user what differs.
                (&*caller.word.socket)
                    .write_all(&Greeting::encode(network, node))
                    .map_err(|error| error.to_string())?;
                match &verdict {
                    Ok(()) => {
                        links[node] =
                            Link::Cpu(CpuLink::new(caller.word.socket.clone(), network.is_neighbour(node)))
                    }
                    Err(reason) if awaited => result = Err(network.unusable(node, reason)),
                    Err(_) => {}
                }
                verdict
            }
        });
        result
    }

    /// Closes each link once its peer's kernel has everything, and links to FPGAs after the linger (T9, T10).
    pub(super) fn finish(&mut self, limit: Duration) {
        let began = Instant::now();
        let mut delivered_at = None;
        while self.links.iter().any(|link| !matches!(link, Link::None)) {
            self.progress();
            let waited = began.elapsed();
            let expired = waited >= limit;
            let mut fpgas_served = true;
            for (node, link) in self.links.iter_mut().enumerate() {
                let delivered = link.wind_down();
                if expired && !delivered && delivered_at.is_none() {
                    tracing::warn!("rank {node} has not taken all that was sent to it after {waited:?}");
                }
                match link {
                    Link::Cpu(_) if delivered || expired => *link = Link::None,
                    Link::Fpga(_) => fpgas_served &= delivered || expired,
                    _ => {}
                }
            }
            let mut nap = patience(waited);
            if fpgas_served {
                let left =
                    self.network.linger.saturating_sub(delivered_at.get_or_insert(Instant::now()).elapsed());
                if left.is_zero() {
                    self.links
                        .iter_mut()
                        .filter(|link| matches!(link, Link::Fpga(_)))
                        .for_each(|link| *link = Link::None);
                } else {
                    nap = nap.min(left);
                }
            }
            if self.links.iter().all(|link| matches!(link, Link::None)) {
                nap = Duration::ZERO;
            }
            std::thread::sleep(nap);
        }
        self.door = None;
    }
}

impl Link {
    /// Sends what waits and drops what arrives. True once closing could lose nothing more.
    fn wind_down(&mut self) -> bool {
        match self {
            Self::None => true,
            Self::Cpu(link) => {
                link.reader.discard();
                let flushed = link.flush();
                if flushed == Ok(true) {
                    // This fails only on a connection that is gone already.
                    let _ = link.reader.socket.shutdown(Shutdown::Write);
                }
                // The FIN counts as one byte, and need not be awaited.
                flushed.is_err() || (flushed == Ok(true) && acknowledged(&link.reader.socket, 1))
            }
            Self::Fpga(link) => {
                link.readers.iter_mut().for_each(|reader| reader.discard());
                let Some(segments) = &mut link.segments else { return true };
                segments.flush().map_or(true, |flushed| flushed && acknowledged(&segments.socket, 0))
            }
        }
    }
}

/// Whether the peer has acknowledged all but `slack` bytes, or never will.
fn acknowledged(socket: &TcpStream, slack: usize) -> bool {
    !(sys::unacknowledged(socket).is_ok_and(|bytes| bytes > slack)
        && sys::tcp_info(socket).is_ok_and(|info| info.open))
}
