//! `CREATE TABLE` statements.

use rulebound_connectors::{Connector, state::TableDefinition};
use rulebound_core::{Dialect, Reason, Result, ensure, names::format_names, types::DataType};
use rulebound_sql::mysql_row::{MAX_KEY_BYTES, RowColumn, fit_row, get_key_bytes};

pub fn build_create_table(connector: &dyn Connector, table: &TableDefinition) -> Result<String> {
    let (TableDefinition { relation, dataset, unique_column }, dialect) = (table, connector.get_dialect());
    let column_types = match dialect {
        Dialect::Postgres => dataset.columns.iter().map(|field| field.ty).collect(),
        Dialect::Mysql => choose_mysql_types(table)?,
    };
    let mut elements = Vec::new();
    for (field, data_type) in dataset.columns.iter().zip(column_types) {
        let (name, is_key) = (&field.name, dataset.key.contains(&field.name));
        let column_type = dialect.check_name(name).and_then(|()| connector.format_column_type(data_type, is_key));
        let column_type = column_type.map_err(|cause| {
            Reason::BindingMismatch.with_message(format!("cannot create `{name}` in `{relation}`: {cause}"))
        })?;
        let constraint = if field.not_null || is_key { " NOT NULL" } else { "" };
        elements.push(format!("{} {column_type}{constraint}", dialect.quote_identifier(name)));
    }
    if !dataset.key.is_empty() {
        let key_columns: Vec<_> = dataset.key.iter().map(|name| dialect.quote_identifier(name)).collect();
        elements.push(format!("PRIMARY KEY ({})", key_columns.join(", ")));
    }
    elements.extend(unique_column.map(|column| format!("UNIQUE ({column})")));
    let (name, options) = (dialect.quote_relation(relation), connector.get_table_options());
    Ok(format!("CREATE TABLE {name} ({}){options}", elements.join(", ")))
}

/// A `varchar(n)` that becomes `text` keeps its limit, because a run checks the declared length.
fn choose_mysql_types(TableDefinition { relation, dataset, unique_column }: &TableDefinition) -> Result<Vec<DataType>> {
    let key_fields = dataset.columns.iter().filter(|field| dataset.key.contains(&field.name));
    let key_bytes: u64 = key_fields.map(|field| get_key_bytes(field.ty)).sum();
    ensure!(
        key_bytes <= MAX_KEY_BYTES,
        BindingMismatch,
        "cannot create `{relation}`: its key ({}) takes {key_bytes} bytes at 4 per character, and MySQL's limit is \
         {MAX_KEY_BYTES}; declare a shorter `varchar(n)`, or derive the key with `key_hash`",
        format_names(&dataset.key)
    );
    let columns = dataset.columns.iter().map(|field| {
        let is_key = dataset.key.contains(&field.name) || *unique_column == Some(&field.name);
        let is_long = !is_key && matches!(field.ty, DataType::Varchar(4_001..));
        RowColumn { ty: if is_long { DataType::Text } else { field.ty }, is_key }
    });
    let mut columns: Vec<_> = columns.collect();
    ensure!(
        fit_row(&mut columns, 0),
        BindingMismatch,
        "cannot create `{relation}`: its {} columns exceed InnoDB's limit of 8126 bytes per row, of which a text \
         column takes up to 41; split the dataset, or declare short columns as `varchar(n)` with n below 10",
        columns.len()
    );
    Ok(columns.into_iter().map(|column| column.ty).collect())
}
