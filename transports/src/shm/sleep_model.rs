//! Loom's check that no wake-up is lost when two threads of a rank sleep on one socket.
//!
//! The rings and the alarm are the real ones. The rest follows the engine's `sleep` step by step: either
//! thread may take the socket's byte, and must then ring the other's bell.

use loom::sync::atomic::AtomicU64;
use loom::sync::{Arc, Condvar, Mutex};

use super::ring::{Alarm, Ring};

/// What `poll` looks at.
#[derive(Default)]
struct Descriptors {
    socket: bool,
    /// By thread.
    bells: [bool; 2],
}

/// What the engine's lock guards.
#[derive(Default)]
struct Sleepers {
    /// By thread.
    asleep: [bool; 2],
    rung: bool,
}

struct Rank {
    /// Each thread awaits one.
    rings: [Ring<AtomicU64, 1>; 2],
    alarm: Alarm<AtomicU64>,
    engine: Mutex<Sleepers>,
    descriptors: Mutex<Descriptors>,
    readable: Condvar,
}

impl Rank {
    fn wait(&self, thread: usize) {
        let mut engine = self.engine.lock().unwrap();
        while self.rings[thread].peek(0).is_none() {
            self.alarm.arm();
            let has_work =
                (0..2).any(|at| (at == thread || engine.asleep[at]) && self.rings[at].peek(0).is_some());
            engine.asleep[thread] = true;
            engine.rung = false;
            drop(engine);
            if has_work {
                loom::thread::yield_now();
            } else {
                self.poll(thread);
            }
            engine = self.engine.lock().unwrap();
            engine.asleep[thread] = false;
            if !std::mem::take(&mut self.descriptors.lock().unwrap().bells[thread]) {
                self.ring_bells(&mut engine);
            }
            self.descriptors.lock().unwrap().socket = false;
        }
        self.ring_bells(&mut engine);
    }

    fn poll(&self, thread: usize) {
        let mut descriptors = self.descriptors.lock().unwrap();
        while !descriptors.socket && !descriptors.bells[thread] {
            descriptors = self.readable.wait(descriptors).unwrap();
        }
    }

    fn ring_bells(&self, sleepers: &mut Sleepers) {
        if !std::mem::replace(&mut sleepers.rung, true) {
            let mut descriptors = self.descriptors.lock().unwrap();
            for thread in 0..2 {
                descriptors.bells[thread] |= sleepers.asleep[thread];
            }
            self.readable.notify_all();
        }
    }

    /// What a neighbour's `send` and `flush` do.
    fn send(&self, thread: usize) {
        self.rings[thread].publish(0, &[0]);
        Alarm::<AtomicU64>::prepare();
        if self.alarm.disarm() {
            self.descriptors.lock().unwrap().socket = true;
            self.readable.notify_all();
        }
    }
}

/// The second message is sent only once the first has been received, so its wake-up cannot stand in for a
/// lost one. Loom fails on a deadlock.
#[test]
fn two_sleepers_on_one_socket_miss_no_message() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let rank = Arc::new(Rank {
            rings: [Ring::for_loom(), Ring::for_loom()],
            alarm: Alarm::for_loom(),
            engine: Mutex::default(),
            descriptors: Mutex::default(),
            readable: Condvar::new(),
        });
        let threads = [0, 1].map(|thread| {
            let rank = rank.clone();
            loom::thread::spawn(move || rank.wait(thread))
        });
        for (thread, handle) in threads.into_iter().enumerate() {
            rank.send(thread);
            handle.join().unwrap();
        }
    });
}
