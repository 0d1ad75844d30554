//! Finds, from GPU counters alone, the GPU that computes or idles while its peers wait.
//!
//! A GPU's *own share* is the part of the time in which it is not waiting in a collective. All of a
//! job's GPUs have the same step, so own shares are in proportion to own times.

use super::change::{MIN_BUCKETS, changed, remembered};
use super::doubts::{came_with_a_link, is_hidden, pauses_by_chance};
use super::level;
use super::noise::Noise;
use super::signs::Sign;
use super::waveform::JobRhythm;
use crate::memory::Before;
use crate::pace::Pace;
use crate::result::Cause;
use crate::scene::{Scene, Slow};
use crate::stats::{self, mean, median, quantile};
use crate::window::devices::{GpuWindow, gpu};
use crate::window::series::BUCKET_S;
use crate::wording::percent;

/// The share of a GPU's SMs that a waiting NCCL kernel keeps active, as NCCL's users have measured it.
const WAITING_ACTIVITY: f32 = 0.15;
pub const SAMPLE: usize = 255;

/// One working GPU over the window's whole buckets.
pub struct Subject<'a> {
    pub member: usize,
    pub gpu: &'a GpuWindow,
    pub own: Vec<f32>,
    /// The logarithm of its own share, less the job's.
    pub excess: Vec<f32>,
}

#[derive(Default)]
pub struct Activity {
    /// Whether GPUs on several hosts could be compared for long enough.
    pub compared: bool,
    pub slow: Vec<Slow>,
    pub pace: Pace,
    /// The share of time in which the job stood still for one GPU's sake.
    pub stalls: f32,
}

/// A GPU that is busier than it should be, from bucket `onset` on.
pub struct Busy {
    pub subject: usize,
    pub onset: usize,
    /// The logarithm of how much.
    pub rise: f32,
    pub usual: f32,
    pub certain: bool,
    /// Whether `usual` is its own past, rather than its peers' level.
    pub changed: bool,
}

/// The job's working GPUs, with their own shares in each bucket.
pub fn subjects<'a>(
    scene: &Scene<'a>,
    buckets: &std::ops::Range<i64>,
    step_s: Option<f64>,
) -> (Vec<Subject<'a>>, f32) {
    let working = |(_, gpu): &(usize, &GpuWindow)| {
        gpu.series.column(buckets, gpu::UTILIZATION).filter(|&share| share < 0.3).count() * 2
            <= buckets.clone().count()
    };
    let gpus: Vec<_> = scene.gpus().filter(working).collect();
    let height = |gpu: &GpuWindow| {
        median(
            buckets
                .clone()
                .map(|b| gpu.series.get(b, gpu::SM_ACTIVE) / gpu.series.get(b, gpu::COMPUTING)),
        )
    };
    let height = median(stats::spread_over(&gpus, 31).map(|(_, gpu)| height(gpu)));
    // Idling for longer than this is a stall, not lateness. A bucket holds the mean of two reports.
    let stall_s = (0.6 * step_s.unwrap_or(0.0) as f32).max(0.4);
    let mut stalled = vec![0.0_f32; buckets.clone().count()];
    let mut own = |gpu: &GpuWindow, at: usize, bucket: i64| {
        let get = |column| gpu.series.get(bucket, column);
        let utilization = get(gpu::UTILIZATION).min(1.0);
        if get(gpu::LONGEST_IDLE) > stall_s || utilization < 0.3 {
            stalled[at] = stalled[at].max(1.0 - utilization);
            return f32::NAN;
        }
        let by_activity =
            (get(gpu::SM_ACTIVE) - WAITING_ACTIVITY * utilization) / (height - WAITING_ACTIVITY);
        let computing =
            if by_activity.is_nan() || height < 0.3 { get(gpu::COMPUTING) } else { by_activity };
        Some(computing + 1.0 - utilization).filter(|&share| share >= 0.08).unwrap_or(f32::NAN)
    };
    let subject = |(member, gpu)| {
        let own = buckets.clone().enumerate().map(|(at, bucket)| own(gpu, at, bucket)).collect();
        Subject { member, gpu, own, excess: Vec::new() }
    };
    let mut subjects: Vec<Subject> = gpus.into_iter().map(subject).collect();
    // Hosts report at different moments, so the buckets around a long stall differ between them.
    for at in (0..stalled.len()).filter(|&at| stalled[at] >= 0.25) {
        let around = at.saturating_sub(1)..(at + 2).min(stalled.len());
        subjects.iter_mut().for_each(|subject| subject.own[around.clone()].fill(f32::NAN));
    }

    let sample: Vec<_> = stats::spread_over(&subjects, SAMPLE)
        .map(|s| (s, median(s.own.iter().copied()).ln()))
        .collect();
    let cutoff = quantile(sample.iter().map(|(_, level)| *level), 0.6);
    let floor = mean(sample.iter().map(|(_, level)| *level).filter(|&level| level <= cutoff));
    let common = |at: usize| {
        floor + median(sample.iter().map(|(subject, level)| subject.own[at].ln() - level))
    };
    let common: Vec<f32> = (0..stalled.len()).map(common).collect();
    for subject in &mut subjects {
        subject.excess =
            subject.own.iter().zip(&common).map(|(own, common)| own.ln() - common).collect();
    }
    (subjects, mean(stalled))
}

