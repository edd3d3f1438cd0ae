//! Builds C programs against the libraries, and runs them on the soft NIC.

use std::ffi::OsStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

pub const SONAME: &str = "libmlx5_direct.so.1";
pub const STRICT: [&str; 4] = ["-Wall", "-Wextra", "-pedantic", "-Werror"];
pub const C: &[&str] = &["gcc", "-std=c11"];
pub const CPP: &[&str] = &["g++", "-std=c++17", "-x", "c++"];

pub fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Whether the generated files are to be rewritten, and not checked.
pub fn is_updating() -> bool {
    env::var_os("M5D_UPDATE").is_some()
}

pub fn output_of(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success(),
        "{command:?} ended with {}:\n{errors}",
        output.status
    );
    String::from_utf8(output.stdout).unwrap()
}

pub fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    command
}

/// Cargo builds only Rust libraries for a test. Naming this test keeps the features of the run that
/// built it, so nothing is compiled twice.
pub static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut cargo = command(&[
        env!("CARGO"),
        "build",
        "--quiet",
        "--workspace",
        "--lib",
        "--test",
        "c_api",
    ]);
    output_of(
        cargo
            .args((!cfg!(debug_assertions)).then_some("--release"))
            .current_dir(in_crate("")),
    );
    env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .to_owned()
});

/// An installation with one of the two libraries, a place for programs, and a fabric.
pub struct Prefix(TempDir);

impl Prefix {
    pub fn shared() -> Self {
        Self::with(&[
            ("libmlx5_direct.so", "libmlx5_direct.so"),
            ("libmlx5_direct.so", SONAME),
        ])
    }

    pub fn archive() -> Self {
        Self::with(&[("libmlx5_direct.a", "libmlx5_direct.a")])
    }

    fn with(libraries: &[(&str, &str)]) -> Self {
        let prefix = Self(tempfile::tempdir().unwrap());
        fs::create_dir(prefix.path("lib")).unwrap();
        symlink(in_crate("include"), prefix.path("include")).unwrap();
        for (built, installed) in libraries {
            symlink(BUILT.join(built), prefix.path("lib").join(installed)).unwrap();
        }
        let description = fs::read_to_string(in_crate("mlx5_direct.pc.in")).unwrap();
        let description = description
            .replace("@PREFIX@", prefix.0.path().to_str().unwrap())
            .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
        fs::write(prefix.path("mlx5_direct.pc"), description).unwrap();
        prefix
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    /// Builds `source` with what pkg-config gives, and nothing else but warnings and `extra`.
    pub fn build(&self, compiler: &[&str], source: &Path, extra: &[&str], name: &str) -> PathBuf {
        let mut query = command(&["pkg-config", "--cflags", "--libs", "mlx5_direct"]);
        query.args(
            self.path("lib/libmlx5_direct.a")
                .exists()
                .then_some("--static"),
        );
        let flags = output_of(query.env("PKG_CONFIG_PATH", self.0.path()));
        let mut compile = command(compiler);
        compile
            .args(STRICT)
            .args(extra)
            .arg(source)
            .args(flags.split_whitespace());
        output_of(compile.arg("-o").arg(self.path(name)));
        self.path(name)
    }

    /// `program` on a soft NIC whose port has the `link` layer, for a minute at most.
    pub fn on_soft_nic(&self, program: impl AsRef<OsStr>, link: &str) -> Command {
        let mut preload = std::ffi::OsString::from("LD_PRELOAD=");
        preload.push(BUILT.join("libmlx5_softnic.so"));
        let mut run = command(&["timeout", "60", "env"]);
        run.arg(preload).arg(program);
        run.env("LD_LIBRARY_PATH", self.path("lib"))
            .env("MLX5_SOFTNIC_FABRIC", self.path("fabric"))
            .env("MLX5_SOFTNIC_MEMLOCK", "off")
            .env("MLX5_SOFTNIC_LINK", link);
        run
    }
}

/// What a program printed. The soft NIC reports broken rules on standard error, so that must be empty.
pub fn cleanly(output: std::io::Result<Output>) -> String {
    let output = output.unwrap();
    let (printed, errors) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    assert!(
        output.status.success() && errors.is_empty(),
        "{}:\n{printed}\n{errors}",
        output.status
    );
    printed.into_owned()
}
