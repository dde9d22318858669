//! Finds the candidate keys of a sample.

use std::collections::{BTreeSet, HashSet};

use rulebound_core::types::DataType;

use super::{column::ColumnProfile, sample::Sample};

const MAX_CANDIDATE_KEYS: usize = 5;
/// Bounds the quadratic search for a unique pair of columns.
const MAX_PAIR_COLUMNS: usize = 12;

/// Columns that are unique together and never NULL.
pub struct CandidateKey {
    pub columns: Vec<String>,
    /// Whether the columns have a unique index and are NOT NULL.
    pub enforced: bool,
    pub primary: bool,
}

/// Returns the primary key, then other enforced keys, then columns and pairs that are unique in the sample.
pub fn find_candidate_keys(sample: &Sample, columns: &[ColumnProfile]) -> Vec<CandidateKey> {
    let has_no_nulls =
        |column: &ColumnProfile| !column.r#type.is_empty() && column.nulls == 0 && column.null_tokens.is_empty();
    let indexed_keys = sample.schema.keys.iter().filter_map(|key| {
        let key_columns: Vec<_> =
            columns.iter().filter(|column| key.iter().any(|name| **name == column.name)).collect();
        let is_enforced = key.iter().all(|name| sample.schema.find_column(name).is_some_and(|column| !column.nullable));
        key_columns
            .iter()
            .all(|column| !column.r#type.is_empty() && column.nulls == 0)
            .then_some((key_columns, is_enforced))
    });
    let is_primary = |key_columns: &[&ColumnProfile]| {
        let names: BTreeSet<&str> = key_columns.iter().map(|column| &*column.name).collect();
        names.into_iter().eq(sample.schema.primary_key.iter().map(|name| &**name))
    };
    let mut keys: Vec<(Vec<&ColumnProfile>, bool)> = indexed_keys.collect();
    keys.sort_by_key(|(key_columns, is_enforced)| (!is_primary(key_columns), !is_enforced));
    keys.dedup();

    let is_key_candidate = |column: &ColumnProfile| {
        let ty = column.cast.as_ref().map_or(&column.r#type, |cast| &cast.to).parse::<DataType>();
        has_no_nulls(column)
            && ty.is_ok_and(|ty| ty.is_integer() || ty.is_text() || matches!(ty, DataType::Uuid | DataType::Date))
    };
    let has_key_like_name = |name: &str| {
        let words: Vec<String> =
            name.split(|character: char| !character.is_alphanumeric()).map(str::to_lowercase).collect();
        name.ends_with("Id") || words.iter().any(|word| matches!(&**word, "id" | "key" | "code" | "uuid"))
    };
    let mut candidates: Vec<_> = columns.iter().enumerate().filter(|(_, column)| is_key_candidate(column)).collect();
    candidates.sort_by_key(|(_, column)| !has_key_like_name(&column.name));
    let (unique_columns, mut non_unique_columns): (Vec<_>, Vec<_>) = candidates
        .into_iter()
        .filter(|_| sample.rows.len() > 1)
        .partition(|(_, column)| column.distinct == sample.rows.len() as u64);
    let is_new = |column: &&ColumnProfile| keys.iter().all(|(key_columns, _)| *key_columns != [*column]);
    let single_column_keys: Vec<_> = unique_columns.into_iter().map(|(_, column)| column).filter(is_new).collect();
    keys.extend(single_column_keys.into_iter().map(|column| (vec![column], false)));

    non_unique_columns.truncate(if keys.is_empty() { MAX_PAIR_COLUMNS } else { 0 });
    for (next_offset, (left_index, left)) in (1..).zip(&non_unique_columns) {
        for (right_index, right) in non_unique_columns.iter().skip(next_offset) {
            let mut seen = HashSet::new();
            if sample
                .rows
                .iter()
                .all(|row| seen.insert((row.get_text(*left_index).trim(), row.get_text(*right_index).trim())))
            {
                keys.push((if left_index < right_index { vec![left, right] } else { vec![right, left] }, false));
            }
        }
    }
    let build_candidate_key = |(key_columns, enforced): (Vec<&ColumnProfile>, bool)| CandidateKey {
        columns: key_columns.iter().map(|column| column.name.clone()).collect(),
        enforced,
        primary: is_primary(&key_columns),
    };
    keys.into_iter().take(MAX_CANDIDATE_KEYS).map(build_candidate_key).collect()
}
