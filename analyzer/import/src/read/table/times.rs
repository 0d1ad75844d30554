//! Dates and times in cells.

use jiff::{Timestamp, civil::DateTime, tz::Offset};

/// The year 5138 in seconds, and 1973 in milliseconds.
const MAX_SECONDS: f64 = 1e11;

/// Reads a date and time as if in UTC: nvidia-smi writes local time and names no zone.
pub fn local_time_s(cell: &[u8]) -> Option<f64> {
    let text = str::from_utf8(cell).ok()?.trim().trim_end_matches('Z').replace('/', "-");
    let time: DateTime = text.parse().ok().filter(|_| text.contains(':'))?;
    Some(Offset::UTC.to_timestamp(time).ok()?.as_duration().as_secs_f64())
}

/// Reads a date and time with or without its zone, or a cell's `number` of seconds, milliseconds,
/// microseconds or nanoseconds since 1970.
pub fn time_s(cell: &[u8], number: Option<f64>) -> Option<f64> {
    if let Some(number) = number {
        return [1.0, 1e3, 1e6, 1e9].map(|it| number / it).into_iter().find(|&it| it < MAX_SECONDS);
    }
    let zoned = str::from_utf8(cell).ok()?.parse::<Timestamp>().ok();
    zoned.map(|time| time.as_duration().as_secs_f64()).or_else(|| local_time_s(cell))
}
