//! What the transports put on a cable, from captures between network namespaces.

#[allow(dead_code, reason = "the loopback tests use the rest")]
#[path = "../links/rig.rs"]
mod rig;
mod tcp;
mod udp;

use std::process::ExitCode;

use accl_protocol::settings::RankKind::{Cpu, Fpga};
use accl_testbed::Host;
use accl_transports::Network;

use crate::rig::{Listen, refusal};

fn main() -> ExitCode {
    accl_testbed::main(&[
        ("tcp_segments_keep_the_packet_rules_at_mtu_1500", || {
            tcp::segments_keep_the_rules(1500, 1 << 20, 1408)
        }),
        ("tcp_segments_keep_the_packet_rules_at_mtu_9000", || {
            tcp::segments_keep_the_rules(9000, 1 << 20, 4096)
        }),
        ("tcp_segments_that_the_kernel_cuts_keep_the_packet_rules", || {
            tcp::segments_keep_the_rules(9000, 1024, 1088)
        }),
        ("tcp_segments_that_divide_a_message_keep_the_packet_rules", || {
            tcp::segments_keep_the_rules(9000, 4096, 832)
        }),
        ("tcp_segments_to_a_scaled_window_cross_no_line", tcp::no_segment_crosses_a_line),
        ("a_tcp_message_with_no_safe_cut_is_not_sent", tcp::a_message_with_no_safe_cut_is_not_sent),
        (
            "a_tcp_stream_that_cannot_be_aligned_is_not_used",
            tcp::nothing_is_sent_on_a_stream_that_cannot_be_aligned,
        ),
        ("a_naive_tcp_sender_is_caught_at_mtu_1500", || tcp::a_naive_sender_is_caught(1500)),
        ("a_naive_tcp_sender_is_caught_at_mtu_9000", || tcp::a_naive_sender_is_caught(9000)),
        ("udp_datagrams_keep_the_packet_rules_at_mtu_1500", || udp::datagrams_keep_the_rules(1500, 1472)),
        ("udp_datagrams_keep_the_packet_rules_at_mtu_9000", || udp::datagrams_keep_the_rules(9000, 4096)),
        ("cpu_ranks_on_two_hosts_talk_at_mtu_1500", cpu_ranks_on_two_hosts_talk),
        ("an_mtu_too_small_for_an_fpga_is_refused", an_mtu_too_small_for_an_fpga_is_refused),
    ])
}

/// A CPU rank on the first host and an FPGA on the second.
fn network(hosts: &[Host; 2], max_segment_size: usize) -> Network {
    let mut network = rig::cluster(&[Cpu, Fpga], false);
    for (member, host) in network.members.iter_mut().zip(hosts) {
        member.address.set_ip(host.ip.into());
        member.max_segment_size = max_segment_size;
    }
    network
}

/// Payload sizes on both sides of every cut, many small messages, and a few large ones.
fn messages() -> Vec<rig::Message> {
    let mut rng = fastrand::Rng::with_seed(3);
    let edges = [1, 63, 64, 65, 1344, 1345, 1408, 1409, 4032, 4033, 4096, 8128, 8192, 32_768, 200_001];
    let mut sizes: Vec<_> = (0..300).map(|_| rng.usize(1..1500)).chain(edges).chain(edges).collect();
    rng.shuffle(&mut sizes);
    sizes.into_iter().enumerate().map(|(seqn, len)| rig::message(0, seqn, len)).collect()
}

fn cpu_ranks_on_two_hosts_talk() {
    let hosts = Host::pair(1500);
    for listen in [accl_transports::tcp::listen as Listen, accl_transports::udp::listen] {
        let mut network = network(&hosts, 1 << 20);
        network.members[1].kind = Cpu;
        let rank = |local: usize| {
            let mut caller = rig::Caller::start(listen, &Network { local, ..network.clone() });
            for message in messages() {
                if local == 0 { caller.post(1, &message) } else { caller.expect(0, &message) }
            }
            caller.0.close(rig::PATIENCE);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| hosts[0].enter(|| rank(0)));
            hosts[1].enter(|| rank(1));
        });
    }
}

/// P6.
fn an_mtu_too_small_for_an_fpga_is_refused() {
    let transports =
        [(accl_transports::tcp::listen as Listen, 1396, 4136), (accl_transports::udp::listen, 1408, 4124)];
    for (listen, most_at_1500, full_mtu) in transports {
        let cases = [
            (1500, most_at_1500, true),
            (1500, most_at_1500 + 1, false),
            (full_mtu, 1 << 22, true),
            (full_mtu - 1, 1 << 22, false),
        ];
        for (mtu, payload, fits) in cases {
            let hosts = Host::pair(mtu);
            let network = network(&hosts, payload);
            let result = hosts[0].enter(|| listen(&network));
            assert_eq!(result.is_ok(), fits, "MTU {mtu}, payload {payload}");
            if !fits {
                let error = refusal(result);
                assert!(
                    error.starts_with("rank 1 (192.0.2.2:") && error.contains(&format!("has MTU {mtu}")),
                    "{error}"
                );
            }
        }
    }
}
