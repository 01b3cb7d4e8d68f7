//! Targets that play the other end of a connection, on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

use accl_interop::agent::{Agent, Backer, CpuRank, Setup, serve};
use accl_interop::host::{self, Device, Host, HostError, Limit, Order};
use accl_interop::trace::Hex;
use accl_peer::Function;
use accl_peer::cluster::{Cluster, RankKind, TransportKind};
use accl_protocol::header::{Header, WORD};
use accl_transports::emulator::zmtp::{Connection, Role};
use accl_transports::{Member, Network, Transport};
use socket2::SockRef;

/// Loopback takes this much without a reader, so that a target needs no second thread.
const MAX_WRITE: usize = 32 << 10;

/// No input has anything to wait for.
const BRIEF: Duration = Duration::from_millis(2);

/// What comes to a rank's TCP port, from an FPGA or a CPU rank. The first byte picks which, and the size of writes.
pub fn tcp(input: &[u8]) {
    static ADDRESS: LazyLock<SocketAddr> = LazyLock::new(|| alone(TransportKind::Tcp).ranks[0].address);
    let Some((&choice, input)) = input.split_first() else { return };
    let (other, kind) = (listener(), [RankKind::Fpga, RankKind::Cpu][usize::from(choice & 1)]);
    let network = Network {
        local: 0,
        members: vec![
            Member { kind: RankKind::Cpu, address: *ADDRESS, max_segment_size: 1024 },
            Member { kind, address: other.local_addr().expect("it is bound"), max_segment_size: 1024 },
        ],
        timeout: BRIEF,
        linger: Duration::ZERO,
        settle: Duration::ZERO,
        tcp_build: None,
        rx_buffer_count: 16,
        pacing_rate: 1 << 30,
    };
    let listening = accl_transports::tcp::listen(&network).expect("a port of our own");
    let mut socket = abrupt(TcpStream::connect(*ADDRESS).expect("it listens"));
    let (first, rest) = input.split_at(input.len().min(64));
    socket.write_all(first).expect("there is room");
    let Ok(mut transport) = listening.connect() else { return };
    let _dialled = (kind == RankKind::Fpga).then(|| other.accept().map(|(socket, _)| abrupt(socket)));
    let mut left = 0;
    for piece in rest.chunks(1 + 37 * usize::from(choice >> 1)).take(300).chain([&[][..]]) {
        let _ = if piece.is_empty() { socket.shutdown(Shutdown::Write) } else { socket.write_all(piece) };
        transport.progress();
        if receive(&mut *transport, &mut left).is_none() {
            return;
        }
    }
}

/// What a CPU rank sends to a whole rank that is making calls. If the first byte is even, its greeting (X2) is right.
pub fn member(input: &[u8]) {
    static PAIR: LazyLock<Cluster> =
        LazyLock::new(|| Cluster::local(2, TransportKind::Tcp).expect("free ports"));
    static HELLO: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut sent = Vec::new();
        let _ = meet(&[]).read_to_end(&mut sent);
        let header =
            sent[WORD..].first_chunk().and_then(|word| Header::decode(word).ok()).expect("a greeting");
        sent[WORD..][..WORD + header.payload_len()].into()
    });

    fn meet(bytes: &[u8]) -> TcpStream {
        let listener = accl_peer::listen(&PAIR, 0).expect("a port of our own");
        let mut socket = abrupt(TcpStream::connect(PAIR.ranks[0].address).expect("it listens"));
        let greeting = [&b"accl-peer link 1\x02\0\0\0\x01"[..], &[0; 43]].concat();
        socket.write_all(&[&greeting, bytes].concat()).expect("there is room");
        socket.shutdown(Shutdown::Write).expect("it is connected");
        if let Ok(world) = listener.connect() {
            let _ = world.barrier().and_then(|()| world.allreduce_in_place(&mut [1i32; 4], Function::Sum));
            let _ = world.recv(&mut [0i32; 4], 1, 5);
        }
        socket
    }

    if let Some((choice, input)) = input[..input.len().min(MAX_WRITE)].split_first() {
        meet(&[if choice % 2 == 0 { &HELLO[..] } else { &[] }, input].concat());
    }
}

/// What comes to a ZeroMQ socket. The first byte picks its type.
pub fn zmtp(input: &[u8]) {
    let Some((&choice, input)) = input.split_first() else { return };
    let (ours, _theirs) = fed(input);
    let role = [Role::Pub, Role::Sub, Role::Req, Role::Rep][usize::from(choice % 4)];
    let mut connection = Connection::new(ours, role).expect("it is connected");
    while let Ok(Some(_)) = connection.receive() {
        let _ = connection.flush();
    }
}

