//! What every topic uses: a device to test on, connected queue pairs, and waiting.

mod end;
mod lab;
mod process;
mod program;

use std::fmt::{Debug, Display};
use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

pub use end::End;
pub use lab::Lab;
pub use mlx5_direct::transport::*;
pub use mlx5_direct::*;
pub use mlx5_softnic::{Link, PortConfig, SoftDevice, SoftDeviceBuilder};
pub use process::in_own_process;
pub use program::Program;

/// Long enough for an emulated guest on a busy host. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Declares the tests of each listed `fn(&Lab) -> Outcome`. `NAME on BUILDER` is a test that needs
/// that soft device. A function that is not listed is a dead-code warning.
macro_rules! tests {
    ($variants:tt $($name:ident $(on $nic:expr)?),* $(,)?) => {$(
        mod $name {
            use super::*;

            tests!(@each $variants $name, None$(.or(Some($nic)))?);
        }
    )*};
    (@each [$($variant:ident: $path:expr),*] $name:ident, $nic:expr) => {$(
        #[test]
        fn $variant() {
            Lab::run($path, $nic, super::$name);
        }
    )*};
}

macro_rules! on_both_paths {
    ($($list:tt)*) => { tests!([direct: Some(Path::Direct), verbs: Some(Path::Verbs)] $($list)*); };
}

macro_rules! on_direct_path {
    ($($list:tt)*) => { tests!([direct: Some(Path::Direct)] $($list)*); };
}

macro_rules! on_verbs_path {
    ($($list:tt)*) => { tests!([verbs: Some(Path::Verbs)] $($list)*); };
}

macro_rules! on_any_path {
    ($($list:tt)*) => { tests!([once: None] $($list)*); };
}

/// As `on_both_paths`, for one soft test in a process of its own, with these variables set.
macro_rules! alone_on_both_paths {
    ($name:ident on $nic:expr $(, $variable:literal = $value:literal)*) => {
        mod $name {
            use super::*;

            fn run(path: Path) {
                in_own_process(
                    |child| child$(.env($variable, $value))*,
                    || Lab::run(Some(path), Some($nic), super::$name),
                );
            }

            #[test]
            fn direct() {
                run(Path::Direct);
            }

            #[test]
            fn verbs() {
                run(Path::Verbs);
            }
        }
    };
}

/// The result of a test, in which `?` panics at its own line.
pub type Outcome<T = ()> = Result<T, Panics>;

#[derive(Debug)]
pub enum Panics {}

impl<E: Display> From<E> for Panics {
    #[track_caller]
    fn from(error: E) -> Self {
        panic!("{error}")
    }
}

/// A soft device that works on its own thread.
pub fn threaded() -> SoftDeviceBuilder {
    SoftDevice::builder()
}

/// A soft device that works only while the test waits for it, or steps it.
pub fn stepped() -> SoftDeviceBuilder {
    SoftDevice::builder().stepped()
}

/// A stepped soft device on Ethernet.
pub fn roce() -> SoftDeviceBuilder {
    stepped().port(PortConfig::new(Link::Roce))
}

/// `len` bytes that depend on `seed`, none of them zero.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| random.u8(1..)).collect()
}

pub fn bytes_at(region: &Region<impl PeerWritable>, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    region.read(offset, &mut bytes).unwrap();
    bytes
}

pub fn word_at(region: &Region<impl PeerWritable>, index: usize) -> u64 {
    region.words()[index].load(std::sync::atomic::Ordering::Acquire)
}

/// How many buffers the pool can give now.
pub fn free_buffers(pool: &BufferPool) -> usize {
    let taken: Vec<Buffer> = std::iter::from_fn(|| pool.take().ok()).collect();
    taken.len()
}

#[track_caller]
pub fn assert_all_returned(pool: &BufferPool) {
    assert_eq!(free_buffers(pool), pool.buffer_count(), "free buffers");
}

#[track_caller]
pub fn assert_says(error: &impl Display, phrases: &[&str]) {
    let text = error.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "{text:?} does not say {phrase:?}");
    }
}

#[track_caller]
pub fn assert_error(result: Result<impl Debug>, kind: ErrorKind, phrases: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert_says(&error, phrases);
}

/// The same place under a key that no region has.
pub fn with_wrong_key(remote: RemoteAddress) -> RemoteAddress {
    RemoteAddress::new(remote.address(), RemoteKey::new(remote.key().get() ^ 0x55))
}

/// Options under which a silent peer is given up on within a second.
pub fn impatient() -> ConnectOptions {
    ConnectOptions::new().timeout(10).retries(1)
}

pub type Builder<T = Reliable> = QueuePairBuilder<T>;

#[track_caller]
pub fn connect<T: Paired>(a: &mut QueuePair<T>, b: &mut QueuePair<T>) {
    a.connect(&b.endpoint()).unwrap();
    b.connect(&a.endpoint()).unwrap();
}

/// Whether `source` is readable, or turns so within `timeout`.
pub fn is_readable(source: &impl AsFd, timeout: Duration) -> bool {
    let mut watched = [PollFd::new(source, PollFlags::IN)];
    rustix::event::poll(&mut watched, Some(&timeout.try_into().unwrap())).unwrap() == 1
}
