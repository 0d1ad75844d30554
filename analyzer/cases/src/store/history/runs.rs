//! Adds what is new to a run.

use super::super::{Store, column, record};
use super::machines::{self, Machines, Stint};
use super::{HOUR_S, WON_BACK, id_list, ids, key_of, moves, unpack};
use crate::error::Error;
use crate::history::{NewView, Update, pack};
use laggard_detect::result::JobKey;
use laggard_history::rerun::{self, EarlierRun, Pace, Rerun, RerunOutcome, SAME_WORK};
use laggard_history::{LAST_VIEW, Life, Loss, Roster, Survey, slow_gpus};
use serde_json::to_string as json;
use sqlx::{AnyConnection, AssertSqlSafe, Row};
use std::collections::{BTreeMap, HashSet};

/// The latest runs with a run's calls among which those of its work are looked for.
const MAX_CANDIDATES: i64 = 32;
const STINTS_AT_ONCE: usize = 256;

/// A run in a writer's hands.
struct Open<'a> {
    id: i64,
    key: &'a JobKey,
    life: Life,
}

impl Store {
    pub async fn save_runs(
        &self,
        updates: &[Update],
        machines: &Machines,
        window_s: f64,
    ) -> Result<(), Error> {
        let (mut tx, _place) = self.history_turn().await?;
        for update in updates {
            save(&mut tx, update, machines, window_s).await?;
        }
        Ok(tx.commit().await?)
    }

    pub async fn hear(&self, clusters: &BTreeMap<String, usize>, now_s: f64) -> Result<(), Error> {
        let (mut tx, _place) = self.history_turn().await?;
        for (cluster, &hosts) in clusters {
            let upsert = sql!(
                "INSERT INTO clusters VALUES ($1, $2, $3) ON CONFLICT (cluster) DO UPDATE SET heard_s = $2, host_count = $3",
                column(cluster),
                now_s,
                hosts as i64
            );
            upsert.execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }
}

async fn save(
    tx: &mut AnyConnection,
    update: &Update,
    machines: &Machines,
    window_s: f64,
) -> Result<(), Error> {
    let Some(first) = update.sightings.first() else { return Ok(()) };
    let mut run = Open::find(tx, &update.key, first.first_data_s, window_s).await?;
    let machine_of = |host: &str| machines.get(&update.key.cluster, host);
    let mut losses = Vec::from_iter(update.sightings.iter().flat_map(|seen| run.life.see(seen)));
    if let Some(moved) = moves::leading_to(tx, run.key, &run.life).await? {
        losses.extend(run.life.count_gain(moved));
    }
    run.add_losses(tx, &losses, |host| machine_of(host).map(|it| it.0)).await?;
    if let Some(survey) = &update.survey {
        run.add_survey(tx, survey, machine_of).await?;
    }
    if let Some(view) = &update.view {
        run.add_view(tx, view, window_s).await?;
    }
    run.close(tx).await
}

impl<'a> Open<'a> {
    /// As in the detector, a key that comes back after a window's silence is another run.
    async fn find(
        tx: &mut AnyConnection,
        key: &'a JobKey,
        first_data_s: f64,
        window_s: f64,
    ) -> Result<Open<'a>, Error> {
        let (cluster, job, attempt) =
            (column(&key.cluster), column(&key.id), i64::from(key.attempt));
        let known = sql!(
            "SELECT body, id FROM runs JOIN lives ON run = id
             WHERE job_id = $1 AND cluster = $2 AND attempt = $3 ORDER BY id DESC LIMIT 1",
            &job,
            &cluster,
            attempt
        );
        if let Some(row) = known.fetch_optional(&mut *tx).await? {
            let life: Life = unpack(&row)?;
            if first_data_s - life.end_s < window_s {
                return Ok(Open { id: row.try_get(1)?, key, life });
            }
        }
        let insert = sql!(
            "INSERT INTO runs (job_id, cluster, attempt, search, start_s, end_s, gpu_count, rerun, work, step_bytes, pace)
             VALUES ($1, $2, $3, $4, $5, $5, 0, '', '', 0, 'null') RETURNING id",
            &job,
            cluster,
            attempt,
            job.to_lowercase(),
            first_data_s
        );
        Ok(Open { id: insert.fetch_one(tx).await?.try_get(0)?, key, life: Life::new(first_data_s) })
    }

