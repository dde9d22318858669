//! Summarizes and prunes a deployment's quarantine tables.

use std::{cmp::Reverse, collections::BTreeSet};

use rulebound_connectors::{Datasource, Session, TransactionMode, add_privilege_context, state::StateSchema};
use rulebound_core::{
    Result,
    names::{Label, Relation},
    types::DataType,
};
use rulebound_plan::documents::{Access, Binding, Deployment};
use rulebound_service::auth::Caller;
use rulebound_sql::{SqlType, program::QuarantineRedaction};

use crate::{profiling::ValueCount, runner::Runner};

/// The quarantined rows that fail one step for one cause.
pub struct QuarantineGroup {
    pub rule: String,
    pub step: String,
    pub column: String,
    pub cause: String,
    pub rows: u64,
    /// The most frequent source values of the column, or whole source rows if the step has no single source column.
    pub commonest: Vec<ValueCount>,
}

/// The quarantined rows of one deployment. A quarantine table may be shared with others.
pub(super) struct QuarantineScope {
    deployment: Label,
    /// The rules that quarantine. No run resolves the rows of any other rule, so those count as resolved.
    rules: Vec<Label>,
    /// Each with its datasource.
    pub tables: BTreeSet<(Label, Relation)>,
}

impl QuarantineScope {
    fn build_still_failing_predicate(&self) -> String {
        let rules: String = self.rules.iter().map(|rule| format!(", '{rule}'")).collect();
        format!("(still_failing AND rule IN (''{rules}))")
    }

    fn build_failing_filter(&self) -> String {
        format!("deployment = '{}' AND {}", self.deployment, self.build_still_failing_predicate())
    }

    fn build_resolved_filter(&self) -> String {
        format!("deployment = '{}' AND NOT {}", self.deployment, self.build_still_failing_predicate())
    }
}

impl Runner {
    /// Returns the groups of rows that still fail, largest first.
    pub async fn list_quarantine(&self, caller: &Caller, deployment: &Label) -> Result<Vec<QuarantineGroup>> {
        caller.require_row_values()?;
        let publication = self.load_authorized_publication(caller, deployment).await?;
        let revision = self.load_published_revision(&publication).await?;
        let scope = self.load_quarantine_scope(&revision).await?;
        // Stored rows are scrubbed only by the first run under a new mask.
        let revisions = self.masks.list_current_masks(&self.context, &revision.name).await?;
        let redaction =
            revisions.iter().filter_map(|masks| masks.quarantine_redaction.clone()).reduce(QuarantineRedaction::merge);
        let mut groups = Vec::new();
        for (name, table) in &scope.tables {
            let datasource = self.datasources.get(name)?;
            let _permit = datasource.acquire_permit()?;
            groups.extend(summarize_table(&datasource, table, &scope, redaction.as_ref()).await?);
        }
        groups.sort_by_key(|group| Reverse(group.rows));
        Ok(groups)
    }

    pub(super) async fn load_quarantine_scope(&self, revision: &Deployment) -> Result<QuarantineScope> {
        let mut rules = self.load_contracts(revision).await?;
        rules.retain(|(_, contract)| contract.output.as_ref().is_some_and(|output| output.quarantines));
        let check_table = |binding: &Binding| {
            self.datasources.check_binding(binding)?;
            Ok((binding.datasource.clone(), binding.relation.clone()))
        };
        let bindings = revision.bindings.iter().filter(|binding| binding.access == Access::Quarantine);
        Ok(QuarantineScope {
            deployment: revision.name.clone(),
            rules: rules.into_iter().map(|(rule, _)| rule.name.clone()).collect(),
            tables: bindings.map(check_table).collect::<Result<_>>()?,
        })
    }
}

async fn summarize_table(
    datasource: &Datasource,
    table: &Relation,
    scope: &QuarantineScope,
    redaction: Option<&QuarantineRedaction>,
) -> Result<Vec<QuarantineGroup>> {
    let dialect = datasource.connector.get_dialect();
    let row = redaction.map_or("source_row".into(), |redaction| redaction.build_redacted_row(dialect));
    let whole_row = format!("CAST({row} AS {})", SqlType::Of(DataType::Text).get_name(dialect));
    let value = format!(
        "left(coalesce({}, {whole_row}), 500)",
        datasource.connector.build_json_field_expression(&row, "column_name")
    );
    let group = "rule, step, column_name, cause";
    let sql = format!(
        "SELECT {group}, total, display_value, value_rows FROM (
             SELECT {group}, display_value, count(*) AS value_rows, sum(count(*)) OVER (PARTITION BY {group}) AS total,
                 row_number() OVER (PARTITION BY {group} ORDER BY count(*) DESC, display_value) AS value_rank
             FROM (SELECT {group}, {value} AS display_value FROM {} WHERE {}) AS failing
             GROUP BY {group}, display_value) AS ranked
         WHERE value_rank <= 5 ORDER BY total DESC, {group}, value_rank LIMIT 2000",
        dialect.quote_relation(table),
        scope.build_failing_filter(),
    );
    let read = async |session: &mut Session| {
        session.redacts_errors = true;
        session.run_batch(&sql).await
    };
    let rows = datasource.run_in_transaction(TransactionMode::ReadOnly, read).await;
    let rows = rows.map_err(add_privilege_context(format!("SELECT on `{table}`")))?;
    let mut groups = Vec::new();
    for group_rows in rows.chunk_by(|left, right| (0..4).all(|index| left.get_text(index) == right.get_text(index))) {
        let Some(first_row) = group_rows.first() else { continue };
        let [rule, step, column, cause] = [0, 1, 2, 3].map(|index| first_row.get_text(index).into());
        let values =
            group_rows.iter().map(|row| Ok(ValueCount { value: row.get_text(5).into(), rows: row.parse_count(6)? }));
        let commonest = values.collect::<Result<_>>()?;
        groups.push(QuarantineGroup { rule, step, column, cause, rows: first_row.parse_count(4)?, commonest });
    }
    Ok(groups)
}

/// Deletes the resolved rows last seen at or before `cutoff`, which is in microseconds since the epoch.
pub(super) async fn delete_resolved_rows(
    datasource: &Datasource,
    session: &mut Session,
    table: &Relation,
    scope: &QuarantineScope,
    cutoff: i64,
) -> Result<u64> {
    let name = datasource.connector.get_dialect().quote_relation(table);
    let cutoff = StateSchema(datasource).format_timestamp_literal(cutoff);
    session.redacts_errors = true;
    let sql = format!("DELETE FROM {name} WHERE {} AND last_seen_at <= {cutoff}", scope.build_resolved_filter());
    session.execute(&sql, &[]).await.map_err(add_privilege_context(format!("DELETE on `{table}`")))
}
