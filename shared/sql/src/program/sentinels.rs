//! Sentinels are a few target rows that recent runs wrote. An older copy of the target lacks them, or has other values.

use rulebound_plan::Param;

use super::{
    Purpose, Statement, TargetWriter, cast_to_text,
    columns::{TargetColumn, join_columns},
    tables::CHANGES_TABLE,
};
use crate::{printer::IS_ACTIVE_ROW, syntax::join_sql};

impl TargetWriter {
    /// Selects, as text, up to `limit` keys of the rows that differed from the target.
    pub fn build_select_changed_keys(&self, limit: u32) -> Statement {
        self.build_select_keys(&format!("{CHANGES_TABLE} AS s")).with_limit(limit)
    }

    /// Selects, as text, up to `limit` keys of the result.
    pub fn build_select_result_keys(&self, limit: u32) -> Statement {
        self.build_select_keys(&format!("{} AS s WHERE {IS_ACTIVE_ROW}", self.result_table)).with_limit(limit)
    }

    fn build_select_keys(&self, from_clause: &str) -> Statement {
        let columns = join_columns(&self.key, ", ", |column| {
            cast_to_text(self.dialect, &column.build_staged_value("s"), column.ty)
        });
        Statement::from_text(Purpose::ReadSentinels, format!("SELECT {columns} FROM {from_clause}"))
    }

    /// Selects a digest of each target row that has one of `keys`, which is not empty.
    pub fn build_select_row_digests(&self, keys: &[Vec<String>]) -> Statement {
        self.build_statement(Purpose::ReadSentinels, |builder| {
            let key_rows = keys.iter().map(|key| {
                let values = self.key.iter().zip(key).map(|(column, text)| {
                    format!(
                        "{} AS {}",
                        builder.bind_typed(Param::Value(text.clone()), column.ty),
                        column.get_stage_name()
                    )
                });
                format!("SELECT {}", join_sql(values, ", "))
            });
            format!(
                "SELECT {} FROM ({}) AS s JOIN {} AS t ON {}",
                self.build_row_digest(TargetColumn::build_stored_value),
                join_sql(key_rows, " UNION ALL "),
                self.target_table,
                self.build_index_join_condition(),
            )
        })
    }
}
