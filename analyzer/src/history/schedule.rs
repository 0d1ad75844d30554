//! What of a running job has yet to be stored, and when that is due. It reads no clock.

use laggard_detect::Config;
use laggard_detect::result::JobResult;
use laggard_history::{LossCause, Sighting};
use std::collections::{BTreeMap, BTreeSet};

/// The most sightings of one job that wait for the store, once those that repeat a verdict are gone.
const MAX_WAITING: usize = 64;
/// The most hosts of one job whose findings, or whose being suspected, wait for the next survey.
const MAX_NOTED: usize = 1024;
/// Surveys are this share of a window apart, so that together they miss nothing.
const SURVEY_EVERY: f64 = 0.9;
/// An incident is pictured when it is named, and again at these shares of a window. The last still
/// shows the time before it.
const PICTURE_AGAIN: [f64; 2] = [0.2, 0.8];

pub struct Tracked {
    /// Its latest result that had new data.
    result: JobResult,
    latest: Sighting,
    waiting: Vec<Sighting>,
    /// Since the last survey. A host's latest finding stands for its others.
    findings: BTreeMap<String, String>,
    suspected: BTreeSet<String>,
    /// When its verdict or the hosts in it last changed.
    changed_s: f64,
    /// Whether it has as many hosts as at the evaluation before.
    is_settled: bool,
    /// Whether its data has stopped.
    is_over: bool,
    is_gone: bool,
    stored: Stored,
}

/// The times of the data up to which each part has been stored.
#[derive(Clone, Copy)]
struct Stored {
    sightings_s: f64,
    survey_s: f64,
    picture_s: f64,
    host_count: usize,
}

/// What is to be stored of a job now.
#[derive(Clone)]
pub struct Due {
    pub result: JobResult,
    pub sightings: Vec<Sighting>,
    pub findings: BTreeMap<String, String>,
    pub suspected: BTreeSet<String>,
    /// Who its hosts are.
    pub wants_hosts: bool,
    /// Its heat map, its hosts' standings and its last look.
    pub wants_survey: bool,
    /// The view of its incident.
    pub wants_picture: bool,
}

impl Tracked {
    pub fn new(result: &JobResult, began_s: f64) -> Tracked {
        let (never_s, latest) = (f64::NEG_INFINITY, Sighting::of(result, began_s));
        let mut tracked = Tracked {
            result: result.clone(),
            waiting: Vec::new(),
            findings: BTreeMap::new(),
            suspected: BTreeSet::new(),
            changed_s: latest.time_s,
            is_settled: true,
            is_over: false,
            is_gone: false,
            stored: Stored {
                sightings_s: never_s,
                survey_s: result.first_data_s,
                picture_s: never_s,
                host_count: 0,
            },
            latest,
        };
        tracked.note();
        tracked
    }

    /// Gives the number of sightings that had to be dropped.
    pub fn see(&mut self, result: &JobResult, began_s: f64, is_silent: bool) -> usize {
        (self.is_gone, self.is_over) = (false, is_silent);
        if result.last_data_s <= self.latest.time_s {
            return 0;
        }
        let seen = Sighting::of(result, began_s);
        if !seen.agrees_with(&self.latest) {
            self.changed_s = seen.time_s;
        }
        self.is_settled = seen.host_count == self.latest.host_count;
        (self.result, self.latest) = (result.clone(), seen);
        self.note()
    }

    fn note(&mut self) -> usize {
        for finding in
            self.result.findings.iter().take(MAX_NOTED.saturating_sub(self.findings.len()))
        {
            self.findings.insert(finding.host.clone(), finding.text.clone());
        }
        let room = MAX_NOTED.saturating_sub(self.suspected.len());
        self.suspected.extend(self.result.suspects.iter().take(room).map(|it| it.host.clone()));
        self.waiting.push(self.latest.clone());
        if self.waiting.len() > MAX_WAITING {
            // A sighting counts the loss since the one before, so the last of a spell can stand for it.
            self.waiting.reverse();
            self.waiting.dedup_by(|earlier, later| earlier.agrees_with(later));
            self.waiting.reverse();
        }
        self.waiting.drain(..self.waiting.len().saturating_sub(MAX_WAITING)).count()
    }

    /// The detector no longer judges it.
    pub fn lose(&mut self) {
        (self.is_gone, self.is_over) = (true, true);
    }

    /// Whether it is gone, with nothing left to store.
    pub fn is_done(&self) -> bool {
        self.is_gone && self.stored.survey_s >= self.latest.time_s && self.waiting.is_empty()
    }

    /// Another analyzer stores its history. This one keeps what that one may not have stored yet.
    pub fn leave_to_another(&mut self, before_s: f64) {
        self.waiting.retain(|seen| seen.time_s >= before_s);
        if self.waiting.is_empty() {
            self.stored.survey_s = self.latest.time_s;
        }
    }

