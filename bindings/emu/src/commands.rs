//! The command socket (Z7).

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use accl_transports::Watch;
use accl_transports::emulator::command::{Arguments, Data, Reply, Request, Setting};
use accl_transports::emulator::zmtp::{Connection, Role};

use crate::Error;
use crate::device::{Device, Job, JobId, State};
use crate::memory::Span;
use crate::order::Order;

const MAX_CLIENTS: usize = 256;
/// The most bytes that one request reads.
const MAX_READ: usize = 128 << 20;
/// The most calls that have been started and not yet reported as ended.
const MAX_CALLS: usize = 1 << 16;
/// The host's two controllers and the kernel's.
const CONTROLLERS: u32 = 3;
/// How long a poll waits before it says "not yet". The driver polls without a pause.
const HOLD: Duration = Duration::from_millis(10);

/// The status of a memory request that failed, and of a poll for a call that has not ended.
const NO: i32 = 1;
/// The status that the driver takes for an error whatever it asked.
const ERROR: i32 = -1;

/// Gives each client a thread.
pub fn accept(device: &Arc<Device>, listener: &TcpListener) -> Result<(), Error> {
    let (rank, mut threads) = (device.config.rank, Vec::<JoinHandle<()>>::new());
    for (client, socket) in (0..).zip(listener.incoming()) {
        threads.retain(|thread| !thread.is_finished());
        let socket = match socket {
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
            socket => socket?,
        };
        if threads.len() == MAX_CLIENTS {
            tracing::warn!("rank {rank} turned a client away, having {MAX_CLIENTS} already");
            continue;
        }
        let device = device.clone();
        threads.push(std::thread::Builder::new().name("accl-client".into()).spawn(move || {
            let ending = Client { device: &device, next: JobId { client, number: 0 } }.serve(socket);
            if let Some(error) = ending.err().filter(|error| error.kind() == ErrorKind::InvalidData) {
                tracing::error!("rank {rank} dropped a client: {error}");
            }
        })?);
    }
    Ok(())
}

struct Client<'a> {
    device: &'a Device,
    /// The id of its next call.
    next: JobId,
}

impl Client<'_> {
    fn serve(&mut self, socket: TcpStream) -> io::Result<()> {
        let outlet = Arc::new(socket.try_clone()?);
        let mut connection = Connection::new(socket, Role::Rep)?;
        loop {
            let frames = match connection.wait(Instant::now() + Duration::from_secs(3600)) {
                Err(error) if error.kind() == ErrorKind::TimedOut => continue,
                frames => frames?,
            };
            let reply = self.answer(&frames).unwrap_or_else(|(status, reason)| {
                tracing::error!("rank {} turned down a request: {reason}", self.device.config.rank);
                Reply { status, rdata: None }
            });
            connection.send(&[&serde_json::to_vec(&reply)?]);
            // A client that does not read its reply is not heard until it does.
            while !connection.flush()? {
                let mut watch = Watch::new(Duration::MAX);
                watch.writable(&outlet);
                watch.sleep();
            }
        }
    }

    fn answer(&mut self, frames: &[Vec<u8>]) -> Result<Reply, (i32, String)> {
        let [json] = frames else {
            return Err((ERROR, format!("it has {} frames; expected 1", frames.len())));
        };
        let status = match Request::decode(json).map_err(|error| (ERROR, error.to_string()))? {
            Request::Start(Arguments { ctrl_id, .. }) | Request::Poll { ctrl_id }
                if ctrl_id >= CONTROLLERS =>
            {
                return Err((ERROR, format!("there is no controller {ctrl_id} among {CONTROLLERS}")));
            }
            Request::Start(arguments) => self.start(&arguments).map_err(|reason| (ERROR, reason))?,
            Request::Poll { ctrl_id } => self.poll(ctrl_id),
            request => {
                let rdata = access(&mut self.device.lock(), request).map_err(|reason| (NO, reason))?;
                return Ok(Reply { status: 0, rdata });
            }
        };
        Ok(Reply { status, rdata: None })
    }

    fn start(&mut self, arguments: &Arguments) -> Result<i32, String> {
        let (device, id) = (self.device, self.next);
        let mut state = device.lock();
        let order = Order::read(arguments, device.config.rank, &state.exchange, &state.memory)?;
        if matches!(order, Order::Configure(Setting::Reset, _)) {
            state.drop_calls_of_others(id.client);
        }
        if state.queue.len() + state.finished.len() == MAX_CALLS {
            return Err(format!("{MAX_CALLS} calls have been started and not yet polled for"));
        }
        self.next.number += 1;
        state.queue.push_back(Job { id, controller: arguments.ctrl_id, order, admitted: false });
        device.changed.notify_all();
        // Only an error in this reply becomes an exception in the program, so it waits for a refusal.
        device.changed.wait_while(&mut state, |state| state.current(id).is_some_and(|job| !job.admitted));
        Ok(if state.outcome.is_some() { ERROR } else { 0 })
    }

    fn poll(&self, controller: u32) -> i32 {
        let ended = |state: &State| state.finished.iter().position(|job| job.controller == controller);
        let mut state = self.device.lock();
        let pending = |state: &mut State| state.outcome.is_none() && ended(state).is_none();
        self.device.changed.wait_while_for(&mut state, pending, HOLD);
        match ended(&state).and_then(|at| state.finished.remove(at)) {
            Some(_) => 0,
            None if state.outcome.is_some() => ERROR,
            None => NO,
        }
    }
}

/// Serves a request for exchange, device or host memory.
pub fn access(state: &mut State, request: Request) -> Result<Option<Data>, String> {
    match request {
        Request::ReadWord { addr } => return Ok(Some(Data::Word(*state.exchange.word(addr)?))),
        Request::WriteWord { addr, wdata } => *state.exchange.word(addr)? = wdata,
        Request::Read { addr, len, host } => {
            let span = Span { host, addr, len };
            state.memory.check(span)?;
            if len > MAX_READ {
                return Err(format!("{span} are more than one read gives, {MAX_READ}"));
            }
            let chars = state.memory.read(span).into_iter().map(|byte| byte.cast_signed().into());
            return Ok(Some(Data::Bytes(chars.collect())));
        }
        Request::Write { addr, wdata, host } => {
            let span = Span { host, addr, len: wdata.len() };
            state.memory.allocate(span)?;
            state.memory.write(span, &wdata);
        }
        Request::Allocate { addr, len, host } => state.memory.allocate(Span { host, addr, len })?,
        Request::Start(_) | Request::Poll { .. } => {}
    }
    Ok(None)
}
