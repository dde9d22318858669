//! Receives the source of an incremental rule, and keeps what its checkpoint needs.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use arrow::{
    array::{AsArray, Int64Array},
    datatypes::Int64Type,
};
use async_stream::try_stream;
use async_trait::async_trait;
use futures_util::{Stream, StreamExt, TryStreamExt};
use rulebound_arrow::{BatchStream, RunContext, ScanStream, SortKey, Spool, build_batch, sort_rows};
use rulebound_connectors::{
    Session,
    checkpoints::{CheckpointStore, Checksum, GroupChecksum, PAGE_GROUPS, PageDirectory},
};
use rulebound_core::{Error, Reason, Result, time::format_utc, types::DataType};
use rulebound_kernels::{ScannedArray, ScannedBatch, ValueFormatter, calendar::MICROSECONDS_PER_DAY};
use rulebound_plan::{
    InputIndex,
    documents::{Id, Incremental},
};
use rulebound_sql::program::{IncrementalScan, Scan, Statement};
use rulebound_store::Run;
use tokio::sync::watch;

use super::{
    scans::{report_estimate, report_rows_read, wait_for_task},
    stages::SourceEvaluation,
};
use crate::{backend::incremental::SourceSink, execute::Execution};

/// How many groups one statement stores.
const GROUPS_PER_WRITE: usize = 16 * PAGE_GROUPS;

pub struct GroupedSource<'a> {
    context: RunContext,
    scan: &'a IncrementalScan,
    start_evaluation: &'a (dyn Fn() -> Result<SourceEvaluation> + Sync),
    progress: &'a watch::Sender<Run>,
    evaluation: SourceEvaluation,
    /// Each row's group number and key hash.
    hashes: Spool,
    /// The cursor's index among the columns, and its type.
    cursor: Option<(usize, DataType)>,
    /// An integer, or microseconds.
    highest_cursor: Option<i64>,
}

fn build_layout_error() -> Error {
    Reason::Internal.with_message("the rows of an incremental source lack their group or their cursor")
}

/// For a run that reads its source without the groups.
pub fn append_null_group(batch: &mut ScannedBatch) {
    batch.columns.push(ScannedArray { values: Arc::new(Int64Array::new_null(batch.row_count)), stored_text: None });
}

impl<'a> GroupedSource<'a> {
    pub fn new(
        execution: &Execution<'_>,
        scan: &'a IncrementalScan,
        start_evaluation: &'a (dyn Fn() -> Result<SourceEvaluation> + Sync),
        progress: &'a watch::Sender<Run>,
    ) -> Result<Self> {
        let (context, contract) = (execution.context.clone(), execution.plan.get_contract());
        let cursor = match contract.get_incremental() {
            Some(Incremental::Cursor { column, .. }) => {
                Some((contract.source.find_column_index(&column.name).ok_or_else(build_layout_error)?, column.ty))
            }
            Some(Incremental::Changes) | None => None,
        };
        let (evaluation, hashes) = (start_evaluation()?, Spool::new(&context));
        Ok(Self { context, scan, start_evaluation, progress, evaluation, hashes, cursor, highest_cursor: None })
    }

    pub fn into_evaluation(self) -> SourceEvaluation {
        self.evaluation
    }

    async fn append_export(
        &mut self,
        execution: &mut Execution<'_>,
        source: &mut Session,
        export: &Statement,
        since: Option<&str>,
    ) -> Result<()> {
        let (values, now) = (execution.arguments.bind_parameters(export, since)?, execution.arguments.started_at);
        let scan = Scan { statement: export.clone(), columns: self.scan.columns.clone(), may_warn: true };
        let prepare_batch = |batch: &mut ScannedBatch| {
            report_rows_read(self.progress, batch);
            let (key_hashes, groups) = batch.columns.pop().zip(batch.columns.last()).ok_or_else(build_layout_error)?;
            self.hashes.append_batch(build_batch(vec![groups.values.clone(), key_hashes.values], batch.row_count)?)?;
            if let Some((index, ty)) = self.cursor {
                let cursors = batch.columns.get(index).and_then(|column| column.values.as_primitive_opt::<Int64Type>());
                let unit = if ty == DataType::Date { MICROSECONDS_PER_DAY } else { 1 };
                let cursors = cursors.ok_or_else(build_layout_error)?.iter().flatten().map(|cursor| cursor * unit);
                // One row dated in the future would otherwise hide every change until then.
                self.highest_cursor =
                    self.highest_cursor.max(cursors.filter(|cursor| ty.is_integer() || *cursor <= now).max());
            }
            Ok(())
        };
        let result = self.evaluation.append_scan(source, (&scan, &values), prepare_batch).await;
        result.map_err(|error| execution.add_privilege_context(export, error))
    }

    async fn sort_hashes(&self, session: &mut Session) -> Result<BatchStream> {
        let (context, hashes) = (self.context.clone(), self.hashes.read_batches());
        let sort =
            async move { context.prefetch_batches(sort_rows(&context, hashes, &SortKey::from_columns(&[0])).await?) };
        wait_for_task(session, self.context.spawn_task(sort)?).await
    }
}

