//! A running job: its steps, and an agent on each of its hosts.

use crate::Spec;
use crate::agent::{Agent, STAGGER_S};
use crate::exporter::{Exporter, Scraped};
use crate::model::Model;
use crate::noise::Noise;
use crate::timeline::Timeline;
use laggard_telemetry::report::Batch;
use std::collections::VecDeque;

/// How long an elastic job takes to start its workers again.
const RESTART_S: f64 = 30.0;

pub struct Job {
    spec: Spec,
    /// Of the hosts that are still in the job.
    model: Model,
    timeline: Timeline,
    agents: Vec<Agent>,
    /// The number and start of each step that an agent may still be reading.
    steps: VecDeque<(u64, f64)>,
    /// The time of an elastic restart that is yet to come.
    restart_s: Option<f64>,
}

impl Job {
    pub fn new(spec: Spec) -> Job {
        let timeline = Timeline::new(spec.hosts.len(), spec.ranks(), true, spec.timings);
        let model = Model::new(spec.clone());
        let agents = (0..spec.hosts.len()).map(|host| Agent::new(&model, host)).collect();
        let restart_s = spec.elastic_restart().map(|(at_s, _)| at_s);
        Job { spec, model, timeline, agents, steps: VecDeque::new(), restart_s }
    }

    /// Has Prometheus scrape each host from now on: dcgm-exporter's default fields, or with
    /// `more_fields` those that the manual says to turn on as well. Gives the scraper's number.
    #[doc(hidden)]
    pub fn scrape(&mut self, more_fields: bool) -> usize {
        for (host, agent) in (0..).zip(&mut self.agents) {
            let noise = Noise::new(self.spec.seed, 5 << 40 | host);
            agent.exporters.push(Exporter::new(self.spec.gpus_per_host, more_fields, noise));
        }
        self.agents.first().map_or(0, |agent| agent.exporters.len() - 1)
    }

    /// What a scraper has stored of each host since this was last asked.
    #[doc(hidden)]
    pub fn scraped(&mut self, scraper: usize) -> impl Iterator<Item = Vec<Scraped>> {
        self.agents.iter_mut().map(move |it| std::mem::take(&mut it.exporters[scraper].scraped))
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Runs until `to_s`, on the clock of [`Spec::start_s`], and gives the batch that each host
    /// sends then. Call it about every 5 s of that clock.
    pub fn advance(&mut self, to_s: f64) -> Vec<Batch> {
        let mut batches = Vec::with_capacity(self.agents.len());
        self.advance_through(&[to_s], |_, _, batch| batches.push(batch));
        batches
    }

    /// The same for several times in order, host by host, which keeps a large job in the cache.
    /// `take` gets each batch with its host and its time.
    pub fn advance_through(&mut self, times_s: &[f64], mut take: impl FnMut(usize, f64, Batch)) {
        let start_s = self.spec.start_s;
        let Some(to_s) = times_s.last().map(|time_s| time_s - start_s) else { return };
        self.play_until(to_s);
        let steps = &*self.steps.make_contiguous();
        for (host, agent) in self.agents.iter_mut().enumerate() {
            for &time_s in times_s {
                let batch = agent.run(&self.spec, &mut self.timeline, steps, time_s - start_s);
                take(host, time_s, batch);
            }
        }
        while self.steps.get(1).is_some_and(|(_, start_s)| *start_s < to_s - STAGGER_S) {
            self.steps.pop_front();
        }
    }

    /// Plays whole steps until every rank is past `to_s`.
    fn play_until(&mut self, to_s: f64) {
        loop {
            let reached_s = self.timeline.earliest_s();
            if reached_s > to_s {
                return;
            }
            if self.restart_s.take_if(|at_s| reached_s >= *at_s).is_some() {
                self.restart();
                continue;
            }
            let number = self.steps.back().map_or(0, |(number, _)| number + 1);
            self.steps.push_back((number, reached_s));
            self.model.play(&mut self.timeline, number, reached_s);
        }
    }

    fn restart(&mut self) {
        let stop_s = self.timeline.latest_s();
        self.model = self.model.after_restart();
        self.timeline.restart(self.model.spec.ranks(), stop_s + RESTART_S);
        for (host, agent) in self.agents.iter_mut().enumerate() {
            agent.end_processes_at(stop_s, host >= self.model.spec.hosts.len());
        }
    }
}
