//! Tests that need a process to themselves: for its environment, or for its limits.

use std::process::Command;
use std::{env, thread};

const MARK: &str = "MLX5_DIRECT_TEST_CHILD";

pub fn test_name() -> String {
    let name = thread::current().name().map(str::to_owned);
    name.expect("the harness names each test's thread")
}

/// Runs the calling test again in a child that `prepare` has set up, and `body` only there.
pub fn in_own_process(prepare: impl FnOnce(&mut Command) -> &mut Command, body: impl FnOnce()) {
    if env::var_os(MARK).is_some() {
        return body();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&test_name(), "--exact", "--nocapture"]);
    command.env(MARK, "1").env_remove(super::lab::DEVICE);
    let output = prepare(&mut command).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && report.contains("1 passed"),
        "the child ended with {}:\n{report}",
        output.status
    );
}
