//! Lists what Laggard got wrong in a job.

use super::trial::{EachMode, MODES, Trial};
use laggard_simulator::{Course, Fault, Spec};

/// A sudden fault that takes longer than this to name, in each mode, and these steps, is listed.
const PROMPT_S: EachMode<f64> = [40.0, 120.0, 300.0, 300.0];
const PROMPT_STEPS: f64 = 10.0;
const MOST_LINES: usize = 8;

pub fn describe(spec: &Spec) -> String {
    let Spec { id, gpus_per_host, shape, step_s, transfer_share, sensors, look_alikes, .. } = spec;
    let fault = |Fault { host, gpu, kind, size, onset_s, course, .. }: &Fault| {
        format!(", {kind:?} {size:.2} on {host} GPU {gpu:?} from {onset_s:.0} s {course:.2?}")
    };
    format!(
        "job {id}: {}x{gpus_per_host} {shape:.2?}, step {step_s:.2} s, transfers {transfer_share:.2}, {sensors:?} {look_alikes:.2?}{}",
        spec.hosts.len(),
        spec.faults.iter().map(fault).collect::<String>(),
    )
}

pub fn print(trial: &Trial) {
    let mut lines = Vec::new();
    let judged = MODES.iter().zip(PROMPT_S).zip(&trial.outcomes).filter(|(_, it)| it.is_judged);
    for ((mode, prompt_s), outcome) in judged {
        for faulty in trial.faulty.iter().filter(|faulty| faulty.must_be_found()) {
            let (host, cost) = (faulty.host, faulty.slowdown);
            let sudden = trial.spec.faults[0].course == Course::Steady;
            let in_time_s = prompt_s + PROMPT_STEPS * trial.spec.step_s;
            match outcome.named.get(&host).map(|named| named.first_s - faulty.onset_s) {
                None => lines.push(format!("{mode} missed {host}, which costs {cost:.3}")),
                Some(delay_s) if sudden && delay_s > in_time_s => lines.push(format!(
                    "{mode} took {delay_s:.0} s to name {host}, which costs {cost:.3}"
                )),
                Some(_) => {}
            }
        }
        for (&host, named) in &outcome.named {
            let faulty = trial.faulty.iter().find(|faulty| faulty.host == host);
            if !faulty.is_some_and(|faulty| faulty.costs && named.first_s > faulty.onset_s) {
                lines.push(format!(
                    "{mode} ACCUSED {host} from {} to {} s, for {:.3?} where it costs {:.3}: {:?}",
                    named.first_s,
                    named.last_s,
                    named.slowdown,
                    faulty.map_or(0.0, |faulty| faulty.slowdown),
                    named.evidence
                ));
            } else if !named.has_right_cost() {
                lines.push(format!(
                    "{mode} priced {host} at {:.3?} at {} s, where it costs {:.3}",
                    named.slowdown, named.last_s, named.true_slowdown
                ));
            }
        }
    }
    if !lines.is_empty() {
        lines.sort_by_key(|line| !line.contains("ACCUSED"));
        lines.truncate(MOST_LINES);
        eprintln!("{}\n    {}", describe(&trial.spec), lines.join("\n    "));
    }
}
