//! One rank. It takes an order from each line of standard input, and answers each with a line:
//! `done`, or an error's kind and message. A wrong result is a panic.

use std::io;
use std::process::ExitCode;
use std::time::Duration;

use accl_interop::intercept::Interceptor;
use accl_peer::cluster::{self, Cluster};
use accl_peer::{Call, Communicator, Function, Listener, Operation, Result, Untyped};
use accl_protocol::Node;
use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{Hint, LinkError, Links, Taken};

use crate::job::DONE;
use crate::random_calls::Soak;

/// Set in the environment of a rank.
pub const VARIABLE: &str = "ACCL_TEST_RANK";

pub fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(io::stderr).init();
    let cluster = Cluster::from_env().unwrap();
    let rank = cluster::rank_from_env(&cluster).unwrap();
    let listener = Some(accl_peer::listen(&cluster, rank).unwrap());
    let mut state = Rank { cluster, rank, listener, world: None, soak: None };
    println!("{DONE}");
    for line in io::stdin().lines() {
        // Like a program, it stops at its first error.
        match line.unwrap().split("; ").try_for_each(|order| state.obey(order)) {
            Ok(()) => println!("{DONE}"),
            Err(error) => println!("{error:?}"),
        }
    }
    ExitCode::SUCCESS
}

struct Rank {
    cluster: Cluster,
    rank: usize,
    listener: Option<Listener>,
    world: Option<Communicator>,
    soak: Option<Soak>,
}

impl Rank {
    fn obey(&mut self, order: &str) -> Result<()> {
        let words: Vec<_> = order.split(' ').collect();
        let number = |index: usize| words[index].parse::<usize>().unwrap();
        let world = || self.world.as_ref().unwrap();
        match words[0] {
            "connect" => self.world = Some(self.listener.take().unwrap().connect()?),
            "connect-and-send" => {
                let spoil = match words[1] {
                    "greetings" => |header| Header { kind: Kind::Hello, ..header },
                    _ => |header| Header { count: u32::MAX - 3, ..header },
                };
                let wrap = |inner| Spoiling { spoil }.wrap(inner);
                self.world = Some(self.listener.take().unwrap().connect_through(wrap)?);
            }
            "timeout" => world().set_timeout(Duration::from_millis(number(1) as u64)),
            "allreduce" => (0..number(2)).try_for_each(|round| allreduce(world(), number(1), round))?,
            "allreduce-until-it-fails" => {
                // It answers only once it has closed, so that the others see its links end.
                let world = self.world.take().unwrap();
                (0..).try_for_each(|round| allreduce(&world, number(1), round))?;
            }
            "call" => call(world(), &words[1..])?,
            "send" => (0..number(2)).try_for_each(|round| world().send(block(round), number(1), 0))?,
            "recv" => (0..number(2)).try_for_each(|round| {
                let mut values = vec![0; block(0).len()];
                world().recv(&mut values, number(1), 0).map(|_| assert!(values == block(round)))
            })?,
            "lives" => {
                self.listener = None;
                (0..number(1)).try_for_each(|life| self.live(life))?;
            }
            "soak" => self.soak.get_or_insert_with(|| Soak::new(world())).make_calls(number(1))?,
            "close" => self.world.take().unwrap().close()?,
            other => panic!("there is no order {other}"),
        }
        Ok(())
    }

    /// The root closes as soon as it has sent, and no rank waits for the others to be gone.
    fn live(&self, life: usize) -> Result<()> {
        let world = accl_peer::join(&self.cluster, self.rank)?;
        let (root, expected): (_, Vec<_>) =
            (life % world.size(), (life as i32..).take(1 + 50 * life).collect());
        let mut values = vec![0; expected.len()];
        if life.is_multiple_of(2) {
            values
                .iter_mut()
                .zip(&expected)
                .filter(|_| self.rank == root)
                .for_each(|(value, own)| *value = *own);
            world.bcast(&mut values, root)?;
        } else if self.rank == root {
            (0..world.size())
                .filter(|&other| other != root)
                .try_for_each(|other| world.send(&expected, other, 0))?;
            values.clone_from(&expected);
        } else {
            world.recv(&mut values, root, 0)?;
        }
        assert!(values == expected, "life {life} has wrong data");
        world.close()
    }
}

fn allreduce(world: &Communicator, count: usize, round: usize) -> Result<()> {
    let size = world.size();
    let mut values: Vec<_> = (0..count).map(|index| (index + round + world.rank()) as i32).collect();
    world.allreduce_in_place(&mut values, Function::Sum)?;
    let sums = (0..count).map(|index| ((index + round) * size + size * (size - 1) / 2) as i32);
    assert!(values.into_iter().eq(sums), "round {round} has wrong sums");
    Ok(())
}

/// Makes a call on zeros, given its op, count, type, root and function.
fn call(world: &Communicator, words: &[&str]) -> Result<()> {
    let dtype = words[2].parse().unwrap();
    let mut call = Call::new(words[0].parse().unwrap(), words[1].parse().unwrap(), dtype);
    (call.root, call.function) = (words[3].parse().unwrap(), words[4].parse().unwrap());
    let (reads, writes) = call.lengths(world.rank(), world.size());
    let [input, mut output] = [reads, writes].map(|len| vec![0; len * dtype.width()]);
    world.run(Operation::new(call, Untyped(dtype, &input), Untyped(dtype, &mut output)))
}

/// A mebibyte.
fn block(round: usize) -> Vec<i32> {
    (round as i32..).take(1 << 18).collect()
}

/// Makes a member break the protocol.
struct Spoiling {
    spoil: fn(Header) -> Header,
}

impl Interceptor for Spoiling {
    fn send(
        &mut self,
        links: &mut dyn Links,
        to: Node,
        header: &Header,
        payload: &[u8],
        hint: Hint,
    ) -> Result<Taken, LinkError> {
        links.send(to, &(self.spoil)(*header), payload, hint)
    }
}
