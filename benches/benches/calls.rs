//! What the library adds to a message: matching it among many, making the call as a request, and
//! its other features.
//!
//! `cargo bench -p accl-benches --bench calls` prints the three tables. Ranks talk through shared memory.

use std::time::Duration;

use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{ANY_SOURCE, Communicator, Function, Result, Streamed, op};
use rustix::time::{ClockId, clock_gettime};

const DEPTHS: [u32; 4] = [10, 1000, 10_000, 100_000];
/// The least number of messages in a sample of matching.
const MESSAGES: u32 = 10_000;
/// The calls in a sample of a way of calling. They are few, so that most samples are not interrupted.
const CALLS: u32 = 100;

/// The bytes at which features are timed. Nothing was tuned to them.
const SIZES: [usize; 3] = [100, 20_000, 3_000_000];

/// A clock, and how many samples a figure is the median of.
type Method = (ClockId, usize);
/// The processor time of all threads, the progress threads included.
const WORK: Method = (ClockId::ProcessCPUTime, 3);
const LATENCY: Method = (ClockId::Monotonic, 201);

fn main() -> Result<()> {
    let cluster = Cluster::local(2, TransportKind::Shm)?;
    let [first, second] = on_both([0, 1], |rank| accl_peer::join(&cluster, rank))?;
    matching(&first, &second)?;
    ways_of_calling([&first, &second])?;
    features([&first, &second])?;
    on_both([first, second], Communicator::close).map(drop)
}

/// One thread plays both ranks, so a figure is the work of a send and its receive, with no waiting.
fn matching(sender: &Communicator, receiver: &Communicator) -> Result<()> {
    println!(
        "{:<44}{}",
        "ns to send and receive, with this many",
        DEPTHS.map(|depth| format!("{depth:>9}")).concat()
    );
    let orders =
        [("by tag", 0, false), ("by tag in reverse", 0, true), ("any source in reverse", ANY_SOURCE, true)];
    for (queue, posted) in [("messages waiting", false), ("receives posted", true)] {
        for (order, source, reverse) in orders {
            print!("{:<44}", format!("{queue}, {order}"));
            for depth in DEPTHS {
                let taken = (0..depth).map(|index| if reverse { depth - 1 - index } else { index });
                let round = || match posted {
                    true => receives_first(sender, receiver, source, depth, taken.clone()),
                    false => messages_first(sender, receiver, source, depth, taken.clone()),
                };
                let rounds = MESSAGES.div_ceil(depth);
                print!("{:>9.0}", median(WORK, rounds * depth, || (0..rounds).try_for_each(|_| round()))?);
            }
            println!();
        }
    }
    Ok(())
}

fn messages_first(
    sender: &Communicator,
    receiver: &Communicator,
    source: usize,
    depth: u32,
    mut taken: impl Iterator<Item = u32>,
) -> Result<()> {
    for tag in 0..depth {
        sender.send([tag], 1, tag)?;
        // This takes the messages before it off the link, which would otherwise fill.
        if tag % 10 == 9 {
            receiver.probe(0, tag)?;
        }
    }
    taken.try_for_each(|tag| {
        let mut value = [u32::MAX];
        receiver.recv(&mut value, source, tag).map(|_| assert_eq!(value, [tag]))
    })
}

fn receives_first(
    sender: &Communicator,
    receiver: &Communicator,
    source: usize,
    depth: u32,
    mut taken: impl Iterator<Item = u32>,
) -> Result<()> {
    let mut posted =
        Vec::from_iter((0..depth).map(|tag| Some(receiver.start(op::recv([u32::MAX], source, tag)))));
    taken.try_for_each(|tag| {
        sender.send([tag], 1, tag)?;
        let request = posted[tag as usize].take().expect("each tag comes once");
        assert_eq!(request.wait()?.output, [tag]);
        Ok(())
    })
}

/// Each rank has a thread, and makes calls of 8 bytes.
fn ways_of_calling(ranks: [&Communicator; 2]) -> Result<()> {
    println!("\n{:<44}{:>9}{:>9}{:>9}", "ns for a call", "blocking", "request", "awaited");
    macro_rules! row {
        ($name:literal, |$world:ident, $turn:ident, $buffer:ident| $($case:pat => $operation:expr),*) => {
            let [[blocking, request, awaited], _] = on_both(ranks, |$world| {
                let runtime = tokio::runtime::Builder::new_current_thread().build()?;
                let turns = || (0..CALLS as usize).map(|turn| ($world.rank(), turn % 2));
                let blocking = median(LATENCY, CALLS, || {
                    let $buffer = &mut [0i64];
                    turns().try_for_each(|$turn| match $turn {
                        $($case => { let $buffer = &mut *$buffer; $world.run($operation) })*
                    })
                })?;
                let $buffer = [0i64];
                let request = median(LATENCY, CALLS, || {
                    turns().try_for_each(|$turn| match $turn {
                        $($case => Ok($world.start($operation).wait().map(drop)?),)*
                    })
                })?;
                let awaited = median(LATENCY, CALLS, || {
                    runtime.block_on(async {
                        for $turn in turns() {
                            match $turn {
                                $($case => $world.start($operation).await.map(drop)?,)*
                            }
                        }
                        Ok(())
                    })
                })?;
                Ok([blocking, request, awaited])
            })?;
            println!("{:<44}{blocking:>9.0}{request:>9.0}{awaited:>9.0}", $name);
        };
    }
    row!("send to itself, or its receive", |world, turn, buffer|
        (_, 0) => op::send(buffer, world.rank(), 0),
        _ => op::recv(buffer, world.rank(), 0));
    row!("ping-pong, one way", |world, turn, buffer|
        (0, 0) | (1, 1) => op::send(buffer, 1 - world.rank(), 0),
        _ => op::recv(buffer, 1 - world.rank(), 0));
    row!("allreduce", |world, turn, buffer| _ => op::allreduce_in_place(buffer, Function::Sum));
    Ok(())
}

