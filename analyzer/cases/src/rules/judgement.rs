//! What a move showed of each host that it left.

use super::Roster;
use crate::machine::{Measurement, Outcome};
use crate::observation::{Observation, SeenJob};
use crate::record::Record;
use laggard_detect::result::Verdict;

/// The least gain that counts. Two runs of one job differ by about this much.
const MIN_GAIN: f64 = 0.02;
/// The share of the predicted gain that must be seen. A prediction is trusted as far either way.
const MIN_SHARE: f64 = 0.5;

/// How a test ends for a case, and why.
pub(super) type Judgement = (Outcome, String);

pub(super) fn inconclusive(reason: &str) -> Judgement {
    (Outcome::Inconclusive, format!("The test proved nothing: {reason}."))
}

pub(super) fn faded() -> Judgement {
    inconclusive("the fault had already faded")
}

/// A test, beside the job as it runs after the move.
pub(super) struct Trial<'a> {
    pub cases: Vec<&'a Record>,
    pub measurement: &'a Measurement,
    /// The job before the move.
    pub roster: &'a Roster,
    pub moved: &'a SeenJob,
    pub seen: &'a Observation,
    /// For how long a job can step on between its suspect's last naming and its own end.
    pub slack_s: f64,
}

impl Trial<'_> {
    /// Ends the test early if the suspects' hardware is still in the job.
    pub fn spoiled(&self) -> Option<Judgement> {
        self.cases.iter().map(|case| &case.host).find_map(|host| {
            if self.moved.hosts.contains(&host.name) {
                return Some(inconclusive(&format!("the job came back on {}", host.name)));
            }
            let twin = self.measurement.replacements.iter().find(|name| {
                self.seen.hosts.get(*name).is_some_and(|new| new.hardware.overlaps(&host.hardware))
            })?;
            Some(inconclusive(&format!("{twin} is the same hardware as {}", host.name)))
        })
    }

    /// The outcome for one case, or a doubt that more time may settle.
    pub fn judge(&self, case: &Record) -> Result<Judgement, String> {
        let (result, swapped) = (&self.moved.result, self.cases.len());
        let left = |host: &String| self.cases.iter().any(|case| case.host.name == *host);
        if let Some(host) = result.hosts_without_data.iter().find(|host| !left(host)) {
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
        if let Some(host) = self.roster.rebuilt_host(self.moved) {
            return Ok(inconclusive(&format!(
                "the job changed: {host} came back on other hardware"
            )));
        }
        if self.roster.pattern.is_some() && result.pattern != self.roster.pattern {
            return Err("the job changed: it communicates differently".into());
        }
        if let Some((heir, _)) =
            self.late_hosts().find(|(host, ranks)| self.inherits(case, host, ranks))
        {
            let summary = format!(
                "The slowness stayed with the rank: {heir} now holds the job up in the same place. \
                 Look at that rank's share of the data and of the work, and at its data loader."
            );
            return Ok((Outcome::Cleared, summary));
        }
        if let Some((other, _)) = self.late_hosts().next() {
            return Ok(inconclusive(&format!("another suspect appeared, {other}")));
        }
        if !matches!(result.verdict, Verdict::Healthy | Verdict::Workload) {
            return Err(format!("the moved job's verdict is {}", result.verdict.name()));
        }
        self.compare_steps(case)
    }

    /// The hosts that hold the moved job up, with their slow ranks where those are known. The
    /// detector names no host for a rank that it has seen slow elsewhere, unless it has restarted.
    fn late_hosts(&self) -> impl Iterator<Item = (&String, Vec<u32>)> {
        let result = &self.moved.result;
        let followed = result.not_named.iter().filter(|it| it.is_for_its_rank()).map(|it| {
            let late = result.late_ranks.iter().filter(|late| late.host == it.host);
            (&it.host, late.filter_map(|late| late.rank).collect())
        });
        followed.chain(self.moved.suspects().map(|suspect| (&suspect.host, suspect.ranks.clone())))
    }

    /// A scheduler may number the ranks anew, so their numbers decide where they are known. Where
    /// they are not, nothing tells which of several hosts a replacement stands for.
    fn inherits(&self, case: &Record, host: &String, ranks: &[u32]) -> bool {
        let own = &case.slowness.suspect.ranks;
        if !own.is_empty() && !ranks.is_empty() {
            return own.iter().any(|rank| ranks.contains(rank));
        }
        let follows_a_rank = self.moved.result.why(host).is_for_its_rank();
        self.cases.len() == 1 && (follows_a_rank || self.measurement.replacements.contains(host))
    }

    fn compare_steps(&self, case: &Record) -> Result<Judgement, String> {
        let Measurement { before, after, speedup, .. } = *self.measurement;
        let Some(before) = before else {
            return Ok(inconclusive("the step time before the move is not known"));
        };
        let (after, gain) = after.zip(speedup).ok_or("too few steps were seen")?;
        let slowness = &case.slowness;
        let needed = (MIN_SHARE * slowness.suspect.job_slowdown.unwrap_or(0.0)).max(MIN_GAIN);
        let figures = format!(
            "a step took {:.3} s before and {:.3} s after, a gain of {:.1}% (95% interval {:.1}% to {:.1}%)",
            before.mean_s,
            after.mean_s,
            100.0 * gain.estimate,
            100.0 * gain.low,
            100.0 * gain.high
        );
        if gain.high < needed {
            let summary = format!(
                "The slowness stayed with the job: {figures}. \
                 Look at its input pipeline, its storage and the fabric."
            );
            return Ok((Outcome::Cleared, summary));
        }
        if gain.low <= 0.0 || gain.estimate < needed {
            return Err(format!("the step time varies too much: {figures}"));
        }
        let midway_s = (before.mean_s + after.mean_s) / 2.0;
        let was_fast =
            slowness.latest_steps.is_some_and(|it| it.mean_s + it.standard_error_s < midway_s);
        // The job went on stepping after the detector had let this host go.
        if was_fast || slowness.last_step_s > slowness.last_slow_s + self.slack_s {
            return Ok(faded());
        }
        let others: Vec<_> = self.cases.iter().filter(|other| other.id != case.id).collect();
        let names = others.iter().map(|other| &*other.host.name).collect::<Vec<_>>().join(", ");
        // One gain is evidence against one host at most: the one without which it cannot be explained.
        let theirs: Option<f64> =
            others.iter().map(|other| other.slowness.suspect.job_slowdown).sum();
        let is_its_gain = theirs.is_some_and(|theirs| gain.low > theirs / MIN_SHARE + MIN_GAIN);
        let host = &case.host.name;
        Ok(if others.is_empty() {
            (Outcome::Confirmed, format!("The job is faster without {host}: {figures}."))
        } else if is_its_gain || slowness.physical_evidence {
            let own = match is_its_gain {
                true => format!("That is more than {names} can have cost it"),
                false => format!("A counter shows a fault on {host} itself"),
            };
            (
                Outcome::Confirmed,
                format!("The job is faster without {host}, {names}: {figures}. {own}."),
            )
        } else {
            inconclusive(&format!(
                "the job is faster, but leaving {names} may explain that, and no counter shows a fault on {host}"
            ))
        })
    }
}
