//! Finds runs, and opens one.

use super::super::{Store, column, records};
use super::{HOUR_S, cause_of, hosts, id_list, key_of, runs, unpack};
use crate::error::Error;
use crate::history::*;
use crate::record::Record;
use laggard_history::{LAST_VIEW, Life, LossCause};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row};

const MAX_RUNS: usize = 200;
/// The most spells of a run in a list, and the most hosts or cases that a search gives.
const MAX_SPELLS: usize = 16;
const MAX_MATCHES: usize = 50;
/// The most clusters that have counters, and the most running jobs that are said to be slower.
const MAX_CLUSTERS: i64 = 256;
const MAX_SLOWER: i64 = 256;

/// Runs with their lives, as [`run_of`] reads them. `ids` is SQL that chooses them. A move may
/// begin a minute after the last data that was stored of its job.
pub(super) fn select_runs(ids: &str) -> AssertSqlSafe<String> {
    AssertSqlSafe(format!(
        "SELECT body, id, cluster, job_id, attempt, COALESCE((SELECT MAX(case_id) FROM moves m WHERE m.job_id = r.job_id
           AND m.cluster = r.cluster AND m.attempt = r.attempt AND m.by_hand = 0
           AND m.started_s BETWEEN r.start_s AND r.end_s + 60), 0) AS moved_by
         FROM runs r JOIN lives ON run = id WHERE id IN ({ids}) ORDER BY end_s DESC, id DESC"
    ))
}

fn run_of(row: &AnyRow) -> Result<(Run, Life), Error> {
    let life: Life = unpack(row)?;
    let gravest = life.gravest().cloned().unwrap_or_default();
    let run = Run {
        run: row.try_get("id")?,
        key: key_of(row)?,
        start_s: life.start_s,
        end_s: life.end_s,
        host_count: life.host_count,
        gpu_count: life.gpu_count,
        verdict: gravest.verdict,
        summary: gravest.summary,
        step_time_s: life.step_s(),
        lost_gpu_hours: life.lost_gpu_s / HOUR_S,
        rerun: life.rerun.clone(),
        moved_by_case: Some(row.try_get("moved_by")?).filter(|&case| case > 0),
        spells: life.spells.clone(),
    };
    Ok((run, life))
}

/// Each with its latest spells in the range.
pub(super) fn listed(rows: Vec<AnyRow>, (since_s, until_s): TimeRange) -> Result<Vec<Run>, Error> {
    let brief = |row| {
        let (mut run, _) = run_of(row)?;
        run.spells.retain(|spell| spell.end_s >= since_s && spell.start_s <= until_s);
        run.spells.drain(..run.spells.len().saturating_sub(MAX_SPELLS));
        Ok(run)
    };
    rows.iter().map(brief).collect()
}

/// For `LIKE ... ESCAPE '!'`.
fn containing(text: &str) -> String {
    format!(
        "%{}%",
        column(&text.to_lowercase()).replace('!', "!!").replace('%', "!%").replace('_', "!_")
    )
}

async fn find_cases(
    connection: &mut AnyConnection,
    pattern: &str,
    until_s: f64,
) -> Result<Vec<crate::case::Case>, Error> {
    let select = sql!(
        "SELECT record FROM cases WHERE id IN (SELECT id FROM cases WHERE LOWER(host) LIKE $1 ESCAPE '!'
           UNION SELECT case_id FROM case_jobs WHERE LOWER(job_id) LIKE $1 ESCAPE '!'
           UNION SELECT case_id FROM parts WHERE LOWER(part) LIKE $1 ESCAPE '!') ORDER BY id DESC LIMIT $2",
        pattern,
        MAX_MATCHES as i64
    );
    let cases: Vec<Record> = records(select.fetch_all(connection).await?)?;
    Ok(cases.iter().filter(|case| case.opened_s <= until_s).map(Record::view).collect())
}

impl Store {
    pub async fn search(&self, (since_s, until_s): TimeRange, find: &str) -> Result<Found, Error> {
        let (connection, pattern) = (&mut *self.readers.acquire().await?, containing(find));
        let (mut found, mut had_host) = (Found::default(), "1 = 1".to_owned());
        if !find.is_empty() {
            let matching = "SELECT id FROM machines WHERE search LIKE $1 ESCAPE '!'";
            let select = sql!(
                hosts::select_machines(&format!(
                    "{matching} ORDER BY seen_s DESC, id LIMIT {}",
                    MAX_MATCHES + 1
                )),
                &pattern
            );
            found.hosts = hosts::found_hosts(select.fetch_all(&mut *connection).await?)?;
            // A few machines have few runs. Of many, the latest runs soon have one.
            had_host = if found.hosts.len() <= MAX_MATCHES {
                let machines = id_list(found.hosts.iter().filter_map(|host| host.machine));
                format!("id IN (SELECT run FROM stints WHERE machine IN ({machines}))")
            } else {
                format!(
                    "EXISTS (SELECT 1 FROM stints WHERE run = runs.id AND machine + 0 IN ({matching}))"
                )
            };
            found.hosts.truncate(MAX_MATCHES);
            found.cases = find_cases(connection, &pattern, until_s).await?;
        }
        let chosen = format!(
            "SELECT id FROM runs WHERE end_s >= $2 AND start_s <= $3 AND (search LIKE $1 ESCAPE '!' OR {had_host})
             ORDER BY end_s DESC LIMIT {}",
            MAX_RUNS + 1
        );
        let select = sql!(select_runs(&chosen), pattern, since_s, until_s).persistent(false);
        found.runs = listed(select.fetch_all(connection).await?, (since_s, until_s))?;
        found.more = found.runs.len() > MAX_RUNS;
        found.runs.truncate(MAX_RUNS);
        Ok(found)
    }

