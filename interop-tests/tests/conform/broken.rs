//! A peer that is broken on purpose, tested through the agent protocol as anyone's would be.

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use accl_interop::agent::{Backer, Setup, serve};
use accl_interop::conform::{self, Options, Target, Verdict};
use accl_interop::host::{self, CpuHost, Device, Host, Limit, Order};
use accl_interop::intercept::Interceptor;
use accl_interop::trace::Hex;
use accl_peer::cluster::{Cluster, ClusterBuilder, Family, TransportKind};
use accl_peer::{Function, Listener, Op, TAG_ANY};
use accl_protocol::Node;
use accl_protocol::header::{Header, Kind};
use accl_protocol::links::{Hint, LinkError, Links, Taken};

/// In each id, `f` is the seat of the peer under test.
const CASES: [&str; 8] = [
    "C1/send-eager-f32/cf",
    "C1/send-eager-f32/fc",
    "H3/send-eager-tag-any/fc",
    "E1/send-at-eager-limit/cf",
    "E1/send-at-eager-limit/fc",
    "A1/reduce-operand-order/ccf",
    "C7/reduce-eager-root0/ccf",
    "C11/barrier-first-is-late/fc",
];

#[test]
fn a_sound_peer_fails_nothing() {
    assert_fails(Defect::None, &[]);
}

#[test]
fn a_wrong_sequence_number_fails_every_eager_sender() {
    let wrong = "from rank 1 to rank 0, message 0 is eager with count 28, tag 5, src 0, seqn 1; expected";
    let others = [2, 4, 5, 6].map(|case| (CASES[case], "seqn 1; expected"));
    assert_fails(Defect::Sequence, &[&[(CASES[1], wrong)], &others[..]].concat());
}

/// The receiver accepts these messages, and its output is right.
#[test]
fn a_wrong_cut_fails_only_long_sends() {
    assert_fails(Defect::Cut, &[(CASES[4], "message 0 is eager with count 512")]);
}

/// So it does these (M2).
#[test]
fn a_wrong_tag_fails_only_tagged_sends() {
    assert_fails(
        Defect::Tag,
        &[(CASES[1], "tag 4294967295, src 0, seqn 0; expected eager with count 28, tag 5")],
    );
}

#[test]
fn swapped_operands_fail_only_where_they_tie() {
    assert_fails(Defect::OperandOrder, &[(CASES[5], "rank 0: the output of reduce (max) of 24 f32")]);
}

#[test]
fn a_hang_ends_at_the_deadline_and_the_run_goes_on() {
    let verdicts = verdicts(Defect::Silent, &[CASES[1], CASES[7]], Duration::from_secs(3));
    assert!(
        matches!(&verdicts[0].1, Verdict::Fail(text) if text.contains("message 0 is missing")),
        "{verdicts:?}"
    );
    assert_eq!(verdicts[1].1, Verdict::Pass);
}

/// Asserts that exactly these of [`CASES`] fail, each with these words among its findings.
#[track_caller]
fn assert_fails(defect: Defect, expected: &[(&str, &str)]) {
    for (id, verdict) in verdicts(defect, &CASES, Duration::from_secs(60)) {
        match (expected.iter().find(|pair| pair.0 == id), &verdict) {
            (Some((_, words)), Verdict::Fail(findings)) if findings.contains(words) => {}
            (None, Verdict::Pass) => {}
            (expected, _) => panic!("{id}: {verdict:?}; expected {expected:?}"),
        }
    }
}

fn verdicts(defect: Defect, ids: &[&str], deadline: Duration) -> Vec<(String, Verdict)> {
    let cases = Vec::from_iter(conform::cases().into_iter().filter(|case| ids.contains(&&*case.id)));
    assert_eq!(cases.len(), ids.len());
    let cluster =
        ClusterBuilder::new().transport(TransportKind::Tcp).schedule(Family::Firmware).local(3).unwrap();
    let (door, over) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap(), AtomicBool::new(false));
    let address = door.local_addr().unwrap();
    let target = Target::Cluster { cluster: Box::new(cluster.clone()), agents: [(PEER, address)].into() };
    let options = Options { deadline, start_timeout: Duration::from_secs(60), jobs: 1, record: None };
    let report = std::thread::scope(|scope| {
        scope.spawn(|| {
            for socket in door.incoming().take_while(|_| !over.load(Ordering::SeqCst)) {
                let mut peer = Peer { cluster: &cluster, defect, listener: None };
                // After a failure the client leaves without its reply.
                let _ = serve(&socket.unwrap(), &mut peer, deadline);
            }
        });
        let report = conform::run(&target, &cases, &options, &|_| {});
        over.store(true, Ordering::SeqCst);
        TcpStream::connect(address).unwrap();
        report
    });
    report.unwrap().results.into_iter().map(|result| (result.id, result.verdict)).collect()
}

