//! A run's results, for a person, a program and `sbatch`.

use crate::cases::cli::columns;
use crate::text::plain;
use laggard_integrations::command::plain_name;
use laggard_integrations::hostlist;
use laggard_probe::{HostResult, Outcome, Test};
use serde_json::json;
use std::collections::BTreeSet;

const SHOWN: [Test; 6] =
    [Test::Matmul, Test::Memory, Test::ToDevice, Test::FromDevice, Test::Collective, Test::Link];
/// The most hosts that passed that get a row.
const MAX_PASSED_ROWS: usize = 32;

/// A name that Slurm would read as several, or as an option, is left out.
pub fn exclude_list(results: &[HostResult]) -> String {
    let named = results.iter().filter(|it| it.is_named && plain_name(&it.host).is_ok());
    hostlist::compress(&Vec::from_iter(named.map(|it| it.host.clone())))
}

pub fn json(results: &[HostResult]) -> String {
    json!({"hosts": results, "exclude": exclude_list(results)}).to_string() + "\n"
}

/// Each cell has the host's slowest device.
fn row(result: &HostResult) -> Vec<String> {
    let slowest = |test: Test| {
        let rates =
            result.measurements.iter().filter(|it| it.test == test).filter_map(|it| it.rate);
        rates.map(|rate| rate.per_s).reduce(f64::min).map_or("-".into(), |per_s| test.show(per_s))
    };
    let trouble = result.trouble.map(|it| format!(" ({})", it.name())).unwrap_or_default();
    [plain(&result.host), result.result.name().to_owned() + &trouble]
        .into_iter()
        .chain(SHOWN.map(slowest))
        .collect()
}

pub fn text(results: &[HostResult]) -> String {
    let (passed, mut others): (Vec<_>, Vec<_>) =
        results.iter().partition(|it| it.result == Outcome::Pass);
    others.sort_by_key(|it| !it.is_named);
    let header = ["host", "result"].into_iter().chain(SHOWN.map(Test::name)).map(str::to_uppercase);
    let rows = others.iter().chain(passed.iter().take(MAX_PASSED_ROWS)).map(|it| row(it));
    let mut lines = columns(&Vec::from_iter([header.collect()].into_iter().chain(rows)));
    lines.push(String::new());
    for result in &others {
        lines.extend(result.findings.iter().map(|finding| format!("{}: {finding}", result.host)));
    }
    let not_compared = BTreeSet::from_iter(results.iter().flat_map(|it| &it.not_compared));
    if !not_compared.is_empty() {
        let names = Vec::from_iter(not_compared.into_iter().map(|test| test.name())).join(", ");
        lines.push(format!(
            "Not judged on some hosts, for lack of a peer or an earlier result: {names}."
        ));
    }
    let named = others.iter().filter(|it| it.is_named).count();
    lines.push(format!(
        "{} passed, {named} named, {} unknown.",
        passed.len(),
        others.len() - named
    ));
    let excluded = exclude_list(results);
    lines.extend(
        (!excluded.is_empty())
            .then(|| format!("To keep a job off them: sbatch --exclude='{excluded}'")),
    );
    lines.iter().map(|line| plain(line) + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_and_cannot_add_to_the_exclude_list() {
        let named = |host: &str| HostResult {
            host: host.into(),
            is_named: true,
            findings: vec!["It\x1b[2J hung.".into()],
            ..HostResult::default()
        };
        let results = ["gpu01", "gpu02", "a,sound", "x[1-9]", "'; reboot", "\x1b[2J"].map(named);
        assert_eq!(exclude_list(&results), "gpu[01-02]");
        assert!(!text(&results).contains('\x1b'));
    }
}
