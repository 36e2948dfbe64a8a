//! Samples as lines of text: a table, and on a terminal graphs of its selected row.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write as _;

use super::rates::{Rates, Sample};
use crate::monitor::status::printable;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// Samples kept for each row: a graph's width on a wide terminal.
const HISTORY: usize = 120;
const HEADINGS: [&str; 6] = ["IOPS", "READ/s", "WRITE/s", "MEAN", "P99<", "ERR/s"];
const CELL_WIDTH: usize = 9;
const TREND_WIDTH: usize = 16;
/// A narrower terminal has no trend in each row.
const WIDE: usize = 110;

struct Graph {
    title: &'static str,
    value: fn(&Rates) -> f64,
    text: fn(f64) -> String,
}

const GRAPHS: [Graph; 3] = [
    Graph { title: "IOPS", value: |it| it.iops, text: count },
    Graph {
        title: "Bytes/s",
        value: |it| it.read_bytes_per_second + it.write_bytes_per_second,
        text: bytes,
    },
    Graph { title: "Latency", value: |it| it.mean_latency_us.unwrap_or(0.0), text: time },
];

struct Row {
    /// Its subsystem and its name, which stay the same from sample to sample.
    key: (String, String),
    indent: usize,
    offline: bool,
    rates: Rates,
}

#[derive(Default)]
pub struct Screen {
    pub hide_idle: bool,
    cpu_percent: f64,
    rows: Vec<Row>,
    /// Oldest first.
    history: BTreeMap<(String, String), VecDeque<Rates>>,
    selected: (String, String),
}

pub fn plain(sample: &Sample) -> String {
    let rows = rows(sample);
    let width = rows.iter().map(|row| row.name().chars().count()).max().unwrap_or(0);
    let mut text = line(&format!("CPU {:.0}%", sample.cpu_percent), width, HEADINGS) + "\n";
    for row in rows {
        let _ = writeln!(text, "{}", line(&row.name(), width, row.cells()));
    }
    text
}

fn rows(sample: &Sample) -> Vec<Row> {
    let row = |subsystem: &str, name: &str, indent, rates| Row {
        key: (subsystem.to_owned(), printable(name)),
        indent,
        offline: false,
        rates,
    };
    let mut rows = vec![row("", "all subsystems", 0, sample.rates)];
    for subsystem in &sample.subsystems {
        let nqn = &subsystem.nqn;
        rows.push(row(nqn, nqn, 0, subsystem.rates));
        rows.extend(subsystem.namespaces.iter().map(|one| Row {
            offline: one.offline.is_some(),
            ..row(nqn, &format!("ns {} {}", one.nsid, one.disk), 2, one.rates)
        }));
        let hosts = subsystem.hosts.iter();
        rows.extend(hosts.map(|one| row(nqn, &format!("host {}", one.nqn), 2, one.rates)));
    }
    rows
}

impl Row {
    fn name(&self) -> String {
        " ".repeat(self.indent) + &self.key.1
    }

    fn cells(&self) -> [String; 6] {
        if self.offline {
            return ["OFFLINE", "-", "-", "-", "-", "-"].map(String::from);
        }
        let latency = |us: Option<f64>| us.map_or_else(|| "-".to_owned(), time);
        [
            count(self.rates.iops),
            bytes(self.rates.read_bytes_per_second),
            bytes(self.rates.write_bytes_per_second),
            latency(self.rates.mean_latency_us),
            latency(self.rates.p99_latency_us),
            count(self.rates.errors_per_second),
        ]
    }
}

impl Screen {
    pub fn record(&mut self, sample: Sample) {
        self.cpu_percent = sample.cpu_percent;
        self.rows = rows(&sample);
        let mut earlier = std::mem::take(&mut self.history);
        for row in &self.rows {
            let mut history = earlier.remove(&row.key).unwrap_or_default();
            history.drain(..history.len().saturating_sub(HISTORY - 1));
            history.push_back(row.rates);
            self.history.insert(row.key.clone(), history);
        }
    }

    /// Moves the selection down, or up if `by` is negative.
    pub fn select(&mut self, by: isize) {
        let (shown, at) = self.shown();
        self.selected = shown[at.saturating_add_signed(by).min(shown.len() - 1)].key.clone();
    }

    /// The rows, of which there is always one, and the place of the selected one.
    fn shown(&self) -> (Vec<&Row>, usize) {
        let matters = |row: &&Row| {
            let active = |rates: &Rates| rates.iops + rates.errors_per_second > 0.0;
            let is_total = row.key.0.is_empty();
            !self.hide_idle || is_total || row.offline || self.history[&row.key].iter().any(active)
        };
        let shown: Vec<_> = self.rows.iter().filter(matters).collect();
        let at = shown.iter().position(|row| row.key == self.selected).unwrap_or(0);
        (shown, at)
    }

    pub fn draw(&self, width: usize, height: usize) -> Vec<String> {
        let (shown, at) = self.shown();
        let cpu = self.cpu_percent;
        let idle = if self.hide_idle { "show" } else { "hide" };
        let mut lines = vec![
            format!("longbus top   CPU {cpu:.0}%   ↑↓ select   i {idle} idle rows   q quit"),
            format!("\x1b[1m{}\x1b[m", shown[at].key.1),
        ];
        lines.extend(graphs(&self.history[&shown[at].key], width, (height / 4).clamp(1, 10)));
        let trend_width = if width >= WIDE { TREND_WIDTH } else { 0 };
        let name_width = width.saturating_sub(HEADINGS.len() * CELL_WIDTH + trend_width + 1).max(8);
        let headings = line("", name_width, HEADINGS);
        lines.extend([String::new(), format!("\x1b[1m{headings}\x1b[m")]);
        let room = height.saturating_sub(lines.len()).max(1);
        for (index, row) in shown.iter().enumerate().skip(at / room * room).take(room) {
            let style = match (index == at, row.offline) {
                (true, _) => "7",
                (false, true) => "31",
                (false, false) => "",
            };
            let text = line(&shorten(&row.name(), name_width), name_width, row.cells());
            let iops = recent(&self.history[&row.key], &GRAPHS[0], trend_width);
            lines.push(format!("\x1b[{style}m{text}\x1b[m \x1b[36m{}\x1b[m", bars(&iops, 0, 1)));
        }
        lines.truncate(height);
        lines
    }
}

