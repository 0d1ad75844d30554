//! Chooses the pairs of the next round.
//!
//! Every host meets two others. After that only those in doubt run, each with a host that has been
//! shown sound. Partners are as near as can be in the list of hosts, which tends to be rack by rack.

use crate::compare::Standing;
use crate::links::{self, PARTNERS};
use crate::log::HostLog;
use std::collections::{BTreeMap, BTreeSet};

struct Candidate {
    host: usize,
    met: BTreeSet<usize>,
    lacks_partners: bool,
    is_in_doubt: bool,
    is_sound: bool,
}

/// No host is in two pairs. There are none if nothing is left to learn.
pub(crate) fn pairs(hosts: &[HostLog]) -> Vec<(usize, usize)> {
    let verdicts = links::judge(hosts);
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for (number, host) in hosts.iter().enumerate().filter(|(_, host)| host.is_live()) {
        groups.entry(&host.setup).or_default().push(number);
    }
    let mut pairs = Vec::new();
    for group in groups.values() {
        let candidate = |&host: &usize| {
            let partners = hosts[host].readings.iter().filter_map(|reading| reading.partner);
            let met = BTreeSet::from_iter(partners.filter(|it| group.binary_search(it).is_ok()));
            let rails = || verdicts.range((host, 0)..=(host, usize::MAX)).map(|it| it.1);
            Candidate {
                host,
                lacks_partners: met.len() < PARTNERS.min(group.len() - 1),
                is_in_doubt: rails().any(|rail| rail.is_open),
                is_sound: !met.is_empty() && rails().all(|it| it.best.standing == Standing::Level),
                met,
            }
        };
        pairs.extend(pair_up(&Vec::from_iter(group.iter().map(candidate))));
    }
    pairs
}

fn pair_up(all: &[Candidate]) -> Vec<(usize, usize)> {
    let needs_a_round = |&index: &usize| all[index].lacks_partners || all[index].is_in_doubt;
    let mut waiting: Vec<_> = (0..all.len()).filter(needs_a_round).collect();
    waiting.sort_by_key(|&index| all[index].met.len());
    let (mut is_taken, mut pairs) = (vec![false; all.len()], Vec::new());
    for index in waiting {
        if is_taken[index] {
            continue;
        }
        let own = &all[index];
        let is_new = |other: &Candidate| !own.met.contains(&other.host);
        let preferences: [&dyn Fn(&Candidate) -> bool; 5] = [
            &|other| own.lacks_partners && other.lacks_partners && is_new(other),
            &|other| other.is_sound && is_new(other),
            &is_new,
            // With few hosts, a noisy pair can only run again.
            &|other| own.is_in_doubt && other.is_sound,
            &|_| own.is_in_doubt,
        ];
        let outwards = (1..all.len()).flat_map(|away| [index + away, index.wrapping_sub(away)]);
        let free = outwards.filter(|&other| is_taken.get(other) == Some(&false));
        let partner = preferences.iter().find_map(|suits| free.clone().find(|&it| suits(&all[it])));
        if let Some(partner) = partner {
            (is_taken[index], is_taken[partner]) = (true, true);
            pairs.push((own.host, all[partner].host));
        }
    }
    pairs
}
