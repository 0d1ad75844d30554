//! Joins one device's series into samples, and drops those that only repeat the one before.

use super::fields::{Field, Values};

/// dcgm-exporter reads the GPUs every 30 s by default, and its charts have it scraped every 15 s.
const COLLECTION_S: f64 = 30.0;
/// The longest interval of collection that is learned from how often the values change.
const MAX_COLLECTION_S: f64 = 120.0;
/// Scrapes are not quite evenly spaced.
const JITTER_S: f64 = 2.0;
/// Series that were exported one by one may be stamped up to this far apart.
const SAME_SAMPLE_S: f64 = 15.0;

#[derive(Clone, Copy)]
pub struct Reading {
    pub time_s: f64,
    pub value: f64,
    pub field: Field,
    /// A place among the jobs of [`super::Scrapes`].
    pub job: Option<u32>,
}

pub struct Sample {
    pub time_s: f64,
    pub values: Values,
    pub job: Option<u32>,
}

#[derive(Default)]
pub struct Device {
    /// In any order.
    pub readings: Vec<Reading>,
    /// The time of the latest scrape that has been taken, repeat or not.
    pub scraped_s: Option<f64>,
    /// The latest sample that was kept.
    kept: Option<(f64, Values)>,
    changed_s: Option<f64>,
    /// The least time between two changes.
    collection_s: Option<f64>,
}

impl Device {
    /// Takes the readings that are later than any taken before. A port's counters are read afresh
    /// for each scrape, so it has no repeats.
    pub fn samples(&mut self, is_port: bool) -> Vec<Sample> {
        let mut readings = std::mem::take(&mut self.readings);
        readings.retain(|reading| Some(reading.time_s) > self.scraped_s);
        readings.sort_by(|a, b| a.time_s.total_cmp(&b.time_s));
        let mut scrapes: Vec<(Sample, f64)> = Vec::new();
        for moment in readings.chunk_by(|a, b| a.time_s == b.time_s) {
            let time_s = moment[0].time_s;
            let completes = |(last, _): &(Sample, f64)| {
                time_s - last.time_s < SAME_SAMPLE_S
                    && moment.iter().all(|reading| last.values.get(reading.field).is_none())
            };
            if !scrapes.last().is_some_and(completes) {
                scrapes.push((Sample { time_s, values: Values::default(), job: None }, time_s));
            }
            let Some((sample, until_s)) = scrapes.last_mut() else { continue };
            *until_s = time_s;
            for reading in moment {
                sample.values.set(reading.field, reading.value);
                sample.job = sample.job.max(reading.job);
            }
        }
        // A scrape that was stored between two queries is in the later ones only. It comes again.
        let before_last = scrapes.len().checked_sub(2).map(|at| scrapes[at].0.values);
        let usual = before_last.or(self.kept.map(|kept| kept.1)).unwrap_or_default();
        scrapes.pop_if(|(last, _)| !last.values.covers(&usual));
        self.scraped_s = scrapes.last().map(|last| last.1).or(self.scraped_s);

        let mut samples: Vec<Sample> = scrapes.into_iter().map(|(sample, _)| sample).collect();
        samples.retain_mut(|sample| self.keep(sample, is_port));
        samples
    }

    fn keep(&mut self, sample: &mut Sample, is_port: bool) -> bool {
        match self.kept {
            Some((_, earlier)) if is_port => sample.values.keep_counts(&earlier),
            // Values that stay as they are for a whole interval have been read again.
            Some((kept_s, earlier)) if sample.values.repeats(&earlier) => {
                let collection_s = self.collection_s.unwrap_or(0.0).max(COLLECTION_S);
                if sample.time_s - kept_s < collection_s - JITTER_S {
                    return false;
                }
            }
            Some(_) => {
                let since_s = self.changed_s.replace(sample.time_s).map(|it| sample.time_s - it);
                let since_s = since_s.filter(|&since_s| since_s <= MAX_COLLECTION_S + JITTER_S);
                self.collection_s = self.collection_s.into_iter().chain(since_s).reduce(f64::min);
            }
            None => {}
        }
        self.kept = Some((sample.time_s, sample.values));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times of the samples that are kept of some clocks, scraped every 15 s.
    fn kept_s(clocks: &[u32]) -> Vec<f64> {
        let reading = |(scrape, &clock): (u32, &u32)| Reading {
            time_s: f64::from(15 * scrape),
            value: clock.into(),
            field: Field::Clock,
            job: None,
        };
        let mut device =
            Device { readings: (0..).zip(clocks).map(reading).collect(), ..Device::default() };
        device.samples(false).iter().map(|sample| sample.time_s).collect()
    }

    #[test]
    fn a_value_counts_once_for_each_time_that_it_was_read() {
        assert_eq!(kept_s(&[1, 1, 2, 2, 3, 3]), [0.0, 30.0, 60.0]);
        assert_eq!(kept_s(&[1, 1, 1, 1, 1]), [0.0, 30.0, 60.0]);
        assert_eq!(kept_s(&[1, 2, 3]), [0.0, 15.0, 30.0]);
        let every_minute = [1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 5];
        assert_eq!(kept_s(&every_minute)[3..], [75.0, 135.0, 195.0]);
    }
}
