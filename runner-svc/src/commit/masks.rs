//! Keeps plain values from outliving a new or changed mask, in the quarantine and in the target.

use rulebound_connectors::{
    TransactionMode, add_privilege_context,
    mask_records::{MaskRecord, MaskRecordStore},
};
use rulebound_core::{
    Reason, Result, bail,
    names::{Name, format_names},
};
use rulebound_plan::documents::{Id, Partition};

use crate::execute::{Execution, format_count, target::WriteTarget};

/// Commits separately from the run, so that the plain values are removed even if the run then fails.
pub async fn scrub_quarantines(execution: &mut Execution<'_>) -> Result<()> {
    let Some((tables, redaction)) = &execution.arguments.masks.scrub else { return Ok(()) };
    let (session, config) = (&mut *execution.session, &execution.datasource.config);
    let dialect = session.connector.get_dialect();
    for table in tables {
        session.begin(config, TransactionMode::ReadWrite).await?;
        session.redacts_errors = true;
        let scrub = async {
            if !session.run_batch(&redaction.build_probe(dialect, table)).await?.is_empty() {
                let lock_key = Id::hash_bytes(format!("scrub {table} {}", redaction.deployment));
                session.acquire_advisory_locks(&[lock_key], config).await?;
                session.run_batch(&redaction.build_scrub(dialect, table)).await?;
            }
            Result::<()>::Ok(())
        };
        let end_sql = match scrub.await {
            Ok(()) => "COMMIT",
            // The quarantine of an earlier revision may have been dropped.
            Err(error) if error.reason == Reason::MissingRelation => "ROLLBACK",
            Err(error) => return Err(add_privilege_context(format!("SELECT and UPDATE on `{table}`"))(error)),
        };
        session.redacts_errors = false;
        session.run_batch(end_sql).await?;
        session.run_optional_batch(session.connector.build_reset_sql(&[])).await?;
    }
    Ok(())
}

/// The difference between the masks of the target's rows and those of the run.
pub struct MaskChange {
    /// The columns whose mask is new, different or removed.
    pub columns: Vec<Name>,
    /// None if the stored record is current.
    new_record: Option<MaskRecord>,
}

impl MaskChange {
    pub async fn detect(execution: &mut Execution<'_>, target: &WriteTarget<'_>) -> Result<Self> {
        let (masks, dataset) = (&execution.arguments.masks, &target.rule.output.dataset);
        let stored = MaskRecordStore::new(execution.datasource, target.relation).load(execution.session).await?;
        let mut record = stored.clone().unwrap_or_else(|| masks.assumed_record.clone());
        let written_columns = dataset.columns.iter().map(|field| &field.name);
        let columns =
            written_columns.filter(|column| record.get(*column) != masks.record.get(*column)).cloned().collect();
        record.retain(|column, _| dataset.find_column_index(column).is_none());
        record.extend(masks.record.clone());
        Ok(Self { columns, new_record: Some(record).filter(|record| *record != stored.unwrap_or_default()) })
    }

    /// Fails if the target would hold rows from both before and after the change.
    pub(super) async fn check_stale_rows(&self, execution: &mut Execution<'_>, target: &WriteTarget<'_>) -> Result<()> {
        if self.columns.is_empty() {
            return Ok(());
        }
        let row_count = execution.query_count(&target.writer.build_count_stale_masks(&self.columns)).await?;
        if row_count == 0 {
            return Ok(());
        }
        let rebuild = format!("`rulebound run {} --rule {} --rebuild`", execution.plan.deployment, execution.plan.rule);
        let remedy = match &target.rule.output.partition {
            Some(Partition::Window { from, to, .. }) => format!(
                "Run once with `{from}` and `{to}` widened to cover all rows of the target. {rebuild} would delete the rows \
                 of all other windows"
            ),
            Some(Partition::InBatch(_)) | None => {
                format!(
                    "{rebuild} replaces all rows of the target with the result, and deletes those that the result lacks"
                )
            }
        };
        bail!(
            MaskChanged,
            "the mask or masking secret of {} changed, and this run would leave {} of `{}` with values from before; \
             nothing was written. {remedy}",
            format_names(&self.columns),
            format_count(row_count, "row"),
            target.relation,
        )
    }

    pub(super) async fn save_record(&self, execution: &mut Execution<'_>, target: &WriteTarget<'_>) -> Result<()> {
        let Some(record) = &self.new_record else { return Ok(()) };
        MaskRecordStore::new(execution.datasource, target.relation).save(execution.session, record).await
    }
}
