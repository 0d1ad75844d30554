//! Tells which machine a host is, and keeps each machine's findings.

use super::super::{Store, column, record};
use super::{id_list, ids};
use crate::error::Error;
use crate::hardware::Hardware;
use crate::history::{HostName, Update};
use laggard_history::Member;
use laggard_history::slow_gpus::{self, SlowGpu};
use serde::{Deserialize, Serialize};
use serde_json::to_string as json;
use sqlx::{AnyConnection, AssertSqlSafe, Row};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

/// The most machines that one turn looks up or judges.
const AT_ONCE: usize = 128;
/// For how long an analyzer trusts what it has looked up. That also bounds how much it keeps.
const TRUSTED_S: f64 = 3600.0;
/// The most names, and the most GPUs, that a machine is known by. The oldest name gives way.
const MAX_NAMES: usize = 32;
const MAX_GPUS: usize = 256;
/// The latest machines of one name or part that are looked at.
const MAX_CANDIDATES: i64 = 16;
/// The latest runs of a machine among which its GPUs' jobs are looked for.
const MAX_REVIEWED_RUNS: i64 = 128;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Machine {
    pub hardware: Hardware,
    /// The latest last.
    pub names: Vec<HostName>,
    /// Every GPU that it has had. Stints refer to them by place, so it only grows. The first is
    /// empty, and stands for ranks whose GPU is not known.
    pub gpus: Vec<String>,
}

/// A machine's part in a run, as `stints` has it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Stint {
    pub host: String,
    /// How much slower than its peers each GPU was, in hundredths of a percent, by its place.
    gpus: Vec<(usize, i32)>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_suspected: bool,
    /// Whether the run's GPUs differed too much for it to count towards a finding.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_noisy: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<String>,
}

impl Stint {
    const SCALE: f64 = 1e4;

    pub fn of(member: &Member, is_noisy: bool) -> Stint {
        Stint {
            host: member.host.clone(),
            gpus: member
                .standings()
                .map(|(gpu, slower)| (gpu, (slower * Self::SCALE).round() as i32))
                .collect(),
            was_suspected: member.was_suspected,
            is_noisy,
            findings: member.findings.clone(),
        }
    }

    pub fn standings(&self) -> impl Iterator<Item = (usize, f64)> {
        self.gpus.iter().map(|&(gpu, slower)| (gpu, f64::from(slower) / Self::SCALE))
    }
}

/// The hosts that this analyzer has looked up, by cluster and name.
#[derive(Default)]
pub(crate) struct Machines {
    known: HashMap<String, HashMap<String, Known>>,
    since_s: f64,
}

struct Known {
    /// As it was seen, which may be less than the store knows.
    hardware: Hardware,
    id: i64,
    gpus: Vec<String>,
}

impl Machines {
    pub fn expire(&mut self, now_s: f64) {
        if now_s - self.since_s > TRUSTED_S {
            *self = Machines { since_s: now_s, ..Machines::default() };
        }
    }

    fn find(&self, cluster: &str, host: &str) -> Option<&Known> {
        self.known.get(cluster)?.get(host)
    }

    pub(super) fn get(&self, cluster: &str, host: &str) -> Option<(i64, &[String])> {
        self.find(cluster, host).map(|known| (known.id, &known.gpus[..]))
    }
}

/// A name as `machine_parts` has it.
fn name_part(name: &HostName) -> Result<String, Error> {
    Ok(json(&[&name.cluster, &name.host])?)
}

/// The latest machines that have had this name or one of these parts, newest first.
pub(super) async fn candidates(
    connection: &mut AnyConnection,
    name: &HostName,
    hardware: &Hardware,
) -> Result<Vec<(i64, Machine)>, Error> {
    let parts = Vec::from_iter(hardware.parts().map(|part| column(part)).chain([name_part(name)?]));
    let places = Vec::from_iter((1..=parts.len()).map(|n| format!("${n}"))).join(", ");
    let select = sql!(AssertSqlSafe(format!(
        "SELECT record, id FROM machines WHERE id IN (SELECT machine FROM machine_parts WHERE part IN ({places}))
         ORDER BY seen_s DESC, id DESC LIMIT {MAX_CANDIDATES}"
    )));
    let rows = parts
        .into_iter()
        .fold(select, |select, part| select.bind(part))
        .fetch_all(connection)
        .await?;
    rows.iter().map(|row| Ok((row.try_get(1)?, record(row)?))).collect()
}

