//! The append-only audit log.

use rulebound_core::{Result, names::Label, time};
use rulebound_plan::documents::Document;
use sqlx::AssertSqlSafe;

use crate::{Page, Store, Transaction, build_name_filter, join_labels, split_labels, to_store_error};

pub struct AuditEvent {
    pub actor: String,
    pub action: String,
    pub subject: String,
    pub datasources: Vec<Label>,
    pub detail: String,
}

impl AuditEvent {
    pub(super) fn for_document(document: &impl Document, actor: &str, action: &str, detail: String) -> Self {
        Self {
            actor: actor.into(),
            action: action.into(),
            subject: document.get_owner().to_string(),
            datasources: document.list_datasources(),
            detail,
        }
    }

    pub(super) async fn append(self, transaction: &mut Transaction) -> Result<()> {
        sqlx::query(
            "INSERT INTO audit_events (id, at, actor, action, subject, datasources, detail) VALUES ($1, $2, $3, $4, $5, $6, $7)",
        )
        .bind(uuid::Uuid::now_v7().simple().to_string())
        .bind(time::get_current_microseconds())
        .bind(self.actor)
        .bind(self.action)
        .bind(self.subject)
        .bind(join_labels(&self.datasources))
        .bind(self.detail)
        .execute(transaction)
        .await.map_err(to_store_error)?;
        Ok(())
    }
}

impl Store {
    pub async fn append_audit_event(&self, event: AuditEvent) -> Result<()> {
        let mut transaction = self.begin().await?;
        event.append(&mut transaction).await?;
        transaction.commit().await.map_err(to_store_error)
    }

    /// Returns each event with its time in microseconds, newest first, and the next page's token.
    pub async fn list_audit_events(
        &self,
        subject: Option<&Label>,
        page: &Page,
    ) -> Result<(Vec<(i64, AuditEvent)>, String)> {
        let sql = format!(
            "SELECT id, at, actor, action, subject, datasources, detail FROM audit_events \
             WHERE id < $1 AND {} ORDER BY id DESC LIMIT $2",
            build_name_filter("subject", subject),
        );
        let rows: Vec<(String, i64, String, String, String, String, String)> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(page.parse_audit_token()?)
            .bind(i64::from(page.size))
            .bind(subject.map_or("", |subject| subject))
            .fetch_all(&self.pool)
            .await
            .map_err(to_store_error)?;
        let next_page_token = page.build_next_token(&rows, |row| row.0.clone());
        let events = rows.into_iter().map(|(_, recorded_at, actor, action, subject, datasources, detail)| {
            (recorded_at, AuditEvent { actor, action, subject, datasources: split_labels(&datasources), detail })
        });
        Ok((events.collect(), next_page_token))
    }
}
