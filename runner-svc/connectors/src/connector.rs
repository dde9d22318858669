//! The trait behind which the database engines differ. Methods that return SQL or settings do no I/O.
//!
//! A pair of settings is the SQL to run before some statements, and the SQL that restores the default after them.

use std::collections::BTreeSet;

use rulebound_core::{
    Dialect, Result,
    names::{Name, Relation},
    types::DataType,
};
use rulebound_plan::documents::{Capability, Id, TableSchema};

use crate::{DatasourceSettings, Session};

#[derive(Clone, Copy, PartialEq)]
pub enum TransactionMode {
    ReadOnly,
    /// Read-only, with one snapshot for all statements.
    Snapshot,
    ReadWrite,
}

/// The server's properties, read once per session.
#[derive(Clone)]
pub struct ServerInfo {
    pub capabilities: BTreeSet<Capability>,
    pub major_version: u32,
    /// True for a standby or a read-only replica.
    pub is_read_only: bool,
    /// Whether the global time zone is known to be UTC. On PostgreSQL a session cannot tell.
    pub has_utc_time_zone: bool,
    /// MySQL's `max_allowed_packet`.
    pub max_statement_bytes: usize,
}

/// A foreign key that references a target.
pub struct IncomingForeignKey {
    /// For error messages.
    pub referencing_table: String,
    pub is_self_reference: bool,
    pub referenced_columns: Vec<String>,
    /// Whether its `ON DELETE` action deletes or changes the referencing rows.
    pub cascades_on_delete: bool,
    pub cascades_on_update: bool,
}

/// The foreign keys to verify after writes that ran without their checks.
#[derive(Clone, Copy, PartialEq)]
pub enum ForeignKeyDirection {
    Outgoing,
    Incoming,
}

#[async_trait::async_trait]
pub trait Connector: Send + Sync {
    fn get_dialect(&self) -> Dialect;
    fn is_system_schema(&self, schema: &str) -> bool;
    /// Fails if the server's version or configuration is unsupported.
    async fn read_server_info(&self, session: &mut Session) -> Result<ServerInfo>;
    /// Identifies the database without a state schema.
    async fn read_server_identity(&self, session: &mut Session) -> Result<String>;

    /// Starts a transaction, and pins every setting that could change a result. The isolation level is READ COMMITTED,
    /// except in `Snapshot` mode.
    fn build_begin_sql(&self, server: &ServerInfo, config: &DatasourceSettings, mode: TransactionMode) -> String;
    /// The schema of temporary tables.
    fn get_temporary_schema(&self, config: &DatasourceSettings) -> Name;

    /// Makes unqualified names resolve to temporary tables.
    fn build_use_temporary_schema_sql(&self, config: &DatasourceSettings) -> Option<String>;
    /// Prepares an empty stage for a large load, and returns the table to load into.
    async fn prepare_bulk_load(
        &self,
        session: &mut Session,
        stage: String,
        config: &DatasourceSettings,
    ) -> Result<String>;

