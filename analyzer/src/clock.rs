//! The analyzer's time, which tests and the demo replace.

use jiff::Timestamp;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

/// From the year 2001 on. A smaller number counts from something else, such as a host's boot.
pub const UNIX_TIMES_S: Range<f64> = 1e9..1e11;

/// Tells the seconds since 1970.
pub type Clock = Arc<dyn Fn() -> f64 + Send + Sync>;

/// The time of day at the start, plus the time since: setting the system clock moves no window.
pub fn steady() -> Clock {
    let (start_s, start) = (time_of_day_s(), Instant::now());
    Arc::new(move || start_s + start.elapsed().as_secs_f64())
}

pub fn time_of_day_s() -> f64 {
    Timestamp::now().as_duration().as_secs_f64()
}

/// As RFC 3339, in UTC and to the millisecond.
pub fn format(time_s: f64) -> String {
    format!("{:.3}", Timestamp::from_millisecond((time_s * 1e3) as i64).unwrap_or_default())
}
