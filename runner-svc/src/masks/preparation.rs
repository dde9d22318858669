//! Gathers what a run must know of its deployment's masks, from the store, the ledger and the catalog.

use std::sync::Arc;

use rulebound_connectors::{
    Datasource, Session,
    mask_records::{MaskRecord, MaskRecordStore},
    state::StateSchema,
};
use rulebound_core::{
    Error, Reason, Result,
    names::{Label, Name, format_names},
};
use rulebound_plan::documents::{Access, Dataset};
use rulebound_service::Context;

use super::{DeploymentMasks, RunMasks, TableWriter, run::build_mask_record};
use crate::{runner::Runner, verify::VerifiedPlan};

impl Runner {
    /// The first of `revisions` is the one that runs.
    pub async fn prepare_masks(
        &self,
        datasource: &Datasource,
        session: &mut Session,
        plan: &VerifiedPlan,
        revisions: &[Arc<DeploymentMasks>],
    ) -> Result<RunMasks> {
        let revisions = self.merge_partitions(datasource, session, plan, revisions).await?;
        let mut masks = RunMasks::new(plan, &revisions, self.mask_keys.as_ref())?;
        let (Some(target), Some(output), Some(revision)) =
            (plan.get_target(), &plan.get_contract().output, revisions.first())
        else {
            return Ok(masks);
        };
        masks.stale_input_error = self.find_stale_input(datasource, session, plan, revision).await?;
        if masks.stale_input_error.is_some() {
            // A preview would show the input's plain values.
            masks.hidden_target_columns.extend(masks.record.keys().cloned());
        }
        if masks.record.is_empty() && masks.redaction.columns.is_empty() {
            return Ok(masks);
        }
        let stored_record = MaskRecordStore::new(datasource, &target.relation).load(session).await?;
        if stored_record.is_none() && !masks.record.is_empty() {
            let writer = TableWriter { rule: &plan.rule, binding: target, dataset: &output.dataset };
            masks.assumed_record = self.infer_mask_record(datasource, session, plan, &writer, &masks.record).await?;
        }
        let previous_record = stored_record.as_ref().unwrap_or(&masks.assumed_record);
        let is_changed = |column: &Name| previous_record.get(column) != masks.record.get(column);
        let has_key_changed = output.dataset.key.iter().any(is_changed);
        masks.has_changed = output.dataset.columns.iter().any(|field| is_changed(&field.name));
        if let Some(mut redaction) = revision.quarantine_redaction.clone() {
            let mut rule_redaction = masks.redaction.clone();
            // Stored group numbers are hashes of the key's earlier, plain values.
            rule_redaction.hides_group |= has_key_changed;
            redaction.by_rule.insert(plan.rule.clone(), rule_redaction);
            let mut bindings = revision.list_bindings().to_vec();
            if stored_record.unwrap_or_default() != masks.record {
                // The deployment may have moved its quarantine, or stopped using it.
                let published =
                    self.context.store.list_published_revisions(&plan.deployment, &self.context.trust).await?;
                bindings.extend(published.into_iter().flat_map(|revision| revision.bindings));
            }
            bindings.retain(|binding| {
                binding.access == Access::Quarantine
                    && binding.datasource == datasource.name
                    && self.datasources.check_binding(binding).is_ok()
            });
            masks.scrub = Some((bindings.into_iter().map(|binding| binding.relation).collect(), redaction));
        }
        Ok(masks)
    }

    /// Makes each input of the plan share the masks of its partitions and parent tables.
    async fn merge_partitions(
        &self,
        datasource: &Datasource,
        session: &mut Session,
        plan: &VerifiedPlan,
        revisions: &[Arc<DeploymentMasks>],
    ) -> Result<Vec<Arc<DeploymentMasks>>> {
        let mut revisions = revisions.to_vec();
        if revisions.iter().all(|revision| revision.quarantine_redaction.is_none()) {
            return Ok(revisions);
        }
        let inputs: Vec<_> = plan.get_relations().list_inputs().map(|input| &input.binding).collect();
        for input in inputs {
            let mut catalog_session = CatalogSession::open(self, (datasource, session), &input.datasource).await?;
            let (input_datasource, session) = catalog_session.get_parts();
            let aliases = input_datasource.connector.list_overlapping_tables(session, &input.relation).await?;
            catalog_session.release().await;
            for revision in &mut revisions {
                if let Some(merged) = revision.merge_source_aliases(&input.dataset, &aliases)? {
                    *revision = Arc::new(merged);
                }
            }
        }
        Ok(revisions)
    }

