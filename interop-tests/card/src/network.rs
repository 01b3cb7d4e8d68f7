//! Cards and one Linux host on a switch.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use accl_testbed::Host;
use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::frame::{BROADCAST, Frame};
use crate::{Build, Card};

const ETHERNET_HEADER: usize = 14;

/// The most frames that the switch reads from the host while the cards' programs wait.
const BATCH: usize = 32;

/// A network of its own, in which rank `i` has the address `192.0.2.(10 + i):(5500 + i)`.
///
/// One thread moves its frames, and sleeps while there are none and no card's timer runs.
pub struct Network {
    /// The host of all CPU ranks.
    pub host: Host,
    /// The address of each rank.
    pub ranks: Vec<SocketAddrV4>,
    /// The bitstream of all cards.
    pub build: Build,
    switch: Arc<Switch>,
    thread: Option<JoinHandle<()>>,
}

struct Switch {
    tap: File,
    mtu: usize,
    epoch: Instant,
    /// Wakes the thread.
    event: OwnedFd,
    state: Mutex<State>,
    changed: Condvar,
}

type Filter = Box<dyn FnMut(&Frame) -> bool + Send>;

#[derive(Default)]
struct State {
    /// By rank. One that has not been reset yet is not on the network.
    cards: BTreeMap<usize, Card>,
    observers: BTreeMap<usize, Box<dyn Fn() + Send>>,
    loses: Option<Filter>,
    /// When the thread will wake by itself.
    alarm: Option<Duration>,
    stopped: bool,
}

impl Network {
    /// A network with a card for each `f` in `seats`, and a CPU rank for each other letter.
    pub fn new(build: Build, seats: &str, mtu: usize) -> Self {
        let address = |rank| SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 10 + rank), 5500 + u16::from(rank));
        let ranks = Vec::from_iter((0..seats.len() as u8).map(address));
        let cpus = ranks.iter().zip(seats.chars()).filter(|&(_, seat)| seat != 'f');
        let (host, tap) = Host::with_tap(&Vec::from_iter(cpus.map(|(address, _)| *address.ip())), mtu);
        let switch = Arc::new(Switch {
            tap,
            mtu,
            epoch: Instant::now(),
            event: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .expect("cannot make an eventfd"),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let shared = switch.clone();
        Self { host, ranks, build, switch, thread: Some(thread::spawn(move || shared.serve())) }
    }

    /// Loads the bitstream of `rank`. A card that was there forgets everything, and tells nobody (N5).
    pub fn reset(&self, rank: usize) {
        self.switch.state.lock().cards.insert(rank, Card::new(self.build, &self.ranks, rank));
    }

    /// Does something to the card of `rank`.
    pub fn with<T>(&self, rank: usize, work: impl FnOnce(&mut Card) -> T) -> T {
        self.switch.operate(&mut self.switch.state.lock(), rank, work)
    }

    /// Tries `attempt` on the card of `rank` whenever frames have moved, until it succeeds or `limit` has passed.
    pub fn wait<T>(
        &self,
        rank: usize,
        limit: Duration,
        mut attempt: impl FnMut(&mut Card) -> Option<T>,
    ) -> Option<T> {
        let deadline = Instant::now() + limit;
        let mut state = self.switch.state.lock();
        loop {
            let result = self.switch.operate(&mut state, rank, &mut attempt);
            if result.is_some() || Instant::now() >= deadline {
                return result;
            }
            self.switch.changed.wait_until(&mut state, deadline);
        }
    }

    /// Calls `observer` whenever frames have moved, in place of the last one that `rank` gave.
    pub fn observe(&self, rank: usize, observer: impl Fn() + Send + 'static) {
        self.switch.state.lock().observers.insert(rank, Box::new(observer));
    }

    /// From now on shows `filter` each frame, and loses those for which it is true.
    pub fn lose(&self, filter: impl FnMut(&Frame) -> bool + Send + 'static) {
        self.switch.state.lock().loses = Some(Box::new(filter));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.switch.state.lock().stopped = true;
        self.switch.wake();
        let ended = self.thread.take().map(JoinHandle::join);
        assert!(matches!(ended, Some(Ok(()))) || thread::panicking(), "the card model failed");
    }
}

impl Switch {
    fn serve(&self) {
        let mut bytes = vec![0; self.mtu + ETHERNET_HEADER];
        loop {
            let mut state = self.state.lock();
            if state.stopped {
                return;
            }
            let now = self.epoch.elapsed();
            state.cards.values_mut().for_each(|card| card.advance(now));
            for _ in 0..BATCH {
                let Ok(len) = (&self.tap).read(&mut bytes) else { break };
                if let Some(frame) = Frame::parse(&bytes[..len]) {
                    self.forward(&mut state, None, &frame);
                }
            }
            self.flush(&mut state);
            state.alarm = state.deadline();
            let sleep = state.alarm.map(|alarm| alarm.saturating_sub(self.epoch.elapsed()));
            drop(state);

            let sleep = sleep.map(|sleep| Timespec::try_from(sleep).expect("a card's timers are short"));
            let mut sources =
                [PollFd::new(&self.tap, PollFlags::IN), PollFd::new(&self.event, PollFlags::IN)];
            // A signal ends the sleep early, and an eventfd that has not been written cannot be read.
            let _ = poll(&mut sources, sleep.as_ref());
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
    }

    fn operate<T>(&self, state: &mut State, rank: usize, work: impl FnOnce(&mut Card) -> T) -> T {
        let now = self.epoch.elapsed();
        state.cards.values_mut().for_each(|card| card.advance(now));
        let result = work(state.cards.get_mut(&rank).expect("the card has not been reset"));
        let is_sooner = |deadline| state.alarm.is_none_or(|alarm| deadline < alarm);
        // The thread sends what there is to send, so that whoever waits is told.
        if state.cards.values().any(Card::has_frames) || state.deadline().is_some_and(is_sooner) {
            self.wake();
        }
        result
    }

    /// Moves the cards' frames until they have no more.
    fn flush(&self, state: &mut State) {
        while let Some((rank, frame)) =
            state.cards.iter_mut().find_map(|(&rank, card)| Some((rank, card.poll_transmit()?)))
        {
            self.forward(state, Some(rank), &frame);
        }
        self.changed.notify_all();
        state.observers.values().for_each(|observer| observer());
    }

    /// Delivers a frame from the card of `sender`, or else from the host.
    fn forward(&self, state: &mut State, sender: Option<usize>, frame: &Frame) {
        if state.loses.as_mut().is_some_and(|loses| loses(frame)) {
            return;
        }
        let mut is_for_host = sender.is_some();
        for (&rank, card) in &mut state.cards {
            if frame.destination == card.mac() {
                is_for_host = false;
                card.receive(frame);
            } else if frame.destination == BROADCAST && sender != Some(rank) {
                card.receive(frame);
            }
        }
        if is_for_host {
            let bytes = frame.to_bytes();
            if bytes.len() <= self.mtu + ETHERNET_HEADER {
                (&self.tap).write_all(&bytes).expect("cannot write to the TAP device");
            }
        }
    }

    fn wake(&self) {
        rustix::io::write(&self.event, &1u64.to_ne_bytes()).expect("cannot write to an eventfd");
    }
}

impl State {
    fn deadline(&self) -> Option<Duration> {
        self.cards.values().filter_map(Card::deadline).min()
    }
}
