//! `longbus completions` and `longbus man`, both made from the command line's definition.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;

use crate::monitor::status::print;

/// Print the completion script for a shell
#[derive(Debug, clap::Args)]
pub struct Completions {
    shell: Shell,
}

/// Write a man page for each command
#[derive(Debug, clap::Args)]
pub struct Man {
    /// Where they go; it is created if missing
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

pub fn completions(args: &Completions, mut command: Command) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "longbus", &mut script);
    print(&String::from_utf8(script)?).map(drop)
}

pub fn man(Man { folder }: &Man, command: Command) -> Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(command, folder))
        .with_context(|| format!("cannot write man pages in {}", folder.display()))
}
