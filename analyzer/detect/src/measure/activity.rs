//! Finds, from GPU counters alone, the GPU that computes or idles while its peers wait.
//!
//! A GPU's *own share* is the part of the time in which it is not waiting in a collective. All of a
//! job's GPUs have the same step, so own shares are in proportion to own times.

use super::change::{MIN_BUCKETS, changed, remembered};
use super::level;
use super::noise::Noise;
use super::symptoms::Symptom;
use super::waveform;
use crate::measure::pace::Pace;
use crate::memory::JobRhythm;
use crate::model::Snapshot;
use crate::stats::{self, mean, median, quantile};
use crate::window::devices::{GpuWindow, gpu};
use crate::window::series::BUCKET_S;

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
pub struct Activity<'a> {
    /// Whether GPUs on several hosts could be compared for long enough.
    pub compared: bool,
    pub rhythm: JobRhythm,
    /// From the counters' rhythm, or else as it was given.
    pub step_s: Option<f64>,
    pub subjects: Vec<Subject<'a>>,
    pub busy: Vec<Busy>,
    /// The numbers of the subjects that are not `busy`.
    pub others: Vec<usize>,
    /// How much a GPU's own time varies from step to step.
    pub jitter: f32,
    pub pace: Pace,
    /// The share of time in which the job stood still for one GPU's sake.
    pub stalls: f32,
}

/// A GPU that is busier than it should be, from bucket `onset` on.
#[derive(Clone, Copy, Debug)]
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
    snapshot: &Snapshot<'a>,
    buckets: &std::ops::Range<i64>,
    step_s: Option<f64>,
) -> (Vec<Subject<'a>>, f32) {
    let working = |(_, gpu): &(usize, &GpuWindow)| {
        gpu.series.column(buckets, gpu::UTILIZATION).filter(|&share| share < 0.3).count() * 2
            <= buckets.clone().count()
    };
    let gpus: Vec<_> = snapshot.gpus().filter(working).collect();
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

/// `timed_step_s` is the step time, where timings give it.
pub fn measure<'a>(
    snapshot: &Snapshot<'a>,
    symptoms: &[Symptom],
    timed_step_s: Option<f64>,
) -> Activity<'a> {
    let rhythm = waveform::job_rhythm(snapshot);
    let step_s = rhythm.step_s.or(timed_step_s);
    let whole = snapshot.buckets.start
        ..snapshot.buckets.end.min(((snapshot.job.last_data_s + 0.01) / BUCKET_S).floor() as i64);
    let (subjects, stalls) = subjects(snapshot, &whole, step_s);
    let pace = super::rate::pace(snapshot, &subjects, &whole, step_s, rhythm.blurred);
    let waits_show = !rhythm.blurred && (step_s.is_some() || pace.exposed > 0.15);
    if !waits_show {
        return Activity { pace, stalls, rhythm, step_s, ..Activity::default() };
    }
    let noise = Noise::of(&subjects, step_s, &rhythm);
    let has_symptom = |subject: &Subject| {
        symptoms.iter().any(|s| {
            s.member == subject.member
                && s.shows_slow_work()
                && s.gpu.is_none_or(|i| i == subject.gpu.index)
        })
    };
    let several_hosts = subjects.iter().any(|subject| subject.member != subjects[0].member);

    let mut busy: Vec<Option<Busy>> = (0..subjects.len()).map(|_| None).collect();
    level::outliers(snapshot, &subjects, &whole, &has_symptom, noise, rhythm.waits)
        .into_iter()
        .for_each(|found| {
            let at = found.subject;
            busy[at] = Some(found)
                .filter(|found| noise.still_raised(&subjects[at].excess, found.usual, found.rise));
        });
    for (number, subject) in subjects.iter().enumerate() {
        let found = remembered(snapshot, number, subject, noise)
            .or_else(|| changed(snapshot, &subjects, number, noise, has_symptom(subject)));
        let level = busy[number].take();
        let certain = level.as_ref().is_some_and(|level| level.certain);
        busy[number] =
            found.map(|found| Busy { certain: found.certain || certain, ..found }).or(level);
        busy[number].take_if(|_| !several_hosts && !has_symptom(subject));
    }

    let others: Vec<usize> = (0..busy.len()).filter(|&number| busy[number].is_none()).collect();
    let busy = busy.into_iter().flatten().collect();
    let seen =
        |subject: &&Subject| subject.excess.iter().filter(|x| !x.is_nan()).count() > MIN_BUCKETS;
    let compared = several_hosts && !others.is_empty() && subjects.iter().filter(seen).count() > 1;
    Activity {
        compared,
        rhythm,
        step_s,
        subjects,
        busy,
        others,
        jitter: noise.per_step,
        pace,
        stalls,
    }
}

impl<'a> Activity<'a> {
    /// The GPUs that are not busier than they should be.
    pub fn others(&self) -> Vec<&Subject<'a>> {
        self.others.iter().map(|&number| &self.subjects[number]).collect()
    }
}
