//! The checks between a caller and the execution of a plan, shared by runs, previews, tests and preflights.
//!
//! In order: the caller's role, the plan's verification, the caller's datasources, a run's own preconditions, the
//! schemas that the configuration allows, the parameters, and a permit of the datasource.

mod pins;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use pins::Pins;
use rulebound_connectors::Datasource;
use rulebound_core::{Reason, Result, names::Label};
use rulebound_plan::{
    documents::{Document, Id, Publication, PublishedPlan, Test},
    signing::{SignedDocument, Verified},
};
use rulebound_service::{
    auth::{Caller, Role},
    to_task_error,
};
use rulebound_store::TargetWrite;
use tokio::sync::OwnedSemaphorePermit;
use tracing::Instrument;

use crate::{
    execute::arguments::parse_parameters,
    runner::Runner,
    runs::RunRequest,
    verify::{VerifiedPlan, load_plan_documents, verify_plan, verify_trial},
};

/// What a caller asks to execute.
pub enum Operation<'a> {
    Run { request: &'a RunRequest, publication: &'a Verified<Publication>, entry: &'a PublishedPlan },
    Preview { trial: &'a SignedDocument, parameters: &'a BTreeMap<String, String> },
    Test { trial: &'a SignedDocument },
    Preflight { plan_hash: &'a str },
}

/// Only [`Runner::admit`] creates one. It holds one of the datasource's `max_runs` permits until it is dropped.
pub struct Admission {
    pub plan: Arc<VerifiedPlan>,
    pub datasource: Arc<Datasource>,
    /// In canonical form. Empty for a preflight, and for tests, each of which has its own.
    pub parameters: BTreeMap<Label, String>,
    /// The tests of a trial.
    pub tests: Vec<Test>,
    _permit: OwnedSemaphorePermit,
}

/// Public because a dispatch may be answered from an earlier run, with no admission.
pub fn authorize_run(caller: &Caller) -> Result<()> {
    caller.require_role(Role::Operator)
}

impl Operation<'_> {
    fn authorize(&self, caller: &Caller) -> Result<()> {
        match self {
            Self::Run { .. } => authorize_run(caller),
            Self::Preview { .. } => caller.require_role(Role::Viewer).and_then(|()| caller.require_row_values()),
            Self::Test { .. } | Self::Preflight { .. } => caller.require_role(Role::Author),
        }
    }

    fn parse_parameters(&self, plan: &VerifiedPlan) -> Result<BTreeMap<Label, String>> {
        let contract = plan.get_contract();
        match self {
            Self::Run { request, .. } => parse_parameters(contract, &request.parameters),
            // A preview of a flow passes the same parameters to each of its rules.
            Self::Preview { parameters, .. } => {
                let mut declared = (*parameters).clone();
                declared.retain(|name, _| contract.parameters.iter().any(|parameter| *parameter.name == **name));
                parse_parameters(contract, &declared)
            }
            Self::Test { .. } | Self::Preflight { .. } => Ok(BTreeMap::new()),
        }
    }
}

impl Runner {
    /// Opens no database connection.
    pub async fn admit(&self, caller: &Caller, operation: Operation<'_>) -> Result<Admission> {
        operation.authorize(caller)?;
        let (plan, tests) = self.verify_operation(&operation).await?;
        caller.require_datasources(&plan.list_datasources())?;
        if let Operation::Run { request, publication, entry } = operation {
            request.pins.check_published_plan(publication, entry, &plan)?;
            self.check_target_ownership(request, &plan).await?;
        }
        let datasource = self.datasources.get(&plan.datasource.name)?;
        match operation {
            Operation::Run { .. } | Operation::Preview { .. } | Operation::Preflight { .. } => {
                plan.get_relations()
                    .iter()
                    .try_for_each(|relation| self.datasources.check_binding(&relation.binding))?;
            }
            // A test reads only fixtures, in the reserved temporary schema. The executor refuses any other relation.
            Operation::Test { .. } => {}
        }
        let parameters = operation.parse_parameters(&plan)?;
        Ok(Admission { _permit: datasource.acquire_permit()?, plan, datasource, parameters, tests })
    }

    async fn verify_operation(&self, operation: &Operation<'_>) -> Result<(Arc<VerifiedPlan>, Vec<Test>)> {
        let context = self.context.clone();
        match *operation {
            Operation::Run { publication, entry, .. } => {
                let verification = self.verifier.verify_published_plan(&context, publication, entry);
                Ok((verification.instrument(tracing::info_span!("verify")).await?, Vec::new()))
            }
            Operation::Preview { trial, .. } | Operation::Test { trial } => {
                let trial = trial.clone();
                let verification = tokio::task::spawn_blocking(move || verify_trial(&trial, &context.trust));
                let (plan, tests) = verification.await.map_err(to_task_error)??;
                Ok((Arc::new(plan), tests))
            }
            Operation::Preflight { plan_hash } => {
                let id: Id = plan_hash.parse()?;
                let documents = load_plan_documents(&context.store, &context.trust, id, &[]).await?;
                let verification = tokio::task::spawn_blocking(move || verify_plan(&documents, &context.trust, id));
                Ok((Arc::new(verification.await.map_err(to_task_error)??), Vec::new()))
            }
        }
    }

    /// Publishing has checked this for the plan's own strategy, except in format 1. A rebuild deletes under any strategy.
    async fn check_target_ownership(&self, request: &RunRequest, plan: &VerifiedPlan) -> Result<()> {
        let is_unchecked = |write: &TargetWrite| request.rebuild || write.deletes && plan.is_format_1();
        let Some(mut write) = TargetWrite::from_plan(plan).filter(is_unchecked) else { return Ok(()) };
        write.deletes = true;
        self.context.store.check_target(&plan.deployment, write, &self.context.trust).await
    }
}

/// Applies the datasource's `time_limit` to work that is not a run.
pub async fn apply_time_limit<T>(datasource: &Datasource, work: impl Future<Output = Result<T>>) -> Result<T> {
    let time_limit = datasource.config.time_limit.0;
    tokio::time::timeout(time_limit, work).await.map_err(|_| {
        Reason::TimeLimit.with_message(format!("the call exceeded the datasource's time limit of {time_limit:.1?}"))
    })?
}

/// Bounds the queries that precede a run, and so are outside its time limit.
pub async fn apply_startup_timeout<T>(datasource: &Datasource, queries: impl Future<Output = Result<T>>) -> Result<T> {
    let timeout = datasource.config.lock_timeout.0.saturating_add(Duration::from_secs(5));
    tokio::time::timeout(timeout, queries).await.map_err(|_| {
        Reason::DatasourceUnavailable
            .with_message(format!("datasource `{}` did not respond within {timeout:.1?}", datasource.name))
    })?
}
