//! One job's window, with what its last evaluation left behind.

use crate::Config;
use crate::memory::JobMemory;
use crate::model::Snapshot;
use crate::model::peers::{self, TrackId};
use crate::pipeline::judge;
use crate::profile::RecentPace;
use crate::result::JobResult;
use crate::view::Step;
use crate::window::JobWindow;
use laggard_telemetry::report;
use std::collections::BTreeMap;
use std::mem::take;

/// Spare tracks are cut between evaluations once this many rows have come for each host. That is
/// a tenth of a window for eight ranks in two groups, so only resent reports reach it.
const ROWS_BETWEEN_CUTS: usize = 1000;

#[derive(Default)]
pub struct Job {
    pub window: JobWindow,
    pub memory: JobMemory,
    pub steps: Vec<Step>,
    pub pace: Option<RecentPace>,
    /// When it was last judged, and the end of its data then.
    pub judged: Option<(f64, f64)>,
    rows_since_cut: usize,
}

impl Job {
    /// A new attempt of a job whose earlier ones had `slow_ranks`.
    pub fn after(slow_ranks: BTreeMap<u32, String>) -> Job {
        Job { memory: JobMemory { slow_ranks, ..JobMemory::default() }, ..Job::default() }
    }

    /// A job that has ended is judged once more, on its last data.
    pub fn is_due(&self, now_s: f64, config: &Config) -> bool {
        let members = || self.window.members.iter();
        let runs = members()
            .any(|member| !member.has_left() && now_s - member.reported_s <= config.stale_after_s);
        let may_run = members().all(|member| !member.has_left());
        runs || may_run || self.judged.is_none_or(|(_, data_s)| data_s < self.window.last_data_s)
    }

    /// Drops a name that has turned out to be no single machine's, and any suspicion of it.
    pub fn forget_host(&mut self, name: &str) {
        self.window.remove(name);
        self.memory.suspicions.remove(name);
        // Its ranks come back under another name, which is not a move to another host.
        self.memory.slow_ranks.retain(|_, host| host != name);
    }

    pub fn evaluate(&mut self, config: &Config, now_s: f64) -> JobResult {
        if self.window.restarted_s > self.memory.restarted_s {
            // Other processes do other work, maybe on other hosts.
            let (restarted_s, slow_ranks) =
                (self.window.restarted_s, take(&mut self.memory.slow_ranks));
            self.memory = JobMemory { restarted_s, slow_ranks, ..JobMemory::default() };
        }
        let judgement = judge(&Snapshot::new(&self.window, config, &self.memory, now_s));
        self.window.has_timed_steps = !judgement.steps.is_empty();
        if self.window.has_timed_steps {
            self.steps = judgement.steps;
        } else {
            self.steps.retain(|step| now_s - step.time_s < config.window_s && step.time_s < now_s);
            self.steps
                .extend(judgement.result.step_time_s.map(|step_s| Step { time_s: now_s, step_s }));
        }
        self.pace = judgement.pace;
        self.cut_spare_tracks(judgement.needed_tracks);
        (self.memory, self.judged) = (judgement.memory, Some((now_s, self.window.last_data_s)));
        judgement.result
    }

    /// Notes a share that is now in the window. A whole fleet can resend its windows between two
    /// evaluations, and half of that may be spare.
    pub fn took(&mut self, share: &report::Job, config: &Config, now_s: f64) {
        let tracks = share.ranks.iter().flat_map(|rank| &rank.tracks);
        self.rows_since_cut += tracks.map(|track| track.spans.len()).sum::<usize>();
        if self.rows_since_cut > ROWS_BETWEEN_CUTS * self.window.members.len() {
            let snapshot = Snapshot::new(&self.window, config, &self.memory, now_s);
            self.cut_spare_tracks(peers::needed_tracks(&peers::groups(&snapshot)));
        }
    }

    /// Leaves the other tracks of the ranks in `needed` just long enough to take over if the
    /// choice of peers changes.
    fn cut_spare_tracks(&mut self, mut needed: Vec<TrackId>) {
        self.rows_since_cut = 0;
        needed.sort();
        for own in needed.chunk_by(|a, b| a.member == b.member) {
            let member = own[0].member;
            for rank in &mut self.window.members[member].ranks {
                let number = rank.number();
                let spare = |group| own.binary_search(&TrackId { member, number, group }).is_err();
                if !rank.tracks.iter().all(|track| spare(track.group)) {
                    for track in &mut rank.tracks {
                        if spare(track.group) { track.keep_spare() } else { track.is_spare = false }
                    }
                }
            }
        }
    }
}
