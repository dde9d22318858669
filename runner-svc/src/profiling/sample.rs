//! Reads the first rows of a relation as text.

use rulebound_connectors::{Datasource, Row, TransactionMode, add_privilege_context};
use rulebound_core::{Dialect, Reason, Result, names::Relation};
use rulebound_plan::documents::{Column, TableSchema};
use rulebound_sql::{floats::FloatFormat, program::cast_to_text};

/// Rows times columns. With [`MAX_VALUE_CHARS`], this bounds a sample's memory.
const MAX_VALUES: usize = 500_000;
/// Longer values are truncated by the database.
pub const MAX_VALUE_CHARS: usize = 200;

pub struct Sample {
    pub schema: TableSchema,
    pub rows: Vec<Row>,
    /// Whether the relation has no other rows.
    pub is_whole: bool,
}

pub async fn read_sample(datasource: &Datasource, relation: &Relation, max_rows: usize) -> Result<Sample> {
    let (connector, dialect) = (datasource.connector, datasource.connector.get_dialect());
    let mut session = datasource.begin(TransactionMode::ReadOnly).await?;
    let add_select_context = || add_privilege_context(format!("SELECT on `{relation}`"));
    let schema = connector.read_table_schema(&mut session, relation).await.map_err(add_select_context())?;
    let schema = schema.ok_or_else(|| {
        Reason::MissingRelation
            .with_message(format!("`{relation}` does not exist, or the account has no privilege on it"))
    })?;
    let select_list: Vec<_> = schema.columns.iter().map(|column| build_select_item(column, dialect)).collect();
    let row_limit = max_rows.min(MAX_VALUES / schema.columns.len().max(1));
    let view_settings = connector.get_view_read_settings().filter(|_| schema.view.is_some());
    session.run_optional_batch(view_settings.map(|[before, _]| before)).await?;
    if schema.view.is_some() {
        session.begin_view_read(None).await?;
    }
    session.redacts_errors = true;
    let sql =
        format!("SELECT {} FROM {} LIMIT {}", select_list.join(", "), dialect.quote_relation(relation), row_limit + 1);
    let mut rows = session.run_batch(&sql).await.map_err(add_select_context())?;
    session.release().await;
    let is_whole = rows.len() <= row_limit;
    rows.truncate(row_limit);
    Ok(Sample { schema, rows, is_whole })
}

fn build_select_item(column: &Column, dialect: Dialect) -> String {
    match column.storage.get_natural_type() {
        Some(ty) => {
            let name = dialect.quote_identifier(&column.name);
            let value = match FloatFormat::from_column(column, dialect) {
                Some(format) => format.build_read_template().render_template(dialect, &name),
                None => name,
            };
            format!("left({}, {MAX_VALUE_CHARS})", cast_to_text(dialect, &value, ty))
        }
        None => "NULL".into(),
    }
}
