//! The names of stage tables and of their fixed columns.

use rulebound_core::names::Name;
use rulebound_plan::{StageIndex, StepIndex};

/// The stage into which an incremental rule imports its source.
pub const INCREMENTAL_SOURCE: StageIndex = StageIndex(0);

pub fn get_table_name(index: StageIndex) -> String {
    format!("rb_stage_{index}")
}

/// The outcome code. It is 0 for an active row, which is one that no step has removed.
pub fn get_outcome_column() -> Name {
    Name::from_internal("outcome")
}

/// A failed row as JSON, and NULL in other rows.
pub fn get_source_row_column() -> Name {
    Name::from_internal("source_row")
}

/// The partition key of incremental runs. Source rows with different values never affect the same target row.
pub fn get_source_group_column() -> Name {
    Name::from_internal("source_group")
}

/// In the source stage of an incremental rule, a hash of the cursor and of the values that determine the group.
pub fn get_key_hash_column() -> Name {
    Name::from_internal("key_hash")
}

/// In an imported stage, the value of column `column_index` as text, if it could not be converted.
pub fn get_misfit_column(column_index: usize) -> Name {
    Name::from_internal(format!("misfit{column_index}"))
}

/// In an imported stage, the comma-delimited list of preceding columns in which the runner replaced a NUL.
pub fn get_had_nul_column() -> Name {
    Name::from_internal("had_nul")
}

pub fn get_warning_column(step: StepIndex) -> Name {
    Name::from_internal(format!("warn{step}"))
}

pub fn get_value_column(column_index: usize) -> Name {
    Name::from_internal(format!("c{column_index}"))
}
