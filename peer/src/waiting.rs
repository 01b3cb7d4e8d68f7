//! Waiting for any, some or all of several requests.

use std::ptr;
use std::time::{Duration, Instant};

use accl_protocol::machine::Progress;

use crate::engine::{Awaited, Engine, Patience, Shared, Timer, Waiter};
use crate::request::Watched;

/// How long one rank is driven before the others are looked at, if the requests are of several.
const TURN: Duration = Duration::from_millis(1);

/// A [`Request`](crate::Request) of any buffer types, a reference to one, or an `Option` of one.
///
/// The waits take nothing: `wait` on a request that is over returns at once. `None` is passed over,
/// so a list of `Option`s can keep its places as requests are taken out of it.
pub trait Pending {
    /// What the waits need to know of it.
    #[doc(hidden)]
    fn watched(&self) -> Option<Watched<'_>>;
}

impl<P: Pending> Pending for Option<P> {
    fn watched(&self) -> Option<Watched<'_>> {
        self.as_ref()?.watched()
    }
}

impl<P: Pending + ?Sized> Pending for &P {
    fn watched(&self) -> Option<Watched<'_>> {
        P::watched(self)
    }
}

/// Blocks until one of `requests` is over, and returns its place; `None` if there is no request.
///
/// Of several that are over it is the one that ended first. If none moves for the timeout, all fail.
pub fn wait_any(requests: &[impl Pending]) -> Option<usize> {
    wait_for(requests, Goal::Any);
    ended(requests).min().map(|(_, index)| index)
}

/// Blocks until one of `requests` is over, and returns the places of all that are.
pub fn wait_some(requests: &[impl Pending]) -> Vec<usize> {
    wait_for(requests, Goal::Any);
    ended(requests).map(|(_, index)| index).collect()
}

/// Blocks until all of `requests` are over. If none moves for the timeout, those that are left fail.
pub fn wait_all(requests: &[impl Pending]) {
    wait_for(requests, Goal::All);
}

/// When each request that is over ended, and its place.
fn ended(requests: &[impl Pending]) -> impl Iterator<Item = (u64, usize)> {
    requests.iter().enumerate().filter_map(|(index, request)| Some((request.watched()?.ended()?, index)))
}

fn wait_for(requests: &[impl Pending], goal: Goal) {
    // What a forked child has inherited is over.
    let ranks = requests.iter().filter_map(Pending::watched).map(|watched| watched.shared);
    let mut ranks = ranks.filter(|rank| !rank.is_inherited());
    let Some(first) = ranks.next() else { return };
    let mut waiter = Several { requests, goal, rank: first, over: 0 };
    if waiter.is_done() {
        return;
    } else if ranks.clone().all(|other| ptr::eq(other, first)) {
        first.wait(&mut first.engine.lock(), Patience::Unlimited, &mut waiter);
        return;
    }
    let mut timers = vec![(first, Timer::new(Instant::now()))];
    for rank in ranks {
        if !timers.iter().any(|(other, _)| ptr::eq(*other, rank)) {
            timers.push((rank, Timer::new(Instant::now())));
        }
    }
    loop {
        for (rank, timer) in &mut timers {
            waiter.rank = rank;
            let mut engine = rank.engine.lock();
            if rank.wait(&mut engine, Patience::Within(TURN), &mut waiter) || rank.is_inherited() {
                return;
            }
            engine.supervise(timer, &mut waiter, Instant::now());
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    Any,
    All,
}

struct Several<'a, P> {
    requests: &'a [P],
    goal: Goal,
    /// The rank that is being driven.
    rank: &'a Shared,
    /// How many requests at the start of the list are known to be over.
    over: usize,
}

impl<P: Pending> Several<'_, P> {
    fn is_done(&mut self) -> bool {
        if self.goal == Goal::Any {
            return ended(self.requests).next().is_some();
        }
        let is_over = |request: &&P| request.watched().is_none_or(|watched| watched.ended().is_some());
        self.over += self.requests[self.over..].iter().take_while(is_over).count();
        self.over == self.requests.len()
    }
}

impl<P: Pending> Waiter for Several<'_, P> {
    fn attempt(&mut self, _: &mut Engine) -> Progress {
        if self.is_done() { Progress::Done } else { Progress::Stuck }
    }

    fn requests(&self, _: &Engine) -> Awaited {
        let all = self.requests.iter().filter_map(Pending::watched);
        let own = all.filter(|watched| ptr::eq(watched.shared, self.rank));
        Awaited {
            open: own.clone().filter_map(|watched| watched.open()).collect(),
            lost: own.filter(|_| self.goal == Goal::All).find_map(|watched| watched.lost()),
        }
    }
}
