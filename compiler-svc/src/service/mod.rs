//! The compiler's operations, on domain types. Each checks the caller's access to the datasources that it concerns.

mod authoring;
mod publishing;
mod queries;
mod snapshot_index;

use std::sync::Arc;

pub use queries::{DocumentEntry, PlanPair};
use rulebound_core::{Result, names::Label};
use rulebound_plan::documents::{Backend, Id, Status};
use rulebound_service::{Context, config::Config, to_task_error};

#[derive(Clone)]
pub struct CompilerService {
    context: Arc<Context>,
    require_second_person: bool,
    snapshot_index: Arc<snapshot_index::SnapshotIndex>,
}

impl CompilerService {
    pub(crate) fn from_config(context: Context, config: &Config) -> Self {
        Self {
            context: Arc::new(context),
            require_second_person: config.publishing.require_second_person,
            snapshot_index: Arc::default(),
        }
    }
}

pub struct PlanSummary {
    pub rule: Label,
    pub id: Id,
    pub rule_version: Id,
    pub status: Option<Status>,
    /// `None` if the plan of a publication fails verification.
    pub backend: Option<Backend>,
}

pub struct PublicationSummary {
    pub id: Id,
    pub deployment: Label,
    pub number: u32,
    pub plans: Vec<PlanSummary>,
}

/// Runs CPU-bound work outside the async worker threads.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(to_task_error)?
}
