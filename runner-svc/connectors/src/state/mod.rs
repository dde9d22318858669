//! The runner's own tables in a datasource.
//!
//! Labels, hashes and run ids contain no quote or backslash, so statements include them without escaping.

mod identity;
mod ledger;
mod locks;
mod publications;

pub use ledger::RequestIdentity;
pub use locks::{build_read_lock_key, build_run_lock_key, build_write_lock_key};
use rulebound_core::{
    Error, Reason, Result,
    names::{Name, Relation},
    time,
    types::DataType,
};
use rulebound_plan::documents::{Dataset, Field};
use rulebound_sql::SqlType;

use crate::{Datasource, add_privilege_context};

const LABEL: DataType = DataType::Varchar(128);
const HASH: DataType = DataType::Varchar(64);

type Columns = &'static [(&'static str, DataType)];

/// Each table's name, the number of leading columns that form its primary key, and its columns.
const TABLES: [(&str, usize, Columns); 5] = [
    ("identity", 1, &[("singleton", DataType::Integer), ("uid", DataType::Varchar(36))]),
    ("publications", 1, &[("deployment", LABEL), ("number", DataType::Bigint), ("id", HASH)]),
    (
        "ledger",
        1,
        &[
            ("run_id", DataType::Varchar(36)),
            ("deployment", LABEL),
            ("request_key", HASH),
            ("arguments", HASH),
            // The run as JSON. A row in which it is NULL is a tombstone, which prevents a lost run from committing.
            ("report", DataType::Text),
            ("recorded_at", DataType::Timestamptz),
        ],
    ),
    ("positions", 1, &[("target", DataType::Bigint), ("reached", DataType::Text)]),
    // Every column is in the key, which allows index-only scans.
    (
        "source_groups",
        3,
        &[("target", DataType::Bigint), ("source_group", DataType::Bigint), ("checksum", DataType::Bigint)],
    ),
];

/// A table to create.
pub struct TableDefinition {
    pub relation: Relation,
    pub dataset: Dataset,
    /// A column with a unique constraint, in addition to the primary key.
    pub unique_column: Option<&'static str>,
}

pub struct StateSchema<'a>(pub &'a Datasource);

pub fn build_internal_dataset(columns: &[(&str, DataType)], key: &[&str]) -> Result<Dataset> {
    let build_field =
        |(name, ty): &(&str, DataType)| Field { name: Name::from_internal(name), ty: *ty, not_null: false };
    let name = "internal".parse().map_err(|cause: String| Reason::Internal.with_message(cause))?;
    Ok(Dataset {
        name,
        columns: columns.iter().map(build_field).collect(),
        key: key.iter().map(Name::from_internal).collect(),
    })
}

pub fn is_state_inaccessible(error: &Error) -> bool {
    matches!(error.reason, Reason::MissingRelation | Reason::MissingPrivilege)
}

impl StateSchema<'_> {
    fn get_relation(&self, table: &str) -> Relation {
        Relation { schema: self.0.config.state_schema.clone(), name: Name::from_internal(table) }
    }

    pub(crate) fn quote_table(&self, table: &str) -> String {
        self.0.connector.get_dialect().quote_relation(&self.get_relation(table))
    }

    /// `microseconds` are since the epoch.
    pub fn format_timestamp_literal(&self, microseconds: i64) -> String {
        format!(
            "CAST('{}' AS {})",
            time::format_utc(microseconds),
            SqlType::Of(DataType::Timestamptz).get_name(self.0.connector.get_dialect())
        )
    }

    pub(crate) fn add_error_context(&self) -> impl FnOnce(Error) -> Error {
        let (name, schema) = (&self.0.name, &self.0.config.state_schema);
        move |error| match error.reason {
            Reason::MissingRelation => error.reason.with_message(format!(
                "`{name}` has no ledger in `{schema}`: apply with `--create-tables`, or check its URL"
            )),
            _ => add_privilege_context(format!("SELECT, INSERT, UPDATE and DELETE on the tables of `{schema}`"))(error),
        }
    }

    pub fn list_table_definitions(&self) -> Result<Vec<TableDefinition>> {
        let build_definition = |(name, key_length, columns): (&str, usize, Columns)| {
            let key: Vec<&str> = columns.iter().take(key_length).map(|(name, _)| *name).collect();
            Ok(TableDefinition {
                relation: self.get_relation(name),
                dataset: build_internal_dataset(columns, &key)?,
                unique_column: (name == "ledger").then_some("request_key"),
            })
        };
        TABLES.into_iter().map(build_definition).collect()
    }
}
