//! The columns of one batch by slot, while a segment works on it.

use std::collections::BTreeMap;

use arrow::{
    array::{ArrayRef, BooleanArray, RecordBatch},
    buffer::BooleanBuffer,
    compute::FilterBuilder,
};
use rulebound_core::{Result, names::Name};
use rulebound_kernels::{FallibleArray, ScannedBatch};

use crate::{
    errors::{build_internal_error, translate_arrow_error},
    physical::{Slot, expressions::BoundExpression},
};

pub struct Frame {
    pub row_count: usize,
    /// A slot that is missing is NULL in every row. That is only so for stored text, and for the stage's own slots.
    pub columns: BTreeMap<Slot, ArrayRef>,
}

impl Frame {
    pub fn from_scan(batch: ScannedBatch, slots: &[[Slot; 2]]) -> Self {
        let columns = batch.columns.into_iter().zip(slots).flat_map(|(array, [value, stored_text])| {
            [(*value, array.values)].into_iter().chain(array.stored_text.map(|text| (*stored_text, text)))
        });
        Self { row_count: batch.row_count, columns: columns.collect() }
    }

    pub fn from_batch(batch: &RecordBatch, slots: &[Slot]) -> Self {
        Self {
            row_count: batch.num_rows(),
            columns: slots.iter().copied().zip(batch.columns().iter().cloned()).collect(),
        }
    }

    pub fn get_column(&self, slot: Slot) -> Result<&ArrayRef> {
        self.columns.get(&slot).ok_or_else(|| build_internal_error("a column is read outside its lifetime"))
    }

    pub fn find_named_column(&self, slots: &BTreeMap<Name, Slot>, name: &Name) -> Result<ArrayRef> {
        self.get_column(*slots.get(name).ok_or_else(|| build_internal_error("a column has no slot"))?).cloned()
    }

    pub fn evaluate_expression(
        &self,
        BoundExpression { expression, slots }: &BoundExpression,
    ) -> Result<FallibleArray> {
        expression.evaluate(self.row_count, &|name| self.find_named_column(slots, name).map(Into::into))
    }

    pub fn retain_rows(&mut self, mask: &BooleanBuffer) -> Result<()> {
        let predicate = FilterBuilder::new(&BooleanArray::new(mask.clone(), None)).optimize().build();
        if predicate.count() < self.row_count {
            self.row_count = predicate.count();
            for array in self.columns.values_mut() {
                *array = predicate.filter(array).map_err(translate_arrow_error)?;
            }
        }
        Ok(())
    }
}
