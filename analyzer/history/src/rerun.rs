//! Compares a run with earlier runs of the same work on the same kind of hardware.
//!
//! It finds what no window can: a job that is slow on every host from its start. It accuses nobody.

use crate::{median, rounded};
use laggard_detect::named;
use laggard_detect::result::JobKey;
use laggard_detect::view::Profile;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Two runs do the same work if their bytes and tensor cycles in a step agree to within this. It is
/// half of `LEAST_SLOWDOWN`, so that work which passes for the same cannot explain a slowdown.
pub const SAME_WORK: f64 = 0.05;
/// The size of straggler that `healthy` rules out. Meta saw Llama 3's throughput swing 1-2% in a day.
const LEAST_SLOWDOWN: f64 = 0.1;
/// A slowdown must also be this many times what the earlier runs typically differ by: three
/// standard deviations of a normal spread.
const BEYOND_SPREAD: f64 = 4.5;
/// The latest earlier runs that are compared with.
const MAX_EARLIER: usize = 8;
/// Compute is to blame if it explains the first share of the slowdown, and is not under the second.
const MOSTLY: f64 = 0.7;
const HARDLY: f64 = 0.3;
const MAX_NEW_HOSTS: usize = 64;
const HOSTS_IN_TEXT: usize = 4;

/// What a run does in a step, and how long that takes. See [`Profile`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pace {
    /// Equal for runs that make the same calls on as many hosts and GPUs of the same models.
    pub work: String,
    pub has_timings: bool,
    pub step_s: f64,
    pub compute_s: Option<f64>,
    pub step_bytes: Option<f64>,
    pub step_cycles: Option<f64>,
}

impl Pace {
    pub fn of(profile: &Profile, host_count: usize, gpu_count: usize) -> Pace {
        Pace {
            work: format!("{:x} {host_count} {gpu_count} {:?}", profile.calls, profile.gpu_models),
            has_timings: profile.calls != 0,
            step_s: rounded(profile.step_s),
            compute_s: profile.compute_s.map(rounded),
            step_bytes: profile.step_bytes.map(rounded),
            step_cycles: profile.step_cycles.map(rounded),
        }
    }

    /// The median of each part.
    pub(crate) fn usual(paces: &[&Pace]) -> Option<Pace> {
        let of = |part: fn(&Pace) -> Option<f64>| median(paces.iter().filter_map(|it| part(it)));
        Some(Pace {
            step_s: of(|it| Some(it.step_s))?,
            compute_s: of(|it| it.compute_s),
            step_bytes: of(|it| it.step_bytes),
            step_cycles: of(|it| it.step_cycles),
            ..(*paces.first()?).clone()
        })
    }

    /// Without timings, nothing but the counters says what the work is.
    fn may_be_like(&self, other: &Pace) -> bool {
        let agree = |own: Option<f64>, theirs: Option<f64>| {
            own.zip(theirs).map_or(self.has_timings, |(a, b)| (a / b - 1.0).abs() <= SAME_WORK)
        };
        self.work == other.work
            && agree(self.step_bytes, other.step_bytes)
            && agree(self.step_cycles, other.step_cycles)
    }
}

named! {
    /// How a run compares with earlier ones.
    #[derive(Default)]
    RerunOutcome {
        /// The same work takes clearly longer.
        Slower = "slower",
        /// It takes clearly longer, and nothing shows whether its batch or its model has grown.
        SlowerOrMoreWork = "slower_or_more_work",
        #[default]
        Alike = "alike",
    }
}

