//! CPU ranks, on Linux's own network stack, against the model of a stock card. See `docs/card-model.md`.

mod closing;
mod conformance;
mod data;
mod firmware;
mod idle;
mod job;
mod starting;
mod timeouts;

use std::process::ExitCode;

use accl_card::Build;

/// Most tests sleep most of the time.
const THREADS: usize = 6;

const DRAM: [(&str, Build); 2] = [("dram", Build::DRAM), ("dram_scaled", Build::DRAM_SCALED)];
const BYPASS: [(&str, Build); 2] = [("bypass", Build::BYPASS), ("bypass_scaled", Build::BYPASS_SCALED)];
const UDP: [(&str, Build); 1] = [("udp", Build::Udp)];

/// A test's name, the builds that it runs on, and the test.
type Row<'a> = (&'a str, &'a [(&'a str, Build)], fn(Build));

macro_rules! tests {
    ($($module:ident::$test:ident on $builds:expr,)*) => {
        [$((concat!(stringify!($module), "::", stringify!($test)), &$builds[..], $module::$test as fn(Build))),*]
    };
}

fn main() -> ExitCode {
    if let Some(code) = closing::run_as_child() {
        return code;
    }
    let tcp = [DRAM, BYPASS].concat();
    let all = [&tcp[..], &UDP].concat();
    let (one_tcp, tcp_and_udp) = ([DRAM[0]], [DRAM[0], UDP[0]]);
    let rows: &[Row<'_>] = &tests![
        data::a_late_reader_gets_everything on tcp,
        data::a_late_reader_gets_many_small_messages on tcp,
        data::small_ragged_messages_arrive_each_way on all,
        data::large_ragged_messages_arrive_each_way on all,
        data::a_filled_hole_is_reported_by_the_sender on DRAM,
        data::a_lost_segment_does_no_harm on BYPASS,
        starting::the_cpu_may_start_first on tcp_and_udp,
        starting::the_card_may_start_first on tcp_and_udp,
        starting::a_host_may_dial_long_after_its_ports_are_open on one_tcp,
        starting::a_card_may_send_on_the_cpus_connection_at_once on one_tcp,
        starting::the_cpu_dials_once_and_no_earlier_than_a_card on one_tcp,
        closing::a_second_run_starts_at_once_after_a_reset on one_tcp,
        closing::a_second_run_needs_no_reset_with_true_sessions on one_tcp,
        closing::cards_go_on_after_a_rank_has_closed on [DRAM[0], BYPASS[1]],
        closing::cards_go_on_after_a_ranks_process_has_ended on one_tcp,
        timeouts::an_absent_card_is_named on tcp_and_udp,
        timeouts::a_card_that_never_dialled_is_named on one_tcp,
        timeouts::a_shut_window_is_named on one_tcp,
        idle::the_model_sleeps on one_tcp,
        conformance::two_ranks_pass on all,
        conformance::three_ranks_pass on all,
    ];
    let tests = rows.iter().flat_map(|&(name, builds, test)| {
        builds.iter().map(move |&(label, build)| (format!("{name}::{label}"), move || test(build)))
    });
    accl_testbed::run_unless(accl_testbed::tap_obstacle(), Some(THREADS), tests)
}
