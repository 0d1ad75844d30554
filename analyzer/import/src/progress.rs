//! The progress bar.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use std::time::Duration;

/// Work that ends sooner shows no bar.
const SHOW_AFTER: Duration = Duration::from_millis(400);

/// Whether long work shows how far it has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// A bar on standard error, if that is a terminal.
    Terminal,
    Hidden,
}

#[derive(Clone)]
pub struct Bar {
    bar: ProgressBar,
    waits_to_show: bool,
}

impl Bar {
    pub fn new(progress: Progress, doing: &'static str, total: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")
            .unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
            .with_style(style)
            .with_message(doing)
            .with_finish(ProgressFinish::AndClear);
        Bar { bar, waits_to_show: progress == Progress::Terminal }
    }

    pub fn advance(&mut self, amount: u64) {
        if self.waits_to_show && self.bar.elapsed() > SHOW_AFTER {
            self.waits_to_show = false;
            if self.bar.is_hidden() {
                self.bar.set_draw_target(ProgressDrawTarget::stderr());
            }
        }
        self.bar.inc(amount);
    }
}
