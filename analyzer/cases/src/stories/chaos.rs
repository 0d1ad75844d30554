//! Random orders, crashes and scheduler errors, against verdicts of the real detector.
//!
//! `FUZZ_SEEDS` plays more seeds than the usual few.

use super::fleet::{Fleet, Trouble};
use super::world::{crash, down};
use super::*;
use crate::case::TaskKind;
use crate::outside::ActionError;
use crate::preview::Seen;
use laggard_probe::Outcome;
use laggard_simulator::FaultKind;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use std::collections::BTreeMap;
use std::task::Poll;

const SEEDS: u64 = 12;
const ROUNDS: usize = 150;
const HOSTS: [&str; 8] = ["n0", "n1", "n2", "n3", "n4", "n5", "n6", "n7"];
/// Those with a `!` fail after they have had their effect.
const CALLS: [&str; 22] = [
    "placement",
    "look_up",
    "plan",
    "cordon",
    "cordon!",
    "migrate",
    "migrate!",
    "spare",
    "restore",
    "unpin",
    "uncordon",
    "uncordon!",
    "send",
    "send!",
    "find",
    "follow",
    "jobs_on",
    "start_probe",
    "start_probe!",
    "watch_probe",
    "end_probe",
    "end_probe!",
];

struct Chaos {
    seed: u64,
    random: StdRng,
    story: Story,
    fleet: Fleet,
    /// Dialogs that are open, and may be stale.
    dialogs: Vec<(i64, Action, Seen)>,
    jobs_submitted: usize,
    /// How often each thing of interest has happened.
    counts: BTreeMap<&'static str, usize>,
}

