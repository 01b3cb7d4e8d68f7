//! Every call, in every way of making it, against a plain reference.

use std::time::Duration;

use accl_peer::Function::{Max, Sum};
use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, Family, Request, TAG_ANY, f16, op};
use tokio::runtime::{Builder, Runtime};

use crate::rig::{Value, blank, cluster, each_setup, each_transport, input, max, run, same, sum};

#[test]
fn blocking_calls_on_three_ranks() {
    run(each_setup(3), |world| {
        every_call::<f32>(&world, &Way::Blocking, 1);
        every_call::<i64>(&world, &Way::Blocking, 129);
        every_call::<f64>(&world, &Way::Blocking, 40_001);
    });
}

#[test]
fn blocking_calls_on_two_ranks() {
    run(each_setup(2), |world| {
        every_call::<f16>(&world, &Way::Blocking, 7);
        every_call::<i32>(&world, &Way::Blocking, 300_007);
    });
}

#[test]
fn blocking_calls_on_five_ranks() {
    run(each_setup(5), |world| every_call::<f16>(&world, &Way::Blocking, 20_002));
}

#[test]
fn one_rank() {
    run(each_setup(1), |world| {
        every_call::<f32>(&world, &Way::Blocking, 100_000);
        every_call::<i32>(&world, &Way::Wait, 3);
    });
}

#[test]
fn count_zero() {
    run(each_setup(3), |world| {
        every_call::<f32>(&world, &Way::Blocking, 0);
        every_call::<f32>(&world, &Way::Wait, 0);
    });
}

#[test]
fn requests_that_are_waited_for() {
    run(each_setup(3), |world| every_call::<f32>(&world, &Way::Wait, 30_001));
}

#[test]
fn requests_that_are_tested() {
    run(each_transport(2), |world| {
        every_call::<i32>(&world, &Way::Test, 70_000);
        every_call::<i32>(&world, &Way::WaitFor, 70_001);
    });
}

#[test]
fn requests_on_a_current_thread_runtime() {
    run(each_transport(3).chain([cluster(3, TransportKind::Tcp, Family::Firmware)]), |world| {
        every_call::<f32>(&world, &Way::Await(Builder::new_current_thread().build().unwrap()), 20_000);
    });
}

#[test]
fn requests_on_a_multi_thread_runtime() {
    run(each_transport(2).chain([cluster(2, TransportKind::Shm, Family::Firmware)]), |world| {
        let runtime = Builder::new_multi_thread().worker_threads(2).build().unwrap();
        every_call::<i64>(&world, &Way::Await(runtime), 50_001);
    });
}

enum Way {
    Blocking,
    Wait,
    WaitFor,
    Test,
    Await(Runtime),
}

impl Way {
    fn finish<I: Send + 'static, O: Send + 'static>(&self, request: Request<I, O>) -> (I, O) {
        match self {
            Self::Test => {
                while !request.test() {
                    std::thread::yield_now();
                }
            }
            Self::WaitFor => while !request.wait_for(Duration::from_micros(100)) {},
            _ => {}
        }
        let finished = match self {
            Self::Await(runtime) => runtime.block_on(runtime.spawn(request)).unwrap(),
            _ => request.wait(),
        };
        finished.map(|finished| (finished.input, finished.output)).unwrap()
    }
}

/// Makes each call with blocks of `count` elements, from a root that depends on the count.
fn every_call<T: Value>(world: &Communicator, way: &Way, count: usize) {
    // Makes a call, checks that it left its inputs alone, and returns its output.
    macro_rules! call {
        ($name:ident($($input:ident),* $(=> $output:expr)?; $($argument:expr),*)) => {{
            $(let mut output: Vec<T> = $output;)?
            if let Way::Blocking = way {
                world.$name($(&$input[..],)* $(call!(@then $output, &mut output[..]),)? $($argument),*).unwrap();
                $(call!(@then $output, output))?
            } else {
                let operation = op::$name($($input.to_vec(),)* $(call!(@then $output, output),)? $($argument),*);
                let (inputs, output) = way.finish(world.start(operation));
                assert!(inputs == call!(@inputs $($input)*), "{} changed its input", stringify!($name));
                output
            }
        }};
        (@then $_:expr, $value:expr) => { $value };
        (@inputs $one:ident) => { $one };
        (@inputs $($input:ident)*) => { ($($input.to_vec()),*) };
    }

    let (rank, size) = (world.rank(), world.size());
    let (root, all) = (count % size, count * size);
    let (one, many) = (input::<T>(rank, count), input::<T>(rank, all));
    let own = rank * count..(rank + 1) * count;
    let at_root = |there: &[T], elsewhere: &[T]| if rank == root { there } else { elsewhere }.to_vec();
    let with_own_block = |mut buffer: Vec<T>, block: &[T]| {
        buffer[own.clone()].copy_from_slice(block);
        buffer
    };

    // Rank 0 sends first, and the message goes round the ring. One rank sends to itself.
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for sending in [rank == 0, rank != 0] {
        if sending {
            call!(send(one; next, 7));
        } else {
            same(&call!(recv(=> blank(count); previous, 7)), &input(previous, count));
        }
    }
    call!(send(many; rank, TAG_ANY));
    same(&call!(recv(=> blank(all); rank, TAG_ANY)), &many);

    call!(stream_put(one; next, 246));
    let mut streamed = blank::<T>(count);
    world.stream(246).read(&mut streamed).unwrap();
    same(&streamed, &input(previous, count));

    same(&call!(bcast(=> one.clone(); root)), &input(root, count));

    let scattered = &input::<T>(root, all)[own.clone()];
    same(&call!(scatter(many => blank(count); root)), scattered);
    same(&call!(scatter_in_place(=> at_root(&many, &blank(count)); root)), &at_root(&many, scattered));

    let gathered: Vec<T> = (0..size).flat_map(|rank| input(rank, count)).collect();
    let placed = with_own_block(blank(all), &one);
    same(&call!(gather(one => blank(all); root)), &at_root(&gathered, &blank(all)));
    same(&call!(gather_in_place(=> at_root(&placed, &one); root)), &at_root(&gathered, &one));
    same(&call!(allgather(one => blank(all);)), &gathered);
    same(&call!(allgather_in_place(=> placed;)), &gathered);

    let (sums, maxima) = (sum::<T>(0..size, all), max::<T>(size, all));
    same(&call!(reduce(one => blank(count); root, Sum)), &at_root(&sums[..count], &blank(count)));
    same(&call!(reduce_in_place(=> one.clone(); root, Max)), &at_root(&maxima[..count], &one));
    same(&call!(allreduce(one => blank(count); Max)), &maxima[..count]);
    same(&call!(allreduce_in_place(=> one.clone(); Sum)), &sums[..count]);
    same(&call!(reduce_scatter(many => blank(count); Sum)), &sums[own.clone()]);
    let reduced = with_own_block(many.clone(), &maxima[own.clone()]);
    same(&call!(reduce_scatter_in_place(=> many.clone(); Max)), &reduced);

    let swapped: Vec<T> = (0..size).flat_map(|rank| input::<T>(rank, all)[own.clone()].to_vec()).collect();
    same(&call!(alltoall(many => blank(all);)), &swapped);
    same(&call!(alltoall_in_place(=> many.clone();)), &swapped);

    let other = input::<T>(9, count);
    same(&call!(copy(one => blank(count);)), &one);
    same(&call!(combine(one, other => blank(count); Sum)), &sum([rank, 9], count));
    call!(nop(;));
    call!(barrier(;));
}
