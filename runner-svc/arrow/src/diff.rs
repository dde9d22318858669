//! Compares a result with the rows of its target, by merging both in key order.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use arrow::{
    array::{BooleanBufferBuilder, RecordBatch, make_comparator},
    buffer::BooleanBuffer,
    compute::SortOptions,
};
use futures_util::{StreamExt, TryStreamExt};
use hashbrown::HashMap;
use rulebound_core::{
    Result,
    names::{Label, Name},
    types::DataType,
};
use rulebound_kernels::{Arguments, Expression, ScannedArray, ScannedBatch};

use crate::{
    batches::{
        BatchStream, ScanStream, build_batch, filter_batch, find_true_rows, find_valid_rows, get_column, list_columns,
        to_boolean_array,
    },
    errors::{build_internal_error, translate_arrow_error},
    operators::{
        keys::KeyEncoder,
        merge::{Matches, MergeCursor},
        sort::{SortKey, sort_rows},
    },
    physical::expressions::{build_column, build_is_outside_window},
    resources::{OperatorMemory, RunContext, Spool},
};

/// An entry of the partition map, beside its key.
const PARTITION_BYTES: usize = 96;

/// Indexes are those of the result's columns.
pub struct DiffOptions {
    pub key_columns: Vec<usize>,
    /// Whether existing rows are updated. The target is then read with all columns, and otherwise with only its key.
    pub updates_rows: bool,
    /// None unless the strategy deletes.
    pub scope: Option<DiffScope>,
    /// The columns by which a row to delete is listed.
    pub listed_columns: Vec<usize>,
    /// How many of the first rows, and of the first new rows, are in [`Difference::candidates`] regardless.
    pub sample_count: usize,
}

/// The target rows that are deleted if the result lacks their key.
pub enum DiffScope {
    WholeTable,
    /// The rows that share these columns with a row of the result.
    Partitions(Vec<usize>),
    Window {
        column: usize,
        is_outside: Box<Expression>,
    },
}

impl DiffScope {
    pub fn from_window(column: usize, ty: DataType, bounds: [&Label; 2], arguments: &Arguments) -> Result<Self> {
        let is_outside = build_is_outside_window(build_column(Name::from_internal("value"), ty), bounds);
        Ok(Self::Window { column, is_outside: Box::new(Expression::compile(&is_outside, arguments)?) })
    }

    fn list_columns(&self) -> &[usize] {
        match self {
            Self::WholeTable => &[],
            Self::Partitions(columns) => columns,
            Self::Window { column, .. } => std::slice::from_ref(column),
        }
    }
}

impl DiffOptions {
    fn list_target_key_columns(&self) -> Vec<usize> {
        if self.updates_rows { self.key_columns.clone() } else { (0..self.key_columns.len()).collect() }
    }
}

/// The target's rows in key order, with a last column that is true if a row has a misfit.
pub struct SortedTarget {
    batches: BatchStream,
    pub row_count: u64,
    /// Whether a row that may have to be deleted has a key or partition that the declared types cannot express.
    has_unlistable_row: bool,
}

pub struct Difference {
    /// The result's rows that may differ from an existing row. The database decides.
    pub candidates: Spool,
    /// The other rows whose key is not in the target.
    pub new_rows: Spool,
    pub removed_rows: Spool,
    /// The target rows in scope.
    pub scope_row_count: u64,
    /// For each partition that loses rows on balance, that loss and its stored rows.
    pub shrinking_partitions: Vec<(u64, u64)>,
}

