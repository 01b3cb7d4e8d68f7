//! The model against the captures that were taken at upstream's stacks in simulation.
//!
//! Each replay requires the same frames from both: handshakes with their sequence numbers, ports and
//! options, every acknowledgement, and each message on the same connection. The tests add the outcome.

mod replay;

use std::time::Duration;

use accl_card::frame::Packet;
use accl_card::{Build, State};

use crate::replay::{Circumstances, Replay, is_bare_ack, segments};

const NONE: [u32; 0] = [];

fn replay(file: &str, build: Build) -> Replay {
    Replay::run(file, build, Circumstances::default())
}

#[test]
fn good_captures_deliver_every_message() {
    let lossy = Circumstances { lost: Some(2), ..Circumstances::default() };
    let cut_short = Circumstances { is_cut_short: true, ..Circumstances::default() };
    let replays = [
        Replay::run("good-tcp-aligned-padded/card0", Build::DRAM, cut_short),
        replay("good-tcp-window-reserve/card0", Build::DRAM),
        replay("good-tcp-call-allreduce/card0", Build::BYPASS_SCALED),
        replay("good-tcp-call-bcast/card0", Build::BYPASS_SCALED),
        replay("good-tcp-mtu1500/card0", Build::BYPASS_SCALED),
        replay("good-tcp-mtu9000/card0", Build::BYPASS_SCALED),
        replay("good-tcp-three-ranks/card0", Build::BYPASS_SCALED),
        replay("good-tcp-three-ranks/card2", Build::BYPASS_SCALED),
        Replay::run("good-tcp-loss-bypass/card0", Build::BYPASS_SCALED, lossy),
        replay("good-udp-call-allreduce/card0", Build::Udp),
        replay("good-udp-mtu1500/card0", Build::Udp),
        replay("good-udp-mtu9000/card0", Build::Udp),
    ];
    for (index, replay) in replays.iter().enumerate() {
        assert_eq!(replay.spoilt(), NONE, "capture {index}");
        assert_eq!(replay.delivered.len(), replay.sent.len(), "capture {index}");
    }
    assert!(replays.iter().map(|replay| replay.delivered.len()).sum::<usize>() > 400);
}

/// N1.
#[test]
fn the_rings_end_spoils_134_elements() {
    let replay = replay("bad-ring-wrap-minimal/card0", Build::DRAM);
    let elements = replay.delivered[0].payload.chunks(4).zip(replay.sent[0].payload.chunks(4));
    assert_eq!(elements.filter(|(got, sent)| got != sent).count(), 134);
}

/// The allreduces, counted from 0, that a spoilt message belongs to. Each has two messages each way.
fn wrong_calls(replay: &Replay) -> Vec<u32> {
    assert_eq!(replay.delivered.len(), 260);
    replay.spoilt().iter().map(|seqn| seqn / 2).collect()
}

/// N1.
#[test]
fn the_rings_end_spoils_calls_6_and_108() {
    assert_eq!(wrong_calls(&replay("bad-ring-wrap-allreduce/card0", Build::DRAM)), [6, 108]);
}

/// N2.
#[test]
fn a_line_spoils_call_59_between_two_cards() {
    let calls =
        |card| wrong_calls(&replay(&format!("bad-ring-wrap-fpgas-only-scaling/{card}"), Build::DRAM_SCALED));
    let mut wrong = [calls("card0"), calls("card1")].concat();
    wrong.dedup();
    assert_eq!(wrong, [59]);
}

