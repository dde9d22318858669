//! Datasource operations other than executing a plan. Their SQL has a fixed shape, and none changes a target's rows.

mod ddl;
pub mod quarantine;
pub mod retention;
mod snapshots;
mod tables;
