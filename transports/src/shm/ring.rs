//! A ring of slots from one process to another, and the flag by which a sleeper gets woken.
//!
//! A slot's first word carries its number, so a small message costs the receiver one cache miss.
//! The code is generic over its atomics so that loom can check it.

use std::sync::atomic::{self, AtomicU64, Ordering};

/// Words in a slot. The first half is one cache line, and the second is seldom used.
pub const WORDS: usize = 16;

/// The bits of a slot's first word that hold its number.
pub const NUMBER_BITS: u32 = 16;

/// A 64-bit atomic.
pub trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
}

macro_rules! word {
    ($atomic:ty, $fence:path) => {
        impl Word for $atomic {
            #[inline]
            fn load(&self, order: Ordering) -> u64 {
                self.load(order)
            }
            #[inline]
            fn store(&self, value: u64, order: Ordering) {
                self.store(value, order);
            }
            #[inline]
            fn swap(&self, value: u64, order: Ordering) -> u64 {
                self.swap(value, order)
            }
            #[inline]
            fn fence(order: Ordering) {
                $fence(order);
            }
        }
    };
}

word!(AtomicU64, atomic::fence);

/// Keeps a value away from its neighbours, which a CPU fetches in pairs of cache lines.
#[repr(C, align(128))]
pub struct Apart<T>(T);

/// One direction between two ranks. All zeros is an empty ring.
///
/// Slots are numbered from 0. Each side keeps its own count, and only the sender publishes.
#[repr(C)]
pub struct Ring<W, const SLOTS: usize> {
    /// How many slots the receiver is finished with.
    released: Apart<W>,
    /// What seldom changes.
    ends: Apart<Ends<W>>,
    slots: [Apart<[W; WORDS]>; SLOTS],
}

#[repr(C)]
struct Ends<W> {
    /// The sender has taken back what it lent in this many slots, from the first.
    recalled: W,
    /// How many slots had been published when the receiver closed.
    arrived: W,
}

impl<W: Word, const SLOTS: usize> Ring<W, SLOTS> {
    /// Fills slot `number`, which must be less than [`released`](Self::released) plus `SLOTS`, and
    /// with it hands over everything written before. The low bits of the first word must be zero.
    #[inline]
    pub fn publish(&self, number: u64, words: &[u64]) {
        let slot = &self.slots[number as usize % SLOTS].0;
        slot.iter().zip(words).skip(1).for_each(|(word, value)| word.store(*value, Ordering::Relaxed));
        slot[0].store(words[0] | mark(number), Ordering::Release);
    }

    /// Reads the words of slot `number`, once it has been published.
    #[inline]
    pub fn peek(&self, number: u64) -> Option<impl Fn(usize) -> u64> {
        let slot = &self.slots[number as usize % SLOTS].0;
        let published = slot[0].load(Ordering::Acquire) as u16 == mark(number) as u16;
        published.then_some(|index: usize| slot[index].load(Ordering::Relaxed))
    }

    /// Gives back the first `count` slots, and the memory that they point to.
    #[inline]
    pub fn release(&self, count: u64) {
        self.released.0.store(count, Ordering::Release);
    }

    #[inline]
    pub fn released(&self) -> u64 {
        self.released.0.load(Ordering::Acquire)
    }

    /// Takes back what was lent in the first `count` slots.
    pub fn recall(&self, count: u64) {
        self.ends.0.recalled.store(count, Ordering::Relaxed);
        W::fence(Ordering::SeqCst);
    }

    /// Whether the receiver must discard what it has read of the loan in slot `number`.
    #[inline]
    pub fn is_recalled(&self, number: u64) -> bool {
        W::fence(Ordering::Acquire);
        number < self.ends.0.recalled.load(Ordering::Relaxed)
    }

    /// Says that the receiver is closing, and that `count` slots came in time for it.
    pub fn close(&self, count: u64) {
        self.ends.0.arrived.store(count, Ordering::Release);
    }

    /// What [`close`](Self::close) has said, or else 0.
    pub fn arrived(&self) -> u64 {
        self.ends.0.arrived.load(Ordering::Acquire)
    }
}

/// Whether a rank may be asleep. Of a rank that arms it and then looks at its rings, and a peer that
/// changes a ring and then disarms it, at least one sees the other.
#[repr(C)]
pub struct Alarm<W>(Apart<W>);

