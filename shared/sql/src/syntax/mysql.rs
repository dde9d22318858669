//! The syntax of MySQL.

use rulebound_core::{Dialect, names::Name, types::DataType};
use rulebound_plan::documents::{Collation, Column, Storage};
use sqlparser::dialect::MySqlDialect;

use super::{ColumnDefinition, JoinedUpdate, LoadedTable, SqlSyntax, TransactionIdSql, join_sql, quote_literal};
use crate::{Function, Op, SqlType};

const BINARY_COLLATION: &str = "utf8mb4_0900_bin";

pub struct MysqlSyntax;

/// The type name in a column definition.
pub fn get_column_type(ty: DataType) -> String {
    match ty {
        DataType::Boolean => "TINYINT(1)".into(),
        DataType::Smallint | DataType::Integer | DataType::Bigint => ty.to_string().to_uppercase(),
        DataType::Text => "LONGTEXT".into(),
        DataType::Varchar(length) => format!("VARCHAR({length})"),
        DataType::Uuid => "CHAR(36)".into(),
        DataType::Binary => "LONGBLOB".into(),
        DataType::Decimal { .. }
        | DataType::Double
        | DataType::Date
        | DataType::Time
        | DataType::Timestamp
        | DataType::Timestamptz
        | DataType::Json => MysqlSyntax.get_cast_type(SqlType::Of(ty)),
    }
}

fn build_json_paths(keys: &[&Name]) -> String {
    join_sql(keys.iter().map(|key| quote_literal(&format!("$.\"{key}\""))), ", ")
}

/// A server may require a primary key, and may default to another engine or character set.
fn build_create_table(table: &str, columns: &[ColumnDefinition], indexed_column: Option<&str>) -> String {
    let columns = columns.iter().map(|(name, ty)| format!(", {name} {}", get_column_type(*ty)));
    let definitions = join_sql(columns.chain(indexed_column.map(|column| format!(", KEY ({column})"))), "");
    format!(
        "CREATE TEMPORARY TABLE {table} (rb_row BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY{definitions}) \
         ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARSET=utf8mb4 COLLATE={BINARY_COLLATION}"
    )
}

