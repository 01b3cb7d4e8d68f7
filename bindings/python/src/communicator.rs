//! The communicator behind the Python class of that name.

use accl_peer::{
    Call, Communicator, DType, Input, Op, Operation, Output, Source, SubsetOptions, TAG_ANY, Target,
};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::buffer::{Operand, SharedBuffer};
use crate::call::{self, Argument};
use crate::error::{invalid, named, raise, seconds};
use crate::request::{Request, Status};
use crate::startup::Cluster;
use crate::wait::{drop_detached, waiting};

/// A communicator whose calls either block or return requests.
#[pyclass(frozen, module = "accl_peer._native")]
pub struct Handle {
    /// It is taken only by `drop`.
    communicator: Option<Communicator>,
    starts: bool,
}

#[pymethods]
impl Handle {
    /// The same communicator, whose `call` returns requests.
    fn starter(&self) -> Self {
        Self { communicator: self.communicator.clone(), starts: true }
    }

    /// Makes any call. `rank` is its root or peer, and `tag` is also the stream of a stream_put.
    #[pyo3(signature = (
        op, input = None, output = None, compressed = false, function = None, rank = None, tag = TAG_ANY,
        up_to = false, /, *, operand = None, blocks = None, output_blocks = None,
    ))]
    #[allow(clippy::too_many_arguments)]
    fn call(
        &self,
        py: Python<'_>,
        op: &str,
        input: Argument,
        output: Argument,
        compressed: bool,
        function: Argument,
        rank: Argument,
        tag: u32,
        up_to: bool,
        operand: Argument,
        blocks: Argument,
        output_blocks: Argument,
    ) -> PyResult<Py<PyAny>> {
        let (world, rank) = (self.world(), call::rank(rank)?);
        let mut call = Call::new(named("call", op)?, 0, DType::F32);
        (call.root, call.peer, call.up_to) = (rank, rank, up_to);
        match call.op {
            Op::StreamPut => {
                call.stream_id = tag.try_into().map_err(|_| invalid(format!("there is no stream {tag}")))?
            }
            _ => call.tag = tag,
        }
        // Only a request reports the status of a compressed receive.
        let kept = self.starts || (compressed && call.op == Op::Recv);
        let mut inputs = (Operand::new(input, kept)?, Operand::new(operand, kept)?);
        let mut output = Operand::new(output, kept)?;
        call::fit(&mut call, &mut inputs, &mut output, (world.rank(), world.size()))?;
        if compressed {
            call.types.wire = DType::F16;
        }
        let function = function.map(|function| call::reduction(function, call.types.input)).transpose()?;
        let layouts = [blocks.map(call::layout).transpose()?, output_blocks.map(call::layout).transpose()?];
        if kept {
            let operation = complete(Operation::new(call, inputs, output), function, layouts);
            let request = Request::from(py.detach(|| world.start(operation)));
            return if self.starts { request.into_py_any(py) } else { request.wait(py)?.into_py_any(py) };
        }
        let (inputs, output) = (&mut inputs, &mut output);
        let status = waiting(py, || match call.op {
            Op::Recv if up_to => world.recv_up_to(output, rank, tag).map(Some),
            Op::Recv => world.recv(output, rank, tag).map(Some),
            _ => world.run(complete(Operation::new(call, inputs, output), function, layouts)).map(|()| None),
        })?;
        status.map_err(raise)?.map(Status::from).into_py_any(py)
    }

    #[allow(clippy::too_many_arguments)]
    fn sendrecv(
        &self,
        py: Python<'_>,
        input: Argument,
        dest: Argument,
        send_tag: u32,
        output: Argument,
        source: Argument,
        recv_tag: u32,
    ) -> PyResult<Status> {
        let (to, from) = ((call::rank(dest)?, send_tag), (call::rank(source)?, recv_tag));
        let (mut input, mut output) = (Operand::new(input, false)?, Operand::new(output, false)?);
        output.check_output(&[&input])?;
        Ok(self.blocking(py, |world| world.sendrecv(&mut input, to, &mut output, from))?.into())
    }

    fn probe(
        &self,
        py: Python<'_>,
        source: Argument,
        tag: u32,
        timeout: Option<f64>,
    ) -> PyResult<Option<Status>> {
        let (source, limit) = (call::rank(source)?, timeout.map(seconds).transpose()?);
        let status = self.blocking(py, |world| match limit {
            Some(limit) => world.probe_for(source, tag, limit),
            None => world.probe(source, tag).map(Some),
        })?;
        Ok(status.map(Status::from))
    }

    #[allow(clippy::too_many_arguments)]
    fn check(
        &self,
        py: Python<'_>,
        op: &str,
        count: usize,
        dtype: &str,
        rank: usize,
        function: &str,
        compressed: bool,
    ) -> PyResult<()> {
        let call = call::described(op, count, dtype, rank, function, compressed)?;
        self.blocking(py, |world| world.check(&call).map(drop))
    }

    fn subset(
        &self,
        py: Python<'_>,
        ranks: Vec<usize>,
        kept_apart: bool,
        schedule: Option<&str>,
    ) -> PyResult<Self> {
        let mut options = SubsetOptions::default();
        options.kept_apart = kept_apart;
        options.schedule = schedule.map(|name| named("schedule", name)).transpose()?;
        self.blocking(py, |world| world.subset_with(&ranks, options).map(Self::from))
    }

    fn split(&self, py: Python<'_>, colour: Option<u32>, key: i64) -> PyResult<Option<Self>> {
        self.blocking(py, |world| Ok(world.split(colour, key)?.map(Self::from)))
    }

    fn duplicate(&self, py: Python<'_>) -> PyResult<Self> {
        self.blocking(py, |world| world.duplicate().map(Self::from))
    }

    fn shared_buffer(&self, nbytes: usize) -> PyResult<SharedBuffer> {
        Ok(self.world().shared_buffer(nbytes).map_err(raise)?.into())
    }

    fn stream_write(&self, py: Python<'_>, id: u8, data: Argument) -> PyResult<()> {
        let data = Operand::new(data, false)?;
        let Source::Bytes(bytes) = data.source() else {
            return Err(invalid("a stream is written from memory"));
        };
        self.blocking(py, |world| world.stream(id).write_bytes(bytes))
    }

    fn stream_read(&self, py: Python<'_>, id: u8, out: Argument) -> PyResult<usize> {
        let mut out = Operand::new(out, false)?;
        out.check_output(&[])?;
        let Target::Bytes(bytes) = out.target() else { return Err(invalid("a stream is read into memory")) };
        self.blocking(py, |world| world.stream(id).read_bytes(bytes))
    }

    fn stream_chunk(&self, py: Python<'_>, id: u8, timeout: f64) -> PyResult<Option<(usize, Vec<u8>)>> {
        let limit = seconds(timeout)?;
        let chunk = self.blocking(py, |world| world.stream(id).next_chunk(limit))?;
        Ok(chunk.map(|chunk| (chunk.sender, chunk.bytes)))
    }

    fn set_timeout(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let timeout = seconds(timeout)?;
        waiting(py, || self.world().set_timeout(timeout))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.blocking(py, |world| world.clone().close())
    }

    fn rank(&self) -> usize {
        self.world().rank()
    }

    fn members(&self) -> Vec<(usize, String)> {
        self.world().members().map(|(node, kind)| (node, kind.to_string())).collect()
    }

    fn schedule(&self) -> String {
        self.world().family().to_string()
    }

    fn cluster(&self) -> Cluster {
        Cluster(self.world().cluster().clone())
    }
}

impl Handle {
    #[inline]
    fn world(&self) -> &Communicator {
        self.communicator.as_ref().expect("it stays until the handle is dropped")
    }

    fn blocking<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&Communicator) -> accl_peer::Result<T> + Send,
    ) -> PyResult<T> {
        waiting(py, || call(self.world()))?.map_err(raise)
    }
}

impl From<Communicator> for Handle {
    fn from(communicator: Communicator) -> Self {
        Self { communicator: Some(communicator), starts: false }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop_detached(self.communicator.take());
    }
}

/// Adds what a [`Call`] does not hold. A single layout serves whichever buffer has a block per rank.
#[inline]
fn complete<I: Input, O: Output>(
    mut operation: Operation<I, O>,
    function: Option<accl_peer::Reduction>,
    [blocks, output_blocks]: [Option<accl_peer::Layout>; 2],
) -> Operation<I, O> {
    if let Some(function) = function {
        operation = operation.function(function);
    }
    if let Some(blocks) = blocks {
        operation = operation.input_blocks(&blocks).output_blocks(output_blocks.unwrap_or(blocks));
    }
    operation
}
