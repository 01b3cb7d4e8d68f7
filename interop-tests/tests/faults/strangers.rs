//! Traffic that no sound member would send.

use std::io::Write;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::time::{Duration, Instant};

use accl_peer::cluster::TransportKind::{self, Auto, Roce, Shm, Tcp};
use accl_protocol::header::Header;
use accl_testbed::Host;

use crate::Fault;
use crate::job::{DONE, Job, PATIENCE, errors, right};

pub const FAULTS: &[Fault] = &[
    Fault::new("Strangers come at start-up", at_start_up),
    Fault::new("Strangers come in mid-call", in_mid_call).between_hosts(),
    Fault::new("An outside host plays a rank", impostor).between_hosts(),
    Fault::new("A member sends a malformed message", |transport| spoiled(transport, "greetings")),
    Fault::new("A member announces 4 GiB", |transport| spoiled(transport, "oversized")),
    Fault::new("A sender runs far ahead", runs_ahead),
];

/// How many connections or datagrams come from each host.
const FLOOD: usize = 200;

/// No rank of these small jobs needs as much.
const MAX_KIBIBYTES: usize = 48 << 10;

fn at_start_up(transport: TransportKind) -> String {
    let mut job = Job::new(transport, 3);
    job.start([0, 1], &job.cluster(PATIENCE));
    job.order([0, 1], "connect; allreduce 1000 3; close");
    let _silent = [job.outside(), job.host(2)].map(|host| pester(&job, host));
    job.start([2], &job.cluster(PATIENCE));
    job.order([2], "connect; allreduce 1000 3; close");
    logged(&job, right(&job.answers(0..3)))
}

fn in_mid_call(transport: TransportKind) -> String {
    let job = Job::joined(transport, 3);
    let before = job.rank(0).descriptors();
    job.order([0, 1], "allreduce 100000 20");
    let _silent = [job.outside(), job.host(2)].map(|host| pester(&job, host));
    job.order([2], "allreduce 100000 20");
    let outcome = logged(&job, right(&job.answers(0..3)));
    assert!(job.rank(0).descriptors() < before + FLOOD / 5);
    job.all_do("close");
    outcome
}

/// A real rank, whose cluster file gives it the outside host's address, comes before rank 2 does.
fn impostor(transport: TransportKind) -> String {
    let mut job = Job::new(transport, 3);
    job.start([0, 1], &job.cluster(PATIENCE));
    job.order([0, 1], "connect; allreduce 1000 3; close");
    let claim = SocketAddr::from((job.outside().ip, job.address(2).port()));
    let cluster =
        job.cluster(Duration::from_secs(1)).replace(&job.address(2).to_string(), &claim.to_string());
    let impostor = job.spawn(job.outside(), 2, &cluster);
    impostor.order("connect");
    assert_ne!(impostor.answer(), DONE);
    job.start([2], &job.cluster(PATIENCE));
    job.order([2], "connect; allreduce 1000 3; close");
    logged(&job, right(&job.answers(0..3)))
}

fn spoiled(transport: TransportKind, how: &str) -> String {
    let mut job = Job::new(transport, 2);
    job.start(0..2, &job.cluster(PATIENCE));
    job.order([0], "connect; call bcast 100 i32 1 sum");
    job.order([1], &format!("connect-and-send {how}; call bcast 100 i32 1 sum"));
    let outcome = errors(
        &job.answers([0]),
        &["from rank 1: it sent malformed data", "a message of 4294967292 arrived"],
    );
    assert!(job.rank(0).kibibytes("VmHWM") < MAX_KIBIBYTES);
    outcome
}

/// The receiver is in a call meanwhile, which waits for another rank.
fn runs_ahead(transport: TransportKind) -> String {
    let job = Job::joined(transport, 3);
    job.order([0], "send 2 100");
    job.order([2], "call bcast 1 i32 1 sum; recv 0 100");
    assert_eq!(job.rank(0).answer_within(Duration::from_millis(1500)), None);
    job.order([1], "call bcast 1 i32 1 sum");
    right(&job.answers(0..3));
    assert!((0..3).all(|rank| job.rank(rank).kibibytes("VmHWM") < MAX_KIBIBYTES));
    "held back".into()
}

/// Sends rank 0 junk, nothing, and a well-formed message, many times over. Returns the connections
/// that stay open and silent.
fn pester(job: &Job, from: &Host) -> Vec<Box<dyn Write + Send>> {
    let (address, transport) = (job.address(0), job.transport);
    let message = [&Header { count: 64, src: 2, ..Header::default() }.encode()[..], &[7; 64]].concat();
    let junk: Vec<u8> = std::iter::repeat_with({
        let mut random = fastrand::Rng::with_seed(5);
        move || random.u8(..)
    })
    .take(1200)
    .collect();
    let texts = || [&junk[..], &[], &message, &junk[..9]].into_iter().cycle().take(FLOOD);
    let connect = || -> Box<dyn Write + Send> {
        match transport {
            Shm => {
                let name = net::SocketAddr::from_abstract_name(format!("accl-peer/{address}")).unwrap();
                Box::new(UnixStream::connect_addr(&name).unwrap())
            }
            _ => Box::new(TcpStream::connect(address).unwrap()),
        }
    };
    let from = if transport == Shm { job.host(0) } else { from };
    from.enter(|| {
        if !matches!(transport, Shm | Auto | Tcp) {
            let socket = UdpSocket::bind((from.ip, 0)).unwrap();
            texts().for_each(|text| _ = socket.send_to(text, address).unwrap());
        }
        if !matches!(transport, Shm | Auto | Tcp | Roce) {
            return Vec::new();
        }
        // The rank may have dropped the connection already.
        texts().for_each(|text| _ = connect().write_all(text));
        std::iter::repeat_with(connect).take(FLOOD / 2).collect()
    })
}

/// Checks that rank 0 has logged the strangers, and not each of them.
fn logged(job: &Job, outcome: String) -> String {
    let began = Instant::now();
    while !job.rank(0).log().contains("dropped a") {
        assert!(began.elapsed() < PATIENCE / 10, "nothing was logged: {}", job.rank(0).log());
        std::thread::sleep(Duration::from_millis(10));
    }
    assert!(job.rank(0).log().lines().count() < FLOOD / 4, "{}", job.rank(0).log());
    outcome + ", logged"
}
