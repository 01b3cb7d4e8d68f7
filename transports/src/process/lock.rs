//! A mutex that a forked child can go on using.
//!
//! `parking_lot` keeps every sleeping thread of a process in one table. In a child that table points into the stacks
//! of threads that are gone, so even a new mutex could hang there. This one keeps all its state in one word.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::futex::{self, Flags};

use super::fork::generation;

/// A mutex that passes straight to a thread that sleeps on it, and is never poisoned.
///
/// In a forked child, one that was held at the fork is free. What it guards may then be half changed.
pub type Mutex<T> = lock_api::Mutex<RawMutex, T>;

/// The guard of a [`Mutex`].
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawMutex, T>;

/// The states. All but the first have the process's generation above them.
const FREE: u32 = 0;
const LOCKED: u32 = 1;
/// Locked, and a thread may be asleep on it.
const CONTENDED: u32 = 2;
/// Kept for a thread that has been woken.
const HANDED_OVER: u32 = 3;

/// How often a thread gives way to the holder before it sleeps.
const YIELDS: u32 = 8;

/// The word behind a [`Mutex`].
pub struct RawMutex(AtomicU32);

// SAFETY: a thread gets the lock only by an acquiring exchange from a word that no thread of this process holds.
unsafe impl lock_api::RawMutex for RawMutex {
    const INIT: Self = Self(AtomicU32::new(FREE));
    type GuardMarker = lock_api::GuardNoSend;

    #[inline]
    fn lock(&self) {
        if !self.change(FREE, word(LOCKED)) {
            self.lock_slowly();
        }
    }

    fn try_lock(&self) -> bool {
        let seen = self.0.load(Relaxed);
        is_free(seen) && self.change(seen, word(LOCKED))
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.compare_exchange(word(LOCKED), FREE, Release, Relaxed).is_err() {
            self.hand_over();
        }
    }

    #[inline]
    fn is_locked(&self) -> bool {
        !is_free(self.0.load(Relaxed))
    }
}

// SAFETY: as above.
unsafe impl lock_api::RawMutexFair for RawMutex {
    unsafe fn unlock_fair(&self) {
        self.hand_over();
    }

    #[inline]
    unsafe fn bump(&self) {
        if self.0.load(Relaxed) & 3 == CONTENDED {
            self.hand_over();
            self.lock_slowly();
        }
    }
}

impl RawMutex {
    #[cold]
    fn lock_slowly(&self) {
        let (mut yields, mut woken) = (0, false);
        loop {
            let seen = self.0.load(Relaxed);
            if is_free(seen) || (woken && seen == word(HANDED_OVER)) {
                // A thread that was woken cannot tell whether others still sleep.
                if self.change(seen, word(if woken { CONTENDED } else { LOCKED })) {
                    return;
                }
            } else if seen != word(LOCKED) {
                woken |= futex::wait(&self.0, Flags::PRIVATE, seen, None).is_ok();
            } else if yields < YIELDS {
                yields += 1;
                std::thread::yield_now();
            } else {
                self.change(seen, word(CONTENDED));
            }
        }
    }

    #[cold]
    fn hand_over(&self) {
        self.0.store(word(HANDED_OVER), Release);
        if !self.wake_one() && self.0.compare_exchange(word(HANDED_OVER), FREE, Release, Relaxed).is_ok() {
            // A thread may have gone to sleep since the first try.
            self.wake_one();
        }
    }

    fn wake_one(&self) -> bool {
        futex::wake(&self.0, Flags::PRIVATE, 1).is_ok_and(|woken| woken > 0)
    }

    #[inline]
    fn change(&self, from: u32, to: u32) -> bool {
        self.0.compare_exchange(from, to, Acquire, Relaxed).is_ok()
    }
}

#[inline]
fn word(state: u32) -> u32 {
    generation() << 2 | state
}

#[inline]
fn is_free(seen: u32) -> bool {
    seen == FREE || seen >> 2 != generation()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_lock_and_bump_exclude_each_other_and_all_finish() {
        let count = Mutex::new(0);
        std::thread::scope(|scope| {
            for _ in 0..6 {
                scope.spawn(|| {
                    for round in 0..2000 {
                        let mut guard = count.lock();
                        MutexGuard::bump(&mut guard);
                        let before = std::hint::black_box(*guard);
                        if round % 50 == 0 {
                            std::thread::sleep(std::time::Duration::from_micros(100));
                        }
                        *guard = before + 1;
                    }
                });
            }
        });
        assert_eq!(count.into_inner(), 12_000);
    }

    #[test]
    fn a_holder_that_only_bumps_lets_another_thread_in() {
        let entered = Mutex::new(false);
        let mut guard = entered.lock();
        std::thread::scope(|scope| {
            scope.spawn(|| *entered.lock() = true);
            while !*guard {
                MutexGuard::bump(&mut guard);
            }
        });
    }
}
