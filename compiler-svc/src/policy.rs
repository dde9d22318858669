//! The publication policy, as pure functions. Only signed documents can allow a publication: a status in the store can
//! only forbid one.

use rulebound_core::{Reason, Result, bail, ensure};
use rulebound_plan::{
    documents::{
        Deployment, Document, Evidence, Id, Plan, Publication, PublishedPlan, RuleVersion,
        build_foreign_publication_error,
    },
    signing::Verified,
};

/// A request to publish a revision of a deployment.
pub struct PublishAttempt<'a> {
    pub revision: &'a Verified<Deployment>,
    pub current: Option<&'a Verified<Publication>>,
    /// The value of `--after`: the new publication's number must be higher.
    pub requested_after_number: Option<u32>,
    pub publisher: &'a str,
    pub require_second_person: bool,
}

pub enum PublishDecision<'a> {
    AlreadyPublished(&'a Verified<Publication>),
    Publish(Publication),
}

impl<'a> PublishAttempt<'a> {
    /// Finds the plan that was compiled for `version` with this revision's bindings.
    pub fn select_plan<'p>(
        &self,
        version: &Verified<RuleVersion>,
        plans: &'p [Verified<Plan>],
    ) -> Result<&'p Verified<Plan>> {
        let bindings = self.revision.resolve_bindings(&version.contract)?;
        let plan = plans.iter().find(|plan| {
            (&plan.deployment, plan.rule_version) == (&self.revision.name, version.id)
                && plan.relations.iter().map(|relation| &relation.binding).eq(bindings.iter().copied())
        });
        let Some(plan) = plan else {
            bail!(AttestationMismatch, "none of the plans was compiled for rule `{}` of this revision", version.rule)
        };
        Ok(plan)
    }

    /// Requires that `plan` was tested since the last revocation and, if configured, that its author is not the publisher.
    pub fn approve_plan(
        &self,
        version: &Verified<RuleVersion>,
        plan: &Verified<Plan>,
        evidence: Option<&Verified<Evidence>>,
    ) -> Result<PublishedPlan> {
        let rule = &version.rule;
        let is_valid = |evidence: &&Verified<Evidence>| {
            evidence.plan == plan.id && evidence.after_publication >= self.get_last_revocation()
        };
        let Some(evidence) = evidence.filter(is_valid) else {
            bail!(NotTested, "the plan of rule `{rule}` has not been tested; apply the flow again")
        };
        if let Some(number) = evidence.foreign_publication.filter(|number| Some(*number) > self.get_after_number()) {
            return Err(build_foreign_publication_error(&self.revision.name, &plan.datasource.name, number));
        }
        let authors = [&self.revision.signed_by, &version.signed_by, &plan.signed_by];
        ensure!(
            !(self.require_second_person && authors.iter().any(|author| *author == self.publisher)),
            SecondPersonRequired,
            "`{}` wrote or applied rule `{rule}`, so someone else must publish it",
            self.publisher
        );
        Ok(PublishedPlan { rule: rule.clone(), rule_version: version.id, plan: plan.id, evidence: evidence.id })
    }

    /// `plans` has the result of [`Self::approve_plan`] for each rule of the revision.
    pub fn decide_publication(&self, plans: Vec<PublishedPlan>) -> Result<PublishDecision<'a>> {
        let Self { revision, current, .. } = *self;
        let newest_revision_at =
            current.and_then(|current| current.newest_revision_at.parse().ok()).unwrap_or(i64::MIN);
        let same_revision = current.filter(|current| current.revision == revision.id);
        ensure!(
            same_revision.is_some() || revision.signed_at >= newest_revision_at,
            StalePublication,
            "a later revision of `{}` has been published; apply this one again, or use `rulebound rollback`",
            revision.name
        );
        let after_number = self.get_after_number();
        if let Some(current) =
            same_revision.filter(|current| current.plans == plans && current.after_number == after_number)
        {
            return Ok(PublishDecision::AlreadyPublished(current));
        }
        // A rollback must reach other plans, so it skips a publication of the same ones.
        let supersedes = current.filter(|current| !current.plans.is_empty()).and_then(|current| {
            let has_same_plans = current.plans.iter().map(|entry| entry.plan).eq(plans.iter().map(|entry| entry.plan));
            if has_same_plans { current.supersedes } else { Some(current.id) }
        });
        let previous_number = current.map(|current| current.number).max(self.requested_after_number);
        Ok(PublishDecision::Publish(Publication {
            deployment: revision.name.clone(),
            number: increment_number(previous_number.unwrap_or(0))?,
            revision: revision.id,
            newest_revision_at: revision.signed_at.max(newest_revision_at).to_string(),
            datasources: revision.list_datasources(),
            plans,
            supersedes,
            last_revocation: self.get_last_revocation(),
            after_number,
            rolled_back_from: None,
        }))
    }

    fn get_after_number(&self) -> Option<u32> {
        self.requested_after_number.max(self.current.and_then(|current| current.after_number))
    }

    fn get_last_revocation(&self) -> u32 {
        self.current.map_or(0, |current| current.last_revocation)
    }
}

/// The publication that replaces `current` and keeps only `remaining_plans`. It cannot be rolled back.
pub fn build_revocation(current: &Publication, remaining_plans: Vec<PublishedPlan>) -> Result<Publication> {
    let number = increment_number(current.number)?;
    Ok(Publication {
        number,
        plans: remaining_plans,
        supersedes: None,
        last_revocation: number,
        rolled_back_from: None,
        ..current.clone()
    })
}

pub enum RollbackDecision {
    /// The current publication is the result of the same request.
    AlreadyRolledBack,
    /// The id of the publication whose plans are to be published again.
    Restore(Id),
}

/// `from_number` is the number of the publication that the caller expects to roll back.
pub fn decide_rollback(current: &Publication, from_number: Option<u32>) -> Result<RollbackDecision> {
    let name = &current.deployment;
    if current.rolled_back_from.is_some_and(|number| from_number.is_none_or(|requested| requested == number)) {
        return Ok(RollbackDecision::AlreadyRolledBack);
    }
    if let Some(requested) = from_number.filter(|number| *number != current.number) {
        bail!(PinMismatch, "the current publication of `{name}` is number {}, not {requested}", current.number);
    }
    let Some(superseded) = current.supersedes else {
        bail!(NotPublished, "`{name}` has no superseded publication to go back to; revoked plans must be applied again")
    };
    Ok(RollbackDecision::Restore(superseded))
}

/// The publication that replaces `current` with the plans of `superseded`.
pub fn build_rollback(current: &Publication, superseded: Publication) -> Result<Publication> {
    Ok(Publication {
        number: increment_number(current.number)?,
        newest_revision_at: current.newest_revision_at.clone(),
        last_revocation: current.last_revocation,
        after_number: current.after_number,
        rolled_back_from: Some(current.number),
        ..superseded
    })
}

fn increment_number(number: u32) -> Result<u32> {
    number
        .checked_add(1)
        .ok_or_else(|| Reason::InvalidRequest.with_message("the deployment has used up its publication numbers"))
}