named! {
    /// Where a step has grown.
    StepPart {
        Compute = "compute",
        Transfers = "transfers",
        Both = "both",
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EarlierRun {
    pub run: i64,
    #[serde(flatten)]
    pub key: JobKey,
    pub start_s: f64,
    pub step_time_s: f64,
}

/// A run beside earlier runs of its work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Rerun {
    pub outcome: RerunOutcome,
    pub text: String,
    /// Its step time over the median of theirs, less 1.
    pub slowdown: f64,
    pub part: Option<StepPart>,
    /// Newest first.
    pub earlier: Vec<EarlierRun>,
    /// Up to 64 hosts of a slower run that none of them had, and how many there are.
    pub new_hosts: Vec<String>,
    pub new_host_count: usize,
}

/// `candidates` come newest first. `None` if none of them did the same work.
pub fn compare(own: &Pace, candidates: &[(EarlierRun, Pace)]) -> Option<Rerun> {
    let alike = || candidates.iter().filter(|(_, pace)| own.may_be_like(pace));
    // One that lacks the counters may have had another batch, so it counts only for want of others.
    let is_proven = |pace: &Pace| own.step_cycles.and(pace.step_cycles).is_some();
    let has_cycles = alike().any(|(_, pace)| is_proven(pace));
    let earlier = alike().filter(|(_, pace)| is_proven(pace) == has_cycles).take(MAX_EARLIER);
    let (earlier, paces): (Vec<_>, Vec<_>) = earlier.map(|(run, pace)| (run.clone(), pace)).unzip();
    let usual = Pace::usual(&paces)?;

    let slowdown = own.step_s / usual.step_s - 1.0;
    let spread = median(paces.iter().map(|it| (it.step_s / usual.step_s - 1.0).abs()))?;
    let runs = match earlier.len() {
        1 => "an earlier run".into(),
        count => format!("{count} earlier runs"),
    };
    let mut text =
        format!("A step takes {:.3} s, and took {:.3} s in {runs}", own.step_s, usual.step_s);
    let rerun = Rerun { slowdown: rounded(slowdown), earlier, ..Rerun::default() };
    if slowdown < LEAST_SLOWDOWN.max(BEYOND_SPREAD * spread) {
        return Some(Rerun { text: text + " of the same work.", ..rerun });
    }

    let part = part(own, &usual);
    let has_bytes = own.step_bytes.and(usual.step_bytes).is_some();
    let is_sure = has_bytes && (has_cycles || part == Some(StepPart::Transfers));
    text += if is_sure { " of the same work" } else { " with the same calls" };
    text += &format!(": {:.0}% longer", slowdown * 100.0);
    text += match part {
        Some(StepPart::Compute) => ", in compute.",
        Some(StepPart::Transfers) => ", in transfers.",
        Some(StepPart::Both) => ", in both compute and transfers.",
        None => ".",
    };
    text += match (is_sure, has_bytes) {
        (true, _) => "",
        (false, true) => {
            " A larger batch would look the same: only the GPUs' tensor activity tells them apart."
        }
        (false, false) => {
            " A larger model would look the same, since the sizes of the calls are not known."
        }
    };
    let outcome = if is_sure { RerunOutcome::Slower } else { RerunOutcome::SlowerOrMoreWork };
    Some(Rerun { outcome, text, part, ..rerun })
}

/// Growth is compared in proportion and not in seconds, because a pipeline's bubbles grow with its
/// compute.
fn part(own: &Pace, usual: &Pace) -> Option<StepPart> {
    let (now_s, then_s) = own.compute_s.zip(usual.compute_s)?;
    let share = (now_s / then_s - 1.0) / (own.step_s / usual.step_s - 1.0);
    Some(match share {
        MOSTLY.. => StepPart::Compute,
        ..HARDLY => StepPart::Transfers,
        _ => StepPart::Both,
    })
}

impl Rerun {
    /// Adds the hosts that none of the earlier runs had.
    pub fn with_new_hosts(mut self, mut hosts: Vec<String>) -> Rerun {
        hosts.sort();
        let listed = hosts[..hosts.len().min(HOSTS_IN_TEXT)].join(", ");
        self.text += &match hosts.len() {
            0 => " None of its hosts is new.".into(),
            1..=HOSTS_IN_TEXT => format!(" New to this work: {listed}."),
            count => format!(" New to this work: {listed} and {} more.", count - HOSTS_IN_TEXT),
        };
        self.new_host_count = hosts.len();
        hosts.truncate(MAX_NEW_HOSTS);
        Rerun { new_hosts: hosts, ..self }
    }
}
