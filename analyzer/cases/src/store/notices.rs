//! The notices that have been sent, and those that wait.

use super::{Store, column};
use crate::error::Error;
use crate::notices::Notice;
use sqlx::Row;

impl Store {
    pub async fn claim_notices(
        &self,
        present: &[Notice],
        most: usize,
        (now_s, retry_at_s, forget_before_s): (f64, f64, f64),
    ) -> Result<Vec<Notice>, Error> {
        let (mut tx, _place) = self.history_turn().await?;
        // What is present comes first, so that it is not forgotten while no analyzer runs.
        for Notice { subject, line } in present {
            let upsert = sql!(
                "INSERT INTO notices VALUES ($1, $2, $2, $3) ON CONFLICT (subject) DO UPDATE SET seen_s = $2, line = $3",
                column(subject),
                now_s,
                column(line)
            );
            upsert.execute(&mut *tx).await?;
        }
        sql!("DELETE FROM notices WHERE seen_s < $1", forget_before_s).execute(&mut *tx).await?;
        let claim = sql!(
            "UPDATE notices SET due_s = $2 WHERE subject IN
             (SELECT subject FROM notices WHERE due_s <= $1 ORDER BY due_s, subject LIMIT $3) RETURNING subject, line",
            now_s,
            retry_at_s,
            most as i64
        );
        let mut due = Vec::new();
        for row in claim.fetch_all(&mut *tx).await? {
            due.push(Notice { subject: row.try_get(0)?, line: row.try_get(1)? });
        }
        tx.commit().await?;
        due.sort_by(|a, b| a.subject.cmp(&b.subject));
        Ok(due)
    }

    pub async fn notices_sent(&self, sent: &[Notice]) -> Result<(), Error> {
        let (mut tx, _place) = self.history_turn().await?;
        for notice in sent {
            sql!("UPDATE notices SET due_s = $1 WHERE subject = $2", f64::MAX, &notice.subject)
                .execute(&mut *tx)
                .await?;
        }
        Ok(tx.commit().await?)
    }
}
