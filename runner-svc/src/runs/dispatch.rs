//! Resolves a dispatch to an earlier run, a new run or an error.

use std::{sync::Arc, time::Duration};

use rulebound_connectors::{
    Session,
    state::{RequestIdentity, StateSchema},
};
use rulebound_core::{
    Reason, Result, bail, ensure,
    limits::MAX_REQUEST_ID_BYTES,
    names::{Label, format_names, parse_label},
    time,
};
use rulebound_plan::{
    documents::{Document, Publication},
    signing::Verified,
};
use rulebound_service::auth::Caller;
use rulebound_store::{Run, RunPhase, RunRecord, RunState};
use uuid::Uuid;

use super::{RunRequest, idempotency::check_same_arguments, supervisor::PreparedRun, target_claims::claim_target};
use crate::{
    admission::{Admission, Operation, apply_startup_timeout, authorize_run},
    execute::arguments::RunArguments,
    runner::Runner,
};

/// An attempt fails only by losing a race for its request id, and the next one normally joins the winner.
const MAX_START_ATTEMPTS: usize = 5;

/// A request whose caller is authorized and whose rule is resolved.
pub(super) struct Dispatch<'a> {
    pub caller: &'a Caller,
    pub request: &'a RunRequest,
    pub publication: &'a Verified<Publication>,
    pub rule: &'a Label,
}

impl Dispatch<'_> {
    pub fn build_run(&self, run_id: Uuid, started_at: i64) -> Run {
        let entry = self.publication.plans.iter().find(|entry| entry.rule == *self.rule);
        Run {
            id: run_id.to_string(),
            deployment: self.publication.deployment.to_string(),
            rule: self.rule.to_string(),
            request_id: self.request.request_id.clone().unwrap_or_default(),
            plan_hash: entry.map(|entry| entry.plan.to_string()).unwrap_or_default(),
            publication: self.publication.number,
            caller: self.caller.name().into(),
            state: RunState::Running,
            phase: RunPhase::Starting,
            started_at: time::format_rfc3339(started_at),
            ..Run::default()
        }
    }
}

impl Runner {
    /// Returns the run once it has ended.
    pub async fn dispatch_and_wait(self: &Arc<Self>, caller: &Caller, request: &RunRequest) -> Result<Run> {
        let run = self.wait_until_ended(self.dispatch(caller, request).await?).await?;
        // The call joined a run whose runner was lost.
        if run.get_error().is_some_and(|error| error.reason == Reason::RunnerLost) {
            return self.wait_until_ended(self.dispatch(caller, request).await?).await;
        }
        Ok(run)
    }

    /// Returns the run in its current state. For a repeated request id it may have ended already.
    pub async fn dispatch(self: &Arc<Self>, caller: &Caller, request: &RunRequest) -> Result<Run> {
        let deployment = parse_label(&request.deployment);
        if let Err(error) = authorize_run(caller) {
            if let Ok(deployment) = &deployment {
                self.audit_if_refusal(caller.name(), deployment, &[], &error).await;
            }
            return Err(error);
        }
        let deployment = deployment?;
        ensure!(
            request.request_id.as_ref().is_none_or(|request_id| request_id.len() <= MAX_REQUEST_ID_BYTES),
            InvalidRequest,
            "a request id is at most {MAX_REQUEST_ID_BYTES} bytes long"
        );
        let publication = self.context.store.get_latest_publication(&deployment, &self.context.trust).await;
        let (result, datasources) = match &publication {
            Ok(publication) => {
                (self.dispatch_publication(caller, request, publication).await, &*publication.datasources)
            }
            Err(error) => (Err(error.clone()), &[][..]),
        };
        if let Err(error) = &result {
            self.audit_if_refusal(caller.name(), &deployment, datasources, error).await;
        }
        result
    }

    async fn dispatch_publication(
        self: &Arc<Self>,
        caller: &Caller,
        request: &RunRequest,
        publication: &Verified<Publication>,
    ) -> Result<Run> {
        caller.require_datasources(&publication.datasources)?;
        let rule = self.resolve_rule(request, publication).await?;
        let dispatch = Dispatch { caller, request, publication, rule: &rule };
        let result = self.start_or_join_run(&dispatch).await;
        if let Err(error) = &result {
            self.record_failed_dispatch(&dispatch, error).await;
        }
        result
    }