    /// The totals change in the same transaction as the life, which has the time that is counted.
    async fn add_losses(
        &self,
        tx: &mut AnyConnection,
        losses: &[Loss],
        machine_of: impl Fn(&str) -> Option<i64>,
    ) -> Result<(), Error> {
        let (mut hours, mut totals) = (BTreeMap::new(), BTreeMap::<_, f64>::new());
        for loss in losses {
            let cause = loss.cause.map_or(WON_BACK, |cause| cause.name());
            let machine = loss.host.as_deref().and_then(&machine_of).unwrap_or(0);
            *totals.entry(cause).or_default() += loss.gpu_s;
            for hour in (loss.start_s / HOUR_S).floor() as i64..(loss.end_s / HOUR_S).ceil() as i64
            {
                let start_s = loss.start_s.max(hour as f64 * HOUR_S);
                let end_s = loss.end_s.min((hour + 1) as f64 * HOUR_S);
                let sum = hours.entry((hour, cause, machine)).or_insert((start_s, end_s, 0.0));
                *sum = (
                    sum.0,
                    end_s,
                    sum.2 + loss.gpu_s * (end_s - start_s) / (loss.end_s - loss.start_s),
                );
            }
        }
        let cluster = &column(&self.key.cluster);
        for ((hour, cause, machine), (start_s, end_s, gpu_s)) in hours {
            let add = sql!(
                "INSERT INTO losses VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
                 ON CONFLICT (run, hour, cause, machine) DO UPDATE SET end_s = $7, gpu_s = losses.gpu_s + $8",
                self.id, hour, cause, machine, cluster, start_s, end_s, gpu_s
            );
            add.execute(&mut *tx).await?;
        }
        for (cause, gpu_s) in totals {
            let add = sql!(
                "INSERT INTO loss_totals VALUES ($1, $2, $3)
                 ON CONFLICT (cluster, cause) DO UPDATE SET gpu_s = loss_totals.gpu_s + $3",
                cluster,
                cause,
                gpu_s
            );
            add.execute(&mut *tx).await?;
        }
        Ok(())
    }

    async fn add_survey<'m>(
        &self,
        tx: &mut AnyConnection,
        survey: &Survey,
        machine_of: impl Fn(&str) -> Option<(i64, &'m [String])>,
    ) -> Result<(), Error> {
        let mut roster =
            roster(tx, self.id).await?.unwrap_or_else(|| Roster::new(self.life.start_s));
        roster.take(survey, machine_of);
        let upsert = sql!(
            "INSERT INTO run_rosters VALUES ($1, $2) ON CONFLICT (run) DO UPDATE SET body = excluded.body",
            self.id,
            pack(&roster)?
        );
        upsert.execute(&mut *tx).await?;
        let standings = roster.members.iter().flat_map(|member| member.standings());
        let is_noisy = !slow_gpus::counts(standings.map(|(_, slower)| slower));
        // Hosts that have no GPU and share a physical host are one machine.
        let mut members = Vec::from_iter(&roster.members);
        members.sort_by_key(|member| (member.machine, !member.was_suspected));
        members.dedup_by_key(|member| member.machine);
        for members in members.chunks(STINTS_AT_ONCE) {
            let rows = (1..=members.len()).map(|n| format!("($1, ${}, ${})", 2 * n, 2 * n + 1));
            let upsert = format!(
                "INSERT INTO stints VALUES {} ON CONFLICT (run, machine) DO UPDATE SET body = excluded.body",
                Vec::from_iter(rows).join(", ")
            );
            let mut upsert = sql!(AssertSqlSafe(upsert), self.id);
            for member in members {
                upsert = upsert.bind(member.machine).bind(json(&Stint::of(member, is_noisy))?);
            }
            upsert.execute(&mut *tx).await?;
            machines::note_run(tx, members, self.life.end_s).await?;
        }
        Ok(())
    }