/// The candidate that has most of the host's GPUs or, if nothing tells them apart, last had its name.
pub(super) fn choose(
    candidates: &[(i64, Machine)],
    name: &HostName,
    hardware: &Hardware,
) -> Option<(i64, Machine)> {
    let fits = |(_, it): &&(i64, Machine)| {
        it.hardware.is(hardware).unwrap_or(it.names.last() == Some(name))
    };
    let merit = |(_, it): &&(i64, Machine)| {
        let shared = hardware.gpu_uuids.iter().filter(|uuid| it.hardware.gpu_uuids.contains(uuid));
        (shared.count(), it.hardware.is(hardware))
    };
    candidates.iter().filter(fits).rev().max_by_key(merit).cloned()
}

async fn meet(
    tx: &mut AnyConnection,
    name: HostName,
    hardware: &Hardware,
    seen_s: f64,
) -> Result<Known, Error> {
    let found = choose(&candidates(tx, &name, hardware).await?, &name, hardware);
    let new = || Machine { gpus: vec![String::new()], ..Machine::default() };
    let mut machine = found.as_ref().map_or_else(new, |(_, machine)| machine.clone());
    machine.hardware.update(hardware);
    let mut last_seen_s = seen_s;
    if let Some((id, _)) = &found {
        let select = sql!("SELECT seen_s FROM machines WHERE id = $1", id);
        last_seen_s = seen_s.max(select.fetch_one(&mut *tx).await?.try_get(0)?);
    }
    // A replica that takes over may tell of a time before the machine was renamed.
    if seen_s >= last_seen_s {
        machine.names.retain(|known| *known != name);
        machine.names.push(name);
    } else if !machine.names.contains(&name) {
        machine.names.insert(0, name);
    }
    machine.names.drain(..machine.names.len().saturating_sub(MAX_NAMES));
    for uuid in &hardware.gpu_uuids {
        if !machine.gpus.contains(uuid) && machine.gpus.len() < MAX_GPUS {
            machine.gpus.push(uuid.clone());
        }
    }
    let id = match found {
        Some((id, known)) if known == machine => id,
        found => save(tx, found.map(|(id, _)| id), &machine, last_seen_s).await?,
    };
    Ok(Known { hardware: hardware.clone(), id, gpus: machine.gpus })
}

async fn save(
    tx: &mut AnyConnection,
    id: Option<i64>,
    machine: &Machine,
    seen_s: f64,
) -> Result<i64, Error> {
    let name = machine.names.last().cloned().unwrap_or_default();
    let words = machine
        .names
        .iter()
        .map(|it| &it.host)
        .chain(&machine.gpus)
        .chain(machine.hardware.parts());
    let search =
        Vec::from_iter(BTreeSet::from_iter(words.map(|word| word.to_lowercase()))).join("\n");
    let write = match id {
        None => sql!(
            "INSERT INTO machines (cluster, host, seen_s, search, record, is_due, slow_gpus)
             VALUES ($1, $2, $3, $4, $5, 0, '[]') RETURNING id"
        ),
        Some(id) => sql!(
            "UPDATE machines SET cluster = $2, host = $3, seen_s = $4, search = $5, record = $6, is_due = 1
             WHERE id = $1 RETURNING id",
            id
        ),
    };
    let write = write.bind(column(&name.cluster)).bind(column(&name.host)).bind(seen_s);
    if let Some(id) = id {
        sql!("DELETE FROM machine_parts WHERE machine = $1", id).execute(&mut *tx).await?;
    }
    let id =
        write.bind(column(&search)).bind(json(machine)?).fetch_one(&mut *tx).await?.try_get(0)?;
    // In one statement: a new fleet has a dozen for each host, and each would wait for the store.
    let names = machine.names.iter().map(name_part).collect::<Result<Vec<_>, _>>()?;
    let parts = Vec::from_iter(machine.hardware.parts().chain(&names).map(|part| column(part)));
    let rows = Vec::from_iter((0..parts.len()).map(|n| format!("(${}, $1)", n + 2))).join(", ");
    let insert = format!("INSERT INTO machine_parts VALUES {rows} ON CONFLICT DO NOTHING");
    let insert =
        parts.into_iter().fold(sql!(AssertSqlSafe(insert), id), |sql, part| sql.bind(part));
    insert.execute(tx).await?;
    Ok(id)
}

/// Marks the machines whose findings a run's standings may have changed.
pub(super) async fn note_run(
    tx: &mut AnyConnection,
    members: &[&Member],
    end_s: f64,
) -> Result<(), Error> {
    let is_slow = |it: &&&Member| it.standings().any(|(_, slower)| slower > slow_gpus::MARGIN);
    let slow = id_list(members.iter().filter(is_slow).map(|it| it.machine));
    let update = format!(
        "UPDATE machines SET seen_s = CASE WHEN seen_s > $1 THEN seen_s ELSE $1 END,
         is_due = CASE WHEN slow_gpus <> '[]' OR id IN ({slow}) THEN 1 ELSE is_due END WHERE id IN ({})",
        id_list(members.iter().map(|it| it.machine))
    );
    sql!(AssertSqlSafe(update), end_s).persistent(false).execute(tx).await?;
    Ok(())
}

