//! What a call accepts as a buffer: wrong lengths, any alignment, compression and shared memory.

use accl_peer::ErrorKind::{Invalid, System};
use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind;
use accl_peer::{Call, DType, Family, Op, Operation, Streamed, Untyped, f16, op};

use crate::rig::{blank, cluster, each_setup, each_transport, fails, input, run, same, sum};

#[test]
fn wrong_arguments_are_named_and_poison_nothing() {
    run([cluster(2, TransportKind::Shm, Family::Tuned)], |world| {
        let (four, mut three, rank) = ([1.0f32; 4], [0.0f32; 3], format!("rank {}: ", world.rank()));
        let invalid = |result, words: &str| assert!(fails(result, Invalid, &[&rank, words]).sent_nothing());
        invalid(world.allreduce(four, &mut three, Sum), "the output holds 3 elements, but the call needs 4");
        invalid(world.allgather(four, &mut three), "needs 8: 4 for each of 2 ranks");
        invalid(world.alltoall_in_place(&mut three), "holds 3 elements");
        invalid(world.combine(three, four, &mut [0.0f32; 3], Sum), "the second operand holds 4 elements");
        invalid(world.send(four, 2, 0), "there is no rank 2 in a communicator of 2");
        invalid(world.recv(&mut three, usize::MAX - 1, 0).map(drop), "there is no rank");
        invalid(world.bcast(&mut three, 5), "there is no rank 5");
        invalid(world.stream_put(four, 0, 247), "stream id 247");
        invalid(world.allreduce(four, &mut [0i32; 4], Sum), "f32 and i32 cannot be mixed");
        invalid(
            world.run(op::copy([1i32], &mut [0]).compressed()),
            "1 i32 as f16: i32 and f16 cannot be mixed",
        );
        invalid(world.send(Untyped(DType::F64, [0; 12]), 0, 0), "12 bytes, which are no whole number of f64");
        invalid(world.bcast(Streamed::<f32>::new(0, 4), 0), "a stream cannot be the buffer");
        invalid(world.send(Streamed::<f32>::new(0, 1 << 29), 0, 0), "more than a stream holds");
        invalid(world.run(Operation::new(Call::new(Op::Copy, 5, DType::F32), &four, ())), "needs 5");
        assert_eq!(three, [0.0; 3]);
        world.allreduce(&four[1..], &mut three, Sum).unwrap();
        assert_eq!(three, [2.0; 3]);
    });
}

#[test]
fn a_rank_may_leave_out_the_buffer_that_it_does_not_use() {
    run(each_setup(2), |world| {
        let mut block = [0i64; 2];
        if world.rank() == 1 {
            world.scatter([1i64, 2, 3, 4], &mut block, 1).unwrap();
            let mut total = [0i64; 2];
            world.reduce(block, &mut total, 1, Sum).unwrap();
            assert_eq!(total, [4, 6]);
        } else {
            world.scatter((), &mut block, 1).unwrap();
            world.reduce(block, (), 1, Sum).unwrap();
        }
    });
}

#[test]
fn untyped_buffers_may_have_any_alignment() {
    run(each_setup(3), |world| {
        for count in [3, 20_001] {
            let (rank, skew) = (world.rank(), 1 + 2 * world.rank());
            let skewed = |values: &[f64]| [&vec![0xaa; skew], bytemuck::cast_slice(values), &[0xaa]].concat();
            let (mut from, mut into) = (skewed(&input(rank, count)), skewed(&blank(count)));
            let inner = skew..skew + 8 * count;
            let output = Untyped(DType::F64, &mut into[inner.clone()]);
            world.allreduce(Untyped(DType::F64, &from[inner.clone()]), output, Sum).unwrap();
            world.allreduce_in_place(Untyped(DType::F64, &mut from[inner]), Sum).unwrap();
            same(&into, &skewed(&sum(0..3, count)));
            same(&from, &into);
        }
    });
}

