//! Where a rank finds the credentials of transport `quic`.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use accl_transports::process::{Descriptor, is_out_of_descriptors};
use accl_transports::quic::{Credentials, CredentialsError};
use rustix::fs::{MemfdFlags, memfd_create};

use super::{CREDENTIALS_VARIABLE, Cluster, ClusterError};

/// The file that holds a cluster's credentials. A rank reads it when it starts.
#[derive(Clone, Debug)]
pub struct CredentialsFile {
    path: PathBuf,
    /// The file itself, if it exists only in memory.
    held: Option<Arc<File>>,
}

impl CredentialsFile {
    /// The file at `path`.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), held: None }
    }

    /// Writes new credentials to a file that only its owner can read. It fails if `path` exists.
    pub fn create(path: impl Into<PathBuf>) -> io::Result<Self> {
        let (path, text) = (path.into(), Credentials::generate()?);
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).inspect_err(|_| {
            // The first failure is the one to report.
            let _ = std::fs::remove_file(&path);
        })?;
        Ok(Self::at(path))
    }

    /// New credentials in memory, which end with the last clone of the result.
    ///
    /// Until then, this user's other processes on this host can read them at [`path`](Self::path).
    pub fn temporary() -> io::Result<Self> {
        // A forked child may be one of the ranks, so it keeps this copy, which is no standard stream either.
        let mut file =
            Descriptor::open(|| Ok(File::from(memfd_create("credentials", MemfdFlags::CLOEXEC)?)))?
                .try_clone()?;
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.write_all(Credentials::generate()?.as_bytes())?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        Ok(Self { path: path.into(), held: Some(Arc::new(file)) })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl PartialEq for CredentialsFile {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

impl Cluster {
    pub(crate) fn load_credentials(&self) -> crate::Result<Credentials> {
        let CredentialsFile { path, held } = self.credentials.as_ref().ok_or_else(|| {
            ClusterError::new(format!(
                "transport quic needs credentials: make them with `accl credentials FILE`, copy the file to \
                 each host, and put credentials = \"FILE\" in the cluster file or set {CREDENTIALS_VARIABLE}"
            ))
        })?;
        // A forked process has the descriptor even after its parent has ended.
        let own = held.as_ref().map(|file| PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd())));
        Credentials::load(own.as_ref().unwrap_or(path)).map_err(|error| match error {
            CredentialsError::Unreadable(error) if is_out_of_descriptors(&error) => error.into(),
            error => ClusterError::new(format!("credentials {}: {error}", path.display())).into(),
        })
    }
}

/// The path in `ACCL_CREDENTIALS`.
pub(super) fn from_env() -> Option<PathBuf> {
    std::env::var_os(CREDENTIALS_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Reads a path as a cluster file gives it, in which `~` is the user's home.
pub(super) fn path(text: &str) -> Result<PathBuf, String> {
    if text.contains("PRIVATE KEY") || text.trim().is_empty() {
        return Err("expected the name of the file that `accl credentials` made".into());
    }
    match Path::new(text).strip_prefix("~") {
        Ok(rest) => Ok(std::env::home_dir().ok_or("this user has no home for ~ to mean")?.join(rest)),
        Err(_) => Ok(text.into()),
    }
}
