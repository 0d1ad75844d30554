//! Adds up what was lost in some time.

use super::super::{Store, column};
use super::read::{listed, select_runs};
use super::{HOUR_S, WON_BACK, cause_of, id_list, key_of};
use crate::error::Error;
use crate::history::{CostlyJob, LossReport, Lost, Offender, Period, TimeRange};
use laggard_history::LossCause;
use laggard_history::slow_gpus::SlowGpu;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row};
use std::collections::BTreeMap;

const MAX_LISTED: usize = 50;
const MAX_PERIODS: i64 = 100;
/// A period has one of these numbers of hours, or as many as it takes.
const PERIOD_HOURS: [i64; 7] = [1, 2, 3, 6, 12, 24, 168];

/// The seconds of a row that lie between `$1` and `$2`.
const SECONDS_WITHIN: &str = "((CASE WHEN end_s < $2 THEN end_s ELSE $2 END) - (CASE WHEN start_s > $1 THEN start_s ELSE $1 END))";
/// Rows of the cluster `$3`, or of any, that overlap that time.
const OVERLAPS: &str = "end_s > $1 AND start_s < $2 AND $3 IN ('', cluster)";

struct Sums<'a> {
    connection: &'a mut AnyConnection,
    range: TimeRange,
    cluster: String,
}

fn nothing_lost() -> Lost {
    LossCause::ALL.iter().map(|&cause| (cause, 0.0)).collect()
}

fn hour_at(time_s: f64) -> i64 {
    (time_s / HOUR_S).floor() as i64
}

