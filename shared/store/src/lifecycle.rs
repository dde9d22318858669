//! Status transitions of plans and rule versions. Each is one transaction, together with its audit events.

use rulebound_core::{Result, names::Label};
use rulebound_plan::{
    documents::{Evidence, Id, RuleVersion, Status},
    signing::{SignedDocument, SigningKey, Verified},
};

use crate::{AuditEvent, Store, Transaction, documents::upsert_document, to_store_error};

impl Store {
    pub async fn record_compiled_plan(&self, deployment: Id, rule: &Label, plan: Id) -> Result<()> {
        sqlx::query(
            "INSERT INTO compiled_plans (deployment_id, rule, plan_id) VALUES ($1, $2, $3) \
             ON CONFLICT (deployment_id, rule) DO UPDATE SET plan_id = excluded.plan_id",
        )
        .bind(deployment.to_string())
        .bind(&**rule)
        .bind(plan.to_string())
        .execute(&self.pool)
        .await
        .map_err(to_store_error)?;
        Ok(())
    }

    pub async fn list_compiled_plans(&self, deployment: Id) -> Result<Vec<Id>> {
        self.select_ids("SELECT plan_id FROM compiled_plans WHERE deployment_id = $1", deployment).await
    }

    pub async fn find_evidence(&self, plan: Id) -> Result<Option<Id>> {
        Ok(self.select_ids("SELECT evidence_id FROM tested_plans WHERE plan_id = $1", plan).await?.pop())
    }

    async fn select_ids(&self, sql: &'static str, id: Id) -> Result<Vec<Id>> {
        let ids: Vec<String> =
            sqlx::query_scalar(sql).bind(id.to_string()).fetch_all(&self.pool).await.map_err(to_store_error)?;
        Ok(ids.iter().filter_map(|id| id.parse().ok()).collect())
    }

    pub async fn record_evidence(&self, evidence: &Evidence, key: &SigningKey, caller: &str) -> Result<Id> {
        let signed = SignedDocument::sign(evidence, key, caller)?;
        let mut transaction = self.begin().await?;
        upsert_document(&mut transaction, evidence, &signed).await?;
        sqlx::query(
            "INSERT INTO tested_plans (plan_id, evidence_id) VALUES ($1, $2) \
             ON CONFLICT (plan_id) DO UPDATE SET evidence_id = excluded.evidence_id",
        )
        .bind(evidence.plan.to_string())
        .bind(signed.id.to_string())
        .execute(&mut *transaction)
        .await
        .map_err(to_store_error)?;
        if transition_status(&mut transaction, evidence.plan, &[Status::Compiled, Status::Revoked], Status::Tested)
            .await?
        {
            AuditEvent::for_document(evidence, caller, "plan_tested", evidence.plan.to_string())
                .append(&mut transaction)
                .await?;
        }
        transaction.commit().await.map_err(to_store_error)?;
        Ok(signed.id)
    }

    pub async fn retire_rule_version(&self, version: &Verified<RuleVersion>, caller: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        if transition_status(&mut transaction, version.id, &[Status::Published], Status::Retired).await? {
            AuditEvent::for_document(&**version, caller, "rule_version_retired", version.id.to_string())
                .append(&mut transaction)
                .await?;
        }
        transaction.commit().await.map_err(to_store_error)
    }
}

/// Returns whether the document had one of the one or two statuses in `from`.
pub(super) async fn transition_status(
    transaction: &mut Transaction,
    id: Id,
    from: &[Status],
    to: Status,
) -> Result<bool> {
    let format_status = |status: Option<&Status>| status.map_or("", |status| status.as_str());
    let update = sqlx::query("UPDATE documents SET status = $1 WHERE id = $2 AND status IN ($3, $4)")
        .bind(to.as_str())
        .bind(id.to_string())
        .bind(format_status(from.first()))
        .bind(format_status(from.last()));
    Ok(update.execute(transaction).await.map_err(to_store_error)?.rows_affected() == 1)
}
