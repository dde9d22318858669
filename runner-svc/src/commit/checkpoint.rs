//! Saves the checkpoint of an incremental rule.

use rulebound_connectors::checkpoints::CheckpointStore;
use rulebound_core::Result;

use crate::{
    backend::{ChangeSet, PendingCheckpoint},
    execute::{
        Execution,
        sentinels::{KEYS_PER_RUN, update_sentinels},
        target::WriteTarget,
    },
};

/// A run without a checkpoint deletes that of any other rule which writes the target.
pub async fn save_checkpoint(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    pending: Option<PendingCheckpoint>,
    change_set: ChangeSet,
) -> Result<()> {
    let store = CheckpointStore::for_target(execution.datasource, target.relation);
    let Some(PendingCheckpoint { mut checkpoint, changed_groups }) = pending else {
        return store.delete(execution.session).await;
    };
    let select_keys = match change_set {
        ChangeSet::Diff { changed_row_count: Some(1..), .. } => {
            Some(target.writer.build_select_changed_keys(KEYS_PER_RUN))
        }
        ChangeSet::Diff { .. } if changed_groups.is_some() => None,
        ChangeSet::Diff { .. } | ChangeSet::InsertAll { .. } => {
            Some(target.writer.build_select_result_keys(KEYS_PER_RUN))
        }
    };
    if let Some(select_keys) = select_keys {
        update_sentinels(execution, target, &select_keys, &mut checkpoint.sentinels).await?;
    }
    store.save(execution.session, &checkpoint).await
}
