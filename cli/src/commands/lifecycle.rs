//! Commands that change a deployment's publication, and `prune`.

use rulebound_api::proto::*;
use rulebound_client::CallResult;
use rulebound_core::Result;

use super::Session;
use crate::output::{plans::print_publication, print_stdout};

impl Session {
    pub async fn publish_plans(
        &self,
        deployment: String,
        reviewed_hashes: Vec<String>,
        after_number: u32,
    ) -> Result<()> {
        let response = self.clients.publish_applied_plans(&deployment, reviewed_hashes, after_number).await?;
        self.format.print_result(response, |response| print_publication(response.publication));
        Ok(())
    }

    pub async fn revoke_deployment(&self, deployment: String) -> Result<()> {
        let response = self.clients.compiler()?.revoke(RevokeRequest { deployment }).await.into_message()?;
        self.format.print_result(response, |response| print_publication(response.publication));
        Ok(())
    }

    pub async fn roll_back_deployment(&self, deployment: String, from_number: u32) -> Result<()> {
        let response =
            self.clients.compiler()?.rollback(RollbackRequest { deployment, from_number }).await.into_message()?;
        self.format.print_result(response, |RollbackResponse { publication: current, was_repeated }| {
            if let Some(Publication { deployment, number, .. }) = current.as_ref().filter(|_| was_repeated) {
                print_stdout(format!(
                    "nothing changed: publication {number} is already a rollback. To go back further, run \
                     `rulebound rollback {deployment} --from {number}`"
                ));
            }
            print_publication(current);
        });
        Ok(())
    }

    pub async fn retire_rule_version(&self, rule_version_id: String) -> Result<()> {
        let response = self
            .clients
            .compiler()?
            .retire_rule_version(RetireRuleVersionRequest { rule_version_id })
            .await
            .into_message()?;
        self.format.print_result(response, |response| {
            print_stdout("the rule version is retired");
            response.publications.into_iter().map(Some).for_each(print_publication);
        });
        Ok(())
    }

    pub async fn prune_history(&self, deployment: String) -> Result<()> {
        let response = self.clients.runner()?.prune(PruneRequest { deployment }).await.into_message()?;
        self.format.print_result(response, |PruneResponse { runs, ledger_rows, quarantine_rows }| {
            print_stdout(format!(
                "deleted {runs} runs, {ledger_rows} ledger rows and {quarantine_rows} quarantined rows"
            ))
        });
        Ok(())
    }
}
