//! PostgreSQL's limit on the size of a B-tree index entry.
//!
//! Sizes are uncompressed, so whether a row fits does not depend on how well its values compress.

use rulebound_plan::{
    documents::{Column, Storage},
    logical::{Constraint, IndexColumn},
};

use crate::bind::BoundTable;

/// For 8 KiB pages.
const MAX_ENTRY_BYTES: i32 = 2_704;

/// One constraint for each index that the column at `column_index` can overflow, together with the earlier columns.
pub fn list_index_constraints(table: &BoundTable, column_index: usize) -> Vec<Constraint> {
    let columns: Vec<&Column> = table.columns.iter().take(column_index + 1).map(|(_, column)| column).collect();
    table.btree_indexes.iter().filter_map(|index| build_index_constraint(index, &columns)).collect()
}

/// The constraint is on the last of `written_columns`.
fn build_index_constraint(index: &[Column], written_columns: &[&Column]) -> Option<Constraint> {
    let variable_parts: Vec<&Column> = index
        .iter()
        .filter(|part| part.storage.has_variable_length())
        .filter(|part| written_columns.iter().any(|column| column.name == part.name))
        .collect();
    let constrained_column = written_columns.last()?;
    variable_parts.iter().find(|part| part.name == constrained_column.name)?;

    // An entry with a NULL has a bitmap after its header.
    let header_bytes = if index.len() > 1 && index.iter().any(|part| part.nullable) { 16 } else { 8 };
    let fixed_bytes = index.iter().enumerate().map(|(part_index, part)| {
        let (size, alignment) = get_fixed_layout(&part.storage);
        size + if part_index == 0 { 0 } else { alignment - 1 }
    });
    let limit = MAX_ENTRY_BYTES - header_bytes - fixed_bytes.sum::<i32>();
    let max_bytes = variable_parts.iter().map(|part| match part.storage {
        Storage::Text { max_chars: Some(length), .. } => 4 * i64::from(length),
        _ => MAX_ENTRY_BYTES.into(),
    });
    let columns = variable_parts.iter().map(|part| IndexColumn {
        name: part.name.clone(),
        padded_chars: if let Storage::Text { max_chars, padded: true, .. } = part.storage { max_chars } else { None },
    });
    (max_bytes.sum::<i64>() > limit.into()).then(|| Constraint::MaxIndexBytes { columns: columns.collect(), limit })
}

/// Size and alignment in bytes. For a variable-length value, the size is that of its length word.
fn get_fixed_layout(storage: &Storage) -> (i32, i32) {
    match storage {
        Storage::Boolean => (1, 1),
        Storage::Integer { bytes, .. } => (i32::from(*bytes), i32::from(*bytes)),
        Storage::Double | Storage::Time { .. } | Storage::Timestamp { .. } | Storage::Timestamptz { .. } => (8, 8),
        Storage::Uuid => (16, 1),
        // 65 digits, in groups of four on both sides of the point.
        Storage::Decimal { .. } | Storage::UnboundedDecimal => (44, 4),
        Storage::Unsupported => (32, 8),
        Storage::Float
        | Storage::Date
        | Storage::Enum { .. }
        | Storage::Text { .. }
        | Storage::Binary { .. }
        | Storage::Json { .. } => (4, 4),
    }
}
