//! Made-up past jobs, whose views are the detector's own of simulated ones.

use anyhow::{Context, Result};
use laggard_cases_core::Hardware;
use laggard_cases_core::history::{NewView, Update, pack};
use laggard_detect::result::{JobKey, Verdict};
use laggard_detect::view::HeatMap;
use laggard_detect::{Config, Engine};
use laggard_history::rerun::Pace;
use laggard_history::{Sighting, Survey, Surveyed};
use laggard_simulator::{Fault, FaultKind, Job, LookAlike, Spec};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

/// Hosts in a job, with how many jobs in a thousand have as many. One in 5,000 has the whole fleet.
const SIZES: [(usize, u32); 7] =
    [(1, 250), (2, 200), (4, 200), (8, 170), (16, 110), (32, 50), (64, 20)];
const WHOLE_FLEET_EVERY: u32 = 5000;
/// The same for what befalls a job.
const VERDICTS: [(Verdict, u32); 5] = [
    (Verdict::Healthy, 600),
    (Verdict::Workload, 300),
    (Verdict::Straggler, 50),
    (Verdict::Network, 30),
    (Verdict::Hung, 20),
];
const GPUS: usize = 8;
const KINDS_OF_WORK: u32 = 50;
/// Enough to fill every slice of a run's life.
const SIGHTINGS: u32 = 128;
const COLUMNS: usize = 60;
/// Where the number ends in a host's name.
pub const NUMBER_END: usize = 9;

pub fn host_name(number: usize) -> String {
    format!("gpu-{number:05}.us-central1-a.internal")
}

/// A whole window of a job of some size, packed as the analyzer keeps it.
struct Template {
    hosts: usize,
    view: Vec<u8>,
    /// With a suspect beside its peers.
    view_of_straggler: Vec<u8>,
    heat_map: HeatMap,
    summary: String,
}

impl Template {
    /// Past 64 hosts, the heat map's rows are those of 64 over again, each moved on by some columns.
    fn new(hosts: usize) -> Result<Template> {
        let spec = Spec::new("4711", "gpu", hosts.min(64));
        let faults = vec![Fault { gpu: Some(1), ..Fault::new(0, FaultKind::Thermal, 0.3, 120.0) }];
        let look_alikes = vec![LookAlike::StepNoise(0.02), LookAlike::SequenceLengths(0.05)];
        let (mut job, mut engine) =
            (Job::new(Spec { faults, look_alikes, ..spec }), Engine::new(Config::default()));
        for now_s in (5..=600).step_by(5).map(f64::from) {
            job.advance(now_s).iter().try_for_each(|batch| engine.ingest(batch, now_s))?;
        }
        let job = engine.evaluate(600.0).jobs.pop().context("a simulated job was not judged")?;
        let mut heat_map = engine.heat_map(&job.key, COLUMNS).context("it has no heat map")?;
        heat_map.rows = heat_map.rows.iter().cycle().take(hosts).cloned().collect();
        for (number, row) in heat_map.rows.iter_mut().enumerate() {
            row.host = host_name(number);
            row.cells.rotate_left(number / 64 % COLUMNS);
        }
        let to = |value: f64, scale: f64| (value * scale).round() / scale;
        let steps = engine
            .steps(&job.key)
            .iter()
            .map(|it| json!({"time_s": to(1.8e9 + it.time_s, 1e3), "step_s": to(it.step_s, 1e4)}));
        let mut view = json!({"key": job.key, "job": job, "steps": Vec::from_iter(steps), "heat_map": heat_map, "hosts": []});
        let plain = pack(&view)?;
        view["hosts"] = json!([{"host": host_name(0), "comparisons": engine.compare(&job.key, &["gpu-0"], COLUMNS)[0]}]);
        Ok(Template {
            hosts,
            view: plain,
            view_of_straggler: pack(&view)?,
            heat_map,
            summary: job.summary,
        })
    }
}

pub struct Past {
    rng: StdRng,
    /// One for each of `SIZES`, and one for the whole fleet.
    templates: Vec<Template>,
    hosts: usize,
    next_host: usize,
    start_s: f64,
    end_s: f64,
    apart_s: f64,
    /// Such that the fleet is always full.
    mean_length_s: f64,
}

impl Past {
    pub fn new(hosts: usize, jobs: u32, length_s: f64, end_s: f64) -> Result<Past> {
        let sizes = SIZES.iter().map(|(size, _)| *size).chain([hosts]);
        let mean_hosts =
            SIZES.iter().map(|&(size, share)| size as f64 * f64::from(share) / 1e3).sum::<f64>();
        let apart_s = length_s / f64::from(jobs);
        Ok(Past {
            rng: StdRng::seed_from_u64(1),
            templates: sizes.map(Template::new).collect::<Result<_>>()?,
            hosts,
            next_host: 0,
            start_s: end_s - length_s,
            end_s,
            apart_s,
            mean_length_s: apart_s * hosts as f64 / mean_hosts,
        })
    }

