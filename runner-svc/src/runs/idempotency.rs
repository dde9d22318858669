//! Request ids. The store only locates an earlier run: the datasource's ledger decides whether it committed.

use rulebound_connectors::state::{RequestIdentity, StateSchema};
use rulebound_core::{Result, ensure, names::Label};
use rulebound_plan::documents::{Id, Plan};
use rulebound_store::{Run, RunRecord, RunState};
use uuid::Uuid;

use super::{RunRequest, dispatch::Dispatch};
use crate::{admission::apply_startup_timeout, runner::Runner, verify::treat_missing_as_untrusted};

fn hash_request_id(deployment: &Label, rule: &Label, request_id: &str) -> Result<Id> {
    Id::hash_json(&(deployment, rule, request_id))
}

/// Ledgers store these hashes, so their inputs must not change.
impl RunRequest {
    /// `allow_deletes` is not hashed, so that a request that failed with TOO_MANY_DELETED can be repeated with it.
    pub(super) fn build_identity(&self, deployment: &Label, rule: &Label, run_id: Uuid) -> Result<RequestIdentity> {
        let key = match &self.request_id {
            Some(request_id) => hash_request_id(deployment, rule, request_id)?,
            None => Id::hash_json(&run_id.to_string())?,
        };
        let arguments_hash = match self.rebuild {
            true => Id::hash_json(&(&self.parameters, self.full, "rebuild"))?,
            false => self.hash_arguments(self.full)?,
        };
        Ok(RequestIdentity { key, arguments_hash })
    }

    /// The arguments hashes of runs with these parameters and no `rebuild`: without `full`, and with it.
    pub(super) fn hash_parameters(&self) -> Result<[Id; 2]> {
        Ok([self.hash_arguments(false)?, self.hash_arguments(true)?])
    }

    fn hash_arguments(&self, full: bool) -> Result<Id> {
        Id::hash_json(&(&self.parameters, full))
    }
}

pub fn check_same_arguments(identity: RequestIdentity, earlier_arguments_hash: &str) -> Result<()> {
    ensure!(
        earlier_arguments_hash == identity.arguments_hash.to_string(),
        RequestIdReused,
        "this request id was first used with other parameters, or another `full` or `rebuild`"
    );
    Ok(())
}

impl Runner {
    pub async fn find_run_by_request_id(
        &self,
        deployment: &Label,
        rule: &Label,
        request_id: &str,
    ) -> Result<Option<RunRecord>> {
        self.context.store.find_run_by_request(&hash_request_id(deployment, rule, request_id)?.to_string()).await
    }

    /// The run that answers a repeated request, or `None` if the request must execute. A result is returned even if its
    /// plan has since been revoked.
    pub(super) async fn find_earlier_run(
        &self,
        dispatch: &Dispatch<'_>,
        identity: RequestIdentity,
    ) -> Result<Option<Run>> {
        let store = &self.context.store;
        let Some(record) = store.find_run_by_request(&identity.key.to_string()).await? else { return Ok(None) };
        dispatch.caller.require_datasources(&record.datasources)?;
        check_same_arguments(identity, &record.arguments_hash)?;
        let run = self.refresh_run_state(record).await?;
        if run.state != RunState::Succeeded {
            return Ok(Some(run).filter(|run| !run.allows_retry()));
        }

        let plan = store
            .load_document::<Plan>(run.plan_hash.parse()?, &self.context.trust)
            .await
            .map_err(treat_missing_as_untrusted)?;
        ensure!(
            plan.deployment == dispatch.publication.deployment && plan.rule == *dispatch.rule,
            UntrustedDocument,
            "stored run {} names the plan of another rule",
            run.id
        );
        // A quality rule commits nothing, and so has no ledger entry.
        if plan.get_target().is_none() {
            return Ok(Some(run));
        }
        let datasource = self.datasources.get(&plan.datasource.name)?;
        let ledger_query = async {
            let mut session = datasource.open_session().await?;
            let entry = StateSchema(&datasource).find_committed_request(&mut session, identity.key).await;
            session.release().await;
            entry
        };
        match apply_startup_timeout(&datasource, ledger_query).await? {
            Some((committed_run, arguments_hash)) => {
                check_same_arguments(identity, &arguments_hash).map(|()| Some(committed_run))
            }
            None => store.release_request(&run.id).await.map(|()| None),
        }
    }
}