    /// Returns an error for the first input that an upstream rule last wrote under other masks. A run on such an input
    /// would record the current masks for values that have not passed through them.
    async fn find_stale_input(
        &self,
        datasource: &Datasource,
        session: &mut Session,
        plan: &VerifiedPlan,
        revision: &DeploymentMasks,
    ) -> Result<Option<Error>> {
        let inputs: Vec<&Dataset> = plan.get_contract().list_inputs().collect();
        for input in inputs {
            let Some(writer) = revision.find_writer(&input.name) else { continue };
            let expected = build_mask_record(writer.dataset, revision, self.mask_keys.as_ref())?;
            let mut catalog_session =
                CatalogSession::open(self, (datasource, session), &writer.binding.datasource).await?;
            let (input_datasource, session) = catalog_session.get_parts();
            let actual = match MaskRecordStore::new(input_datasource, &writer.binding.relation).load(session).await? {
                Some(record) => record,
                None if expected.is_empty() => MaskRecord::new(),
                None => self.infer_mask_record(input_datasource, session, plan, &writer, &expected).await?,
            };
            catalog_session.release().await;
            let is_stale = |column: &&Name| {
                input.find_column_index(column).is_some() && actual.get(*column) != expected.get(*column)
            };
            let columns: Vec<&Name> = writer.dataset.columns.iter().map(|field| &field.name).filter(is_stale).collect();
            if !columns.is_empty() {
                return Ok(Some(Reason::MaskChanged.with_message(format!(
                    "the input `{}` has not been written under the current mask or masking secret of {}; nothing was \
                     written. Run `rulebound run {} --rule {}` first",
                    writer.binding.relation,
                    format_names(columns),
                    plan.deployment,
                    writer.rule,
                ))));
            }
        }
        Ok(None)
    }

    /// Infers the masks of a table without a record, as format 1 kept none, from its writer's last committed run.
    async fn infer_mask_record(
        &self,
        datasource: &Datasource,
        session: &mut Session,
        plan: &VerifiedPlan,
        writer: &TableWriter<'_>,
        current_record: &MaskRecord,
    ) -> Result<MaskRecord> {
        let Context { store, trust, .. } = &*self.context;
        let last_run = StateSchema(datasource).find_last_run(session, &plan.deployment, writer.rule).await?;
        let load_masks = async {
            let Some(run) = last_run else { return Ok(None) };
            let Some(publication) = store.find_publication(&plan.deployment, run.publication, trust).await? else {
                return Ok(None);
            };
            self.masks.get_masks(&self.context, publication.revision).await.map(Some)
        };
        // The publication's signing key may have been retired since.
        let previous =
            load_masks.await.or_else(|error: Error| if error.reason.is_refusal() { Ok(None) } else { Err(error) });
        match previous? {
            Some(previous) => build_mask_record(writer.dataset, &previous, self.mask_keys.as_ref()),
            // The ledger has been pruned, and this plan ran before the upgrade.
            None if plan.is_format_1() => Ok(current_record.clone()),
            None => Ok(MaskRecord::new()),
        }
    }
}

/// A session in the datasource of an input.
enum CatalogSession<'a> {
    /// The run's own.
    Local(&'a Datasource, &'a mut Session),
    Remote(Arc<Datasource>, Box<Session>),
}

impl<'a> CatalogSession<'a> {
    async fn open(
        runner: &Runner,
        (datasource, session): (&'a Datasource, &'a mut Session),
        name: &Label,
    ) -> Result<Self> {
        if datasource.name == *name {
            return Ok(Self::Local(datasource, session));
        }
        let remote = runner.datasources.get(name)?;
        let session = remote.open_session().await?;
        Ok(Self::Remote(remote, Box::new(session)))
    }

    fn get_parts(&mut self) -> (&Datasource, &mut Session) {
        match self {
            Self::Local(datasource, session) => (datasource, session),
            Self::Remote(datasource, session) => (datasource, session),
        }
    }

    async fn release(self) {
        match self {
            Self::Local(..) => {}
            Self::Remote(_, session) => session.release().await,
        }
    }
}