    pub fn job(&mut self, number: u32) -> Update {
        let rng = &mut self.rng;
        let sizes = Vec::from_iter(self.templates.iter().zip(SIZES));
        let template = match sizes.choose_weighted(rng, |(_, size)| size.1) {
            Ok((template, _)) if !number.is_multiple_of(WHOLE_FLEET_EVERY) => template,
            _ => &self.templates[SIZES.len()],
        };
        let verdict = VERDICTS.choose_weighted(rng, |it| it.1).map_or(Verdict::Healthy, |it| it.0);
        let start_s = self.start_s + f64::from(number) * self.apart_s;
        let length_s =
            (60.0 - self.mean_length_s * rng.random::<f64>().ln()).min(self.end_s - start_s);
        let numbers =
            Vec::from_iter((self.next_host..).take(template.hosts).map(|host| host % self.hosts));
        self.next_host += template.hosts;
        let names = Vec::from_iter(numbers.iter().copied().map(host_name));
        let uuid = |host: usize, gpu: usize| {
            format!(
                "GPU-{:036x}",
                ((host * GPUS + gpu + 1) as u128)
                    .wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)
            )
        };

        let (work, gpu_count) = (rng.random_range(0..KINDS_OF_WORK), GPUS * names.len());
        let usual_s = if rng.random_bool(0.02) { 1.3 } else { 1.0 };
        let onset = if verdict == Verdict::Workload { 0 } else { SIGHTINGS / 2 };
        let suspects = &names[..usize::from(verdict == Verdict::Straggler)];
        let at_s = |look: u32| start_s + length_s * f64::from(look) / f64::from(SIGHTINGS);
        let seen = |look: u32| {
            let mut near = |value: f64| (value * rng.random_range(0.98..1.02) * 1e3).round() / 1e3;
            let pace = Pace {
                work: format!("{work:016x} {} {gpu_count} NVIDIA H100 80GB HBM3", names.len()),
                has_timings: true,
                step_s: near(usual_s),
                compute_s: Some(near(usual_s - 0.2)),
                step_bytes: Some(4.484e9),
                step_cycles: Some(near(7.0)),
            };
            let is_slow = look > onset && verdict != Verdict::Healthy;
            let named = Vec::from(if is_slow { suspects } else { &[] });
            Sighting {
                first_data_s: start_s,
                time_s: at_s(look),
                verdict: if is_slow { verdict } else { Verdict::Healthy },
                began_s: at_s(onset),
                summary: template.summary.clone(),
                slowdown: is_slow.then_some(0.1),
                gpus_lost: if is_slow { near(0.09) * gpu_count as f64 } else { 0.0 },
                step_s: Some(pace.step_s),
                host_count: names.len(),
                gpu_count,
                shares: named.iter().map(|host| (host.clone(), 1.0)).collect(),
                named,
                pace: Some(pace),
            }
        };
        let sightings = (1..=SIGHTINGS).map(seen).collect();

        let mut heat_map =
            HeatMap { start_s, end_s: start_s + length_s, ..template.heat_map.clone() };
        heat_map.rows.iter_mut().zip(&names).for_each(|(row, name)| row.host.clone_from(name));
        let surveyed = |&host: &usize| {
            let standings =
                (0..GPUS).map(|gpu| (uuid(host, gpu), rng.random_range(-0.012..0.012))).collect();
            (host_name(host), Surveyed { standings, ..Surveyed::default() })
        };
        let hardware = |&host: &usize| {
            let gpu_uuids = (0..GPUS).map(|gpu| uuid(host, gpu)).collect();
            (
                host_name(host),
                Hardware {
                    gpu_uuids,
                    instance_id: format!("{:019}", host * 7919),
                    ..Hardware::default()
                },
            )
        };
        Update {
            key: JobKey {
                cluster: "default".into(),
                id: (4_000_000 + number).to_string(),
                attempt: 0,
            },
            sightings,
            survey: Some(Survey {
                hosts: numbers.iter().map(surveyed).collect(),
                heat_map: Some(heat_map),
            }),
            hardware: numbers.iter().map(hardware).collect(),
            view: Some(NewView {
                time_s: at_s(SIGHTINGS),
                of_incident: (verdict != Verdict::Healthy).then_some(verdict),
                is_last: true,
                body: if suspects.is_empty() {
                    template.view.clone()
                } else {
                    template.view_of_straggler.clone()
                },
            }),
        }
    }
}
