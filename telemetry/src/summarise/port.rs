//! Summarises network ports.

use super::counter::Rate;
use super::wave::WaveBuffer;
use crate::report::{Port, Wave};
use crate::sample::PortSample;

const FORGET_AFTER_S: f64 = 60.0;

#[derive(Default)]
pub struct PortState {
    pub name: String,
    seen_s: f64,
    fresh: bool,
    tx: Rate,
    rx: Rate,
    errors: Rate,
    congestion: Rate,
    pub transmit_wait: Rate,
    link_rate_bps: Option<f32>,
    /// A slow mean of its traffic, so that the wave stays with one of several equal ports.
    traffic: f32,
    gives_wave: bool,
    wave: WaveBuffer,
}

impl PortState {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    #[inline]
    pub fn sample(&mut self, sample: &PortSample) -> bool {
        let time_s = sample.time_s;
        if !time_s.is_finite() {
            return false;
        }
        (self.seen_s, self.fresh) = (time_s, true);
        let (tx, rx) = (
            self.tx.push_count(time_s, sample.tx_bytes),
            self.rx.push_count(time_s, sample.rx_bytes),
        );
        if let Some((bytes, seconds)) = tx.or(rx) {
            self.wave.push(time_s, seconds, (bytes / seconds) as f32);
        }
        self.errors.push_count(time_s, sample.errors);
        self.congestion.push_count(time_s, sample.congestion_events);
        if let Some(rate) = sample.link_rate_bps.filter(|rate| (0.0..1e15).contains(rate)) {
            self.link_rate_bps = Some(rate as f32);
        }
        true
    }
}

/// Each port's summary, and the wave of the busiest.
pub fn cut(ports: &mut Vec<PortState>, now_s: f64) -> (Vec<Port>, Option<Wave>) {
    ports.retain(|port| port.fresh || now_s - port.seen_s < FORGET_AFTER_S);
    let mut summaries = Vec::with_capacity(ports.len());
    for port in ports.iter_mut() {
        let (tx, rx) = (port.tx.take(), port.rx.take());
        port.traffic += (tx.or(rx).unwrap_or(0.0) - port.traffic) * 0.25;
        if std::mem::take(&mut port.fresh) {
            summaries.push(Port {
                name: port.name.clone(),
                tx_bytes_per_s: tx,
                rx_bytes_per_s: rx,
                link_rate_bps: port.link_rate_bps.take(),
                errors_per_s: port.errors.take(),
                congestion_per_s: port.congestion.take(),
                transmit_wait_per_s: port.transmit_wait.take(),
            });
        }
    }
    let claim = |port: &PortState| port.traffic * if port.gives_wave { 2.0 } else { 1.0 };
    let busiest = (0..ports.len()).max_by(|&a, &b| claim(&ports[a]).total_cmp(&claim(&ports[b])));
    let wave = busiest.and_then(|index| ports[index].wave.wave(false));
    for (index, port) in ports.iter_mut().enumerate() {
        port.gives_wave = busiest == Some(index);
        port.wave.clear();
    }
    (summaries, wave)
}
