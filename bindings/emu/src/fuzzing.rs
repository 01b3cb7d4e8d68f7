//! The target in `fuzz/` for the command socket.

use accl_peer::cluster::Cluster;
use accl_transports::emulator::command::Request;

use crate::Config;
use crate::commands::access;
use crate::device::{Device, Job, JobId};
use crate::order::Order;
use crate::worker::Worker;

/// A driver may ask for far larger buffers, and gets them. That would only slow a fuzzer down.
const MAX_BYTES: usize = 1 << 20;

/// Serves each line of `input` as a request to the one rank of `cluster`, on this thread.
pub fn requests(input: &[u8], cluster: &Cluster) {
    let port = cluster.ranks[0].address.port();
    let config = Config { cluster: cluster.clone(), rank: 0, port, loopback: true, endpoints: None };
    let device = Device::new(config).expect("a device");
    let (mut worker, mut state) = (Worker::new(&device), device.lock());
    for request in input.split(|&byte| byte == b'\n').filter_map(|line| Request::decode(line).ok()) {
        let arguments = match request {
            Request::Start(arguments) => arguments,
            Request::Read { len, .. } if len > MAX_BYTES => continue,
            request => {
                let _ = access(&mut state, request);
                continue;
            }
        };
        let Ok(order) = Order::read(&arguments, 0, &state.exchange, &state.memory) else { continue };
        if let Order::Call(work) = order {
            if work.input.len().max(work.output.len()).max(work.operand.len) > MAX_BYTES {
                continue;
            }
            state.world.get_or_insert_with(|| accl_peer::join(cluster, 0).expect("a cluster of one"));
        }
        let job = Job { id: JobId { client: 0, number: 0 }, controller: 0, order, admitted: false };
        state.queue = [job].into();
        if worker.carry_out(&mut state, &job).is_err() {
            return;
        }
    }
}
