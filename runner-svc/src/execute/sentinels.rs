//! Detects a target that was restored from an older copy, by a few rows that recent runs wrote. It scans no table.

use rulebound_connectors::checkpoints::Sentinels;
use rulebound_core::Result;
use rulebound_plan::documents::Id;
use rulebound_sql::program::Statement;

use super::{Execution, target::WriteTarget};

pub const KEYS_PER_RUN: u32 = 4;
/// The keys of earlier runs are kept, because the last run may have changed its rows back to their older values.
const MAX_KEYS: usize = 32;

pub async fn are_sentinels_unchanged(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    sentinels: &Sentinels,
) -> Result<bool> {
    Ok(read_digest(execution, target, &sentinels.keys).await? == sentinels.digest)
}

/// After the writes, adds the keys that `select_keys` returns, and reads the rows of all keys again.
pub async fn update_sentinels(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    select_keys: &Statement,
    sentinels: &mut Sentinels,
) -> Result<()> {
    let rows = execution.query_rows(select_keys).await?;
    let mut keys: Vec<Vec<String>> = rows.iter().filter_map(|row| row.iter_values().collect()).collect();
    sentinels.keys.retain(|key| !keys.contains(key));
    keys.append(&mut sentinels.keys);
    keys.truncate(MAX_KEYS);
    *sentinels = Sentinels { digest: read_digest(execution, target, &keys).await?, keys };
    Ok(())
}

async fn read_digest(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    keys: &[Vec<String>],
) -> Result<Option<Id>> {
    if keys.is_empty() {
        return Ok(None);
    }
    let rows = execution.query_rows(&target.writer.build_select_row_digests(keys)).await?;
    let mut digests: Vec<&str> = rows.iter().map(|row| row.get_text(0)).collect();
    digests.sort_unstable();
    Id::hash_json(&digests).map(Some)
}
