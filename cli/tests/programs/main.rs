//! Whole programs under `accl run`: the library's examples, and the twin of an MPI program.
//!
//! They are compiled into this binary, which is one of their ranks when [`PROGRAM`] is set. A test that
//! needs something which this host lacks shows as ignored.

#[path = "../../../peer/examples/mixed.rs"]
mod mixed;
#[path = "../../../peer/examples/pingpong.rs"]
mod pingpong;
#[path = "../../../peer/examples/stencil.rs"]
mod stencil;
mod twin;
#[path = "../../../peer/examples/work_queue.rs"]
mod work_queue;

use std::error::Error;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::Duration;
use std::{env, fs, thread};

use accl_interop::host::{EmulatorHost, Host, Limit, Memory, Order};
use accl_interop::trace::Hex;
use accl_peer::cluster::{Cluster, TransportKind};
use accl_peer::{Call, DType, Op, RankKind};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

/// The variable that names the program to be a rank of.
const PROGRAM: &str = "ACCL_TEST_PROGRAM";

fn main() -> Result<(), Box<dyn Error>> {
    match env::var(PROGRAM).as_deref() {
        Ok("mixed") => return mixed::main(),
        Ok("pingpong") => return pingpong::main(),
        Ok("stencil") => return stencil::main(),
        Ok("twin") => return twin::main(),
        Ok("work_queue") => return work_queue::main(),
        _ => {}
    }
    let example = |name: &'static str, sizes: &'static [usize], verdict: &'static str| {
        Trial::test(name, move || {
            for (ranks, transport) in sizes.iter().zip(["shm", "tcp", "udp", "auto"]) {
                let printed = printed(run(name, *ranks, transport)?);
                assert!(printed.contains(verdict), "{ranks} ranks printed {printed:?}");
            }
            Ok(())
        })
    };
    let trials = vec![
        example("pingpong", &[2, 2], "1048576 bytes"),
        example("stencil", &[2, 3, 4, 7], "ranks match one rank to the bit"),
        example("work_queue", &[2, 5, 3, 8], "78498 primes"),
        example("mixed", &[2, 3, 4, 5], "blocks are correct, 0 of them from FPGAs"),
        Trial::test("pingpong_needs_two_ranks", || {
            let output = run("pingpong", 3, "auto")?;
            assert!(
                !output.status.success() && String::from_utf8(output.stderr)?.contains("exactly 2 ranks")
            );
            Ok(())
        }),
        Trial::ignorable_test("mixed_with_emulator_ranks", mixed_with_emulator_ranks),
        Trial::ignorable_test("results_equal_open_mpis", results_equal_open_mpis),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn mixed_with_emulator_ranks() -> Result<Completion, Failed> {
    let Some(emulator) = env::var_os("ACCL_EMULATOR_PATH").filter(|path| !path.is_empty()) else {
        return Ok(Completion::ignored_with("did NOT run: ACCL_EMULATOR_PATH is not set"));
    };
    let cases: [(_, _, &[usize]); 3] = [
        (TransportKind::EmulatorTcp, 2, &[1]),
        (TransportKind::EmulatorUdp, 3, &[0, 2]),
        (TransportKind::EmulatorRdma, 4, &[1, 3]),
    ];
    for (transport, size, fpgas) in cases {
        let (mut cluster, limit) = (Cluster::local(size, transport)?, Limit::new(Duration::from_secs(300)));
        fpgas.iter().for_each(|&rank| cluster.ranks[rank].kind = RankKind::Fpga);
        cluster.timeout = Duration::from_secs(120);
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, cluster.to_toml())?;
        let backend = accl_interop::rig::backend(transport).ok_or("it is an emulator's transport")?;
        let mut hosts = Vec::new();
        for &rank in fpgas {
            let mut host = EmulatorHost::start(Path::new(&emulator), backend, &cluster, rank)?;
            host.set_up(&limit)?;
            hosts.push((rank, host));
        }
        // Emulators drop what they send each other before they have connected, and give no sign of that (Z2).
        thread::sleep(Duration::from_millis(500));
        let cpus = Vec::from_iter((0..size).filter(|rank| !fpgas.contains(rank)));
        let mut programs = Vec::new();
        for rank in &cpus {
            let mut command = Command::new(env::current_exe()?);
            command.env_clear().env(PROGRAM, "mixed").env("ACCL_CLUSTER", file.path());
            command.env("ACCL_RANK", rank.to_string()).stdout(Stdio::piped()).stderr(Stdio::piped());
            programs.push(command.spawn()?);
        }
        thread::scope(|scope| {
            for (rank, host) in &mut hosts {
                scope.spawn(|| host_of_mixed(host, (*rank, size), cpus[0], &limit));
            }
        });
        let outputs =
            Vec::from_iter(programs.into_iter().map(|rank| printed(rank.wait_with_output().unwrap())));
        assert_eq!(
            outputs.concat(),
            format!("all {size} blocks are correct, {} of them from FPGAs\n", fpgas.len())
        );
    }
    Ok(Completion::Completed)
}

