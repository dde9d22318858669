//! Arithmetic. Exact numbers are computed on their unscaled values, in the narrowest width that the types allow.

use arrow::datatypes::i256;
use rulebound_core::{Result, ensure, types::DataType};
use rulebound_plan::{
    documents::Cause,
    logical::{NumberFunction, TypedExpression, build_invalid_plan_error},
};

use crate::{
    FallibleArray,
    integer::{
        Bounds, Integer, call_with_digits, call_with_type, compute_power_of_ten, convert_integers, divide_rounded,
        require_digits,
    },
    operands::{Kernel, Operands, ValueReader, box_kernel},
};

/// With operands within these bounds, no result overflows or underflows.
const MAX_ADDEND: f64 = 8e307;
const FACTOR_RANGE: std::ops::RangeInclusive<f64> = 1e-150..=1e150;

pub fn compile_number_function(function: NumberFunction, operands: &[TypedExpression], ty: DataType) -> Result<Kernel> {
    use NumberFunction::*;
    let build_error = || build_invalid_plan_error(format!("`{function}` does not give {ty} from these operands"));
    let (true, Some(left), Some(right)) =
        (operands.len() == function.get_operand_count(), operands.first(), operands.last())
    else {
        return Err(build_error());
    };
    if ty == DataType::Double {
        return compile_double_function(function).ok_or_else(build_error);
    }
    let ((left_digits, left_scale), (right_digits, right_scale)) =
        (left.get_significant_digits(), right.get_significant_digits());
    let scale = require_digits(ty)?.1;
    let count_added_places = |operand_scale| scale.checked_sub(operand_scale).ok_or_else(build_error);
    let (exponents, digit_count) = match function {
        Add | Subtract | Modulo | Negate | Abs => (
            [count_added_places(left_scale)?, count_added_places(right_scale)?],
            left_digits.max(right_digits) + 1 + scale,
        ),
        Multiply => ([count_added_places(left_scale + right_scale)?, 0], left_digits + right_digits + scale),
        Floor | Ceil => ([scale, left_scale], left_digits + 1 + left_scale.max(scale)),
        Round => (
            [scale.saturating_sub(left_scale), left_scale.saturating_sub(scale)],
            left_digits + 1 + left_scale.max(scale),
        ),
        Divide => {
            let quotient_scale = scale + right_scale;
            let exponents @ [left_exponent, right_exponent] =
                [quotient_scale.saturating_sub(left_scale), left_scale.saturating_sub(quotient_scale)];
            (exponents, (left_digits + left_scale + left_exponent).max(right_digits + right_scale + right_exponent))
        }
    };
    if digit_count > <i256 as Integer>::DIGITS {
        return Err(build_error());
    }
    call_with_digits!(digit_count, compile_exact_function(function, exponents, ty))
}

/// The operands are multiplied by 10 to the power of `exponents`. A function that rounds one operand uses the second
/// power as its divisor. `T` holds every intermediate value, so no wrapping operation wraps.
fn compile_exact_function<T: Integer>(function: NumberFunction, exponents: [u32; 2], ty: DataType) -> Result<Kernel> {
    let [left_factor, right_factor] = exponents.map(compute_power_of_ten::<T>);
    let (left_factor, right_factor, bounds) = (left_factor?, right_factor?, Bounds::<T>::from_type(ty)?);
    Ok(box_kernel(move |operands| {
        let scale_left = |value: T| value.mul_wrapping(left_factor);
        let scale_right = |value: T| value.mul_wrapping(right_factor);
        let scale_divisor =
            |value: T| if value.is_zero() { Err(Cause::DivisionByZero) } else { Ok(scale_right(value)) };
        let round_down = |value: T| {
            let quotient = value.div_wrapping(right_factor);
            scale_left(if quotient.mul_wrapping(right_factor) > value {
                quotient.sub_wrapping(T::ONE)
            } else {
                quotient
            })
        };
        let call = ExactCall { operands, bounds, ty };
        match function {
            NumberFunction::Add => call.apply(|left, right| Ok(scale_left(left).add_wrapping(scale_right(right)))),
            NumberFunction::Subtract => call.apply(|left, right| Ok(scale_left(left).sub_wrapping(scale_right(right)))),
            NumberFunction::Multiply => call.apply(|left, right| Ok(scale_left(left).mul_wrapping(right))),
            NumberFunction::Modulo => {
                call.apply(|left, right| Ok(scale_left(left).mod_wrapping(scale_divisor(right)?)))
            }
            NumberFunction::Divide => {
                call.apply(|left, right| Ok(divide_rounded(scale_left(left), scale_divisor(right)?)))
            }
            NumberFunction::Negate => call.apply(|value, _| Ok(scale_left(value).neg_wrapping())),
            NumberFunction::Abs => call.apply(|value, _| Ok(scale_left(value).get_magnitude())),
            NumberFunction::Round => call.apply(|value, _| Ok(divide_rounded(scale_left(value), right_factor))),
            NumberFunction::Floor => call.apply(|value, _| Ok(round_down(value))),
            NumberFunction::Ceil => call.apply(|value, _| Ok(round_down(value.neg_wrapping()).neg_wrapping())),
        }
    }))
}

