//! Handshakes with one peer, until one succeeds (K3 to K5).

use std::time::{Duration, Instant};

use quinn_proto::{ConnectionError, Event, TransportErrorCode};

use super::strangers::Strangers;
use super::tls::keys_differ;
use super::wire::{Arrival, Session, Wire};
use crate::Watch;
use crate::route::patience;

/// A handshake that takes longer is begun afresh, since QUIC repeats itself ever more slowly. The time
/// grows from the first to the second, or ranks on an overloaded host would never finish one.
const ATTEMPT: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];

/// The most handshakes at once. A caller has one, but those that it gave up may still arrive.
const ATTEMPTS: usize = 8;

/// The most reads in one call.
const READS: usize = 64;

/// Other credentials are the peer's own, and no passer-by's, after this many handshakes and this long.
const DENIALS: u32 = 3;
const DENIED_FOR: Duration = Duration::from_secs(1);

/// The pause after a handshake that failed for any other reason than the peer's absence.
const PAUSE: Duration = Duration::from_millis(100);

const OTHER_CREDENTIALS: &str =
    "it has other credentials than this rank; give every rank a copy of the same credentials file";

pub(super) struct Meeting {
    pub wire: Wire,
    /// Why there is no link so far.
    pub outcome: String,
    dials: bool,
    /// How many times longer than in a small job a handshake may take, since each rank makes them all at once.
    spacing: u32,
    /// When to dial next.
    dial_at: Instant,
    attempts: Vec<Session>,
    /// How many handshakes have shown other credentials, and when the first did.
    denials: Option<(u32, Instant)>,
}

impl Meeting {
    /// A meeting in which this rank `dials`, or else waits for the peer to.
    pub fn new(wire: Wire, dials: bool, spacing: u32) -> Self {
        let silence = if dials { "it did not answer" } else { "it did not dial this rank" };
        let outcome = format!("{silence}; is it running, with transport quic?");
        Self { wire, outcome, dials, spacing, dial_at: Instant::now(), attempts: Vec::new(), denials: None }
    }

    /// Does what can be done after `waited`, and returns the connection once the peer has proved itself.
    pub fn advance(
        &mut self,
        waited: Duration,
        strangers: &mut Strangers,
    ) -> Result<Option<Session>, String> {
        let now = Instant::now();
        let mut failures = Vec::new();
        for _ in 0..READS {
            let Self { wire, attempts, dials, .. } = self;
            let read = wire.receive(now, |wire, arrival| match arrival {
                Arrival::Known(handle, event) => {
                    if let Some(attempt) = attempts.iter_mut().find(|attempt| attempt.handle == handle) {
                        attempt.connection.handle_event(event);
                    }
                }
                Arrival::Caller(caller) if *dials => wire.refuse(*caller),
                Arrival::Caller(caller) => match wire.accept(now, *caller) {
                    Ok(attempt) => attempts.extend(attempt),
                    Err(cause) => failures.push(cause),
                },
            });
            self.keep_newest(ATTEMPTS);
            if read.is_none() {
                break;
            }
        }
        if let Some(session) = self.review(now, &mut failures) {
            self.keep_newest(0);
            self.wire.trouble = None;
            return Ok(Some(session));
        }
        for cause in failures {
            self.failed(&cause, now, waited, strangers);
        }
        if self.verdict_at().is_some_and(|at| at <= now) {
            return Err(OTHER_CREDENTIALS.into());
        }
        if self.dials && self.dial_at <= now {
            self.keep_newest(0);
            let mut attempt = self.wire.dial(now).map_err(|error| error.to_string())?;
            self.wire.transmit(now, &mut attempt.connection);
            self.attempts.push(attempt);
            self.dial_at = now + waited.clamp(ATTEMPT[0], ATTEMPT[1]).max(ATTEMPT[0] * self.spacing);
        }
        if let Some(error) = self.wire.trouble.take() {
            self.dial_at = self.dial_at.min(now + 4 * patience(waited));
            if self.denials.is_none() {
                self.outcome = format!("{error}; is it running, with transport quic?");
            }
        }
        Ok(None)
    }

    pub fn watch(&mut self, watch: &mut Watch) {
        self.wire.watch(watch);
        if let Some(due) = self.next_timer() {
            watch.at_most(due.saturating_duration_since(Instant::now()));
        }
    }

    /// When [`advance`](Self::advance) has something to do even if nothing arrives.
    pub fn next_timer(&mut self) -> Option<Instant> {
        let own = [self.dials.then_some(self.dial_at), self.verdict_at()];
        let timers = self.attempts.iter_mut().map(|attempt| attempt.connection.poll_timeout());
        timers.chain(own).flatten().min()
    }

    /// Lets each handshake answer, and takes out those that are over.
    fn review(&mut self, now: Instant, failures: &mut Vec<ConnectionError>) -> Option<Session> {
        for index in (0..self.attempts.len()).rev() {
            let attempt = &mut self.attempts[index];
            let over = std::iter::from_fn(|| self.wire.event(attempt))
                .find(|event| matches!(event, Event::Connected | Event::ConnectionLost { .. }));
            if let Some(Event::Connected) = over {
                return Some(self.attempts.remove(index));
            }
            self.wire.transmit(now, &mut attempt.connection);
            if let Some(Event::ConnectionLost { reason }) = over {
                self.wire.forget(&self.attempts.remove(index));
                failures.push(reason);
            }
        }
        None
    }

    fn failed(&mut self, cause: &ConnectionError, now: Instant, waited: Duration, strangers: &mut Strangers) {
        self.dial_at = now + PAUSE;
        if keys_differ(cause) {
            self.denials.get_or_insert((0, now)).0 += 1;
            self.outcome = OTHER_CREDENTIALS.into();
            strangers
                .dropped
                .log(format_args!("a handshake with {}, which has other credentials", self.wire.peer));
        } else if matches!(cause, ConnectionError::ConnectionClosed(close)
            if close.error_code == TransportErrorCode::CONNECTION_REFUSED)
        {
            self.dial_at = now + 4 * patience(waited);
            self.outcome = "it refused the link; does another job hold its port?".into();
        } else {
            // The cause may quote the other end, which has proved nothing.
            let cause = cause.to_string().escape_debug().take(200).collect::<String>();
            strangers.dropped.log(format_args!("a handshake with {}: {cause}", self.wire.peer));
            self.outcome = format!("the handshake failed: {cause}");
        }
    }

    /// When the peer will be taken to have other credentials.
    fn verdict_at(&self) -> Option<Instant> {
        self.denials.filter(|&(count, _)| count >= DENIALS).map(|(_, first)| first + DENIED_FOR)
    }

    fn keep_newest(&mut self, count: usize) {
        let old = self.attempts.len().saturating_sub(count);
        self.attempts.drain(..old).for_each(|attempt| self.wire.forget(&attempt));
    }
}
