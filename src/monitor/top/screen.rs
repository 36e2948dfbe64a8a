//! Samples as a table, and on a terminal graphs of its selected row.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write as _;
use std::iter;

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{self, RenderDirection, Sparkline, Table};

use super::rates::{Rates, Sample};
use crate::monitor::status::{pool_line, printable};

/// Samples kept for each row: a graph's width on a wide terminal.
const HISTORY: usize = 120;
const HEADINGS: [&str; 6] = ["IOPS", "READ/s", "WRITE/s", "MEAN", "P99<", "ERR/s"];
const CELL_WIDTH: u16 = 9;
const TREND_WIDTH: u16 = 16;
/// A narrower terminal has no trend in each row.
const WIDE: u16 = 110;

struct Graph {
    title: &'static str,
    colour: Color,
    value: fn(&Rates) -> f64,
    text: fn(f64) -> String,
}

const GRAPHS: [Graph; 3] = [
    Graph { title: "IOPS", colour: Color::Cyan, value: |it| it.iops, text: count },
    Graph {
        title: "Bytes/s",
        colour: Color::Green,
        value: |it| it.read_bytes_per_second + it.write_bytes_per_second,
        text: bytes,
    },
    Graph {
        title: "Latency",
        colour: Color::Yellow,
        value: |it| it.mean_latency_us.unwrap_or(0.0),
        text: time,
    },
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
    /// A line for each, the fullest first.
    pools: Vec<String>,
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
    text.extend(sample.pools.iter().map(|pool| pool_line(pool) + "\n"));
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
    pub fn record(&mut self, mut sample: Sample) {
        sample.pools.sort_by_key(|pool| (!pool.nearly_full, pool.free_bytes));
        self.pools = sample.pools.iter().map(pool_line).collect();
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

    pub fn draw(&self, frame: &mut Frame<'_>) {
        let (shown, at) = self.shown();
        let graph_height = 1 + (frame.area().height / 4).clamp(1, 10);
        let pools_height =
            u16::try_from(self.pools.len()).unwrap_or(u16::MAX).min(frame.area().height / 6);
        let parts =
            [Length(1), Length(pools_height), Length(1), Length(graph_height), Length(1), Fill(1)];
        let [help, pools, title, graphs, _, table] = Layout::vertical(parts).areas(frame.area());
        for (line, area) in self.pools.iter().zip(pools.rows()) {
            frame.render_widget(line.as_str(), area);
        }
        let cpu = self.cpu_percent;
        let idle = if self.hide_idle { "show" } else { "hide" };
        let keys = format!("longbus top   CPU {cpu:.0}%   ↑↓ select   i {idle} idle rows   q quit");
        frame.render_widget(keys, help);
        frame.render_widget(shown[at].key.1.as_str().bold(), title);
        let areas = Layout::horizontal([Fill(1); 3]).spacing(1).areas::<3>(graphs);
        for (graph, area) in GRAPHS.iter().zip(areas) {
            graph.draw(&self.history[&shown[at].key], frame, area);
        }
        self.draw_table(&shown, at, frame, table);
    }

    /// The page of `shown` that has row `at`.
    fn draw_table(&self, shown: &[&Row], at: usize, frame: &mut Frame<'_>, area: Rect) {
        let trend_width = if area.width >= WIDE { TREND_WIDTH } else { 0 };
        let [table, _, trends] =
            Layout::horizontal([Fill(1), Length(1), Length(trend_width)]).areas(area);
        let name_width = table.width.saturating_sub(6 * CELL_WIDTH).max(8);
        let room = usize::from(area.height.saturating_sub(1).max(1));
        let page = shown.iter().enumerate().skip(at / room * room).take(room);
        let rows = page.clone().map(|(index, row)| {
            let style = match (index == at, row.offline) {
                (true, _) => Style::new().reversed(),
                (false, true) => Style::new().red(),
                (false, false) => Style::new(),
            };
            table_row(shorten(&row.name(), name_width.into()), row.cells()).style(style)
        });
        let headings = table_row(String::new(), HEADINGS.map(String::from)).bold();
        let widths = iter::once(name_width).chain([CELL_WIDTH; 6]);
        frame.render_widget(Table::new(rows, widths).header(headings).column_spacing(0), table);
        for ((_, row), area) in page.zip(trends.rows().skip(1)) {
            let iops = GRAPHS[0].recent(&self.history[&row.key], area.width);
            frame.render_widget(bars(&iops, 1).fg(GRAPHS[0].colour), area);
        }
    }
}

impl Graph {
    /// The bars, under their latest and highest value.
    fn draw(&self, history: &VecDeque<Rates>, frame: &mut Frame<'_>, area: Rect) {
        let [title, chart] = Layout::vertical([Length(1), Fill(1)]).areas(area);
        let values = self.recent(history, area.width);
        let latest = (self.text)(values.first().copied().unwrap_or(0.0));
        let highest = (self.text)(peak(&values));
        frame.render_widget(format!("{} {latest} ≤{highest}", self.title), title);
        frame.render_widget(bars(&values, chart.height).fg(self.colour), chart);
    }

    /// Up to `len` values, newest first.
    fn recent(&self, history: &VecDeque<Rates>, len: u16) -> Vec<f64> {
        history.iter().rev().map(self.value).take(len.into()).collect()
    }
}

fn peak(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

/// A chart with the first value on the right. Any value above zero shows.
fn bars(values: &[f64], height: u16) -> Sparkline<'static> {
    // A line of text has eight steps.
    let steps = f64::from(height) * 8.0;
    let highest = peak(values);
    #[expect(clippy::cast_possible_truncation, reason = "at most `steps`, and 0 for 0 / 0")]
    let heights = values.iter().map(|value| (value / highest * steps).ceil() as u64);
    Sparkline::default().data(heights).direction(RenderDirection::RightToLeft)
}

fn table_row(name: String, cells: [String; 6]) -> widgets::Row<'static> {
    let cells = cells.map(|cell| Line::from(cell).right_aligned());
    widgets::Row::new(iter::once(Line::from(name)).chain(cells))
}

