//! Waiting for any, some or all of several requests.

use std::time::Duration;

use accl_protocol::machine::Progress;

use crate::engine::{Engine, Patience, Waiter};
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
/// Of several that are over it is the one that ended first.
pub fn wait_any(requests: &[impl Pending]) -> Option<usize> {
    wait_for_one(requests);
    ended(requests).min().map(|(_, index)| index)
}

/// Blocks until one of `requests` is over, and returns the places of all that are.
pub fn wait_some(requests: &[impl Pending]) -> Vec<usize> {
    wait_for_one(requests);
    ended(requests).map(|(_, index)| index).collect()
}

/// Blocks until all of `requests` are over.
pub fn wait_all(requests: &[impl Pending]) {
    requests.chunks(1).for_each(wait_for_one);
}

/// When each request that is over ended, and its place.
fn ended(requests: &[impl Pending]) -> impl Iterator<Item = (u64, usize)> {
    requests.iter().enumerate().filter_map(|(index, request)| Some((request.watched()?.ended()?, index)))
}

fn wait_for_one(requests: &[impl Pending]) {
    let mut ranks = requests.iter().filter_map(Pending::watched).map(|watched| watched.shared);
    let Some(shared) = ranks.next() else { return };
    let patience = if ranks.all(|other| std::ptr::eq(other, shared)) {
        Patience::Unlimited
    } else {
        Patience::Within(TURN)
    };
    while ended(requests).next().is_none() {
        let over = shared.wait(&mut shared.engine.lock(), patience, &mut AnyOver(requests));
        if !over && patience == Patience::Unlimited {
            // It was interrupted.
            return;
        }
    }
}

struct AnyOver<'a, P>(&'a [P]);

impl<P: Pending> Waiter for AnyOver<'_, P> {
    fn attempt(&mut self, _: &mut Engine) -> Progress {
        if ended(self.0).next().is_some() { Progress::Done } else { Progress::Stuck }
    }
}
