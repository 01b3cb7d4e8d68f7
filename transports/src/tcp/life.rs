//! Opening every link, and closing them.

use std::io::Write;
use std::net::Shutdown;
use std::time::Duration;

use accl_protocol::links::LinkError;
use accl_protocol::settings::RankKind;

use super::card::LAST_ACKS;
use super::cpu::CpuLink;
use super::dial::Dial;
use super::door::Identity;
use super::{Link, Tcp};
use crate::greeting::Greeting;
use crate::route::patience;
use crate::{Deadline, Listening, StartError, Transport, Watch, sys};

impl Listening for Tcp {
    fn connect(mut self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let mut deadline = Deadline::after(self.network.timeout);
        let local = self.network.local;
        let lower = self.network.others(RankKind::Cpu).filter(|&node| node < local);
        let mut dials: Vec<_> = lower.map(Dial::new).collect();
        loop {
            self.answer(true)?;
            for mut dial in std::mem::take(&mut dials) {
                match dial.advance(&self.network)? {
                    None => dials.push(dial),
                    Some(socket) => {
                        self.links[dial.node] =
                            Link::Cpu(CpuLink::new(socket, self.network.is_neighbour(dial.node)))
                    }
                }
            }
            for (node, link) in self.links.iter_mut().enumerate() {
                if let Link::Fpga(link) = link {
                    link.dial(&self.network)
                        .map_err(|error| self.network.unusable(node, error.to_string()))?;
                }
            }
            let cards = self.links.iter().enumerate().filter_map(|(node, link)| match link {
                Link::Fpga(link) => Some((node, link)),
                _ => None,
            });
            let unreached = cards.clone().filter_map(|(node, link)| Some((node, link.unreached()?)));
            let unheard = self
                .network
                .others(RankKind::Cpu)
                .filter(|&node| node > local && matches!(self.links[node], Link::None));
            let unheard = unheard.map(|node| (node, "it did not dial this rank; is it running?"));
            let Some((node, reason)) =
                dials.iter().map(|dial| (dial.node, &*dial.outcome)).chain(unreached).chain(unheard).min()
            else {
                return Ok(self);
            };
            let Some(left) = deadline.nap() else {
                return Err(self.network.unreached(node, reason));
            };
            let mut watch = Watch::new(left);
            self.door.iter().for_each(|door| door.watch(&mut watch));
            dials.iter().for_each(|dial| dial.watch(&mut watch));
            cards.for_each(|(_, link)| link.watch(false, &mut watch));
            watch.sleep();
        }
    }
}

impl Tcp {
    /// Takes in the ranks that have dialled. Fails if one that is awaited belongs to another cluster.
    ///
    /// CPU ranks are awaited only while `starting`. One that dials later belongs to the next job.
    pub(super) fn answer(&mut self, starting: bool) -> Result<(), StartError> {
        let Self { network, links, door: Some(door), .. } = self else { return Ok(()) };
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

    /// Closes each link once its peer's kernel has everything, and those to FPGAs last (T9, T10).
    pub(super) fn finish(&mut self, limit: Duration) {
        let mut deadline = Deadline::after(limit);
        loop {
            self.progress();
            let waited = deadline.waited();
            let mut owing = false;
            for (node, link) in self.links.iter_mut().enumerate() {
                let outcome = match link {
                    Link::None => continue,
                    Link::Cpu(link) => Ok(wind_down(link)),
                    Link::Fpga(link) => link.wind_down(),
                };
                let untaken = || format!("it has not taken all that was sent to it after {waited:?}");
                match (outcome, &*link) {
                    (Ok(false), _) if waited < limit => {
                        owing = true;
                        continue;
                    }
                    (Ok(false), Link::Cpu(_)) => tracing::warn!("rank {node}: {}", untaken()),
                    (Ok(false), _) => _ = self.undelivered.get_or_insert((node, LinkError::Lost(untaken()))),
                    (Err(cause), _) => _ = self.undelivered.get_or_insert((node, cause)),
                    (Ok(true), _) => {}
                }
                if matches!(link, Link::Cpu(_)) {
                    *link = Link::None;
                }
            }
            if !owing {
                break;
            }
            std::thread::sleep(patience(waited).min(deadline.nap().unwrap_or_default()));
        }
        if !self.cards.is_empty() && !self.network.address().ip().is_loopback() {
            std::thread::sleep(LAST_ACKS);
        }
        let is_noticed = |link: &Link| matches!(link, Link::Fpga(link) if !link.silence());
        if self.links.iter().any(is_noticed) {
            std::thread::sleep(self.network.linger);
        }
        self.links.fill_with(|| Link::None);
        self.cards.clear();
        self.door = None;
    }
}

/// Sends what waits and drops what arrives. True once closing could lose nothing more.
fn wind_down(link: &mut CpuLink) -> bool {
    link.reader.discard();
    let flushed = link.flush();
    if flushed == Ok(true) {
        // This fails only on a connection that is gone already.
        let _ = link.reader.socket.shutdown(Shutdown::Write);
    }
    // The FIN counts as one byte, and need not be awaited.
    flushed.is_err() || (flushed == Ok(true) && !sys::is_owing(&link.reader.socket, 1))
}
