//! Gives each host its result.

use crate::compare::{Comparison, Standing};
use crate::log::{HostLog, Setup, Test, Trouble};
use crate::result::{HostResult, Measurement, Outcome};
use crate::{links, loads, plan, words};
use std::collections::BTreeMap;

/// The most sentences about one host.
const MAX_FINDINGS: usize = 16;

/// The results are in the order of the hosts, and lack the run's name and time.
pub fn judge(hosts: &[HostLog]) -> Vec<HostResult> {
    let mut drafts: Vec<_> = hosts.iter().map(Draft::new).collect();
    let tests = plan::loads().map(|test| (test, loads::judge(hosts, test)));
    for (test, verdicts) in tests.chain([(Test::Link, links::judge(hosts))]) {
        verdicts.iter().for_each(|(&(host, device), it)| drafts[host].add(test, device, it.best));
    }
    let wrong = loads::wrong_results(hosts);
    let mut alike = BTreeMap::<&Setup, usize>::new();
    let mut most_devices = BTreeMap::<&str, usize>::new();
    for Setup { model, device_count, .. } in hosts.iter().map(|host| &host.setup) {
        let most = most_devices.entry(model).or_default();
        *most = (*most).max(*device_count);
    }
    hosts.iter().filter(|it| it.is_live()).for_each(|it| *alike.entry(&it.setup).or_default() += 1);
    // If most have failed, the likelier cause is the software, or the host that leads the run.
    let blames = 2 * drafts.iter().filter(|draft| draft.has_failed()).count() <= hosts.len();
    let finish = |(number, mut draft): (usize, Draft)| {
        let setup = &hosts[number].setup;
        draft.check_results(|device| wrong.get(&(number, device)).copied());
        if hosts[number].is_live() {
            draft.check_coverage(alike[setup] > 1, most_devices[&*setup.model]);
        }
        draft.finish(blames)
    };
    drafts.into_iter().enumerate().map(finish).collect()
}

struct Draft<'a> {
    log: &'a HostLog,
    trouble: Option<Trouble>,
    measurements: Vec<Measurement>,
    not_compared: Vec<Test>,
    /// Each makes it slow.
    faults: Vec<String>,
    /// Each keeps it from passing.
    doubts: Vec<String>,
}

impl Draft<'_> {
    fn new(log: &HostLog) -> Draft<'_> {
        let (trouble, doubt) =
            log.trouble.as_ref().map(|(kind, what)| (*kind, format!("It {what}."))).unzip();
        let (measurements, not_compared, faults) = Default::default();
        Draft { log, trouble, measurements, not_compared, faults, doubts: Vec::from_iter(doubt) }
    }

    fn has_failed(&self) -> bool {
        self.trouble.is_some_and(|it| !matches!(it, Trouble::Busy | Trouble::OutOfTime))
    }

    fn add(&mut self, test: Test, device: usize, best: Comparison) {
        let Comparison { standing, rate, peers_per_s, earlier_per_s, shortfall, .. } = best;
        let sentence = || words::comparison(self.log, test, device, &best);
        let mut outcome = Outcome::Unknown;
        match standing {
            Standing::Level => outcome = Outcome::Pass,
            // A firewall does that too, so it is no evidence against the hardware.
            Standing::Slow if rate.per_s == 0.0 => {
                self.doubts.insert(0, sentence());
                self.trouble.get_or_insert(Trouble::Unreachable);
            }
            Standing::Slow => {
                self.faults.push(sentence());
                outcome = Outcome::Slow;
            }
            Standing::Unclear | Standing::SlowWithPeers => self.doubts.push(sentence()),
            Standing::NotCompared => self.not_compared.push(test),
        }
        let rate = (rate.per_s > 0.0).then_some(rate);
        self.measurements.push(Measurement {
            test,
            device,
            outcome,
            rate,
            peers_per_s,
            earlier_per_s,
            shortfall,
        });
    }

    /// `wrong` says of a device that gave wrong results whether that sets it apart.
    fn check_results(&mut self, wrong: impl Fn(usize) -> Option<bool>) {
        for device in (0..self.log.devices.len()).filter(|_| !self.log.readings.is_empty()) {
            let (outcome, sentences) = match wrong(device) {
                None => (Outcome::Pass, None),
                Some(true) => (Outcome::Slow, Some(&mut self.faults)),
                Some(false) => (Outcome::Unknown, Some(&mut self.doubts)),
            };
            sentences.into_iter().for_each(|it| it.push(words::wrong(self.log, device, outcome)));
            let test = Test::EqualResults;
            self.measurements.push(Measurement { test, device, outcome, ..Measurement::default() });
        }
    }

    /// A pass is a claim, so what was not measured stands in its way.
    fn check_coverage(&mut self, has_partner: bool, most_devices: usize) {
        let (log, count) = (self.log, self.log.setup.device_count);
        for test in plan::loads().filter(|&test| plan::applies(test, log)).chain([Test::Link]) {
            let is_measured = self.measurements.iter().any(|it| it.test == test);
            if test == Test::Link && !has_partner && !is_measured {
                self.not_compared.push(test);
            } else if !is_measured {
                self.doubts.push(format!("No time was left for {}.", test.name()));
            }
        }
        if self.not_compared.contains(&Test::Matmul) {
            self.doubts.push("There is no other device like it, and no earlier result.".into());
        }
        if count < most_devices {
            self.doubts
                .push(format!("It has {count} devices, and another host has {most_devices}."));
        }
    }

    fn finish(mut self, blames: bool) -> HostResult {
        let result = match (self.faults.is_empty(), self.doubts.is_empty()) {
            (false, _) => Outcome::Slow,
            (true, false) => Outcome::Unknown,
            (true, true) => Outcome::Pass,
        };
        self.not_compared.dedup();
        HostResult {
            host: self.log.host.clone(),
            result,
            is_named: result == Outcome::Slow || blames && self.has_failed(),
            trouble: self.trouble,
            findings: self.faults.into_iter().chain(self.doubts).take(MAX_FINDINGS).collect(),
            not_compared: self.not_compared,
            setup: self.log.setup.clone(),
            devices: self.log.devices.clone(),
            measurements: self.measurements,
            ..HostResult::default()
        }
    }
}
