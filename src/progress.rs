//! A progress bar on standard error, if that is a terminal.

use indicatif::{ProgressBar, ProgressStyle};

const LAYOUT: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta} left";

/// It leaves the screen when it is dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(label: &str, total_bytes: u64) -> Self {
        let style = ProgressStyle::with_template(LAYOUT).expect("the layout is valid");
        Self(ProgressBar::new(total_bytes).with_style(style).with_message(label.to_owned()))
    }

    /// For work whose size is not known: the time that it has taken so far.
    pub fn spinner(label: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {spinner} {elapsed}");
        let bar = ProgressBar::new_spinner().with_style(style.expect("the layout is valid"));
        bar.enable_steady_tick(std::time::Duration::from_millis(200));
        Self(bar.with_message(label.to_owned()))
    }

    pub fn set(&self, done_bytes: u64) {
        self.0.set_position(done_bytes);
    }

    pub fn set_total(&self, total_bytes: u64) {
        self.0.set_length(total_bytes);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