pub async fn sort_target(context: RunContext, options: Arc<DiffOptions>, scanned: ScanStream) -> Result<SortedTarget> {
    let (row_count, has_unlistable_row) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicBool::new(false)));
    let (key_columns, shared) = (options.list_target_key_columns(), (row_count.clone(), has_unlistable_row.clone()));
    let keys = SortKey::from_columns(&key_columns);
    let prepare_batch = move |ScannedBatch { row_count, columns }| {
        let find_misfits = |column: &ScannedArray| {
            Some(&find_valid_rows(column.stored_text.as_ref()?) & &!&find_valid_rows(&column.values))
        };
        let scope_columns =
            options.scope.iter().flat_map(DiffScope::list_columns).filter_map(|index| columns.get(*index));
        let has_scope_misfit = scope_columns.filter_map(find_misfits).any(|misfits| misfits.count_set_bits() > 0);
        // A key that is NULL or a misfit matches no row of the result.
        let key_values = key_columns.iter().filter_map(|index| columns.get(*index));
        let has_key =
            key_values.fold(BooleanBuffer::new_set(row_count), |mask, key| &mask & &find_valid_rows(&key.values));
        shared.0.fetch_add(row_count as u64, Ordering::Relaxed);
        shared.1.fetch_or(
            options.scope.is_some() && (has_scope_misfit || has_key.count_set_bits() < row_count),
            Ordering::Relaxed,
        );
        let has_misfit = columns
            .iter()
            .filter_map(find_misfits)
            .fold(BooleanBuffer::new_unset(row_count), |left, right| &left | &right);
        let arrays = columns.into_iter().map(|column| column.values).chain([to_boolean_array(has_misfit)]);
        filter_batch(&build_batch(arrays.collect(), row_count)?, has_key)
    };
    let batches = sort_rows(&context, scanned.map(move |batch| batch.and_then(&prepare_batch)).boxed(), &keys).await?;
    Ok(SortedTarget {
        batches: context.prefetch_batches(batches)?,
        row_count: row_count.load(Ordering::Relaxed),
        has_unlistable_row: has_unlistable_row.load(Ordering::Relaxed),
    })
}

/// `result` is in key order. Returns none if only the database can tell which rows to delete.
pub async fn compare_with_target(
    context: RunContext,
    options: Arc<DiffOptions>,
    result: Arc<Spool>,
    target: SortedTarget,
) -> Result<Option<Difference>> {
    let mut partitions = PartitionCounts::new(&context, &options);
    if target.has_unlistable_row || !partitions.count_result_rows(&result).await? {
        return Ok(None);
    }
    let [candidates, new_rows, removed_rows] = [(); 3].map(|()| Spool::new(&context));
    let mut difference =
        Difference { candidates, new_rows, removed_rows, scope_row_count: 0, shrinking_partitions: Vec::new() };
    let mut cursor = MergeCursor::new(target.batches, &options.list_target_key_columns());
    let (mut batches, mut encoder) = (result.read_batches(), KeyEncoder::new(&options.key_columns));
    let (mut first_row_quota, mut new_row_quota) = (options.sample_count, options.sample_count);
    while let Some(batch) = batches.try_next().await? {
        let (keys, mut probe_row) = (encoder.encode_keys(&batch)?, 0);
        let [mut exists, mut is_candidate] = [(); 2].map(|()| BooleanBufferBuilder::new(batch.num_rows()));
        [&mut exists, &mut is_candidate].into_iter().for_each(|mask| mask.append_n(batch.num_rows(), false));
        while let Some(matches) = cursor.find_matches(&keys, &mut probe_row).await? {
            matches.pairs.iter().for_each(|(row, _)| exists.set_bit(*row, true));
            if options.updates_rows {
                mark_changed_rows(&batch, &matches, &options.key_columns, &mut is_candidate)?;
            }
            if let Some(unmatched_rows) = matches.unmatched_rows {
                difference.add_target_batch(&options, &mut partitions, &matches.table_batch, &unmatched_rows)?;
            }
        }
        let is_new = !&exists.finish();
        (0..batch.num_rows())
            .take(std::mem::take(&mut first_row_quota))
            .for_each(|row| is_candidate.set_bit(row, true));
        for row in is_new.set_indices().take(new_row_quota) {
            is_candidate.set_bit(row, true);
            new_row_quota -= 1;
        }
        let is_candidate = is_candidate.finish();
        difference.new_rows.append_batch(filter_batch(&batch, &is_new & &!&is_candidate)?)?;
        difference.candidates.append_batch(filter_batch(&batch, is_candidate)?)?;
    }
    while options.scope.is_some()
        && let Some((batch, unmatched_rows)) = cursor.take_unmatched_rows().await?
    {
        difference.add_target_batch(&options, &mut partitions, &batch, &unmatched_rows)?;
    }
    let losses =
        partitions.counts.values().filter_map(|(result, stored)| Some((stored.checked_sub(*result)?, *stored)));
    difference.shrinking_partitions = losses.filter(|(loss, _)| *loss > 0).collect();
    Ok(Some(difference))
}

