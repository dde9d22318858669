//! Sorts batches that are in memory. It orders row indexes by one key at a time, and reads a later key only in the rows
//! that are still tied. Input that is in order is not copied.

use std::{ops::Range, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch},
    compute::{SortOptions, concat, interleave, interleave_record_batch},
    datatypes::Int64Type,
    row::{RowConverter, SortField},
};
use datafusion_physical_plan::spill::get_record_batch_memory_size;
use futures_util::{StreamExt, stream};
use rulebound_core::Result;

use super::sort::SortKey;
use crate::{
    batches::{BatchStream, choose_batch_rows, get_column},
    errors::translate_arrow_error,
    resources::RunContext,
};

/// A row's position, its sort entry, and half as much again for the merge.
const BYTES_PER_ROW: usize = 64;

/// A batch and a row in it.
type RowPosition = (u32, u32);

/// The memory that sorting needs beside the batch itself.
pub fn estimate_working_bytes(batch: &RecordBatch, keys: &[SortKey]) -> Result<usize> {
    let mut largest_key_bytes = 0;
    for key in keys {
        let byte_count = get_column(batch, key.column)?.to_data().get_slice_memory_size();
        largest_key_bytes = largest_key_bytes.max(byte_count.map_err(translate_arrow_error)?);
    }
    Ok(batch.num_rows() * BYTES_PER_ROW + largest_key_bytes)
}

/// The output has batches of about `batch_bytes`, unless the input is in order.
pub fn sort_in_memory(
    context: &RunContext,
    batches: Vec<RecordBatch>,
    keys: &[SortKey],
    batch_bytes: usize,
) -> Result<BatchStream> {
    let list_positions =
        |(index, batch): (u32, &RecordBatch)| (0..batch.num_rows() as u32).map(move |row| (index, row));
    let mut order: Vec<RowPosition> = (0..).zip(&batches).flat_map(list_positions).collect();
    let mut ties = Vec::from_iter((order.len() > 1).then_some(0..order.len()));
    for (key_index, key) in keys.iter().enumerate() {
        if ties.is_empty() {
            break;
        }
        let arrays = batches.iter().map(|batch| Ok(get_column(batch, key.column)?.as_ref()));
        let arrays: Vec<&dyn Array> = arrays.collect::<Result<_>>()?;
        let values = if key_index == 0 {
            concat(&arrays)
        } else {
            interleave(&arrays, &to_indexes(ties.iter().flat_map(|tie| order.get(tie.clone())).flatten()))
        };
        ties = sort_ties(&mut order, &ties, values.map_err(translate_arrow_error)?, key.options)?;
    }
    if order.is_sorted() {
        return Ok(stream::iter(batches.into_iter().map(Ok)).boxed());
    }
    let batch_rows =
        choose_batch_rows(batch_bytes, order.len(), batches.iter().map(get_record_batch_memory_size).sum());
    let (starts, shared) = ((0..order.len()).step_by(batch_rows), Arc::new((batches, order)));
    Ok(context.map_in_parallel(stream::iter(starts.map(Ok)).boxed(), move |start| {
        let (batches, order) = &*shared;
        let indexes = to_indexes(order.iter().skip(start).take(batch_rows));
        interleave_record_batch(&batches.iter().collect::<Vec<_>>(), &indexes).map_err(translate_arrow_error)
    }))
}

fn to_indexes<'a>(positions: impl Iterator<Item = &'a RowPosition>) -> Vec<(usize, usize)> {
    positions.map(|(batch, row)| (*batch as usize, *row as usize)).collect()
}

/// Sorts each range of `order` in `ties`, whose rows have `values` in that order. Returns the ranges that remain tied.
fn sort_ties(
    order: &mut [RowPosition],
    ties: &[Range<usize>],
    values: ArrayRef,
    options: SortOptions,
) -> Result<Vec<Range<usize>>> {
    if let Some(integers) = values.as_primitive_opt::<Int64Type>() {
        let get_key = |row| {
            let value = if options.descending { !integers.value(row) } else { integers.value(row) };
            if integers.is_valid(row) { (options.nulls_first, value) } else { (!options.nulls_first, 0) }
        };
        return Ok(match integers.null_count() {
            0 => sort_ties_by(order, ties, |row| get_key(row).1),
            _ => sort_ties_by(order, ties, get_key),
        });
    }
    let converter = RowConverter::new(vec![SortField::new_with_options(values.data_type().clone(), options)]);
    let rows = converter.and_then(|converter| converter.convert_columns(&[values])).map_err(translate_arrow_error)?;
    let first_row = rows.row(0).data();
    let common_length = rows.iter().fold(first_row.len(), |length, row| {
        first_row.iter().zip(row.data()).take(length).take_while(|(left, right)| left == right).count()
    });
    Ok(sort_ties_by(order, ties, |row| {
        // Most comparisons end at this prefix, and need not follow the pointer.
        let (bytes, mut prefix) = (rows.row(row).data().get(common_length..).unwrap_or_default(), [0; 16]);
        prefix.iter_mut().zip(bytes).for_each(|(prefix_byte, byte)| *prefix_byte = *byte);
        let prefix = u128::from_be_bytes(prefix);
        ((prefix >> 64) as u64, prefix as u64, bytes)
    }))
}

fn sort_ties_by<Key: Ord>(
    order: &mut [RowPosition],
    ties: &[Range<usize>],
    get_key: impl Fn(usize) -> Key,
) -> Vec<Range<usize>> {
    let (mut entries, mut remaining_ties, mut first_value) = (Vec::new(), Vec::new(), 0);
    for tie in ties {
        let positions = order.get_mut(tie.clone()).unwrap_or_default();
        entries.clear();
        entries.extend(positions.iter().enumerate().map(|(index, position)| (get_key(first_value + index), *position)));
        first_value += positions.len();
        // The stable sort is fast on input that is mostly in order, as tables often are.
        entries.sort_by(|left, right| left.0.cmp(&right.0));
        positions.iter_mut().zip(&entries).for_each(|(position, (_, sorted))| *position = *sorted);
        let mut start = tie.start;
        for equal_entries in entries.chunk_by(|left, right| left.0 == right.0) {
            remaining_ties.extend((equal_entries.len() > 1).then(|| start..start + equal_entries.len()));
            start += equal_entries.len();
        }
    }
    remaining_ties
}
