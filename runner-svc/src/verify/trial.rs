//! Verifies the signed trial of a preview or a test, whose plan must not write.

use rulebound_core::{Result, ensure};
use rulebound_plan::{
    documents::{Test, Trial},
    signing::{SignedDocument, TrustedKeys},
};

use super::VerifiedPlan;

/// The runner has not signed a trial's snapshots, so the caller must verify or create their relations.
pub fn verify_trial(signed_trial: &SignedDocument, trust: &TrustedKeys) -> Result<(VerifiedPlan, Vec<Test>)> {
    let Trial { plan, contract, snapshots, tests } = signed_trial.verify_signature::<Trial>(trust)?.document;
    ensure!(contract.get_incremental().is_none(), SqlRefused, "a trial would advance its rule's checkpoint");
    let plan = VerifiedPlan::new(signed_trial.id, plan, contract, snapshots)?;
    Ok((VerifiedPlan { is_trial: true, ..plan }, tests))
}