impl SqlSyntax for MysqlSyntax {
    fn get_parser_dialect(&self) -> &'static dyn sqlparser::dialect::Dialect {
        &MySqlDialect {}
    }

    fn get_function_name(&self, function: Function) -> Option<&'static str> {
        function.get_names().mysql
    }

    fn get_cast_type(&self, ty: SqlType) -> String {
        let name = match ty {
            SqlType::Of(DataType::Decimal { precision, scale }) => return format!("DECIMAL({precision},{scale})"),
            SqlType::Of(DataType::Boolean | DataType::Smallint | DataType::Integer | DataType::Bigint) => "SIGNED",
            SqlType::Of(DataType::Double) => "DOUBLE",
            SqlType::Of(DataType::Text | DataType::Varchar(_) | DataType::Uuid) => "CHAR",
            SqlType::Of(DataType::Date) => "DATE",
            SqlType::Of(DataType::Time) => "TIME(6)",
            SqlType::Of(DataType::Timestamp | DataType::Timestamptz) => "DATETIME(6)",
            SqlType::Of(DataType::Json) => "JSON",
            SqlType::Of(DataType::Binary) => "BINARY",
            SqlType::Numeric => "NUMERIC",
            SqlType::Real => "FLOAT",
        };
        name.into()
    }

    fn has_text_operators(&self) -> bool {
        false
    }

    fn has_charset_conversion(&self) -> bool {
        true
    }

    fn allows_backslash_in_literal(&self) -> bool {
        true
    }

    fn get_optimization_fence(&self) -> &'static str {
        " LIMIT 18446744073709551615"
    }

    fn get_concat_op(&self) -> Op {
        Op::Call(Function::Concat)
    }

    fn get_float_type<'a>(&self, column: &'a Column) -> &'a str {
        &column.native
    }

    /// MySQL prints 6 significant digits.
    fn prints_shortest_float(&self) -> bool {
        false
    }

    fn build_text_parameter(&self, placeholder: &str) -> String {
        format!("CONVERT({placeholder} USING utf8mb4) COLLATE {BINARY_COLLATION}")
    }

    fn build_sha256(&self, text: &str) -> String {
        format!("sha2({text}, 256)")
    }

    fn build_hex(&self, value: &str) -> String {
        format!("lower(hex({value}))")
    }

    fn build_row_text(&self, values: &str) -> String {
        format!("json_array({values})")
    }

    fn build_row_hash(&self, values: &str) -> String {
        format!("CAST(conv(left({}, 15), 16, 10) AS SIGNED)", self.build_sha256(&self.build_row_text(values)))
    }

    fn build_is_distinct(&self, left: &str, right: &str) -> String {
        format!("NOT ({left} <=> {right})")
    }

    /// `IS NULL` matches a zero date in some query plans and not in others.
    fn build_is_null(&self, column: &str) -> String {
        format!("{column} <=> NULL")
    }

    fn build_in_list(&self, value: &str, numbers: &str) -> String {
        format!("{value} IN ({numbers})")
    }

    fn build_remove_json_keys(&self, object: &str, keys: &[&Name]) -> String {
        format!("json_remove({object}, {})", build_json_paths(keys))
    }

    fn build_has_any_json_key(&self, object: &str, keys: &[&Name]) -> String {
        format!("json_contains_path({object}, 'one', {})", build_json_paths(keys))
    }

    /// A `TIMESTAMP` takes local time. The session is in UTC or at a fixed offset.
    fn cast_to_storage(&self, value: &str, storage: &Storage) -> String {
        match storage {
            Storage::Timestamptz { .. } => {
                format!("({value} + INTERVAL timestampdiff(SECOND, utc_timestamp(), now()) SECOND)")
            }
            _ => value.into(),
        }
    }

    fn build_exact_operand(&self, value: &str, ty: DataType, column: &Column) -> String {
        let is_text = ty.is_text() || matches!(ty, DataType::Json | DataType::Uuid);
        let is_exact = column.collation.as_ref().is_some_and(|collation| &*collation.name == BINARY_COLLATION);
        if is_text && !is_exact {
            format!("(CONVERT({value} USING utf8mb4) COLLATE {BINARY_COLLATION})")
        } else {
            value.into()
        }
    }

    fn build_index_operand(&self, value: &str, collation: &Collation) -> Option<String> {
        let [charset, name] = [&collation.charset, &collation.name].map(|name| Dialect::Mysql.quote_identifier(name));
        Some(format!("CONVERT({value} USING {charset}) COLLATE {name}"))
    }

    fn build_range_operand(&self, value: &str, _: DataType) -> String {
        value.into()
    }

    /// `AT TIME ZONE` would drop the fraction. A zero date stays one.
    fn convert_stored_to_utc(&self, column: &str, storage: &Storage) -> String {
        match storage {
            Storage::Timestamptz { digits } => format!(
                "CAST(if(unix_timestamp({column}) = 0, {column}, \
                 TIMESTAMP '1970-01-01 00:00:00' + INTERVAL unix_timestamp({column}) SECOND) AS DATETIME({digits}))"
            ),
            _ => column.into(),
        }
    }

    /// Unlike date arithmetic, `convert_tz` does not overflow in the years 1 and 9999.
    fn convert_bound_from_utc(&self, timestamp: &str) -> String {
        format!("convert_tz({timestamp}, '+00:00', @@SESSION.time_zone)")
    }

    /// A merged view passes a `TIMESTAMP` through local time, which is ambiguous in a daylight-saving overlap. The
    /// limit forces a materialization, which copies the stored value.
    fn build_exact_view_source(&self, view: &str, columns: &str) -> String {
        format!("(SELECT {columns} FROM {view} LIMIT {})", u64::MAX)
    }

    fn normalize_value(&self, value: &str, ty: DataType) -> String {
        match ty {
            // A cast to text would round a double.
            DataType::Json | DataType::Text | DataType::Varchar(_) | DataType::Double => value.into(),
            DataType::Binary => format!("hex({value})"),
            _ => format!("CAST(CAST({value} AS {}) AS CHAR)", self.get_cast_type(SqlType::Of(ty))),
        }
    }

    fn build_create_table_as(&self, table: &str, columns: &[ColumnDefinition], indexed_column: Option<&str>) -> String {
        build_create_table(table, columns, indexed_column) + " AS\n"
    }

    fn build_create_empty_table(&self, table: &str, columns: &[ColumnDefinition], _: LoadedTable) -> String {
        build_create_table(table, columns, None)
    }

    fn get_result_type(&self, ty: DataType) -> DataType {
        ty
    }

    fn build_scanned_value(&self, value: &str, storage: &Storage) -> String {
        let is_temporal = storage.get_natural_type().is_some_and(|ty| ty.has_date() || ty.has_time());
        if is_temporal { format!("CAST({value} AS CHAR)") } else { value.into() }
    }

    fn build_bulk_load(&self, table: &str, columns: &str) -> String {
        format!("INSERT INTO {table} ({columns}) VALUES")
    }

    fn build_restore_json_double(&self, table: &str, key: &Name) -> Option<String> {
        let path = build_json_paths(&[key]);
        let value = format!("json_extract(source_row, {path})");
        Some(format!(
            "UPDATE {table} SET source_row = json_set(source_row, {path}, \
             CAST(json_unquote(json_extract({value}, '$[0]')) AS DOUBLE)) WHERE json_type({value}) = 'ARRAY' COLLATE {BINARY_COLLATION}"
        ))
    }

    fn build_joined_update(&self, update: &JoinedUpdate) -> String {
        let JoinedUpdate { table, table_alias, source, join_condition, source_filter, assignments } = update;
        let assignments = assignments.iter().map(|(column, value)| format!("{table_alias}.{column} = {value}"));
        format!(
            "UPDATE {source} STRAIGHT_JOIN {table} AS {table_alias} ON {join_condition}\nSET {} WHERE {source_filter}",
            join_sql(assignments, ", ")
        )
    }

    fn build_joined_delete(&self, table: &str, source: &str, join_condition: &str) -> String {
        format!("DELETE t FROM {source} AS s STRAIGHT_JOIN {table} AS t ON {join_condition}")
    }

    fn build_delete(&self, table: &str, condition: &str) -> String {
        format!("DELETE t FROM {table} AS t WHERE {condition}")
    }

    fn build_upsert_clause(&self, _: &[&str], column: &str, source_alias: &str) -> String {
        format!("ON DUPLICATE KEY UPDATE {column} = {source_alias}.{column}")
    }

    fn get_transaction_id_sql(&self) -> Option<TransactionIdSql> {
        None
    }
}
