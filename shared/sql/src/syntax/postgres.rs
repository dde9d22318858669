//! The syntax of PostgreSQL.

use rulebound_core::{Dialect, names::Name, types::DataType};
use rulebound_plan::documents::{Collation, Column, Storage};
use sqlparser::dialect::PostgreSqlDialect;

use super::{ColumnDefinition, JoinedUpdate, LoadedTable, SqlSyntax, TransactionIdSql, join_sql, quote_literal};
use crate::{Function, Infix, Op, SqlType};

/// The current timeline. After a promotion, `pg_control_checkpoint()` lags until the next checkpoint.
pub const TIMELINE: &str = "CASE WHEN pg_is_in_recovery() \
    THEN greatest((SELECT timeline_id FROM pg_control_checkpoint()), (SELECT min_recovery_end_timeline FROM pg_control_recovery())) \
    ELSE CAST(CAST('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8) AS BIT(32)) AS INTEGER) END";

pub struct PostgresSyntax;

fn build_key_array(keys: &[&Name]) -> String {
    format!("ARRAY[{}]", join_sql(keys.iter().map(|key| quote_literal(key)), ", "))
}

impl SqlSyntax for PostgresSyntax {
    fn get_parser_dialect(&self) -> &'static dyn sqlparser::dialect::Dialect {
        &PostgreSqlDialect {}
    }

    fn get_function_name(&self, function: Function) -> Option<&'static str> {
        function.get_names().postgres
    }

    fn get_cast_type(&self, ty: SqlType) -> String {
        let name = match ty {
            SqlType::Of(DataType::Decimal { precision, scale }) => return format!("DECIMAL({precision},{scale})"),
            SqlType::Of(DataType::Boolean) => "BOOLEAN",
            SqlType::Of(DataType::Smallint) => "SMALLINT",
            SqlType::Of(DataType::Integer) => "INTEGER",
            SqlType::Of(DataType::Bigint) => "BIGINT",
            SqlType::Of(DataType::Double) => "DOUBLE PRECISION",
            SqlType::Of(DataType::Text | DataType::Varchar(_)) => "TEXT",
            SqlType::Of(DataType::Date) => "DATE",
            SqlType::Of(DataType::Time) => "TIME",
            SqlType::Of(DataType::Timestamp) => "TIMESTAMP",
            SqlType::Of(DataType::Timestamptz) => "TIMESTAMPTZ",
            SqlType::Of(DataType::Uuid) => "UUID",
            SqlType::Of(DataType::Json) => "JSONB",
            SqlType::Of(DataType::Binary) => "BYTEA",
            SqlType::Numeric => "NUMERIC",
            SqlType::Real => "REAL",
        };
        name.into()
    }

    fn has_text_operators(&self) -> bool {
        true
    }

    fn has_charset_conversion(&self) -> bool {
        false
    }

    fn allows_backslash_in_literal(&self) -> bool {
        false
    }

    /// The quoted offset becomes a constant early enough for the planner to keep the query parallel.
    fn get_optimization_fence(&self) -> &'static str {
        " OFFSET '0'"
    }

    fn get_concat_op(&self) -> Op {
        Op::Infix(Infix::Concat)
    }

    /// `native` may be the name of a domain.
    fn get_float_type<'a>(&self, _: &'a Column) -> &'a str {
        "real"
    }

    /// From 2^24, a shortest decimal may lie halfway between two floats, and PostgreSQL then prints a longer one.
    fn prints_shortest_float(&self) -> bool {
        true
    }

    fn build_text_parameter(&self, placeholder: &str) -> String {
        format!("CAST({placeholder} AS TEXT)")
    }

    fn build_sha256(&self, text: &str) -> String {
        self.build_hex(&format!("sha256(textsend({text}))"))
    }

    fn build_hex(&self, value: &str) -> String {
        format!("encode({value}, 'hex')")
    }

    fn build_row_text(&self, values: &str) -> String {
        format!("CAST(ROW({values}) AS TEXT)")
    }

    fn build_row_hash(&self, values: &str) -> String {
        format!("hashtextextended({} COLLATE \"C\", 0)", self.build_row_text(values))
    }

    fn build_is_distinct(&self, left: &str, right: &str) -> String {
        format!("{left} IS DISTINCT FROM {right}")
    }

    fn build_is_null(&self, column: &str) -> String {
        format!("{column} IS NULL")
    }

    fn build_in_list(&self, value: &str, numbers: &str) -> String {
        format!("{value} = ANY ('{{{numbers}}}')")
    }

    fn build_remove_json_keys(&self, object: &str, keys: &[&Name]) -> String {
        format!("(CAST({object} AS JSONB) - {})", build_key_array(keys))
    }

    fn build_has_any_json_key(&self, object: &str, keys: &[&Name]) -> String {
        format!("jsonb_exists_any(CAST({object} AS JSONB), {})", build_key_array(keys))
    }

    fn cast_to_storage(&self, value: &str, storage: &Storage) -> String {
        let type_name = match storage {
            Storage::Enum { named: Some(named), .. } => Dialect::Postgres.quote_relation(named),
            Storage::Text { padded: true, .. } => "BPCHAR".into(),
            Storage::Json { verbatim: true } => "JSON".into(),
            Storage::Json { verbatim: false } => "JSONB".into(),
            _ => return value.into(),
        };
        format!("CAST({value} AS {type_name})")
    }

    fn build_exact_operand(&self, value: &str, ty: DataType, _: &Column) -> String {
        if ty.is_text() || ty == DataType::Json {
            format!("(CAST({value} AS TEXT) COLLATE \"C\")")
        } else {
            value.into()
        }
    }

    fn build_index_operand(&self, _: &str, _: &Collation) -> Option<String> {
        None
    }

    fn build_range_operand(&self, value: &str, ty: DataType) -> String {
        match ty {
            DataType::Text | DataType::Varchar(_) => format!("({value} COLLATE \"C\")"),
            DataType::Uuid => format!("CAST({value} AS UUID)"),
            _ => value.into(),
        }
    }

    fn convert_stored_to_utc(&self, column: &str, storage: &Storage) -> String {
        match storage {
            Storage::Timestamptz { .. } => format!("({column} AT TIME ZONE 'UTC')"),
            _ => column.into(),
        }
    }

    fn convert_bound_from_utc(&self, timestamp: &str) -> String {
        format!("({timestamp} AT TIME ZONE 'UTC')")
    }

    fn build_exact_view_source(&self, view: &str, _: &str) -> String {
        view.into()
    }

    fn normalize_value(&self, value: &str, ty: DataType) -> String {
        match ty {
            DataType::Json | DataType::Text | DataType::Varchar(_) => value.into(),
            DataType::Decimal { .. } => format!("trim_scale(CAST({value} AS NUMERIC))"),
            _ => format!("CAST({value} AS {})", self.get_cast_type(SqlType::Of(ty))),
        }
    }

    fn build_create_table_as(&self, table: &str, _: &[ColumnDefinition], _: Option<&str>) -> String {
        format!("CREATE TEMPORARY TABLE {table} ON COMMIT DROP AS\n")
    }

    fn build_create_empty_table(&self, table: &str, columns: &[ColumnDefinition], usage: LoadedTable) -> String {
        let build_definition = |(name, ty): &ColumnDefinition| match (usage, ty) {
            (LoadedTable::Stage, DataType::Text | DataType::Uuid | DataType::Json) => {
                format!("{name} TEXT COLLATE \"C\"")
            }
            (LoadedTable::Stage | LoadedTable::Plain, _) => {
                format!("{name} {}", self.get_cast_type(SqlType::Of(*ty)))
            }
        };
        format!(
            "CREATE TEMPORARY TABLE {table} ({}) ON COMMIT DROP",
            join_sql(columns.iter().map(build_definition), ", ")
        )
    }

    /// `jsonb` would normalize a document that goes to a `json` column.
    fn get_result_type(&self, ty: DataType) -> DataType {
        if ty == DataType::Json { DataType::Text } else { ty }
    }

    fn build_scanned_value(&self, value: &str, storage: &Storage) -> String {
        match storage {
            Storage::Text { padded: true, .. } | Storage::Json { .. } => format!("CAST({value} AS TEXT)"),
            _ => value.into(),
        }
    }

    fn build_bulk_load(&self, table: &str, columns: &str) -> String {
        format!("COPY {table} ({columns}) FROM STDIN (FORMAT binary)")
    }

    fn build_restore_json_double(&self, _: &str, _: &Name) -> Option<String> {
        None
    }

    fn build_joined_update(&self, update: &JoinedUpdate) -> String {
        let JoinedUpdate { table, table_alias, source, join_condition, source_filter, assignments } = update;
        let assignments = join_sql(assignments.iter().map(|(column, value)| format!("{column} = {value}")), ", ");
        format!(
            "UPDATE {table} AS {table_alias} SET {assignments}\nFROM {source} WHERE {source_filter} AND {join_condition}"
        )
    }

    fn build_joined_delete(&self, table: &str, source: &str, join_condition: &str) -> String {
        format!("DELETE FROM {table} AS t USING {source} AS s WHERE {join_condition}")
    }

    fn build_delete(&self, table: &str, condition: &str) -> String {
        format!("DELETE FROM {table} AS t WHERE {condition}")
    }

    fn build_upsert_clause(&self, key: &[&str], column: &str, _: &str) -> String {
        format!("ON CONFLICT ({}) DO UPDATE SET {column} = excluded.{column}", key.join(", "))
    }

    fn get_transaction_id_sql(&self) -> Option<TransactionIdSql> {
        // Transaction ids are meaningless in another cluster or timeline, in files attached from another table, and
        // for a column that was swapped in or redefined.
        let read_source_state = format!(
            "SELECT CAST(pg_snapshot_xmin(pg_current_snapshot()) AS TEXT), \
            (SELECT string_agg(concat(c.oid, ':', c.relfilenode), ' ' ORDER BY c.oid) FROM pg_class AS c \
            WHERE c.oid = ANY (ARRAY(SELECT CAST(relid AS OID) FROM pg_partition_tree(to_regclass($1))) \
            || CAST(to_regclass($1) AS OID))) || (SELECT concat(' ', system_identifier) FROM pg_control_system()) \
            || concat(' ', {TIMELINE}) \
            || (SELECT string_agg(concat(' ', attnum, pg_get_expr(adbin, adrelid)), '' ORDER BY attname) FROM pg_attribute \
            LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum AND attgenerated <> '' \
            WHERE attrelid = to_regclass($1) AND attname IN (SELECT json_array_elements_text(CAST($2 AS JSON))))"
        );
        // `xmin` has the low 32 bits of the transaction id.
        let changed_predicate =
            ["((CAST(CAST(s.xmin AS TEXT) AS BIGINT) - CAST(", " AS BIGINT)) & 4294967295) < 2147483648"];
        Some(TransactionIdSql { read_source_state, changed_predicate })
    }
}
