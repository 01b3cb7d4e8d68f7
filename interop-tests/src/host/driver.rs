//! The client of an emulator's command socket (Z7).

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use accl_transports::emulator::command::{Arguments, Data, Reply, Request, layout};
use accl_transports::emulator::zmtp::{Connection, Role};

use super::process::Process;
use super::{HostError, Limit, Result};

/// The pause between two tries to connect, and the longest between two polls.
const PAUSE: Duration = Duration::from_millis(10);

/// An emulator and its command socket. Dropping it ends the emulator.
pub(super) struct Driver {
    process: Process,
    address: SocketAddr,
    connection: Option<Connection>,
}

impl Driver {
    pub fn new(process: Process, address: SocketAddr) -> Self {
        Self { process, address, connection: None }
    }

    pub fn read_word(&mut self, addr: u32, limit: &Limit) -> Result<u32> {
        match self.demand(&Request::ReadWord { addr }, limit)? {
            Some(Data::Word(word)) => Ok(word),
            _ => Err(HostError::failed("the emulator answered a read with no word")),
        }
    }

    pub fn write_words(&mut self, start: u32, words: &[u32], limit: &Limit) -> Result<()> {
        let mut writes =
            (start..).step_by(4).zip(words).map(|(addr, &wdata)| Request::WriteWord { addr, wdata });
        writes.try_for_each(|write| self.demand(&write, limit).map(drop))
    }

    pub fn read(&mut self, addr: u64, len: usize, host: bool, limit: &Limit) -> Result<Vec<u8>> {
        match self.demand(&Request::Read { addr, len, host }, limit)? {
            Some(Data::Bytes(chars)) => Ok(chars.into_iter().map(|char| char as u8).collect()),
            _ => Err(HostError::failed("the emulator answered a read with no bytes")),
        }
    }

    /// Makes a call, which is named `what`, and waits for its end (Z9).
    pub fn call(&mut self, arguments: Arguments, what: &dyn std::fmt::Display, limit: &Limit) -> Result<()> {
        let start = Instant::now();
        self.demand(&Request::Start(arguments), limit)?;
        loop {
            let polled = self.ask(&Request::Poll { ctrl_id: arguments.ctrl_id }, limit);
            if polled.as_ref().is_ok_and(|reply| reply.status == 0) {
                break;
            }
            limit.check(what).and(polled)?;
            sleep((start.elapsed() / 4).min(PAUSE));
        }
        match self.read_word(layout::RETURN_CODE, limit)? {
            0 => Ok(()),
            code => Err(HostError::Failed(format!("{what} returned the error {code:#x}"))),
        }
    }

    /// Makes a request that must succeed.
    pub fn demand(&mut self, request: &Request, limit: &Limit) -> Result<Option<Data>> {
        match self.ask(request, limit)? {
            Reply { status: 0, rdata } => Ok(rdata),
            Reply { status, .. } => {
                Err(HostError::Failed(format!("the emulator answered with status {status}")))
            }
        }
    }

    fn ask(&mut self, request: &Request, limit: &Limit) -> Result<Reply> {
        let mut unsent = Some(request.encode().map_err(HostError::failed)?);
        loop {
            if self.connection.is_none() {
                self.connection = Connection::dial(self.address, Role::Req).ok();
            }
            let mut failure = None;
            if let Some(connection) = &mut self.connection {
                unsent.take().inspect(|json| connection.send(&[json]));
                match connection.wait(Instant::now() + Limit::GLANCE) {
                    Ok(frames) => return serde_json::from_slice(&frames.concat()).map_err(HostError::failed),
                    Err(error) => failure = Some(error).filter(|error| error.kind() != ErrorKind::TimedOut),
                }
            }
            sleep(PAUSE);
            if let Some(status) = self.process.ending() {
                return Err(HostError::Failed(format!("the emulator ended ({status})")));
            } else if let Some(error) = failure {
                return Err(HostError::Failed(format!("its command socket, {}: {error}", self.address)));
            }
            limit.check(format_args!("a request to the emulator at {}", self.address))?;
        }
    }
}