const PEER: Node = 1;

#[derive(Clone, Copy, PartialEq)]
enum Defect {
    None,
    /// Its eager messages count from 1.
    Sequence,
    /// It cuts at 512 bytes.
    Cut,
    /// It sends every message with the any-tag.
    Tag,
    /// In a chain it passes on `received max own`.
    OperandOrder,
    /// It sends no eager message.
    Silent,
}

struct Peer<'a> {
    cluster: &'a Cluster,
    defect: Defect,
    listener: Option<Listener>,
}

impl Backer for Peer<'_> {
    fn setup(&mut self, _: &Setup) -> host::Result<Device> {
        self.listener = Some(accl_peer::listen(self.cluster, PEER).unwrap());
        Ok(Device::Software)
    }

    fn connect(&mut self) -> host::Result<Box<dyn Host>> {
        let (defect, own) = (self.defect, Own::default());
        let wrap = |inner| Wire { defect, own: own.clone(), extra: HashMap::new() }.wrap(inner);
        Ok(Box::new(Spy(CpuHost::new(self.listener.take().unwrap().connect_through(wrap).unwrap()), own)))
    }
}

/// The peer's input, if its call is a reduce that takes the max.
type Own = Arc<Mutex<Vec<u8>>>;

/// A host that tells the wire its input.
struct Spy(CpuHost, Own);

impl Host for Spy {
    fn device(&self) -> Device {
        self.0.device()
    }

    fn communicator(&mut self, nodes: &[Node], limit: &Limit) -> host::Result<usize> {
        self.0.communicator(nodes, limit)
    }

    fn prepare(&mut self, orders: Vec<Order>, limit: &Limit) -> host::Result<()> {
        let chain = orders.iter().find(|order| order.op == Op::Reduce && order.function == Function::Max);
        *self.1.lock().unwrap() = chain.map(|order| order.input.contents()).unwrap_or_default();
        self.0.prepare(orders, limit)
    }

    fn run(&mut self, repeat: usize, limit: &Limit) -> host::Result<Vec<Duration>> {
        self.0.run(repeat, limit)
    }

    fn outputs(&mut self, limit: &Limit) -> host::Result<Vec<Hex>> {
        self.0.outputs(limit)
    }
}

/// Rewrites eager messages.
struct Wire {
    defect: Defect,
    own: Own,
    /// By link and communicator: how many more messages were sent than the rank knows of.
    extra: HashMap<(Node, u64), u32>,
}

impl Interceptor for Wire {
    fn send(
        &mut self,
        links: &mut dyn Links,
        to: Node,
        header: &Header,
        payload: &[u8],
        hint: Hint,
    ) -> Result<Taken, LinkError> {
        let (mut header, mut payload, mut cut) = (*header, payload.to_vec(), usize::MAX);
        match self.defect {
            _ if header.kind != Kind::Eager => return links.send(to, &header, &payload, hint),
            Defect::None => {}
            Defect::Sequence => header.seqn += 1,
            Defect::Cut => cut = 512,
            Defect::Tag => header.tag = TAG_ANY,
            Defect::OperandOrder => {
                for (sent, own) in
                    payload.as_chunks_mut().0.iter_mut().zip(self.own.lock().unwrap().as_chunks().0)
                {
                    *sent = if f32::from_le_bytes(*sent) > f32::from_le_bytes(*own) { *sent } else { *own };
                }
            }
            Defect::Silent => return Ok(Taken::All),
        }
        let extra = self.extra.entry((to, header.stamp.context.get())).or_default();
        for (index, part) in payload.chunks(cut).enumerate() {
            *extra += u32::from(index > 0);
            let header = Header { count: part.len() as u32, seqn: header.seqn + *extra, ..header };
            assert_eq!(links.send(to, &header, part, Hint::default())?, Taken::All);
        }
        Ok(Taken::All)
    }
}
