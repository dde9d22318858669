//! The operations in which an operand cannot fail a row whose result does not depend on it.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, BooleanArray},
    buffer::{BooleanBuffer, NullBuffer},
    compute::interleave,
};
use rulebound_core::Result;
use rulebound_plan::logical::{Comparison, build_invalid_plan_error};

use crate::{
    Expression, FallibleArray,
    failures::FailureBuilder,
    logic::compare_arrays,
    operands::{convert_arrow_error, downcast_booleans, get_row_mask},
};

#[derive(Clone, Copy)]
pub enum Conditional {
    And,
    Or,
    Coalesce,
    Case,
    SimpleCase,
}

/// Evaluates an operand on all rows, and records its failures in those that need it.
struct Evaluator<'a> {
    row_count: usize,
    evaluate: &'a dyn Fn(&Expression) -> Result<FallibleArray>,
    failures: FailureBuilder,
}

impl Conditional {
    /// An operand that no row needs is not evaluated.
    pub fn evaluate(
        self,
        operands: &[Expression],
        row_count: usize,
        evaluate: &dyn Fn(&Expression) -> Result<FallibleArray>,
    ) -> Result<FallibleArray> {
        let mut evaluator = Evaluator { row_count, evaluate, failures: FailureBuilder::new(row_count) };
        let values = match (self, operands) {
            (_, []) => Err(build_invalid_plan_error("a conditional expression has no operands")),
            (Self::And, _) => evaluator.evaluate_connective(operands, false),
            (Self::Or, _) => evaluator.evaluate_connective(operands, true),
            (Self::Coalesce, [earlier @ .., last]) => evaluator.evaluate_coalesce(earlier, last),
            (Self::Case, _) => evaluator.evaluate_case(None, operands),
            (Self::SimpleCase, [operand, branches @ ..]) => evaluator.evaluate_case(Some(operand), branches),
        }?;
        evaluator.failures.finish_array(values)
    }
}

impl Evaluator<'_> {
    fn evaluate_operand(&mut self, operand: &Expression, is_needed: &BooleanBuffer) -> Result<ArrayRef> {
        let result = (self.evaluate)(operand)?;
        self.failures.add_failures_if(&result.failures, |row| is_needed.value(row));
        Ok(result.values)
    }

    /// `deciding_value` is the value of one operand that determines the result: false for `and`, true for `or`.
    fn evaluate_connective(&mut self, operands: &[Expression], deciding_value: bool) -> Result<ArrayRef> {
        let mut is_undecided = BooleanBuffer::new_set(self.row_count);
        let mut are_all_opposite = is_undecided.clone();
        for operand in operands {
            let values = self.evaluate_operand(operand, &is_undecided)?;
            is_undecided = &is_undecided & &!&find_boolean(&values, deciding_value, self.row_count)?;
            are_all_opposite = &are_all_opposite & &find_boolean(&values, !deciding_value, self.row_count)?;
            if is_undecided.count_set_bits() == 0 {
                break;
            }
        }
        let is_decided = !&is_undecided;
        let nulls = NullBuffer::new(&is_decided | &are_all_opposite);
        Ok(Arc::new(BooleanArray::new(if deciding_value { is_decided } else { is_undecided }, Some(nulls))))
    }

    fn evaluate_coalesce(&mut self, earlier: &[Expression], last: &Expression) -> Result<ArrayRef> {
        let mut selection = Selection::new(self.row_count);
        for operand in earlier {
            let values = self.evaluate_operand(operand, &selection.is_pending)?;
            let is_valid = match values.nulls() {
                Some(nulls) => broadcast_bits(nulls.inner().clone(), self.row_count),
                None => BooleanBuffer::new_set(self.row_count),
            };
            selection.select_rows(values, &is_valid);
            if selection.is_complete() {
                return selection.finish();
            }
        }
        self.select_remaining(selection, last)
    }

    fn evaluate_case(&mut self, operand: Option<&Expression>, branches: &[Expression]) -> Result<ArrayRef> {
        let (branches, [otherwise]) = branches.as_chunks::<2>() else {
            return Err(build_invalid_plan_error("`case` has no `else` operand"));
        };
        let mut selection = Selection::new(self.row_count);
        let operand = operand.map(|operand| self.evaluate_operand(operand, &selection.is_pending)).transpose()?;
        for [condition, result] in branches {
            let mut condition = self.evaluate_operand(condition, &selection.is_pending)?;
            if let Some(operand) = &operand {
                condition = Arc::new(compare_arrays(Comparison::Equal, operand, &condition)?);
            }
            let is_taken = &selection.is_pending & &find_boolean(&condition, true, self.row_count)?;
            if is_taken.count_set_bits() > 0 {
                selection.select_rows(self.evaluate_operand(result, &is_taken)?, &is_taken);
            }
            if selection.is_complete() {
                return selection.finish();
            }
        }
        self.select_remaining(selection, otherwise)
    }

    fn select_remaining(&mut self, selection: Selection, operand: &Expression) -> Result<ArrayRef> {
        let values = self.evaluate_operand(operand, &selection.is_pending)?;
        selection.finish_with(values)
    }
}

/// Takes each row from the first array that selects it.
pub struct Selection {
    is_pending: BooleanBuffer,
    choices: Vec<(ArrayRef, BooleanBuffer)>,
}

impl Selection {
    pub fn new(row_count: usize) -> Self {
        Self { is_pending: BooleanBuffer::new_set(row_count), choices: Vec::new() }
    }

    pub fn select_rows(&mut self, values: ArrayRef, is_selected: &BooleanBuffer) {
        let is_selected = &self.is_pending & is_selected;
        if is_selected.count_set_bits() > 0 {
            self.is_pending = &self.is_pending ^ &is_selected;
            self.choices.push((values, is_selected));
        }
    }

    fn is_complete(&self) -> bool {
        self.is_pending.count_set_bits() == 0
    }

    /// Takes the remaining rows from `values`.
    pub fn finish_with(mut self, values: ArrayRef) -> Result<ArrayRef> {
        self.select_rows(values, &self.is_pending.clone());
        self.finish()
    }

    fn finish(self) -> Result<ArrayRef> {
        if let [(values, _)] = self.choices.as_slice() {
            return Ok(values.clone());
        }
        let mut indices = vec![(0, 0); self.is_pending.len()];
        for (choice_index, (values, is_selected)) in self.choices.iter().enumerate() {
            let row_mask = get_row_mask(values.len());
            for row in is_selected.set_indices() {
                if let Some(index) = indices.get_mut(row) {
                    *index = (choice_index, row & row_mask);
                }
            }
        }
        let arrays: Vec<&dyn Array> = self.choices.iter().map(|(values, _)| values.as_ref()).collect();
        interleave(&arrays, &indices).map_err(convert_arrow_error)
    }
}

/// The rows in which a boolean operand is `expected`, and not NULL.
pub fn find_boolean(array: &dyn Array, expected: bool, row_count: usize) -> Result<BooleanBuffer> {
    let values = downcast_booleans(array)?.values();
    let is_expected = if expected { values.clone() } else { !values };
    let is_found = match array.nulls() {
        Some(nulls) => &is_expected & nulls.inner(),
        None => is_expected,
    };
    Ok(broadcast_bits(is_found, row_count))
}

fn broadcast_bits(bits: BooleanBuffer, row_count: usize) -> BooleanBuffer {
    match bits.len() == row_count {
        true => bits,
        false if bits.count_set_bits() > 0 => BooleanBuffer::new_set(row_count),
        false => BooleanBuffer::new_unset(row_count),
    }
}
