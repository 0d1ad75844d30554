//! What a move showed.

use super::Roster;
use crate::case::{Case, MigrationTest, State};
use crate::observation::{Observation, SeenJob};
use laggard_detect::result::{Suspect, Verdict};

/// The least gain that counts. Two runs of one job differ by about this much.
const MIN_GAIN: f64 = 0.02;
/// The share of the predicted gain that must be seen.
const MIN_SHARE: f64 = 0.5;

/// The state that a test ends in, and why.
pub(super) type Outcome = (State, String);

pub(super) fn inconclusive(reason: &str) -> Outcome {
    (State::Inconclusive, format!("The test proved nothing: {reason}."))
}

pub(super) fn faded() -> Outcome {
    inconclusive("the fault had already faded")
}

/// A test, beside the job as it runs after the move.
pub(super) struct Trial<'a> {
    pub cases: Vec<&'a Case>,
    pub test: &'a MigrationTest,
    /// The job before the move.
    pub roster: &'a Roster,
    pub moved: &'a SeenJob,
    pub seen: &'a Observation,
}

impl Trial<'_> {
    /// Ends the test early if the suspects' hardware is still in the job.
    pub fn spoiled(&self) -> Option<Outcome> {
        self.cases.iter().find_map(|case| {
            if self.moved.hosts.contains(&case.host) {
                return Some(inconclusive(&format!("the job came back on {}", case.host)));
            }
            let twin = self.test.replacements.iter().find(|name| {
                self.seen
                    .hosts
                    .get(*name)
                    .is_some_and(|host| host.hardware.overlaps(&case.hardware))
            })?;
            Some(inconclusive(&format!("{twin} is the same hardware as {}", case.host)))
        })
    }

    /// The outcome, or a doubt that more time may settle.
    pub fn judge(&self) -> Result<Outcome, String> {
        let (result, swapped) = (&self.moved.result, self.cases.len());
        if let Some(host) =
            result.hosts_without_data.iter().find(|host| self.moved.hosts.contains(*host))
        {
            return Err(format!("{host} sends no data"));
        }
        if self.moved.hosts.len() != self.roster.hosts.len() {
            let (before, after) = (self.roster.hosts.len(), self.moved.hosts.len());
            return Err(format!(
                "the job changed: {after} of its hosts are seen, and it had {before}"
            ));
        }
        if self.roster.hosts.difference(&self.moved.hosts).count() != swapped {
            return Ok(inconclusive("the job changed: other hosts were swapped too"));
        }
        if self.roster.pattern.is_some() && result.pattern != self.roster.pattern {
            return Err("the job changed: it communicates differently".into());
        }
        // The detector names no host for a rank that it has seen slow elsewhere, unless it has restarted since.
        let followed =
            result.not_named.iter().find(|host| host.is_for_its_rank()).map(|it| &it.host);
        let heir = self.moved.suspects().find(|suspect| self.has_the_same_place(suspect));
        if let Some(heir) = followed.or(heir.map(|heir| &heir.host)) {
            let summary = format!(
                "The slowness stayed with the rank: {heir} now holds the job up in the same place. \
                 Look at that rank's share of the data and of the work, and at its data loader."
            );
            return Ok((State::Cleared, summary));
        }
        if let Some(other) = self.moved.suspects().next() {
            return Ok(inconclusive(&format!("another suspect appeared, {}", other.host)));
        }
        if !matches!(result.verdict, Verdict::Healthy | Verdict::Workload) {
            return Err(format!("the moved job's verdict is {}", result.verdict.name()));
        }
        self.compare_steps()
    }

    /// A scheduler may number the ranks anew, so their numbers decide where they are known.
    fn has_the_same_place(&self, suspect: &Suspect) -> bool {
        self.cases.iter().map(|case| &case.suspect.ranks).any(|ranks| {
            if ranks.is_empty() || suspect.ranks.is_empty() {
                self.test.replacements.contains(&suspect.host)
            } else {
                ranks.iter().any(|rank| suspect.ranks.contains(rank))
            }
        })
    }

    fn compare_steps(&self) -> Result<Outcome, String> {
        let test = self.test;
        let Some(before) = test.before else {
            return Ok(inconclusive("the step time before the move is not known"));
        };
        let (after, gain) = test.after.zip(test.speedup).ok_or("too few steps were seen")?;
        let predicted = self.cases.iter().filter_map(|case| case.suspect.job_slowdown);
        let needed = (MIN_SHARE * predicted.fold(0.0, f64::max)).max(MIN_GAIN);
        let figures = format!(
            "a step took {:.3} s before and {:.3} s after, a gain of {:.1}% (95% interval {:.1}% to {:.1}%)",
            before.mean_s,
            after.mean_s,
            100.0 * gain.estimate,
            100.0 * gain.low,
            100.0 * gain.high
        );
        if gain.low > 0.0 && gain.estimate >= needed {
            let midway_s = (before.mean_s + after.mean_s) / 2.0;
            let latest = self.cases.iter().find_map(|case| case.latest_steps);
            if latest.is_some_and(|latest| latest.mean_s + latest.standard_error_s < midway_s) {
                return Ok(faded());
            }
            let hosts = test.migration.hosts.join(", ");
            Ok((State::Confirmed, format!("The job is faster without {hosts}: {figures}.")))
        } else if gain.high < needed {
            let summary = format!(
                "The slowness stayed with the job: {figures}. \
                 Look at its input pipeline, its storage and the fabric."
            );
            Ok((State::Cleared, summary))
        } else {
            Err(format!("the step time varies too much: {figures}"))
        }
    }
}
