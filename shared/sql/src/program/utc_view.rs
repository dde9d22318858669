//! Reads a view in the server's time zone, with a query that was lowered for a session in UTC.

use rulebound_plan::documents::{Column, Dataset, Snapshot, Storage};

use crate::syntax::{get_syntax, join_sql};

/// A derived table that has the declared columns of a view, with each instant as a timestamp in UTC.
pub struct UtcView {
    view_clause: String,
    derived_table_clause: String,
}

impl UtcView {
    /// Returns none if no column of `dataset` stores instants.
    pub fn build(view: &Snapshot, dataset: &Dataset) -> Option<Self> {
        let dialect = view.datasource.dialect;
        let (syntax, relation) = (get_syntax(dialect), dialect.quote_relation(&view.relation));
        let columns = || dataset.columns.iter().filter_map(|field| view.schema.find_column(&field.name));
        columns().find(|column| matches!(column.storage, Storage::Timestamptz { .. }))?;
        let quote_name = |column: &Column| dialect.quote_identifier(&column.name);
        let values = columns().map(|column| {
            let name = quote_name(column);
            format!("{} AS {name}", syntax.convert_stored_to_utc(&format!("v.{name}"), &column.storage))
        });
        let source = syntax.build_exact_view_source(&relation, &join_sql(columns().map(quote_name), ", "));
        Some(Self {
            view_clause: format!("\nFROM {relation} AS s"),
            derived_table_clause: format!("\nFROM (SELECT {} FROM {source} AS v) AS s", join_sql(values, ", ")),
        })
    }

    /// `sql` is the text of a printed query. It is unchanged unless it reads the view.
    pub fn rewrite_query(&self, sql: &str) -> String {
        sql.replace(&self.view_clause, &self.derived_table_clause)
    }
}
