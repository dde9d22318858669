//! All differences between the dialects in this crate. No method has a default, so a new dialect must define each.
//!
//! Arguments and results are SQL text. In statements, `t` is the table being written and `s` is a stage.

mod mysql;
mod postgres;

pub use mysql::get_column_type as get_mysql_column_type;
pub use postgres::TIMELINE as POSTGRES_TIMELINE;
use rulebound_core::{Dialect, names::Name, types::DataType};
use rulebound_plan::documents::{Collation, Column, Storage};

use crate::{Function, Op, SqlType};

pub fn get_syntax(dialect: Dialect) -> &'static dyn SqlSyntax {
    match dialect {
        Dialect::Postgres => &postgres::PostgresSyntax,
        Dialect::Mysql => &mysql::MysqlSyntax,
    }
}

/// The name and type of a column of a temporary table. The name is quoted if it needs to be.
pub type ColumnDefinition = (String, DataType);

/// Selects the column types of a temporary table that is loaded with rows.
#[derive(Clone, Copy)]
pub enum LoadedTable {
    /// An imported stage, which has the types that queries use between steps.
    Stage,
    /// Has the types of an ordinary table: it replaces an input in a flow's test, or receives rows from `arrow`.
    Plain,
}

/// An `UPDATE` of the rows of `table` that join with a row of `source`.
pub struct JoinedUpdate<'a> {
    pub table: &'a str,
    pub table_alias: &'a str,
    /// Includes its alias.
    pub source: &'a str,
    pub join_condition: &'a str,
    pub source_filter: &'a str,
    /// Each column with its new value.
    pub assignments: &'a [(String, String)],
}

/// The SQL with which `incremental: changes` finds rows by the transaction that wrote them.
pub struct TransactionIdSql {
    /// Selects the oldest running transaction and the identity of the source's storage. Its parameters are the quoted
    /// relation and a JSON array of column names.
    pub read_source_state: String,
    /// The predicate for changed rows, before and after the placeholder of the watermark.
    pub changed_predicate: [&'static str; 2],
}

pub trait SqlSyntax: Sync {
    fn get_parser_dialect(&self) -> &'static dyn sqlparser::dialect::Dialect;
    /// Returns none if the dialect has no such function.
    fn get_function_name(&self, function: Function) -> Option<&'static str>;
    /// The type name in a `CAST`.
    fn get_cast_type(&self, ty: SqlType) -> String;
    /// Whether the dialect has the pattern match and concatenation operators of [`crate::Infix`].
    fn has_text_operators(&self) -> bool;
    /// Whether the dialect has [`Op::ConvertToUtf8`].
    fn has_charset_conversion(&self) -> bool;
    /// Whether no session setting can change the meaning of an escaped backslash in a literal.
    fn allows_backslash_in_literal(&self) -> bool;
    /// The clause that keeps the planner from merging a subquery into its parent.
    fn get_optimization_fence(&self) -> &'static str;
    fn get_concat_op(&self) -> Op;

    /// The native type of a column with [`Storage::Float`].
    fn get_float_type<'a>(&self, column: &'a Column) -> &'a str;
    /// Whether a 4-byte float below 2^24 is cast to text as its shortest decimal.
    fn prints_shortest_float(&self) -> bool;

    /// Converts a placeholder to text.
    fn build_text_parameter(&self, placeholder: &str) -> String;
    /// The SHA-256 of `text`, in hex.
    fn build_sha256(&self, text: &str) -> String;
    /// Encodes a binary value as lowercase hex.
    fn build_hex(&self, value: &str) -> String;
    /// An unambiguous text encoding of a comma-separated list of values.
    fn build_row_text(&self, values: &str) -> String;
    /// A `bigint` hash of a comma-separated list of values.
    fn build_row_hash(&self, values: &str) -> String;
    fn build_is_distinct(&self, left: &str, right: &str) -> String;
    /// A NULL test of a source column whose result does not depend on the query plan.
    fn build_is_null(&self, column: &str) -> String;
    /// `numbers` is a comma-separated list that is not empty.
    fn build_in_list(&self, value: &str, numbers: &str) -> String;
    /// `keys` is not empty.
    fn build_remove_json_keys(&self, object: &str, keys: &[&Name]) -> String;
    /// `keys` is not empty.
    fn build_has_any_json_key(&self, object: &str, keys: &[&Name]) -> String;

