//! Executions that commit nothing: preflights, previews and a flow's tests.

use std::collections::BTreeMap;

use rulebound_connectors::state::{StateSchema, is_state_inaccessible};
use rulebound_core::{Result, names::Label};
use rulebound_plan::{
    documents::{Document, Evidence, Id},
    signing::SignedDocument,
};
use rulebound_service::{Context, auth::Caller};

use crate::{
    admission::{Admission, Operation, apply_time_limit},
    execute::{
        Execution,
        arguments::{RunArguments, parse_parameters},
        run_preflight, run_preview, run_test,
    },
    masks::MaskKeys,
    runner::Runner,
    trial_results::{Preview, TestResult},
};

/// Fixed, so that a test can state a hash and cannot be used to compute a production one.
const TEST_MASKING_SECRET: &str = "rulebound-test-secret";

impl Runner {
    /// Checks a plan against the live database, and returns the id of the signed evidence.
    pub async fn preflight_plan(&self, caller: &Caller, plan_hash: &str) -> Result<Id> {
        let admission = self.admit(caller, Operation::Preflight { plan_hash }).await?;
        let (Admission { plan, datasource, .. }, Context { store, key, trust }) = (&admission, &*self.context);
        let latest_publication = store.find_latest_publication(&plan.deployment, trust).await?;

        let mut session = datasource.open_session().await?;
        let recorded_publication =
            match StateSchema(datasource).find_last_publication(&mut session, &plan.deployment).await {
                // The preflight reports this, if the plan needs the state schema.
                Err(error) if is_state_inaccessible(&error) => None,
                result => result?,
            };
        let foreign_publication = match recorded_publication {
            Some((number, id)) if !store.has_document(id).await? => Some(number),
            Some(_) | None => None,
        };
        let arguments = RunArguments::new(BTreeMap::new(), self.mask_keys.clone());
        let result = run_preflight(Execution::new(self, datasource, &mut session, plan, &arguments)).await;
        session.release().await;
        result?;

        let evidence = Evidence {
            deployment: plan.deployment.clone(),
            plan: plan.get_id(),
            datasources: plan.list_datasources(),
            after_publication: latest_publication.map_or(0, |publication| publication.number),
            foreign_publication,
        };
        store.record_evidence(&evidence, key, caller.name()).await
    }

    /// Also returns the names of the parameters that the rule declares. Other `parameters` are ignored.
    pub async fn preview_trial(
        &self,
        caller: &Caller,
        trial: &SignedDocument,
        parameters: &BTreeMap<String, String>,
        sample_count: u32,
    ) -> Result<(Preview, Vec<Label>)> {
        let admission = self.admit(caller, Operation::Preview { trial, parameters }).await?;
        let Admission { plan, datasource, parameters, .. } = &admission;
        let mut arguments = RunArguments::new(parameters.clone(), self.mask_keys.clone());
        let mut session = datasource.open_session().await?;
        let revisions = self.masks.list_current_masks(&self.context, &plan.deployment).await?;
        arguments.masks = self.prepare_masks(datasource, &mut session, plan, &revisions).await?;
        let execution = Execution::new(self, datasource, &mut session, plan, &arguments);
        let mut result = apply_time_limit(datasource, run_preview(execution, sample_count)).await?;
        result.run.backend = plan.backend.into();
        session.release().await;
        Ok((result, plan.get_contract().parameters.iter().map(|parameter| parameter.name.clone()).collect()))
    }

    pub async fn run_trial_tests(&self, caller: &Caller, trial: &SignedDocument) -> Result<Vec<TestResult>> {
        let admission = self.admit(caller, Operation::Test { trial }).await?;
        let Admission { plan, datasource, tests, .. } = &admission;
        let mut results = Vec::new();
        for test in tests {
            let parameters = parse_parameters(plan.get_contract(), &test.parameters)?;
            let arguments = RunArguments::new(parameters, Some(MaskKeys::new(TEST_MASKING_SECRET)?));
            let mut session = datasource.open_session().await?;
            let execution = Execution::new(self, datasource, &mut session, plan, &arguments);
            results.push(apply_time_limit(datasource, run_test(execution, test)).await?);
            session.release().await;
        }
        Ok(results)
    }
}
