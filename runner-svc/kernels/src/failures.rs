//! The rows in which an expression has no value, and their causes.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, BooleanArray},
    buffer::BooleanBuffer,
    compute::nullif,
};
use rulebound_core::Result;
use rulebound_plan::documents::Cause;

use crate::operands::{broadcast_array, convert_arrow_error, get_row_mask};

/// None if no row failed. Otherwise it has one entry for each row.
pub type Failures = Option<Arc<[Option<Cause>]>>;

#[derive(Clone)]
pub struct FallibleArray {
    /// NULL in a row that failed.
    pub values: ArrayRef,
    pub failures: Failures,
}

impl From<ArrayRef> for FallibleArray {
    fn from(values: ArrayRef) -> Self {
        Self { values, failures: None }
    }
}

/// Keeps the first cause of each row. It allocates only when a row fails.
pub struct FailureBuilder {
    row_count: usize,
    causes: Vec<Option<Cause>>,
}

impl FailureBuilder {
    pub fn new(row_count: usize) -> Self {
        Self { row_count, causes: Vec::new() }
    }

    #[cold]
    pub fn add_failure(&mut self, row: usize, cause: Cause) {
        self.causes.resize(self.row_count, None);
        if let Some(first_cause) = self.causes.get_mut(row) {
            first_cause.get_or_insert(cause);
        }
    }

    /// Adds the failures of an operand, which may be a scalar, in the rows for which `is_needed` is true.
    pub fn add_failures_if(&mut self, failures: &Failures, is_needed: impl Fn(usize) -> bool) {
        let Some(causes) = failures else { return };
        let row_mask = get_row_mask(causes.len());
        for row in 0..self.row_count {
            if let Some(Some(cause)) = causes.get(row & row_mask)
                && is_needed(row)
            {
                self.add_failure(row, *cause);
            }
        }
    }

    pub fn finish(self) -> Failures {
        (!self.causes.is_empty()).then(|| self.causes.into())
    }

    /// Sets `values` to NULL in the rows that failed.
    pub fn finish_array(self, values: ArrayRef) -> Result<FallibleArray> {
        if self.causes.is_empty() {
            return Ok(values.into());
        }
        let has_failed =
            BooleanBuffer::collect_bool(self.row_count, |row| matches!(self.causes.get(row), Some(Some(_))));
        let values = nullif(&broadcast_array(values, self.row_count)?, &BooleanArray::new(has_failed, None));
        Ok(FallibleArray { values: values.map_err(convert_arrow_error)?, failures: self.finish() })
    }
}
