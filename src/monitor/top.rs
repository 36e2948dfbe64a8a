//! `longbus top`: the rates of a running server, as a live screen or as text.

mod rates;
mod screen;
mod terminal;

use std::io::{self, IsTerminal};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use longbus_api::snapshot::Snapshot;

use self::rates::Sample;
use self::screen::Screen;
use self::terminal::{Input, Terminal};
use super::client::Control;
use super::status::print;
use crate::remote;

/// Watch the IOPS, bandwidth and latency of each namespace and host
#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    control: Control,
    /// The time that each sample covers
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = remote::positive_seconds)]
    interval: Duration,
    /// Stop after this many samples; 0 is never [default: 0 on a terminal, else 1]
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
    /// Print each sample as one line of JSON
    #[arg(long)]
    json: bool,
}

struct Sampler<'a> {
    args: &'a Args,
    last: Snapshot,
    last_at: Instant,
}

impl Sampler<'_> {
    fn time_left(&self) -> Duration {
        self.args.interval.saturating_sub(self.last_at.elapsed())
    }

    fn sample(&mut self) -> Result<Sample> {
        let at = Instant::now();
        let snapshot = self.args.control.snapshot()?;
        let sample = Sample::between(&self.last, &snapshot, (at - self.last_at).as_secs_f64());
        self.last_at = at;
        self.last = snapshot;
        Ok(sample)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let mut sampler = Sampler { args, last_at: Instant::now(), last: args.control.snapshot()? };
    let live = !args.json
        && io::stdout().is_terminal()
        && io::stdin().is_terminal()
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    let count = match args.count.unwrap_or((!live).into()) {
        0 => u64::MAX,
        count => count,
    };
    if live {
        return watch(sampler, count);
    }
    for _ in 0..count {
        thread::sleep(sampler.time_left());
        let sample = sampler.sample()?;
        let text = if args.json { serde_json::to_string(&sample)? } else { screen::plain(&sample) };
        if !print(&(text + "\n"))? {
            break;
        }
    }
    Ok(())
}

fn watch(mut sampler: Sampler<'_>, count: u64) -> Result<()> {
    let mut terminal = Terminal::take()?;
    let mut screen = Screen::default();
    screen.record(Sample::between(&sampler.last, &sampler.last, 1.0));
    for _ in 0..count {
        loop {
            if !terminal.draw(|frame| screen.draw(frame))? {
                return Ok(());
            }
            match terminal.input(sampler.time_left())? {
                Some(Input::Quit) => return Ok(()),
                Some(Input::Move(rows)) => screen.select(rows),
                Some(Input::ToggleIdle) => screen.hide_idle ^= true,
                Some(Input::Resize) | None => {}
            }
            if sampler.time_left().is_zero() {
                break;
            }
        }
        screen.record(sampler.sample()?);
    }
    Ok(())
}
