//! Opens, reopens and closes cases, so that one fault is one case.

use super::step_time::MIN_STEPS;
use super::{DAY_S, Ledger, Pace, add_once};
use crate::case::{Case, ReportStatus, State, StepTime, TaskKind};
use crate::hardware::Hardware;
use crate::log::timestamp;
use crate::observation::{Observation, SeenHost, SeenJob};
use laggard_detect::result::{Cause, Suspect, Verdict};

/// For how long an earlier slow run counts as evidence against the hardware.
const MEMORY_S: f64 = 30.0 * DAY_S;

impl Ledger {
    /// Notices other hardware under a case's name, and its hardware under other names.
    pub(super) fn follow_hardware(&mut self, seen: &Observation) {
        for index in 0..self.cases.len() {
            let case = &self.cases[index];
            if case.was_reported() {
                let returned: Vec<_> = (seen.hosts.iter())
                    .filter(|(name, host)| {
                        **name != case.host && case.hardware.overlaps(&host.hardware)
                    })
                    .map(|(name, _)| {
                        format!("The hardware reported as {} is back as {name}.", case.host)
                    })
                    .collect();
                returned.into_iter().for_each(|warning| self.warn(index, warning));
            }
            let case = &self.cases[index];
            let Some(host) = seen.hosts.get(&case.host).filter(|_| case.state.is_open()) else {
                continue;
            };
            if case.hardware.is(&host.hardware) != Some(false) {
                self.update_host(index, host);
            } else if case.can_end() {
                let summary = format!("Other hardware now has the name {}.", case.host);
                self.end(index, State::Closed, summary);
            } else if case.report_status() == Some(ReportStatus::Done) {
                let summary = format!("{} is back on other hardware.", case.host);
                self.end(index, State::Repaired, summary);
            }
        }
    }

    fn update_host(&mut self, index: usize, host: &SeenHost) {
        let case = &mut self.cases[index];
        let old_id = case.hardware.instance_id.clone();
        case.hardware.update(&host.hardware);
        for &xid in &host.xids {
            add_once(&mut case.xids, xid);
        }
        case.other_jobs.clear();
        for job in host.jobs.iter().filter(|job| job.id != case.job.id) {
            add_once(&mut case.other_jobs, job.id.clone());
        }
        if !old_id.is_empty() && old_id != case.hardware.instance_id && case.can_end() {
            self.note(index, "The hardware now runs another instance.");
            self.identify(index);
        }
    }

