//! Comparisons, tests and mappings.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, BooleanArray},
    buffer::NullBuffer,
    compute::{interleave, is_null, kernels::cmp, not, nullif},
    error::ArrowError,
};
use rulebound_core::{Result, types::DataType};
use rulebound_plan::logical::{
    Comparison, ExpressionKind, LogicFunction, MapDefault, TypedExpression, build_invalid_plan_error,
};

use crate::{
    FallibleArray, build_array,
    conditionals::{Conditional, Selection, find_boolean},
    operands::{ArrayOrScalar, Kernel, Operands, box_kernel, broadcast_array, convert_arrow_error, downcast_booleans},
    value_index::{KeyReader, ValueIndex},
};

pub enum CompiledLogic {
    Kernel(Kernel),
    Conditional(Conditional),
}

pub fn compile_logic_function(
    function: &LogicFunction,
    operands: &[TypedExpression],
    ty: DataType,
) -> Result<CompiledLogic> {
    Ok(CompiledLogic::Kernel(match function {
        LogicFunction::And => return Ok(CompiledLogic::Conditional(Conditional::And)),
        LogicFunction::Or => return Ok(CompiledLogic::Conditional(Conditional::Or)),
        LogicFunction::Coalesce => return Ok(CompiledLogic::Conditional(Conditional::Coalesce)),
        LogicFunction::Case => return Ok(CompiledLogic::Conditional(Conditional::Case)),
        LogicFunction::SimpleCase => return Ok(CompiledLogic::Conditional(Conditional::SimpleCase)),
        LogicFunction::Not => box_kernel(|operands| wrap_booleans(not(downcast_booleans(operands.get_array(0)?)?))),
        LogicFunction::IsNull => box_kernel(|operands| wrap_booleans(is_null(operands.get_array(0)?))),
        LogicFunction::IsTrue => box_kernel(|operands| {
            wrap_booleans(Ok(find_boolean(operands.get_array(0)?, true, operands.row_count)?.into()))
        }),
        &LogicFunction::Compare(comparison) => box_kernel(move |operands| {
            wrap_booleans(Ok(compare_arrays(comparison, operands.get_array(0)?, operands.get_array(1)?)?))
        }),
        LogicFunction::IsDistinctFrom => box_kernel(|operands| {
            wrap_booleans(cmp::distinct(&ArrayOrScalar(operands.get_array(0)?), &ArrayOrScalar(operands.get_array(1)?)))
        }),
        LogicFunction::In => compile_in(operands)?,
        LogicFunction::Between => box_kernel(evaluate_between),
        LogicFunction::NullIf => box_kernel(|operands| {
            let left = operands.get_array(0)?;
            let is_equal = compare_arrays(Comparison::Equal, left, operands.get_array(1)?)?;
            let values = nullif(&broadcast_array(left.clone(), operands.row_count)?, &is_equal);
            Ok(values.map_err(convert_arrow_error)?.into())
        }),
        LogicFunction::Least => box_kernel(|operands| select_extreme(operands, Comparison::LessOrEqual)),
        LogicFunction::Greatest => box_kernel(|operands| select_extreme(operands, Comparison::GreaterOrEqual)),
        LogicFunction::Map { entries, default } => compile_map(entries, default, ty)?,
    }))
}

fn wrap_booleans(result: Result<BooleanArray, ArrowError>) -> Result<FallibleArray> {
    let values: ArrayRef = Arc::new(result.map_err(convert_arrow_error)?);
    Ok(values.into())
}

/// Text is compared by its UTF-8 bytes, which is the order of code points.
pub fn compare_arrays(comparison: Comparison, left: &dyn Array, right: &dyn Array) -> Result<BooleanArray> {
    let compare = match comparison {
        Comparison::Equal => cmp::eq,
        Comparison::NotEqual => cmp::neq,
        Comparison::Less => cmp::lt,
        Comparison::LessOrEqual => cmp::lt_eq,
        Comparison::Greater => cmp::gt,
        Comparison::GreaterOrEqual => cmp::gt_eq,
    };
    compare(&ArrayOrScalar(left), &ArrayOrScalar(right)).map_err(convert_arrow_error)
}

