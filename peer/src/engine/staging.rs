//! The buffers of a call whose input or output is a stream.

use accl_protocol::Node;
use accl_protocol::endpoint::Streams;
use accl_protocol::heap;
use accl_protocol::links::LinkError;
use accl_protocol::machine::Buffers;

/// A stream's id, and how many bytes a call takes from it or adds to it.
pub(crate) type Transfer = Option<(u8, usize)>;

pub(super) struct Staging {
    pub source: Transfer,
    sink: Transfer,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Staging {
    #[cold]
    pub fn new(source: Transfer, sink: Transfer) -> Box<Self> {
        Box::new(Self { source, sink, input: Vec::new(), output: Vec::new() })
    }

    /// Takes the call's input out of `sources`, and says whether it was there.
    pub fn begin(&mut self, sources: &mut Streams, sinks: &mut Streams) -> Result<bool, LinkError> {
        if let Some((id, len @ 1..)) = self.source {
            let Some(chunk) = sources.take(id, len) else { return Ok(false) };
            self.input = chunk.bytes;
        }
        if let Some((_, len)) = self.sink {
            self.output = sinks.buffer(len);
            heap::resize(&mut self.output, len)?;
        }
        Ok(true)
    }

    /// Puts these buffers in the place of the caller's.
    pub fn replace<'a>(&'a mut self, buffers: &mut Buffers<'a>) {
        if self.source.is_some() {
            buffers.input = self.input.as_slice().into();
        }
        if self.sink.is_some() {
            buffers.output = self.output.as_mut_slice().into();
        }
    }

    /// Adds the output to its stream, or only the first `len` bytes of it.
    pub fn finish(mut self, sinks: &mut Streams, sender: Node, len: Option<usize>) {
        if let Some((id, whole)) = self.sink {
            self.output.truncate(len.unwrap_or(whole));
            self.output.shrink_to(2 * self.output.len());
            sinks.push(id, sender, self.output);
        }
    }
}
