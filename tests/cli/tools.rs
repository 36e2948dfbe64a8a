//! `discover`, `identify` and `perf`, against a target that records what they do; and `rdma`.

mod inspect;
#[path = "../../crates/host/tests/mock/mod.rs"]
pub mod mock;
mod perf;
mod rdma;

use std::process::{Command, Output};

use mock::{Mock, NQN};
use serde_json::Value;

fn command(line: &str) -> Command {
    crate::harness::longbus(env!("CARGO_TARGET_TMPDIR").as_ref(), line)
}

fn longbus(line: &str) -> Output {
    command(line).output().unwrap()
}

/// The standard output of a command that succeeds.
fn text(line: &str) -> String {
    let output = longbus(line);
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn json(line: &str) -> Value {
    serde_json::from_str(&text(&format!("{line} --json"))).unwrap()
}

/// Checks that a command fails with no results and one line that says `expected`.
#[track_caller]
fn fails(line: &str, expected: &str) {
    let output = longbus(line);
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{line}: {stderr}");
    // Progress is indented.
    let lines: Vec<_> = stderr.lines().filter(|line| !line.starts_with(' ')).collect();
    assert!(matches!(lines[..], [only] if only.contains(expected)), "{line}: {stderr}");
}

fn url(mock: &Mock) -> String {
    format!("{}/{NQN}", mock.address)
}