    pub async fn past_run(
        &self,
        query: &RunQuery,
        all_views: bool,
    ) -> Result<Option<(PastRun, Vec<KeptView>)>, Error> {
        let connection = &mut *self.readers.acquire().await?;
        let select = match (query.run, &query.id) {
            (Some(run), _) => sql!(select_runs("$1"), run),
            (None, Some(id)) => sql!(
                select_runs(
                    "SELECT MAX(id) FROM runs WHERE job_id = $1 AND cluster = $2 AND $3 IN (-1, attempt)"
                ),
                column(id),
                column(query.cluster.as_deref().unwrap_or("default")),
                query.attempt.map_or(-1, i64::from)
            ),
            (None, None) => {
                return Err(Error::Invalid("give a run's number, or a job's id".into()));
            }
        };
        let Some(row) = select.fetch_optional(&mut *connection).await? else { return Ok(None) };
        let (mut run, life) = run_of(&row)?;

        let kept = sql!("SELECT number FROM views WHERE run = $1 ORDER BY time_s", run.run);
        let mut numbers = super::ids(kept.fetch_all(&mut *connection).await?)?;
        // Views are the first thing to go when the history is too large.
        run.spells
            .iter_mut()
            .for_each(|spell| spell.view = spell.view.filter(|&it| numbers.contains(&it.into())));
        let with_view = run.spells.iter().filter(|spell| spell.view.is_some());
        let costliest = with_view.max_by(|a, b| a.lost_gpu_hours.total_cmp(&b.lost_gpu_hours));
        let wanted =
            i64::from(query.view.or(costliest.and_then(|spell| spell.view)).unwrap_or(LAST_VIEW));
        numbers.retain(|&number| all_views || number == wanted);
        numbers.sort_by_key(|&number| number != wanted);
        let mut views = Vec::new();
        for number in numbers {
            let select = sql!(
                "SELECT body, time_s FROM views WHERE run = $1 AND number = $2",
                run.run,
                number
            );
            if let Some(row) = select.fetch_optional(&mut *connection).await? {
                views.push(KeptView {
                    number: number as u32,
                    time_s: row.try_get(1)?,
                    view: unpack(&row)?,
                });
            }
        }

        let roster = runs::roster(connection, run.run).await?.unwrap_or_default();
        let life = WholeLife {
            steps: life.steps(),
            losses: life.loss_rates(),
            heat_map: roster.heat_map(),
        };
        let mut hosts = Vec::from_iter(roster.members.into_iter().map(|member| member.host));
        hosts.sort();
        hosts.dedup();
        Ok(Some((PastRun { run, life, hosts }, views)))
    }

    /// Runs that have had data since `running_s` count as running.
    pub async fn history_status(&self, running_s: f64) -> Result<HistoryStatus, Error> {
        let (connection, mut status) = (&mut *self.pool.acquire().await?, HistoryStatus::default());
        let clusters = sql!(
            "SELECT cluster, heard_s, host_count FROM clusters ORDER BY heard_s DESC LIMIT $1",
            MAX_CLUSTERS
        );
        for row in clusters.fetch_all(&mut *connection).await? {
            let (time_s, hosts): (f64, i64) = (row.try_get(1)?, row.try_get(2)?);
            let heard = status.last_heard.get_or_insert(LastHeard { time_s, host_count: 0 });
            heard.host_count += if heard.time_s == time_s { hosts as u64 } else { 0 };
            let causes = LossCause::ALL.iter().copied().map(Some).chain([None]);
            status.totals.insert(row.try_get(0)?, causes.map(|cause| (cause, 0.0)).collect());
        }
        for row in sql!("SELECT cluster, gpu_s, cause FROM loss_totals")
            .fetch_all(&mut *connection)
            .await?
        {
            if let Some(totals) = status.totals.get_mut(&row.try_get::<String, _>(0)?) {
                totals.insert(cause_of(&row)?, row.try_get(1)?);
            }
        }
        let slower = select_runs(
            "SELECT id FROM runs WHERE rerun IN ('slower', 'slower_or_more_work') AND end_s > $1 LIMIT $2",
        );
        for row in sql!(slower, running_s, MAX_SLOWER).fetch_all(connection).await? {
            let (run, _) = run_of(&row)?;
            status.slower.extend(run.rerun.map(|rerun| (run.key, rerun)));
        }
        Ok(status)
    }
}
