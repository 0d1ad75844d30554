//! InfiniBand, RoCE, EFA and Ethernet ports, from sysfs.

mod counter;
mod layout;

use super::HUNG_AFTER_S;
use crate::board::{Panel, Reading};
use crate::clock::{self, Every, Schedule};
use crate::reason::{Fault, Reason};
use crate::{Agent, lock, metrics};
use counter::{Counter, Sum};
use laggard_telemetry::Summariser;
use laggard_telemetry::sample::PortSample;
use laggard_telemetry::wire::MAX_PORTS;
use layout::Layout;

const PERIOD_S: f64 = 0.1;
const JITTER_S: f64 = 0.025;
/// How many slow readings pass between searches for ports that came or went.
const READINGS_PER_SEARCH: f64 = 12.0;

pub fn run(agent: &Agent) {
    let period_s = agent.args.slow_period_s();
    let panel = agent.board.panel("port", "", f64::INFINITY);
    let mut ports: Vec<(Port, Panel)> = Vec::new();
    let (mut search, mut slow) = (Every::new(period_s * READINGS_PER_SEARCH), Every::new(period_s));
    let mut schedule = Schedule::new(PERIOD_S, JITTER_S, clock::now_s());
    loop {
        let now_s = clock::now_s();
        let slow = slow.is_due(now_s);
        let has_lost_one = || ports.iter().any(|(port, _)| !port.layout.folder.exists());
        if search.is_due(now_s) || (slow && has_lost_one()) {
            refresh(agent, &mut ports);
            if ports.is_empty() {
                let detail = format!("no port under {}/class", agent.args.sysfs.display());
                panel.fail(Fault::new(Reason::NoDevice, detail));
            } else {
                panel.show([]);
            }
        }
        for (port, panel) in &mut ports {
            let sample = port.sample(slow);
            port.feed(&mut lock(&agent.summariser), &sample);
            panel.show(port.readings.iter().copied());
        }
        schedule.wait();
    }
}

/// The host's ports, then those that have moved into the pod of a job, as TCPX's do on GKE.
fn find(agent: &Agent) -> Vec<Layout> {
    let mut found = layout::find(&agent.args.sysfs, &agent.args.ports);
    for pid in agent.jobs.one_process_of_each_pod() {
        let sysfs = agent.args.procfs.join(format!("{pid}/root/sys"));
        let mut moved = layout::find(&sysfs, &agent.args.ports);
        moved.retain(|port| found.iter().all(|known| known.name != port.name));
        found.extend(moved.into_iter().take(MAX_PORTS));
    }
    found
}

fn refresh(agent: &Agent, ports: &mut Vec<(Port, Panel)>) {
    let mut found = find(agent);
    agent.board.count_dropped("port", "over_limit", found.len().saturating_sub(MAX_PORTS));
    found.truncate(MAX_PORTS);
    ports.retain(|(port, _)| found.contains(&port.layout));
    for layout in found {
        if ports.iter().all(|(port, _)| port.layout != layout) {
            let panel = agent.board.panel("port", &layout.name, HUNG_AFTER_S);
            panel.set_labels(vec![layout.name.clone()]);
            ports.push((Port::new(layout), panel));
        }
    }
}

struct Port {
    layout: Layout,
    bytes: [Counter; 2],
    errors: Sum,
    congestion: Sum,
    transmit_wait: Sum,
    /// Its total at the latest sample, if that read it.
    transmit_wait_ticks: Option<u64>,
    was_up: bool,
    /// The two byte counts, then the slow readings.
    readings: Vec<Reading>,
}

impl Port {
    fn new(layout: Layout) -> Self {
        let unread = |kind| Reading::new(&metrics::PORT_BYTES, kind, Err(Reason::Starting));
        Port {
            bytes: layout.bytes().map(|spec| Counter::new(&layout.folder, spec)),
            errors: Sum::new(&layout.folder, layout.errors()),
            congestion: Sum::new(&layout.folder, layout.congestion()),
            transmit_wait: Sum::new(&layout.folder, layout.transmit_wait()),
            transmit_wait_ticks: None,
            was_up: false,
            readings: vec![unread("tx"), unread("rx")],
            layout,
        }
    }

    fn sample(&mut self, slow: bool) -> PortSample {
        let from_s = clock::now_s();
        let [tx, rx] = self.bytes.each_mut().map(|counter| counter.read_often(from_s));
        let time_s = clock::now_s();
        let mut sample =
            PortSample { time_s, tx_bytes: tx.ok(), rx_bytes: rx.ok(), ..PortSample::default() };
        for (reading, bytes) in self.readings.iter_mut().zip([tx, rx]) {
            reading.value = bytes.map(|bytes| bytes as f64);
        }
        self.transmit_wait_ticks = None;
        if slow {
            self.readings.truncate(2);
            let rate = self.layout.link_rate_bps();
            self.was_up = self.was_up
                || rate.is_ok_and(|rate| rate > 0.0)
                || (tx.is_ok_and(|bytes| bytes > 0) && !self.layout.is_switched_off());
            // A port that was never used is down by design, not by fault.
            let rate = rate.and_then(|rate| self.was_up.then_some(rate).ok_or(Reason::NoDevice));
            self.readings.push(Reading::new(&metrics::PORT_RATE, "", rate.map(|bits| bits / 8.0)));
            sample.link_rate_bps = rate.ok();
            sample.errors = self.errors.read(&metrics::PORT_ERRORS, &mut self.readings, time_s);
            sample.congestion_events =
                self.congestion.read(&metrics::PORT_CONGESTION, &mut self.readings, time_s);
            self.transmit_wait_ticks =
                self.transmit_wait.read(&metrics::PORT_CONGESTION, &mut self.readings, time_s);
        }
        sample
    }

    /// Hands over its latest `sample`, and the ticks that were read with it.
    fn feed(&self, summariser: &mut Summariser, sample: &PortSample) {
        summariser.port(&self.layout.name, sample);
        if let Some(ticks) = self.transmit_wait_ticks {
            summariser.port_transmit_wait(&self.layout.name, sample.time_s, ticks);
        }
    }
}

#[cfg(test)]
mod tests;
