//! Loads the documents that the publication policy needs, and stores the publications that it builds.

use rulebound_core::{Result, ensure, names::Label};
use rulebound_plan::{
    documents::{Deployment, Document, Evidence, Id, Plan, Publication, PublishedPlan, RuleVersion, Status},
    signing::Verified,
};
use rulebound_service::{Context, auth::Caller};

use super::{CompilerService, PublicationSummary};
use crate::policy::{self, PublishAttempt, PublishDecision, RollbackDecision};

pub struct RollbackOutcome {
    pub publication: PublicationSummary,
    /// Whether an identical request had already been applied, so that nothing changed.
    pub was_repeated: bool,
}

impl CompilerService {
    pub(crate) async fn publish_plans(
        &self,
        caller: &Caller,
        revision_id: Id,
        plan_ids: &[Id],
        after_number: Option<u32>,
    ) -> Result<PublicationSummary> {
        let Context { store, trust, .. } = &*self.context;
        let revision = store.load_document::<Deployment>(revision_id, trust).await?;
        caller.require_datasources(&revision.list_datasources())?;
        let current = store.find_latest_publication(&revision.name, trust).await?;
        current.iter().try_for_each(|current| caller.require_datasources(&current.datasources))?;
        let attempt = PublishAttempt {
            revision: &revision,
            current: current.as_ref(),
            requested_after_number: after_number,
            publisher: caller.name(),
            require_second_person: self.require_second_person,
        };
        match attempt.decide_publication(self.approve_plans(&attempt, plan_ids).await?)? {
            PublishDecision::AlreadyPublished(current) => self.summarize_publication(current.id, current).await,
            PublishDecision::Publish(publication) => {
                self.save_publication(caller, &publication, current.as_deref(), Status::Superseded).await
            }
        }
    }

    /// Returns one entry for each rule of the revision.
    async fn approve_plans(&self, attempt: &PublishAttempt<'_>, plan_ids: &[Id]) -> Result<Vec<PublishedPlan>> {
        let (Context { store, trust, .. }, rules) = (&*self.context, &attempt.revision.rules);
        ensure!(
            plan_ids.len() == rules.len(),
            InvalidRequest,
            "give one plan hash for each of the {} rules",
            rules.len()
        );
        let documents =
            store.load_documents(plan_ids.iter().copied().chain(rules.iter().map(|rule| rule.version))).await?;
        let plans = plan_ids.iter().map(|id| documents.verify::<Plan>(*id, trust)).collect::<Result<Vec<_>>>()?;
        let mut approved = Vec::new();
        for rule in rules {
            let version = documents.verify::<RuleVersion>(rule.version, trust)?;
            let plan = attempt.select_plan(&version, &plans)?;
            let evidence = match store.find_evidence(plan.id).await? {
                Some(id) => Some(store.load_document::<Evidence>(id, trust).await?),
                None => None,
            };
            approved.push(attempt.approve_plan(&version, plan, evidence.as_ref())?);
        }
        Ok(approved)
    }

    pub(crate) async fn revoke_deployment(&self, caller: &Caller, name: &Label) -> Result<PublicationSummary> {
        let current = self.load_current_publication(caller, name).await?;
        if current.plans.is_empty() {
            return self.summarize_publication(current.id, &current).await;
        }
        let revocation = policy::build_revocation(&current, Vec::new())?;
        self.save_publication(caller, &revocation, Some(&current), Status::Revoked).await
    }

    pub(crate) async fn roll_back_deployment(
        &self,
        caller: &Caller,
        name: &Label,
        from_number: Option<u32>,
    ) -> Result<RollbackOutcome> {
        let Context { store, trust, .. } = &*self.context;
        let current = self.load_current_publication(caller, name).await?;
        match policy::decide_rollback(&current, from_number)? {
            RollbackDecision::AlreadyRolledBack => {
                let publication = self.summarize_publication(current.id, &current).await?;
                Ok(RollbackOutcome { publication, was_repeated: true })
            }
            RollbackDecision::Restore(id) => {
                let superseded = store.load_document::<Publication>(id, trust).await?.document;
                caller.require_datasources(&superseded.datasources)?;
                let rollback = policy::build_rollback(&current, superseded)?;
                let publication = self.save_publication(caller, &rollback, Some(&current), Status::Superseded).await?;
                Ok(RollbackOutcome { publication, was_repeated: false })
            }
        }
    }

    /// Each deployment that runs the version gets a new publication without it, so that editing the store cannot undo
    /// the retirement.
    pub(crate) async fn retire_rule_version(&self, caller: &Caller, version_id: Id) -> Result<Vec<PublicationSummary>> {
        let Context { store, trust, .. } = &*self.context;
        let version = store.load_document::<RuleVersion>(version_id, trust).await?;
        caller.require_all_datasources()?;
        store.retire_rule_version(&version, caller.name()).await?;
        let mut publications = Vec::new();
        for name in store.list_deployment_names().await? {
            let current = match store.find_latest_publication(&name, trust).await {
                Ok(Some(current)) => current,
                Ok(None) => continue,
                // A publication that fails verification cannot run.
                Err(error) if error.reason.is_refusal() => continue,
                Err(error) => return Err(error),
            };
            let remaining_plans: Vec<_> =
                current.plans.iter().filter(|plan| plan.rule_version != version.id).cloned().collect();
            if remaining_plans.len() < current.plans.len() {
                let revocation = policy::build_revocation(&current, remaining_plans)?;
                publications.push(self.save_publication(caller, &revocation, Some(&current), Status::Revoked).await?);
            }
        }
        Ok(publications)
    }

    async fn load_current_publication(&self, caller: &Caller, name: &Label) -> Result<Verified<Publication>> {
        let current = self.context.store.get_latest_publication(name, &self.context.trust).await?;
        caller.require_datasources(&current.datasources).map(|()| current)
    }

    /// Fails if `replaced` is no longer current. Plans that `publication` drops get `dropped_status`.
    async fn save_publication(
        &self,
        caller: &Caller,
        publication: &Publication,
        replaced: Option<&Publication>,
        dropped_status: Status,
    ) -> Result<PublicationSummary> {
        let Context { store, key, trust } = &*self.context;
        let replaced_number = replaced.map_or(0, |replaced| replaced.number);
        let id = store.publish(publication, replaced_number, dropped_status, key, trust, caller.name()).await?;
        self.summarize_publication(id, publication).await
    }
}