impl Sums<'_> {
    async fn select(&mut self, text: AssertSqlSafe<String>) -> Result<Vec<AnyRow>, Error> {
        let select = sql!(text, self.range.0, self.range.1, &self.cluster).persistent(false);
        Ok(select.fetch_all(&mut *self.connection).await?)
    }

    /// `columns`, with the GPU-hours as `hours`, of the losses in the range for which `rest` holds.
    fn losses(&self, columns: &str, rest: &str) -> String {
        format!(
            "SELECT {columns}, SUM(gpu_s * {SECONDS_WITHIN} / (end_s - start_s)) / {HOUR_S} AS hours FROM losses
             WHERE hour BETWEEN {} AND {} AND {OVERLAPS} AND end_s > start_s {rest}",
            hour_at(self.range.0),
            hour_at(self.range.1)
        )
    }

    async fn totals(&mut self, report: &mut LossReport) -> Result<(), Error> {
        let (first, last) = (hour_at(self.range.0), hour_at(self.range.1));
        // The first period may begin before the range does.
        let needed = (last - first) / (MAX_PERIODS - 1) + 1;
        let hours = PERIOD_HOURS.into_iter().find(|&hours| hours >= needed).unwrap_or(needed);
        let period = |number: i64| Period {
            start_s: ((number * hours) as f64 * HOUR_S).max(self.range.0),
            end_s: (((number + 1) * hours) as f64 * HOUR_S).min(self.range.1),
            lost_gpu_hours: nothing_lost(),
        };
        let numbers = first.div_euclid(hours)..=last.div_euclid(hours);
        let mut periods = BTreeMap::from_iter(numbers.map(|number| (number, period(number))));
        for row in
            self.select(AssertSqlSafe(self.losses("hour, cause", "GROUP BY hour, cause"))).await?
        {
            let gpu_hours: f64 = row.try_get("hours")?;
            let Some(cause) = cause_of(&row)? else {
                report.won_back_gpu_hours += gpu_hours;
                continue;
            };
            let period = periods.get_mut(&row.try_get::<i64, _>("hour")?.div_euclid(hours));
            for lost in period
                .map(|it| &mut it.lost_gpu_hours)
                .into_iter()
                .chain([&mut report.lost_gpu_hours])
            {
                *lost.entry(cause).or_default() += gpu_hours;
            }
        }
        report.total_lost_gpu_hours = report.lost_gpu_hours.values().sum();
        report.periods = periods.into_values().filter(|it| it.end_s > it.start_s).collect();
        let rest = format!(
            "SELECT COALESCE(SUM(gpu_count * {SECONDS_WITHIN}), 0.0),
             (SELECT COUNT(*) FROM moves WHERE started_s BETWEEN $1 AND $2 AND $3 IN ('', cluster))
             FROM runs WHERE {OVERLAPS}"
        );
        for row in self.select(AssertSqlSafe(rest)).await? {
            (report.gpu_hours, report.moves) =
                (row.try_get::<f64, _>(0)? / HOUR_S, row.try_get::<i64, _>(1)? as u64);
        }
        Ok(())
    }

    async fn jobs(&mut self) -> Result<Vec<CostlyJob>, Error> {
        let worst = self.losses(
            "run",
            &format!(
                "AND cause <> '{WON_BACK}' GROUP BY run ORDER BY hours DESC, run LIMIT {MAX_LISTED}"
            ),
        );
        let worst = format!(
            "SELECT run, hours, cluster, job_id, attempt FROM ({worst}) worst JOIN runs ON id = run ORDER BY hours DESC, run"
        );
        let mut jobs = Vec::new();
        for row in self.select(AssertSqlSafe(worst)).await? {
            let (run, total_lost_gpu_hours) = (row.try_get("run")?, row.try_get("hours")?);
            jobs.push(CostlyJob {
                run,
                key: key_of(&row)?,
                lost_gpu_hours: nothing_lost(),
                total_lost_gpu_hours,
            });
        }
        let these =
            format!("AND run IN ({}) GROUP BY run, cause", id_list(jobs.iter().map(|job| job.run)));
        for row in self.select(AssertSqlSafe(self.losses("run, cause", &these))).await? {
            let run: i64 = row.try_get("run")?;
            if let Some((job, cause)) =
                jobs.iter_mut().find(|job| job.run == run).zip(cause_of(&row)?)
            {
                job.lost_gpu_hours.insert(cause, row.try_get("hours")?);
            }
        }
        Ok(jobs)
    }

    async fn hosts(&mut self) -> Result<Vec<Offender>, Error> {
        let charged =
            self.losses("machine, COUNT(DISTINCT run) AS jobs", "AND machine > 0 GROUP BY machine");
        let worst = format!(
            "SELECT machine, cluster, host, jobs, hours FROM ({charged}) charged JOIN machines ON id = machine
             ORDER BY jobs DESC, hours DESC, machine LIMIT {MAX_LISTED}"
        );
        let offender = |row: &AnyRow| {
            Ok(Offender {
                machine: row.try_get(0)?,
                cluster: row.try_get(1)?,
                host: row.try_get(2)?,
                jobs: row.try_get::<i64, _>(3)? as u64,
                lost_gpu_hours: row.try_get(4)?,
            })
        };
        self.select(AssertSqlSafe(worst)).await?.iter().map(offender).collect()
    }

    async fn slow_gpus(&mut self) -> Result<Vec<SlowGpu>, Error> {
        let select = sql!(
            "SELECT slow_gpus FROM machines WHERE slow_gpus <> '[]' AND seen_s >= $1 AND $2 IN ('', cluster)",
            self.range.0,
            &self.cluster
        );
        let mut gpus =
            super::super::records::<Vec<SlowGpu>>(select.fetch_all(&mut *self.connection).await?)?
                .concat();
        gpus.sort_by(|a, b| b.slower.total_cmp(&a.slower));
        gpus.truncate(MAX_LISTED);
        Ok(gpus)
    }
}

impl Store {
    /// An empty `cluster` stands for all.
    pub async fn loss_report(&self, range: TimeRange, cluster: &str) -> Result<LossReport, Error> {
        let connection = &mut *self.readers.acquire().await?;
        let mut sums = Sums { connection, range, cluster: column(cluster) };
        let slower = format!(
            "SELECT id FROM runs WHERE rerun IN ('slower', 'slower_or_more_work') AND {OVERLAPS}
             ORDER BY end_s DESC LIMIT {MAX_LISTED}"
        );
        let mut report = LossReport {
            since_s: range.0,
            until_s: range.1,
            lost_gpu_hours: nothing_lost(),
            jobs: sums.jobs().await?,
            hosts: sums.hosts().await?,
            slow_gpus: sums.slow_gpus().await?,
            slower_runs: listed(sums.select(select_runs(&slower)).await?, range)?,
            ..LossReport::default()
        };
        sums.totals(&mut report).await?;
        Ok(report)
    }
}
