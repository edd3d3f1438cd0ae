//! Starts the command, and never waits for it without limit.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::Value;
use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_mlx5-direct");
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn wait_until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A soft network and a working directory for one test.
pub struct Host(TempDir);

impl Host {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// `program` in this host's surroundings, with none of the caller's MLX5 variables.
    pub fn program(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("MLX5_") {
                command.env_remove(name);
            }
        }
        command.env("MLX5_SOFTNIC_FABRIC", self.file("fabric"));
        command.current_dir(self.0.path()).stdin(Stdio::null());
        command
    }

    /// The command on the soft NIC, with `arguments` split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = self.program(PROGRAM);
        command
            .args(["--device", "soft"])
            .args(arguments.split_whitespace());
        command
    }

    /// As `command`, for a process that may pin only `bytes`, even under root.
    pub fn limited(&self, bytes: usize, arguments: &str) -> Command {
        let mut command = self.program("prlimit");
        command.arg(format!("--memlock={bytes}:"));
        if rustix::process::geteuid().is_root() {
            command.args([
                "setpriv",
                "--bounding-set=-ipc_lock",
                "--inh-caps=-ipc_lock",
            ]);
        }
        command
            .arg(PROGRAM)
            .args(self.command(arguments).get_args());
        command
    }

    pub fn run(&self, arguments: &str) -> Finished {
        run(&mut self.command(arguments))
    }

    /// Starts a listener on loopback, and gives its address.
    pub fn listen(&self, arguments: &str) -> (Running, String) {
        let running = start(&mut self.command(&format!("{arguments} --listen 127.0.0.1:0")));
        let address = wait_until("the listener", || {
            let said = running.read("stderr");
            Some(
                said.strip_prefix("Listening on ")?
                    .split_once('\n')?
                    .0
                    .to_owned(),
            )
        });
        (running, address)
    }
}

pub fn start(command: &mut Command) -> Running {
    let output = TempDir::new().unwrap();
    let file = |name| File::create(output.path().join(name)).unwrap();
    let child = command
        .stdout(file("stdout"))
        .stderr(file("stderr"))
        .spawn();
    Running {
        process: Process(child.unwrap()),
        command: format!("{command:?}"),
        output,
    }
}

pub fn run(command: &mut Command) -> Finished {
    start(command).finish()
}

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    pub fn code(&mut self) -> Option<i32> {
        wait_until("the command to end", || self.0.try_wait().unwrap()).code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Running {
    pub process: Process,
    command: String,
    output: TempDir,
}

impl Running {
    pub fn read(&self, stream: &str) -> String {
        fs::read_to_string(self.output.path().join(stream)).unwrap()
    }

    pub fn finish(mut self) -> Finished {
        Finished {
            code: self.process.code(),
            stdout: self.read("stdout"),
            stderr: self.read("stderr"),
            command: self.command,
        }
    }
}

#[derive(Debug)]
pub struct Finished {
    pub command: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The output of a success in which the soft NIC saw no rule broken.
    #[track_caller]
    pub fn text(&self) -> &str {
        assert_eq!(self.code, Some(0), "{self:#?}");
        assert!(!self.stderr.contains("mlx5-softnic:"), "{self:#?}");
        &self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, code: i32, cause: &str) {
        let named = self.stderr.contains(cause) && !self.stderr.contains("panicked");
        let Self {
            command, stderr, ..
        } = self;
        assert!(named, "{command} should say {cause:?}, and said:\n{stderr}");
        assert_eq!(self.code, Some(code), "{self:#?}");
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}
