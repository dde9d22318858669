//! Keeps the writes to a target from reaching other rows through foreign key actions.

use rulebound_connectors::IncomingForeignKey;
use rulebound_core::{Result, bail, names::Name};
use rulebound_plan::documents::{Binding, Strategy, TableSchema};

use crate::execute::{Execution, target::WriteTarget};

/// The order of the statements that write a target.
#[derive(Clone, Copy, PartialEq)]
pub enum WriteOrder {
    DeletesFirst,
    /// For a target that references itself, where an intermediate state may violate the foreign key or trigger its action.
    DeletesFirstOrInsertsFirst,
}

/// Rejects a target whose deletes or updates would cascade. `live_schema` is that of the target.
pub async fn check_cascades(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    live_schema: Option<&TableSchema>,
) -> Result<WriteOrder> {
    let (binding, dataset, strategy) = (target.rule.target, &target.rule.output.dataset, target.writer.get_strategy());
    let keys = execution.datasource.connector.list_incoming_foreign_keys(execution.session, target.relation).await?;
    let is_assigned = |name: &Name| dataset.find_column_index(name).is_some() && !dataset.key.contains(name);
    let may_be_updated = |name: &String| {
        // Any update may change a generated column.
        let column = live_schema.and_then(|schema| schema.find_column(name));
        target.program.update.is_some()
            && column.is_none_or(|column| is_assigned(&column.name) || !column.is_writable(true))
    };
    let find_action = |key: &IncomingForeignKey| {
        // Under `replace` every row of the target is read back, which detects a cascade within it.
        if key.is_self_reference && strategy == Strategy::Replace {
            None
        } else if key.cascades_on_delete && strategy.can_delete() {
            Some("ON DELETE")
        } else {
            (key.cascades_on_update && key.referenced_columns.iter().any(may_be_updated)).then_some("ON UPDATE")
        }
    };
    let cascade = keys.iter().find_map(|key| Some((&key.referencing_table, find_action(key)?)));
    if let Some((table, action)) = cascade.filter(|_| !binding.allow_cascade) {
        bail!(
            CascadeNotAllowed,
            "`{table}` references `{}` with an {action} action, so `{strategy}` could delete or change its rows; \
             nothing was written. Change the foreign key to RESTRICT, or set `allow_cascade: true` for `{}` in the \
             deployment file",
            target.relation,
            binding.dataset
        );
    }
    let references_itself = keys.iter().any(|key| key.is_self_reference);
    Ok(if references_itself { WriteOrder::DeletesFirstOrInsertsFirst } else { WriteOrder::DeletesFirst })
}

/// Required before a delete, because [`check_cascades`] cannot see the foreign keys that the catalog hides.
pub async fn require_visible_foreign_keys(execution: &mut Execution<'_>, target: &Binding) -> Result<()> {
    if target.allow_cascade {
        return Ok(());
    }
    execution.datasource.connector.require_visible_foreign_keys(execution.session, &target.relation).await
}
