//! Reads only the groups of source rows that changed, each of them completely.
//!
//! 1. Read the changed rows. One checksum shows whether the unread rows are exactly those of the untouched groups.
//! 2. If not, read the unchanged rows of the touched groups.
//! 3. If still not, a row has left a group or was inserted unnoticed. The checksums of all groups show where.

use std::cmp::Ordering;

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use rulebound_connectors::{
    Session,
    checkpoints::{Checkpoint, CheckpointStore, Checksum, GroupChecksum, PageDirectory, parse_group_checksums},
};
use rulebound_core::Result;
use rulebound_sql::program::{IncrementalProgram, Statement};
use tracing::Instrument;

use super::{FullReadReason, SourceSink};
use crate::{
    backend::input_session::query_one_row,
    execute::{Execution, create_statement_span},
};

/// Past this a run reads everything, which bounds its memory.
const MAX_GROUPS: usize = 1_000_000;
const TOO_MANY_GROUPS: FullReadReason = "too many groups changed";

pub struct ChangedGroupReader<'a, 'e> {
    pub execution: &'a mut Execution<'e>,
    pub source: &'a mut Session,
    pub program: &'a IncrementalProgram,
    pub sink: &'a mut dyn SourceSink,
    pub store: &'a CheckpointStore<'e>,
    /// The cursor value or transaction id from which rows count as changed.
    pub since: &'a str,
}

pub struct ChangedGroups {
    /// The groups that were read or found empty, in order.
    pub groups: Vec<i64>,
    pub source_checksum: Checksum,
    pub source_row_count: u64,
}

impl ChangedGroupReader<'_, '_> {
    /// `previous` is the checkpoint of the last run. The inner error means that all rows were read.
    pub async fn read_changed_groups(
        mut self,
        Checkpoint { checksum: previous_checksum, pages, .. }: &Checkpoint,
    ) -> Result<Result<ChangedGroups, FullReadReason>> {
        let program = self.program;
        self.append_to_sink(&program.export_changed).await?;
        let mut staged = self.read_staged_groups().await?;
        if staged.len() > MAX_GROUPS {
            self.append_to_sink(&program.export_unchanged).await?;
            return Ok(Err(TOO_MANY_GROUPS));
        }
        let mut groups = list_group_numbers(&staged);
        let (totals, mut stored) = tokio::try_join!(
            query_one_row(self.source, &program.checksum_source, self.execution.arguments),
            self.store.read_stored_groups(self.execution.session, pages, &groups),
        )?;
        let source_checksum = Checksum::from(totals.parse_number::<i64>(0)?);
        let is_complete = |staged: &[GroupChecksum], stored: &[GroupChecksum]| {
            source_checksum.add_groups(stored) == previous_checksum.add_groups(staged)
        };

        let existing_groups = list_group_numbers(&stored);
        if !is_complete(&staged, &stored) && !existing_groups.is_empty() {
            staged = self.append_unchanged_rows(&existing_groups).await?;
        }
        if !is_complete(&staged, &stored) {
            let mut differing_groups = self.compare_all_groups(pages).await?;
            groups.extend(&differing_groups);
            groups.sort_unstable();
            groups.dedup();
            if groups.len() > MAX_GROUPS {
                return self.reload_all_rows(TOO_MANY_GROUPS).await;
            }
            differing_groups.retain(|group| existing_groups.binary_search(group).is_err());
            staged = self.append_unchanged_rows(&differing_groups).await?;
            stored.extend(self.store.read_stored_groups(self.execution.session, pages, &differing_groups).await?);
            stored.sort_unstable_by_key(|(group, _)| *group);
        }
        // A table without snapshots, such as MyISAM, is consistent only within one statement.
        if !is_complete(&staged, &stored) {
            return self.reload_all_rows("the source's checksums did not add up").await;
        }

        let [current, stored] =
            [&staged, &stored].map(|groups| stream::iter(groups.iter().copied().map(Ok).collect::<Vec<_>>()).boxed());
        let find_checksum = |group: i64| {
            let index = staged.binary_search_by_key(&group, |(number, _)| *number).ok();
            index.and_then(|index| staged.get(index)).map_or((group, Checksum::default()), |found| *found)
        };
        let new_checksums: Vec<_> =
            find_differing_groups(current, stored).await?.into_iter().map(find_checksum).collect();
        self.store.save_group_rows(self.execution.session, pages, &new_checksums).await?;
        Ok(Ok(ChangedGroups { groups, source_checksum, source_row_count: totals.parse_count(1)? }))
    }

    async fn append_to_sink(&mut self, export: &Statement) -> Result<()> {
        self.sink.append_rows(self.execution, self.source, export, self.since).await
    }

    /// Completes `groups`, and returns all groups of the stage.
    async fn append_unchanged_rows(&mut self, groups: &[i64]) -> Result<Vec<GroupChecksum>> {
        for batch in groups.chunks(self.source.get_group_batch_size()) {
            self.append_to_sink(&self.program.build_export_unchanged_groups(batch)).await?;
        }
        self.read_staged_groups().await
    }

    async fn reload_all_rows(self, reason: FullReadReason) -> Result<Result<ChangedGroups, FullReadReason>> {
        self.sink.discard_rows(self.execution).await?;
        self.sink.load_all_rows(self.execution, self.source).await.map(|()| Err(reason))
    }

    /// Returns at most one more than [`MAX_GROUPS`].
    async fn read_staged_groups(&mut self) -> Result<Vec<GroupChecksum>> {
        self.sink.list_groups(self.execution.session, self.store, MAX_GROUPS + 1).await
    }

    /// Returns the groups whose checksum in the source is not the stored one.
    async fn compare_all_groups(&mut self, pages: &PageDirectory) -> Result<Vec<i64>> {
        let statement = &self.program.checksum_groups;
        let values = self.execution.arguments.bind_parameters(statement, None)?;
        let current = parse_group_checksums(self.source.stream(&statement.get_sql().text, &values));
        let stored = self.store.stream_stored_groups(self.execution.session, pages);
        find_differing_groups(current, stored).instrument(create_statement_span(statement)).await
    }
}

fn list_group_numbers(groups: &[GroupChecksum]) -> Vec<i64> {
    groups.iter().map(|(number, _)| *number).collect()
}

/// Merges two ordered streams, and returns at most one more than [`MAX_GROUPS`] of the groups in which they differ.
async fn find_differing_groups(
    mut left_groups: BoxStream<'_, Result<GroupChecksum>>,
    mut right_groups: BoxStream<'_, Result<GroupChecksum>>,
) -> Result<Vec<i64>> {
    let (mut left, mut right, mut differing) =
        (left_groups.try_next().await?, right_groups.try_next().await?, Vec::new());
    loop {
        let (order, group) = match (left, right) {
            (None, None) => return Ok(differing),
            (Some((left, _)), Some((right, _))) => (left.cmp(&right), left.min(right)),
            (Some((left, _)), None) => (Ordering::Less, left),
            (None, Some((right, _))) => (Ordering::Greater, right),
        };
        if left != right && differing.len() <= MAX_GROUPS {
            differing.push(group);
        }
        if order.is_le() {
            left = left_groups.try_next().await?;
        }
        if order.is_ge() {
            right = right_groups.try_next().await?;
        }
    }
}
