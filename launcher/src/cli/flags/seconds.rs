//! A flag's value in seconds.

use std::str::FromStr;
use std::time::Duration;

/// A time that may have a fraction.
#[derive(Clone, Copy)]
pub struct Seconds(pub Duration);

impl Seconds {
    /// As a timeout, for which 0 means none.
    pub fn limit(self) -> Option<Duration> {
        Some(self.0).filter(|time| !time.is_zero())
    }

    /// As [`Seconds::limit`], with for ever in the place of none.
    pub fn duration(self) -> Duration {
        self.limit().unwrap_or(Duration::MAX)
    }
}

impl FromStr for Seconds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        seconds.map(Self).ok_or("it must be a number of seconds, such as 30 or 0.5")
    }
}