/// N3. While the card reads, its window depends on its speed. Once its buffers are full, it does not.
#[test]
fn a_late_reader_gives_the_same_windows() {
    for (file, ended, last_window) in [
        ("bad-window-never-reopens/card0", Duration::from_secs(13), 1023),
        ("good-tcp-window-reserve/card0", Duration::from_secs(6), 16383),
    ] {
        let late =
            Circumstances { reads_from: Duration::MAX, ended: Some(ended), ..Circumstances::default() };
        let replay = Replay::run(file, Build::DRAM, late);
        let windows = |packets: &[Packet]| {
            let acks = segments(packets).filter(|segment| is_bare_ack(segment) && segment.window < 60_000);
            Vec::from_iter(acks.map(|segment| (segment.ack, segment.window)))
        };
        let (recorded, modelled) = (windows(&replay.recorded), windows(&replay.modelled));
        assert!(recorded.len() > 30 && recorded.iter().all(|ack| modelled.contains(ack)), "{file}");
        assert_eq!(modelled.last().unwrap().1, last_window, "{file}");
    }
    // The host's reading, at last, sends nothing, and nor does any keepalive.
    let late = Circumstances { reads_from: Duration::from_secs(5), ..Circumstances::default() };
    assert_eq!(Replay::run("bad-window-never-reopens/card0", Build::DRAM, late).delivered.len(), 82);
}

/// N4.
#[test]
fn initialize_loses_the_first_message() {
    let late = Circumstances { initialized: Duration::from_secs(2), ..Circumstances::default() };
    assert_eq!(Replay::run("bad-tcp-sent-before-initialize/card0", Build::BYPASS_SCALED, late).spoilt(), [0]);
}

/// N4. With the CPU first, its datagram never reaches the wire. With the card first, the CPU's port is closed.
#[test]
fn udp_loses_the_first_datagram() {
    let seqns =
        |file| Vec::from_iter(replay(file, Build::Udp).delivered.iter().map(|message| message.seqn()));
    assert_eq!(seqns("bad-udp-cpu-first/card0"), [1]);
    assert_eq!(seqns("bad-udp-cpu-late/card0"), [0]);
}

/// N5.
#[test]
fn a_reset_card_dials_into_time_wait() {
    assert_eq!(replay("bad-time-wait/card0", Build::BYPASS_SCALED).spoilt(), NONE);
    let second = replay("bad-time-wait/card0b", Build::BYPASS_SCALED);
    assert!(segments(&second.modelled).filter(|segment| segment.window == 0).count() > 90, "too few resets");
}

/// N6.
#[test]
fn sessions_are_numbered_in_order_of_creation() {
    // Card 2 sends to rank 1 on session 1, which leads to rank 0.
    let misrouted = replay("bad-misrouted/card2", Build::BYPASS_SCALED);
    assert_eq!(misrouted.card.peers(), [0, 0, 1, 1].map(Some));
    assert_eq!(replay("bad-misrouted/card1", Build::BYPASS_SCALED).card.peers(), [0, 0, 2, 2].map(Some));

    // A second run's session 1 is the first run's, and closed.
    let mut second = replay("bad-second-run-no-reset/card0", Build::BYPASS_SCALED);
    assert_eq!(second.card.connections().len(), 4);
    assert_eq!(second.card.connections()[1].state, State::Closed);
    second.card.send(&accl_card::Message::new(1, 0, 0, &[0; 32]));
    assert!(second.card.is_sending() && !second.card.has_frames());

    // Session 1 comes a second after the card's own.
    let late = replay("bad-late-dial/card0", Build::BYPASS_SCALED);
    assert_eq!(Vec::from_iter(late.card.connections().iter().map(|c| c.is_dialled())), [true, false]);
}

/// N7. The simulated card 2 sent nothing more after the first of card 0's three messages.
#[test]
fn a_fin_stops_messages_from_another_card() {
    assert_eq!(replay("bad-fin-linger/card0", Build::BYPASS_SCALED).spoilt(), NONE);
    let stopped = Circumstances { ended: Some(Duration::from_millis(6025)), ..Circumstances::default() };
    let replay = Replay::run("bad-fin-linger/card2", Build::BYPASS_SCALED, stopped);
    assert_eq!(replay.spoilt(), [1, 2]);
}

/// N8.
#[test]
fn a_filled_hole_joins_messages() {
    let lossy = Circumstances { lost: Some(2), ..Circumstances::default() };
    let replay = Replay::run("bad-loss-dram/card0", Build::DRAM, lossy);
    assert_eq!(replay.spoilt(), [3, 4, 5, 6, 7]);
    assert_eq!(segments(&replay.modelled).filter(|segment| segment.window == 59007).count(), 1);
}
