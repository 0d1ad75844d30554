//! Findings as sentences.

use crate::compare::{Comparison, Standing};
use crate::log::{HostLog, Test};
use crate::result::Outcome;

/// The decimal prefixes, largest first.
const PREFIXES: [(f64, &str); 3] = [(1e12, "T"), (1e9, "G"), (1e6, "M")];

impl Test {
    /// One of its rates to three digits, such as `648 TFLOP/s`.
    pub fn show(self, per_s: f64) -> String {
        let (size, prefix) = PREFIXES.into_iter().find(|it| per_s >= it.0).unwrap_or((1e3, "k"));
        let (number, unit) = (per_s / size, if self == Test::Matmul { "FLOP" } else { "B" });
        let decimals = usize::from(number < 100.0) + usize::from(number < 10.0);
        format!("{number:.decimals$} {prefix}{unit}/s")
    }
}

fn device_name(log: &HostLog, device: usize) -> String {
    format!("{} {device}", if log.setup.is_gpu { "GPU" } else { "CPU" })
}

fn subject(log: &HostLog, test: Test, device: usize) -> String {
    let (name, port) =
        (device_name(log, device), log.devices.get(device).and_then(|it| it.port.as_ref()));
    match (test, port) {
        (Test::Link, Some(port)) => format!("The link of {name}, port {port},"),
        (Test::Link, None) => format!("The link of {name}"),
        (Test::Collective, _) => "The all-reduce within the host".into(),
        (Test::Memory, _) => format!("The memory of {name}"),
        (Test::ToDevice, _) => format!("Copying to {name}"),
        (Test::FromDevice, _) => format!("Copying from {name}"),
        _ => format!("The matrix product on {name}"),
    }
}

/// Why a measurement did not pass.
pub(crate) fn comparison(log: &HostLog, test: Test, device: usize, best: &Comparison) -> String {
    let subject = subject(log, test, device);
    if best.rate.per_s == 0.0 {
        return format!("{subject} failed or hung with every partner.");
    }
    let mut figures = test.show(best.rate.per_s);
    figures.extend(best.peers_per_s.map(|it| format!(", against {} on its peers", test.show(it))));
    figures.extend(best.earlier_per_s.map(|it| format!(", and it had {}", test.show(it))));
    let (percent, margin) = (100.0 * best.shortfall.unwrap_or(0.0), 100.0 * best.rate.margin);
    match best.standing {
        Standing::Slow => format!("{subject} is {percent:.0}% slow: {figures}."),
        Standing::SlowWithPeers => format!(
            "{subject} is {percent:.0}% slower than it was, but not slow beside its peers: {figures}. Look for a shared cause."
        ),
        _ => format!(
            "{subject} is neither clearly healthy nor clearly slow: {figures}, give or take {margin:.0}%."
        ),
    }
}

pub(crate) fn wrong(log: &HostLog, device: usize, outcome: Outcome) -> String {
    let doubt = if outcome == Outcome::Slow {
        ""
    } else {
        ", and no healthy majority shows that it should not"
    };
    format!("{} gave different results for equal inputs{doubt}.", device_name(log, device))
}
