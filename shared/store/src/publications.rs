//! Reading and replacing the publications of a deployment.

use rulebound_core::{Reason, Result, bail, ensure, names::Label};
use rulebound_plan::{
    documents::{Deployment, Id, Plan, Publication, Status},
    signing::{SignedDocument, SigningKey, TrustedKeys, Verified},
};
use sqlx::AssertSqlSafe;

use crate::{
    AuditEvent, Store, StoredDocument,
    documents::{DOCUMENT_COLUMNS, DocumentRow, upsert_document},
    lifecycle::transition_status,
    ownership::{self, TargetWrite},
    to_store_error,
};

impl Store {
    /// The highest-numbered publication of a deployment, which may be a revocation.
    pub async fn find_latest_publication(
        &self,
        deployment: &Label,
        trust: &TrustedKeys,
    ) -> Result<Option<Verified<Publication>>> {
        let sql = format!(
            "SELECT {DOCUMENT_COLUMNS} FROM documents d \
             WHERE d.id = (SELECT id FROM publications WHERE deployment = $1 ORDER BY number DESC LIMIT 1)"
        );
        let row: Option<DocumentRow> = sqlx::query_as(AssertSqlSafe(sql))
            .bind(&**deployment)
            .fetch_optional(&self.pool)
            .await
            .map_err(to_store_error)?;
        let Some(row) = row else { return Ok(None) };
        let publication = StoredDocument::try_from(row)?.verify::<Publication>(trust)?;
        ensure!(
            publication.deployment == *deployment,
            UntrustedDocument,
            "the publication stored under `{deployment}` belongs to another deployment"
        );
        Ok(Some(publication))
    }

    /// Fails with `NOT_PUBLISHED` if the deployment has no publication.
    pub async fn get_latest_publication(
        &self,
        deployment: &Label,
        trust: &TrustedKeys,
    ) -> Result<Verified<Publication>> {
        let build_unpublished_error =
            || Reason::NotPublished.with_message(format!("`{deployment}` has never been published"));
        self.find_latest_publication(deployment, trust).await?.ok_or_else(build_unpublished_error)
    }

    pub async fn find_publication(
        &self,
        deployment: &Label,
        number: u32,
        trust: &TrustedKeys,
    ) -> Result<Option<Publication>> {
        let query =
            sqlx::query_scalar::<_, String>("SELECT id FROM publications WHERE deployment = $1 AND number = $2");
        match query
            .bind(&**deployment)
            .bind(i64::from(number))
            .fetch_optional(&self.pool)
            .await
            .map_err(to_store_error)?
        {
            Some(id) => Ok(Some(self.load_document::<Publication>(id.parse()?, trust).await?.document)),
            None => Ok(None),
        }
    }

    /// Every revision of a deployment that has been published, and that is still signed by a trusted key.
    pub async fn list_published_revisions(&self, deployment: &Label, trust: &TrustedKeys) -> Result<Vec<Deployment>> {
        let mut transaction = self.begin().await?;
        let query = sqlx::query_scalar("SELECT id FROM publications WHERE deployment = $1").bind(&**deployment);
        let ids: Vec<String> = query.fetch_all(&mut *transaction).await.map_err(to_store_error)?;
        let ids: Vec<Id> = ids.iter().filter_map(|id| id.parse().ok()).collect();
        let publications = ownership::load_verified::<Publication>(&mut transaction, &ids, trust).await?;
        let revisions: Vec<Id> = publications.iter().map(|publication| publication.revision).collect();
        let revisions = ownership::load_verified(&mut transaction, &revisions, trust).await?;
        transaction.commit().await.map_err(to_store_error)?;
        Ok(revisions)
    }

    /// Replaces publication `current_number` of a deployment, and updates the status of every plan to match.
    /// Plans that it omits get `dropped_status`.
    pub async fn publish(
        &self,
        publication: &Publication,
        current_number: u32,
        dropped_status: Status,
        key: &SigningKey,
        trust: &TrustedKeys,
        caller: &str,
    ) -> Result<Id> {
        let (name, number) = (&publication.deployment, publication.number);
        let signed = SignedDocument::sign(publication, key, caller)?;
        let mut transaction = self.begin().await?;
        // A revocation must always be possible.
        if dropped_status != Status::Revoked {
            ownership::lock_publications(&mut transaction).await?;
            let plans: Vec<Id> = publication.plans.iter().map(|published| published.plan).collect();
            let plans = ownership::load_verified::<Plan>(&mut transaction, &plans, trust).await?;
            let writes: Vec<_> = plans.iter().filter_map(TargetWrite::from_plan).collect();
            ownership::check_targets(&mut transaction, name, &writes, trust).await?;
        }
        // Two replicas that read the same publication both claim the next number, even if one of them then skips ahead.
        for claimed_number in std::collections::BTreeSet::from([current_number.saturating_add(1), number]) {
            let claim = sqlx::query(
                "INSERT INTO publications (deployment, number, id) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            )
            .bind(&**name)
            .bind(i64::from(claimed_number))
            .bind(signed.id.to_string());
            let is_claimed = claim.execute(&mut *transaction).await.map_err(to_store_error)?.rows_affected() == 1;
            ensure!(
                is_claimed,
                Conflict,
                "`{name}` was published or revoked concurrently; check its status, then retry"
            );
        }
        upsert_document(&mut transaction, publication, &signed).await?;
        let build_event = |action: &str, detail: String| AuditEvent::for_document(publication, caller, action, detail);
        let action = if publication.plans.is_empty() { "revocation" } else { "publication" };
        build_event(action, format!("number {number}")).append(&mut transaction).await?;

        let active_plans: Vec<(String, String)> = sqlx::query_as(
            "SELECT id, status FROM documents WHERE kind = 'plan' AND owner = $1 AND status IN ('published', 'superseded')",
        )
        .bind(&**name)
        .fetch_all(&mut *transaction)
        .await.map_err(to_store_error)?;
        for (id, status) in active_plans {
            let Ok(id) = id.parse::<Id>() else { continue };
            let is_retained = publication.plans.iter().any(|published| published.plan == id);
            if !is_retained && (status == Status::Published.as_str() || publication.plans.is_empty()) {
                transition_status(&mut transaction, id, &[Status::Published, Status::Superseded], dropped_status)
                    .await?;
                build_event(&format!("plan_{dropped_status}"), id.to_string()).append(&mut transaction).await?;
            }
        }
        for plan in &publication.plans {
            // The no-op transition locks the row against a concurrent retirement.
            if !transition_status(&mut transaction, plan.rule_version, &[Status::Published], Status::Published).await? {
                bail!(NotPublished, "this version of rule `{}` is retired", plan.rule);
            }
            if transition_status(&mut transaction, plan.plan, &[Status::Tested, Status::Superseded], Status::Published)
                .await?
            {
                build_event("plan_published", plan.plan.to_string()).append(&mut transaction).await?;
            } else if !transition_status(&mut transaction, plan.plan, &[Status::Published], Status::Published).await? {
                bail!(NotTested, "the plan of rule `{}` is revoked or untested; apply the flow again", plan.rule);
            }
        }
        transaction.commit().await.map_err(to_store_error)?;
        Ok(signed.id)
    }
}
