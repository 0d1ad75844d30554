//! What stops automation: pauses, holds, the breaker, the caps and expiry.

use super::{LAGGARD, Ledger};
use crate::log::timestamp;
use crate::machine::Input;
use crate::observation::Observation;
use crate::record::Record;
use crate::status::{Hold, Stop};

pub(crate) const DAY_S: f64 = 86_400.0;

impl Ledger {
    pub(super) fn pause(&self) -> Option<String> {
        let Stop { by, since_s, .. } = self.controls.pauses.first()?;
        Some(format!(
            "{by} paused all actions at {}; `laggard resume` ends that",
            timestamp(*since_s)
        ))
    }

    /// A hold follows the hardware through its names.
    pub(super) fn hold(&self, case: &Record) -> Option<String> {
        let Hold { host, stop, .. } = self.controls.holds.iter().find(|hold| {
            hold.cluster == case.cluster
                && (hold.host == case.host.name || case.host.former_names.contains(&hold.host))
        })?;
        Some(format!("{} holds {host}; `laggard release` ends that", stop.by))
    }

    /// What stops even an operator's order.
    pub(super) fn stop(&self, case: &Record) -> Option<String> {
        self.hold(case).or_else(|| self.pause())
    }

    /// What stops anything that no operator asked for.
    pub(super) fn breaker(&self) -> Option<String> {
        let reason = &self.controls.breakers.get(&self.cluster)?.reason;
        Some(format!("the breaker has tripped ({reason}); `laggard resume` resets it"))
    }

    pub(super) fn report_cap(&self, request_id: &str) -> Option<String> {
        let most = self.policy.config.max_reports_per_day as usize;
        (self.sent_today.len() >= most && !self.sent_today.contains(request_id))
            .then(|| format!("the cap of {most} reports in 24 hours is reached"))
    }

    pub(super) fn cordon_cap(&self, more: usize) -> Option<String> {
        let most = self.policy.config.max_cordoned_hosts as usize;
        let here = self.cases.iter().filter(|case| case.takes_a_cordon()).count();
        (self.cordoned_in_other_clusters + here + more > most)
            .then(|| format!("it would pass the cap of {most} hosts cordoned at once"))
    }

    pub(super) fn check_breaker(&mut self, seen: &Observation) {
        if !self.is_own_cluster() || self.controls.breakers.contains_key(&self.cluster) {
            return;
        }
        let (config, detect) = (&self.policy.config, &self.policy.detect);
        let reset_s = self.controls.reset_s.get(&self.cluster).copied().unwrap_or(f64::MIN);
        let from_s = reset_s.max(self.now_s - detect.window_s);
        let suspects = self.cases.iter().filter(|case| case.slowness.suspected_s > from_s).count();
        let silent = seen.silent_since_s.iter().filter(|&&s| s + detect.stale_after_s > from_s);
        let reason = match silent.count() {
            _ if suspects > config.breaker_suspects as usize => {
                format!("{suspects} hosts turned suspect together")
            }
            silent if silent > config.breaker_silent_hosts as usize => {
                format!("{silent} hosts fell silent together")
            }
            _ => return,
        };
        self.notices.push((None, format!("The breaker tripped: {reason}.")));
        let stop = self.controls.new_stop(LAGGARD, self.now_s, &reason);
        self.controls.breakers.insert(self.cluster.clone(), stop);
    }

    pub(super) fn is_stale(&self, case: &Record) -> bool {
        self.now_s - case.slowness.last_slow_s > self.policy.config.expire_after_s
    }

    /// Closes cases whose evidence is too old to act on. It runs before anything else does.
    pub(super) fn expire(&mut self) {
        for index in 0..self.cases.len() {
            let case = &self.cases[index];
            if case.stage().can_end() && self.is_stale(case) {
                let last = timestamp(case.slowness.last_slow_s);
                self.end(
                    index,
                    Input::Close,
                    format!("Expired: the host was last slow at {last}."),
                );
            }
        }
    }
}
