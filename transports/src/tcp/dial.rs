//! Dialling one CPU rank until it answers (T1, T7).

use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use accl_protocol::Node;
use socket2::Socket;

use super::door::{FirstWord, bind, new_socket};
use crate::greeting::Greeting;
use crate::process::{Descriptor, is_out_of_descriptors};
use crate::route::patience;
use crate::{Network, StartError, Watch, sys};

/// How long one try may go unanswered. The kernel's own retries grow to a minute apart.
const TRY: Duration = Duration::from_secs(5);

pub(super) struct Dial {
    pub node: Node,
    /// What happened on the last try.
    pub outcome: String,
    began: Instant,
    state: State,
}

enum State {
    Resting { until: Instant },
    Connecting { word: FirstWord, until: Instant },
    Greeted(FirstWord),
}

impl Dial {
    pub fn new(node: Node) -> Self {
        let began = Instant::now();
        Self { node, outcome: "it did not answer".into(), began, state: State::Resting { until: began } }
    }

    /// Goes as far as it can without waiting, and returns the connection once it is ready for messages.
    pub fn advance(&mut self, network: &Network) -> Result<Option<Arc<Descriptor<TcpStream>>>, StartError> {
        match self.step(network) {
            Err(StartError::System(error)) if !is_out_of_descriptors(&error) => {
                self.outcome = error.to_string();
                self.state = State::Resting { until: Instant::now() + patience(self.began.elapsed()) };
                Ok(None)
            }
            other => other,
        }
    }

    pub fn watch(&self, watch: &mut Watch) {
        match &self.state {
            State::Resting { until } => watch.at_most(until.saturating_duration_since(Instant::now())),
            State::Connecting { word, until } => {
                watch.writable(&word.socket);
                watch.at_most(until.saturating_duration_since(Instant::now()));
            }
            State::Greeted(word) => watch.readable(&word.socket),
        }
    }

    fn step(&mut self, network: &Network) -> Result<Option<Arc<Descriptor<TcpStream>>>, StartError> {
        let now = Instant::now();
        self.state = match std::mem::replace(&mut self.state, State::Resting { until: now }) {
            State::Resting { until } if now < until => State::Resting { until },
            State::Resting { .. } => {
                let socket = new_socket(network.address())?;
                // The port is then chosen by `connect`, which can use one port for many peers. `bind` cannot.
                sys::set_option(&socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
                let word = begin(socket, network, self.node)?;
                State::Connecting { word, until: now + TRY }
            }
            State::Connecting { word, until } => match is_connected(&word.socket)? {
                false if now < until => State::Connecting { word, until },
                false => return Err(io::Error::other("it did not answer").into()),
                true => {
                    (&**word.socket).write_all(&Greeting::encode(network, self.node))?;
                    self.outcome = "something listens there, but did not return this rank's greeting".into();
                    State::Greeted(word)
                }
            },
            State::Greeted(mut word) => match word.poll()?.map(|bytes| Greeting::decode(bytes)) {
                None => State::Greeted(word),
                Some(None) => return Err(io::Error::other("what listens there is not a CPU rank").into()),
                Some(Some(greeting)) => {
                    greeting
                        .check(network, self.node)
                        .map_err(|reason| network.unusable(self.node, reason))?;
                    return Ok(Some(word.socket));
                }
            },
        };
        Ok(None)
    }
}

/// Starts to connect `socket` to `node`, from this rank's IP address.
pub(super) fn begin(socket: Descriptor<Socket>, network: &Network, node: Node) -> io::Result<FirstWord> {
    let mut from = network.address();
    from.set_port(0);
    bind(&socket, from)?;
    check_source(&socket, network)?;
    match socket.connect(&network.members[node].address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => check_source(&socket, network)?,
    }
    FirstWord::new(socket.convert())
}

/// From a rank's port, a dial could connect to itself, or be mistaken for that rank.
fn check_source(socket: &Socket, network: &Network) -> io::Result<()> {
    let source = socket.local_addr()?.as_socket();
    if network.members.iter().all(|member| Some(member.address) != source) {
        return Ok(());
    }
    // No `TIME_WAIT` may stay behind at that port.
    socket.set_linger(Some(Duration::ZERO))?;
    Err(io::Error::other("the kernel offered a rank's own port to dial from"))
}

/// Whether a connection that was begun is open. Fails if it never will be.
pub(super) fn is_connected(socket: &TcpStream) -> io::Result<bool> {
    socket.take_error()?.map_or(Ok(socket.peer_addr().is_ok()), Err)
}
