//! How a thread waits: it spins, then gives way to other tasks, then sleeps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use accl_protocol::machine::Progress;
use accl_transports::process::MutexGuard;
use accl_transports::{Bell, Deadline, Watch};

use super::requests::settle;
use super::{Awaited, Core, Engine, Run, Shared, Timer};
use crate::interrupt;
use crate::record::Recorder;

/// Tries between looks at the clock, when spinning and when yielding.
const TRIES_PER_LOOK: [u32; 2] = [8, 4];
/// How often one try looks for the message that a blocking call awaits, when nothing else is to be done.
const PERSISTENCE: u32 = 12;
/// Tries before a rank that shares its core gives way, if it awaits only ranks on other cores.
const GRACE: u32 = 32;
/// After this long a wait yields the core, in case the peer needs it.
const SPIN: Duration = Duration::from_micros(100);
/// How often a wait attends to the links that it does not await.
const HOUSEKEEPING: Duration = Duration::from_micros(200);
/// After this long a wait sleeps. Waking costs tens of microseconds, which is then a small part.
const AWAKE: Duration = Duration::from_millis(3);
/// The same for the progress thread, which takes its core from the application.
const AWAKE_IN_BACKGROUND: Duration = Duration::from_micros(200);
/// A yield that takes this long has gone to a task that does not yield back. A sleeper would have
/// been given the core as soon as its message came, so that many waits then sleep instead.
const SLICE: Duration = Duration::from_millis(2);
const SHY_WAITS: u32 = 64;
/// The longest sleep, which only bounds the damage of a lost wake-up.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

/// What a thread waits for.
pub(crate) trait Waiter {
    /// Tries once. The wait ends at [`Progress::Done`].
    fn attempt(&mut self, engine: &mut Engine) -> Progress;

    /// Fails if it is stuck for good, and returns when to look again. Zero asks for another attempt.
    fn check_deadline(&mut self, _core: &mut Core, _now: Instant) -> Duration {
        Duration::MAX
    }

    /// Fails the calls that only this thread can advance, since the wait has reached its deadline.
    fn time_out(&mut self, _core: &mut Core) {}

    /// The requests that it waits for.
    fn requests(&self, _engine: &Engine) -> Awaited {
        Awaited::default()
    }

    /// Whether the program goes on meanwhile, in other tasks.
    fn is_task(&self) -> bool {
        false
    }

    /// Ends the calls that only this thread can advance, since the wait is about to end.
    fn interrupt(&mut self, _core: &mut Core) {}

    /// Whether it takes every message off the links, and so must wake for any.
    fn sweeps(&self) -> bool {
        false
    }

    /// The calls that only this thread can advance.
    fn runs(&self) -> [Option<&Run>; 2] {
        [None; 2]
    }
}

/// How long a wait lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// Until it is done, or nothing that it awaits has moved for the timeout.
    Unlimited,
    /// Until it is done, on the progress thread.
    Background,
    /// At most about this long, and then nothing fails.
    Within(Duration),
}

impl Patience {
    /// See [`SPIN`]. A short wait yields in its second half, or it would never let the peer run.
    fn spin(self) -> Duration {
        if let Self::Within(limit) = self { SPIN.min(limit / 2) } else { SPIN }
    }
}

/// The threads that sleep on the links.
pub(super) struct Sleepers {
    asleep: Vec<Arc<Bell>>,
    spare: Vec<(Arc<Bell>, Vec<Node>, Box<Watch>)>,
    /// By node: how many sleeping steps await it.
    awaited: Vec<usize>,
    /// Whether everyone asleep has been rung.
    rung: bool,
    /// How many more times a wait sleeps where it would yield.
    shy: u32,
}

impl Shared {
    /// Drives the engine until `waiter` is done, and says whether it is.
    ///
    /// If not, the interrupt hook may have forked, so the caller must [check](Self::check_process) that
    /// before it uses the engine again.
    #[inline]
    pub fn wait(
        &self,
        engine: &mut MutexGuard<'_, Engine>,
        patience: Patience,
        waiter: &mut impl Waiter,
    ) -> bool {
        let caller = patience != Patience::Background;
        engine.background.enter(caller);
        let mut wait = Wait { shared: self, engine, waiter, caller, over: false };
        let done = self.drive(wait.engine, patience, wait.waiter);
        if !done && self.is_inherited() {
            return false;
        }
        wait.over = true;
        drop(wait);
        settle(engine);
        done
    }