/// Requests to `accl-emu`, one on each line.
pub fn command_socket(input: &[u8]) {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| alone(TransportKind::Shm));
    accl_emu::fuzzing::requests(input, &CLUSTER);
}

/// Requests to the agent of a real rank.
pub fn agent_server(input: &[u8]) {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| alone(TransportKind::Shm));
    let (ours, _theirs) = fed(input);
    ours.set_write_timeout(Some(BRIEF)).expect("a timeout");
    let _ = serve(&ours, &mut Lenient(CpuRank::new(&CLUSTER, 0), Setup::new(&CLUSTER, 0)), BRIEF);
}

/// An agent's replies to a whole session.
pub fn agent_client(input: &[u8]) {
    static SETUP: LazyLock<Setup> = LazyLock::new(|| Setup::new(&alone(TransportKind::Shm), 0));
    let (agent, limit) = (listener(), Limit::new(Duration::from_secs(60)));
    let address = agent.local_addr().expect("it is bound");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut socket = abrupt(agent.accept().expect("the client dials").0);
            // The end of a line, since a client dials again if its first request gets no answer.
            let _ = socket.write_all(&[&input[..input.len().min(MAX_WRITE)], b"\n"].concat());
            let _ = socket.shutdown(Shutdown::Write).and_then(|()| socket.read_to_end(&mut Vec::new()));
        });
        let _ = Agent::open(address, &SETUP, &limit).and_then(|mut agent| {
            agent.connect(&limit)?;
            agent.communicator(&[0], &limit)?;
            agent.prepare(Vec::new(), &limit)?;
            agent.run(1, &limit)?;
            agent.outputs(&limit)
        });
    });
}

/// Takes what has come from rank 1, of whose current payload `left` bytes are due. `None` once the link has ended.
fn receive(transport: &mut dyn Transport, left: &mut usize) -> Option<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let room = buffer.len().min(*left);
        if room == 0 {
            let Some(header) = transport.header(1).ok()? else { return Some(()) };
            *left = header.payload_len();
        } else {
            match transport.read(1, &mut buffer[..room]).ok()? {
                0 => return Some(()),
                len => *left -= len,
            }
        }
    }
}

/// A rank that starts whatever port a `setup` names, since each process has another.
struct Lenient(CpuRank, Setup);

/// A host that turns down work which is within the protocol's limits, but would slow a fuzzer down.
struct Modest(Box<dyn Host>);

impl Backer for Lenient {
    fn setup(&mut self, setup: &Setup) -> host::Result<Device> {
        self.0.setup(&Setup { ranks: self.1.ranks.clone(), ..setup.clone() })
    }

    fn connect(&mut self) -> host::Result<Box<dyn Host>> {
        Ok(Box::new(Modest(self.0.connect()?)))
    }
}

impl Host for Modest {
    fn device(&self) -> Device {
        self.0.device()
    }

    fn communicator(&mut self, nodes: &[usize], limit: &Limit) -> host::Result<usize> {
        self.0.communicator(nodes, limit)
    }

    fn prepare(&mut self, orders: Vec<Order>, limit: &Limit) -> host::Result<()> {
        let buffers = orders.iter().flat_map(|order| [&order.input, &order.operand, &order.output]);
        if buffers.map(|buffer| buffer.bytes).sum::<usize>() > 1 << 16 {
            return Err(HostError::failed("too large"));
        }
        self.0.prepare(orders, limit)
    }

    fn run(&mut self, repeat: usize, limit: &Limit) -> host::Result<Vec<Duration>> {
        self.0.run(repeat.min(2), limit)
    }

    fn outputs(&mut self, limit: &Limit) -> host::Result<Vec<Hex>> {
        self.0.outputs(limit)
    }
}

/// A cluster of one, at a port that no other test has.
fn alone(transport: TransportKind) -> Cluster {
    let mut cluster = Cluster::local(1, transport).expect("a free port");
    cluster.timeout = BRIEF;
    cluster
}

fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").expect("a free port")
}

/// A socket at which `input` and then the end have arrived, and its other end.
fn fed(input: &[u8]) -> (TcpStream, TcpStream) {
    let listener = listener();
    let mut theirs = abrupt(listener.local_addr().and_then(TcpStream::connect).expect("it listens"));
    theirs.write_all(&input[..input.len().min(MAX_WRITE)]).expect("there is room");
    theirs.shutdown(Shutdown::Write).expect("it is connected");
    (abrupt(listener.accept().expect("it has dialled").0), theirs)
}

/// Makes `socket` close with a reset, or thousands of connections a second would use up the ports.
fn abrupt(socket: TcpStream) -> TcpStream {
    SockRef::from(&socket).set_linger(Some(Duration::ZERO)).expect("an option");
    socket.set_nodelay(true).expect("an option");
    socket
}