/// Side by side, each under its latest and highest value.
fn graphs(history: &VecDeque<Rates>, width: usize, height: usize) -> Vec<String> {
    let width = (width / GRAPHS.len()).saturating_sub(1).max(1);
    let mut lines = vec![String::new(); height + 1];
    for (graph, colour) in GRAPHS.iter().zip([36, 32, 33]) {
        let values = recent(history, graph, width);
        let [latest, highest] = [values[width - 1], peak(&values)].map(graph.text);
        let title = format!("{} {latest} ≤{highest}", graph.title);
        let _ = write!(lines[0], "{title:width$.width$} ");
        for (line, level) in lines[1..].iter_mut().zip((0..height).rev()) {
            let _ = write!(line, "\x1b[{colour}m{}\x1b[m ", bars(&values, level, height));
        }
    }
    lines
}

/// The last `len` values, after zeros if there are fewer.
fn recent(history: &VecDeque<Rates>, graph: &Graph, len: usize) -> Vec<f64> {
    let newest_first = history.iter().rev().map(graph.value).chain(std::iter::repeat(0.0));
    let mut values: Vec<_> = newest_first.take(len).collect();
    values.reverse();
    values
}

fn peak(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

/// Line `level`, counted from the bottom, of a bar chart that is `height` lines high.
fn bars(values: &[f64], level: usize, height: usize) -> String {
    let highest = peak(values);
    let bar = |value: &f64| {
        let eighths = (value / highest * height as f64 - level as f64) * 8.0;
        BARS[(0..8).take_while(|&step| eighths > f64::from(step)).count()]
    };
    values.iter().map(bar).collect()
}

fn line(name: &str, width: usize, cells: [impl AsRef<str>; 6]) -> String {
    let cells = cells.map(|cell| format!("{:>CELL_WIDTH$}", cell.as_ref()));
    format!("{name:width$}{}", cells.concat())
}

/// Cuts out the middle, since names tend to differ at their ends.
fn shorten(name: &str, width: usize) -> String {
    let len = name.chars().count();
    if len <= width {
        return name.to_owned();
    }
    let start = name.chars().take(width / 3);
    let end = name.chars().skip(len + 1 + width / 3 - width);
    start.chain(['…']).chain(end).collect()
}

fn count(value: f64) -> String {
    scaled(value, 1000.0, &["", "k", "M"])
}

fn bytes(value: f64) -> String {
    scaled(value, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

fn time(us: f64) -> String {
    scaled(us, 1000.0, &["us", "ms", "s"])
}

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        value = value / step;
        unit = unit + 1;
    }
    let decimals = usize::from(value < 99.95 && (unit > 0 || value < 9.95 && value > 0.0));
    format!("{value:.decimals$}{}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::super::rates::{HostRates, SubsystemRates};
    use super::*;

    fn sample(iops: f64) -> Sample {
        let rates = Rates { iops, ..Rates::default() };
        let host = |nqn: &str, rates| HostRates { nqn: nqn.to_owned(), controllers: 1, rates };
        let hosts = vec![host("busy\x1b[2J", rates), host("idle", Rates::default())];
        let subsystem = SubsystemRates { nqn: "one".into(), rates, namespaces: Vec::new(), hosts };
        Sample { rates, subsystems: vec![subsystem], ..Sample::default() }
    }

    #[test]
    fn bars_are_in_proportion_to_the_highest() {
        let values = [0.0, 1.0, 4.0, 8.0, 12.0, 16.0];
        assert_eq!([bars(&values, 1, 2), bars(&values, 0, 2)], ["    ▄█", " ▁▄███"]);
        assert_eq!(bars(&[0.0; 2], 0, 1), "  ");
    }

    #[test]
    fn figures_and_names_fit_their_columns() {
        let figures = [count(0.0), count(0.5), count(1234.0), bytes(300e6), time(64.0), time(2e6)];
        assert_eq!(figures, ["0", "0.5", "1.2k", "286MiB", "64us", "2.0s"]);
        assert_eq!(shorten("abcdefghijklmnop", 9), "abc…lmnop");
    }

    #[test]
    fn the_graphs_follow_the_selection_on_a_screen_of_any_size() {
        let mut screen = Screen::default();
        [1000.0, 4000.0, 2000.0].into_iter().for_each(|iops| screen.record(sample(iops)));
        screen.select(2);
        let lines = screen.draw(120, 24);
        assert!(lines[1].contains(r"host busy\u{1b}[2J"), "{lines:#?}");
        assert!(lines[2].starts_with("IOPS 2.0k ≤4.0k"), "{lines:#?}");
        assert!(lines.concat().contains("▂█▄") && lines.concat().contains("host idle"));
        screen.select(100);
        assert!(screen.draw(120, 24)[2].starts_with("IOPS 0 ≤0"));
        screen.hide_idle = true;
        assert!(!screen.draw(120, 24).concat().contains("host idle"));
        for (width, height) in [(1, 1), (5, 3), (80, 24), (1000, 300)] {
            assert!(screen.draw(width, height).len() <= height);
        }
    }
}
