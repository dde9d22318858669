//! Verifies the plan that a publication lists for a rule.

use std::{collections::HashMap, sync::Arc};

use rulebound_core::{Result, ensure};
use rulebound_plan::{
    documents::{Deployment, Evidence, Id, Publication, PublishedPlan, Status},
    signing::{TrustedKeys, Verified},
};
use rulebound_service::{Context, to_task_error};
use rulebound_store::DocumentSet;
use tokio::sync::Mutex;

use super::{VerifiedPlan, load_plan_documents, treat_missing_as_untrusted, verify_plan};

/// Counts the stored documents. The verified plans take about as much again.
const MAX_CACHE_BYTES: usize = 8 << 20;

type CacheEntry = (DocumentSet, Arc<VerifiedPlan>);

/// Reads every document on each dispatch, and verifies them again unless they are identical to cached ones.
#[derive(Default)]
pub struct Verifier {
    /// By publication and plan.
    cache: Mutex<HashMap<(Id, Id), Arc<CacheEntry>>>,
}

impl Verifier {
    pub async fn verify_published_plan(
        &self,
        context: &Arc<Context>,
        publication: &Verified<Publication>,
        entry: &PublishedPlan,
    ) -> Result<Arc<VerifiedPlan>> {
        let key = (publication.id, entry.plan);
        let cached = self.cache.lock().await.get(&key).cloned();
        if let Some((documents, plan)) = cached.as_deref()
            && context.store.load_documents(documents.list_ids().collect::<Vec<_>>()).await? == *documents
        {
            return Ok(plan.clone());
        }
        let (context, publication, entry) = (context.clone(), publication.document.clone(), entry.clone());
        let documents =
            load_plan_documents(&context.store, &context.trust, entry.plan, &[publication.revision, entry.evidence])
                .await;
        let verified = tokio::task::spawn_blocking(move || {
            documents.and_then(|documents| {
                verify_entry(&documents, &context.trust, &publication, &entry).map(|plan| (documents, Arc::new(plan)))
            })
        });
        let (documents, plan) = verified.await.map_err(to_task_error)?.map_err(treat_missing_as_untrusted)?;

        let mut cache = self.cache.lock().await;
        if cache.values().map(|cached| cached.0.count_bytes()).sum::<usize>() > MAX_CACHE_BYTES {
            cache.clear();
        }
        cache.insert(key, Arc::new((documents, plan.clone())));
        Ok(plan)
    }
}

fn verify_entry(
    documents: &DocumentSet,
    trust: &TrustedKeys,
    publication: &Publication,
    entry: &PublishedPlan,
) -> Result<VerifiedPlan> {
    let (plan, rule) = (verify_plan(documents, trust, entry.plan)?, &entry.rule);
    ensure!(
        documents.get_status(entry.plan) == Some(Status::Published),
        NotPublished,
        "the plan of rule `{rule}` is not published"
    );
    let deployment = documents.verify::<Deployment>(publication.revision, trust)?;
    let matches_publication = plan.deployment == publication.deployment
        && deployment.name == publication.deployment
        && (&plan.rule, plan.rule_version) == (rule, entry.rule_version)
        && deployment.rules.iter().any(|released| released.name == *rule && released.version == entry.rule_version)
        && plan
            .relations
            .iter()
            .map(|relation| &relation.binding)
            .eq(deployment.resolve_bindings(plan.get_contract())?);
    ensure!(
        matches_publication,
        AttestationMismatch,
        "the plan was not compiled for rule `{rule}` as `{}` binds it",
        publication.deployment
    );
    let evidence = documents.verify::<Evidence>(entry.evidence, trust)?;
    ensure!(evidence.plan == entry.plan, NotTested, "the evidence for rule `{rule}` is of another plan");
    Ok(plan)
}
