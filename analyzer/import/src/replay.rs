//! Does with a recording what agents and an analyzer would have done at the time.

use crate::progress::{Bar, Progress};
use crate::recording::{Cursor, Recording, UNNAMED_JOB};
use laggard_detect::result::Document;
use laggard_detect::{Config, Engine, Replay};
use laggard_telemetry::Summariser;
use laggard_telemetry::report::{Batch, Host};
use rayon::iter::{IntoParallelRefMutIterator, ParallelIterator};

/// How often agents report.
const REPORT_S: f64 = 5.0;
/// After this long with no sample from any host, time passes in ever longer strides.
const STRIDE_AFTER_S: f64 = 60.0;
/// Where the files end inside a call, the agents go on for this long, or for this many steps if that
/// is longer. An agent tells of a call that has been open for 10 s, and the detector heeds one that
/// has been open for three steps.
const LINGER_S: f64 = 15.0;
const LINGER_STEPS: f64 = 4.0;

/// What a replay found.
pub struct Outcome {
    /// Every job, with every host that was suspected at any moment.
    pub document: Document,
    /// The detector as it stood at the end of the recording.
    pub engine: Engine,
    /// What was skipped or corrected, free of control characters. Each job's `warnings` has it too.
    pub warnings: Vec<String>,
}

/// A host's agent.
struct Agent<'a> {
    cursor: Cursor<'a>,
    alive_s: (f64, f64),
    summariser: Summariser,
    batch: Batch,
}

/// How long the agents of a job that is cut off go on. It is never long enough to make a hang.
fn linger_s(config: &Config, latest: &Document) -> f64 {
    let step_s = latest.jobs.iter().filter_map(|job| job.step_time_s).fold(0.0, f64::max);
    (LINGER_STEPS * step_s).max(LINGER_S).min(config.hang_after_s - REPORT_S)
}

impl Agent<'_> {
    /// Keeps it running for `seconds` after the last call of a job that is cut off.
    fn linger(&mut self, seconds: f64) {
        if let Some(cut_off_s) = self.cursor.cut_off_s() {
            self.alive_s.1 = self.alive_s.1.max(cut_off_s + seconds);
        }
    }

    /// Its report of the time between two moments, if it was running then.
    fn report(&mut self, from_s: f64, now_s: f64) -> Option<&Batch> {
        if now_s < self.alive_s.0 || from_s > self.alive_s.1 {
            return None;
        }
        if self.batch.reports.is_empty() {
            // The first report starts at the cut before it.
            self.summariser.cut(self.alive_s.0);
        }
        self.cursor.feed(now_s, &mut self.summariser);
        self.batch.sent_s = now_s;
        self.batch.reports = vec![self.summariser.cut(now_s)];
        Some(&self.batch)
    }
}

impl Recording {
    /// Replays the recording. `config` must have passed [`Config::check`].
    pub fn replay(&self, config: &Config, progress: Progress) -> Outcome {
        self.replay_watched(config, progress, |_, _| {})
    }

    /// Like [`Self::replay`], and shows `watch` each evaluation.
    pub fn replay_watched(
        &self,
        config: &Config,
        progress: Progress,
        mut watch: impl FnMut(&Engine, &Document),
    ) -> Outcome {
        let mut agents = self.agents();
        let start_s = agents.iter().map(|agent| agent.alive_s.0).reduce(f64::min).unwrap_or(0.0);
        let last_s =
            |agents: &[Agent]| agents.iter().map(|it| it.alive_s.1).fold(start_s, f64::max);
        let mut end_s = last_s(&agents);
        let span_s = end_s - start_s;
        let reports_each_evaluation = (config.interval_s / REPORT_S).ceil();
        let report_s = (config.interval_s / reports_each_evaluation).max(1.0);
        let mut bar = Bar::new(progress, "Judging", span_s as u64);

        // Live, waiting costs little and lets a passing fault pass. A profile has no more to wait for.
        let min_evidence_s = config.min_evidence_s.min(span_s / 2.0);
        let mut engine = Engine::for_recording(Config { min_evidence_s, ..config.clone() });
        let mut replay = Replay::default();
        let mut refusal = None;
        let (mut from_s, mut judged_s, mut sampled_s) = (start_s, start_s, start_s);
        loop {
            let next_s =
                agents.iter().filter_map(|agent| agent.cursor.next_s()).fold(end_s, f64::min);
            let quiet_s = from_s - sampled_s;
            let stride_s = if quiet_s < STRIDE_AFTER_S { 0.0 } else { quiet_s / 2.0 };
            let stride_s = stride_s.min(next_s - from_s - report_s).max(report_s);
            let now_s = (from_s + stride_s).min(end_s);
            if next_s <= now_s {
                sampled_s = now_s;
            }
            let batches: Vec<_> =
                agents.par_iter_mut().map(|agent| agent.report(from_s, now_s)).collect();
            for batch in batches.into_iter().flatten() {
                refusal = refusal.or(engine.ingest(batch, now_s).err());
            }
            if now_s - judged_s >= config.interval_s - report_s / 2.0 || now_s >= end_s {
                let document = engine.evaluate(now_s);
                watch(&engine, &document);
                let seconds = linger_s(config, &document);
                agents.iter_mut().for_each(|agent| agent.linger(seconds));
                end_s = last_s(&agents);
                replay.record(document);
                judged_s = now_s;
            }
            if now_s >= end_s {
                break;
            }
            bar.advance((now_s - start_s) as u64 - (from_s - start_s) as u64);
            from_s = now_s;
        }

        let mut document = replay.finish();
        self.supplement.complete(&mut document, UNNAMED_JOB);
        let mut warnings = self.warnings().to_vec();
        let accuses = document.jobs.iter().any(|job| !job.suspects.is_empty());
        if accuses && min_evidence_s < config.min_evidence_s {
            warnings.push(format!(
                "the recording spans only {span_s:.0} s, so it cannot show whether the fault lasts"
            ));
        }
        warnings.extend(refusal.map(|refusal| format!("some data was left out: {refusal}")));
        let dropped: u64 = agents.iter().map(|agent| agent.summariser.dropped()).sum();
        if dropped > 0 {
            warnings.push(format!(
                "left out {dropped} sample(s) that cannot be true, or are over a host's limits"
            ));
        }
        for job in &mut document.jobs {
            job.warnings.extend(warnings.iter().cloned());
        }
        Outcome { document, engine, warnings }
    }

    fn agents(&self) -> Vec<Agent<'_>> {
        let hosts = self.hosts().iter().zip(self.cursors());
        let agents = hosts.filter_map(|(name, cursor)| {
            let host = Host { name: name.to_string(), ..Host::default() };
            let batch = Batch { host, ..Batch::default() };
            Some(Agent {
                alive_s: cursor.alive_s()?,
                summariser: cursor.summariser(),
                cursor,
                batch,
            })
        });
        agents.collect()
    }
}