    /// Releases the locks and temporary tables that outlive a transaction.
    fn build_reset_sql(&self, temporary_tables: &[String]) -> Option<String>;
    /// A query that acquires an advisory lock until the session is released, and returns 1 on success.
    fn build_advisory_lock_sql(&self, key: Id, config: &DatasourceSettings) -> String;
    /// Terminates the session that holds an advisory lock, with its statement and transaction.
    async fn terminate_lock_holder(&self, session: &mut Session, key: Id) -> Result<()>;
    /// Blocks DDL on a relation until the transaction ends. It blocks no reader or writer.
    fn build_schema_lock_sql(&self, relation: &Relation, mode: TransactionMode) -> String;
    /// For a join with a stage that is in key order, which the planner does not know.
    fn get_ordered_join_settings(&self) -> Option<[&'static str; 2]>;
    /// For a join with changed rows. Their pages are about to be written, so index lookups are cheap.
    fn get_change_join_settings(&self) -> Option<[&'static str; 2]>;
    /// For a join with a lookup's stage. The planner does not know that its keys are unique, and would sort both inputs.
    fn get_lookup_join_settings(&self) -> Option<[&'static str; 2]>;
    /// For a wait on another session, which would otherwise trigger the idle-in-transaction timeout.
    fn get_idle_wait_settings(&self) -> Option<[String; 2]>;
    /// For a scan that sends all its rows. Parallel workers would only copy them once more. While the runner waits for
    /// memory, the server may have sent its last row, and must not end the session as idle.
    fn get_scan_settings(&self) -> Option<[String; 2]>;

    /// Selects the time zone that the server gives to other clients. `None` if it is UTC.
    async fn build_use_server_time_zone_sql(&self, session: &mut Session) -> Result<Option<String>>;
    fn get_use_utc_sql(&self) -> &'static str;
    /// Replaces the session's time zone with its current offset from UTC, and returns that in seconds. `None` if the
    /// engine stores an instant without converting it through the zone.
    async fn pin_utc_offset(&self, session: &mut Session) -> Result<Option<i64>>;
    /// Runs before the writes to a target, whose defaults, constraints and triggers may call unqualified functions.
    fn get_pre_write_sql(&self) -> Option<&'static str>;
    /// For statements that read a view, which may call unqualified functions.
    fn get_view_read_settings(&self) -> Option<[&'static str; 2]>;
    /// For writes whose foreign keys are verified afterwards. `None` unless the engine checks them row by row.
    fn get_unchecked_foreign_key_settings(&self) -> Option<[&'static str; 2]>;
    /// Fails if disabling foreign key checks for an insert (`Outgoing`) or a delete could disable them for a trigger.
    async fn require_no_triggers(
        &self,
        session: &mut Session,
        table: &Relation,
        direction: ForeignKeyDirection,
    ) -> Result<()>;
    /// Lists the tables that share rows with `table`: its partitions, and those that it is a partition of.
    async fn list_overlapping_tables(&self, session: &mut Session, table: &Relation) -> Result<Vec<Relation>>;
    async fn verify_foreign_keys(
        &self,
        session: &mut Session,
        table: &Relation,
        direction: ForeignKeyDirection,
    ) -> Result<()>;
    async fn list_incoming_foreign_keys(
        &self,
        session: &mut Session,
        table: &Relation,
    ) -> Result<Vec<IncomingForeignKey>>;
    /// Fails if the catalog could hide a foreign key that references the table from the account.
    async fn require_visible_foreign_keys(&self, session: &mut Session, table: &Relation) -> Result<()>;
    /// Changes when a relation or a view's base table is recreated or swapped, and when the server fails over.
    /// The session must hold the relation's schema lock.
    async fn read_storage_identity(&self, session: &mut Session, relation: &Relation) -> Result<Id>;
    /// Fires deferred triggers, so that their effect can be checked.
    fn get_post_write_sql(&self) -> Option<&'static str>;
    /// Fails if the last query raised a warning, such as for a truncated or inexact value.
    async fn check_warnings(&self, session: &mut Session) -> Result<()>;

    async fn read_table_schema(&self, session: &mut Session, relation: &Relation) -> Result<Option<TableSchema>>;
    /// Text that changes whenever the table schema does. `None` unless it is cheaper to read than the schema.
    async fn read_schema_fingerprint(&self, session: &mut Session, relation: &Relation) -> Option<String>;
    /// False only if no trigger or referential action can change the rows that the runner writes.
    async fn may_alter_rows(&self, session: &mut Session, relation: &Relation, row_count: u64) -> Result<bool>;

    /// The planner's estimate of a table's rows, which reads none of them.
    async fn estimate_row_count(&self, session: &mut Session, table: &Relation) -> Result<u64>;

    fn format_column_type(&self, ty: DataType, is_key: bool) -> Result<String, String>;
    fn get_table_options(&self) -> &'static str;
    /// The clause that makes an `INSERT` do nothing if its key exists.
    fn build_ignore_conflict_clause(&self, key: &str) -> String;
    /// `numbers` must not be empty.
    fn build_in_list_predicate(&self, expression: &str, numbers: &[i64]) -> String;

    /// Extracts a top-level field of a JSON object as text.
    fn build_json_field_expression(&self, object: &str, name: &str) -> String;
}