    #[inline(always)]
    fn drive(
        &self,
        engine: &mut MutexGuard<'_, Engine>,
        patience: Patience,
        waiter: &mut impl Waiter,
    ) -> bool {
        let caller = patience != Patience::Background;
        let mut timer = None;
        let (mut tries, mut yielding) = (0, self.crowded || !caller);
        let (mut clock, mut grace): (Option<Clock>, _) = (None, GRACE);
        loop {
            settle(engine);
            let progress = waiter.attempt(engine);
            if progress == Progress::Done {
                break true;
            }
            let Engine { core, requests, sleepers, .. } = &mut **engine;
            if (!requests.is_empty() && requests.advance(core)) || progress == Progress::Moved {
                sleepers.ring();
                if patience == Patience::Unlimited {
                    (tries, yielding, clock) = (0, self.crowded, None);
                    MutexGuard::bump(engine);
                    // A call that moved has just found its links empty again.
                    grace = GRACE;
                    if yielding && progress == Progress::Moved && !self.stays(engine, waiter, &mut grace) {
                        engine.sleepers.give_way();
                    }
                    continue;
                }
                clock.iter_mut().for_each(|clock| clock.idle = None);
            }
            if yielding && self.stays(engine, waiter, &mut grace) {
                continue;
            }
            MutexGuard::bump(engine);
            tries += 1;
            let shy = yielding && engine.sleepers.shy > 0;
            if shy
                || tries >= TRIES_PER_LOOK[usize::from(yielding)]
                || patience == Patience::Within(Duration::ZERO)
            {
                tries = 0;
                let now = Instant::now();
                let clock = clock.get_or_insert_with(|| Clock::new(now, patience));
                if shy {
                    engine.sleepers.shy -= 1;
                    clock.idle = now.checked_sub(AWAKE);
                }
                match self.look(engine, patience, waiter, clock, &mut timer, now) {
                    Some(idle) => yielding = self.crowded || !caller || idle >= patience.spin(),
                    None => break !self.is_inherited() && waiter.attempt(engine) == Progress::Done,
                }
            }
            match yielding {
                true if shy => {}
                true => engine.sleepers.give_way(),
                false => std::hint::spin_loop(),
            }
        }
    }

    /// See [`PERSISTENCE`].
    #[inline]
    pub fn persistence(&self, engine: &Engine) -> u32 {
        if self.crowded || !engine.requests.is_empty() { 0 } else { PERSISTENCE }
    }

    /// Whether to try again before giving way: a task switch costs more than the message of a
    /// rank on another core takes.
    #[inline]
    fn stays(&self, engine: &mut Engine, waiter: &impl Waiter, grace: &mut u32) -> bool {
        let mut remote = false;
        for run in waiter.runs().into_iter().flatten().filter(|_| *grace > 0) {
            remote = run.machine.is_some() && !run.send_blocked();
            run.awaits(&mut engine.core, |node| remote &= self.elsewhere[node]);
            if !remote {
                break;
            }
        }
        *grace = if remote { *grace - 1 } else { 0 };
        remote
    }

    /// Does what is due at `now`. Returns how long nothing has moved, unless patience has run out.
    #[inline(never)]
    fn look(
        &self,
        engine: &mut MutexGuard<'_, Engine>,
        patience: Patience,
        waiter: &mut dyn Waiter,
        clock: &mut Clock,
        timer: &mut Option<Timer>,
        now: Instant,
    ) -> Option<Duration> {
        let idle = now - *clock.idle.get_or_insert(now);
        let (left, awake) = match patience {
            Patience::Unlimited => (Duration::MAX, AWAKE),
            Patience::Background => (Duration::MAX, AWAKE_IN_BACKGROUND),
            Patience::Within(_) => (clock.deadline.nap_at(now).unwrap_or_default(), AWAKE),
        };
        if now - clock.tidied < HOUSEKEEPING && idle < awake && !left.is_zero() {
            return Some(idle);
        }
        clock.tidied = now;
        let hook = interrupt::hook();
        if let Some(interrupted) = hook.filter(|_| now - clock.asked >= interrupt::PERIOD) {
            clock.asked = now;
            let ends = MutexGuard::unlocked(engine, interrupted);
            if self.is_inherited() {
                return None;
            } else if ends {
                waiter.interrupt(&mut engine.core);
                return None;
            }
        }
        let Engine { core, requests, sleepers, .. } = &mut **engine;
        let relieve = waiter.sweeps()
            || waiter.runs().into_iter().flatten().chain(requests.heads()).any(Run::send_blocked);
        let mut next = Duration::ZERO;
        if !core.closed {
            Recorder::tick(&mut core.endpoint.journal);
            core.transport.progress();
            core.endpoint.deliver(&mut *core.transport);
            if core.endpoint.sweep(&mut *core.transport, relieve) | core.endpoint.take_news() {
                sleepers.ring();
                clock.idle = None;
            }
            core.hear();
            next = waiter.check_deadline(core, now).min(requests.check_stalls(core, now));
            next = next.min(engine.supervise_tasks(now)).min(match patience {
                Patience::Unlimited => {
                    engine.supervise(timer.get_or_insert_with(|| Timer::new(now)), waiter, now)
                }
                Patience::Background => engine.serve_owed(now),
                Patience::Within(_) => engine.serve_poll(waiter, now).min(engine.serve_owed(now)),
            });
        }
        if left.is_zero() {
            return None;
        } else if idle >= awake && clock.idle.is_some() && !next.is_zero() {
            sleep(
                engine,
                waiter,
                relieve,
                next.min(left).min(hook.map_or(LONGEST_SLEEP, |_| interrupt::PERIOD)),
            );
        }
        Some(idle)
    }
}

