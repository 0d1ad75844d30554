//! The part of each migration that SQL cannot do. It runs in the transaction of its script.

use super::ledger::{save_identities, save_record};
use super::{record, records};
use crate::case::Case;
use crate::error::Error;
use crate::record::Record;
use crate::rules::Controls;
use serde_json::to_string as json;
use sqlx::{AnyConnection, Row};

/// Cases are read this many at a time.
const PAGE: i64 = 500;

pub(super) async fn to_version_2(tx: &mut AnyConnection) -> Result<(), Error> {
    let old: serde_json::Value =
        record(&sql!("SELECT record FROM controls").fetch_one(&mut *tx).await?)?;
    // An empty record marks a store that has never been used.
    if old != serde_json::json!({}) {
        let controls = Controls::from_version_1(old)?;
        sql!("UPDATE controls SET record = $1", json(&controls)?).execute(&mut *tx).await?;
    }
    let mut last = i64::MIN;
    loop {
        let page = sql!("SELECT record FROM cases WHERE id > $1 ORDER BY id LIMIT $2", last, PAGE);
        let cases: Vec<Case> = records(page.fetch_all(&mut *tx).await?)?;
        let Some(case) = cases.last() else { break };
        last = case.id;
        for case in cases {
            upgrade_case(tx, case).await?;
        }
    }
    sql!("DROP TABLE snapshots").execute(tx).await?;
    Ok(())
}

async fn upgrade_case(tx: &mut AnyConnection, case: Case) -> Result<(), Error> {
    let facts = sql!(
        "SELECT (SELECT COUNT(*) FROM events WHERE case_id = $1), needed_until_s FROM cases WHERE id = $1",
        case.id
    );
    let facts = facts.fetch_one(&mut *tx).await?;
    let record = Record::from_version_1(case, facts.try_get::<i64, _>(0)? as u64);
    let needed_until_s =
        if record.machine.owed().is_empty() { facts.try_get(1)? } else { f64::MAX };
    save_record(tx, &record, needed_until_s).await?;
    save_identities(tx, &record, None).await?;
    let snapshots = sql!(
        "INSERT INTO job_snapshots SELECT case_id, $2, field, body FROM snapshots WHERE case_id = $1",
        record.id,
        json(&record.slowness.job)?
    );
    snapshots.execute(tx).await?;
    Ok(())
}
