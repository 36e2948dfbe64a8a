//! `longbus config import`: another target's saved configuration as TOML.

mod nvmetcli;
mod spdk;

use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::config as file;
use crate::error::Error;
use crate::value::read_text;

/// What did not reach the model.
#[derive(Default)]
pub struct Report {
    /// Tuning, and services that are not NVMe over Fabrics.
    skipped: Vec<String>,
    /// Exports, or parts of them.
    pub lost: Vec<String>,
}

impl Report {
    fn note(&mut self, what: impl Display, outcome: Result<(), Error>) {
        self.lost.extend(outcome.err().map(|error| format!("{what}: {error}")));
    }
}

/// Prints the TOML for a file, and on standard error what it lacks.
pub fn run(path: &Path, json: bool) -> Result<()> {
    let name = path.display();
    let saved: Value = serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("{name} is not JSON that nvmetcli or SPDK saved"))?;
    let (toml, Report { skipped, lost }) =
        convert(&saved).with_context(|| format!("cannot import {name}"))?;
    let plain = |text: &String| text.replace(char::is_control, " ");
    skipped.iter().for_each(|what| eprintln!("longbus: skipped {}", plain(what)));
    lost.iter().for_each(|what| eprintln!("longbus: cannot import {}", plain(what)));
    match json {
        true => println!("{}", json!({ "toml": toml, "skipped": skipped, "lost": lost })),
        false => print!("{toml}"),
    }
    ensure!(lost.is_empty(), "{} part(s) of the exports in {name} were left out", lost.len());
    Ok(())
}

/// Returns the TOML, and what it lacks.
pub fn convert(saved: &Value) -> Result<(String, Report)> {
    let mut report = Report::default();
    let model = match saved["subsystems"].as_array() {
        Some(all) if all.iter().any(|one| one.get("subsystem").is_some()) => {
            spdk::read(all, &mut report)
        }
        Some(all) if all.iter().all(|one| one.get("nqn").is_some()) => {
            nvmetcli::read(saved, &mut report)
        }
        _ => bail!("it has no list of \"subsystems\" as nvmetcli and SPDK save it"),
    };
    let toml = file::to_toml(&model)?;
    report.note("the result", file::parse(&toml, Path::new("TOML")).map(drop));
    Ok((toml, report))
}

/// The elements of a list that may be absent.
fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