/// The tensor cycles that a GPU completes in a second. They are the same for each step of a role,
/// however slow the GPU, so they give both its role and the job's pace.
pub fn work(gpu: &GpuWindow, bucket: i64) -> f32 {
    let clock = gpu.series.get(bucket, gpu::CLOCK);
    gpu.series.get(bucket, gpu::TENSOR_ACTIVE) * if clock.is_nan() { 1.0 } else { clock }
}

/// The share of some buckets in which a GPU does not wait, by its own peak of activity. That is
/// coarser than its own share, but the same for GPUs that work at different levels.
pub fn busy_share(gpu: &GpuWindow, buckets: &std::ops::Range<i64>) -> f32 {
    let column = |column| gpu.series.column(buckets, column);
    mean(column(gpu::COMPUTING).zip(column(gpu::UTILIZATION)).map(|(busy, used)| busy + 1.0 - used))
}

pub fn examine(scene: &Scene, signs: &[Sign], step_s: Option<f64>, rhythm: &JobRhythm) -> Activity {
    let whole = scene.buckets.start
        ..scene.buckets.end.min(((scene.job.last_data_s + 0.01) / BUCKET_S).floor() as i64);
    let (subjects, stalls) = subjects(scene, &whole, step_s);
    let pace = super::rate::pace(scene, &subjects, &whole, step_s, rhythm.blurred);
    let waits_show = !rhythm.blurred && (step_s.is_some() || pace.exposed > 0.15);
    if !waits_show {
        return Activity { pace, stalls, ..Activity::default() };
    }
    let noise = Noise::of(&subjects, step_s, rhythm);
    let signed = |subject: &Subject| {
        signs.iter().any(|s| {
            s.member == subject.member
                && s.shows_slow_work()
                && s.gpu.is_none_or(|i| i == subject.gpu.index)
        })
    };
    let several_hosts = subjects.iter().any(|subject| subject.member != subjects[0].member);

    let mut busy: Vec<Option<Busy>> = (0..subjects.len()).map(|_| None).collect();
    level::outliers(scene, &subjects, &whole, &signed, noise, rhythm.rests).into_iter().for_each(
        |found| {
            let at = found.subject;
            busy[at] = Some(found)
                .filter(|found| noise.still_raised(&subjects[at].excess, found.usual, found.rise));
        },
    );
    for (number, subject) in subjects.iter().enumerate() {
        let found = remembered(scene, number, subject, noise)
            .or_else(|| changed(scene, &subjects, number, noise, signed(subject)));
        let level = busy[number].take();
        let certain = level.as_ref().is_some_and(|level| level.certain);
        busy[number] =
            found.map(|found| Busy { certain: found.certain || certain, ..found }).or(level);
        busy[number].take_if(|_| !several_hosts && !signed(subject));
    }

    let others: Vec<&Subject> =
        subjects.iter().zip(&busy).filter(|(_, busy)| busy.is_none()).map(|(s, _)| s).collect();
    let describe = |found: &Busy| {
        let subject = &subjects[found.subject];
        let slow = describe(scene, found, subject, &others, &pace, (step_s, noise.per_step));
        let is_new = scene.suspected(subject.member).is_none();
        let doubtful = || {
            let by_chance =
                || slow.cause == Cause::Cpu && pauses_by_chance(scene, found, subject, &others);
            is_hidden(scene, found, &subjects, (&busy, &others), (&slow, &pace))
                || (!signed(subject) && (came_with_a_link(found, subject, signs) || by_chance()))
        };
        Slow { certain: slow.certain && !(is_new && doubtful()), ..slow }
    };
    let slow: Vec<Slow> = busy.iter().flatten().map(describe).collect();
    let seen =
        |subject: &&Subject| subject.excess.iter().filter(|x| !x.is_nan()).count() > MIN_BUCKETS;
    let compared = several_hosts && !others.is_empty() && subjects.iter().filter(seen).count() > 1;
    Activity { compared, slow, pace, stalls }
}

