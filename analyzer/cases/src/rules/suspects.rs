//! Opens, reopens and closes cases, so that one fault is one case.

use super::step_time::MIN_STEPS;
use super::{DAY_S, Ledger, MAX_LISTED, Pace, add_once};
use crate::case::{OtherJob, State, StepTime, TaskKind};
use crate::hardware::Hardware;
use crate::log::timestamp;
use crate::machine::{Finding, Input, Machine, Probe, Stage, TestPhase, WhyUnfiled};
use crate::observation::{Observation, SeenJob};
use crate::record::{Host, Record, Slowness, Words};
use laggard_detect::result::{Cause, Suspect, Verdict};

/// For how long an earlier slow run counts as evidence against the hardware.
const MEMORY_S: f64 = 30.0 * DAY_S;

impl Ledger {
    pub(super) fn follow_suspects(&mut self, seen: &Observation, pace: Pace) {
        let mut slow = std::collections::BTreeSet::new();
        for job in &seen.jobs {
            for suspect in job.suspects() {
                // Without its hardware, a host cannot be told from another of the same name.
                let Some(host) = seen.hosts.get(&suspect.host) else { continue };
                let Some(index) = self.case_for(seen, job, suspect, &host.hardware) else {
                    continue;
                };
                let elapsed_s = if slow.insert(index) { pace.elapsed_s } else { 0.0 };
                self.record_slowness(index, seen, job, suspect, elapsed_s);
                if self.cases[index].state().is_open() {
                    self.update_host(index, host);
                }
            }
        }
        for index in 0..self.cases.len() {
            if self.cases[index].state().is_open() {
                self.record_latest_steps(index, seen);
                if !slow.contains(&index) {
                    self.record_recovery(index, seen, pace);
                }
            }
        }
    }

    fn case_for(
        &mut self,
        seen: &Observation,
        job: &SeenJob,
        suspect: &Suspect,
        hardware: &Hardware,
    ) -> Option<usize> {
        let (name, key) = (&suspect.host, &job.result.key);
        let summary = format!("{name} holds up job {}.", key.id);
        let same_fault = |case: &Record| {
            let (stage, same_name) = (case.stage(), case.host.name == *name);
            // An agent that claims another host's GPUs must not take over that host's case.
            let renamed = || {
                !seen.hosts.contains_key(&case.host.name)
                    && !case.machine.is_cordoned()
                    && (stage.awaits_test() || case.state() == State::Closed)
                    && stage.unfiled().is_none_or(|report| report.why == WhyUnfiled::Withdrawn)
            };
            let continues = match case.state() {
                State::Cleared | State::Dismissed => case.jobs().any(|job| job.id == key.id),
                State::Reported => self.now_s - case.changed_s < self.policy.config.expire_after_s,
                State::Repaired => false,
                _ => true,
            };
            continues && (same_name || renamed()) && case.is_about(hardware).unwrap_or(same_name)
        };
        let found = self.cases.iter().rposition(same_fault);
        let open = || self.cases.iter().filter(|case| case.state().is_open()).count();
        let opens = found.is_none_or(|index| self.cases[index].state() == State::Closed);
        if opens && open() >= self.policy.config.max_open_cases as usize {
            return None;
        }
        let Some(index) = found else {
            return Some(self.open(job, suspect, hardware, summary));
        };
        let case = &mut self.cases[index];
        let is_renamed = case.host.name != *name;
        if is_renamed {
            let former = std::mem::replace(&mut case.host.name, name.clone());
            add_once(&mut case.host.former_names, former.clone());
            self.note(index, format!("The hardware of {former} is now called {name}."));
        }
        let case = &mut self.cases[index];
        let is_inconclusive =
            matches!(case.stage(), Stage::Waiting { finding: Finding::Inconclusive(_), .. });
        if opens {
            let slowness = &mut case.slowness;
            (slowness.suspected_s, slowness.slow_for_s) = (self.now_s, 0.0);
            slowness.physical_evidence = false;
            self.enter(index, Input::SlowAgain, format!("{name} holds up job {} again.", key.id));
        } else if is_inconclusive && seen.job(&case.slowness.job).is_none() {
            self.enter(index, Input::SlowAgain, summary);
        }
        if opens || is_renamed {
            self.identify(index);
            self.verify(index);
        }
        Some(index)
    }

