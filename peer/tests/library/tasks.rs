//! Requests as futures.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use accl_peer::Function::Sum;
use accl_peer::cluster::TransportKind;
use accl_peer::{Communicator, DType, ErrorKind, Family, Untyped, op};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};

use crate::rig::*;

#[test]
fn ranks_can_be_tasks_of_one_runtime() {
    for (runtime, cluster) in runtimes().iter().cycle().zip(each_setup(3)) {
        let rank = |world: Communicator| async move {
            for count in [1, 200_000, 3] {
                let buffer = input::<i32>(world.rank(), count);
                let finished = world.start(op::allreduce_in_place(buffer, Sum)).await.unwrap();
                same(&finished.output, &sum(0..3, count));
            }
            world
        };
        let tasks: Vec<_> = join_all(&cluster).into_iter().map(|world| runtime.spawn(rank(world))).collect();
        let _ranks: Vec<_> =
            tasks.into_iter().map(|task| promptly(|| runtime.block_on(task)).unwrap()).collect();
    }
}

#[test]
fn dropped_and_leaked_futures_run_to_their_end() {
    for (runtime, cluster) in runtimes().iter().cycle().zip(each_transport(2)) {
        let [first, second] = pair(&cluster);
        let buffer = Arc::new(input::<i32>(0, 5));
        runtime.block_on(async {
            let start = || first.start(op::allreduce(buffer.clone(), vec![0; 5], Sum));
            assert!(timeout(NAP, start()).await.is_err());
            let mut leaked = start();
            assert!(timeout(NAP, &mut leaked).await.is_err());
            std::mem::forget(leaked);
            for _ in 0..2 {
                let finished = second.start(op::allreduce_in_place(input::<i32>(1, 5), Sum)).await.unwrap();
                assert_eq!(finished.output, sum::<i32>(0..2, 5));
            }
        });
        eventually(|| Arc::strong_count(&buffer) == 2);
        first.close().unwrap();
    }
}

#[test]
fn a_future_can_be_resumed_after_a_timeout_and_by_another_task() {
    for runtime in runtimes() {
        let [first, second] = pair(&cluster(2, TransportKind::Tcp, Family::Tuned));
        runtime.block_on(async {
            let mut request = first.start(op::recv(vec![0i32], 1, 0));
            assert!(timeout(NAP, &mut request).await.is_err());
            let task = tokio::spawn(request);
            sleep(NAP).await;
            second.start(op::send([8], 0, 0)).await.unwrap();
            assert_eq!(task.await.unwrap().unwrap().output, [8]);
        });
    }
}

#[test]
fn a_future_that_times_out_hands_back_its_buffers() {
    for runtime in runtimes() {
        let [first, _second] = impatient_pair(TransportKind::Shm);
        let failed = runtime.block_on(first.start(op::allreduce(vec![7], vec![0], Sum))).unwrap_err();
        assert_eq!(
            (failed.error.kind(), failed.input, failed.output.len()),
            (ErrorKind::TimedOut, vec![7], 1)
        );
    }
}

#[test]
fn wakers_and_buffers_may_use_the_rank() {
    /// Makes a call when it is woken, and another when it is dropped.
    struct Caller(Communicator, Arc<AtomicBool>, [u8; 4]);
    impl Wake for Caller {
        fn wake(self: Arc<Self>) {
            self.0.nop().unwrap();
        }
    }
    impl Drop for Caller {
        fn drop(&mut self) {
            self.1.store(self.0.nop().is_ok(), Ordering::Release);
        }
    }
    impl AsMut<[u8]> for Caller {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.2
        }
    }

    let [first, second] = pair(&cluster(2, TransportKind::Shm, Family::Tuned));
    let dropped = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let [waker, buffer] = dropped.clone().map(|flag| Caller(first.clone(), flag, [0; 4]));
    let mut request = first.start(op::recv(Untyped(DType::I32, buffer), 1, 0));
    assert!(
        Pin::new(&mut request).poll(&mut Context::from_waker(&Waker::from(Arc::new(waker)))).is_pending()
    );
    drop(request);
    second.send([1], 0, 0).unwrap();
    eventually(|| dropped.iter().all(|flag| flag.load(Ordering::Acquire)));
}

fn runtimes() -> [Runtime; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.worker_threads(2).enable_time().build().unwrap())
}