struct ExactCall<'a, T> {
    operands: &'a Operands,
    bounds: Bounds<T>,
    ty: DataType,
}

impl<T: Integer> ExactCall<'_, T> {
    /// A unary function receives its operand twice.
    fn apply(&self, compute: impl Fn(T, T) -> Result<T, Cause>) -> Result<FallibleArray> {
        let left = convert_integers::<T>(self.operands.get_array(0)?)?;
        let right = self.operands.arrays.get(1).map_or_else(|| Ok(left.clone()), convert_integers::<T>)?;
        let (left, right, ty) = (ValueReader::new(&left)?, ValueReader::new(&right)?, self.ty);
        let FallibleArray { values, failures } = self.operands.get_rows().compute_values(|row| {
            let result = compute(left.get_value(row), right.get_value(row))?;
            if self.bounds.contains(result) { Ok(result) } else { Err(Cause::Overflow) }
        });
        // The type checker gives a decimal result enough digits.
        let is_valid = ty.is_integer() || failures.iter().all(|causes| !causes.contains(&Some(Cause::Overflow)));
        ensure!(is_valid, Internal, "the result of decimal arithmetic exceeds its type, {ty}");
        Ok(FallibleArray { values: call_with_type!(ty, convert_integers(&values))?, failures })
    }
}

/// None for a function that takes only exact numbers.
fn compile_double_function(function: NumberFunction) -> Option<Kernel> {
    let is_addend = |value: f64| value.abs() <= MAX_ADDEND;
    let is_factor = |value: f64| value == 0.0 || FACTOR_RANGE.contains(&value.abs());
    let accept_any = |_| true;
    Some(match function {
        NumberFunction::Add => build_double_kernel(is_addend, |left, right| left + right),
        NumberFunction::Subtract => build_double_kernel(is_addend, |left, right| left - right),
        NumberFunction::Multiply => build_double_kernel(is_factor, |left, right| left * right),
        NumberFunction::Negate => build_double_kernel(accept_any, |value, _| -value),
        NumberFunction::Abs => build_double_kernel(accept_any, |value, _| value.abs()),
        NumberFunction::Floor => build_double_kernel(accept_any, |value, _| value.floor()),
        NumberFunction::Ceil => build_double_kernel(accept_any, |value, _| value.ceil()),
        NumberFunction::Modulo | NumberFunction::Divide | NumberFunction::Round => return None,
    })
}

/// A unary function receives its operand twice.
fn build_double_kernel(
    is_in_range: impl Fn(f64) -> bool + Send + Sync + 'static,
    compute: impl Fn(f64, f64) -> f64 + Send + Sync + 'static,
) -> Kernel {
    box_kernel(move |operands| {
        let left = operands.get_values::<f64>(0)?;
        let right = if operands.arrays.len() > 1 { operands.get_values(1)? } else { left };
        Ok(operands.get_rows().compute_values(|row| {
            let (left, right) = (left.get_value(row), right.get_value(row));
            // Adding 0 turns -0 into 0.
            if is_in_range(left) && is_in_range(right) { Ok(compute(left, right) + 0.0) } else { Err(Cause::Overflow) }
        }))
    })
}
