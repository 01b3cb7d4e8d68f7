//! The model against upstream's recordings.

use std::collections::VecDeque;
use std::path::Path;

use accl_interop::messages;
use accl_interop::model::{Array, Model, reduces_in_arrival_order};
use accl_interop::trace::{self, CallRecord, Trace};
use accl_protocol::call::Op;
use accl_protocol::element::{DType, Function};

#[test]
fn the_model_gives_every_recorded_message_and_output() {
    let files = trace::files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("traces")).unwrap();
    let mut traces = Vec::from_iter(files.iter().map(|file| Trace::load(file).unwrap()));
    // The low bits of such a sum follow the order in which the ranks happened to start.
    traces.retain(|trace| {
        !trace.ranks[0].calls.iter().map(CallRecord::call).any(|call| {
            let rounds =
                call.function == Function::Sum && !matches!(call.types.wire, DType::I32 | DType::I64);
            rounds && reduces_in_arrival_order(&trace.roster(None), &call)
        })
    });
    assert!(traces.len() * 10 > files.len() * 9);
    for trace in &traces {
        let model = follow(trace);
        for (from, to) in
            (0..trace.world_size).flat_map(|from| (0..trace.world_size).map(move |to| (from, to)))
        {
            let [sent, back] =
                [(from, to), (to, from)].map(|(a, b)| messages::recorded(trace, a, b).unwrap());
            let expected = model.resolve((trace.ranks[from].node, trace.ranks[to].node), &back);
            let difference = messages::difference(&sent, &expected).filter(|_| from != to);
            assert_eq!(difference, None, "{}, from rank {from} to rank {to}", trace.name);
        }
    }
}

/// Makes the calls of `trace` in the model, and compares their outputs.
fn follow(trace: &Trace) -> Model {
    let (mut model, roster) = (Model::default(), trace.roster(None));
    for record in &trace.ranks {
        let counters = record.seq_before.outbound.iter().enumerate();
        counters.for_each(|(to, &next)| model.set_sequence(&roster, record.rank, to, next));
    }
    let input = |record: &CallRecord| {
        Array::from_bytes(record.call().types.input, &record.input.clone().unwrap_or_default().0)
    };
    let compare = |record: &CallRecord, output: &Array| {
        if let Some(recorded) = record.output.as_ref().filter(|_| !output.bits.is_empty()) {
            assert_eq!(
                Array::from_bytes(output.dtype, &recorded.0).difference(output),
                None,
                "{}",
                trace.name
            );
        }
    };
    let mut queues = Vec::from_iter(trace.ranks.iter().map(|record| VecDeque::from_iter(&record.calls)));
    while queues.iter().any(|queue| !queue.is_empty()) {
        let single = queues.iter().enumerate().find_map(|(rank, queue)| {
            let record = queue.front().filter(|record| !record.op.is_collective())?;
            Some((rank, model.single(&roster, rank, &record.call(), &input(record), &input(record))?))
        });
        if let Some((rank, output)) = single {
            let record = queues[rank].pop_front().unwrap();
            assert!(record.op != Op::Recv || output.bits.len() == record.count);
            compare(record, &output);
        } else {
            let records = Vec::from_iter(queues.iter_mut().map(|queue| queue.pop_front().unwrap()));
            let inputs = Vec::from_iter(records.iter().map(|record| input(record)));
            let outputs = model.collective(&roster, &records[0].call(), &inputs);
            records.iter().zip(&outputs).for_each(|(record, output)| compare(record, output));
        }
    }
    model
}
