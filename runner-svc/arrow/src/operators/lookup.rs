//! The left join with a lookup's table: by hash if the table fits in memory, and otherwise by sorting both sides.

use std::{hash::BuildHasher, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array, new_empty_array},
    compute::{concat_batches, take},
    datatypes::DataType as ArrowType,
    row::Rows,
};
use async_stream::try_stream;
use datafusion_physical_plan::spill::get_record_batch_memory_size;
use futures_util::{StreamExt, TryStreamExt, stream};
use hashbrown::{DefaultHashBuilder, HashSet, HashTable, hash_table::Entry};
use rulebound_core::Result;

use super::{
    keys::{KeyEncoder, spool_sorted_rows},
    merge::MergeCursor,
    sort::{SortKey, sort_rows},
};
use crate::{
    batches::{BATCH_BYTES, BatchStream, append_columns, build_batch, copy_batch, find_valid_rows, to_boolean_array},
    errors::translate_arrow_error,
    resources::{OperatorMemory, RunContext, Spool},
};

/// An entry of the hash table with its unused capacity, and the offset of its key.
const INDEX_BYTES_PER_ROW: usize = 32;
const MAX_JOINED_BYTES: usize = 2 * BATCH_BYTES;

/// Its rows have the keys, none of them NULL, and then the values.
pub struct JoinTable {
    key_count: usize,
    /// It has the schema, and no rows.
    empty_batch: RecordBatch,
    storage: TableStorage,
    /// The keys that have more than one row. Any one of those rows matches.
    pub repeated_key_count: u64,
}

enum TableStorage {
    Hashed(Arc<HashIndex>),
    Sorted(Spool),
}

struct HashIndex {
    rows: RecordBatch,
    keys: Rows,
    /// Each row with 32 bits of its hash, which spare most comparisons and all rehashing.
    entries: HashTable<(u32, u32)>,
    hasher: DefaultHashBuilder,
    _memory: Arc<OperatorMemory>,
}

impl JoinTable {
    pub async fn build(context: &RunContext, rows: BatchStream, types: &[ArrowType], key_count: usize) -> Result<Self> {
        let (spool, key_columns) = (Spool::from_batches(context, rows).await?, Vec::from_iter(0..key_count));
        let (empty_batch, memory) =
            (build_batch(types.iter().map(new_empty_array).collect(), 0)?, context.create_operator_memory());
        let fits_in_memory = |batches: &Vec<&RecordBatch>| {
            let count_bytes =
                |batch: &&RecordBatch| 2 * get_record_batch_memory_size(batch) + INDEX_BYTES_PER_ROW * batch.num_rows();
            u32::try_from(spool.get_row_count()).is_ok() && memory.try_reserve(batches.iter().map(count_bytes).sum())
        };
        let (storage, repeated_key_count) = if let Some(batches) = spool.list_batches_in_memory().filter(fits_in_memory)
        {
            let rows = concat_batches(empty_batch.schema_ref(), batches).map_err(translate_arrow_error)?;
            let (index, repeated_key_count) = HashIndex::build(rows, &key_columns, memory)?;
            (TableStorage::Hashed(Arc::new(index)), repeated_key_count)
        } else {
            let unsorted = spool.read_batches();
            drop(spool);
            let sorted = sort_rows(context, unsorted, &SortKey::from_columns(&key_columns)).await?;
            let (spool, repeated_key_count) = spool_sorted_rows(context, sorted, &key_columns).await?;
            (TableStorage::Sorted(spool), repeated_key_count)
        };
        Ok(Self { key_count, empty_batch, storage, repeated_key_count })
    }

    pub fn preserves_order(&self) -> bool {
        matches!(self.storage, TableStorage::Hashed(_))
    }

    /// Adds the table's values to each row of `probe`, and a column that is true if the row has a match.
    pub async fn join_rows(
        &self,
        context: &RunContext,
        probe: BatchStream,
        key_columns: &[usize],
    ) -> Result<BatchStream> {
        let (mut encoder, key_count) = (KeyEncoder::new(key_columns), self.key_count);
        let spool = match &self.storage {
            TableStorage::Sorted(spool) => spool,
            TableStorage::Hashed(index) => {
                let index = index.clone();
                let mut join_batch = move |batch: RecordBatch| {
                    let indexes = index.find_rows(&encoder.encode_keys(&batch)?);
                    Ok(stream::iter(append_values(batch, 0, (&index.rows, key_count), indexes)))
                };
                return Ok(probe.map(move |batch| batch.and_then(&mut join_batch)).try_flatten().boxed());
            }
        };
        let mut sorted = sort_rows(context, probe, &SortKey::from_columns(key_columns)).await?;
        let mut cursor = MergeCursor::new(spool.read_batches(), &Vec::from_iter(0..key_count));
        let empty_batch = self.empty_batch.clone();
        Ok(Box::pin(try_stream! {
            while let Some(batch) = sorted.try_next().await? {
                let (keys, mut end_row) = (encoder.encode_keys(&batch)?, 0);
                while end_row < batch.num_rows() {
                    let first_row = end_row;
                    let (table, pairs) = match cursor.find_matches(&keys, &mut end_row).await? {
                        Some(matches) => (matches.table_batch, matches.pairs),
                        None => {
                            end_row = batch.num_rows();
                            (empty_batch.clone(), Vec::new())
                        }
                    };
                    let mut pairs = pairs.into_iter().peekable();
                    let indexes = (first_row..end_row).map(|row| Some(pairs.next_if(|pair| pair.0 == row)?.1 as u32));
                    let indexes: UInt32Array = indexes.collect();
                    for joined in append_values(batch.clone(), first_row, (&table, key_count), indexes) {
                        yield joined?;
                    }
                }
            }
        }))
    }
}

