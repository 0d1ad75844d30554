//! Stolen time and pressure.

use crate::board::Reading;
use crate::clock::{self, Schedule};
use crate::reason::Reason;
use crate::{Agent, lock, metrics};
use laggard_telemetry::sample::CpuSample;
use std::fs::read_to_string;

pub fn run(agent: &Agent) {
    let (procfs, period_s) = (&agent.args.procfs, agent.args.slow_period_s());
    let panel = agent.board.panel("cpu", "", period_s + super::HUNG_AFTER_S);
    let mut schedule = Schedule::new(period_s, 0.0, clock::now_s());
    loop {
        let steal = read_to_string(procfs.join("stat")).map_err(Reason::from);
        let steal = steal.and_then(|text| steal_s(&text).ok_or(Reason::Unsupported));
        let [cpu, memory, io] = ["cpu", "memory", "io"].map(|resource| {
            let text = read_to_string(procfs.join("pressure").join(resource)).map_err(Reason::from);
            let value = text.and_then(|text| pressure_s(&text).ok_or(Reason::Implausible));
            Reading::new(&metrics::PRESSURE, resource, value)
        });
        let sample =
            CpuSample { time_s: clock::now_s(), steal_s: steal.ok(), pressure_s: cpu.value.ok() };
        lock(&agent.summariser).cpu(&sample);
        panel.show([Reading::new(&metrics::CPU_STEAL, "", steal), cpu, memory, io]);
        schedule.wait();
    }
}

fn steal_s(stat: &str) -> Option<f64> {
    let mut lines = stat.lines().take_while(|line| line.starts_with("cpu"));
    let ticks: u64 = lines.next()?.split_ascii_whitespace().nth(8)?.parse().ok()?;
    let processors = lines.count().max(1) as f64;
    Some(ticks as f64 / rustix::param::clock_ticks_per_second() as f64 / processors)
}

fn pressure_s(pressure: &str) -> Option<f64> {
    let (_, total) =
        pressure.lines().find(|line| line.starts_with("some"))?.split_once("total=")?;
    Some(total.trim().parse::<u64>().ok()? as f64 / 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steal_is_shared_among_the_processors() {
        assert_eq!(steal_s("cpu  1 2 3 4 5 6 7 800 9 10\ncpu0 0\ncpu1 0\nintr 5\n"), Some(4.0));
        assert_eq!(steal_s("cpu  1 2 3 4\n"), None);
    }

    #[test]
    fn pressure_is_the_total_of_the_some_line() {
        let text = "some avg10=0.00 avg60=0.00 avg300=0.00 total=2500000\nfull total=7\n";
        assert_eq!(pressure_s(text), Some(2.5));
        assert_eq!(pressure_s("some total=NaN"), None);
    }
}
