//! Records dispatches that start no run: in the audit log, the run history, the metrics and the datasources.

use std::time::Duration;

use rulebound_connectors::state::StateSchema;
use rulebound_core::{
    Error, Reason, Result,
    names::{Label, format_names},
    time,
};
use rulebound_plan::{documents::Publication, signing::Verified};
use rulebound_store::{AuditEvent, RunRecord};
use tokio::time::timeout;
use uuid::Uuid;

use super::{dispatch::Dispatch, target_claims::release_targets};
use crate::runner::Runner;

/// For recording a revocation in one datasource. After it, the dispatch is refused regardless.
const REVOCATION_TIMEOUT: Duration = Duration::from_secs(2);

impl Runner {
    pub(super) async fn audit_if_refusal(&self, actor: &str, deployment: &Label, datasources: &[Label], error: &Error) {
        if !error.reason.is_refusal() {
            return;
        }
        self.metrics.record_refusal(error.reason);
        let event = AuditEvent {
            actor: actor.into(),
            action: "dispatch_refused".into(),
            subject: deployment.to_string(),
            datasources: datasources.to_vec(),
            detail: format!("{}: {error}", error.reason.name()),
        };
        if let Err(error) = self.context.store.append_audit_event(event).await {
            tracing::error!(%deployment, %error, "a refusal could not be audited");
        }
    }

    /// Stores the dispatch as a failed run, so that it shows in the history and the metrics.
    pub(super) async fn record_failed_dispatch(&self, dispatch: &Dispatch<'_>, error: &Error) {
        // The rule does not exist, the caller may not use it, or another replica will serve the retry.
        if matches!(error.reason, Reason::NotFound | Reason::PermissionDenied | Reason::ServiceUnavailable) {
            return;
        }
        let Dispatch { publication, rule, .. } = dispatch;
        let mut run = dispatch.build_run(Uuid::now_v7(), time::get_current_microseconds());
        run.fail(error);
        self.metrics.record_run_end(&run);
        let record = RunRecord {
            // Unique, so that this record does not affect a repeat of the request id.
            request_key: run.id.clone(),
            run,
            datasources: publication.datasources.clone(),
            arguments_hash: String::new(),
            heartbeat_age: Duration::ZERO,
        };
        if error.reason == Reason::StoreUnavailable || self.context.store.insert_run(&record).await.is_err() {
            tracing::error!(deployment = %publication.deployment, %rule, "a failed dispatch could not be stored");
        }
    }

    /// Builds the error for a rule that has no plan in `publication`. It first records the publication in the
    /// datasources, so that restoring an older store cannot undo a revocation.
    pub(super) async fn refuse_unpublished_rule(&self, publication: &Verified<Publication>, rule: &Label) -> Error {
        let deployment = &publication.deployment;
        for datasource in &publication.datasources {
            if !matches!(timeout(REVOCATION_TIMEOUT, self.record_revocation(publication, datasource)).await, Ok(Ok(())))
            {
                tracing::warn!(%deployment, %datasource, "the datasource could not record the publication's number");
            }
        }
        let rules = self.load_published_revision(publication).await.map(|revision| revision.rules).unwrap_or_default();
        if rules.iter().all(|released| released.name != *rule) {
            let names = format_names(rules.iter().map(|released| &released.name));
            Reason::NotFound.with_message(format!("`{deployment}` has no rule `{rule}`; it has {names}"))
        } else if publication.plans.is_empty() {
            Reason::NotPublished.with_message(format!("`{deployment}` is revoked; apply and publish it again"))
        } else {
            Reason::NotPublished.with_message(format!("the version of rule `{rule}` is retired"))
        }
    }

    async fn record_revocation(&self, publication: &Verified<Publication>, datasource: &Label) -> Result<()> {
        let datasource = self.datasources.get(datasource)?;
        let mut session = datasource.open_session().await?;
        StateSchema(&datasource).record_publication_if_possible(&mut session, &self.context.store, publication).await?;
        if publication.plans.is_empty() {
            release_targets(&self.context, (&datasource, &mut session), publication).await?;
        }
        session.release().await;
        Ok(())
    }
}
