//! Opening every link, and closing them.

use std::io::Write;
use std::os::fd::AsFd;
use std::time::Duration;

use super::card::LAST_ACKS;
use super::cpu::CpuLink;
use super::dial::Dial;
use super::door::Identity;
use super::{Link, Tcp};
use crate::awaited::Awaited;
use crate::delivery::untaken;
use crate::greeting::Greeting;
use crate::process::is_out_of_descriptors;
use crate::route::patience;
use crate::watch::Quiet;
use crate::{Deadline, Listening, StartError, Transport, Watch};

impl Listening for Tcp {
    fn connect(mut self: Box<Self>) -> Result<Box<dyn Transport>, StartError> {
        let mut deadline = Deadline::after(self.network.timeout);
        let local = self.network.local;
        let lower = self.cpus.iter().copied().filter(|&node| node < local);
        let mut dials: Vec<_> = lower.map(Dial::new).collect();
        let (mut awaited, mut watch) = (Awaited::new(), Watch::new(self.network.timeout));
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
                    link.dial(&self.network).map_err(|error| match is_out_of_descriptors(&error) {
                        true => error.into(),
                        false => self.network.unusable(node, error.to_string()),
                    })?;
                }
            }
            let cards = self.links.iter().enumerate().filter_map(|(node, link)| match link {
                Link::Fpga(link) => Some((node, link)),
                _ => None,
            });
            let unreached = cards.clone().filter_map(|(node, link)| Some((node, link.unreached()?)));
            let unheard = self
                .cpus
                .iter()
                .copied()
                .filter(|&node| node > local && matches!(self.links[node], Link::None));
            let unheard = unheard.map(|node| (node, "it did not dial this rank; is it running?"));
            let missing: Vec<_> = dials
                .iter()
                .map(|dial| (dial.node, &*dial.outcome))
                .chain(unreached)
                .chain(unheard)
                .collect();
            let Some(&(node, reason)) = missing.iter().min() else {
                self.quiet =
                    Quiet::new(self.links.iter().enumerate().filter_map(|(node, link)| match link {
                        Link::Cpu(link) => Some((node, link.reader.socket.as_fd())),
                        _ => None,
                    }))?;
                return Ok(self);
            };
            awaited.log(deadline.waited(), missing.iter().map(|&(node, _)| node));
            let Some(left) = deadline.nap() else {
                return Err(self.network.unreached(node, reason));
            };
            watch.renew(left);
            self.door.iter().for_each(|door| door.watch(&mut watch));
            dials.iter().for_each(|dial| dial.watch(&mut watch));
            cards.for_each(|(_, link)| link.watch(false, &mut watch));
            watch.sleep();
        }
    }
}

impl Tcp {
    /// Takes in the ranks that have dialled. Fails if one that is awaited belongs to another cluster,
    /// or if there is no descriptor for one.
    ///
    /// CPU ranks are awaited only while `starting`. One that dials later belongs to the next job.
    pub(super) fn answer(&mut self, starting: bool) -> Result<(), StartError> {
        let Self { network, links, cpus, door: Some(door), .. } = self else { return Ok(()) };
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
                    && cpus.binary_search(&node).is_ok()
                    && matches!(links.get(node), Some(Link::None))
                    && network.members[node].address.ip() == caller.address.ip();
                let verdict = greeting.check(network, node);
                if verdict.is_ok() && !awaited {
                    return Err(format!("it calls itself rank {node}, which is not awaited from there"));
                }
                // A rank of another cluster is answered too, so that it can tell its user what differs.
                (&**caller.word.socket)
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
        door.exhausted.take().map_or(result, |error| Err(error.into()))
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
                    Link::Cpu(link) => link.wind_down(),
                    Link::Fpga(link) => link.wind_down(),
                };
                match (outcome, &*link) {
                    (Ok(false), _) if waited < limit => {
                        owing = true;
                        continue;
                    }
                    (Ok(false), Link::Cpu(link)) if !link.owes_data() => {}
                    (Ok(false), _) => _ = self.undelivered.get_or_insert((node, untaken(waited))),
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
        self.quiet = Quiet::default();
        self.door = None;
    }
}