fn mark_changed_rows(
    result: &RecordBatch,
    matches: &Matches,
    key_columns: &[usize],
    is_changed: &mut BooleanBufferBuilder,
) -> Result<()> {
    let has_misfit = find_true_rows(get_column(&matches.table_batch, result.num_columns())?)?;
    matches
        .pairs
        .iter()
        .filter(|(_, stored)| has_misfit.value(*stored))
        .for_each(|(row, _)| is_changed.set_bit(*row, true));
    let columns = result.columns().iter().zip(matches.table_batch.columns()).enumerate();
    for (_, (values, stored_values)) in columns.filter(|(index, _)| !key_columns.contains(index)) {
        let compare = make_comparator(values, stored_values, SortOptions::default()).map_err(translate_arrow_error)?;
        let changed_pairs = matches.pairs.iter().filter(|(row, stored)| compare(*row, *stored).is_ne());
        changed_pairs.for_each(|(row, _)| is_changed.set_bit(*row, true));
    }
    Ok(())
}

impl Difference {
    fn add_target_batch(
        &mut self,
        options: &DiffOptions,
        partitions: &mut PartitionCounts,
        batch: &RecordBatch,
        unmatched_rows: &BooleanBuffer,
    ) -> Result<()> {
        let is_in_scope = match &options.scope {
            None => return Ok(()),
            Some(DiffScope::WholeTable) => BooleanBuffer::new_set(batch.num_rows()),
            Some(DiffScope::Partitions(_)) => partitions.count_stored_rows(batch)?,
            Some(DiffScope::Window { column, is_outside }) => {
                let values = get_column(batch, *column)?;
                let is_outside = is_outside.evaluate(batch.num_rows(), &|_| Ok(values.clone().into()))?.values;
                &find_valid_rows(values) & &!&find_true_rows(&is_outside)?
            }
        };
        self.scope_row_count += is_in_scope.count_set_bits() as u64;
        let listed = build_batch(list_columns(batch, &options.listed_columns)?, batch.num_rows())?;
        self.removed_rows.append_batch(filter_batch(&listed, &is_in_scope & unmatched_rows)?)
    }
}

/// The partitions of the result, each with its rows there and in the target.
struct PartitionCounts {
    /// None unless the scope is partitions.
    encoder: Option<KeyEncoder>,
    counts: HashMap<Vec<u8>, (u64, u64)>,
    memory: Arc<OperatorMemory>,
}

impl PartitionCounts {
    fn new(context: &RunContext, options: &DiffOptions) -> Self {
        let encoder = match &options.scope {
            Some(DiffScope::Partitions(columns)) => Some(KeyEncoder::new(columns)),
            Some(DiffScope::WholeTable | DiffScope::Window { .. }) | None => None,
        };
        Self { encoder, counts: HashMap::new(), memory: context.create_operator_memory() }
    }

    /// Returns false if the partitions do not fit in memory.
    async fn count_result_rows(&mut self, result: &Spool) -> Result<bool> {
        let Some(encoder) = &mut self.encoder else { return Ok(true) };
        let mut batches = result.read_batches();
        while let Some(batch) = batches.try_next().await? {
            for key in &encoder.encode_keys(&batch)? {
                let (result_rows, _) = self.counts.entry_ref(key.data()).or_default();
                *result_rows += 1;
                if *result_rows == 1 && !self.memory.try_reserve(key.data().len() + PARTITION_BYTES) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Returns the rows that are in one of the partitions.
    fn count_stored_rows(&mut self, batch: &RecordBatch) -> Result<BooleanBuffer> {
        let keys = self
            .encoder
            .as_mut()
            .ok_or_else(|| build_internal_error("the scope has no partitions"))?
            .encode_keys(batch)?;
        Ok(keys
            .iter()
            .map(|key| self.counts.get_mut(key.data()).map(|(_, stored_rows)| *stored_rows += 1).is_some())
            .collect())
    }
}
