//! Judges the tests that need no second host.

use crate::compare::{Comparison, Gap, Group, Standing, Verdict};
use crate::log::{HostLog, Reading, Test};
use std::collections::BTreeMap;

/// A device is slow only if it is in this many rounds, and looks it in any other, however noisy.
const SLOW_ROUNDS: usize = 2;

/// The verdict on each device that has a reading, by the numbers of its host and of itself.
pub(crate) fn judge(hosts: &[HostLog], test: Test) -> BTreeMap<(usize, usize), Verdict> {
    // The way to the host's memory differs from one slot to the next by design.
    let is_by_slot = matches!(test, Test::ToDevice | Test::FromDevice);
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (number, host) in hosts.iter().enumerate() {
        for &Reading { round, device, rate, .. } in
            host.readings.iter().filter(|it| it.test == test)
        {
            let key = (round, &host.setup, is_by_slot.then_some(device));
            groups.entry(key).or_default().extend(rate.map(|rate| (number, device, rate)));
        }
    }
    let mut rounds = BTreeMap::<_, Vec<_>>::new();
    for members in groups.values() {
        let group =
            Group::new(&Vec::from_iter(members.iter().map(|&(host, _, rate)| (host, rate))));
        for &(host, device, rate) in members {
            let comparison = group.compare(rate, rate, hosts[host].earlier(test, device));
            rounds.entry((host, device)).or_default().push(comparison);
        }
    }
    rounds.into_iter().filter_map(|(device, rounds)| Some((device, verdict(&rounds)?))).collect()
}

fn verdict(rounds: &[Comparison]) -> Option<Verdict> {
    let count = |standing| rounds.iter().filter(|round| round.standing == standing).count();
    let bars = Vec::from_iter(rounds.iter().filter_map(|round| round.bar));
    let is_level_in_all = count(Standing::Unclear) == rounds.len() && Gap::pooled(&bars).is_level();
    let (standing, is_open) = match (count(Standing::Level), count(Standing::Slow)) {
        (0, SLOW_ROUNDS..) if rounds.iter().all(Comparison::looks_slow) => (Standing::Slow, false),
        (1.., 0) => (Standing::Level, false),
        // It comes and goes.
        (1.., 1..) => (Standing::Unclear, false),
        _ if is_level_in_all => (Standing::Level, false),
        _ if count(Standing::NotCompared) == rounds.len() => (Standing::NotCompared, false),
        _ if count(Standing::SlowWithPeers) == rounds.len() => {
            (Standing::SlowWithPeers, rounds.len() < SLOW_ROUNDS)
        }
        _ => (Standing::Unclear, true),
    };
    let rank = |round: &Comparison| (round.standing == standing, round.rate.per_s);
    let best = rounds.iter().reduce(|a, b| if rank(b) > rank(a) { b } else { a })?;
    Some(Verdict { best: Comparison { standing, ..*best }, is_open })
}

/// The devices that gave wrong results, each with whether that sets it apart. Where most do, the
/// library does not repeat itself exactly, and no device is to blame.
pub(crate) fn wrong_results(hosts: &[HostLog]) -> BTreeMap<(usize, usize), bool> {
    let mut groups = BTreeMap::<_, BTreeMap<_, bool>>::new();
    for (number, host) in hosts.iter().enumerate() {
        for reading in host.readings.iter().filter(|it| it.partner.is_none()) {
            let group = groups.entry(&host.setup).or_default();
            *group.entry((number, reading.device)).or_default() |= reading.wrong > 0;
        }
    }
    let of_group = |devices: BTreeMap<_, bool>| {
        let is_apart = 2 * devices.values().filter(|&&is_wrong| is_wrong).count() <= devices.len();
        devices.into_iter().filter(|it| it.1).map(move |(device, _)| (device, is_apart))
    };
    groups.into_values().flat_map(of_group).collect()
}