    fn open(
        &mut self,
        job: &SeenJob,
        suspect: &Suspect,
        hardware: &Hardware,
        summary: String,
    ) -> usize {
        let mut host =
            Host { name: suspect.host.clone(), hardware: hardware.clone(), ..Host::default() };
        let mut slowness = Slowness {
            job: job.result.key.clone(),
            suspected_s: self.now_s,
            ..Slowness::default()
        };
        let mut warnings = Vec::new();
        for earlier in
            self.cases.iter().chain(&self.past).filter(|it| it.host.hardware.overlaps(hardware))
        {
            if earlier.stage().was_reported() {
                let (id, name, when) =
                    (earlier.id, &earlier.host.name, timestamp(earlier.opened_s));
                warnings
                    .push(format!("This hardware was reported as {name} in case {id}, of {when}."));
                host.was_reported_before = true;
            }
            if earlier.is_about(hardware) != Some(true) {
                continue;
            }
            if earlier.host.name != host.name {
                add_once(&mut host.former_names, earlier.host.name.clone());
            }
            let counts =
                matches!(earlier.state(), State::Closed | State::Inconclusive | State::Confirmed);
            if counts && self.now_s - earlier.slowness.last_slow_s < MEMORY_S {
                for job in &earlier.slowness.slow_in {
                    add_once(&mut slowness.slow_in, job.clone());
                }
            }
        }
        self.controls.last_case += 1;
        let index = self.cases.len();
        self.cases.push(Record {
            id: self.controls.last_case,
            version: 0,
            cluster: self.cluster.clone(),
            host,
            slowness,
            machine: Machine::suspected(),
            probes: Vec::new(),
            words: Words { summary: summary.clone(), ..Words::default() },
            opened_s: self.now_s,
            changed_s: self.now_s,
            next_request_id: (self.policy.new_request_id)(),
        });
        self.note(index, summary);
        warnings.into_iter().for_each(|warning| self.warn(index, warning));
        self.identify(index);
        self.verify(index);
        index
    }

    fn verify(&mut self, index: usize) {
        self.cases[index].slowness.scheduler_agrees = false;
        if self.scheduler().is_some() {
            self.cases[index].machine.ask(TaskKind::Verify, self.now_s);
        }
    }

    fn record_slowness(
        &mut self,
        index: usize,
        seen: &Observation,
        job: &SeenJob,
        suspect: &Suspect,
        elapsed_s: f64,
    ) {
        let (is_open, key) = (self.cases[index].state().is_open(), &job.result.key);
        let slowness = &mut self.cases[index].slowness;
        let was_slow_s = std::mem::replace(&mut slowness.last_slow_s, self.now_s);
        slowness.well_for_s = 0.0;
        if !is_open {
            return;
        }
        slowness.slow_for_s += elapsed_s;
        // Two jobs on one host can slow each other.
        let is_alone = seen.hosts[&suspect.host].jobs.iter().all(|other| other.id == key.id);
        // A wait for input says nothing against the hardware, now or in a later case.
        if is_alone && suspect.cause != Cause::Input {
            add_once(&mut slowness.slow_in, key.clone());
        }
        // Software explains these causes as well as hardware does, whatever a counter shows.
        let may_be_software = matches!(suspect.cause, Cause::Cpu | Cause::Input);
        slowness.physical_evidence |= suspect.physical_evidence && !may_be_software;
        if slowness.job != *key && !self.follow_to_job(index, seen, job, suspect, was_slow_s) {
            return;
        }
        let slowness = &mut self.cases[index].slowness;
        slowness.suspect = suspect.clone();
        slowness.is_only_host = job.result.host_count == 1;
        let onset_s = job.result.suspects.iter().map(|s| s.onset_after_s).fold(0.0, f64::max);
        slowness.slow_steps = StepTime::since(&job.steps, job.result.first_data_s + onset_s);
        let is_moving = |case: &Record| {
            let phase = case.stage().running_test().map(|(_, phase)| phase);
            case.slowness.job == *key
                && matches!(
                    phase,
                    Some(TestPhase::Moving | TestPhase::Waiting | TestPhase::Measuring(_))
                )
        };
        if !self.cases.iter().any(is_moving) {
            self.rosters.entry(key.clone()).or_default().update(
                job,
                self.now_s,
                self.policy.fresh_s(),
            );
        }
    }

