//! Estimates the step time from the rhythm of a GPU's or a port's samples, or withholds it.
//!
//! The step is the lag at which the wave best matches itself.

use crate::memory::JobRhythm;
use crate::model::Snapshot;
use crate::stats::{mean, median, quantile};
use crate::window::series::BUCKET_S;
use crate::window::wave::WaveWindow;
use realfft::RealFftPlanner;
use std::cell::RefCell;

/// The least correlation of a wave with itself one step later. A margin over what noise gives.
const MIN_CORRELATION: f32 = 0.3;
/// A wave also matches itself after several steps, so a shorter lag is the step if it correlates
/// at least this well, against the best lag. A margin.
const AS_GOOD: f32 = 0.87;
/// The fewest steps and samples in which a period is sought. Margins.
const MIN_STEPS: usize = 4;
const MIN_SAMPLES: usize = 40;
/// Lags are resolved to this fraction of a sample.
const UPSAMPLING: usize = 4;
/// A sample that is this many times longer than most spans a gap in the data.
const GAP: f32 = 3.0;
/// The even grid has at most this many cells for each sample, however long the gaps are.
const MOST_CELLS: usize = 4;

/// `step_time_s` is defined over the last minute, or the last ten steps if those take longer.
const RECENT_S: f64 = 60.0;
const RECENT_STEPS: f64 = 10.0;
/// A copy of the whole wave in this many samples shows a long step, at a fraction of the work.
const COARSE_SAMPLES: usize = 800;
/// Half a minute holds plenty of steps shorter than this, and so shows a change of pace sooner.
const SHORT_STEP_S: f64 = 2.0;
/// A period over this multiple of another is several of its steps: two, less a margin.
const SEVERAL_STEPS: f64 = 1.8;
/// An estimate stands for this long, except in a young job, whose wave still grows fast.
const STANDS_S: f64 = 25.0;
const YOUNG_S: f64 = 150.0;

/// Two estimates are the same step if they are this close: twice the 2% within which a step was
/// recovered from the byte counters of a real InfiniBand port.
const SAME_STEP: f32 = 0.04;
/// Of all waves, the shares that must give the step itself, and it or a whole fraction of it.
const GIVE_THE_STEP: f32 = 1.0 / 3.0;
const AGREE: f32 = 2.0 / 3.0;
/// The fewest samples in a step: three, less rounding. At 10 Hz a real step of 0.17 s read as 0.24 s.
const MIN_PERIOD: f32 = 2.9;
/// A wave that dips more often than once in so many samples has a faster rhythm in it. A margin.
const MIN_DIP_PERIOD: f32 = 3.2;
/// A peak at a lag of under so many samples is blurred by sampling, and may be the step though it
/// reaches only this share of the best. Margins.
const BLURRED_LAG: f32 = 5.0;
const BLURRED_AS_GOOD: f32 = 0.7;
/// Each estimate takes the count of waits down by only this share of the difference.
const WAITS_FALL: f32 = 0.1;

/// A wave's high and low levels are read at these quantiles, which leave out its spikes. The low
/// one is under the 4% of a step for which the GPUs of a real job waited.
const HIGH: f32 = 0.9;
const LOW: f32 = 0.03;

