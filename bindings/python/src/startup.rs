//! Clusters, and joining them.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use accl_peer::cluster::{self, ClusterBuilder};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::call;
use crate::communicator::Handle;
use crate::error::{Error, invalid, named, raise, seconds};

/// How often start-up looks for signals.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// Who takes part, where they listen and how the FPGAs were set up.
#[pyclass(frozen, module = "accl_peer")]
pub struct Cluster(pub cluster::Cluster);

#[pymethods]
impl Cluster {
    /// Reads a cluster file, or one of upstream's address lists.
    #[staticmethod]
    #[pyo3(signature = (path, **settings))]
    fn load(py: Python<'_>, path: PathBuf, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let builder = builder(settings)?;
        py.detach(|| builder.load(path)).map(Self).map_err(raise)
    }

    /// Reads the text of such a file.
    #[staticmethod]
    #[pyo3(signature = (text, **settings))]
    fn parse(py: Python<'_>, text: &str, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let builder = builder(settings)?;
        py.detach(|| builder.parse(text)).map(Self).map_err(raise)
    }

    /// CPU ranks on free loopback ports.
    #[staticmethod]
    #[pyo3(signature = (ranks, **settings))]
    fn local(ranks: usize, settings: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        builder(settings)?.local(ranks).map(Self).map_err(raise)
    }

    /// Reads the file that `ACCL_CLUSTER` names.
    #[staticmethod]
    fn from_env(py: Python<'_>) -> PyResult<Self> {
        py.detach(cluster::Cluster::from_env).map(Self).map_err(raise)
    }

    /// Every effective setting, as a cluster file.
    fn to_toml(&self) -> String {
        self.0.to_toml()
    }

    /// The kind, host and port of each rank.
    #[getter]
    fn ranks(&self) -> Vec<(String, String, u16)> {
        let ranks = self.0.ranks.iter();
        ranks
            .map(|rank| (rank.kind.to_string(), rank.address.ip().to_string(), rank.address.port()))
            .collect()
    }

    /// The bytes in each of an FPGA's receive buffers.
    #[getter]
    fn rx_buffer_size(&self) -> usize {
        self.0.firmware.rx_buffer_size
    }

    /// Raises if `rank` would be refused this call on the world communicator. It needs no network.
    #[pyo3(signature = (rank, op, count, dtype = "f32", *, root = 0, function = "sum", compressed = false))]
    #[allow(clippy::too_many_arguments)]
    fn check(
        &self,
        rank: usize,
        op: &str,
        count: usize,
        dtype: &str,
        root: usize,
        function: &str,
        compressed: bool,
    ) -> PyResult<()> {
        self.0
            .check(rank, &call::described(op, count, dtype, root, function, compressed)?)
            .map(drop)
            .map_err(raise)
    }
}

/// A rank that holds its address and has not yet reached the others.
#[pyclass(frozen, subclass, module = "accl_peer._native")]
pub struct Listener(Mutex<Option<accl_peer::Listener>>);

#[pymethods]
impl Listener {
    #[new]
    #[pyo3(signature = (cluster = None, rank = None))]
    fn new(py: Python<'_>, cluster: Option<&Cluster>, rank: Option<usize>) -> PyResult<Self> {
        let listener = py.detach(|| {
            let cluster = cluster.map_or_else(cluster::Cluster::from_env, |given| Ok(given.0.clone()))?;
            accl_peer::listen(&cluster, rank.map_or_else(|| cluster::rank_from_env(&cluster), Ok)?)
        });
        Ok(Self(Mutex::new(Some(listener.map_err(raise)?))))
    }

    /// This rank's end of its RDMA connection to `rank`, as the record that Coyote's hosts exchange.
    fn export_endpoint(&self, rank: usize) -> PyResult<Vec<u8>> {
        let endpoint = self.0.lock().as_mut().map(|listener| listener.export_endpoint(rank));
        Ok(endpoint.ok_or_else(used)?.map_err(raise)?.into())
    }

    /// Connects this rank's end to the `endpoint` that the host of `rank` has sent.
    fn import_endpoint(&self, rank: usize, endpoint: &[u8]) -> PyResult<()> {
        let outcome = self.0.lock().as_mut().map(|listener| listener.import_endpoint(rank, endpoint));
        outcome.ok_or_else(used)?.map_err(raise)
    }

    /// Start-up cannot be interrupted, so it runs on a thread that a signal leaves behind.
    fn _connect(&self, py: Python<'_>) -> PyResult<Handle> {
        let listener = self.0.lock().take().ok_or_else(used)?;
        let (sender, mut receiver) = mpsc::channel();
        accl_transports::process::spawn("accl-start", move || drop(sender.send(listener.connect())))?;
        loop {
            let receiver = &mut receiver;
            match py.detach(move || receiver.recv_timeout(SIGNAL_PERIOD)) {
                Ok(world) => return world.map(Handle::from).map_err(raise),
                Err(RecvTimeoutError::Timeout) => py.check_signals()?,
                Err(RecvTimeoutError::Disconnected) => return Err(Error::new_err("start-up panicked")),
            }
        }
    }
}

fn used() -> PyErr {
    invalid("this listener has been connected already")
}

fn builder(settings: Option<&Bound<'_, PyDict>>) -> PyResult<ClusterBuilder> {
    settings.into_iter().flatten().try_fold(ClusterBuilder::new(), |builder, (name, value)| {
        Ok(match name.extract::<&str>()? {
            "transport" => builder.transport(named::<cluster::TransportKind>("transport", value.extract()?)?),
            "schedule" => builder.schedule(named::<cluster::Family>("schedule", value.extract()?)?),
            "preset" => builder.preset(named::<cluster::Preset>("preset", value.extract()?)?),
            "timeout" => builder.timeout(seconds(value.extract()?)?),
            "settle" => builder.settle(seconds(value.extract()?)?),
            "ordered_network" => builder.ordered_network(value.extract::<bool>()?),
            "start_port" => builder.start_port(value.extract::<u16>()?),
            "cpu_ranks" => builder.cpu_ranks(value.extract::<Vec<usize>>()?),
            other => {
                let known =
                    "transport, schedule, preset, timeout, settle, ordered_network, start_port, cpu_ranks";
                return Err(invalid(format!(
                    "there is no setting {other:?}; use {known}, or a cluster file"
                )));
            }
        })
    })
}