    /// Keeps the finding from another job than the case's own. Says whether that job has become its
    /// own, as it does once the first is over, unless the case is being tested or has been decided.
    fn follow_to_job(
        &mut self,
        index: usize,
        seen: &Observation,
        job: &SeenJob,
        suspect: &Suspect,
        was_slow_s: f64,
    ) -> bool {
        let (awaits_test, key) = (self.cases[index].stage().awaits_test(), &job.result.key);
        let slowness = &mut self.cases[index].slowness;
        let first_goes_on = seen.job(&slowness.job).is_some_and(|first| {
            first.result.key.id != key.id
                && first.suspects().any(|other| other.host == suspect.host)
        });
        let is_older = slowness.job.id == key.id && slowness.job.attempt > key.attempt;
        let follows = awaits_test && !first_goes_on && !is_older;
        let other = match follows {
            true => OtherJob {
                job: std::mem::replace(&mut slowness.job, key.clone()),
                suspect: slowness.suspect.clone(),
                last_slow_s: was_slow_s,
            },
            false => {
                OtherJob { job: key.clone(), suspect: suspect.clone(), last_slow_s: self.now_s }
            }
        };
        let others = &mut slowness.also_slowed;
        let place = others.iter().position(|known| known.job == *key);
        match place {
            Some(place) => others[place] = other,
            None => others.push(other),
        }
        // The first job is why the case was opened, so the next oldest gives way.
        if others.len() > MAX_LISTED {
            others.remove(1);
        }
        let text = format!("It is slow in attempt {} of job {} too.", key.attempt, key.id);
        if follows {
            self.cases[index].words.summary = format!("{} holds up job {}.", suspect.host, key.id);
            self.verify(index);
        }
        if follows || place.is_none() {
            self.note(index, text);
        }
        follows
    }

    /// The detector takes a while to clear a host, so only the last steps show a fault that has
    /// just faded.
    fn record_latest_steps(&mut self, index: usize, seen: &Observation) {
        let slowness = &mut self.cases[index].slowness;
        let unmoved = |job: &&SeenJob| {
            self.rosters.get(&slowness.job).is_some_and(|roster| job.hosts.is_subset(&roster.hosts))
        };
        let Some(steps) = seen.job(&slowness.job).filter(unmoved).map(|job| &job.steps) else {
            return;
        };
        if let (Some(last), Some(first)) = (steps.last(), steps.iter().rev().nth(MIN_STEPS - 1)) {
            let from_s = first.time_s.min(last.time_s - self.policy.detect.recovery_s);
            (slowness.latest_steps, slowness.last_step_s) =
                (StepTime::since(steps, from_s), last.time_s);
        }
    }

    /// Only a job's load, seen well, speaks for a host. Exporters show a probe as a job.
    fn record_recovery(&mut self, index: usize, seen: &Observation, pace: Pace) {
        let case = &mut self.cases[index];
        let works_well = |job: &SeenJob| {
            let result = &job.result;
            job.hosts.contains(&case.host.name)
                && matches!(
                    result.verdict,
                    Verdict::Healthy | Verdict::Workload | Verdict::Straggler
                )
                && !result.hosts_without_data.contains(&case.host.name)
                && !result.findings.iter().any(|finding| finding.host == case.host.name)
                && !result.suspects.iter().any(|suspect| suspect.host == case.host.name)
        };
        if !seen.jobs.iter().any(works_well) || case.machine.probe().is_some_and(Probe::is_launched)
        {
            return;
        }
        case.slowness.well_for_s += pace.elapsed_s;
        if case.slowness.well_for_s < self.policy.close_after_s() || case.state() == State::Testing
        {
            return;
        }
        let summary = format!(
            "{} has worked like its peers for {:.0} s.",
            case.host.name, case.slowness.well_for_s
        );
        if case.stage().can_end() {
            self.end(index, Input::Close, summary);
        } else if case.stage().is_dealt_with() {
            self.enter(index, Input::Repaired, summary);
        }
    }
}
