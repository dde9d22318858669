//! Read-only operations on the store.

use std::collections::BTreeMap;

use rulebound_compiler_core::tools::PlanBundle;
use rulebound_core::{Reason, Result, ensure, names::Label};
use rulebound_plan::{
    documents::{Deployment, Document, Evidence, Id, Kind, Plan, Publication, Release, RuleVersion, Snapshot, Trial},
    signing::TrustedKeys,
};
use rulebound_service::{Context, auth::Caller};
use rulebound_sql as sql;
use rulebound_store::{AuditEvent, Page, StoredDocument};

use super::{CompilerService, PlanSummary, PublicationSummary, run_blocking};

/// The last applied revision of a deployment.
pub struct AppliedRevision {
    pub id: Id,
    /// In dependency order.
    pub plans: Vec<PlanSummary>,
    /// Whether each rule has a plan.
    pub is_compiled: bool,
}

/// The published and the last applied plan of one rule.
#[derive(Default)]
pub struct PlanPair {
    pub published: Option<PlanBundle>,
    pub applied: Option<PlanBundle>,
}

pub struct DocumentEntry {
    pub stored: StoredDocument,
    /// `None` if verification failed.
    pub metadata: Option<VerifiedMetadata>,
}

pub struct VerifiedMetadata {
    pub signed_by: String,
    /// Microseconds since the Unix epoch.
    pub signed_at: i64,
    datasources: Vec<Label>,
}

impl CompilerService {
    /// Omits a publication whose datasources the caller cannot access.
    pub(crate) async fn get_deployment(
        &self,
        caller: &Caller,
        name: &Label,
    ) -> Result<(AppliedRevision, Option<PublicationSummary>)> {
        let applied = self.load_applied_revision(caller, name).await?;
        let current = self.context.store.find_latest_publication(name, &self.context.trust).await?;
        let publication = match current.filter(|current| caller.can_access_datasources(&current.datasources)) {
            Some(current) => Some(self.summarize_publication(current.id, &current).await?),
            None => None,
        };
        Ok((applied, publication))
    }

    /// Returns the current publication's number, and the plans to compare for each rule.
    pub(crate) async fn load_plan_pairs(
        &self,
        caller: &Caller,
        name: &Label,
    ) -> Result<(Option<u32>, BTreeMap<Label, PlanPair>)> {
        let applied = self.load_applied_revision(caller, name).await?;
        let current = self.context.store.find_latest_publication(name, &self.context.trust).await?;
        // Omitting an inaccessible publication would report every rule as added.
        current.iter().try_for_each(|current| caller.require_datasources(&current.datasources))?;
        ensure!(applied.is_compiled, NotTested, "the last apply of `{name}` did not finish; apply it again");
        let mut pairs: BTreeMap<Label, PlanPair> = BTreeMap::new();
        for entry in current.iter().flat_map(|current| &current.plans) {
            pairs.entry(entry.rule.clone()).or_default().published =
                Some(self.load_plan_bundle(caller, entry.plan).await?);
        }
        for plan in applied.plans {
            pairs.entry(plan.rule).or_default().applied = Some(self.load_plan_bundle(caller, plan.id).await?);
        }
        Ok((current.map(|current| current.number), pairs))
    }

    async fn load_applied_revision(&self, caller: &Caller, name: &Label) -> Result<AppliedRevision> {
        let Context { store, trust, .. } = &*self.context;
        let build_error = || Reason::NotFound.with_message(format!("no deployment `{name}` has been applied"));
        let revision = store.find_latest_revision(name, trust).await?.ok_or_else(build_error)?;
        caller.require_datasources(&revision.list_datasources())?;
        let ids = store.list_compiled_plans(revision.id).await?;
        let documents = store.load_documents(ids.iter().copied()).await?;
        let plans = ids.into_iter().map(|id| {
            let Plan { rule, rule_version, backend, .. } = documents.verify::<Plan>(id, trust)?.document;
            Ok(PlanSummary { rule, id, rule_version, status: documents.get_status(id), backend: Some(backend) })
        });
        let mut plans = plans.collect::<Result<Vec<_>>>()?;
        plans.sort_by_cached_key(|plan| revision.rules.iter().position(|rule| rule.name == plan.rule));
        let is_compiled = revision.rules.iter().all(|rule| plans.iter().any(|plan| plan.rule == rule.name));
        Ok(AppliedRevision { id: revision.id, plans, is_compiled })
    }

