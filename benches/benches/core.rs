//! The parts with no I/O: the header codec, reductions beside memcpy, and schedule generation.
#![allow(missing_docs, reason = "criterion's macro defines a public function")]

use std::hint::black_box;
use std::time::Duration;

use accl_protocol::arithmetic::{Arithmetic, Operands};
use accl_protocol::call::{Call, Op};
use accl_protocol::element::{DType, Function};
use accl_protocol::header::Header;
use accl_protocol::roster::{Medium, Roster, Seat};
use accl_protocol::schedule::{Plan, Round, Schedule};
use accl_protocol::settings::{Family, Firmware, RankKind, Rounding};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use strum::VariantArray;

fn codec(criterion: &mut Criterion) {
    let header = Header { count: 1024, tag: 7, src: 3, seqn: 99, ..Header::default() };
    let bytes = header.encode();
    criterion.bench_function("header/encode", |bencher| bencher.iter(|| black_box(&header).encode()));
    criterion.bench_function("header/decode", |bencher| bencher.iter(|| Header::decode(black_box(&bytes))));
}

/// Throughput counts the bytes of one buffer, for a reduction in place as for a copy.
fn reductions(criterion: &mut Criterion) {
    const BYTES: usize = 64 * 1024;
    let (mut left, mut right) = (vec![0u8; BYTES + 64], vec![0u8; BYTES + 64]);
    let [left, right] = [&mut left, &mut right].map(|buffer| {
        let skip = buffer.as_ptr().align_offset(64);
        &mut buffer[skip..][..BYTES]
    });
    right.fill(0x3c);
    let mut group = criterion.benchmark_group("64KiB");
    group.throughput(Throughput::Bytes(BYTES as u64));
    group.bench_function("memcpy", |bencher| bencher.iter(|| black_box(&mut *left).copy_from_slice(right)));
    let kernels = DType::VARIANTS
        .iter()
        .flat_map(|&dtype| Function::VARIANTS.iter().map(move |&function| (dtype, function)));
    let nearest = kernels.filter(|(_, function)| !function.is_custom()).map(|(dtype, function)| Arithmetic {
        dtype,
        function,
        rounding: Rounding::Nearest,
    });
    for arithmetic in
        nearest.chain([Arithmetic { dtype: DType::F16, function: Function::Sum, rounding: Rounding::Zero }])
    {
        let suffix = if arithmetic.rounding == Rounding::Zero { " toward zero" } else { "" };
        left.fill(0x3c);
        group.bench_function(format!("{} {}{suffix}", arithmetic.dtype, arithmetic.function), |bencher| {
            bencher.iter(|| arithmetic.apply(black_box(&mut *left), Operands::Right(right)));
        });
    }
}

/// All of one rank's rounds of an allreduce.
fn schedules(criterion: &mut Criterion) {
    for (family, ranks, count) in
        [(Family::Tuned, 2, 2), (Family::Tuned, 64, 1 << 20), (Family::Firmware, 16, 256)]
    {
        let seat = |node| Seat {
            node,
            kind: RankKind::Cpu,
            max_segment_size: 1024,
            host: node / 8,
            crowded: false,
            core: None,
        };
        let roster =
            Roster::new((0..ranks).map(seat).collect(), Firmware::default(), family, Medium::default());
        let mut round = Round::default();
        criterion.bench_function(&format!("schedule/{family}, {ranks} ranks, {count} elements"), |bencher| {
            bencher.iter(|| {
                let plan = Plan::new(&roster, 0, black_box(Call::new(Op::Allreduce, count, DType::F32)));
                (0..).take_while(|&index| plan.fill(&roster, index, &mut round)).count()
            });
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(500)).nresamples(2000);
    targets = codec, reductions, schedules
}
criterion_main!(benches);
