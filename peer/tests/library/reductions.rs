//! Scans, the types and functions that the firmware lacks, and the caller's own reductions.

use std::fmt::Debug;

use accl_peer::ErrorKind::{Invalid, System};
use accl_peer::Function::{Max, Min, Ordered, Product, Sum};
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Communicator, Element, Family, Reduction, bf16, op};

use crate::rig::*;

#[test]
fn every_function_on_every_type() {
    run([Family::Tuned, Family::Firmware].map(|family| cluster(3, TransportKind::Shm, family)), |world| {
        macro_rules! integers {
            ($($type:ty),*) => {$(
                let value = |bits: u64| bits as $type;
                every_call(&world, 37, &Sum.into(), <$type>::wrapping_add, value);
                every_call(&world, 37, &Product.into(), <$type>::wrapping_mul, value);
                every_call(&world, 37, &Min.into(), <$type>::min, value);
                every_call(&world, 37, &Max.into(), <$type>::max, value);
            )*};
        }
        integers!(i8, u8, u32, u64, i32);
        let value = |bits: u64| bf16::from_f32((bits % 11) as f32 - 5.0);
        every_call(&world, 37, &Sum.into(), |a, b| a + b, value);
        every_call(&world, 37, &Product.into(), |a, b| a * b, value);
        every_call(&world, 37, &Min.into(), bf16::min, value);
        every_call(&world, 37, &Min.into(), f64::min, |bits| bits as i64 as f64);
    });
}

#[test]
fn a_commutative_function_of_the_callers_own() {
    let xor = |a: u32, b: u32| a ^ b;
    run(clusters(), |world| {
        for count in [0, 1, 20_001] {
            every_call(&world, count, &Reduction::commutative(xor), xor, |bits| bits as u32);
        }
    });
}

#[test]
fn an_ordered_function_is_applied_in_rank_order() {
    // An element is the map x -> high * x + low. Composing them is associative, and not commutative.
    let then = |f: u64, g: u64| {
        let [high, low] = [f >> 32, f & 0xffff_ffff].map(|half| half * (g >> 32));
        high << 32 | u64::from((low as u32).wrapping_add(g as u32))
    };
    run(clusters(), |world| {
        for count in [1, 500, 40_001] {
            every_call(&world, count, &Reduction::ordered(then), then, |bits| bits | 1 << 32);
        }
    });
}

#[test]
fn a_function_that_panics_fails_its_call_only() {
    let broken = Reduction::commutative(|_: i32, _| panic!("on purpose"));
    run([cluster(2, TransportKind::Shm, Family::Tuned)], |world| {
        let [blocking, request] = [(); 2].map(|()| world.duplicate().unwrap());
        let outcomes = [
            blocking.reduce([1], &mut [0], 0, &broken),
            request.start(op::reduce([1], [0], 0, &broken)).wait().map(drop).map_err(Into::into),
        ];
        for outcome in outcomes.into_iter().filter(|_| world.rank() == 0) {
            fails(outcome, System, &["rank 0", "its reduction function panicked"]);
        }
        assert_eq!(call!(world, false, allreduce([1] => [0], Sum)), [2]);
    });
}

#[test]
fn a_function_that_is_missing_or_of_another_type_is_invalid() {
    run([cluster(1, TransportKind::Shm, Family::Tuned)], |world| {
        let floats = Reduction::ordered(|a: f32, _| a);
        fails(world.scan([1], &mut [0], Ordered), Invalid, &["must be supplied"]);
        fails(world.scan([1], &mut [0], &floats), Invalid, &["for the buffers' type"]);
        fails(world.run(op::scan([1f32], &mut [0f32], &floats).compressed()), Invalid, &["no compression"]);
    });
}

fn clusters() -> [Cluster; 5] {
    use TransportKind::{Shm, Tcp, Udp};
    [
        (1, Shm, Family::Tuned),
        (2, Udp, Family::Tuned),
        (3, Shm, Family::Firmware),
        (4, Tcp, Family::Tuned),
        (5, Shm, Family::Tuned),
    ]
    .map(|(size, transport, family)| cluster(size, transport, family))
}

/// Makes each reducing call with `function`, against `scalar` applied from the first rank to the last.
fn every_call<T: Element + PartialEq + Debug>(
    world: &Communicator,
    count: usize,
    function: &Reduction,
    scalar: impl Fn(T, T) -> T,
    value: impl Fn(u64) -> T,
) {
    let (me, size) = (world.rank(), world.size());
    let term = |rank: usize, index: usize| {
        value(
            ((index * 8 + rank + 1) as u64)
                .wrapping_pow(2)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(29),
        )
    };
    let terms = |rank| Vec::from_iter((0..count * size).map(|index| term(rank, index)));
    let of_first = |ranks: usize, block: usize| -> Option<Vec<T>> {
        let indices = block * count..(block + 1) * count;
        indices.map(|index| (0..ranks).map(|rank| term(rank, index)).reduce(&scalar)).collect()
    };
    let (all, blank) = (terms(me), vec![value(77); count]);
    let (own, root) = (all[..count].to_vec(), size / 2);
    let [total, share, scanned] =
        [(size, 0), (size, me), (me + 1, 0)].map(|(ranks, block)| of_first(ranks, block).unwrap());
    let before = of_first(me, 0);
    for request in [false, true] {
        same(&call!(world, request, scan(own => blank.clone(), function)), &scanned);
        same(&call!(world, request, scan_in_place(=> own.clone(), function)), &scanned);
        same(
            &call!(world, request, exscan(own => blank.clone(), function)),
            before.as_ref().unwrap_or(&blank),
        );
        same(
            &call!(world, request, exscan_in_place(=> own.clone(), function)),
            before.as_ref().unwrap_or(&own),
        );
        same(&call!(world, request, allreduce(own => blank.clone(), function)), &total);
        same(&call!(world, request, allreduce_in_place(=> own.clone(), function)), &total);
        let at_root = |elsewhere| if me == root { &total } else { elsewhere };
        same(&call!(world, request, reduce(own => blank.clone(), root, function)), at_root(&blank));
        same(&call!(world, request, reduce_in_place(=> own.clone(), root, function)), at_root(&own));
        same(&call!(world, request, reduce_scatter(all => blank.clone(), function)), &share);
        same(
            &call!(world, request, reduce_scatter_in_place(=> all.clone(), function))[me * count..][..count],
            &share,
        );
        same(
            &call!(world, request, reduce_scatterv(all => blank.clone(), &vec![count; size], function)),
            &share,
        );
    }
    let mut combined = blank;
    world.combine(&terms(0)[..count], &terms(1)[..count], &mut combined, function).unwrap();
    same(&combined, &of_first(2, 0).unwrap());
}
