//! Serving the agent protocol for a rank in this process.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use accl_peer::Listener;
use accl_peer::cluster::Cluster;
use accl_protocol::Node;

use super::{MAX_BUFFER_BYTES, MAX_CALLS, MAX_LINE_BYTES, MAX_REPEAT, Reply, Request, Setup, line};
use crate::host::{CpuHost, Device, Host, HostError, Limit, Result};

/// What starts the rank of one session.
pub trait Backer {
    /// Checks the cluster and claims the rank's address (G2).
    fn setup(&mut self, setup: &Setup) -> Result<Device>;

    /// Reaches the other ranks (G3).
    fn connect(&mut self) -> Result<Box<dyn Host>>;
}

/// One of this library's ranks. It joins the cluster of its own file, and no other.
pub struct CpuRank {
    cluster: Cluster,
    rank: Node,
    listener: Option<Listener>,
}

impl CpuRank {
    /// The backer of `rank` of `cluster`.
    pub fn new(cluster: &Cluster, rank: Node) -> Self {
        Self { cluster: cluster.clone(), rank, listener: None }
    }
}

impl Backer for CpuRank {
    fn setup(&mut self, setup: &Setup) -> Result<Device> {
        self.cluster.schedule = setup.schedule.parse().map_err(HostError::failed)?;
        let own = Setup::new(&self.cluster, self.rank);
        if *setup != own {
            let [own, setup] = [&own, setup].map(|setup| serde_json::json!(setup));
            let mut fields = own.as_object().into_iter().flatten();
            let (key, value) = fields.find(|(key, value)| setup[key] != **value).expect("they differ");
            return Err(HostError::Failed(format!("its agent has {key} = {value}, not {}", setup[key])));
        }
        self.listener = Some(crate::rig::listen(&self.cluster, self.rank).map_err(HostError::failed)?);
        Ok(Device::Software)
    }

    fn connect(&mut self) -> Result<Box<dyn Host>> {
        let listener = self.listener.take().ok_or(HostError::failed("`setup` must come first"))?;
        Ok(Box::new(CpuHost::new(listener.connect().map_err(HostError::failed)?)))
    }
}

/// Serves one session on `socket`, until the client closes it. No request takes longer than `timeout`
/// unless the host's own waits do.
pub fn serve(socket: &TcpStream, backer: &mut dyn Backer, timeout: Duration) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let (mut reader, mut writer, mut host) = (BufReader::new(socket), socket, None);
    loop {
        let mut request = Vec::new();
        (&mut reader).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut request)?;
        if request.last() != Some(&b'\n') {
            return if request.is_empty() { Ok(()) } else { Err(io::Error::other("a request has no end")) };
        }
        let reply = serde_json::from_slice(&request)
            .map_err(|error| HostError::Failed(format!("a bad request: {error}")))
            .and_then(|request| answer(request, backer, &mut host, &Limit::new(timeout)));
        writer.write_all(&line(
            &reply.unwrap_or_else(|error| Reply { error: Some(error), ..Reply::default() }),
        )?)?;
    }
}

fn answer(
    request: Request,
    backer: &mut dyn Backer,
    host: &mut Option<Box<dyn Host>>,
    limit: &Limit,
) -> Result<Reply> {
    let mut reply = Reply::default();
    match (request, host) {
        (Request::Setup(setup), None) => reply.device = Some(backer.setup(&setup)?),
        (Request::Connect, host @ None) => *host = Some(backer.connect()?),
        (Request::Communicator { ranks }, Some(host)) => reply.comm = Some(host.communicator(&ranks, limit)?),
        (Request::Prepare { calls }, Some(host)) => {
            let buffers = calls.iter().flat_map(|call| [&call.input, &call.operand, &call.output]);
            if buffers.map(|buffer| buffer.bytes).fold(0, usize::saturating_add) > MAX_BUFFER_BYTES {
                return Err(HostError::Unsupported(format!(
                    "its buffers take over {MAX_BUFFER_BYTES} bytes"
                )));
            } else if calls.len() > MAX_CALLS {
                return Err(HostError::Unsupported(format!("it has over {MAX_CALLS} calls")));
            }
            host.prepare(calls, limit)?;
        }
        (Request::Run { repeat: repeat @ ..=MAX_REPEAT }, Some(host)) => {
            reply.nanoseconds =
                Some(host.run(repeat, limit)?.iter().map(|time| time.as_nanos() as u64).collect());
        }
        (Request::Run { .. }, Some(_)) => {
            return Err(HostError::Failed(format!("`repeat` is over {MAX_REPEAT}")));
        }
        (Request::Read, Some(host)) => reply.outputs = Some(host.outputs(limit)?),
        _ => return Err(HostError::failed("`setup` and `connect` come first, and once")),
    }
    Ok(reply)
}