    async fn add_view(
        &mut self,
        tx: &mut AnyConnection,
        view: &NewView,
        window_s: f64,
    ) -> Result<(), Error> {
        let incident = view
            .of_incident
            .and_then(|verdict| self.life.number_view(verdict, view.time_s, window_s));
        for number in incident.into_iter().chain(view.is_last.then_some(LAST_VIEW)) {
            let upsert = sql!(
                "INSERT INTO views VALUES ($1, $2, $3, $4, $5) ON CONFLICT (run, number)
                 DO UPDATE SET time_s = $3, size = $4, body = $5 WHERE views.time_s <= $3",
                self.id,
                i64::from(number),
                view.time_s,
                view.body.len() as f64,
                &view.body
            );
            upsert.execute(&mut *tx).await?;
        }
        Ok(())
    }

    /// Runs that were surely slower are left out, so that a slowdown does not become normal. What may
    /// be a larger batch does become so.
    async fn compare(&self, tx: &mut AnyConnection, pace: &Pace) -> Result<Option<Rerun>, Error> {
        let bytes = pace.step_bytes.unwrap_or(0.0);
        let select = sql!(
            "SELECT pace, id, cluster, job_id, attempt, start_s FROM runs
             WHERE work = $1 AND id < $2 AND cluster = $3 AND rerun <> 'slower' AND step_bytes BETWEEN $4 AND $5
             ORDER BY id DESC LIMIT $6",
            column(&pace.work),
            self.id,
            column(&self.key.cluster),
            bytes * (1.0 - SAME_WORK),
            bytes * (1.0 + SAME_WORK),
            MAX_CANDIDATES
        );
        let mut candidates = Vec::new();
        for row in select.fetch_all(&mut *tx).await? {
            let pace: Pace = record(&row)?;
            let (run, key, start_s) = (row.try_get("id")?, key_of(&row)?, row.try_get("start_s")?);
            candidates.push((EarlierRun { run, key, start_s, step_time_s: pace.step_s }, pace));
        }
        let found = rerun::compare(pace, &candidates);
        let Some(slower) = found.clone().filter(|it| it.outcome != RerunOutcome::Alike) else {
            return Ok(found);
        };
        let earlier = id_list(slower.earlier.iter().map(|it| it.run));
        let known = sql!(AssertSqlSafe(format!(
            "SELECT DISTINCT machine FROM stints WHERE run IN ({earlier})"
        )));
        let known =
            HashSet::<i64>::from_iter(ids(known.persistent(false).fetch_all(&mut *tx).await?)?);
        let members = roster(tx, self.id).await?.unwrap_or_default().members.into_iter();
        Ok(Some(slower.with_new_hosts(
            members.filter(|it| !known.contains(&it.machine)).map(|it| it.host).collect(),
        )))
    }

    async fn close(mut self, tx: &mut AnyConnection) -> Result<(), Error> {
        let pace = self.life.pace();
        self.life.rerun = match &pace {
            Some(pace) => self.compare(tx, pace).await?,
            None => None,
        };
        let outcome = self.life.rerun.as_ref().map_or("", |it| it.outcome.name());
        let update = sql!(
            "UPDATE runs SET end_s = $2, gpu_count = $3, rerun = $4, work = $5, step_bytes = $6, pace = $7 WHERE id = $1",
            self.id,
            self.life.end_s,
            self.life.gpu_count as f64,
            outcome,
            column(pace.as_ref().map_or("", |pace| &pace.work)),
            pace.as_ref().and_then(|pace| pace.step_bytes).unwrap_or(0.0),
            json(&pace)?
        );
        update.execute(&mut *tx).await?;
        let upsert = sql!(
            "INSERT INTO lives VALUES ($1, $2) ON CONFLICT (run) DO UPDATE SET body = excluded.body",
            self.id,
            pack(&self.life)?
        );
        upsert.execute(tx).await?;
        Ok(())
    }
}

pub(super) async fn roster(
    connection: &mut AnyConnection,
    run: i64,
) -> Result<Option<Roster>, Error> {
    let row =
        sql!("SELECT body FROM run_rosters WHERE run = $1", run).fetch_optional(connection).await?;
    row.as_ref().map(unpack).transpose()
}
