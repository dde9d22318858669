//! The loops that build a kernel's result from a function of the row index.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, BooleanArray, LargeStringArray, NullBufferBuilder},
    buffer::{BooleanBuffer, NullBuffer, OffsetBuffer},
};
use rulebound_core::{Result, bail};
use rulebound_plan::documents::Cause;

use crate::{
    FallibleArray,
    failures::FailureBuilder,
    operands::{Native, convert_arrow_error},
};

/// PostgreSQL's limit on one value.
const MAX_TEXT_BYTES: usize = 1 << 30;
/// The limit on the results of one batch, for the functions whose result can be much longer than their operands.
const MAX_BATCH_TEXT_BYTES: u64 = 4 << 30;

/// The rows of a result. No function is called for a row that is NULL.
#[derive(Clone)]
pub struct Rows {
    pub count: usize,
    pub nulls: Option<NullBuffer>,
}

/// Why a row has no text.
pub enum MissingText {
    Null,
    Failure(Cause),
    SizeLimit,
}

impl From<Cause> for MissingText {
    fn from(cause: Cause) -> Self {
        Self::Failure(cause)
    }
}

/// Checks that `added_bytes` can be appended to the value that starts at the index `value_start` of `output`.
#[inline]
pub fn check_text_size(output: &[u8], value_start: usize, added_bytes: usize) -> Result<(), MissingText> {
    let end = output.len().saturating_add(added_bytes);
    let is_within_limits = end - value_start <= MAX_TEXT_BYTES && end as u64 <= MAX_BATCH_TEXT_BYTES;
    if is_within_limits { Ok(()) } else { Err(MissingText::SizeLimit) }
}

impl Rows {
    pub fn from_array(array: &dyn Array) -> Self {
        Self { count: array.len(), nulls: array.nulls().filter(|nulls| nulls.null_count() > 0).cloned() }
    }

    #[inline]
    pub fn is_valid(&self, row: usize) -> bool {
        self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
    }

    /// False in a row that is NULL.
    pub fn test_rows(&self, mut predicate: impl FnMut(usize) -> bool) -> BooleanBuffer {
        BooleanBuffer::collect_bool(self.count, |row| self.is_valid(row) && predicate(row))
    }

    pub fn compute_values<T: Native>(&self, mut compute: impl FnMut(usize) -> Result<T, Cause>) -> FallibleArray {
        let mut failures = FailureBuilder::new(self.count);
        let values = (0..self.count).map(|row| self.compute_row(row, &mut compute, &mut failures)).collect();
        FallibleArray { values: T::build_array(values, self.nulls.clone()), failures: failures.finish() }
    }

    pub fn compute_booleans(&self, mut compute: impl FnMut(usize) -> Result<bool, Cause>) -> FallibleArray {
        let mut failures = FailureBuilder::new(self.count);
        let values = BooleanBuffer::collect_bool(self.count, |row| self.compute_row(row, &mut compute, &mut failures));
        FallibleArray { values: Arc::new(BooleanArray::new(values, self.nulls.clone())), failures: failures.finish() }
    }

    #[inline]
    fn compute_row<T: Default>(
        &self,
        row: usize,
        compute: &mut impl FnMut(usize) -> Result<T, Cause>,
        failures: &mut FailureBuilder,
    ) -> T {
        if !self.is_valid(row) {
            return T::default();
        }
        compute(row).unwrap_or_else(|cause| {
            failures.add_failure(row, cause);
            T::default()
        })
    }

    /// `append_row` appends the UTF-8 text of a row. `capacity` is an estimate of the total size in bytes.
    pub fn compute_text(
        &self,
        capacity: usize,
        mut append_row: impl FnMut(usize, &mut Vec<u8>) -> Result<(), MissingText>,
    ) -> Result<FallibleArray> {
        let (mut bytes, mut offsets) = (Vec::with_capacity(capacity), Vec::with_capacity(self.count + 1));
        let (mut failures, mut nulls) = (FailureBuilder::new(self.count), NullBufferBuilder::new(self.count));
        offsets.push(0);
        for row in 0..self.count {
            let start = bytes.len();
            let outcome = if self.is_valid(row) { append_row(row, &mut bytes) } else { Err(MissingText::Null) };
            nulls.append(outcome.is_ok());
            match outcome {
                Ok(()) => {}
                Err(MissingText::Null) => bytes.truncate(start),
                Err(MissingText::Failure(cause)) => {
                    bytes.truncate(start);
                    failures.add_failure(row, cause);
                }
                Err(MissingText::SizeLimit) => bail!(
                    DatabaseError,
                    "a text result exceeds the limit of {MAX_TEXT_BYTES} bytes in one value or {MAX_BATCH_TEXT_BYTES} \
                     bytes in one batch of rows: filter long values out before `replace`, `regex_replace` or `||`"
                ),
            }
            offsets.push(bytes.len() as i64);
        }
        Ok(FallibleArray { values: build_text_array(offsets, bytes, nulls.finish())?, failures: failures.finish() })
    }
}

/// `offsets` starts with 0, and does not decrease.
pub fn build_text_array(offsets: Vec<i64>, bytes: Vec<u8>, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
    let array = LargeStringArray::try_new(OffsetBuffer::new(offsets.into()), bytes.into(), nulls);
    Ok(Arc::new(array.map_err(convert_arrow_error)?))
}
