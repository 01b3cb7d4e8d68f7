//! The program's ends of a rank's streams.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use accl_peer::Stream;

use crate::argument::{array, create, number, offer, region};
use crate::communicator::{accl_comm, communicator};
use crate::error::{Result, accl_error, free, guard};

/// One message from a stream's sink. Its fields are only for reading.
#[repr(C)]
pub struct accl_chunk {
    /// The sender's world rank.
    pub sender: c_int,
    /// The payload.
    data: *mut u8,
    /// Its length.
    bytes: usize,
}

/// Appends to the source of stream `id`, which calls with a streamed input read. It never blocks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_stream_write(
    comm: Option<&accl_comm>,
    id: c_int,
    data: *const c_void,
    bytes: usize,
) -> accl_error {
    // SAFETY: the header asks for that many bytes.
    guard(|| Ok(stream(comm, id)?.write_bytes(unsafe { array(data.cast(), bytes, "data") }?)?))
}

/// Waits for `bytes` from one sender in the sink of stream `id`. `sender`, a world rank, may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_stream_read(
    comm: Option<&accl_comm>,
    id: c_int,
    data: *mut c_void,
    bytes: usize,
    sender: Option<&mut MaybeUninit<c_int>>,
) -> accl_error {
    guard(|| {
        // SAFETY: the header asks for room for that many bytes, which `region` makes initialised.
        let data = unsafe { region(data.cast(), bytes, 1, "data")?.as_mut() };
        offer(sender, stream(comm, id)?.read_bytes(data)? as c_int);
        Ok(())
    })
}

/// Takes the sink's next message, of whatever length. `chunk` is NULL if none came in `timeout_ms`.
#[unsafe(no_mangle)]
pub extern "C" fn accl_stream_next(
    comm: Option<&accl_comm>,
    id: c_int,
    timeout_ms: u64,
    chunk: Option<&mut MaybeUninit<*mut accl_chunk>>,
) -> accl_error {
    create(chunk, || {
        Ok(stream(comm, id)?.next_chunk(Duration::from_millis(timeout_ms))?.map(|chunk| {
            let data = Box::into_raw(chunk.bytes.into_boxed_slice());
            accl_chunk { sender: chunk.sender as c_int, data: data.cast(), bytes: data.len() }
        }))
    })
}

/// Frees a chunk and its payload.
#[unsafe(no_mangle)]
pub extern "C" fn accl_chunk_free(chunk: Option<Box<accl_chunk>>) {
    free(chunk);
}

impl Drop for accl_chunk {
    fn drop(&mut self) {
        // SAFETY: these are the parts of the box that `accl_stream_next` took apart.
        drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(self.data, self.bytes)) });
    }
}

fn stream(comm: Option<&accl_comm>, id: c_int) -> Result<Stream> {
    Ok(communicator(comm)?.stream(number(id, "stream")?))
}
