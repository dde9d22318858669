//! Writes a run's failed rows to the quarantine, and resolves those that no longer fail.

use rulebound_connectors::state::StateSchema;
use rulebound_core::Result;
use rulebound_sql::program::{QuarantineWriter, Redaction, ResolveFilter};

use crate::{backend::FailedRows, execute::Execution};

/// `groups` are those that an incremental run has read. None means the whole source.
pub async fn write_quarantine(
    execution: &mut Execution<'_>,
    writer: &QuarantineWriter,
    failed_rows: &FailedRows,
    groups: Option<&[i64]>,
) -> Result<()> {
    let redaction = &execution.arguments.masks.redaction;
    let hides_group = redaction.hides_group || !failed_rows.has_groups;
    let program = writer.build_program(&Redaction { hides_group, ..redaction.clone() });
    let inserts = program.inserts.iter().filter(|(stage, _)| failed_rows.quarantine_stages.contains(stage));
    let statements: Vec<_> = inserts.map(|(_, insert)| insert).chain(&program.find_unevaluated).collect();
    execution.execute_statements(&statements).await?;

    let ledger = StateSchema(execution.datasource).get_ledger_relation();
    let same_parameter_runs = execution.arguments.parameter_hashes.map(|hashes| (&ledger, hashes));
    // After an incremental read, the rows of lookups stay as they are: they have no group, and are unchanged.
    let batches = match groups {
        Some(groups) => groups.chunks(execution.session.get_group_batch_size()).map(Some).collect(),
        None => vec![None],
    };
    for groups in batches {
        execution.execute_statement(&program.build_resolve(&ResolveFilter { same_parameter_runs, groups })).await?;
    }
    Ok(())
}
