//! Takes a simulated job's scraped metrics the way that `laggard serve --prometheus` does.

use laggard_import::exporters::Feed;
use laggard_simulator::{Job, Scraped};
use laggard_telemetry::report::Batch;

pub struct Scraper {
    number: usize,
    feed: Feed,
}

impl Scraper {
    pub fn new(job: &mut Job, more_fields: bool) -> Scraper {
        Scraper { number: job.scrape(more_fields), feed: Feed::default() }
    }

    pub fn poll(&mut self, job: &mut Job, now_s: f64) -> Vec<Batch> {
        let hosts: Vec<_> = job.scraped(self.number).collect();
        let (spec, scrapes) = (job.spec(), &mut self.feed.scrapes);
        let restart = spec.elastic_restart().filter(|(at_s, _)| spec.start_s + at_s < now_s);
        for (number, (host, values)) in spec.hosts.iter().zip(hosts).enumerate() {
            let id = if restart.is_some_and(|(_, kept)| number >= kept) { "" } else { &spec.id };
            let labels = [("gpu", ""), ("device", ""), ("Hostname", host), ("hpc_job", id)];
            let mut labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned()));
            for Scraped { metric, device, time_s, value } in values {
                labels[..2].iter_mut().for_each(|(_, name)| name.clone_from(&device));
                let series = scrapes.series(metric, &labels).ok().flatten();
                let series = series.expect("the simulator's metrics are read");
                scrapes.add(series, time_s, value).expect("a job is within the limits");
            }
        }
        self.feed.advance(now_s, |_, workload| Some(workload?.job().clone()))
    }
}
