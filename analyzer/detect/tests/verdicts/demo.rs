//! The jobs of `laggard demo` that have no fault, played for as long as a demo may run.

use crate::play;
use laggard_detect::result::Verdict;
use laggard_simulator::{LookAlike, Spec};

/// The demo's `long-context`: in each step of 2 s, each of 64 ranks has one chance in a hundred of
/// pausing for half a second. Nothing happens to its transfers.
#[test]
fn pauses_for_garbage_collection_stay_the_workloads_for_hours() {
    const HOURS: u32 = 4;
    let look_alikes = vec![LookAlike::GarbageCollection { chance: 0.01, pause_s: 0.5 }];
    for seed in [48, 1] {
        let look_alikes = look_alikes.clone();
        let spec = Spec { look_alikes, step_s: 2.0, seed, ..Spec::new("long-context", "node", 8) };
        play(spec, HOURS * 3600).keeps(Verdict::Workload, 120.0, f64::INFINITY);
    }
}