fn line(name: &str, width: usize, cells: [impl AsRef<str>; 6]) -> String {
    let cells = cells.map(|cell| format!("{:>1$}", cell.as_ref(), usize::from(CELL_WIDTH)));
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
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(value < 99.95 && (unit > 0 || value < 9.95 && value > 0.0));
    format!("{value:.decimals$}{}", units[unit])
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::super::rates::{HostRates, SubsystemRates};
    use super::*;

    fn sample(iops: f64) -> Sample {
        let rates = Rates { iops, ..Rates::default() };
        let host = |nqn: &str, rates| HostRates { nqn: nqn.to_owned(), controllers: 1, rates };
        let hosts = vec![host("busy\x1b[2J", rates), host("idle", Rates::default())];
        let subsystem = SubsystemRates { nqn: "one".into(), rates, namespaces: Vec::new(), hosts };
        Sample { rates, subsystems: vec![subsystem], ..Sample::default() }
    }

    fn lines(width: u16, height: u16, render: impl FnOnce(&mut Frame<'_>)) -> Vec<String> {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(render).unwrap();
        let rows = terminal.backend().buffer().content.chunks(width.into());
        rows.map(|row| row.iter().map(|cell| cell.symbol()).collect()).collect()
    }

    #[test]
    fn bars_are_in_proportion_to_the_highest() {
        let chart = |values: &[f64]| {
            lines(6, 2, |frame| frame.render_widget(bars(values, 2), frame.area()))
        };
        assert_eq!(chart(&[16.0, 12.0, 8.0, 4.0, 0.01, 0.0]), ["    ▄█", " ▁▄███"]);
        assert_eq!(chart(&[0.0; 2]), ["      "; 2]);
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
        let draw = |screen: &Screen| lines(120, 24, |frame| screen.draw(frame));
        let text = draw(&screen);
        assert!(text[1].contains(r"host busy\u{1b}[2J"), "{text:#?}");
        assert!(text[2].starts_with("IOPS 2.0k ≤4.0k"), "{text:#?}");
        assert!(text[10].trim_end().ends_with("P99<    ERR/s"), "{text:#?}");
        assert!(text[13].starts_with("  host busy") && text[13].ends_with("▂█▄"), "{text:#?}");
        assert!(text[14].starts_with("  host idle"), "{text:#?}");
        screen.select(100);
        assert!(draw(&screen)[2].starts_with("IOPS 0 ≤0"));
        let short = lines(80, 9, |frame| screen.draw(frame));
        assert!(short[8].starts_with("  host idle"), "the page follows the selection: {short:#?}");
        screen.hide_idle = true;
        assert!(!draw(&screen).concat().contains("host idle"));
        for (width, height) in [(1, 1), (5, 3), (80, 24), (1000, 300)] {
            let text = lines(width, height, |frame| screen.draw(frame));
            assert!(!text.concat().contains(char::is_control));
        }
    }
}
