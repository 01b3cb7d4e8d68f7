//! Counts primes. A master hands ranges of numbers to team leads, first come, first served, and each
//! lead shares its range with its team.
//!
//! ```sh
//! cargo build --release --bin accl --example work_queue
//! target/release/accl run -n 7 -- target/release/examples/work_queue
//! ```

use std::error::Error;

use accl_peer::{ANY_SOURCE, Communicator, Function};

/// There are `PRIMES` primes below `LIMIT`.
const LIMIT: u64 = 1_000_000;
const PRIMES: u64 = 78_498;
const NUMBERS_PER_JOB: u64 = 25_000;
const TEAM_SIZE: usize = 3;

/// The master's rank in the world, and a lead's in its team.
const MASTER: usize = 0;
const LEAD: usize = 0;

/// A lead reports the primes of its last job, and gets the next. An empty job means that it may stop.
const REPORT: u32 = 1;
const JOB: u32 = 2;

/// Runs one rank.
pub fn main() -> Result<(), Box<dyn Error>> {
    let world = accl_peer::init()?;
    if world.size() < 2 {
        return Err("work_queue needs at least 2 ranks".into());
    }
    let colour = world.rank().checked_sub(1).map(|worker| (worker / TEAM_SIZE) as u32);
    match world.split(colour, 0)? {
        Some(team) => work(&world, &team)?,
        None => serve(&world)?,
    }
    Ok(world.close()?)
}

fn serve(world: &Communicator) -> Result<(), Box<dyn Error>> {
    let teams = (world.size() - 1).div_ceil(TEAM_SIZE);
    let (mut working, mut next, mut primes) = (teams, 0, 0);
    while working > 0 {
        let mut found = [0u64];
        let lead = world.recv(&mut found, ANY_SOURCE, REPORT)?.source;
        let end = LIMIT.min(next + NUMBERS_PER_JOB);
        world.send([next, end], lead, JOB)?;
        working -= usize::from(next == end);
        (next, primes) = (end, primes + found[0]);
    }
    if primes != PRIMES {
        return Err(format!("the teams found {primes} primes, but there are {PRIMES}").into());
    }
    println!("{primes} primes below {LIMIT}, which is correct; teams: {teams}");
    Ok(())
}

fn work(world: &Communicator, team: &Communicator) -> accl_peer::Result<()> {
    let (mut found, mut job) = ([0u64], [0u64; 2]);
    loop {
        if team.rank() == LEAD {
            world.sendrecv(found, (MASTER, REPORT), &mut job, (MASTER, JOB))?;
        }
        team.bcast(&mut job, LEAD)?;
        let [start, end] = job;
        if start == end {
            return Ok(());
        }
        let cut = |rank: usize| start + (end - start) * rank as u64 / team.size() as u64;
        let own = (cut(team.rank())..cut(team.rank() + 1)).filter(|&number| is_prime(number)).count();
        team.reduce([own as u64], &mut found, LEAD, Function::Sum)?;
    }
}

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