#[derive(Clone, Copy, Debug)]
pub struct Rhythm {
    pub step_s: f64,
    /// How many times a step the signal falls to its low level: once in data parallelism, more in a pipeline.
    pub waits: f32,
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Source {
    /// Means of a GPU's activity, which is high for much of a step.
    Activity,
    /// Means of a port's traffic, which may be one short burst.
    Bytes,
    /// Readings at an instant.
    Instants,
}

impl JobRhythm {
    /// Whether the GPUs wait only once in a step, as they do in a job with no stages.
    pub fn waits_once(self) -> Option<bool> {
        /// Once, with a margin for the dropouts that pass for waits.
        const ONCE: f32 = 1.3;
        Some(self.waits? < ONCE)
    }
}

/// Each sample's end, length and level.
type Samples = [(f64, f32, f32)];

pub fn job_rhythm(snapshot: &Snapshot) -> JobRhythm {
    let young = snapshot.age_s() < YOUNG_S;
    let stands =
        |known: &JobRhythm| !young && (0.0..STANDS_S).contains(&(snapshot.now_s - known.made_s));
    snapshot.memory.rhythm.filter(stands).unwrap_or_else(|| search(snapshot))
}

fn search(snapshot: &Snapshot) -> JobRhythm {
    let hosts = || snapshot.members().take(crate::window::WAVE_HOSTS).map(|(_, host)| host);
    let gpus: Vec<Rhythm> = hosts()
        .filter_map(|host| rhythm(&host.gpu_wave, Source::Activity, snapshot.job.last_data_s))
        .collect();
    let ports: Vec<Rhythm> = hosts()
        .filter_map(|host| rhythm(&host.port_wave, Source::Bytes, snapshot.job.last_data_s))
        .collect();
    let steps = || gpus.iter().chain(&ports).map(|rhythm| rhythm.step_s as f32);
    // A wave that repeats within the step gives a whole fraction of it, and so agrees.
    let divides =
        |part: f32, whole: f32| (whole / part / (whole / part).round() - 1.0).abs() < SAME_STEP;
    let near = |step_s: f32| steps().filter(move |other| (other / step_s - 1.0).abs() < SAME_STEP);
    let backed = |&step_s: &f32| {
        let share = |count: usize| count as f32 / steps().count() as f32;
        share(near(step_s).count()) >= GIVE_THE_STEP
            && share(steps().filter(|&other| divides(other, step_s)).count()) >= AGREE
    };
    let step_s = steps().filter(backed).reduce(f32::max).map(|step_s| median(near(step_s)));
    let waits = |rhythm: &Rhythm| Some(rhythm.waits * step_s? / rhythm.step_s as f32);
    // Short waits are often missed, so their number falls only slowly.
    let known = snapshot.memory.rhythm.and_then(|known| known.waits);
    let settle = |now: f32| known.map_or(now, |known| now.max(known + WAITS_FALL * (now - known)));
    let powered = hosts()
        .map(|host| &host.gpu_wave)
        .find(|wave| wave.parts.last().is_some_and(|part| part.instantaneous));
    let power = powered.map(|wave| wave.samples(snapshot.job.last_data_s - 2.0 * RECENT_S));
    JobRhythm {
        instants_s: power
            .as_ref()
            .map(|power| median(power.iter().map(|sample| sample.1)))
            .filter(|s| s.is_finite()),
        blurred: power.is_some_and(|power| !has_two_levels(&power)),
        made_s: snapshot.now_s,
        step_s: step_s.map(f64::from),
        waits: gpus.iter().filter_map(waits).reduce(f32::max).map(settle).or(known),
    }
}

/// The rhythm of the last minute, or of the last ten steps if those take longer.
fn rhythm(wave: &WaveWindow, means: Source, now_s: f64) -> Option<Rhythm> {
    let source = if wave.parts.last()?.instantaneous { Source::Instants } else { means };
    let over = |seconds: f64| estimate(&wave.samples(now_s - seconds), source);
    let all = wave.samples(f64::NEG_INFINITY);
    // What repeats in readings as far apart as a scraper's is an alias, or a checkpoint.
    if f64::from(median(all.iter().map(|sample| sample.1))) > BUCKET_S {
        return None;
    }
    // Only a long step is sought in the whole wave, and a coarse copy shows that.
    let coarse = coarsen(&all, all.len().div_ceil(COARSE_SAMPLES).max(1));
    match period(&coarse).map(|(period, interval_s)| f64::from(period * interval_s)) {
        Some(long_s) if RECENT_STEPS * long_s > RECENT_S => {
            over(RECENT_STEPS * long_s).or_else(|| estimate(&all, source))
        }
        // Across a change of pace, the wave repeats after a blend or a multiple of both steps.
        _ => match (over(RECENT_S), over(RECENT_S / 2.0)) {
            (Some(minute), Some(half))
                if half.step_s < SHORT_STEP_S
                    && half.step_s < SEVERAL_STEPS * minute.step_s
                    && (half.step_s / minute.step_s - 1.0).abs() > f64::from(SAME_STEP) =>
            {
                Some(half)
            }
            (minute, half) => minute.or(half),
        },
    }
}

/// The means of each `run` samples.
fn coarsen(samples: &Samples, run: usize) -> Vec<(f64, f32, f32)> {
    let join = |run: &Samples| {
        (
            run[run.len() - 1].0,
            run.iter().map(|sample| sample.1).sum(),
            mean(run.iter().map(|sample| sample.2)),
        )
    };
    samples.chunks_exact(run).map(join).collect()
}

/// Each sample spread over an even grid, less the mean. A gap in the samples is left at zero.
fn even(samples: &Samples, interval_s: f32) -> Vec<f32> {
    let start_s = samples[0].0 - f64::from(samples[0].1.min(interval_s));
    let place = |time_s: f64| ((time_s - start_s) / f64::from(interval_s)).max(0.0);
    let mut grid = vec![
        0.0;
        (place(samples[samples.len() - 1].0).round() as usize)
            .min(MOST_CELLS * samples.len())
    ];
    let usual = mean(samples.iter().map(|sample| sample.2));
    for &(end_s, length_s, level) in samples.iter().filter(|sample| sample.1 <= GAP * interval_s) {
        let (from, to) = (place(end_s - f64::from(length_s)), place(end_s));
        for (cell, value) in grid.iter_mut().enumerate().take(to as usize + 1).skip(from as usize) {
            *value += (level - usual) * (to.min(cell as f64 + 1.0) - from.max(cell as f64)) as f32;
        }
    }
    grid
}

/// The correlation at each lag, in steps of a fraction of a sample.
fn autocorrelation(grid: &[f32]) -> Option<Vec<f32>> {
    thread_local!(static PLANNER: RefCell<RealFftPlanner<f32>> = RefCell::default());
    let size = (grid.len() + grid.len() / MIN_STEPS + 1).next_power_of_two();
    let (forward, inverse) = PLANNER.with_borrow_mut(|planner| {
        (planner.plan_fft_forward(size), planner.plan_fft_inverse(size * UPSAMPLING))
    });
    let (mut signal, mut spectrum) = (forward.make_input_vec(), forward.make_output_vec());
    signal[..grid.len()].copy_from_slice(grid);
    forward.process(&mut signal, &mut spectrum).ok()?;
    let (mut power, mut lags) = (inverse.make_input_vec(), inverse.make_output_vec());
    // Tapering the spectrum smooths the wave, so that a sharp edge matches at any phase of a sample.
    for (index, (power, bin)) in power.iter_mut().zip(&spectrum).enumerate() {
        power.re =
            bin.norm_sqr() * (std::f32::consts::PI * index as f32 / size as f32).cos().powi(2);
    }
    inverse.process(&mut power, &mut lags).ok()?;
    let (at_zero, span) = (lags[0], grid.len() * UPSAMPLING);
    // Longer lags overlap less. Making up for only half of that leaves a step ahead of its multiples.
    let overlap = |lag: usize| 1.0 - lag as f32 / span as f32 / 2.0;
    (at_zero > 0.0)
        .then(|| (0..span / MIN_STEPS).map(|lag| lags[lag] / at_zero / overlap(lag)).collect())
}

/// After how many samples the wave repeats, and the length of one.
fn period(samples: &Samples) -> Option<(f32, f32)> {
    let interval_s = median(samples.iter().map(|sample| sample.1));
    if samples.len() < MIN_SAMPLES || interval_s <= 0.0 {
        return None;
    }
    let correlation = autocorrelation(&even(samples, interval_s))?;
    // A peak counts by how far it rises from the valley before it, and by its height.
    let mut valley = 1.0_f32;
    let mut peaks = Vec::new();
    for (lag, three) in (1..).zip(correlation.windows(3)) {
        valley = valley.min(three[1]);
        if three[1] > three[0] && three[1] >= three[2] && three[1] - valley >= MIN_CORRELATION {
            // The vertex of the parabola through the three.
            let shift = (three[0] - three[2]) / (three[0] - 2.0 * three[1] + three[2]) / 2.0;
            peaks.push((lag as f32 + shift, three[1]));
        }
    }
    let best = peaks.iter().map(|peak| peak.1).fold(0.0, f32::max);
    let &(lag, _) =
        peaks.iter().find(|peak| best >= MIN_CORRELATION && peak.1 >= AS_GOOD * best)?;
    // A step of few samples matches itself better after several, when the samples fall alike again.
    let blurred = |peak: &(f32, f32)| {
        peak.0 < lag && peak.0 < BLURRED_LAG * UPSAMPLING as f32 && peak.1 >= BLURRED_AS_GOOD * best
    };
    (!peaks.iter().any(blurred)).then_some((lag / UPSAMPLING as f32, interval_s))
}

fn estimate(samples: &Samples, source: Source) -> Option<Rhythm> {
    let (period, interval_s) = period(samples)?;
    let step_s = f64::from(period * interval_s);
    let genuine = if source == Source::Instants {
        !has_stronger_alias(samples, step_s, interval_s)
    } else {
        is_deep(samples, period, source)
    };
    let waits = waits(samples) as f32 * period / samples.len() as f32;
    // Every other peak of a wave with two samples to a step is missed, but its waits are not.
    let flickers = dips(samples) as f32 * period / samples.len() as f32 > period / MIN_DIP_PERIOD;
    (period >= MIN_PERIOD && genuine && !flickers).then_some(Rhythm { step_s, waits })
}

/// Whether the samples are either high or far lower, with few between.
fn has_two_levels(samples: &Samples) -> bool {
    /// As shares of the high level. A waiting H100 drew 150 W where a training one drew 550 W.
    const WAITING_BELOW: f32 = 0.45;
    const WORKING_ABOVE: f32 = 0.7;
    /// Margins: one sample in a hundred must be low, and four for each that lies between.
    const ONE_LOW_IN: usize = 100;
    const LOW_FOR_EACH_BETWEEN: usize = 4;
    let levels = || samples.iter().map(|sample| sample.2);
    let high = quantile(levels(), HIGH);
    let (low, between) = (
        levels().filter(|&x| x < WAITING_BELOW * high).count(),
        levels().filter(|&x| (WAITING_BELOW * high..WORKING_ABOVE * high).contains(&x)).count(),
    );
    low * ONE_LOW_IN >= samples.len() && between * LOW_FOR_EACH_BETWEEN <= low
}

/// Whether each sample is nearer the wave's low than its high.
fn lows(samples: &Samples) -> Vec<bool> {
    let levels = || samples.iter().map(|sample| sample.2);
    let middle = quantile(levels(), LOW).midpoint(quantile(levels(), HIGH));
    levels().map(|level| level < middle).collect()
}

/// The times that the wave goes low.
fn dips(samples: &Samples) -> usize {
    lows(samples).windows(2).filter(|pair| pair == &[false, true]).count()
}

/// The times that it stays low for two samples: single ones also drop out in mid-step.
fn waits(samples: &Samples) -> usize {
    lows(samples).windows(3).filter(|three| three == &[false, true, true]).count()
}

/// Means over intervals longer than half a step cannot swing far, so a deep swing in most steps
/// shows that the rhythm is no alias of a faster one.
fn is_deep(samples: &Samples, period: f32, source: Source) -> bool {
    /// An alias of a faster rhythm keeps two neighbouring means above this share of their usual sum,
    /// and single ones of a mostly high wave above that share of the usual level. Margins, checked below
    /// on square waves of every period from 20 to 400 ms.
    const DEEP_PAIR: f32 = 0.45;
    const DEEP_SINGLE: f32 = 0.55;
    /// A wave is mostly high if its mean is this share of its top, which is read at that quantile, and
    /// its step has this many samples. Margins.
    const MOSTLY_HIGH: f32 = 0.6;
    const TOP: f32 = 0.95;
    const WELL_SAMPLED: f32 = 8.0;
    let levels = || samples.iter().map(|sample| sample.2);
    let (usual, high) = (mean(levels()), quantile(levels(), TOP));
    let steps = samples.len() as f32 / period;
    let pairs_low =
        samples.windows(2).filter(|pair| pair[0].2.midpoint(pair[1].2) < DEEP_PAIR * usual).count();
    let singles_low = levels().filter(|&level| level < DEEP_SINGLE * usual).count();
    // Short bursts that come about once a sample miss one now and then, which looks the same.
    let mostly_high =
        source == Source::Activity && usual >= MOSTLY_HIGH * high && period >= WELL_SAMPLED;
    pairs_low as f32 >= steps / 2.0 || (mostly_high && singles_low as f32 >= steps / 2.0)
}

/// Readings at uneven instants fit the true frequency better than its aliases.
fn has_stronger_alias(samples: &Samples, step_s: f64, interval_s: f32) -> bool {
    /// The power is summed over at most so many stretches, each of three steps or 16 samples.
    const STRETCHES: usize = 24;
    const STRETCH_STEPS: f64 = 3.0;
    const STRETCH_SAMPLES: usize = 16;
    /// Aliases are sought up to four times the sampling rate, which at 10 Hz is a step of 25 ms.
    const HARMONICS: u32 = 4;
    /// A margin, since evenly spaced readings fit every alias equally well.
    const STRONGER: f64 = 1.1;
    let usual = mean(samples.iter().map(|sample| sample.2));
    let unbroken = samples.iter().map(|sample| sample.1).filter(|&s| s <= GAP * interval_s);
    let rate = 1.0 / f64::from(mean(unbroken));
    // Steps drift in phase, so the power is summed over short stretches.
    let stretch = ((STRETCH_STEPS * step_s * rate) as usize).max(STRETCH_SAMPLES);
    let power = |hertz: f64| -> f64 {
        let of_stretch = |stretch: &Samples| {
            let (mut re, mut im) = (0.0, 0.0);
            for &(time_s, _, level) in stretch {
                let (sin, cos) =
                    (std::f64::consts::TAU * hertz * (time_s - stretch[0].0)).sin_cos();
                (re, im) =
                    (re + cos * f64::from(level - usual), im + sin * f64::from(level - usual));
            }
            re * re + im * im
        };
        samples.chunks(stretch).take(STRETCHES).map(of_stretch).sum()
    };
    let own = power(1.0 / step_s);
    (1..=HARMONICS).any(|k| {
        [-1.0, 1.0].iter().any(|side| power(f64::from(k) * rate + side / step_s) > STRONGER * own)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two minutes of means at 10 Hz of a wave that is high for `duty` of each step.
    fn averaged(step_s: f64, duty: f64) -> Vec<(f64, f32, f32)> {
        let busy_until = |time_s: f64| {
            let steps = time_s / step_s;
            (steps.floor() * duty + steps.fract().min(duty)) * step_s
        };
        let sample = |i: i32| {
            let end_s = f64::from(i) * 0.1;
            (end_s, 0.1, ((busy_until(end_s) - busy_until(end_s - 0.1)) / 0.1) as f32)
        };
        (1..1200).map(sample).collect()
    }

    #[test]
    fn steps_of_several_samples_are_found_within_two_percent() {
        for (step_s, duty) in [(0.44, 0.3), (1.3, 0.7), (3.6, 0.95), (5.9, 0.96), (11.0, 0.2)] {
            let found =
                estimate(&averaged(step_s, duty), Source::Activity).map(|rhythm| rhythm.step_s);
            assert!(
                found.is_some_and(|found| (found / step_s - 1.0).abs() < 0.02),
                "{step_s}: {found:?}"
            );
        }
    }

    #[test]
    fn steps_too_short_for_the_sampling_are_right_or_withheld() {
        for step_ms in 20..400 {
            let bytes = [0.15, 0.4, 0.8].map(|duty| (duty, Source::Bytes));
            for (duty, source) in
                bytes.into_iter().chain([(0.4, Source::Activity), (0.8, Source::Activity)])
            {
                let step_s = f64::from(step_ms) * 1e-3;
                let found = estimate(&averaged(step_s, duty), source).map(|rhythm| rhythm.step_s);
                assert!(
                    found.is_none_or(|found| (found / step_s - 1.0).abs() < 0.05),
                    "{step_s} {duty} {source:?}: {found:?}"
                );
            }
        }
    }

    #[test]
    fn uneven_instants_expose_an_alias() {
        let readings = |step_s: f64| -> Vec<_> {
            let jitter = |i: i32| (f64::from(i).sin() * 1e4).fract();
            let at = |i: i32| f64::from(i) * 0.1 + 0.03 * jitter(i);
            (1..1200)
                .map(|i| {
                    (at(i), (at(i) - at(i - 1)) as f32, f32::from(at(i) % step_s < 0.6 * step_s))
                })
                .collect()
        };
        assert_eq!(estimate(&readings(0.108), Source::Instants).map(|rhythm| rhythm.step_s), None);
        assert!(
            estimate(&readings(1.35), Source::Instants)
                .is_some_and(|rhythm| (rhythm.step_s - 1.35).abs() < 0.03)
        );
    }
}
