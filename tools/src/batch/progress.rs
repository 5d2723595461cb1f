//! How far a run is: a bar on a terminal, and a line now and then in a log.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracing::info;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Progress {
    bar: ProgressBar,
    logged: Instant,
    /// Records that an earlier run did, which say nothing of the rate.
    earlier: u64,
    total: u64,
}

pub fn counted(records: u64) -> String {
    format!("{records} record{}", if records == 1 { "" } else { "s" })
}

impl Progress {
    /// A bar would garble an output that goes to the same terminal.
    pub fn start(earlier: u64, total: u64, may_show_bar: bool) -> Self {
        let target = if may_show_bar { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let style = ProgressStyle::with_template("{wide_bar} {msg}").unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(Some(total), target).with_style(style).with_position(earlier);
        Self { bar, logged: Instant::now(), earlier, total }
    }

    pub fn add(&self) {
        self.bar.inc(1);
    }

    /// Records per second over the whole run. A shorter average would swing, since each window starts longest first.
    pub fn rate(&self) -> f64 {
        (self.bar.position() - self.earlier) as f64 / self.bar.elapsed().as_secs_f64().max(1e-3)
    }

    pub fn show(&mut self) {
        let (done, rate) = (self.bar.position(), self.rate());
        let left = Duration::try_from_secs_f64(self.total.saturating_sub(done) as f64 / rate);
        let left = left.map_or_else(|_| String::new(), |left| format!(", {} left", HumanDuration(left)));
        let message = format!("{done}/{} records, {rate:.1}/s{left}", self.total);
        if !self.bar.is_hidden() {
            self.bar.set_message(message);
        } else if self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            info!("{message}");
        }
    }

    pub fn finish(self) {
        self.bar.finish_and_clear();
        let (count, took) = (self.total - self.earlier, self.bar.elapsed().as_secs_f64());
        info!("{} in {took:.2} s, {:.1} records/s", counted(count), self.rate());
    }
}
