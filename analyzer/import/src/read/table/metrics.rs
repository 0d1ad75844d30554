//! Metrics in long form, as exports of Prometheus have them: one row for each value.

use super::cells::{Column, Row};
use super::layout::{METRIC_NAME, METRIC_TIME};
use super::times::time_s;
use super::{File, Layout, Owners};

pub fn reader(layout: &Layout) -> impl FnMut(&Row, &mut File) -> Result<(), String> + use<> {
    let (time, metric, value) =
        (layout.any(METRIC_TIME), layout.any(METRIC_NAME), layout.column("value"));
    let is_label = |(index, _): &(usize, String)| ![time.index, value.index].contains(index);
    let labels: Vec<_> = layout.names.iter().cloned().enumerate().filter(is_label).collect();
    let column = |index| Column { name: "label", index };
    let mut series = Owners::new(labels.iter().map(|(index, _)| column(*index)));
    move |row, file| {
        let time_s = time_s(row.bytes(time), row.number(time).ok().flatten()).ok_or_else(|| {
            row.wrong(time, "Unix time, or a date written year first, as 2026-07-03T22:10:46Z")
        })?;
        let place = series.get(row, || {
            let label = |(index, name): &(usize, String)| {
                Some((name.clone(), row.detail(column(*index))?.into_owned()))
            };
            let labels: Vec<_> = labels.iter().filter_map(label).collect();
            file.scrapes.series(&row.required(metric, Row::text)?, &labels)
        })?;
        // Prometheus spells some values that are no readings.
        let is_infinite = matches!(row.bytes(value), b"+Inf" | b"-Inf" | b"inf" | b"-inf");
        let Some(place) = place.filter(|_| !is_infinite) else { return Ok(()) };
        row.number(value)?.map_or(Ok(()), |value| file.scrapes.add(place, time_s, value))
    }
}
