//! What becomes of messages in shared memory when a rank closes (X6).

use accl_peer::ErrorKind::PeerLost;
use accl_peer::Family;
use accl_peer::cluster::TransportKind::Shm;

use crate::rig::*;

#[test]
fn a_send_to_a_rank_that_has_closed_fails_by_the_time_of_closing() {
    for len in [0, 1, 100_000] {
        let [sender, receiver] = pair(&cluster(2, Shm, Family::Tuned));
        receiver.close().unwrap();
        let sent = sender.send(vec![1u8; len], 1, 0);
        fails(sent.and_then(|()| sender.close()), PeerLost, &["rank 1", "closed the link"]);
    }
}

#[test]
fn what_came_before_the_receiver_closed_is_delivered() {
    let [sender, receiver] = pair(&cluster(2, Shm, Family::Tuned));
    sender.send([1], 1, 0).unwrap();
    receiver.close().unwrap();
    sender.close().unwrap();
}

#[test]
fn a_message_outlives_its_sender() {
    let [sender, receiver] = pair(&cluster(2, Shm, Family::Tuned));
    let (sent, mut received) = (input::<i32>(0, 100_000), blank(100_000));
    sender.send(&sent, 1, 0).unwrap();
    sender.close().unwrap();
    receiver.recv(&mut received, 0, 0).unwrap();
    same(&received, &sent);
}