/// A2. 2049 is the first integer that f16 lacks.
#[test]
fn compression_on_the_wire_rounds_to_f16() {
    run(each_setup(3), |world| {
        for count in [4, 70_001] {
            let (rank, mut output) = (world.rank(), blank::<f32>(count));
            match rank {
                0 => world.run(op::send(vec![2049.0f32; count], 1, 0).compressed()).unwrap(),
                1 => {
                    world.run(op::recv(&mut output, 0, 0).compressed()).unwrap();
                    same(&output, &vec![2048.0; count]);
                }
                _ => {}
            }
            world.run(op::allreduce(input::<f32>(rank, count), &mut output, Sum).compressed()).unwrap();
            same(&output, &sum(0..3, count));
            let mut buffer = vec![if rank == 0 { 2048.0f32 } else { 0.25 }; count];
            world.run(op::allreduce_in_place(&mut buffer, Sum).compressed()).unwrap();
            same(&buffer, &vec![2048.0; count]);
            let mut all = blank::<f32>(3 * count);
            world.run(op::allgather(input::<f32>(rank, count), &mut all).compressed()).unwrap();
            same(&all, &[0, 1, 2].map(|rank| input(rank, count)).concat());
        }
    });
}

/// A2.
#[test]
fn operands_of_f16_and_f32_may_be_mixed() {
    run(each_setup(2), |world| {
        for count in [4, 70_001] {
            let (rank, mut wide, mut narrow) = (world.rank(), blank::<f32>(count), blank::<f16>(count));
            world.allreduce(input::<f16>(rank, count), &mut wide, Sum).unwrap();
            same(&wide, &sum(0..2, count));
            world.run(op::allreduce(input::<f32>(rank, count), &mut narrow, Sum).compressed()).unwrap();
            same(&narrow, &sum(0..2, count));
            world.combine(input::<f32>(4, count), input::<f16>(5, count), &mut wide, Sum).unwrap();
            same(&wide, &sum([4, 5], count));
            world.copy(&wide, &mut narrow).unwrap();
            same(&narrow, &sum([4, 5], count));
        }
    });
}

#[test]
fn shared_buffers_mix_with_ordinary_slices() {
    run(each_setup(3), |world| {
        let rank = world.rank();
        // Each rank in turn uses ordinary memory, and each turn reuses what the last one freed.
        for (plain, count) in [(0, 100_003), (1, 700), (2, 30_000), (3, 50_001)] {
            let mut shared = world.shared_buffer::<f32>(6 * count + 1).unwrap();
            assert!(shared.iter().all(|&value| value == 0.0));
            let mut ordinary = shared.to_vec();
            let memory = if rank == plain { &mut ordinary[1..] } else { &mut shared[1..] };
            let (from, into) = memory.split_at_mut(3 * count);
            let swapped = [0, 1, 2].map(|other| input(other, 3 * count)[rank * count..][..count].to_vec());

            from.copy_from_slice(&input(rank, 3 * count));
            world.allreduce(&*from, &mut *into, Sum).unwrap();
            same(into, &sum(0..3, 3 * count));
            world.alltoall(&*from, &mut *into).unwrap();
            same(into, &swapped.concat());
            same(from, &input(rank, 3 * count));

            world.alltoall_in_place(&mut *into).unwrap();
            same(into, from);
            world.allreduce_in_place(&mut *into, Sum).unwrap();
            same(into, &sum(0..3, 3 * count));
            world.bcast(&mut *from, 1).unwrap();
            same(from, &input(1, 3 * count));
        }
    });
}

#[test]
fn a_shared_buffer_may_change_as_soon_as_its_call_is_over() {
    run(each_transport(2), |world| {
        let mut buffer = world.shared_buffer::<i32>(50_000).unwrap();
        for turn in 0..30 {
            buffer.fill(turn);
            if world.rank() == 0 {
                buffer = world.start(op::send(buffer, 1, 0)).wait().unwrap().input;
            } else {
                buffer.fill(-1);
                world.recv(&mut buffer, 0, 0).unwrap();
                same(&buffer, &[turn; 50_000]);
            }
            world.allreduce_in_place(&mut buffer, Sum).unwrap();
            same(&buffer, &[2 * turn; 50_000]);
        }
        fails(world.shared_buffer::<f64>(usize::MAX), System, &["for a buffer"]);
        world.close().unwrap();
        assert_eq!(buffer[49_999], 58, "a buffer outlives its rank");
    });
}