impl<W: Word> Alarm<W> {
    pub fn arm(&self) {
        self.0.0.store(1, Ordering::Relaxed);
        W::fence(Ordering::SeqCst);
    }

    /// Orders this thread's changes to rings before the [`disarm`](Self::disarm)s that follow.
    #[inline]
    pub fn prepare() {
        W::fence(Ordering::SeqCst);
    }

    /// Says whether the caller must wake the rank.
    #[inline]
    pub fn disarm(&self) -> bool {
        self.0.0.load(Ordering::Relaxed) != 0 && self.0.0.swap(0, Ordering::Relaxed) != 0
    }
}

#[inline]
fn mark(number: u64) -> u64 {
    (number + 1) & ((1 << NUMBER_BITS) - 1)
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::atomic::AtomicU64;
    use loom::sync::{Arc, Condvar, Mutex};

    use super::*;

    word!(AtomicU64, loom::sync::atomic::fence);

    /// One side's alarm, and its socket: a count of bytes that no wake-up is lost from.
    struct Sleeper(Alarm<AtomicU64>, Mutex<usize>, Condvar);

    impl Sleeper {
        fn new() -> Self {
            Self(Alarm::for_loom(), Mutex::new(0), Condvar::new())
        }

        fn sleep_until(&self, ready: impl Fn() -> bool) {
            while !ready() {
                self.0.arm();
                if !ready() {
                    let mut bytes = self.1.lock().unwrap();
                    while std::mem::take(&mut *bytes) == 0 {
                        bytes = self.2.wait(bytes).unwrap();
                    }
                }
            }
        }

        fn wake(&self) {
            Alarm::<AtomicU64>::prepare();
            if self.0.disarm() {
                *self.1.lock().unwrap() += 1;
                self.2.notify_one();
            }
        }
    }

    impl<const SLOTS: usize> Ring<AtomicU64, SLOTS> {
        pub fn for_loom() -> Self {
            let word = || AtomicU64::new(0);
            let slots = std::array::from_fn(|_| Apart(std::array::from_fn(|_| word())));
            Self { released: Apart(word()), ends: Apart(Ends { recalled: word(), arrived: word() }), slots }
        }
    }

    impl Alarm<AtomicU64> {
        pub fn for_loom() -> Self {
            Self(Apart(AtomicU64::new(0)))
        }
    }

    /// Loom fails on a deadlock, which is a lost wake-up, and on a race for the payload's cell.
    fn pass_messages<const SLOTS: usize>() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(2);
        model.check(|| {
            let payloads: [_; SLOTS] = std::array::from_fn(|_| UnsafeCell::new(()));
            let shared = Arc::new((Ring::<_, SLOTS>::for_loom(), payloads, Sleeper::new(), Sleeper::new()));
            let theirs = shared.clone();
            let messages = 0..SLOTS as u64 + 1;
            let sent = messages.clone();
            let thread = loom::thread::spawn(move || {
                let (ring, payloads, sender, receiver) = &*theirs;
                for number in sent {
                    sender.sleep_until(|| number < ring.released() + SLOTS as u64);
                    payloads[number as usize % SLOTS].with_mut(|_| ());
                    ring.publish(number, &[0, number + 100]);
                    receiver.wake();
                }
            });
            let (ring, payloads, sender, receiver) = &*shared;
            for number in messages {
                receiver.sleep_until(|| ring.peek(number).is_some());
                assert_eq!(ring.peek(number).unwrap()(1), number + 100);
                payloads[number as usize % SLOTS].with(|_| ());
                ring.release(number + 1);
                sender.wake();
            }
            thread.join().unwrap();
        });
    }

    #[test]
    fn no_message_or_wake_up_is_lost() {
        pass_messages::<1>();
        pass_messages::<2>();
    }

    #[test]
    fn a_reader_of_changed_memory_sees_the_recall() {
        loom::model(|| {
            let shared = Arc::new((Ring::<_, 1>::for_loom(), AtomicU64::new(0)));
            let theirs = shared.clone();
            let thread = loom::thread::spawn(move || {
                theirs.0.recall(1);
                theirs.1.store(1, Ordering::Relaxed);
            });
            let changed = shared.1.load(Ordering::Relaxed) == 1;
            assert!(shared.0.is_recalled(0) || !changed);
            thread.join().unwrap();
        });
    }
}
