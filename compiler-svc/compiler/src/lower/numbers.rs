//! Arithmetic that never raises an error, clamps or rounds implicitly.

use rulebound_core::types::DataType;
use rulebound_plan::{
    documents::Cause,
    logical::{NumberFunction, TypedExpression},
};
use rulebound_sql::{Function::*, Infix};

use super::{fallible::FallibleTerm, graph::Term};

/// None if the operand count or the result type is wrong.
pub fn lower_number_function<'g>(
    function: NumberFunction,
    terms: &[Term<'g>],
    operands: &[TypedExpression],
    ty: DataType,
) -> Option<FallibleTerm<'g>> {
    (terms.len() == function.get_operand_count()).then_some(())?;
    let (left, right) = (*terms.first()?, *terms.last()?);
    if ty == DataType::Double {
        return lower_double_function(function, left, right);
    }
    let (left_operand, right_operand) = (operands.first()?, operands.last()?);
    let fits_bigint = ty.is_integer() && function.fits_bigint(operands);
    let widen_operand = |term: Term<'g>, from: DataType| {
        if fits_bigint { term.cast(DataType::Bigint) } else { cast_to_decimal(term, from) }
    };
    let (left, right) = (widen_operand(left, left_operand.ty), widen_operand(right, right_operand.ty));
    let scale = ty.get_digits()?.1;
    let check_divisor = |result: Term<'g>| {
        Some(FallibleTerm::from(result).with_failure(right.eq(0).and(left.is_not_null()), Cause::DivisionByZero))
    };
    let result = match function {
        NumberFunction::Add => left.plus(right),
        NumberFunction::Subtract => left.minus(right),
        NumberFunction::Multiply => left.times(right),
        NumberFunction::Negate => left.negated(),
        NumberFunction::Abs => left.call(Abs, ()),
        NumberFunction::Floor | NumberFunction::Ceil if fits_bigint => left,
        NumberFunction::Floor => left.call(Floor, ()).cast(ty),
        NumberFunction::Ceil => left.call(Ceiling, ()).cast(ty),
        NumberFunction::Round => left.call(Round, (i64::from(scale),)).cast(ty),
        NumberFunction::Modulo => return check_divisor(left.call(Mod, (right.call(NullIf, (0,)),)).cast(ty)),
        NumberFunction::Divide => return check_divisor(lower_division(left, right.call(NullIf, (0,)), scale).cast(ty)),
    };
    Some(if ty.is_integer() && !fits_bigint { cast_with_range_check(result, ty) } else { result.into() })
}

fn cast_to_decimal(term: Term, ty: DataType) -> Term {
    match ty.get_digits() {
        Some((precision, _)) if ty.is_integer() => term.cast(DataType::Decimal { precision, scale: 0 }),
        _ => term,
    }
}

/// Whether an exact number is within the range of `ty`.
pub fn is_in_range(value: Term, ty: DataType) -> Term {
    let (integer_digits, scale) = ty.get_digits().unwrap_or_default();
    let max_decimal = format!("0{}.{}0", "9".repeat(integer_digits as usize), "9".repeat(scale as usize));
    let max_decimal = max_decimal.trim_end_matches('0').trim_end_matches('.');
    match ty.get_integer_range() {
        Some((min, max)) => value.between(value.graph.number(min), value.graph.number(max)),
        None => value.between(value.graph.number(max_decimal).negated(), value.graph.number(max_decimal)),
    }
}

/// `value` must have no more decimal places than `ty`.
pub fn cast_with_range_check(value: Term, ty: DataType) -> FallibleTerm {
    let is_valid = is_in_range(value, ty);
    FallibleTerm::from(value.null_unless(is_valid).cast(ty)).with_failure(is_valid.logical_not(), Cause::Overflow)
}

/// Uses integer division, because the engines' own division keeps different numbers of decimal places.
fn lower_division<'g>(dividend: Term<'g>, divisor: Term<'g>, scale: u32) -> Term<'g> {
    let (graph, zeros) = (dividend.graph, "0".repeat(scale as usize));
    let divisor_magnitude = divisor.call(Abs, ());
    let numerator = dividend.call(Abs, ()).times(graph.number(format!("2{zeros}"))).plus(divisor_magnitude);
    let magnitude = graph.lowering.divide_floor(numerator, divisor_magnitude.times(2));
    let unscaled = magnitude.times(dividend.call(Sign, ()).times(divisor.call(Sign, ())));
    zeros.strip_suffix('0').map_or(unscaled, |zeros| unscaled.times(graph.number(format!("0.{zeros}1"))))
}

/// Operands are bounded so that no result overflows or underflows. Adding 0 turns -0 into 0.
fn lower_double_function<'g>(function: NumberFunction, left: Term<'g>, right: Term<'g>) -> Option<FallibleTerm<'g>> {
    let number = |text| left.graph.number(text);
    let bound_addend = |value: Term<'g>| value.null_unless(value.call(Abs, ()).lt_eq(number("8e307")));
    let bound_factor = |value: Term<'g>| {
        value.null_unless(value.call(Abs, ()).between(number("1e-150"), number("1e150")).or(value.eq(0)))
    };
    let apply_checked = |bound_operand: &dyn Fn(Term<'g>) -> Term<'g>, infix| {
        let result = bound_operand(left).infix(infix, bound_operand(right)).plus(0);
        FallibleTerm::failing_on_null(result, &[left, right], Cause::Overflow)
    };
    Some(match function {
        NumberFunction::Add => apply_checked(&bound_addend, Infix::Add),
        NumberFunction::Subtract => apply_checked(&bound_addend, Infix::Subtract),
        NumberFunction::Multiply => apply_checked(&bound_factor, Infix::Multiply),
        NumberFunction::Negate => left.negated().plus(0).into(),
        NumberFunction::Abs => left.call(Abs, ()).into(),
        NumberFunction::Floor => left.call(Floor, ()).plus(0).into(),
        NumberFunction::Ceil => left.call(Ceiling, ()).plus(0).into(),
        NumberFunction::Modulo | NumberFunction::Divide | NumberFunction::Round => return None,
    })
}