impl Chaos {
    async fn new(seed: u64) -> Chaos {
        let mut random = StdRng::seed_from_u64(seed);
        let kinds = [FaultKind::Thermal, FaultKind::Thermal, FaultKind::PlainSlow];
        let mut troubles = vec![Trouble::Host("n1".into(), *kinds.choose(&mut random).unwrap())];
        troubles.extend(match seed % 4 {
            0 => Some(Trouble::Rank(3)),
            1 => Some(Trouble::RankUntilRestart(3)),
            2 => Some(Trouble::Host("n4".into(), FaultKind::Thermal)),
            _ => None,
        });
        let mut fleet = Fleet::new(troubles);
        fleet.has_gpus = seed % 3 != 2;
        let config =
            Config { max_tries: 2, spare_wait_s: 60.0, max_reports_per_day: 9, ..automatic() };
        let probe = if seed.is_multiple_of(3) { TestPolicy::Auto } else { TestPolicy::OnRequest };
        let config = Config { probe, probe_command: vec!["probe".into()], ..config };
        let story = Story::with(config, |world| world.run("7", 0, &HOSTS[..6])).await;
        Chaos {
            seed,
            random,
            story,
            fleet,
            dialogs: Vec::new(),
            jobs_submitted: 0,
            counts: BTreeMap::new(),
        }
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    async fn disturb(&mut self) {
        let (cases, random) = (self.story.cases.clone(), &mut self.random);
        // Operators mostly look at the newest cases.
        let newest = self.story.all().await.len().max(1) as i64;
        let id = if random.random_bool(0.7) { newest } else { random.random_range(1..=newest) };
        let actions =
            [Action::Test, Action::Test, Action::Approve, Action::Approve, Action::Dismiss];
        let action = *actions.choose(random).unwrap();
        let order = Order { unconfirmed: random.random_bool(0.5), ..order() };
        match random.random_range(0..100) {
            0..2 => self.story.restart().await,
            2..8 | 62..66 => drop(cases.act(id, action, order).await),
            8..12 => {
                let preview = cases.preview(id, action, true).await;
                self.dialogs.extend(preview.map(|preview| (id, action, preview.seen)));
            }
            12..16 if let Some((id, action, seen)) = self.dialogs.pop() => {
                let version = self.story.cases.show(id).await.unwrap().case.version;
                let done = cases.act_as_seen(id, action, order, &seen).await;
                let is_stale = Some(version) > seen.version;
                assert!(!is_stale || done.is_err(), "seed {}: a stale order ran", self.seed);
                self.count(if is_stale { "stale orders" } else { "fresh orders" });
            }
            16..21 => drop(cases.hold(None, "n1", random.random_bool(0.2), order).await),
            21..26 => drop(cases.pause(random.random_bool(0.2), order).await),
            26..42 => {
                let call = *CALLS.choose(random).unwrap();
                let errors = [
                    down(),
                    crash(),
                    ActionError::Busy("429".into()),
                    ActionError::Refused("403".into()),
                ];
                // Only the first two may follow a report's effect.
                let error = errors[..if call == "send!" { 2 } else { 4 }].choose(random).unwrap();
                self.story.world().fail(call, random.random_range(1..4), error.clone());
            }
            // The new job may land on a cordoned host, as one does that tolerates the cordon.
            42..46 => {
                let mut hosts = HOSTS;
                hosts[1..].shuffle(random);
                self.jobs_submitted += 1;
                self.story.world().jobs.clear();
                self.story.world().run(&format!("job-{}", self.jobs_submitted), 0, &hosts[..6]);
            }
            46 => self.fleet.skip(&self.story, 2.0 * 86_400.0),
            66..70 => drop(cases.act(id, Action::Probe, order).await),
            70..100 => self.finish_probe().await,
            47..62 => self.story.world().stop_failing(),
            _ => {}
        }
    }

    /// A probe fails only on faulty hardware, and may miss that, or give nothing.
    async fn finish_probe(&mut self) {
        let Some((probe, _)) = self.story.world().probes.iter().find(|it| it.1).cloned() else {
            return;
        };
        match self.random.random_range(0..4) {
            0 => {}
            1.. if !self.is_faulty(&probe.host) => self.story.send(&probe, Outcome::Pass).await,
            1 => self.story.send(&probe, Outcome::Pass).await,
            _ => self.story.send(&probe, Outcome::Slow).await,
        }
        self.story.world().probes.iter_mut().for_each(|it| it.1 &= it.0.run != probe.run);
        self.count("probes");
    }

    fn is_faulty(&self, host: &str) -> bool {
        self.fleet.troubles.iter().any(|it| matches!(it, Trouble::Host(name, _) if name == host))
    }

    /// Ten seconds, and the checks that must hold after any.
    async fn round(&mut self) {
        let (status, before) = (self.story.cases.status(), self.story.changes().len());
        self.fleet.advance(&self.story);
        let world = &self.story.world;
        let crashed =
            std::future::poll_fn(|_| match std::mem::take(&mut world.lock().unwrap().crashed) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            });
        let has_crashed = tokio::select! {
            biased;
            () = crashed => true,
            () = self.story.cases.step() => false,
        };
        if has_crashed {
            self.story.restart().await;
            self.count("crashes");
        }
        let (seed, cases, changes) = (self.seed, self.story.all().await, self.story.changes());
        for change in changes[before..].iter().filter(|change| !change.starts_with("restore")) {
            let is_held = !status.holds.is_empty() && change.split(' ').any(|word| word == "n1");
            assert!(status.paused.is_none() && !is_held, "seed {seed}: {change} passed a guard");
            if let Some(host) = change.strip_prefix("report ") {
                self.check_report(host, &cases, changes.iter().filter(|it| *it == change).count());
            }
        }
        let listed = self.story.cases.list(&CaseFilter::default()).await.unwrap();
        for host in self.story.world().cordons.keys() {
            let is_shown = listed.iter().any(|case| case.host == *host && case.cordoned);
            assert!(is_shown, "seed {seed}: the cordon on {host} was forgotten");
        }
        let held =
            self.story.world().jobs.iter().find(|job| job.held).map(|job| job.key.id.clone());
        if let Some(job) = held {
            self.check_held_job(&job, &cases).await;
        }
    }