/// Makes the calls that `mixed` asks of an FPGA's host, each on the output of the one before.
fn host_of_mixed(host: &mut EmulatorHost, seat: (usize, usize), root: usize, limit: &Limit) {
    let mut block = Hex::default();
    for op in [Op::Scatter, Op::Combine, Op::Gather] {
        let mut call = Call::new(op, mixed::COUNT, DType::F32);
        call.root = root;
        let mut order = Order::new(0, &call, seat, [Memory::Device; 2]);
        (order.input.data, order.operand.data) = (block.clone(), block);
        host.prepare(vec![order], limit).and_then(|()| host.run(1, limit)).unwrap();
        block = host.outputs(limit).unwrap().remove(0);
    }
}

fn results_equal_open_mpis() -> Result<Completion, Failed> {
    let says = |program, words| {
        let output = Command::new(program).arg("--version").output();
        output.is_ok_and(|output| {
            output.status.success() && String::from_utf8_lossy(&output.stdout).contains(words)
        })
    };
    if !says("mpicc", "") || !says("mpirun", "open-mpi.org") {
        return Ok(Completion::ignored_with("did NOT run: Open MPI's mpicc and mpirun are not installed"));
    }
    let folder = tempfile::tempdir()?;
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/twin.c");
    printed(
        Command::new("mpicc")
            .args([source, "-Wall", "-Werror", "-o", "twin"])
            .current_dir(&folder)
            .output()?,
    );
    for ranks in [2, 3, 5] {
        let output = Command::new("mpirun")
            .args(["-n", &ranks.to_string(), "--oversubscribe", "--bind-to", "none", "./twin"])
            // It must run in a container with few cores, and keep to shared memory and loopback.
            .envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")])
            .envs([("OMPI_MCA_mpi_yield_when_idle", "1"), ("OMPI_MCA_oob_tcp_if_include", "lo")])
            .envs([("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,vader")])
            // Its vector code saturates sums of bytes, where its scalar code wraps.
            .env("OMPI_MCA_op", "^avx")
            .current_dir(&folder)
            .output()?;
        let (theirs, ours) = (printed(output), printed(run("twin", ranks, "auto")?));
        assert_eq!([&ours, &theirs].map(|text| text.lines().count()), [twin::RESULTS * ranks; 2]);
        ours.lines().zip(theirs.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs, "{ranks} ranks"));
    }
    Ok(Completion::Completed)
}

fn run(program: &str, ranks: usize, transport: &str) -> std::io::Result<Output> {
    let flags = format!("run -n {ranks} --transport {transport} --timeout 60s --");
    let mut command = Command::new(env!("CARGO_BIN_EXE_accl"));
    command.args(flags.split(' ')).arg(env::current_exe()?).env_clear().env(PROGRAM, program).output()
}

/// The standard output of a command that must have succeeded.
#[track_caller]
fn printed(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