/// A value that is beyond one bound gives false, even if the other bound is NULL.
fn evaluate_between(operands: &Operands) -> Result<FallibleArray> {
    let (value, row_count) = (operands.get_array(0)?, operands.row_count);
    let low = compare_arrays(Comparison::GreaterOrEqual, value, operands.get_array(1)?)?;
    let high = compare_arrays(Comparison::LessOrEqual, value, operands.get_array(2)?)?;
    let is_true = &find_boolean(&low, true, row_count)? & &find_boolean(&high, true, row_count)?;
    let is_false = &find_boolean(&low, false, row_count)? | &find_boolean(&high, false, row_count)?;
    let nulls = NullBuffer::new(&is_true | &is_false);
    wrap_booleans(Ok(BooleanArray::new(is_true, Some(nulls))))
}

/// The kernel's operands are the value, and the items of the list that are not constants.
fn compile_in(operands: &[TypedExpression]) -> Result<Kernel> {
    let (value, list) = operands.split_first().ok_or_else(|| build_invalid_plan_error("`in` has no operands"))?;
    let constants = list.iter().filter_map(|item| match &item.kind {
        ExpressionKind::Constant(constant) => Some(constant.as_deref()),
        ExpressionKind::Column(_) | ExpressionKind::Parameter(_) | ExpressionKind::Call(..) => None,
    });
    let constants: Vec<Option<&str>> = constants.collect();
    let (index, has_null) = (ValueIndex::from_array(&build_array(value.ty, &constants)?)?, constants.contains(&None));
    Ok(box_kernel(move |operands| {
        let value = operands.get_array(0)?;
        let keys = KeyReader::new(value)?;
        let value_rows = Operands { arrays: vec![value.clone()], row_count: operands.row_count }.get_rows();
        let mut is_found = value_rows.test_rows(|row| index.find_key(keys.get_key(row)).is_some());
        for item in operands.arrays.iter().skip(1) {
            let is_equal = compare_arrays(Comparison::Equal, value, item)?;
            is_found = &is_found | &find_boolean(&is_equal, true, operands.row_count)?;
        }
        let is_valid = match has_null {
            true => Some(is_found.clone()),
            false => operands.get_rows().nulls.map(|nulls| nulls.inner() | &is_found),
        };
        wrap_booleans(Ok(BooleanArray::new(is_found, is_valid.map(NullBuffer::new))))
    }))
}

/// The result is NULL if any operand is.
fn select_extreme(operands: &Operands, comparison: Comparison) -> Result<FallibleArray> {
    let mut extreme = operands.get_array(0)?.clone();
    for candidate in operands.arrays.iter().skip(1) {
        let is_retained = compare_arrays(comparison, &extreme, candidate)?;
        let mut selection = Selection::new(operands.row_count);
        selection.select_rows(extreme, &find_boolean(&is_retained, true, operands.row_count)?);
        extreme = selection.finish_with(candidate.clone())?;
    }
    Ok(apply_nulls(extreme, operands.get_rows().nulls.as_ref())?.into())
}

/// Sets `values` to NULL in the rows that are NULL in `nulls`.
pub fn apply_nulls(values: ArrayRef, nulls: Option<&NullBuffer>) -> Result<ArrayRef> {
    match nulls {
        Some(nulls) if nulls.null_count() > 0 => {
            let is_null = BooleanArray::new(!nulls.inner(), None);
            nullif(&broadcast_array(values, nulls.len())?, &is_null).map_err(convert_arrow_error)
        }
        Some(_) | None => Ok(values),
    }
}

fn compile_map(entries: &[(String, Option<String>)], default: &MapDefault, ty: DataType) -> Result<Kernel> {
    const INPUT: usize = 0;
    const RESULTS: usize = 1;
    let (keys, mut results): (Vec<_>, Vec<_>) =
        entries.iter().map(|(from, to)| (Some(from.as_str()), to.as_deref())).unzip();
    let default_index = match default {
        MapDefault::Unchanged => None,
        MapDefault::Constant(value) => {
            results.push(value.as_deref());
            Some(entries.len())
        }
    };
    let (index, results) = (ValueIndex::from_array(&build_array(ty, &keys)?)?, build_array(ty, &results)?);
    Ok(box_kernel(move |operands| {
        let (input, rows) = (operands.get_array(0)?, operands.get_rows());
        let keys = KeyReader::new(input)?;
        let find_source = |row| {
            let entry = rows.is_valid(row).then(|| index.find_key(keys.get_key(row)).or(default_index)).flatten();
            entry.map_or((INPUT, row), |entry| (RESULTS, entry))
        };
        let indices: Vec<_> = (0..rows.count).map(find_source).collect();
        if indices.iter().all(|(source, _)| *source == INPUT) {
            return Ok(input.clone().into());
        }
        Ok(interleave(&[input.as_ref(), results.as_ref()], &indices).map_err(convert_arrow_error)?.into())
    }))
}