    /// Forgets which instance the host is, with any approval to report it, and asks again.
    fn identify(&mut self, index: usize) {
        self.withdraw_report(index);
        self.cases[index].instance = None;
        if self.provider().is_some() {
            self.queue(index, TaskKind::LookUp);
        }
    }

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
                if self.cases[index].state.is_open() {
                    self.update_host(index, host);
                }
            }
        }
        for index in 0..self.cases.len() {
            if self.cases[index].state.is_open() {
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
        let same_fault = |case: &Case| {
            let same_name = case.host == *name;
            // An agent that claims another host's GPUs must not take over that host's case.
            let renamed = !seen.hosts.contains_key(&case.host)
                && !case.cordoned
                && !case.was_reported()
                && matches!(case.state, State::Suspected | State::Inconclusive | State::Closed)
                && case.report.is_none();
            let continues = match case.state {
                State::Cleared | State::Dismissed => case.job.id == key.id,
                State::Reported => self.now_s - case.changed_s < self.policy.config.expire_after_s,
                State::Repaired => false,
                _ => true,
            };
            continues && (same_name || renamed) && case.hardware.is(hardware).unwrap_or(same_name)
        };
        let found = self.cases.iter().rposition(same_fault);
        let open = || self.cases.iter().filter(|case| case.state.is_open()).count();
        let opens = found.is_none_or(|index| self.cases[index].state == State::Closed);
        if opens && open() >= self.policy.config.max_open_cases as usize {
            return None;
        }
        let Some(index) = found else {
            return Some(self.open(job, suspect, hardware, summary));
        };
        let case = &mut self.cases[index];
        if case.host != *name {
            let former = std::mem::replace(&mut case.host, name.clone());
            add_once(&mut case.former_names, former.clone());
            self.note(index, format!("The hardware of {former} is now called {name}."));
            self.identify(index);
            self.verify(index);
        }
        let case = &mut self.cases[index];
        if opens {
            (case.suspected_s, case.slow_for_s, case.physical_evidence) = (self.now_s, 0.0, false);
            self.enter(index, State::Suspected, format!("{name} holds up job {} again.", key.id));
            self.identify(index);
            self.verify(index);
        } else if case.state == State::Inconclusive && seen.job(&case.job).is_none() {
            self.enter(index, State::Suspected, summary);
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
        self.controls.last_case += 1;
        let mut case = Case {
            id: self.controls.last_case,
            cluster: self.cluster.clone(),
            host: suspect.host.clone(),
            hardware: hardware.clone(),
            job: job.result.key.clone(),
            opened_s: self.now_s,
            suspected_s: self.now_s,
            ..Case::default()
        };
        let mut warnings = Vec::new();
        for earlier in self.cases.iter().chain(&self.past).filter(|c| c.hardware.overlaps(hardware))
        {
            if earlier.was_reported() {
                let (id, host, when) = (earlier.id, &earlier.host, timestamp(earlier.opened_s));
                warnings
                    .push(format!("This hardware was reported as {host} in case {id}, of {when}."));
            }
            if earlier.hardware.is(hardware) != Some(true) {
                continue;
            }
            if earlier.host != case.host {
                add_once(&mut case.former_names, earlier.host.clone());
            }
            let counts =
                matches!(earlier.state, State::Closed | State::Inconclusive | State::Confirmed);
            if counts && self.now_s - earlier.last_slow_s < MEMORY_S {
                for job in &earlier.slow_in {
                    add_once(&mut case.slow_in, job.clone());
                }
            }
        }
        let index = self.cases.len();
        self.cases.push(case);
        self.enter(index, State::Suspected, summary);
        warnings.into_iter().for_each(|warning| self.warn(index, warning));
        self.identify(index);
        self.verify(index);
        index
    }

    fn verify(&mut self, index: usize) {
        self.cases[index].scheduler_agrees = false;
        if self.scheduler().is_some() {
            self.queue(index, TaskKind::Verify);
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
        let (case, key) = (&mut self.cases[index], &job.result.key);
        (case.last_slow_s, case.well_for_s) = (self.now_s, 0.0);
        if !case.state.is_open() {
            return;
        }
        case.slow_for_s += elapsed_s;
        // Two jobs on one host can slow each other.
        let is_alone = seen.hosts[&suspect.host].jobs.iter().all(|other| other.id == key.id);
        // A wait for input says nothing against the hardware, now or in a later case.
        if is_alone && suspect.cause != Cause::Input {
            add_once(&mut case.slow_in, key.clone());
        }
        // Software explains these causes as well as hardware does, whatever a counter shows.
        let may_be_software = matches!(suspect.cause, Cause::Cpu | Cause::Input);
        case.physical_evidence |= suspect.physical_evidence && !may_be_software;
        if case.job != *key {
            // A host that slows two jobs keeps its case with the first.
            let first_goes_on = seen.job(&case.job).is_some_and(|first| {
                first.result.key.id != key.id
                    && first.result.suspects.iter().any(|other| other.host == suspect.host)
            });
            let older = case.job.id == key.id && case.job.attempt > key.attempt;
            if first_goes_on
                || older
                || !matches!(case.state, State::Suspected | State::Inconclusive)
            {
                return;
            }
            case.job = key.clone();
            self.note(
                index,
                format!("It is slow in attempt {} of job {} too.", key.attempt, key.id),
            );
            self.verify(index);
        }
        let case = &mut self.cases[index];
        case.suspect = suspect.clone();
        case.is_only_host = job.result.host_count == 1;
        let onset_s = job.result.suspects.iter().map(|s| s.onset_after_s).fold(0.0, f64::max);
        case.slow_steps = StepTime::since(&job.steps, job.result.first_data_s + onset_s);
        let roster = self.rosters.entry(key.clone()).or_default();
        if !job.hosts.is_subset(&roster.hosts) {
            roster.hosts.extend(job.hosts.iter().cloned());
        }
        roster.pattern = job.result.pattern.or(roster.pattern);
    }

    /// The detector takes a while to clear a host, so only the last steps show a fault that has
    /// just faded.
    fn record_latest_steps(&mut self, index: usize, seen: &Observation) {
        let case = &mut self.cases[index];
        let unmoved = |job: &&SeenJob| {
            self.rosters.get(&case.job).is_some_and(|roster| job.hosts.is_subset(&roster.hosts))
        };
        let Some(steps) = seen.job(&case.job).filter(unmoved).map(|job| &job.steps) else { return };
        if let (Some(last), Some(first)) = (steps.last(), steps.iter().rev().nth(MIN_STEPS - 1)) {
            let from_s = first.time_s.min(last.time_s - self.policy.detect.recovery_s);
            (case.latest_steps, case.last_step_s) = (StepTime::since(steps, from_s), last.time_s);
        }
    }

    /// Only work under load, seen well, speaks for a host.
    fn record_recovery(&mut self, index: usize, seen: &Observation, pace: Pace) {
        let case = &mut self.cases[index];
        let works_well = |job: &SeenJob| {
            let result = &job.result;
            job.hosts.contains(&case.host)
                && matches!(
                    result.verdict,
                    Verdict::Healthy | Verdict::Workload | Verdict::Straggler
                )
                && !result.hosts_without_data.contains(&case.host)
                && !result.findings.iter().any(|finding| finding.host == case.host)
                && !result.suspects.iter().any(|suspect| suspect.host == case.host)
        };
        if !seen.jobs.iter().any(works_well) {
            return;
        }
        case.well_for_s += pace.elapsed_s;
        if case.well_for_s < self.policy.close_after_s() || case.state == State::Testing {
            return;
        }
        let summary =
            format!("{} has worked like its peers for {:.0} s.", case.host, case.well_for_s);
        if case.can_end() {
            self.end(index, State::Closed, summary);
        } else if case.report_status() == Some(ReportStatus::Done) {
            self.end(index, State::Repaired, summary);
        }
    }
}