    async fn resolve_rule(&self, request: &RunRequest, publication: &Publication) -> Result<Label> {
        if let Some(rule) = &request.rule {
            return parse_label(rule);
        }
        let revision = self.load_published_revision(publication).await?;
        if let [rule] = revision.rules.as_slice() {
            return Ok(rule.name.clone());
        }
        // A client whose `GetGraph` failed verification cannot name a rule. Loading the contracts gives it that error.
        let rules = self.load_contracts(&revision).await?;
        bail!(InvalidRequest, "name one of the rules {}", format_names(rules.iter().map(|(rule, _)| &rule.name)))
    }

    async fn start_or_join_run(self: &Arc<Self>, dispatch: &Dispatch<'_>) -> Result<Run> {
        for _ in 0..MAX_START_ATTEMPTS {
            if let Some(run) = self.try_start_or_join_run(dispatch).await? {
                return Ok(run);
            }
        }
        bail!(Conflict, "concurrent dispatches claimed this request id {MAX_START_ATTEMPTS} times; retry")
    }

    /// Returns `None` if a concurrent dispatch claimed the request id first.
    async fn try_start_or_join_run(self: &Arc<Self>, dispatch: &Dispatch<'_>) -> Result<Option<Run>> {
        let &Dispatch { caller, request, publication, rule } = dispatch;
        let run_id = Uuid::now_v7();
        let identity = request.build_identity(&publication.deployment, rule, run_id)?;
        if request.request_id.is_some()
            && let Some(earlier_run) = self.find_earlier_run(dispatch, identity).await?
        {
            request.pins.check_earlier_run(&earlier_run)?;
            return Ok(Some(earlier_run));
        }

        let Some(entry) = publication.plans.iter().find(|entry| entry.rule == *rule) else {
            return Err(self.refuse_unpublished_rule(publication, rule).await);
        };
        let admission = self.admit(caller, Operation::Run { request, publication, entry }).await?;
        let Admission { plan, datasource, parameters, .. } = &admission;
        let revisions = [self.masks.get_masks(&self.context, publication.revision).await?];

        let mut session = datasource.open_session().await?;
        let state_queries = self.check_state_schema(dispatch, &admission, &mut session, identity);
        if let Some((earlier_run, arguments_hash)) = apply_startup_timeout(datasource, state_queries).await? {
            session.release().await;
            check_same_arguments(identity, &arguments_hash)?;
            request.pins.check_earlier_run(&earlier_run)?;
            return Ok(Some(earlier_run));
        }

        let claim = claim_target(&self.context, (datasource, &mut session), (publication, plan), request);
        apply_startup_timeout(datasource, claim).await?;

        let arguments = RunArguments {
            run_id,
            started_at: time::get_current_microseconds(),
            parameters: parameters.clone(),
            mask_keys: self.mask_keys.clone(),
            full: request.full,
            allow_deletes: request.allow_deletes,
            rebuild: request.rebuild,
            parameter_hashes: Some(request.hash_parameters()?),
            masks: apply_startup_timeout(datasource, self.prepare_masks(datasource, &mut session, plan, &revisions))
                .await?,
        };
        let record = RunRecord {
            run: Run { backend: plan.backend.into(), ..dispatch.build_run(run_id, arguments.started_at) },
            datasources: plan.list_datasources(),
            request_key: identity.key.to_string(),
            arguments_hash: identity.arguments_hash.to_string(),
            heartbeat_age: Duration::ZERO,
        };
        let time_limit = request.time_limit.unwrap_or(Duration::MAX).min(datasource.config.time_limit.0);
        self.spawn_run(record, PreparedRun { admission, session, arguments, identity, time_limit }).await
    }

    /// Verifies the datasource's identity and records the publication number. Returns the ledger's run and arguments
    /// hash if the request has committed before.
    async fn check_state_schema(
        &self,
        Dispatch { request, publication, .. }: &Dispatch<'_>,
        Admission { plan, datasource, .. }: &Admission,
        session: &mut Session,
        identity: RequestIdentity,
    ) -> Result<Option<(Run, String)>> {
        let (state, store) = (StateSchema(datasource), &self.context.store);
        state.verify_identity(session, &plan.datasource).await?;
        if plan.get_target().is_none() {
            return state.record_publication_if_possible(session, store, publication).await.map(|()| None);
        }
        state.record_publication(session, store, publication).await?;
        match request.request_id {
            Some(_) => state.find_committed_request(session, identity.key).await,
            None => Ok(None),
        }
    }
}
