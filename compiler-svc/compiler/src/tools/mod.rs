//! The logic of the authoring commands: `draft`, `explain`, `diff`, `preview` and `test`.

pub mod diff;
pub mod draft;
pub mod explain;
pub mod profile;
mod sql_layout;
pub mod trials;

use rulebound_plan::documents::{Id, Plan, RuleVersion, Snapshot, Status};
use rulebound_sql::program::ListedStatement;

/// A plan with the documents that it attests, all verified.
pub struct PlanBundle {
    pub id: Id,
    pub plan: Plan,
    pub status: Option<Status>,
    pub signed_by: String,
    /// Microseconds since the Unix epoch.
    pub signed_at: i64,
    pub version: RuleVersion,
    /// One for each of the plan's relations.
    pub snapshots: Vec<Snapshot>,
    /// The statements that this release would execute for the plan.
    pub statements: Vec<ListedStatement>,
}
