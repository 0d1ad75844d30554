//! What runs next.

use crate::log::{HostLog, Test};
use crate::{loads, pairing};

/// A test that leaves some device in doubt runs again on every host, up to this many times in all.
const MAX_ROUNDS: usize = 3;
/// Two rounds give each host its partners, or three for an odd number, and two more give each one
/// in doubt its sound partners. One is to spare. None depends on the number of hosts.
const MAX_LINK_ROUNDS: usize = 6;
/// The tests that find most come first, in case time runs out.
const BRIEF: [Test; 4] = [Test::ToDevice, Test::FromDevice, Test::Memory, Test::Collective];

/// A test that all hosts run at once.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub test: Test,
    pub round: usize,
    pub seconds: f64,
    /// Those that take part, by number. In a round of links, each has its partner.
    pub hosts: Vec<(usize, Option<usize>)>,
}

/// CoreWeave gives thermal faults about 20 minutes at full load. A second round of the products
/// follows the first at once, on devices that are hot already.
fn seconds(test: Test, round: usize, is_long: bool) -> f64 {
    match (test, round, is_long) {
        (Test::Matmul, 0, true) => 1200.0,
        (Test::Matmul, _, true) => 60.0,
        (Test::Matmul, 0, false) => 15.0,
        (Test::Matmul, _, false) => 8.0,
        (_, _, true) => 6.0,
        (_, _, false) => 2.0,
    }
}

/// `None` once there is nothing left to run.
pub fn next_step(hosts: &[HostLog], is_long: bool) -> Option<Step> {
    let rounds = |test| hosts.iter().map(|host| host.rounds(test)).max().unwrap_or(0);
    let step = |test, hosts: Vec<_>| {
        let round = rounds(test);
        (!hosts.is_empty()).then(|| Step {
            test,
            round,
            seconds: seconds(test, round, is_long),
            hosts,
        })
    };
    let load = |test: Test, most_rounds: usize| {
        let is_open = |(&(host, _), verdict): (&(usize, _), &crate::compare::Verdict)| {
            verdict.is_open && hosts[host].is_live()
        };
        let round = rounds(test);
        let is_due =
            round == 0 || round < most_rounds && loads::judge(hosts, test).iter().any(is_open);
        let takes_part =
            |&host: &usize| is_due && hosts[host].is_live() && applies(test, &hosts[host]);
        step(test, (0..hosts.len()).filter(takes_part).map(|host| (host, None)).collect())
    };
    let links = || {
        let pairs = (rounds(Test::Link) < MAX_LINK_ROUNDS).then(|| pairing::pairs(hosts))?;
        step(
            Test::Link,
            pairs.into_iter().flat_map(|(a, b)| [(a, Some(b)), (b, Some(a))]).collect(),
        )
    };
    (BRIEF.into_iter().find_map(|test| load(test, 1)))
        .or_else(links)
        .or_else(|| load(Test::Matmul, MAX_ROUNDS))
        .or_else(|| BRIEF.into_iter().find_map(|test| load(test, MAX_ROUNDS)))
}

/// The tests that need no second host.
pub(crate) fn loads() -> impl Iterator<Item = Test> {
    [Test::Matmul].into_iter().chain(BRIEF)
}

pub(crate) fn applies(test: Test, host: &HostLog) -> bool {
    test != Test::Collective || host.setup.device_count > 1
}
