//! One CPU rank and some cards, and the data that they exchange.

use std::panic::resume_unwind;
use std::thread;
use std::time::Duration;

use accl_card::{Build, CardHost, Network, SessionTable};
use accl_peer::Communicator;
use accl_peer::cluster::{Cluster, RankKind};
use accl_protocol::header::TAG_ANY;

/// The deadline of each wait, on both sides. A healthy run on a busy machine stays far below it.
pub const TIMEOUT: Duration = Duration::from_secs(20);

/// For tests in which every card is initialized before the CPU rank starts.
pub const SHORT_SETTLE: &str = "settle = '10ms'\n";

/// A network, and the cluster file of its ranks.
pub struct Job {
    pub network: Network,
    pub cluster: Cluster,
}

impl Job {
    /// A card for each `f` in `seats`, and a CPU rank for each `c`. All but `settings` are the defaults.
    pub fn new(build: Build, seats: &str, settings: &str) -> Self {
        let network = Network::new(build, seats, 9000);
        let transport = if build == Build::Udp { "udp" } else { "tcp" };
        let mut text = format!("transport = '{transport}'\ntimeout = '{TIMEOUT:?}'\n{settings}\n");
        for (seat, address) in seats.chars().zip(&network.ranks) {
            let kind = if seat == 'f' { "fpga" } else { "cpu" };
            text += &format!("[[rank]]\nkind = '{kind}'\naddress = '{address}'\n");
        }
        Self { network, cluster: Cluster::parse(&text).unwrap() }
    }

    /// The ranks of one kind.
    pub fn ranks(&self, kind: RankKind) -> Vec<usize> {
        (0..self.cluster.ranks.len()).filter(|&rank| self.cluster.ranks[rank].kind == kind).collect()
    }

    /// Resets a card and opens its ports.
    pub fn boot(&self, rank: usize) -> CardHost<'_> {
        CardHost::boot(&self.network, rank, TIMEOUT)
    }

    pub fn initialize(&self, card: &mut CardHost<'_>) {
        card.initialize(self.cluster.firmware.rx_buffer_count, self.cluster.firmware.rx_buffer_size);
    }

    /// Every card, reset and initialized, so that it can lose nothing whenever the CPU rank starts.
    pub fn ready_cards(&self) -> Vec<CardHost<'_>> {
        let mut cards = Vec::from_iter(self.ranks(RankKind::Fpga).into_iter().map(|rank| self.boot(rank)));
        cards.iter_mut().for_each(|card| self.initialize(card));
        cards
    }

    /// Has the CPU rank listen, and then connect and run `cpu` while `cards` runs.
    pub fn run<A: Send, B>(
        &self,
        cpu: impl FnOnce(Communicator) -> accl_peer::Result<A> + Send,
        cards: impl FnOnce() -> Result<B, String>,
    ) -> (Result<A, String>, Result<B, String>) {
        let host = &self.network.host;
        let listener = host
            .enter_unprivileged(|| accl_peer::listen(&self.cluster, self.ranks(RankKind::Cpu)[0]))
            .unwrap();
        thread::scope(|scope| {
            let cpu = scope.spawn(|| {
                host.enter_unprivileged(|| cpu(listener.connect()?)).map_err(|error| error.to_string())
            });
            let cards = cards();
            (cpu.join().unwrap_or_else(|panic| resume_unwind(panic)), cards)
        })
    }

    /// Like [`run`](Self::run), where neither side may fail.
    #[track_caller]
    pub fn succeed(
        &self,
        cpu: impl FnOnce(Communicator) -> accl_peer::Result<()> + Send,
        cards: impl FnOnce() -> Result<(), String>,
    ) {
        let (cpu, cards) = self.run(cpu, cards);
        assert!(cpu.is_ok() && cards.is_ok(), "the cards: {cards:?}\nthe CPU rank: {cpu:?}");
    }
}

/// Connects each card, with the true session numbers.
pub fn connect(cards: &mut [CardHost<'_>]) -> Result<(), String> {
    cards.iter_mut().try_for_each(|card| card.connect(SessionTable::True))
}

/// Seeded buffers of elements, each for one send.
pub struct Data(pub Vec<Vec<i32>>);

impl Data {
    /// A buffer of each of these numbers of elements.
    pub fn new(seed: u64, counts: impl IntoIterator<Item = usize>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        Self(counts.into_iter().map(|count| (0..count).map(|_| rng.i32(..)).collect()).collect())
    }

    /// `sends` buffers of `count` elements.
    pub fn even(seed: u64, sends: usize, count: usize) -> Self {
        Self::new(seed, vec![count; sends])
    }

    pub fn send(&self, world: &Communicator, to: usize) -> accl_peer::Result<()> {
        self.0.iter().try_for_each(|buffer| world.send(&buffer[..], to, TAG_ANY))
    }

    pub fn expect(&self, world: &Communicator, from: usize) -> accl_peer::Result<()> {
        for (index, expected) in self.0.iter().enumerate() {
            let mut buffer = vec![0; expected.len()];
            world.recv(&mut buffer[..], from, TAG_ANY)?;
            assert!(buffer == *expected, "rank {}: buffer {index} is wrong", world.rank());
        }
        Ok(())
    }

    pub fn send_from_card(&self, card: &mut CardHost<'_>, to: usize) -> Result<(), String> {
        self.0.iter().try_for_each(|buffer| card.send(to, &bytes(buffer)))
    }

    pub fn expect_on_card(&self, card: &mut CardHost<'_>, from: usize) -> Result<(), String> {
        for (index, expected) in self.0.iter().map(|buffer| bytes(buffer)).enumerate() {
            if card.recv(from, expected.len())? != expected {
                return Err(format!("card {}: buffer {index} is wrong", card.rank));
            }
        }
        Ok(())
    }

    /// The CPU rank's part in an echo: it sends first.
    pub fn ping(&self, world: &Communicator, card: usize) -> accl_peer::Result<()> {
        self.send(world, card)?;
        self.expect(world, card)
    }

    /// The card's part in an echo.
    pub fn pong(&self, card: &mut CardHost<'_>, cpu: usize) -> Result<(), String> {
        self.expect_on_card(card, cpu)?;
        self.send_from_card(card, cpu)
    }
}

fn bytes(elements: &[i32]) -> Vec<u8> {
    elements.iter().flat_map(|element| element.to_le_bytes()).collect()
}
