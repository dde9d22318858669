//! The keys of advisory locks. Runners of different releases must agree on them.

use rulebound_core::names::{Label, Relation};
use rulebound_plan::documents::Id;
use uuid::Uuid;

/// Held by a run's main session, so that any replica can find and terminate it.
pub fn build_run_lock_key(run_id: Uuid, datasource: &Label) -> Id {
    Id::hash_bytes(format!("{run_id} {datasource}"))
}

/// Held by the session through which a run streams its source.
pub fn build_read_lock_key(run_id: Uuid, datasource: &Label) -> Id {
    Id::hash_bytes(format!("{run_id} {datasource} read"))
}

/// Serializes the runs that write a target. MySQL's table names may be case-insensitive.
pub fn build_write_lock_key(target: &Relation) -> Id {
    Id::hash_bytes(format!("write {target}").to_lowercase())
}
