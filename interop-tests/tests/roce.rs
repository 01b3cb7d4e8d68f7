//! The transport `roce` between network namespaces: under loss, and as tshark reads it.

use std::io::Write;
use std::process::{Command, ExitCode};

use accl_peer::cluster::Cluster;
use accl_peer::{Communicator, Function};
use accl_testbed::{Capture, Host, tool};

fn main() -> ExitCode {
    accl_testbed::main_with(
        &["nft", "tshark"],
        &[
            ("a_large_allreduce_is_exact_under_loss_with_tuned_schedules", || exact_under_loss("tuned")),
            ("a_large_allreduce_is_exact_under_loss_with_firmware_schedules", || {
                exact_under_loss("firmware")
            }),
            ("tshark_reads_valid_roce", tshark_reads_valid_roce),
            ("an_mtu_too_small_for_an_fpga_is_refused", an_mtu_too_small_for_an_fpga_is_refused),
        ],
    )
}

/// Q5: 64 MiB, with one datagram in a hundred lost in each direction.
fn exact_under_loss(schedule: &str) {
    let hosts = Host::pair(4200);
    hosts.iter().for_each(|host| host.lose(1));
    run(&hosts, schedule, |world| allreduce(world, 16 << 20));
    assert!(hosts.iter().all(|host| host.lost() > 80), "too few datagrams were lost");
}

/// Q1, Q3, Q4.
fn tshark_reads_valid_roce() {
    let hosts = Host::pair(2200);
    let capture = Capture::start(&hosts[1]);
    run(&hosts, "firmware", |world| [250, 256, 6000].into_iter().for_each(|count| allreduce(world, count)));
    run(&hosts, "tuned", |world| allreduce(world, 6000));
    run(&hosts, "firmware", |world| {
        let mut odd = [accl_peer::f16::ONE; 513];
        world.bcast(&mut odd, 0).unwrap();
    });

    let mut file = tempfile::NamedTempFile::new().unwrap();
    let mut write = |words: &[u32], bytes: &[u8]| {
        file.write_all(
            &words.iter().flat_map(|word| word.to_le_bytes()).chain(bytes.to_vec()).collect::<Vec<_>>(),
        )
    };
    // The headers of a pcap file of Ethernet frames, and of each frame.
    write(&[0xa1b2_c3d4, 0x4_0002, 0, 0, 1 << 16, 1], &[]).unwrap();
    for frame in capture.finish() {
        write(&[0, 0, frame.len() as u32, frame.len() as u32], &frame).unwrap();
    }
    let tshark = |filter: &str, field: &str| {
        let mut command = tool("tshark");
        command.args(["-n", "-Y", filter, "-T", "fields", "-e", field, "-r"]).arg(file.path());
        // Among CPU ranks, each takes packets at its own port (Q13).
        command.args(["-o", "infiniband.rroce.port:5500"]);
        // It would guess that some payloads are of storage protocols.
        let guesses =
            ["iser", "nvme-rdma", "rpcordma", "smb_direct", "smc", "infiniband_sdp", "fcoib", "lnet"];
        let text = output(command.args(guesses.into_iter().flat_map(|name| ["--disable-protocol", name])));
        text.lines().map(String::from).collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(tshark("udp", "udp.dstport"), ["5500".into()].into());
    let opcodes = ["0", "1", "2", "4", "6", "7", "8", "10", "17"];
    assert_eq!(tshark("udp", "infiniband.bth.opcode"), opcodes.map(String::from).into());
    let valid = "infiniband.bth.p_key == 0xffff && infiniband.invariant.crc && udp.length & 3 == 0 && ip.flags.df == 1";
    let faulty = format!("udp && (!({valid}) || _ws.malformed || _ws.expert.severity >= warning)");
    assert_eq!(tshark(&faulty, "frame.number"), [].into());
    assert_eq!(
        tshark("infiniband.reth", "infiniband.reth.dmalen"),
        ["1026", "24000"].map(String::from).into()
    );
}

fn an_mtu_too_small_for_an_fpga_is_refused() {
    for (mtu, fits) in [(4155, false), (4156, true)] {
        let hosts = Host::pair(mtu);
        let mut cluster = cluster(&hosts, "firmware");
        cluster.ranks[1].kind = accl_peer::cluster::RankKind::Fpga;
        let error = hosts[0].enter(|| accl_peer::listen(&cluster, 0)).err().map(|error| error.to_string());
        assert_eq!(error.is_none(), fits);
        assert!(error.is_none_or(|error| error.starts_with("rank 1") && error.contains("need 4156")));
    }
}

fn cluster(hosts: &[Host; 2], schedule: &str) -> Cluster {
    let ranks =
        hosts.each_ref().map(|host| format!("{{ kind = 'cpu', address = '{}:5500' }}", host.ip)).join(",");
    Cluster::parse(&format!("transport = 'roce'\ntimeout = '60s'\nschedule = '{schedule}'\nrank = [{ranks}]"))
        .unwrap()
}

fn run(hosts: &[Host; 2], schedule: &str, work: impl Fn(&Communicator) + Sync) {
    let cluster = cluster(hosts, schedule);
    let rank = |rank: usize| hosts[rank].enter(|| work(&accl_peer::join(&cluster, rank).unwrap()));
    std::thread::scope(|scope| {
        scope.spawn(|| rank(0));
        rank(1);
    });
}

fn allreduce(world: &Communicator, count: i32) {
    let mut values: Vec<i32> = (0..count).map(|index| index * (1 + world.rank() as i32)).collect();
    world.allreduce_in_place(&mut values, Function::Sum).unwrap();
    assert!(values.into_iter().eq((0..count).map(|index| 3 * index)));
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
