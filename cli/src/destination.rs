//! An output file that appears whole or not at all.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// A path that has been found writable. Nothing is there until [`write`](Self::write).
pub struct Destination {
    path: PathBuf,
    place: Place,
}

enum Place {
    /// A regular file, to be replaced by one that has the old one's permissions.
    File(PathBuf, Option<Permissions>),
    /// A pipe, a device or standard output, which must not be replaced.
    Stream(File),
}

impl Destination {
    /// Checks that `path` can be written.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::try_open(path).map_err(|error| about(path, &error))
    }

    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Has `encode` write beside the path, and then moves that there.
    pub fn write(self, encode: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        self.place.write(encode).map_err(|error| about(&self.path, &error))
    }

    fn try_open(path: &Path) -> io::Result<Self> {
        let place = match File::options().append(true).open(path) {
            Ok(file) if !file.metadata()?.is_file() || path == "/dev/stdout" => Place::Stream(file),
            Ok(file) => Place::File(fs::canonicalize(path)?, Some(file.metadata()?.permissions())),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            Err(error) if path.as_os_str().as_encoded_bytes().ends_with(b"/") => return Err(error),
            Err(_) => Place::File(std::path::absolute(path)?, None),
        };
        if let Place::File(path, _) = &place {
            // The trial file goes at once, so that a process killed during the call leaves nothing.
            tempfile::tempfile_in(folder(path))?;
        }
        Ok(Self { path: path.into(), place })
    }
}

/// Fails if two of `paths` name one regular file, so that writing one would lose the other.
pub fn distinct<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> io::Result<()> {
    let mut seen = HashSet::new();
    for path in paths.into_iter().filter(|path| path.is_file() || !path.exists()) {
        if !seen.insert(fs::canonicalize(path).or_else(|_| std::path::absolute(path))?) {
            return Err(io::Error::other(format!("{} is named twice", path.display())));
        }
    }
    Ok(())
}

impl Place {
    fn write(self, encode: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let encode = |file: &mut File| {
            let mut file = BufWriter::new(file);
            encode(&mut file).and_then(|()| file.flush())
        };
        match self {
            Place::Stream(mut file) => encode(&mut file),
            Place::File(path, permissions) => {
                let mut draft = draft_beside(&path)?;
                permissions.map_or(Ok(()), |permissions| draft.as_file().set_permissions(permissions))?;
                encode(draft.as_file_mut())?;
                draft.as_file().sync_data()?;
                draft.persist(path)?;
                Ok(())
            }
        }
    }
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: cannot write it: {error}", path.display()))
}

/// A temporary file with the permissions that the umask gives any new file.
fn draft_beside(path: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(".accl-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder(path))
}

fn folder(absolute: &Path) -> &Path {
    absolute.parent().unwrap_or(absolute)
}
