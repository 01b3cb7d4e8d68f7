//! The end of a rank.

use std::time::Duration;

use accl_protocol::Node;
use accl_protocol::call::Op;
use accl_protocol::eager_limit::Disagreement;
use accl_protocol::failure::Failure;
use accl_protocol::group::{Collective, Group};
use accl_protocol::header::Stamp;
use accl_protocol::machine::Progress;
use accl_transports::process::MutexGuard;

use super::notices::{CLOSING, Notice, other_cpus};
use super::{Core, Engine, Patience, Shared, Waiter, comm, requests};
use crate::{Error, ErrorKind, Result};

/// How long a rank that closes after a failure waits for others to take what it has sent.
pub(crate) const HASTY: Duration = Duration::from_millis(500);

/// How long a rank that closes waits for a last word from others, when it has a reason to.
const PARTING: Duration = Duration::from_millis(200);

impl Shared {
    /// Finishes the requests that other ranks depend on, then ends the links.
    pub fn close(&self) -> Result<()> {
        self.check_process()?;
        let mut engine = self.engine.lock();
        if engine.core.closed {
            return Ok(());
        }
        if !std::thread::panicking() {
            self.wait(&mut engine, Patience::Unlimited, &mut requests::Owed);
            self.check_process()?;
        }
        if engine.core.closed {
            return Ok(());
        }
        // Receives that fail from here on, as other ranks leave, were about to be given up anyway.
        let unseen = engine.requests.take_unseen_failure();
        let core = &mut engine.core;
        let failure = core.last_failure.take().filter(|(issued, _)| *issued == core.recorder.issued());
        let (has_failed, timeout) = (failure.is_some(), core.timeout);
        let (limit, mismatch) = match failure {
            Some((_, failed)) => {
                self.part_after_failure(&mut engine, Notice::Failed(failed));
                (timeout.min(HASTY), None)
            }
            None => (timeout, self.confirm_last_collectives(&mut engine)),
        };
        self.check_process()?;
        let Engine { core, requests, sleepers, .. } = &mut *engine;
        if std::mem::replace(&mut core.closed, true) {
            return unseen.map_or(Ok(()), Err);
        }
        requests.advance(core);
        sleepers.ring();
        core.transport.close(limit);
        let undelivered =
            core.transport.undelivered().filter(|&(node, _)| !(has_failed && is_known_loss(core, node))).map(
                |(node, cause)| {
                    let failure = Failure::new(node, format!("delivering to rank {node}"), cause.into());
                    Error::failed(failure).within(format_args!("rank {}: close", self.local))
                },
            );
        let unwritten = core.recorder.is_timeline().then(|| core.write_record().err()).flatten();
        requests::settle(&mut engine);
        self.stop_background(engine);
        drop(self.signal_thread.lock().take());
        unseen.or(mismatch).or(undelivered).or(unwritten).map_or(Ok(()), Err)
    }

    /// Tells every CPU rank why this one leaves, and gives the cause time to reach those that it
    /// cannot tell, before they see the link close.
    fn part_after_failure(&self, engine: &mut MutexGuard<'_, Engine>, notice: Notice) {
        let world = self.cluster.roster();
        engine.core.tell(&world, Stamp { context: CLOSING.into(), ..Stamp::default() }, notice);
        let awaited = other_cpus(&world, self.local).collect();
        self.wait(engine, Patience::Within(PARTING), &mut Parting { awaited, any_message: false });
    }

    /// A collective in which this rank only sent has shown it nothing of the others' calls, and no
    /// later one will.
    fn confirm_last_collectives(&self, engine: &mut MutexGuard<'_, Engine>) -> Option<Error> {
        let healthy = |core: &Core| -> Vec<usize> {
            (0..core.comms.len())
                .filter(|&at| core.comms[at].as_ref().is_some_and(|comm| comm.poison.is_none()))
                .collect()
        };
        let core = &mut engine.core;
        let awaited = healthy(core).into_iter().flat_map(|index| unconfirmed(core.group(index))).collect();
        self.wait(engine, Patience::Within(PARTING), &mut Parting { awaited, any_message: true });
        if self.is_inherited() {
            return None;
        }
        let core = &mut engine.core;
        let mismatch = healthy(core).into_iter().find_map(|index| {
            core.disagreement(index, false).or_else(|| unanswered_offer(core, index)).or_else(|| {
                let (context, made) = (core.group(index).context(), core.group(index).collectives());
                let ours = |first: u32| made.wrapping_sub(first).cast_signed() > 0;
                let mut failures = core.notices.failures(context);
                Some(
                    failures
                        .find(|failed| failed.is_mismatch() && failed.collective.is_some_and(ours))?
                        .to_error(None),
                )
            })
        });
        Some(mismatch?.within(format_args!("rank {}: close", self.local)))
    }
}

/// Whether the program has been told already that what it sent to `node` may be lost: a communicator with it has failed.
fn is_known_loss(core: &Core, node: Node) -> bool {
    let mut failed = core.comms.iter().flatten().filter(|comm| comm.poison.is_some());
    failed.any(|comm| comm.group.roster().seats().iter().any(|seat| seat.node == node))
}

/// An eager send ends though its receiver awaits a rendezvous, which only the offer shows.
fn unanswered_offer(core: &mut Core, index: usize) -> Option<Error> {
    if !core.group(index).roster().has_fpga() {
        return None;
    }
    core.dig(0);
    let disagreement = Disagreement::unanswered_offer(&comm(&mut core.comms, index).group, &core.endpoint)?;
    Some(Error::new(ErrorKind::Mismatch, disagreement))
}

/// The CPU ranks that the communicator's last collective sent to, if it received nothing.
fn unconfirmed(group: &Group) -> Vec<Node> {
    let Some(Collective { stamp, .. }) = group.last_collective() else { return Vec::new() };
    let (roster, root) = (group.roster(), stamp.root.get() as usize);
    let others = other_cpus(roster, roster.seats()[group.rank()].node);
    match Op::from_repr(stamp.op).map(Op::even) {
        Some(Op::Bcast | Op::Scatter) if root == group.rank() => others.collect(),
        Some(Op::Gather | Op::Reduce) => others.filter(|&node| node == roster.seats()[root].node).collect(),
        _ => Vec::new(),
    }
}

/// Lasts until each of some nodes has closed or failed.
struct Parting {
    awaited: Vec<Node>,
    /// Whether a message from it will do as well.
    any_message: bool,
}

impl Waiter for Parting {
    fn attempt(&mut self, engine: &mut Engine) -> Progress {
        let core = &mut engine.core;
        if !core.closed && !self.awaited.is_empty() {
            core.dig(0);
        }
        self.awaited.retain(|&node| {
            let spoke = self.any_message && core.endpoint.untaken(node).next().is_some();
            !(core.closed || spoke || core.endpoint.has_ended(node) || core.notices.has_failed(node))
        });
        let owes = !self.any_message && !core.closed && core.endpoint.owes_notices();
        if self.awaited.is_empty() && !owes { Progress::Done } else { Progress::Stuck }
    }

    /// A rank that cannot send to this one may not get as far as its notice.
    fn sweeps(&self) -> bool {
        true
    }
}