/// In each row, each rank passes a buffer to the other and gets one back.
fn features(ranks: [&Communicator; 2]) -> Result<()> {
    type Buffers = (Vec<f32>, Vec<f32>);
    type Feature = fn(&Communicator, &tokio::runtime::Runtime, &mut Buffers) -> Result<()>;
    const SUM: Function = Function::Sum;
    let rows: [(&str, Feature); 9] = [
        ("allreduce", |comm, _, (input, output)| comm.allreduce(input, output, SUM)),
        ("allreduce, compressed", |comm, _, (input, output)| {
            comm.run(op::allreduce(input, output, SUM).compressed())
        }),
        ("allreduce, as a request", |comm, _, buffers| {
            let (input, output) = std::mem::take(buffers);
            Ok(comm
                .start(op::allreduce(input, output, SUM))
                .wait()
                .map(|done| *buffers = (done.input, done.output))?)
        }),
        ("allreduce, awaited", |comm, runtime, buffers| {
            let (input, output) = std::mem::take(buffers);
            let request = comm.start(op::allreduce(input, output, SUM));
            Ok(runtime.block_on(request).map(|done| *buffers = (done.input, done.output))?)
        }),
        ("allreduce on a new subset", |comm, _, (input, output)| {
            comm.subset(&[1, 0])?.allreduce(input, output, SUM)
        }),
        ("allreduce on a new split", |comm, _, (input, output)| {
            comm.split(Some(0), 0)?.expect("it gave a colour").allreduce(input, output, SUM)
        }),
        ("sendrecv", |comm, _, (input, output)| {
            comm.sendrecv(input, (1 - comm.rank(), 0), output, (1 - comm.rank(), 0)).map(drop)
        }),
        ("stream_put, and a read", |comm, _, (input, output)| {
            comm.stream_put(input, 1 - comm.rank(), 3)?;
            comm.stream(3).read(output).map(drop)
        }),
        ("sendrecv from a stream to a stream", |comm, _, (input, output)| {
            let (other, stream) = ((1 - comm.rank(), 0), || Streamed::<f32>::new(4, input.len()));
            comm.stream(4).write(input)?;
            comm.sendrecv(stream(), other, stream(), other)?;
            comm.stream(4).read(output).map(drop)
        }),
    ];
    println!("\n{:<44}{}", "us for this many bytes", SIZES.map(|bytes| format!("{bytes:>9}")).concat());
    for (name, feature) in rows {
        print!("{name:<44}");
        for bytes in SIZES {
            let [time, _] = on_both(ranks, |world| {
                let runtime = tokio::runtime::Builder::new_current_thread().build()?;
                let (mut buffers, calls) =
                    ((vec![1.0; bytes / 4], vec![0.0; bytes / 4]), CALLS.min(1 + (1 << 20) / bytes as u32));
                let time = median(LATENCY, calls, || {
                    (0..calls).try_for_each(|_| feature(world, &runtime, &mut buffers))
                });
                assert!(
                    buffers
                        .1
                        .iter()
                        .all(|&value| value == if name.starts_with("allreduce") { 2.0 } else { 1.0 })
                );
                time
            })?;
            print!("{:>9.1}", time / 1e3);
        }
        println!();
    }
    Ok(())
}

/// The nanoseconds that `batch` takes for each of its `items`.
fn median((clock, samples): Method, items: u32, mut batch: impl FnMut() -> Result<()>) -> Result<f64> {
    let now = || Duration::try_from(clock_gettime(clock)).expect("a clock is not negative");
    let sample = |_| {
        let start = now();
        batch().map(|()| now() - start)
    };
    let mut times = (0..samples).map(sample).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[samples / 2].as_secs_f64() * 1e9 / f64::from(items))
}

fn on_both<I: Send, T: Send>(
    [first, second]: [I; 2],
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<[T; 2]> {
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(second));
        Ok([work(first)?, other.join().expect("a rank panicked")?])
    })
}
