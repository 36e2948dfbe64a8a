//! Files that other targets saved.

mod keys;
mod linux;
mod spdk;

use std::fs;
use std::path::Path;

use crate::harness::Folder;
use serde_json::Value;

use crate::harness::longbus;

const HOST: &str = "nqn.2026-12.org.example:host";

/// What `config import` made.
#[derive(Debug)]
struct Outcome {
    succeeded: bool,
    text: String,
    toml: Value,
    stderr: String,
}

impl Outcome {
    fn subsystem(&self) -> &Value {
        &self.toml["subsystem"][0]
    }

    fn namespace(&self, at: usize) -> &Value {
        &self.subsystem()["namespace"][at]
    }

    /// Whether a line that starts with `verdict` has `part`.
    fn says(&self, verdict: &str, part: &str) -> bool {
        let start = format!("longbus: {verdict} ");
        self.stderr.lines().any(|line| line.starts_with(&start) && line.contains(part))
    }

    #[track_caller]
    fn assert_skipped(&self, part: &str) {
        assert!(self.succeeded && self.says("skipped", part), "{part}: {}", self.stderr);
    }

    #[track_caller]
    fn assert_lost(&self, part: &str) {
        assert!(!self.succeeded && self.says("cannot import", part), "{part}: {}", self.stderr);
    }
}

fn import(saved: &Value) -> Outcome {
    import_in(&Folder::new(), saved, "")
}

fn import_in(folder: &Path, saved: &impl ToString, flags: &str) -> Outcome {
    fs::write(folder.join("saved"), saved.to_string()).unwrap();
    run(folder, format!("saved {flags}").trim())
}

fn run(folder: &Path, args: &str) -> Outcome {
    let output = longbus(folder, &format!("config import {args}")).output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    Outcome {
        succeeded: output.status.success(),
        toml: toml::from_str(&text).unwrap(),
        text,
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// A copy of `saved` in which the member at a JSON pointer is added or replaced.
fn with(saved: &Value, pointer: &str, value: impl Into<Value>) -> Value {
    let mut copy = saved.clone();
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    copy.pointer_mut(parent).unwrap()[key] = value.into();
    copy
}

/// Adds a key to each object of `saved` in turn, and checks that the import names it.
fn assert_every_unknown_key_is_named(saved: &Value) {
    fn objects(value: &Value, at: &str) -> Vec<String> {
        let members: Vec<_> = match value {
            Value::Object(all) => all.iter().map(|(key, one)| (key.clone(), one)).collect(),
            Value::Array(all) => (0..).map(|at: u32| at.to_string()).zip(all).collect(),
            _ => Vec::new(),
        };
        let within = members.iter().flat_map(|(key, one)| objects(one, &format!("{at}/{key}")));
        within.chain(value.is_object().then(|| at.to_owned())).collect()
    }
    assert!(import(saved).succeeded);
    for object in objects(saved, "") {
        for value in [Value::from(false), Value::Null] {
            let outcome = import(&with(saved, &format!("{object}/novelty"), value));
            assert!(outcome.stderr.contains("novelty"), "{object}: {}", outcome.stderr);
        }
    }
}
