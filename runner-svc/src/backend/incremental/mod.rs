//! Reads the source of an incremental rule: validates the last checkpoint, and computes the next one.

mod changed_groups;

use async_trait::async_trait;
use changed_groups::ChangedGroupReader;
use rulebound_connectors::{
    Row, Session,
    checkpoints::{Checkpoint, CheckpointStore, Checksum, GroupChecksum, PageDirectory, StorageIdentities},
};
use rulebound_core::{Reason, Result, time, types::DataType};
use rulebound_plan::{
    InputIndex,
    documents::{Id, Incremental},
};
use rulebound_sql::program::{IncrementalProgram, Statement};
use rulebound_store::Run;
use tokio::sync::watch;

use super::{InputSession, PendingCheckpoint, ReadMode, input_session::query_one_row};
use crate::execute::{Execution, sentinels::are_sentinels_unchanged, target::WriteTarget};

/// Why a run reads its whole source. It is reported as `full_because`.
pub type FullReadReason = &'static str;

const TARGET_REPLACED: FullReadReason = "the target was replaced, or changed by another client";

pub const GROUPS_FEED_A_MASK: FullReadReason = "its checkpoint would store values that feed a mask";

/// Where a backend receives the source's rows. Each has its group number and its key hash.
#[async_trait]
pub trait SourceSink: Send {
    async fn append_rows(
        &mut self,
        execution: &mut Execution<'_>,
        source: &mut Session,
        export: &Statement,
        since: &str,
    ) -> Result<()>;
    /// The sink must be empty.
    async fn load_all_rows(&mut self, execution: &mut Execution<'_>, source: &mut Session) -> Result<()>;
    async fn discard_rows(&mut self, execution: &mut Execution<'_>) -> Result<()>;
    /// The first `limit` groups of the received rows, in order.
    async fn list_groups(
        &mut self,
        session: &mut Session,
        store: &CheckpointStore<'_>,
        limit: usize,
    ) -> Result<Vec<GroupChecksum>>;
    /// Stores the checksums of all groups, and returns their sum.
    async fn save_all_groups(
        &mut self,
        session: &mut Session,
        store: &CheckpointStore<'_>,
    ) -> Result<(Checksum, PageDirectory)>;
    /// A time that is later than the run's start does not count.
    async fn find_highest_cursor(&mut self, execution: &mut Execution<'_>) -> Result<Option<String>>;
}

pub struct SourceRead {
    pub pending: PendingCheckpoint,
    /// Includes the rows that were not read. None after a full read.
    pub source_row_count: Option<u64>,
}

/// Fills the empty `sink`.
pub async fn read_source(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    (program, sink): (&IncrementalProgram, &mut dyn SourceSink),
    (read_mode, lookups_hash): (ReadMode, Id),
    progress: &watch::Sender<Run>,
) -> Result<SourceRead> {
    let incremental = target.rule.output.incremental.as_ref();
    let incremental = incremental
        .ok_or_else(|| Reason::Internal.with_message("the rule of an incremental program is not incremental"))?;
    let store = CheckpointStore::for_target(execution.datasource, target.relation);
    let stored: Option<Checkpoint> = store.load(execution.session).await?;
    let previous = match read_mode {
        ReadMode::Full(reason) => Err(reason),
        ReadMode::Default => validate_against_target(execution, target, stored.as_ref()).await?,
    };

    // Each session is idle while the other works.
    let idle_settings = execution.datasource.connector.get_idle_wait_settings();
    execution.session.run_optional_batch(idle_settings.as_ref().map(|[apply, _]| apply)).await?;
    let mut input_session = InputSession::open(execution, InputIndex::SOURCE).await?;
    let source = &mut input_session.session;
    source.run_optional_batch(source.connector.get_idle_wait_settings().map(|[apply, _]| apply)).await?;
    let mut checkpoint = start_checkpoint(execution, source, target, program, lookups_hash).await?;
    if let Some(stored) = stored.as_ref().filter(|stored| stored.plan == checkpoint.plan) {
        checkpoint.sentinels = stored.sentinels.clone();
    }
    let start = previous.and_then(|previous| {
        let since = find_read_start(incremental, previous, &checkpoint)?;
        if execution.arguments.masks.has_changed { Err("a mask changed") } else { Ok((since, previous)) }
    });
    let partial_read = match start {
        Ok((since, previous)) => {
            let reader = ChangedGroupReader {
                execution: &mut *execution,
                source,
                program,
                sink: &mut *sink,
                store: &store,
                since: &since,
            };
            reader.read_changed_groups(previous).await?.map(|changes| (changes, previous))
        }
        Err(reason) => sink.load_all_rows(execution, source).await.map(|()| Err(reason))?,
    };
    input_session.session.release().await;
    execution.session.run_optional_batch(idle_settings.map(|[_, restore]| restore)).await?;

    match &partial_read {
        Ok((changes, previous)) => {
            (checkpoint.checksum, checkpoint.rejected_row_bound) =
                (changes.source_checksum, previous.rejected_row_bound);
            checkpoint.pages = previous.pages.clone();
            progress.send_modify(|run| run.incremental = true);
        }
        Err(reason) => {
            let old_pages = stored.as_ref().map(|stored| stored.pages.clone()).unwrap_or_default();
            store.delete_all_groups(execution.session, &old_pages).await?;
            (checkpoint.checksum, checkpoint.pages) = sink.save_all_groups(execution.session, &store).await?;
            progress.send_modify(|run| run.full_because = (*reason).into());
        }
    }
    let (changes, previous) = partial_read.ok().unzip();
    if program.read_source_state.is_none() {
        // A partial read of no rows keeps the previous watermark. An empty one forces a full read.
        let previous_watermark = previous.map(|previous| previous.watermark.clone());
        checkpoint.watermark = sink.find_highest_cursor(execution).await?.or(previous_watermark).unwrap_or_default();
    }
    let (changed_groups, source_row_count) = changes.map(|changes| (changes.groups, changes.source_row_count)).unzip();
    Ok(SourceRead { pending: PendingCheckpoint { checkpoint, changed_groups }, source_row_count })
}

/// Returns `stored` if it describes the target's current rows under this plan.
async fn validate_against_target<'a>(
    execution: &mut Execution<'_>,
    target: &WriteTarget<'_>,
    stored: Option<&'a Checkpoint>,
) -> Result<Result<&'a Checkpoint, FullReadReason>> {
    let Some(checkpoint) = stored else { return Ok(Err("the target has no position")) };
    Ok(if execution.query_count(&target.program.probe_target).await? == 0 {
        Err("the target is empty")
    } else if checkpoint.plan != execution.plan.get_id() {
        // Before the sentinels, because the keys of another plan may have other types.
        Err("the plan is new")
    } else if !are_sentinels_unchanged(execution, target, &checkpoint.sentinels).await? {
        Err(TARGET_REPLACED)
    } else {
        Ok(checkpoint)
    })
}

/// Returns the parts of the next checkpoint that are known before any row is read.
async fn start_checkpoint(
    execution: &mut Execution<'_>,
    source: &mut Session,
    target: &WriteTarget<'_>,
    program: &IncrementalProgram,
    lookups_hash: Id,
) -> Result<Checkpoint> {
    let (plan, source_connector) = (execution.plan, source.connector);
    let source_state = match &program.read_source_state {
        Some(statement) => query_one_row(source, statement, execution.arguments).await?,
        None => Row::default(),
    };
    let (source_identity, target_identity) = tokio::try_join!(
        source_connector.read_storage_identity(source, &plan.get_relations().source.binding.relation),
        execution.datasource.connector.read_storage_identity(execution.session, target.relation),
    )?;
    Ok(Checkpoint {
        plan: plan.get_id(),
        arguments_hash: execution.arguments.compute_hash(plan)?,
        lookups_hash,
        storage_hash: Id::hash_bytes(source_state.get_text(1)),
        watermark: source_state.get_text(0).into(),
        checksum: Checksum::default(),
        identities: Some(StorageIdentities { source: source_identity, target: target_identity }),
        sentinels: Default::default(),
        rejected_row_bound: 0,
        pages: PageDirectory::default(),
    })
}

/// Returns the cursor value or transaction id from which rows count as changed.
fn find_read_start(
    incremental: &Incremental,
    previous: &Checkpoint,
    current: &Checkpoint,
) -> Result<String, FullReadReason> {
    let identities = previous.identities.zip(current.identities);
    let invalidations = [
        (previous.arguments_hash != current.arguments_hash, "a parameter or the masking secret changed"),
        (previous.lookups_hash != current.lookups_hash, "a lookup changed"),
        (
            previous.storage_hash != current.storage_hash
                || identities.is_some_and(|(old, new)| old.source != new.source),
            "the source or a column of it was replaced",
        ),
        (identities.is_some_and(|(old, new)| old.target != new.target), TARGET_REPLACED),
    ];
    if let Some((_, reason)) = invalidations.into_iter().find(|(applies, _)| *applies) {
        return Err(reason);
    }
    let parse_integer = |text: &str| text.parse::<i64>().ok();
    match incremental {
        Incremental::Changes => {
            // Half of the ids that a row's 32 bits can order, because the other half may be in progress.
            let watermarks = parse_integer(&current.watermark).zip(parse_integer(&previous.watermark));
            let age = watermarks.and_then(|(current, previous)| current.checked_sub(previous));
            age.filter(|age| (0..1 << 30).contains(age))
                .map(|_| previous.watermark.clone())
                .ok_or("the position is too old")
        }
        Incremental::Cursor { column, lookback } => {
            let subtract_lookback = |watermark: i64| watermark.checked_sub(parse_integer(lookback)?);
            let since = if column.ty.is_integer() {
                parse_integer(&previous.watermark).and_then(subtract_lookback).map(|since| since.to_string())
            } else {
                let length = if column.ty == DataType::Date { 10 } else { 26 };
                let since = time::parse_utc(&previous.watermark).and_then(subtract_lookback);
                since
                    .map(|since| time::format_utc(since).chars().take(length).collect())
                    .filter(|text: &String| text.as_str() >= "0001")
            };
            since.ok_or("the source had no cursor value")
        }
    }
}
