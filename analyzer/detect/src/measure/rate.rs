//! A job's pace without timings, from how fast it does its work or sends its bytes.

use super::activity::{Subject, work};
use super::symptoms;
use crate::measure::pace::{Pace, Point};
use crate::model::Snapshot;
use crate::stats::{self, mean, median, quantile};
use crate::window::series::BUCKET_S;
use std::ops::Range;

const SAMPLE: usize = 31;

/// What devices' rates have in common in each bucket. Each counts by its change from its own mean.
fn common(series: Vec<Vec<f32>>, buckets: usize) -> Vec<f32> {
    let levels: Vec<f32> = series.iter().map(|rates| mean(rates.iter().copied())).collect();
    let usual = median(levels.iter().copied());
    let at = |at: usize| {
        usual * mean(series.iter().zip(&levels).map(|(rates, level)| rates[at] / level))
    };
    (0..buckets).map(at).collect()
}

/// `blurred` says that the GPUs' own shares cannot be trusted.
pub fn pace(
    snapshot: &Snapshot,
    subjects: &[Subject],
    buckets: &Range<i64>,
    step_s: Option<f64>,
    blurred: bool,
) -> Pace {
    let (sample, count) = (|| stats::spread_over(subjects, SAMPLE), buckets.clone().count());
    let own = common(sample().map(|subject| subject.own.clone()).collect(), count);
    let by_work =
        || sample().map(|s| buckets.clone().map(|bucket| work(s.gpu, bucket)).collect()).collect();
    let by_traffic = || {
        let hosts =
            stats::spread_over(&snapshot.live, SAMPLE).map(|&member| &snapshot.job.members[member]);
        hosts
            .map(|host| buckets.clone().map(|bucket| symptoms::traffic(host, bucket)).collect())
            .collect()
    };
    let by_share = || if blurred { Vec::new() } else { vec![own.clone()] };
    let sources: [&dyn Fn() -> Vec<Vec<f32>>; 3] = [&by_work, &by_traffic, &by_share];
    let mut rates = (1..).zip(sources.map(|source| move || common(source(), count)));
    let usable = |rate: &Vec<f32>| median(rate.iter().copied()) > 0.0;
    let Some((kind, rate)) =
        rates.find_map(|(kind, rate)| Some((kind, Some(rate()).filter(usable)?)))
    else {
        return Pace::default();
    };

    // A point holds about three steps or more, or it would show which part of a step it caught.
    let run = step_s.map_or(1, |step_s| ((3.0 * step_s / BUCKET_S).ceil() as usize).clamp(1, 3));
    let has_gpus = own.iter().any(|share| !share.is_nan());
    let point = |end: usize| {
        let over = |values: &[f32]| values[end - run..end].iter().sum::<f32>() / run as f32;
        let (step, own) = (1.0 / over(&rate), over(&own));
        (step.is_finite() && !(has_gpus && own.is_nan())).then_some(Point {
            end_s: snapshot.start_s(end),
            step,
            own: if kind == 3 || blurred { f32::NAN } else { own * step },
            top: f32::NAN,
        })
    };
    let busiest = quantile(sample().map(|subject| mean(subject.own.iter().copied())), 0.9);
    Pace {
        kind,
        points: (run + count % run..=count).step_by(run).filter_map(point).collect(),
        block: 4,
        exposed: if blurred { f32::NAN } else { 1.0 - busiest },
        span_s: run as f64 * BUCKET_S,
        ..Pace::default()
    }
}
