//! Queries for previews and flow tests. They run after the stages are filled, and select only text.

use rulebound_core::{Dialect, keywords, types::DataType};
use rulebound_plan::{StageIndex, documents::Strategy};

use super::{
    Purpose, Redaction, Statement, TargetWriter, build_cast, build_row_count, cast_to_text,
    columns::{TargetColumn, join_columns},
    statement::StatementBuilder,
    tables::CHANGES_TABLE,
};
use crate::{printer::IS_ACTIVE_ROW, stage};

keywords! {
    pub enum ChangeKind {
        Insert = "insert",
        Update = "update",
        Delete = "delete",
    }
}

/// The queries for one kind of change. They read the tables of `find_partitions` and `find_removed`.
pub struct ChangeSample {
    pub kind: ChangeKind,
    pub count_rows: Statement,
    /// Selects three values for each column: the old one, the new one, and NULL unless they differ.
    pub select_rows: Statement,
}

impl TargetWriter {
    pub fn build_change_samples(&self, limit: u32) -> Vec<ChangeSample> {
        let build_sample = |kind: ChangeKind| {
            let mut builder = StatementBuilder::new(self.dialect);
            let clauses = self.build_changed_rows_clause(kind, &mut builder)?;
            let clauses = builder.finish(Purpose::SampleRows, clauses);
            let count_rows = clauses.clone().enclose(&format!("SELECT {} ", build_row_count(self.dialect)), "");
            let select_rows = clauses
                .enclose(&format!("SELECT {} ", self.build_sample_columns(kind)), &self.build_sample_order(kind));
            Some(ChangeSample { kind, count_rows, select_rows: select_rows.with_limit(limit) })
        };
        ChangeKind::ALL.iter().copied().filter_map(build_sample).collect()
    }

    /// Selects all rows of the result.
    pub fn build_select_result(&self) -> Statement {
        let values = join_columns(&self.columns, ", ", |column| {
            cast_to_text(self.dialect, &column.build_staged_value("s"), column.ty)
        });
        Statement::from_text(
            Purpose::SampleRows,
            format!("SELECT {values} FROM {} AS s WHERE s.outcome = 0", self.result_table),
        )
    }

    /// The `FROM` and `WHERE` clauses for the changes of `kind`. Returns none if the strategy makes no such change.
    fn build_changed_rows_clause(&self, kind: ChangeKind, builder: &mut StatementBuilder) -> Option<String> {
        let (result, target, is_new) = (&self.result_table, &self.target_table, self.build_is_new());
        let joined = format!(
            "FROM {result} AS s LEFT JOIN {target} AS t ON {} WHERE {IS_ACTIVE_ROW}",
            self.build_index_join_condition()
        );
        let is_changed = format!("IN (SELECT digest FROM {CHANGES_TABLE})");
        let has_key = !self.key.is_empty();
        match kind {
            ChangeKind::Insert if has_key => Some(format!("{joined} AND {is_new}")),
            ChangeKind::Insert => {
                let digest = self.build_row_digest(TargetColumn::build_expected_value);
                Some(format!("FROM {result} AS s WHERE {IS_ACTIVE_ROW} AND {digest} {is_changed}"))
            }
            ChangeKind::Update => (has_key && self.strategy != Strategy::DeduplicationKey)
                .then(|| format!("{joined} AND NOT {is_new} AND ({})", self.build_is_new_or_changed())),
            ChangeKind::Delete if has_key => {
                self.strategy.can_delete().then(|| self.build_removed_rows_clause(builder))
            }
            ChangeKind::Delete => {
                let digest = self.build_row_digest(TargetColumn::build_stored_value);
                Some(format!("FROM {target} AS t WHERE {} AND {digest} {is_changed}", self.build_is_in_scope(builder)))
            }
        }
    }

    fn build_sample_columns(&self, kind: ChangeKind) -> String {
        join_columns(&self.columns, ", ", |column| {
            let [old, new] = [column.build_stored_value(), column.build_expected_value()]
                .map(|value| format!("left({}, 200)", cast_to_text(self.dialect, &value, column.ty)));
            match kind {
                ChangeKind::Insert => format!("NULL, {new}, NULL"),
                ChangeKind::Update => {
                    format!("{old}, {new}, CASE WHEN {} THEN 'changed' END", column.build_is_changed())
                }
                ChangeKind::Delete => format!("{old}, NULL, NULL"),
            }
        })
    }

    fn build_sample_order(&self, kind: ChangeKind) -> String {
        let key = join_columns(&self.key, ", ", |column| match kind {
            ChangeKind::Insert | ChangeKind::Update => column.build_staged_value("s"),
            ChangeKind::Delete => column.build_stored_value(),
        });
        if key.is_empty() { key } else { format!(" ORDER BY {key}") }
    }
}

/// Selects, as redacted JSON, up to `limit` rows of a stage that have `outcome_code`.
pub fn build_select_failed_rows(
    dialect: Dialect,
    (stage, outcome_code): (StageIndex, u64),
    redaction: &Redaction,
    limit: u32,
) -> Statement {
    let row = build_cast(dialect, &redaction.remove_columns(dialect, "s.source_row"), DataType::Text);
    let text =
        format!("SELECT left({row}, 2000) FROM {} AS s WHERE s.outcome = {outcome_code}", stage::get_table_name(stage));
    Statement::from_text(Purpose::SampleRows, text).with_limit(limit)
}
