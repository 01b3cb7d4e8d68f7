//! The sockets of the user's kernel (Z6): it subscribes to our output, and publishes our input.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use accl_transports::Watch;
use accl_transports::emulator::packet;
use accl_transports::emulator::zmtp::{Connection, Publisher, Role};

use crate::Error;
use crate::device::Device;

/// How often an absent kernel is looked for. It is libzmq's interval, on which kernels rely.
const REDIAL: Duration = Duration::from_millis(100);
/// Output stays in its queue while a subscriber is this many bytes behind.
const MAX_BACKLOG: usize = 1 << 20;

/// Serves both sockets. With no `input` address, the input is the output looped back.
pub fn run(device: &Device, mut output: Publisher, input: Option<SocketAddr>) -> Result<(), Error> {
    let bell = device.lock().streams.bell.clone();
    let mut input = input.map(|address| Input { address, connection: None, due: Instant::now() });
    loop {
        let mut watch = Watch::new(Duration::MAX);
        bell.clear();
        output.progress();
        publish(device, &mut output);
        if let Some(input) = &mut input {
            input.receive(device, &mut watch).map_err(|error| {
                Error::Failed(format!(
                    "rank {}: the kernel at {}: {error}",
                    device.config.rank, input.address
                ))
            })?;
        }
        output.watch(&mut watch);
        watch.readable(&bell);
        watch.sleep();
    }
}

fn publish(device: &Device, output: &mut Publisher) {
    loop {
        let has_room = |id: u8| {
            // A subscription is to a prefix.
            let topic = id.to_string().into_bytes();
            (0..=topic.len()).all(|len| output.backlog(&topic[..len]).unwrap_or(0) < MAX_BACKLOG)
        };
        let Some((id, bytes)) = device.lock().streams.next_output(has_room) else { return };
        output.send(&[id.to_string().as_bytes(), &packet::encode_data(&bytes)]);
        output.flush();
    }
}

struct Input {
    address: SocketAddr,
    connection: Option<Connection>,
    /// When to dial again.
    due: Instant,
}

impl Input {
    /// Takes what has come. A kernel may come and go, but must not garble its data.
    fn receive(&mut self, device: &Device, watch: &mut Watch) -> io::Result<()> {
        if self.connection.is_none() && Instant::now() >= self.due {
            self.due = Instant::now() + REDIAL;
            self.connection = Connection::dial(self.address, Role::Sub).ok();
            self.connection.iter_mut().for_each(|connection| connection.subscribe(b""));
        }
        while let Some(connection) = &mut self.connection {
            match connection.receive().and_then(|message| connection.flush().map(|_| message)) {
                Ok(Some(frames)) => {
                    let (_, bytes) = packet::decode(&frames).map_err(io::Error::other)?;
                    device.lock().streams.feed(bytes)?;
                    device.changed.notify_all();
                }
                Ok(None) => {
                    connection.watch(watch);
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::InvalidData && connection.is_settled() => {
                    return Err(error);
                }
                Err(_) => self.connection = None,
            }
        }
        watch.at_most(self.due.saturating_duration_since(Instant::now()));
        Ok(())
    }
}
