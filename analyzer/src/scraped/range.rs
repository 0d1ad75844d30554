//! Reads a stretch of the past, for `laggard analyze --prometheus`.

use super::Settings;
use super::client::Client;
use anyhow::{Context, Result, anyhow, ensure};
use jiff::{Span, Timestamp, ZonedDateTime, civil::DateTime, tz::TimeZone};
use laggard_import::{Progress, Recording};
use std::path::PathBuf;

/// This much is read, and made into samples, at a time.
const STRETCH_S: f64 = 600.0;
/// Prometheus keeps 15 days by default.
const MAX_RANGE_S: f64 = 31.0 * 86_400.0;

#[derive(clap::Args)]
pub struct Range {
    /// Judge Prometheus's data from this time: 2026-07-03T22:00:00Z, "2026-07-03 22:00" here, Unix
    /// time, or a span such as 8h for that long ago
    #[arg(long, value_name = "TIME", value_parser = time_s, allow_hyphen_values = true)]
    from: Option<f64>,
    /// Up to this time [default: now]
    #[arg(long, value_name = "TIME", value_parser = time_s, allow_hyphen_values = true, requires = "from")]
    to: Option<f64>,
}

fn time_s(text: &str) -> Result<f64, &'static str> {
    let here = |time: DateTime| TimeZone::system().to_timestamp(time);
    let ago =
        |span: Span| ZonedDateTime::now().checked_sub(span.abs()).map(|time| time.timestamp());
    let span = if text == "now" { "0s" } else { text.strip_prefix("now-").unwrap_or(text) };
    // A date of digits alone, such as 20260703, would be a time in 1970.
    let unix_s =
        text.parse::<f64>().ok().filter(|seconds| crate::clock::UNIX_TIMES_S.contains(seconds));
    let dated = || {
        let time = (text.parse::<Timestamp>())
            .or_else(|_| text.parse().and_then(here))
            .or_else(|_| span.parse().and_then(ago));
        Some(time.ok()?.as_duration().as_secs_f64())
    };
    unix_s.or_else(dated).ok_or("give a time such as 2026-07-03T22:00:00Z, or a span such as 8h")
}

impl Range {
    pub fn is_given(&self) -> bool {
        self.from.is_some()
    }

    /// The recording of these files, with what Prometheus has for this time.
    pub fn load(&self, settings: &Settings, paths: &[PathBuf]) -> Result<Recording> {
        let mut done_s = self.from.context("say from when to judge, as with --from 8h")?;
        let to_s = self.to.unwrap_or(f64::MAX).min(crate::clock::time_of_day_s());
        ensure!(done_s < to_s, "--from must be before --to, and in the past");
        ensure!(to_s - done_s <= MAX_RANGE_S, "judge at most 31 days at once");
        let (mut client, mut has_gpus) = (Client::new(settings)?, false);
        let fetch = |scrapes: &mut _| {
            if done_s >= to_s {
                let none = "Prometheus has no metric of dcgm-exporter for that time and selector";
                return if has_gpus { Ok(false) } else { Err(none.into()) };
            }
            let until_s = to_s.min(done_s + STRETCH_S);
            client.fetch(scrapes, done_s, until_s).map_err(|error| format!("{error:#}"))?;
            (done_s, has_gpus) = (until_s, has_gpus || client.has_found_gpus());
            Ok(true)
        };
        laggard_import::load_with_metrics(paths, Progress::Terminal, fetch)
            .map_err(|it| anyhow!(it))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_a_date_a_unix_time_or_a_span_before_now() {
        for text in ["2027-01-15T08:00:00Z", "2027-01-15T09:00:00+01:00", "1800000000"] {
            assert_eq!(time_s(text), Ok(1.8e9), "{text}");
        }
        for text in ["8h", "-8h", "now-8h", "8 hours ago"] {
            let ago_s = time_s("now").unwrap() - time_s(text).unwrap();
            assert_eq!((ago_s / 3600.0).round(), 8.0, "{text}");
        }
        assert!(time_s("2027-01-15 08:00").is_ok() && time_s("last night").is_err());
    }
}
