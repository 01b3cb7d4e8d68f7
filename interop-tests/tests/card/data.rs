//! What a card does to data: its ring, its window and its one hole.

use std::thread::sleep;
use std::time::Duration;

use accl_card::Build;
use accl_card::frame::Packet;

use crate::job::{Data, Job, SHORT_SETTLE, connect};

/// N1, N2: each message is one packet.
pub fn small_ragged_messages_arrive_each_way(build: Build) {
    echo_ragged(&Job::new(build, "fc", SHORT_SETTLE), 2 << 20);
}

/// N1, N2: a message is up to five packets.
pub fn large_ragged_messages_arrive_each_way(build: Build) {
    let mut job = Job::new(build, "fc", SHORT_SETTLE);
    job.cluster.firmware.rx_buffer_size = 16384;
    job.cluster.firmware.max_eager_bytes = 16384;
    job.cluster.ranks.iter_mut().for_each(|entry| entry.max_segment_size = 16384);
    // The model's switch keeps order.
    job.cluster.ordered_network = build == Build::Udp;
    echo_ragged(&job, 5 << 20);
}

/// Sends about `bytes` each way, in messages of any length up to a buffer's.
fn echo_ragged(job: &Job, bytes: usize) {
    let firmware = &job.cluster.firmware;
    let sends = bytes / (firmware.rx_buffer_size / 2);
    // UDP has no flow control, so no more may be under way than the card can hold.
    let burst = if job.network.build == Build::Udp { firmware.rx_buffer_count / 2 } else { sends / 4 };
    let mut rng = fastrand::Rng::with_seed(14);
    let mut round =
        |seed| Data::new(seed as u64, (0..burst).map(|_| rng.usize(1..=firmware.rx_buffer_size / 4)));
    let rounds = Vec::from_iter((0..sends / burst).map(&mut round));
    let mut cards = job.ready_cards();
    job.succeed(
        |world| {
            rounds.iter().try_for_each(|data| data.ping(&world, 0))?;
            world.close()
        },
        || {
            connect(&mut cards)?;
            rounds.iter().try_for_each(|data| data.pong(&mut cards[0], 1))
        },
    );
}

/// N3: it is sent more than its buffers and the largest window hold.
pub fn a_late_reader_gets_everything(build: Build) {
    read_late(build, &Data::even(1, 400, 240));
}

/// N3: a scaled window holds more of these than the engine can announce.
pub fn a_late_reader_gets_many_small_messages(build: Build) {
    read_late(build, &Data::even(1, 3000, 1));
}

fn read_late(build: Build, data: &Data) {
    let job = Job::new(build, "fc", SHORT_SETTLE);
    let mut cards = job.ready_cards();
    job.succeed(
        |world| {
            data.send(&world, 0)?;
            world.close()
        },
        || {
            connect(&mut cards)?;
            sleep(Duration::from_secs(3));
            data.expect_on_card(&mut cards[0], 1)
        },
    );
}

/// N8.
pub fn a_filled_hole_is_reported_by_the_sender(build: Build) {
    let (cpu, card) = lose_a_segment(build, "");
    assert!(card.is_err(), "the card got everything, so the test shows nothing");
    let error = cpu.expect_err("the card hangs, and the sender has seen no error");
    assert!(error.contains("retransmi"), "{error}");
}

/// N8.
pub fn a_lost_segment_does_no_harm(build: Build) {
    assert_eq!(lose_a_segment(build, "[firmware]\ntcp_build = 'bypass'"), (Ok(()), Ok(())));
}

/// Sends eight messages, and loses the third until one behind it has gone through.
fn lose_a_segment(build: Build, settings: &str) -> (Result<(), String>, Result<(), String>) {
    let job = Job::new(build, "fc", &format!("{SHORT_SETTLE}{settings}"));
    let data = Data::even(2, 8, 256);
    let third = data.0[2][0].to_le_bytes();
    let (mut hole, mut is_overtaken) = (None, false);
    job.network.lose(move |frame| {
        let Packet::Tcp(segment) = &frame.packet else { return false };
        if segment.payload.get(64..68) == Some(&third) {
            hole = Some(segment.seq);
        } else if let Some(hole) = hole {
            is_overtaken |= segment.payload.len() > 64 && segment.seq.wrapping_sub(hole).cast_signed() > 1024;
        }
        hole == Some(segment.seq) && !is_overtaken
    });
    let go = Data::even(0, 1, 1);
    let mut cards = job.ready_cards();
    job.run(
        |world| {
            go.expect(&world, 0)?;
            data.send(&world, 0)?;
            world.close()
        },
        || {
            connect(&mut cards)?;
            go.send_from_card(&mut cards[0], 1)?;
            if matches!(build, Build::Tcp(options) if !options.bypass) {
                cards[0].timeout = Duration::from_secs(4);
            }
            data.expect_on_card(&mut cards[0], 1)
        },
    )
}
