//! A private fabric, and the processes that run on it.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File, Permissions},
    net::TcpListener,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use tempfile::{NamedTempFile, TempDir};

pub const LINKS: [&str; 2] = ["ib", "roce"];
const NOBODY: u32 = 65534;
const PATIENCE: Duration = Duration::from_secs(120);

/// Cargo builds the shared library together with the rlib, next to the test binaries.
fn built_library() -> PathBuf {
    let path = env::current_exe()
        .unwrap()
        .with_file_name("libmlx5_softnic.so");
    assert!(path.exists(), "cargo did not build {}", path.display());
    path
}

pub struct Lab {
    directory: TempDir,
    library: PathBuf,
    link: &'static str,
    user: Option<u32>,
}

impl Lab {
    pub fn new(link: &'static str) -> Self {
        Self {
            directory: TempDir::new().unwrap(),
            library: built_library(),
            link,
            user: None,
        }
    }

    /// Runs programs without privileges, also when the tests have them.
    pub fn unprivileged(link: &'static str) -> Self {
        let mut lab = Self::new(link);
        if rustix::process::geteuid().is_root() {
            // The build directory may be out of that user's reach.
            let copy = lab.path().join("libmlx5_softnic.so");
            fs::copy(&lab.library, &copy).unwrap();
            fs::set_permissions(&copy, Permissions::from_mode(0o755)).unwrap();
            std::os::unix::fs::chown(lab.path(), Some(NOBODY), Some(NOBODY)).unwrap();
            (lab.library, lab.user) = (copy, Some(NOBODY));
        }
        lab
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    pub fn is_roce(&self) -> bool {
        self.link == "roce"
    }

    pub fn command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("MLX5_") {
                command.env_remove(name);
            }
        }
        command
            .args(arguments.split_whitespace())
            .current_dir(self.path())
            .env("LD_PRELOAD", &self.library)
            .env("MLX5_SOFTNIC_FABRIC", self.path().join("fabric"))
            .env("MLX5_SOFTNIC_LINK", self.link);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }
}

/// Runs a server and its client, which both take `-p PORT`, and returns what each printed.
pub fn run_pair(command: impl Fn() -> Command) -> [String; 2] {
    let probe = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = probe.local_addr().unwrap().port();
    drop(probe);
    let mut server = Running::start(command().args(["-p", &port.to_string()]));
    server.wait_until("listen", |server| server.listens_on(port));
    let client = Running::start(command().args(["-p", &port.to_string(), "127.0.0.1"]));
    let client = client.succeed();
    [server.succeed(), client]
}

/// A process that ends with its test.
pub struct Running {
    child: Child,
    description: String,
    output: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let log = || File::options().append(true).open(&output).unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(log())
            .stderr(log())
            .spawn()
            .unwrap_or_else(|error| {
                panic!("cannot run {command:?}: {error} (install ibverbs-utils and perftest)")
            });
        Self {
            child,
            description: format!("{command:?}"),
            output,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output).unwrap()).into_owned()
    }

    pub fn wait_until(&mut self, what: &str, reached: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        loop {
            let ended = self.child.try_wait().unwrap().is_some();
            if reached(self) {
                return;
            }
            assert!(
                !ended && start.elapsed() < PATIENCE,
                "{} did not {what}:\n{}",
                self.description,
                self.output()
            );
            thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn finish(mut self) -> (ExitStatus, String) {
        let start = Instant::now();
        loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                return (status, self.output());
            }
            assert!(
                start.elapsed() < PATIENCE,
                "{} did not end:\n{}",
                self.description,
                self.output()
            );
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Expects a clean exit, and no report from the soft NIC.
    pub fn succeed(self) -> String {
        let description = self.description.clone();
        let (status, output) = self.finish();
        assert!(
            status.success() && !output.contains("mlx5-softnic: "),
            "{description} ended with {status}:\n{output}"
        );
        output
    }

    /// Connecting to find out would use up the server's only `accept`.
    fn listens_on(&self, port: u16) -> bool {
        const LISTENING: &str = "0A";
        let descriptors = fs::read_dir(format!("/proc/{}/fd", self.id()));
        let open: Vec<_> = (descriptors.into_iter().flatten().flatten())
            .filter_map(|entry| fs::read_link(entry.path()).ok())
            .collect();
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"]
            .map(|table| fs::read_to_string(table).unwrap_or_default())
            .concat();
        tables.lines().any(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[1].ends_with(&format!(":{port:04X}"))
                && fields[3] == LISTENING
                && open.contains(&format!("socket:[{}]", fields[9]).into())
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
