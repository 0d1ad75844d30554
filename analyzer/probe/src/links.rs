//! Resolves the rates of pairs into those of single hosts, rail by rail.
//!
//! A pair is as slow as its slower end. So a host is at least as fast as its best pair, and is slow
//! only if it is slow with two partners that are fast with others.

use crate::compare::{Comparison, Group, Standing, Verdict};
use crate::log::{HostLog, Rate, Test};
use std::collections::{BTreeMap, BTreeSet};

/// One slow pair may have a slow switch or cable between its ends.
pub(crate) const PARTNERS: usize = 2;
/// Two hosts have only each other's reading, which is their own.
const MIN_HOSTS: usize = 3;

/// The verdict on each rail that has a reading, by the numbers of its host and of itself. A pair
/// that failed has a rate of 0.
pub(crate) fn judge(hosts: &[HostLog]) -> BTreeMap<(usize, usize), Verdict> {
    let mut groups = BTreeMap::<_, BTreeMap<usize, Vec<(usize, Rate)>>>::new();
    for (number, host) in hosts.iter().enumerate() {
        for reading in &host.readings {
            // A pair with a host that hung says nothing of the other.
            let counts = |&partner: &usize| {
                hosts
                    .get(partner)
                    .is_some_and(|it| reading.rate.is_some() || it.is_live() && host.is_live())
            };
            let Some(partner) = reading.partner.filter(counts) else { continue };
            let rail = groups.entry((&host.setup, reading.device)).or_default();
            rail.entry(number).or_default().push((partner, reading.rate.unwrap_or_default()));
        }
    }
    let mut verdicts = BTreeMap::new();
    for (&(_, rail), pairs) in &groups {
        let judged = judge_rail(hosts, rail, pairs);
        verdicts.extend(judged.into_iter().map(|(host, verdict)| ((host, rail), verdict)));
    }
    verdicts
}

fn judge_rail(
    hosts: &[HostLog],
    rail: usize,
    pairs: &BTreeMap<usize, Vec<(usize, Rate)>>,
) -> Vec<(usize, Verdict)> {
    let fastest = |(&host, pairs): (&usize, &Vec<(usize, Rate)>)| {
        Some((host, pairs.iter().map(|pair| pair.1).max_by(|a, b| a.per_s.total_cmp(&b.per_s))?))
    };
    let best: Vec<_> = pairs.iter().filter_map(fastest).collect();
    let group = Group::new(if best.len() >= MIN_HOSTS { &best } else { &[] });
    let compare =
        |host: usize, best, rate| group.compare(best, rate, hosts[host].earlier(Test::Link, rail));
    let level = |&(host, best): &(usize, Rate)| {
        let mut all = pairs[&host].iter().map(|pair| compare(host, best, pair.1));
        Some((host, all.find(|it| it.standing == Standing::Level)?))
    };
    let sound: BTreeMap<usize, Comparison> = best.iter().filter_map(level).collect();
    let verdict = |&(host, best): &(usize, Rate)| {
        let own = compare(host, best, best);
        let witnesses = pairs[&host].iter().filter(|(partner, _)| sound.contains_key(partner));
        let is_slow =
            |pair: &&(usize, Rate)| compare(host, best, pair.1).standing == Standing::Slow;
        let slow_with = BTreeSet::from_iter(witnesses.clone().filter(is_slow).map(|pair| pair.0));
        let standing = match own.standing {
            _ if sound.contains_key(&host) => Standing::Level,
            Standing::Slow if slow_with.len() < PARTNERS => Standing::Unclear,
            // The pair was as fast as its other end has been before.
            Standing::NotCompared if witnesses.count() > 0 => Standing::Level,
            Standing::NotCompared if best.per_s == 0.0 => Standing::Unclear,
            standing => standing,
        };
        let best = Comparison { standing, ..*sound.get(&host).unwrap_or(&own) };
        (host, Verdict { best, is_open: standing == Standing::Unclear })
    };
    best.iter().map(verdict).collect()
}
