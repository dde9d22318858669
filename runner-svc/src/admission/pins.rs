//! The versions that a caller expects a dispatch to run.

use rulebound_core::{Result, ensure};
use rulebound_plan::documents::{Publication, PublishedPlan};
use rulebound_store::Run;

use crate::verify::VerifiedPlan;

/// `None` accepts any value. Text is compared without case.
pub struct Pins {
    pub publication: Option<u32>,
    pub plan_hash: Option<String>,
    pub rule_version_id: Option<String>,
    pub write_strategy: Option<String>,
}

impl Pins {
    pub(super) fn check_published_plan(
        &self,
        publication: &Publication,
        entry: &PublishedPlan,
        plan: &VerifiedPlan,
    ) -> Result<()> {
        let strategy = plan.get_contract().output.as_ref().map_or("none", |output| output.strategy.as_str());
        check_pin("publication", self.publication, publication.number)?;
        check_pin("plan", self.plan_hash.as_ref(), entry.plan)?;
        check_pin("rule version", self.rule_version_id.as_ref(), entry.rule_version)?;
        check_pin("write strategy", self.write_strategy.as_ref(), strategy)
    }

    /// A caller who pins a plan must not get the result of another plan.
    pub fn check_earlier_run(&self, run: &Run) -> Result<()> {
        check_pin("plan of this request id's run", self.plan_hash.as_ref(), &run.plan_hash)
    }
}

fn check_pin(subject: &str, expected: Option<impl ToString>, actual: impl ToString) -> Result<()> {
    let actual = actual.to_string();
    ensure!(
        expected.is_none_or(|expected| expected.to_string().eq_ignore_ascii_case(&actual)),
        PinMismatch,
        "the {subject} is {actual}, not the one that the caller expects"
    );
    Ok(())
}