/// Sums the key hashes of each group. Every list but the last has [`GROUPS_PER_WRITE`] groups.
fn sum_groups(mut sorted_hashes: BatchStream) -> impl Stream<Item = Result<Vec<GroupChecksum>>> {
    try_stream! {
        let mut groups: Vec<GroupChecksum> = Vec::new();
        while let Some(batch) = sorted_hashes.try_next().await? {
            let columns: Vec<&Int64Array> = batch.columns().iter().filter_map(|column| column.as_primitive_opt()).collect();
            let (numbers, hashes) = columns.first().zip(columns.get(1)).ok_or_else(build_layout_error)?;
            for (number, hash) in numbers.values().iter().zip(*hashes) {
                let row = (*number, Checksum::from(hash.unwrap_or(0)));
                match groups.last_mut() {
                    Some((last_number, sum)) if last_number == number => *sum = sum.add_groups(&[row]),
                    _ => {
                        if groups.len() == GROUPS_PER_WRITE {
                            yield std::mem::take(&mut groups);
                        }
                        groups.push(row);
                    }
                }
            }
        }
        yield groups;
    }
}

#[async_trait]
impl SourceSink for GroupedSource<'_> {
    async fn append_rows(
        &mut self,
        execution: &mut Execution<'_>,
        source: &mut Session,
        export: &Statement,
        since: &str,
    ) -> Result<()> {
        self.append_export(execution, source, export, Some(since)).await
    }

    async fn load_all_rows(&mut self, execution: &mut Execution<'_>, source: &mut Session) -> Result<()> {
        report_estimate(source, execution.plan, InputIndex::SOURCE, self.progress).await?;
        self.append_export(execution, source, &self.scan.program.export_all, None).await
    }

    async fn discard_rows(&mut self, execution: &mut Execution<'_>) -> Result<()> {
        *self = Self::new(execution, self.scan, self.start_evaluation, self.progress)?;
        Ok(())
    }

    async fn list_groups(
        &mut self,
        session: &mut Session,
        _: &CheckpointStore<'_>,
        limit: usize,
    ) -> Result<Vec<GroupChecksum>> {
        let lists = sum_groups(self.sort_hashes(session).await?).take(limit.div_ceil(GROUPS_PER_WRITE));
        let mut groups: Vec<GroupChecksum> = lists.try_concat().await?;
        groups.truncate(limit);
        Ok(groups)
    }

    async fn save_all_groups(
        &mut self,
        session: &mut Session,
        store: &CheckpointStore<'_>,
    ) -> Result<(Checksum, PageDirectory)> {
        let mut lists = sum_groups(self.sort_hashes(session).await?).boxed();
        let (mut checksum, mut pages) = (Checksum::default(), PageDirectory::default());
        while let Some(groups) = lists.try_next().await? {
            checksum = checksum.add_groups(&groups);
            store.append_pages(session, &mut pages, &groups).await?;
        }
        Ok((checksum, pages))
    }

    async fn find_highest_cursor(&mut self, _: &mut Execution<'_>) -> Result<Option<String>> {
        let cursor = self.highest_cursor.zip(self.cursor);
        Ok(cursor.map(|(value, (_, ty))| if ty.is_integer() { value.to_string() } else { format_utc(value) }))
    }
}

/// Sums a hash of each row, so that the order of the rows does not matter.
pub struct RowHasher {
    types: Vec<DataType>,
    sum: Arc<AtomicU64>,
}

impl RowHasher {
    pub fn new(scan: &Scan) -> Self {
        Self { types: scan.columns.iter().map(|column| column.ty).collect(), sum: Arc::default() }
    }

    pub fn hash_batches(&self, batches: ScanStream) -> ScanStream {
        let (types, sum) = (self.types.clone(), self.sum.clone());
        let hash_batch = move |batch: ScannedBatch| {
            let mut formatters = Vec::new();
            for (column, ty) in batch.columns.iter().zip(&types) {
                formatters.push((true, ValueFormatter::new(&column.values, *ty)?));
                formatters.extend(
                    column
                        .stored_text
                        .as_ref()
                        .map(|text| ValueFormatter::new(text, DataType::Text))
                        .transpose()?
                        .map(|text| (false, text)),
                );
            }
            let (mut text, mut encoded) = (String::new(), Vec::new());
            for row in 0..batch.row_count {
                encoded.clear();
                for (is_value, formatter) in &formatters {
                    text.clear();
                    // No UTF-8 text has these bytes.
                    let terminator = match (is_value, formatter.append_value(row, &mut text)) {
                        (true, is_present) => Some(0xfe + u8::from(is_present)),
                        (false, is_present) => is_present.then_some(0xfd),
                    };
                    encoded.extend(text.bytes().chain(terminator));
                }
                let Id([a, b, c, d, e, f, g, h, ..]) = Id::hash_bytes(&encoded);
                sum.fetch_add(u64::from_le_bytes([a, b, c, d, e, f, g, h]), Ordering::Relaxed);
            }
            drop(formatters);
            Ok(batch)
        };
        batches.map(move |batch| batch.and_then(&hash_batch)).boxed()
    }

    pub fn format_sum(&self) -> String {
        self.sum.load(Ordering::Relaxed).to_string()
    }
}
