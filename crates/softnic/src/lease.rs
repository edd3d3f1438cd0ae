//! Directories that last as long as the process that made them.
//!
//! The maker holds a lock on its directory. One that nobody has locked was left by a killed
//! process, and whoever comes by next removes it.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, FlockOperation, access, flock},
    io::retry_on_intr,
    process::geteuid,
};

use crate::Error;

/// The directory that only this user can enter.
pub fn user_directory() -> Result<PathBuf, Error> {
    // `TMPDIR` comes second: launchers change it, which would split the user's fabric.
    let writable = access("/tmp", Access::WRITE_OK).is_ok();
    let base = if writable {
        PathBuf::from("/tmp")
    } else {
        env::temp_dir()
    };
    let user = geteuid().as_raw();
    let path = base.join(format!("mlx5-softnic-{user}"));
    let found = create_private(&path).and_then(|()| fs::symlink_metadata(&path));
    match found {
        Ok(found) if found.is_dir() && found.uid() == user && found.mode() & 0o077 == 0 => Ok(path),
        Ok(_) => Err(Error::directory(path)(io::Error::other(
            "it must be a directory of this user's with mode 700; remove it and it is made anew",
        ))),
        Err(cause) => Err(Error::Directory { path, cause }),
    }
}

pub fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Exclusive use of a directory that holds leases.
pub struct Turn {
    parent: PathBuf,
    lock: File,
}

impl Turn {
    pub fn take(parent: &Path) -> io::Result<Self> {
        create_private(parent)?;
        let lock = File::open(parent)?;
        retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
        Ok(Self {
            parent: parent.into(),
            lock,
        })
    }

    /// Removes every abandoned entry whose name starts with `prefix`.
    pub fn sweep(&self, prefix: &str) {
        for entry in fs::read_dir(&self.parent).into_iter().flatten().flatten() {
            let path = entry.path();
            if entry.file_name().to_string_lossy().starts_with(prefix) && !is_held(&path) {
                // Another user's leftovers are not ours to remove.
                let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
            }
        }
    }

    /// Creates and leases `name`, unless it exists.
    pub fn lease(&self, name: &str) -> io::Result<Option<Lease>> {
        let path = self.parent.join(name);
        match fs::create_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
            created => {
                created?;
                let lock = hold(File::open(&path)?)?;
                Ok(Some(Lease { path, _lock: lock }))
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        // Closing would not do: a child forked meanwhile shares the lock.
        let _ = flock(&self.lock, FlockOperation::Unlock);
    }
}

/// Keeps a directory from being swept. Forked children share it.
pub struct Lease {
    pub path: PathBuf,
    _lock: File,
}

/// Keeps `file` from being swept while it stays open.
pub fn hold(file: File) -> io::Result<File> {
    retry_on_intr(|| flock(&file, FlockOperation::LockShared))?;
    Ok(file)
}

pub fn is_held(path: &Path) -> bool {
    let Ok(file) = File::open(path) else {
        return false;
    };
    let free = flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok();
    let _ = flock(&file, FlockOperation::Unlock);
    !free
}

/// The entries of `parent` that are named `prefix` and a number.
pub fn numbered(parent: &Path, prefix: &str) -> Vec<(u32, PathBuf)> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let parse = |entry: fs::DirEntry| {
        let number = entry
            .file_name()
            .to_str()?
            .strip_prefix(prefix)?
            .parse()
            .ok()?;
        Some((number, entry.path()))
    };
    entries.filter_map(parse).collect()
}