/// Joins the rows of `probe` from `first_row` with the rows of `table` at `indexes`. Many rows can match one long value,
/// so it may take several batches.
fn append_values(
    probe: RecordBatch,
    first_row: usize,
    (table, key_count): (&RecordBatch, usize),
    indexes: UInt32Array,
) -> impl Iterator<Item = Result<RecordBatch>> + use<> {
    let (values, mut start) = (Vec::from_iter(table.columns().iter().skip(key_count).cloned()), 0);
    let list_offsets = |array: &ArrayRef| {
        array
            .as_string_opt::<i64>()
            .map(|text| text.offsets())
            .or(array.as_binary_opt::<i64>().map(|bytes| bytes.offsets()))
            .cloned()
    };
    let offsets: Vec<_> = values.iter().filter_map(list_offsets).collect();
    std::iter::from_fn(move || {
        let mut byte_count = 0;
        let rows = (start..indexes.len()).take_while(|row| {
            let has_room = byte_count < MAX_JOINED_BYTES;
            for offsets in offsets.iter().filter(|_| indexes.is_valid(*row)) {
                if let Some([value_start, value_end, ..]) = offsets.get(indexes.value(*row) as usize..) {
                    byte_count += (value_end - value_start) as usize;
                }
            }
            has_room
        });
        let row_count = Some(rows.count()).filter(|row_count| *row_count > 0)?;
        let (rows, indexes) = (probe.slice(first_row + start, row_count), indexes.slice(start, row_count));
        start += row_count;
        let join_rows = || {
            let rows = if row_count == probe.num_rows() { rows } else { copy_batch(&rows)? };
            let added = values.iter().map(|values| take(values, &indexes, None));
            let added: Vec<ArrayRef> = added.collect::<Result<_, _>>().map_err(translate_arrow_error)?;
            append_columns(&rows, added.into_iter().chain([to_boolean_array(find_valid_rows(&indexes))]))
        };
        Some(join_rows())
    })
}

impl HashIndex {
    /// Also returns the number of repeated keys.
    fn build(rows: RecordBatch, key_columns: &[usize], memory: Arc<OperatorMemory>) -> Result<(Self, u64)> {
        let (keys, hasher) = (KeyEncoder::new(key_columns).encode_keys(&rows)?, DefaultHashBuilder::default());
        let (mut entries, mut repeated_rows) = (HashTable::with_capacity(keys.num_rows()), HashSet::new());
        let hashes: Vec<u32> = keys.iter().map(|key| hasher.hash_one(key.data()) as u32).collect();
        for (row, hash) in (0..).zip(hashes) {
            let is_same_key = |&(other, other_hash): &(u32, u32)| {
                other_hash == hash && keys.row(other as usize) == keys.row(row as usize)
            };
            match entries.entry(widen_hash(hash), is_same_key, |(_, hash)| widen_hash(*hash)) {
                Entry::Occupied(first) => _ = repeated_rows.insert(first.get().0),
                Entry::Vacant(entry) => _ = entry.insert((row, hash)),
            }
        }
        Ok((Self { rows, keys, entries, hasher, _memory: memory }, repeated_rows.len() as u64))
    }

    fn find_rows(&self, probe_keys: &Rows) -> UInt32Array {
        let find_row = |key: &[u8]| {
            let hash = self.hasher.hash_one(key) as u32;
            let is_same_key =
                |&(row, other_hash): &(u32, u32)| other_hash == hash && self.keys.row(row as usize).data() == key;
            self.entries.find(widen_hash(hash), is_same_key).map(|(row, _)| *row)
        };
        probe_keys.iter().map(|key| find_row(key.data())).collect()
    }
}

/// The table takes its bucket from the low bits, and its tag from the high ones.
fn widen_hash(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