    /// Casts a staged value to a type that a column with `storage` accepts.
    fn cast_to_storage(&self, value: &str, storage: &Storage) -> String;
    /// Reads `value` of `column`, declared as `ty`, so that it compares by code point under any collation.
    fn build_exact_operand(&self, value: &str, ty: DataType, column: &Column) -> String;
    /// Converts a staged value so that its comparison with a column under `collation` can use an index. Returns none
    /// if no conversion is needed.
    fn build_index_operand(&self, value: &str, collation: &Collation) -> Option<String>;
    /// Converts a staged value so that it is ordered like a parameter of type `ty`.
    fn build_range_operand(&self, value: &str, ty: DataType) -> String;
    /// Converts a column that stores instants to timestamps in UTC, in any session zone. Other columns are unchanged.
    fn convert_stored_to_utc(&self, column: &str, storage: &Storage) -> String;
    /// Converts a timestamp in UTC so that it compares with a column that stores instants.
    fn convert_bound_from_utc(&self, timestamp: &str) -> String;
    /// A table expression with `columns` of `view`, to which [`Self::convert_stored_to_utc`] applies exactly.
    fn build_exact_view_source(&self, view: &str, columns: &str) -> String;
    /// Converts a value to one representation, whether it is staged or stored.
    fn normalize_value(&self, value: &str, ty: DataType) -> String;

    /// The text that precedes the query of a temporary table. `columns` and `indexed_column` are ignored by a dialect
    /// that infers exact types and joins by hash.
    fn build_create_table_as(&self, table: &str, columns: &[ColumnDefinition], indexed_column: Option<&str>) -> String;
    fn build_create_empty_table(&self, table: &str, columns: &[ColumnDefinition], usage: LoadedTable) -> String;
    /// The type of a stage's column that holds result values of type `ty` unchanged.
    fn get_result_type(&self, ty: DataType) -> DataType;
    /// Reads `value` of a column with `storage` in the form that the connector decodes.
    fn build_scanned_value(&self, value: &str, storage: &Storage) -> String;
    /// The start of the command that appends rows to the comma-separated `columns` of `table`.
    fn build_bulk_load(&self, table: &str, columns: &str) -> String;
    /// Replaces `["text"]` under `key` in each `source_row` of `table` by that double. Returns none if the dialect parses
    /// every JSON number exactly.
    fn build_restore_json_double(&self, table: &str, key: &Name) -> Option<String>;
    fn build_joined_update(&self, update: &JoinedUpdate) -> String;
    /// Deletes the rows of `table` (`t`) that join with a row of `source` (`s`).
    fn build_joined_delete(&self, table: &str, source: &str, join_condition: &str) -> String;
    /// Deletes the rows of `table` (`t`) that satisfy `condition`.
    fn build_delete(&self, table: &str, condition: &str) -> String;
    /// Starts the clause of an `INSERT ... SELECT` that updates an existing row, with an assignment that copies
    /// `column` from the selected row `source_alias`.
    fn build_upsert_clause(&self, key: &[&str], column: &str, source_alias: &str) -> String;
    /// Returns none if rows have no visible transaction id.
    fn get_transaction_id_sql(&self) -> Option<TransactionIdSql>;
}

/// Quotes a name or a label as a string literal. Neither can contain a backslash.
pub fn quote_literal(name: &str) -> String {
    format!("'{}'", name.replace('\'', "''"))
}

pub fn join_sql(parts: impl IntoIterator<Item = String>, separator: &str) -> String {
    parts.into_iter().collect::<Vec<_>>().join(separator)
}