/// `jitter` is how much own time varies from step to step.
fn describe(
    scene: &Scene,
    found: &Busy,
    subject: &Subject,
    others: &[&Subject],
    pace: &Pace,
    (step_s, jitter): (Option<f64>, f32),
) -> Slow {
    let since = |values: &[f32]| mean(values[found.onset..].iter().copied());
    let own = since(&subject.own);
    let busiest = quantile(stats::spread_over(others, SAMPLE).map(|other| since(&other.own)), 0.97);
    let delay = (own * (1.0 - (-found.rise).exp())).min(0.9);
    let onset_s = scene.start_s(found.onset);
    // The job may have slowed for some other reason before.
    let (all, last) = (
        pace.mean_step(|end_s| end_s < onset_s),
        pace.mean_step(|end_s| (onset_s - 70.0..onset_s).contains(&end_s)),
    );
    let past = if last.count >= 2 && last.mean > all.mean + all.error { last } else { all };
    let step = scene.step_before(subject.member, false).or((past.count >= 2).then_some(past.mean));
    let range = scene.since(found.onset);
    let idle_of =
        |subject: &Subject| 1.0 - median(subject.gpu.series.column(&range, gpu::UTILIZATION));
    let idle =
        idle_of(subject) - median(stats::spread_over(others, 31).map(|other| idle_of(other)));
    let (index, starved) = (subject.gpu.index, idle >= 0.5 * delay);
    let slowdown = match step {
        // A GPU that is far from the busiest is not what the job waits for.
        Some(_) if own < 0.85 * busiest => 0.0,
        Some(step) => {
            let since = pace.mean_step(|end_s| end_s > onset_s);
            let is_new = scene.suspected(subject.member).is_none();
            let doubt = if is_new { since.error.hypot(past.error.max(0.0)).max(0.0) } else { 0.0 };
            ((since.mean - 1.5 * doubt) / step - 1.0).min(1.2 * delay / (1.0 - delay))
        }
        // Where even this GPU waits so much, it may only idle while it would have waited.
        None if starved && own < 0.6 => 0.0,
        None => {
            // Even without it, each step would wait for the unluckiest of the others.
            let unlucky = (0.7 * (jitter - 0.01)).max(0.005)
                * (2.0 * (others.len().max(2) as f32).ln()).sqrt();
            let delay = (delay - unlucky * (own - delay)).min(own - busiest + 0.01);
            delay / (1.0 - delay)
        }
    };
    let what =
        if starved { "sits idle within each step, as if starved of input," } else { "computes" };
    let host = &scene.job.members[subject.member];
    Slow {
        member: subject.member,
        ranks: host
            .ranks
            .iter()
            .filter(|rank| rank.gpu == Some(index))
            .filter_map(|rank| rank.job_rank())
            .collect(),
        gpus: vec![index],
        certain: found.certain,
        onset_s: onset_s.max(scene.job.first_data_s),
        excess: Some((found.rise.exp_m1(), others.len())),
        delay_s: step_s.map(|step_s| delay * step_s as f32),
        slowdown: Some(slowdown.max(0.0)),
        cause: if starved { Cause::Cpu } else { Cause::Compute },
        in_work: false,
        evidence: vec![format!(
            "GPU {index} {what} for {} of the time while its peers wait.",
            percent(delay)
        )],
        before: Before {
            gpus: found.changed.then_some((index, found.usual)).into_iter().collect(),
            step,
            ..Before::default()
        },
    }
}

/// Whether a host that timings show to be late has GPUs that idle for most of that time.
pub fn is_starved(scene: &Scene, slow: &Slow) -> bool {
    let since =
        crate::window::series::bucket_at(slow.onset_s).max(scene.buckets.start)..scene.buckets.end;
    let idle = |gpu: &GpuWindow| 1.0 - median(gpu.series.column(&since, gpu::UTILIZATION));
    let own = scene.job.members[slow.member]
        .gpus
        .iter()
        .filter(|gpu| slow.gpus.is_empty() || slow.gpus.contains(&gpu.index));
    let peers = median(
        scene
            .gpus()
            .filter(|(member, _)| *member != slow.member)
            .take(31)
            .map(|(_, gpu)| idle(gpu)),
    );
    let cost = slow.slowdown.unwrap_or(0.0).max(scene.min_excess());
    median(own.map(idle)) - peers >= 0.5 * cost / (1.0 + cost)
}
