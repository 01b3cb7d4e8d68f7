//! Cluster files.

use std::ffi::{OsStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use accl_peer::cluster::{self, Cluster};

use crate::argument::{answer, create, print, required, string};
use crate::error::{accl_error, free, invalid};

/// Who takes part, and the settings that they share.
pub struct accl_cluster(pub(crate) Cluster);

/// Reads the cluster file that `ACCL_CLUSTER` names.
#[unsafe(no_mangle)]
pub extern "C" fn accl_cluster_from_env(cluster: Option<&mut MaybeUninit<*mut accl_cluster>>) -> accl_error {
    create(cluster, || Ok(accl_cluster(Cluster::from_env()?)))
}

/// Reads a cluster file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_cluster_load(
    path: *const c_char,
    cluster: Option<&mut MaybeUninit<*mut accl_cluster>>,
) -> accl_error {
    create(cluster, || {
        // SAFETY: the header asks for a C string.
        let path = unsafe { string(path, "path") }?;
        Ok(accl_cluster(Cluster::load(OsStr::from_bytes(path.to_bytes()))?))
    })
}

/// Reads the text of a cluster file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_cluster_parse(
    text: *const c_char,
    cluster: Option<&mut MaybeUninit<*mut accl_cluster>>,
) -> accl_error {
    // SAFETY: the header asks for a C string.
    create(cluster, || Ok(accl_cluster(Cluster::parse(&unsafe { string(text, "text") }?.to_string_lossy())?)))
}

/// A cluster of CPU ranks on free loopback ports. `transport` is named as in a cluster file.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_cluster_local(
    ranks: c_int,
    transport: *const c_char,
    cluster: Option<&mut MaybeUninit<*mut accl_cluster>>,
) -> accl_error {
    create(cluster, || {
        // SAFETY: the header asks for a C string.
        let name = unsafe { string(transport, "transport") }?.to_string_lossy();
        let transport = name.parse().map_err(|_| invalid(format_args!("there is no transport `{name}`")))?;
        let ranks =
            ranks.try_into().map_err(|_| invalid(format_args!("a cluster cannot have {ranks} ranks")))?;
        Ok(accl_cluster(Cluster::local(ranks, transport)?))
    })
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub extern "C" fn accl_cluster_size(
    cluster: Option<&accl_cluster>,
    size: Option<&mut MaybeUninit<c_int>>,
) -> accl_error {
    answer(size, || Ok(required(cluster, "cluster")?.0.ranks.len() as c_int))
}

/// This process's rank, from `ACCL_RANK` or the launcher's variables.
#[unsafe(no_mangle)]
pub extern "C" fn accl_cluster_rank_from_env(
    cluster: Option<&accl_cluster>,
    rank: Option<&mut MaybeUninit<c_int>>,
) -> accl_error {
    answer(rank, || Ok(cluster::rank_from_env(&required(cluster, "cluster")?.0)? as c_int))
}

/// Writes every effective setting, as a cluster file, to `text` as by `snprintf`, and its whole `length`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn accl_cluster_to_toml(
    cluster: Option<&accl_cluster>,
    text: *mut c_char,
    capacity: usize,
    length: Option<&mut MaybeUninit<usize>>,
) -> accl_error {
    // SAFETY: the header asks for room for `capacity` bytes.
    answer(length, || unsafe { print(required(cluster, "cluster")?.0.to_toml(), text, capacity) })
}

/// Frees a cluster. Ranks that have joined it keep a copy.
#[unsafe(no_mangle)]
pub extern "C" fn accl_cluster_free(cluster: Option<Box<accl_cluster>>) {
    free(cluster);
}
