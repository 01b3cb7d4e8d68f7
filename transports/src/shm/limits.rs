//! The process's limits on memory, and errors that name them.

use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// The largest file that this process may make. Shared memory counts as one.
pub fn file_size() -> usize {
    limit(Resource::Fsize).unwrap_or(usize::MAX)
}

/// The most that this process may map.
pub fn address_space() -> usize {
    limit(Resource::As).unwrap_or(usize::MAX)
}

/// The most descriptors that this process may hold. It may send none while its user has more in flight.
pub fn descriptors() -> usize {
    limit(Resource::Nofile).unwrap_or(usize::MAX)
}

/// Bytes of memory in this host.
pub fn host_memory() -> usize {
    let host = rustix::system::sysinfo();
    (host.totalram as usize).saturating_mul(host.mem_unit as usize)
}

/// The error for shared memory of `len` bytes, which is more than [`file_size`].
pub fn file_too_large(len: usize) -> io::Error {
    let message = format!(
        "shared memory of {len} bytes exceeds this process's file size limit of {} bytes; raise `ulimit -f`",
        file_size()
    );
    io::Error::new(io::ErrorKind::FileTooLarge, message)
}

/// The error for a failure to map `len` bytes.
pub fn cannot_map(len: usize, errno: Errno) -> io::Error {
    if errno != Errno::NOMEM {
        return errno.into();
    }
    let cause = match (limit(Resource::As), limit(Resource::Data)) {
        (Some(limit), _) => format!("its address space is limited to {limit} bytes; raise `ulimit -v`"),
        (None, Some(limit)) => format!("its data is limited to {limit} bytes; raise `ulimit -d`"),
        (None, None) => "the host is out of memory, or vm.max_map_count is reached".into(),
    };
    io::Error::new(io::ErrorKind::OutOfMemory, format!("this process cannot map {len} more bytes: {cause}"))
}

fn limit(resource: Resource) -> Option<usize> {
    getrlimit(resource).current.and_then(|limit| limit.try_into().ok())
}