    /// Laggard is at work on freeing it, or an operator has taken that over, and now does it.
    async fn check_held_job(&self, job: &str, cases: &[Case]) {
        let moved_it =
            |case: &&Case| case.test.as_ref().is_some_and(|it| it.migration.job.id == job);
        let restores = |case: &Case| case.tasks.iter().any(|task| task.kind == TaskKind::Restore);
        if cases.iter().any(restores)
            || cases.iter().filter(moved_it).any(|it| it.state == State::Testing)
        {
            return;
        }
        let mut is_taken_over = false;
        for case in cases.iter().filter(moved_it) {
            let timeline = self.story.cases.show(case.id).await.unwrap().timeline;
            is_taken_over |=
                timeline.iter().any(|it| it.text.starts_with("Dismissed what was left"));
        }
        assert!(is_taken_over, "seed {}: job {job} was left held", self.seed);
        self.story.world().jobs.iter_mut().for_each(|job| job.held = false);
    }

    /// `count` is how often the provider has now acted on this host, under any request id.
    fn check_report(&mut self, host: &str, cases: &[Case], count: usize) {
        let (seed, ids) = (self.seed, self.story.world().reports.clone());
        let was_filed = |case: &&Case| {
            case.host == host && case.report.as_ref().is_some_and(|it| ids.contains(&it.request_id))
        };
        let (seen_to, awaited): (Vec<_>, Vec<_>) = (cases.iter().filter(was_filed))
            .partition(|case| !case.state.is_open() && !case.report.as_ref().unwrap().in_doubt);
        assert_eq!(
            (count, awaited.len()),
            (seen_to.len() + 1, 1),
            "seed {seed}: {host} was reported twice"
        );
        if awaited[0].report.as_ref().unwrap().approved_by.is_some() {
            return self.count("approved reports");
        }
        assert!(
            self.is_faulty(host),
            "seed {seed}: auto reported {host}, which is sound: {awaited:?}"
        );
        assert_eq!(count, 1, "seed {seed}: auto reported {host} again");
        self.count("automatic reports");
    }

    /// With all mended and every case seen to, nothing of Laggard's is left on a host or a job.
    async fn wind_down(&mut self) {
        (self.story.config.test, self.story.config.probe) = Default::default();
        self.story.restart().await;
        self.story.world().stop_failing();
        self.story.cases.pause(false, order()).await.unwrap();
        drop(self.story.cases.hold(None, "n1", false, order()).await);
        for _ in 0..3 {
            self.fleet.skip(&self.story, 700.0);
            for _ in 0..3 {
                self.round().await;
            }
            for case in self.story.all().await.iter().filter(|case| case.state.is_open()) {
                drop(self.story.cases.act(case.id, Action::Dismiss, order()).await);
            }
        }
        self.round().await;
        let world = self.story.world();
        assert_eq!(world.cordons, BTreeMap::new(), "seed {}", self.seed);
        assert_eq!(world.probes, [], "seed {}", self.seed);
        assert!(world.jobs.iter().all(|job| !job.held), "seed {}: a job is still held", self.seed);
    }
}

#[tokio::test]
async fn no_run_of_events_reports_twice_or_wrongly_or_leaves_anything_behind() {
    let seeds = std::env::var("FUZZ_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let mut counts = BTreeMap::<_, usize>::new();
    for seed in 0..seeds {
        let mut chaos = Chaos::new(seed).await;
        for _ in 0..ROUNDS {
            chaos.disturb().await;
            chaos.round().await;
        }
        chaos.wind_down().await;
        chaos.story.cases.close().await;
        chaos
            .counts
            .into_iter()
            .for_each(|(what, count)| *counts.entry(what).or_default() += count);
    }
    println!("{counts:?}");
    for what in [
        "automatic reports",
        "approved reports",
        "crashes",
        "stale orders",
        "fresh orders",
        "probes",
    ] {
        assert!(counts.get(what) >= Some(&2), "the runs have too few {what}: {counts:?}");
    }
}
