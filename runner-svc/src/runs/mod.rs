//! Runs, from dispatch to a final state. A run outlives its caller's connection, and any replica can watch or cancel it.

mod dispatch;
mod idempotency;
mod monitoring;
mod recovery;
mod refusals;
mod supervisor;
mod target_claims;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

pub use recovery::recover_lost_runs;
use rulebound_store::{CommitState, Run};
use tokio::sync::{Mutex, watch};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::admission::Pins;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// For one call to a datasource or the store, which may be unreachable.
const CALL_TIMEOUT: Duration = Duration::from_secs(6);

/// A caller's request to run one published rule. Its names are not yet validated.
pub struct RunRequest {
    pub deployment: String,
    /// May be omitted if the deployment has one rule.
    pub rule: Option<String>,
    /// The idempotency key.
    pub request_id: Option<String>,
    pub parameters: BTreeMap<String, String>,
    /// Capped at the datasource's `time_limit`.
    pub time_limit: Option<Duration>,
    pub pins: Pins,
    /// Makes an incremental rule read its whole source.
    pub full: bool,
    /// Disables `max_deleted`.
    pub allow_deletes: bool,
    /// Makes the whole target equal to the result, under any strategy.
    pub rebuild: bool,
}

/// The runs that this process is executing.
#[derive(Default)]
pub struct ActiveRuns {
    /// By run id.
    handles: Mutex<HashMap<String, RunHandle>>,
    /// Closed when the runner starts to drain.
    tasks: TaskTracker,
    /// Cancelled when the drain times out.
    shutdown: CancellationToken,
}

#[derive(Clone)]
struct RunHandle {
    progress: watch::Receiver<Run>,
    cancellation: CancellationToken,
}

impl ActiveRuns {
    /// Refuses new runs, waits for the active ones, and interrupts any that remain after `timeout`.
    pub async fn drain(&self, timeout: Duration) {
        self.tasks.close();
        if tokio::time::timeout(timeout, self.tasks.wait()).await.is_err() {
            self.shutdown.cancel();
            self.tasks.wait().await;
        }
    }

    async fn find_handle(&self, run_id: &str) -> Option<RunHandle> {
        self.handles.lock().await.get(run_id).cloned()
    }
}

/// Logs spell the commit state as the API's enum does.
fn format_commit_for_log(commit: CommitState) -> String {
    format!("COMMIT_{}", commit.as_str().to_uppercase())
}
