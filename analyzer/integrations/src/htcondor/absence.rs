//! Tells a machine that has left the pool from one that is restarting.
//!
//! HTCondor never deletes a machine: its collector only stops listing it, as it does during a
//! reboot. The cordon outlives a reboot, so only a long absence counts.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// After this long with no look at it, a machine may have been back, and its absence starts anew.
const MAX_GAP: Duration = Duration::from_secs(3600);
/// The most absent machines that are timed. Others never count as gone.
const MAX_MACHINES: usize = 4096;

pub struct Absences {
    gone_after: Duration,
    /// When each machine was first found absent, and when last.
    machines: Mutex<BTreeMap<String, (Instant, Instant)>>,
}

impl Absences {
    pub fn new(gone_after: Duration) -> Self {
        Absences { gone_after, machines: Mutex::default() }
    }

    /// Takes one answer of the collector.
    pub fn is_gone(&self, host: &str, is_listed: bool, now: Instant) -> bool {
        let mut machines = self.machines.lock().unwrap_or_else(PoisonError::into_inner);
        machines.retain(|_, (_, last)| now.duration_since(*last) <= MAX_GAP);
        let first = machines.remove(host).map_or(now, |(first, _)| first);
        if is_listed || machines.len() >= MAX_MACHINES {
            return false;
        }
        machines.insert(host.into(), (first, now));
        now.duration_since(first) >= self.gone_after
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_absence_that_was_watched_counts() {
        let (absences, start) = (Absences::new(Duration::from_secs(30 * 60)), Instant::now());
        for (minute, is_listed, is_gone) in [
            (0, false, false),
            (20, true, false),
            (21, false, false),
            (50, false, false),
            (51, false, true),
            (200, false, false),
        ] {
            let now = start + Duration::from_secs(minute * 60);
            assert_eq!(absences.is_gone("a", is_listed, now), is_gone, "minute {minute}");
        }
    }
}