    pub(super) async fn summarize_publication(&self, id: Id, publication: &Publication) -> Result<PublicationSummary> {
        let documents = self.context.store.load_documents(publication.plans.iter().map(|entry| entry.plan)).await?;
        let plans = publication.plans.iter().map(|entry| PlanSummary {
            rule: entry.rule.clone(),
            id: entry.plan,
            rule_version: entry.rule_version,
            status: documents.get_status(entry.plan),
            backend: documents.verify::<Plan>(entry.plan, &self.context.trust).ok().map(|plan| plan.backend),
        });
        Ok(PublicationSummary {
            id,
            deployment: publication.deployment.clone(),
            number: publication.number,
            plans: plans.collect(),
        })
    }

    pub(crate) async fn load_plan_bundle(&self, caller: &Caller, id: Id) -> Result<PlanBundle> {
        let Context { store, trust, .. } = &*self.context;
        let plan_document = store.load_documents([id]).await?;
        let plan = plan_document.verify::<Plan>(id, trust)?;
        caller.require_datasources(&plan.list_datasources())?;
        let snapshot_ids: Vec<Id> = plan.relations.iter().map(|relation| relation.snapshot).collect();
        let attested = store.load_documents(snapshot_ids.iter().copied().chain([plan.rule_version])).await?;
        let snapshots = snapshot_ids.iter().map(|id| Ok(attested.verify::<Snapshot>(*id, trust)?.document));
        let snapshots: Vec<Snapshot> = snapshots.collect::<Result<_>>()?;
        let (status, version) =
            (plan_document.get_status(id), attested.verify::<RuleVersion>(plan.rule_version, trust)?.document);
        run_blocking(move || {
            let statements =
                sql::verify_queries(&plan, &version.contract, &snapshots.iter().collect::<Vec<_>>())?.list_statements();
            let (signed_by, signed_at) = (plan.signed_by.clone(), plan.signed_at);
            Ok(PlanBundle { id, status, signed_by, signed_at, version, snapshots, statements, plan: plan.document })
        })
        .await
    }

    pub(crate) async fn get_document(&self, caller: &Caller, id: Id) -> Result<DocumentEntry> {
        let documents = self.context.store.load_documents([id]).await?;
        let stored = documents
            .get(id)
            .ok_or_else(|| Reason::NotFound.with_message(format!("the store has no document {}", id.abbreviate())))?;
        let metadata = verify_metadata(stored, &self.context.trust)?;
        caller.require_datasources(&metadata.datasources)?;
        Ok(DocumentEntry { stored: stored.clone(), metadata: Some(metadata) })
    }

    /// Returns the documents that the caller can access, and the next page token.
    pub(crate) async fn list_documents(
        &self,
        caller: &Caller,
        kind: Kind,
        owner: Option<&Label>,
        page: &Page,
    ) -> Result<(Vec<DocumentEntry>, String)> {
        let (documents, next_page_token) = self.context.store.list_documents(kind, owner, page).await?;
        let entries = documents
            .into_iter()
            .map(|stored| DocumentEntry { metadata: verify_metadata(&stored, &self.context.trust).ok(), stored });
        let accessible = entries.filter(|entry| match &entry.metadata {
            Some(metadata) => caller.can_access_datasources(&metadata.datasources),
            None => caller.require_all_datasources().is_ok(),
        });
        Ok((accessible.collect(), next_page_token))
    }

    /// Returns the events that the caller can access, each with its timestamp, and the next page token.
    pub(crate) async fn list_audit_events(
        &self,
        caller: &Caller,
        subject: Option<&Label>,
        page: &Page,
    ) -> Result<(Vec<(i64, AuditEvent)>, String)> {
        let (mut events, next_page_token) = self.context.store.list_audit_events(subject, page).await?;
        events.retain(|(_, event)| caller.can_access_datasources(&event.datasources));
        Ok((events, next_page_token))
    }
}

fn verify_metadata(stored: &StoredDocument, trust: &TrustedKeys) -> Result<VerifiedMetadata> {
    fn verify_as<T: Document>(stored: &StoredDocument, trust: &TrustedKeys) -> Result<VerifiedMetadata> {
        let verified = stored.verify::<T>(trust)?;
        let datasources = verified.list_datasources();
        Ok(VerifiedMetadata { signed_by: verified.signed_by, signed_at: verified.signed_at, datasources })
    }
    match stored.kind {
        Kind::RuleVersion => verify_as::<RuleVersion>(stored, trust),
        Kind::Release => verify_as::<Release>(stored, trust),
        Kind::Deployment => verify_as::<Deployment>(stored, trust),
        Kind::Snapshot => verify_as::<Snapshot>(stored, trust),
        Kind::Plan => verify_as::<Plan>(stored, trust),
        Kind::Trial => verify_as::<Trial>(stored, trust),
        Kind::Evidence => verify_as::<Evidence>(stored, trust),
        Kind::Publication => verify_as::<Publication>(stored, trust),
    }
}