/// Ends a wait, even one that a panic unwinds: its calls have a turn to finish, and may have lent buffers.
struct Wait<'a, 'b, W: Waiter> {
    shared: &'a Shared,
    engine: &'a mut MutexGuard<'b, Engine>,
    waiter: &'a mut W,
    caller: bool,
    over: bool,
}

impl<W: Waiter> Drop for Wait<'_, '_, W> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.over {
            if self.shared.is_inherited() {
                return;
            }
            self.waiter.interrupt(&mut self.engine.core);
        }
        self.engine.sleepers.ring();
        self.shared.leave(self.engine, self.caller);
    }
}

/// What a wait knows of time. Short waits never read the clock.
struct Clock {
    /// The end of its patience.
    deadline: Deadline,
    /// Since when nothing has moved.
    idle: Option<Instant>,
    /// The last housekeeping.
    tidied: Instant,
    /// When the program was last asked whether to go on.
    asked: Instant,
}

impl Clock {
    fn new(now: Instant, patience: Patience) -> Self {
        let limit = if let Patience::Within(limit) = patience { limit } else { Duration::MAX };
        Self { deadline: Deadline::starting(now, limit), idle: None, tidied: now, asked: now }
    }
}

/// Sleeps, without the lock, until a link or another thread has news for any sleeper.
fn sleep(engine: &mut MutexGuard<'_, Engine>, waiter: &mut dyn Waiter, relieve: bool, limit: Duration) {
    // Housekeeping may have taken input off a socket, where no sleep would see it.
    let own = waiter.attempt(engine);
    let Engine { core, requests, sleepers, .. } = &mut **engine;
    if requests.advance(core) || own != Progress::Stuck || core.endpoint.take_news() {
        return sleepers.ring();
    }
    let Some((bell, mut nodes, mut watch)) = sleepers.spare.pop().or_else(|| Sleepers::equip(0).ok()) else {
        return;
    };
    // A link that a call may not read further would end the sleep at once.
    requests.heads().for_each(|run| run.awaits(core, |node| nodes.push(node)));
    nodes.retain(|&node| !core.endpoint.is_clogged(node, true));
    waiter.runs().into_iter().flatten().for_each(|run| run.awaits(core, |node| nodes.push(node)));
    nodes.retain(|&node| !core.endpoint.is_clogged(node, false));
    nodes.iter().for_each(|&node| sleepers.awaited[node] += 1);
    watch.renew(limit);
    let Core { transport, endpoint, local, .. } = core;
    let reading = |node| node != *local && (sleepers.awaited[node] > 0 || endpoint.sweeps(node, relieve));
    transport.watch(&reading, &mut watch);
    watch.readable(&bell);
    sleepers.asleep.push(bell.clone());
    sleepers.rung = false;

    MutexGuard::unlocked(engine, || watch.sleep());

    let Engine { core, sleepers, .. } = &mut **engine;
    sleepers.asleep.retain(|other| !Arc::ptr_eq(other, &bell));
    nodes.drain(..).for_each(|node| sleepers.awaited[node] -= 1);
    if !bell.clear() {
        // The news may be another sleeper's, and be gone from the socket before it wakes.
        sleepers.ring();
    }
    sleepers.spare.push((bell, nodes, watch));
    if !core.closed {
        core.transport.progress();
    }
}

impl Sleepers {
    pub fn new(nodes: usize) -> std::io::Result<Self> {
        let spare = vec![Self::equip(nodes)?];
        Ok(Self { asleep: Vec::with_capacity(1), spare, awaited: vec![0; nodes], rung: true, shy: 0 })
    }

    /// What one thread needs to sleep.
    fn equip(nodes: usize) -> std::io::Result<(Arc<Bell>, Vec<Node>, Box<Watch>)> {
        Ok((Bell::new()?, Vec::with_capacity(2 * nodes), Box::new(Watch::new(Duration::ZERO))))
    }

    /// Yields the core, unless that has lately cost a whole time slice.
    fn give_way(&mut self) {
        if self.shy == 0 {
            let start = Instant::now();
            std::thread::yield_now();
            self.shy = if start.elapsed() > SLICE { SHY_WAITS } else { 0 };
        }
    }

    /// Wakes the other threads, since something that they wait for may have happened.
    #[inline]
    pub fn ring(&mut self) {
        if !std::mem::replace(&mut self.rung, true) {
            self.asleep.iter().for_each(|bell| bell.ring());
        }
    }
}

impl Engine {
    /// Tells sleeping threads that the program has written to a stream, or given up a communicator.
    pub fn announce(&mut self) {
        self.sleepers.ring();
    }
}
