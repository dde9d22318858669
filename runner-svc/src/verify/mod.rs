//! Decides what may be executed. Only this module can make a [`VerifiedPlan`].

pub mod drift;
mod published;
mod trial;

pub use published::Verifier;
use rulebound_core::{Error, Reason, Result, ensure};
use rulebound_plan::{
    documents::{
        Access, Binding, Check, Contract, Dataset, Id, Output, Pipeline, Plan, PlanBody, RELEASED_PROFILES, Role,
        RuleVersion, Snapshot, Statement, Status,
    },
    signing::TrustedKeys,
};
use rulebound_sql as sql;
use rulebound_sql::program::Writer;
use rulebound_store::{DocumentSet, Store};
pub use trial::verify_trial;

/// A plan that is signed, and whose SQL reaches no further than its signed rule version and snapshots.
pub struct VerifiedPlan {
    id: Id,
    plan: Plan,
    contract: Contract,
    /// One for each of the plan's relations.
    snapshots: Vec<Snapshot>,
    /// Built by this release, around the plan's queries.
    statements: Vec<Statement>,
}

/// A plan's work, with what its rule says of it.
pub enum Task<'a> {
    Write(&'a Pipeline, &'a Output),
    Check(&'a [Check]),
}

impl std::ops::Deref for VerifiedPlan {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}

impl VerifiedPlan {
    fn new(id: Id, plan: Plan, contract: Contract, snapshots: Vec<Snapshot>) -> Result<Self> {
        ensure!(
            RELEASED_PROFILES.contains(&&*plan.profile),
            UnsupportedProfile,
            "this runner does not know the plan's profile, `{}`",
            plan.profile
        );
        let bound = plan.relations.iter().map(|relation| (&relation.binding.dataset, relation.binding.access));
        ensure!(
            bound.eq(contract.list_required_bindings()) && snapshots.len() == plan.relations.len(),
            AttestationMismatch,
            "the plan does not read and write what its rule version does"
        );
        for (relation, snapshot) in plan.relations.iter().zip(&snapshots) {
            check_snapshot(&plan, &contract, &relation.binding, snapshot)?;
        }
        rulebound_plan::logical::validate_plan(&plan, &contract)?;
        let statements = sql::verify_queries(&plan, &contract, &snapshots.iter().collect::<Vec<_>>())?;
        Ok(Self { id, plan, contract, snapshots, statements })
    }

    pub fn id(&self) -> Id {
        self.id
    }

    pub fn contract(&self) -> &Contract {
        &self.contract
    }

    pub fn task(&self) -> Result<Task<'_>> {
        match (&self.body, &self.contract.output) {
            (PlanBody::Write(pipeline), Some(output)) => Ok(Task::Write(pipeline, output)),
            (PlanBody::Check(checks), None) => Ok(Task::Check(checks)),
            _ => Err(Reason::SqlRefused.with_message("the plan is not of its rule's kind")),
        }
    }

    /// Each relation, with its dataset unless it is the quarantine.
    pub fn tables(&self) -> impl Iterator<Item = (&Binding, &Snapshot, Option<&Dataset>)> {
        let mut datasets = self.contract.list_inputs().chain(self.contract.output.iter().map(|output| &output.dataset));
        self.relations
            .iter()
            .zip(&self.snapshots)
            .map(move |(relation, snapshot)| (&relation.binding, snapshot, datasets.next()))
    }

    pub fn get_statements(&self) -> &[Statement] {
        &self.statements
    }

    pub fn statement(&self, role: Role) -> Result<&Statement> {
        let found = self.statements.iter().find(|statement| statement.role == role);
        found.ok_or_else(|| Reason::SqlRefused.with_message(format!("the plan has no statement for {role:?}")))
    }

    pub fn target_snapshot(&self) -> Result<&Snapshot> {
        let target = self.tables().find(|(binding, ..)| matches!(binding.access, Access::Write(_)));
        target.map(|(_, snapshot, _)| snapshot).ok_or_else(|| Reason::SqlRefused.with_message("the plan has no target"))
    }

    pub fn create_writer(&self) -> Result<Writer<'_>> {
        match self.task()? {
            Task::Write(pipeline, output) => Writer::new(pipeline, output, self.target_snapshot()?),
            Task::Check(_) => Err(Reason::SqlRefused.with_message("a quality rule has no target")),
        }
    }

    pub fn get_source(&self) -> Result<&Binding> {
        let source = self.relations.first().map(|relation| &relation.binding);
        source.ok_or_else(|| Reason::SqlRefused.with_message("the plan has no source"))
    }

    pub fn get_quarantine(&self) -> Option<&Binding> {
        self.relations.iter().map(|relation| &relation.binding).find(|binding| binding.access == Access::Quarantine)
    }
}

/// A document that a signed one names, and that the store lacks, was removed from it.
pub fn treat_missing_as_untrusted(error: Error) -> Error {
    match error.reason {
        Reason::NotFound => Reason::UntrustedDocument.with_message(error.message),
        _ => error,
    }
}

/// A plan and all that it attests.
pub async fn load_attested(store: &Store, trust: &TrustedKeys, id: Id, others: &[Id]) -> Result<DocumentSet> {
    let plan = store.load_document::<Plan>(id, trust).await?;
    let snapshots = plan.relations.iter().map(|relation| relation.snapshot);
    store.load_documents(snapshots.chain([id, plan.rule_version]).chain(others.iter().copied())).await
}

pub fn verify_plan(documents: &DocumentSet, trust: &TrustedKeys, id: Id) -> Result<VerifiedPlan> {
    let plan = documents.verify::<Plan>(id, trust)?.document;
    let version = documents.verify::<RuleVersion>(plan.rule_version, trust)?.document;
    let is_published = documents.get_status(plan.rule_version) == Some(Status::Published);
    ensure!(is_published, NotPublished, "this version of rule `{}` is retired", version.rule);
    ensure!(version.rule == plan.rule, AttestationMismatch, "the plan attests a version of another rule");
    let snapshots = plan.relations.iter().map(|it| Ok(documents.verify::<Snapshot>(it.snapshot, trust)?.document));
    let snapshots = snapshots.collect::<Result<_>>()?;
    VerifiedPlan::new(id, plan, version.contract, snapshots)
}

fn check_snapshot(plan: &Plan, contract: &Contract, binding: &Binding, snapshot: &Snapshot) -> Result<()> {
    let is_far = binding.access == Access::Read && binding.datasource != plan.datasource.name;
    let is_its_own = (&snapshot.relation, &snapshot.datasource.name) == (&binding.relation, &binding.datasource)
        && (is_far || snapshot.datasource == plan.datasource);
    let relation = &binding.relation;
    ensure!(is_its_own, AttestationMismatch, "the plan's snapshot of `{relation}` is of another relation or database");
    let key = contract.output.as_ref().map_or(&[][..], |output| &output.dataset.key);
    let is_usable = match binding.access {
        Access::Read => true,
        Access::Write(_) => {
            snapshot.schema.unwritable_reason.is_none() && (key.is_empty() || snapshot.schema.has_key(key))
        }
        Access::Quarantine => snapshot.schema.unwritable_reason.is_none(),
    };
    ensure!(is_usable, AttestationMismatch, "by its snapshot, `{relation}` cannot be written as the plan does");
    Ok(())
}