    /// Sightings alone are stored once they span `every_s`.
    pub fn due(&self, config: &Config, every_s: f64) -> Option<Due> {
        let (Stored { sightings_s, survey_s, picture_s, host_count }, now_s) =
            (self.stored, self.latest.time_s);
        let wants_survey = now_s > survey_s
            && (self.is_over || now_s - survey_s >= SURVEY_EVERY * config.window_s);
        let has_passed = |share: f64| {
            (picture_s.next_up()..=now_s).contains(&(self.changed_s + share * config.window_s))
        };
        let is_young = now_s - self.changed_s < config.window_s;
        // After a restart, a large job is heard host by host, and each picture would hold up the rest.
        let wants_picture = LossCause::of(self.latest.verdict).is_some()
            && (self.is_settled || self.is_over)
            && (has_passed(0.0)
                || is_young
                    && (PICTURE_AGAIN.into_iter().any(has_passed)
                        || self.is_over && now_s > picture_s));
        let wants_hosts = wants_survey
            || wants_picture
            || self.is_settled && self.latest.host_count != host_count;
        let has_news = !self.waiting.is_empty()
            && (self.is_over || now_s - sightings_s >= every_s || self.changed_s > sightings_s);
        (wants_hosts || has_news).then(|| Due {
            result: self.result.clone(),
            sightings: if self.waiting.is_empty() {
                vec![self.latest.clone()]
            } else {
                self.waiting.clone()
            },
            findings: self.findings.clone(),
            suspected: self.suspected.clone(),
            wants_hosts,
            wants_survey,
            wants_picture,
        })
    }

    pub fn has_stored(&mut self, due: &Due) {
        let (stored, until_s) = (&mut self.stored, due.result.last_data_s);
        self.waiting.retain(|seen| seen.time_s > until_s);
        stored.sightings_s = until_s;
        if due.wants_hosts {
            stored.host_count = due.result.host_count;
            self.findings.retain(|host, text| due.findings.get(host) != Some(text));
            self.suspected.retain(|host| !due.suspected.contains(host));
        }
        stored.survey_s = if due.wants_survey { until_s } else { stored.survey_s };
        stored.picture_s = if due.wants_picture { until_s } else { stored.picture_s };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_detect::result::Verdict;

    fn job(time_s: u32, verdict: Verdict) -> JobResult {
        JobResult { verdict, last_data_s: time_s.into(), host_count: 4, ..JobResult::default() }
    }

    #[test]
    fn an_incident_is_pictured_thrice_and_a_job_surveyed_in_each_window_and_at_its_end() {
        let (config, mut tracked) =
            (Config::default(), Tracked::new(&job(10, Verdict::Unknown), 0.0));
        let (mut pictures, mut surveys, mut saves) = (Vec::new(), Vec::new(), 0);
        for time_s in (20..=1510).step_by(10) {
            let verdict = if time_s < 200 { Verdict::Healthy } else { Verdict::Network };
            match time_s {
                1510 => tracked.lose(),
                _ => assert_eq!(tracked.see(&job(time_s, verdict), 0.0, false), 0),
            }
            assert!(!tracked.is_done());
            if let Some(due) = tracked.due(&config, 60.0) {
                pictures.extend(due.wants_picture.then_some(time_s));
                surveys.extend(due.wants_survey.then_some(time_s));
                saves += 1;
                tracked.has_stored(&due);
            }
        }
        assert_eq!((pictures, surveys), (vec![200, 320, 680], vec![540, 1080, 1510]));
        assert!(tracked.is_done() && saves < 32, "{saves}");
    }

    #[test]
    fn a_job_that_is_still_gaining_hosts_is_pictured_once_it_has_them_all_or_ends() {
        let heard =
            |time_s, host_count| JobResult { host_count, ..job(time_s, Verdict::Straggler) };
        let wants_picture =
            |it: &Tracked| it.due(&Config::default(), 0.0).is_some_and(|due| due.wants_picture);
        for ends in [false, true] {
            let mut tracked = Tracked::new(&job(10, Verdict::Unknown), 0.0);
            tracked.see(&heard(20, 8), 0.0, false);
            assert!(!wants_picture(&tracked));
            match ends {
                true => tracked.lose(),
                false => assert_eq!(tracked.see(&heard(30, 8), 0.0, false), 0),
            }
            assert!(wants_picture(&tracked));
        }
    }

    #[test]
    fn while_the_store_is_down_each_change_of_verdict_waits_and_only_flapping_is_dropped() {
        let mut tracked = Tracked::new(&job(0, Verdict::Healthy), 0.0);
        let verdict = |spell: u32| [Verdict::Healthy, Verdict::Hung][spell as usize % 2];
        assert_eq!(
            (1..10_000)
                .map(|at| tracked.see(&job(at, verdict(at / 1000)), 0.0, false))
                .sum::<usize>(),
            0
        );
        let mut waiting = tracked.due(&Config::default(), 0.0).unwrap().sightings;
        assert!(waiting.len() <= MAX_WAITING);
        waiting.dedup_by(|a, b| a.agrees_with(b));
        assert_eq!(Vec::from_iter(waiting.iter().take(2).map(|it| it.time_s)), [999.0, 1999.0]);
        assert!(
            (10_000..10_100)
                .map(|at| tracked.see(&job(at, verdict(at)), 0.0, false))
                .sum::<usize>()
                > 0
        );
    }
}
