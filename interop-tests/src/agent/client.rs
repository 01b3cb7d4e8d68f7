//! Driving a rank through its agent.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use accl_protocol::Node;

use super::{MAX_LINE_BYTES, Reply, Request, Setup, line};
use crate::host::{Device, Host, HostError, Limit, Order, Result};
use crate::trace::Hex;

/// How long one try to reach an agent may take.
const DIAL: Duration = Duration::from_secs(2);

/// One session with an agent. Dropping it ends the session (G8).
pub struct Agent {
    socket: BufReader<TcpStream>,
    address: SocketAddr,
    device: Device,
    /// How many calls are prepared.
    calls: usize,
}

impl Agent {
    /// Waits for the agent at `address`, and tells it of the cluster (G2).
    pub fn open(address: SocketAddr, setup: &Setup, limit: &Limit) -> Result<Self> {
        loop {
            // An agent that is on its way out may take the connection, and drop it.
            let error = match Self::greet(address, setup, limit) {
                Ok(outcome) => return outcome,
                Err(error) => error,
            };
            limit.check(format_args!("the wait for its agent at {address} ({error})"))?;
            std::thread::sleep(Limit::GLANCE);
        }
    }

    /// Has the rank reach the others (G3). Every rank must do so at the same time.
    pub fn connect(&mut self, limit: &Limit) -> Result<()> {
        self.ask(&Request::Connect, "connect", limit, |_| Some(()))
    }

    fn greet(address: SocketAddr, setup: &Setup, limit: &Limit) -> io::Result<Result<Self>> {
        let socket = TcpStream::connect_timeout(&address, DIAL)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(Limit::GLANCE))?;
        socket.set_write_timeout(Some(Limit::GLANCE))?;
        let mut agent = Self { socket: BufReader::new(socket), address, device: Device::Software, calls: 0 };
        let reply = agent.exchange(&Request::Setup(setup.clone()), "setup", limit)?;
        let device = reply.and_then(|reply| agent.field(&reply, "setup", |reply| reply.device));
        Ok(device.map(|device| Self { device, ..agent }))
    }

    /// Makes the request called `name`, and takes `field` of its reply.
    fn ask<T>(
        &mut self,
        request: &Request,
        name: &str,
        limit: &Limit,
        field: fn(Reply) -> Option<T>,
    ) -> Result<T> {
        let reply = self.exchange(request, name, limit);
        let reply =
            reply.map_err(|error| HostError::Failed(format!("its agent at {}: {error}", self.address)))?;
        self.field(&reply?, name, field)
    }

    fn field<T>(&self, reply: &[u8], name: &str, field: fn(Reply) -> Option<T>) -> Result<T> {
        let bad = |reason: &dyn std::fmt::Display| {
            HostError::Failed(format!("its agent at {} gave a bad reply to `{name}`: {reason}", self.address))
        };
        match serde_json::from_slice(reply).map_err(|error| bad(&error))? {
            Reply { error: Some(error), .. } => Err(error),
            reply => field(reply).ok_or_else(|| bad(&"a field is missing")),
        }
    }

    /// Sends a request and returns the line that answers it. The outer error is the connection's.
    fn exchange(&mut self, request: &Request, name: &str, limit: &Limit) -> io::Result<Result<Vec<u8>>> {
        let (request, mut sent, mut reply) = (line(request)?, 0, Vec::new());
        while reply.last() != Some(&b'\n') {
            if let Err(error) = limit.check(format_args!("`{name}` on its agent at {}", self.address)) {
                return Ok(Err(error));
            }
            let moved = if sent < request.len() {
                self.socket.get_mut().write(&request[sent..]).inspect(|len| sent += len)
            } else {
                (&mut self.socket).take((MAX_LINE_BYTES - reply.len()) as u64).read_until(b'\n', &mut reply)
            };
            match moved {
                Ok(0) if reply.len() == MAX_LINE_BYTES => {
                    return Err(io::Error::other("its reply is too long"));
                }
                Ok(0) => return Err(io::Error::other("it closed the connection")),
                Err(error) if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    return Err(error);
                }
                _ => {}
            }
        }
        Ok(Ok(reply))
    }
}

impl Host for Agent {
    fn device(&self) -> Device {
        self.device
    }

    fn communicator(&mut self, nodes: &[Node], limit: &Limit) -> Result<usize> {
        self.ask(&Request::Communicator { ranks: nodes.into() }, "communicator", limit, |reply| reply.comm)
    }

    fn prepare(&mut self, calls: Vec<Order>, limit: &Limit) -> Result<()> {
        self.calls = calls.len();
        self.ask(&Request::Prepare { calls }, "prepare", limit, |_| Some(()))
    }

    fn run(&mut self, repeat: usize, limit: &Limit) -> Result<Vec<Duration>> {
        let times = self.ask(&Request::Run { repeat }, "run", limit, |reply| reply.nanoseconds)?;
        if times.len() != repeat * self.calls {
            return Err(HostError::Failed(format!(
                "its agent timed {} of {} calls",
                times.len(),
                repeat * self.calls
            )));
        }
        Ok(times.into_iter().map(Duration::from_nanos).collect())
    }

    fn outputs(&mut self, limit: &Limit) -> Result<Vec<Hex>> {
        self.ask(&Request::Read, "read", limit, |reply| reply.outputs)
    }
}
