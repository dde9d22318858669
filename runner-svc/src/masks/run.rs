//! The masks that apply to one run.

use std::{collections::BTreeSet, sync::Arc};

use rulebound_connectors::mask_records::MaskRecord;
use rulebound_core::{
    Error, Result,
    names::{Name, Relation},
};
use rulebound_plan::documents::{Dataset, Id};
use rulebound_sql::program::{QuarantineRedaction, Redaction};

use super::{DeploymentMasks, MaskKeys};
use crate::verify::VerifiedPlan;

#[derive(Default)]
pub struct RunMasks {
    pub redaction: Redaction,
    /// Target columns that hold plain values which feed a mask.
    pub hidden_target_columns: BTreeSet<Name>,
    /// The masks of the values that this run writes.
    pub record: MaskRecord,
    /// The masks of the rows of a target that has no record, as format 1 kept none.
    pub assumed_record: MaskRecord,
    /// The quarantine tables to scrub before the run.
    pub scrub: Option<(BTreeSet<Relation>, QuarantineRedaction)>,
    /// Whether `record` differs from the masks of the target's rows.
    pub has_changed: bool,
    /// Set if an upstream rule has not yet written an input under the current masks.
    pub stale_input_error: Option<Error>,
}

impl RunMasks {
    /// The first revision is the one that runs. The others only hide further columns.
    pub(super) fn new(
        plan: &VerifiedPlan,
        revisions: &[Arc<DeploymentMasks>],
        keys: Option<&MaskKeys>,
    ) -> Result<Self> {
        let mut masks = Self::default();
        for revision in revisions {
            masks.redaction.merge(revision.get_redaction(plan, plan.get_contract()));
            for dataset in plan.get_contract().output.iter().map(|output| &output.dataset) {
                let hidden = dataset.columns.iter().filter(|field| revision.is_hidden(&dataset.name, &field.name));
                masks.hidden_target_columns.extend(hidden.map(|field| field.name.clone()));
            }
        }
        if let (Some(revision), Some(output)) = (revisions.first(), &plan.get_contract().output) {
            masks.record = build_mask_record(&output.dataset, revision, keys)?;
        }
        Ok(masks)
    }
}

/// Hashes the mask methods of each masked column of `target` and, for `hash`, the secret.
pub(super) fn build_mask_record(
    target: &Dataset,
    revision: &DeploymentMasks,
    keys: Option<&MaskKeys>,
) -> Result<MaskRecord> {
    let secret = keys.map(MaskKeys::compute_digest).transpose()?;
    let methods = revision.list_methods(target).into_iter();
    methods
        .map(|(column, methods)| {
            Ok((column.clone(), Id::hash_json(&(methods, secret.filter(|_| methods.contains("hash"))))?))
        })
        .collect()
}
