//! Access to datasources: pools, sessions, catalogs, locks, bulk loading, and the runner's state schema.
//!
//! Everything that differs between database engines is behind [`Connector`].

pub mod checkpoints;
mod connector;
mod datasource;
mod errors;
mod group_pages;
mod load;
pub mod mask_records;
mod mysql;
mod pool;
mod postgres;
mod records;
mod row;
mod scan;
mod session;
pub mod state;
pub mod target_writers;
mod time_zone;

pub use connector::{Connector, ForeignKeyDirection, IncomingForeignKey, ServerInfo, TransactionMode};
pub use datasource::{Datasource, DatasourceSettings};
pub use errors::add_privilege_context;
pub use row::Row;
use rulebound_core::names::Name;
pub use session::Session;

/// Returns `None` for a name that cannot be quoted safely. No flow can declare such a name.
fn parse_catalog_name(text: &str) -> Option<Name> {
    text.parse().ok()
}

fn join_numbers(numbers: &[i64]) -> String {
    numbers.iter().map(i64::to_string).collect::<Vec<_>>().join(",")
}
