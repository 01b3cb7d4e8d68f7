//! Many calls on one link, and several communicators.

use accl_protocol::call::Op;

use super::{COLLECTIVES, PAIRS, every_position};
use crate::conform::case::{Act, Case, Count};

const LARGE: Count = Count::EagerLimit(1);

pub(super) fn add(cases: &mut Vec<Case>) {
    for seats in PAIRS {
        let tagged = |tag| Act::pair(0, 1, 3 + tag as usize).map(|act| act.tag(tag));
        let (there, back) = (Act::pair(0, 1, 5), Act::pair(1, 0, 6));
        cases.extend([
            Case::new("H5/send-8-in-a-row", seats, (0..8).flat_map(tagged)).late(1),
            // More messages than the driver has receive buffers.
            Case::new("H5/send-20-round-trips", seats, [there, back].repeat(20).concat()),
            Case::new("C1/send-both-first", seats, [there[0], back[0], there[1], back[1]]),
            Case::new(
                "R3/send-eager-and-rendezvous",
                seats,
                [there, Act::pair(0, 1, LARGE)].repeat(2).concat(),
            ),
            Case::new(
                "M5/send-rendezvous-both-ways",
                seats,
                [Act::pair(0, 1, LARGE), Act::pair(1, 0, LARGE)].concat(),
            ),
            Case::new("C11/barrier-3-in-a-row", seats, [Act::all(Op::Barrier, 0); 3]),
        ]);
    }
    let every = |count: Count| COLLECTIVES.map(|(_, op)| Act::all(op, count));
    for seats in every_position(3) {
        let ([first, second], bcast) =
            ([1, 2].map(|from| Act::pair(from, 0, 4 + from)), Act::all(Op::Bcast, 4));
        let mut apart = Case::new("H5/every-collective-eager-then-rendezvous", &seats, every(6.into()));
        // Rendezvous collectives must be kept apart through the hosts (F10).
        for act in every(LARGE) {
            apart = apart.then([act]);
        }
        cases.extend([
            Case::new("H5/every-collective-in-a-row", &seats, every(6.into())),
            Case::new("H5/bcast-from-each-root", &seats, [0, 1, 2].map(|root| bcast.root(root))),
            Case::new(
                "M1/recv-from-the-later-sender-first",
                &seats,
                [first[0], second[0], second[1], first[1]],
            )
            .late(2),
            apart,
        ]);
        let allreduce = Act::all(Op::Allreduce, 6);
        cases.extend([
            Case::new("M4/reversed-communicator", &seats, [allreduce]).among(&[2, 1, 0]),
            Case::new("M4/own-sequence-numbers", &seats, [allreduce])
                .then([allreduce])
                .among(&[0, 2])
                .then([allreduce]),
            Case::new("M4/rendezvous-in-a-subset", &seats, [Act::all(Op::Allgather, LARGE)]).among(&[2, 1]),
        ]);
    }
    for seats in ["cffc", "ffcc", "fcff"] {
        let bcast = [Act::all(Op::Bcast, 9).root(1)];
        let rows = Case::new("M4/rows-and-columns", seats, bcast).among(&[0, 1]).then(bcast).among(&[2, 3]);
        cases.push(rows.then(bcast).among(&[0, 2]).then(bcast).among(&[1, 3]));
    }
}
