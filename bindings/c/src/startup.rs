//! Joining a cluster, at once or in steps, and leaving it.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use accl_peer::Listener;

use crate::argument::{array, create, number, region, required};
use crate::cluster::accl_cluster;
use crate::communicator::accl_comm;
use crate::error::{accl_error, free, guard};

/// The length of an RDMA endpoint.
pub const ACCL_ENDPOINT_BYTES: usize = 64;

/// A rank that holds its address and has not yet reached the others.
pub struct accl_listener(Listener);

/// Joins the cluster in `ACCL_CLUSTER`, as the rank that the launcher's variables name.
#[unsafe(no_mangle)]
pub extern "C" fn accl_init(world: Option<&mut MaybeUninit<*mut accl_comm>>) -> accl_error {
    create(world, || Ok(accl_comm(accl_peer::init()?)))
}

/// `accl_listen` and `accl_connect` in one.
#[unsafe(no_mangle)]
pub extern "C" fn accl_join(
    cluster: Option<&accl_cluster>,
    rank: c_int,
    world: Option<&mut MaybeUninit<*mut accl_comm>>,
) -> accl_error {
    create(world, || Ok(accl_comm(accl_peer::join(&required(cluster, "cluster")?.0, number(rank, "rank")?)?)))
}

/// Claims the address of `rank`, and sends nothing.
#[unsafe(no_mangle)]
pub extern "C" fn accl_listen(
    cluster: Option<&accl_cluster>,
    rank: c_int,
    listener: Option<&mut MaybeUninit<*mut accl_listener>>,
) -> accl_error {
    create(listener, || {
        Ok(accl_listener(accl_peer::listen(&required(cluster, "cluster")?.0, number(rank, "rank")?)?))
    })
}

/// Writes this rank's end of its RDMA connection to `rank`: the `ACCL_ENDPOINT_BYTES` that Coyote's
/// hosts exchange.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_export_endpoint(
    listener: Option<&mut accl_listener>,
    rank: c_int,
    endpoint: *mut c_void,
) -> accl_error {
    guard(|| {
        let room = region(endpoint.cast(), ACCL_ENDPOINT_BYTES, 1, "endpoint")?;
        let record = required(listener, "listener")?.0.export_endpoint(number(rank, "rank")?)?;
        // SAFETY: the header asks for room for that many bytes.
        unsafe { room.cast::<[u8; ACCL_ENDPOINT_BYTES]>().write(record) };
        Ok(())
    })
}

/// Connects this rank's end to the `endpoint` that the host of `rank` has sent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_import_endpoint(
    listener: Option<&mut accl_listener>,
    rank: c_int,
    endpoint: *const c_void,
    bytes: usize,
) -> accl_error {
    guard(|| {
        // SAFETY: the header asks for that many bytes.
        let endpoint = unsafe { array(endpoint.cast(), bytes, "endpoint") }?;
        Ok(required(listener, "listener")?.0.import_endpoint(number(rank, "rank")?, endpoint)?)
    })
}

/// Reaches every other rank. It frees `listener`, even if it fails.
#[unsafe(no_mangle)]
pub extern "C" fn accl_connect(
    listener: Option<Box<accl_listener>>,
    world: Option<&mut MaybeUninit<*mut accl_comm>>,
) -> accl_error {
    create(world, || Ok(accl_comm(required(listener, "listener")?.0.connect()?)))
}

/// Frees a listener that will not connect.
#[unsafe(no_mangle)]
pub extern "C" fn accl_listener_free(listener: Option<Box<accl_listener>>) {
    free(listener);
}

/// Closes this rank, once the requests that send are over, and frees `comm`. Its other communicators
/// must still be freed. It returns the first failure of a request that was given up.
#[unsafe(no_mangle)]
pub extern "C" fn accl_close(comm: Option<Box<accl_comm>>) -> accl_error {
    guard(|| Ok(required(comm, "comm")?.0.close()?))
}
