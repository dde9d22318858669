//! Rows as a connector has read them.

use arrow::array::ArrayRef;

#[derive(Clone)]
pub struct ScannedBatch {
    pub row_count: usize,
    pub columns: Vec<ScannedArray>,
}

/// A misfit is NULL in `values`, and has its `stored_text`.
#[derive(Clone)]
pub struct ScannedArray {
    pub values: ArrayRef,
    /// The text of each misfit, and of each integer that is stored with decimal places. None if there is neither.
    pub stored_text: Option<ArrayRef>,
}

impl ScannedArray {
    pub fn is_misfit(&self, row: usize) -> bool {
        self.stored_text.as_ref().is_some_and(|text| text.is_valid(row)) && self.values.is_null(row)
    }
}
