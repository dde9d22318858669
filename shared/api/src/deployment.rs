//! Checks on a deployment's status message.

use rulebound_core::{Result, ensure};

use crate::proto::GetDeploymentResponse;

impl GetDeploymentResponse {
    /// Fails if the last apply compiled only some of the deployment's plans.
    pub fn require_compiled(&self, name: &str) -> Result<()> {
        ensure!(self.is_compiled, NotTested, "the last apply of `{name}` did not finish; apply it again");
        Ok(())
    }
}