async fn judge(tx: &mut AnyConnection, id: i64) -> Result<Vec<SlowGpu>, Error> {
    let machine: Machine =
        record(&sql!("SELECT record FROM machines WHERE id = $1", id).fetch_one(&mut *tx).await?)?;
    let stints = sql!(
        "SELECT body, job_id, attempt FROM stints JOIN runs ON id = run WHERE machine = $1 ORDER BY run DESC LIMIT $2",
        id,
        MAX_REVIEWED_RUNS
    );
    let mut standings = BTreeMap::<usize, Vec<f64>>::new();
    let mut attempts = HashMap::<String, i64>::new();
    for row in stints.fetch_all(tx).await? {
        let (stint, attempt) = (record::<Stint>(&row)?, row.try_get(2)?);
        // The attempts of one job repeat whatever its own shape does to a rank, so they count once.
        if !(stint.gpus.is_empty() || stint.is_noisy)
            && attempts.insert(row.try_get(1)?, attempt).is_none_or(|later| later <= attempt)
        {
            stint
                .standings()
                .for_each(|(gpu, slower)| standings.entry(gpu).or_default().push(slower));
        }
    }
    let HostName { cluster, host } = machine.names.last().cloned().unwrap_or_default();
    let finding = |(gpu, standings): (usize, Vec<f64>)| {
        let is_there =
            |uuid: &&String| uuid.is_empty() || machine.hardware.gpu_uuids.contains(uuid);
        let found = slow_gpus::judge(machine.gpus.get(gpu).filter(is_there)?, &standings)?;
        Some(SlowGpu { machine: id, cluster: cluster.clone(), host: host.clone(), ..found })
    };
    Ok(standings.into_iter().filter_map(finding).collect())
}

impl Store {
    /// Looks up some of the updates' hosts that `machines` lacks. Says whether there were any.
    pub async fn meet(&self, updates: &[Update], machines: &mut Machines) -> Result<bool, Error> {
        let mut latest = BTreeMap::new();
        for Update { key, hardware, sightings, .. } in updates {
            let seen_s = sightings.last().map_or(0.0, |last| last.time_s);
            latest.extend(
                hardware.iter().map(|(host, hardware)| ((&key.cluster, host), (hardware, seen_s))),
            );
        }
        let named = HashSet::<(&String, &String)>::from_iter(latest.keys().copied());
        latest.retain(|(cluster, host), (seen, _)| {
            machines.find(cluster, host).is_none_or(|it| it.hardware != **seen)
        });
        if latest.is_empty() {
            return Ok(false);
        }
        let ((mut tx, _place), mut met) = (self.history_turn().await?, Vec::new());
        for ((cluster, host), (hardware, seen_s)) in
            Vec::from_iter(latest.into_iter().take(AT_ONCE))
        {
            let name = HostName { cluster: cluster.clone(), host: host.clone() };
            met.push((name.clone(), meet(&mut tx, name, hardware, seen_s).await?));
        }
        tx.commit().await?;
        // A machine that returns to a former name must be looked up again, to have it as its latest.
        let ids = HashSet::<i64>::from_iter(met.iter().map(|(_, known)| known.id));
        for (cluster, hosts) in &mut machines.known {
            hosts
                .retain(|host, known| !ids.contains(&known.id) || named.contains(&(cluster, host)));
        }
        for (HostName { cluster, host }, known) in met {
            machines.known.entry(cluster).or_default().insert(host, known);
        }
        Ok(true)
    }

    /// Judges some of the machines that are due. Says whether there were any.
    pub async fn review_machines(&self) -> Result<bool, Error> {
        let due = sql!("SELECT id FROM machines WHERE is_due = 1 LIMIT $1", AT_ONCE as i64);
        let due = ids(due.fetch_all(&self.pool).await?)?;
        if due.is_empty() {
            return Ok(false);
        }
        let (mut tx, _place) = self.history_turn().await?;
        for id in due {
            let found = json(&judge(&mut tx, id).await?)?;
            sql!("UPDATE machines SET slow_gpus = $1, is_due = 0 WHERE id = $2", found, id)
                .execute(&mut *tx)
                .await?;
        }
        tx.commit().await?;
        Ok(true)
    }
}
