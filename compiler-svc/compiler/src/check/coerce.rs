//! Implicit type coercion, and explicit casts.

use rulebound_core::{
    types::{DataType, MAX_PRECISION, MAX_SCALE},
    value::canonicalize,
};
use rulebound_plan::logical::{CastOptions, ExpressionKind, Operation, TypedExpression, can_cast, requires_rounding};

use crate::diagnostics::{Problem, bail_problem};

pub const OPAQUE_TYPE_HELP: &str =
    "json and binary only pass through a rule; to use the content, read a view that converts the column to text";
/// The type that hints propose where any decimal would do.
pub const SUGGESTED_DECIMAL: DataType = DataType::Decimal { precision: 24, scale: 6 };

pub fn is_null_constant(value: &TypedExpression) -> bool {
    matches!(value.kind, ExpressionKind::Constant(None))
}

/// Retypes a constant: NULL to any type, a number to another number type, and text to a date, time or uuid.
pub fn coerce_constant(value: &TypedExpression, to: DataType) -> Option<Result<TypedExpression, Problem>> {
    let ExpressionKind::Constant(text) = &value.kind else { return None };
    let Some(text) = text else { return Some(Ok(TypedExpression::new_constant(None, to))) };
    let coerced =
        canonicalize(text, to).map(|text| TypedExpression::new_constant(Some(text), to)).map_err(Problem::from);
    match value.ty {
        DataType::Text if to.has_date() || to.has_time() || to == DataType::Uuid => Some(coerced),
        from if from.is_exact_number() && to.is_number() => coerced.ok().map(Ok),
        _ => None,
    }
}

pub fn build_decimal_type(integer_digits: u32, scale: u32) -> Result<DataType, Problem> {
    DataType::decimal(integer_digits, scale).ok_or_else(|| {
        Problem::new(format!("this needs {integer_digits} digits before the point and {scale} after it")).with_help(format!(
            "a decimal has {MAX_PRECISION} digits, {MAX_SCALE} of them after the point: cast or round an operand first"
        ))
    })
}

fn find_common_type(left: DataType, right: DataType) -> Result<DataType, Problem> {
    use DataType::{Double, Integer, Smallint};
    match (left, right, left.get_digits(), right.get_digits()) {
        _ if left == right => Ok(left),
        (Double, Smallint | Integer, ..) | (Smallint | Integer, Double, ..) => Ok(Double),
        (.., Some(left_digits), Some(right_digits)) if left.is_integer() && right.is_integer() => {
            Ok(if left_digits > right_digits { left } else { right })
        }
        (.., Some(left_digits), Some(right_digits)) => {
            build_decimal_type(left_digits.0.max(right_digits.0), left_digits.1.max(right_digits.1))
        }
        _ if !left.is_ordered() || !right.is_ordered() => {
            bail_problem!("{left} and {right} do not mix", "{OPAQUE_TYPE_HELP}")
        }
        (Double, ..) | (_, Double, ..) if [left, right].iter().any(|ty| ty.is_text() || ty.is_exact_number()) => {
            bail_problem!(
                "{left} and {right} do not mix",
                "write `cast(x as double)` around the operand that is not a double"
            )
        }
        _ => bail_problem!(
            "{left} and {right} do not mix",
            "write `cast(x as type)` around one of them, or cast its column in an earlier step"
        ),
    }
}

/// Casts `values` losslessly to their common type.
pub fn unify_types(values: Vec<TypedExpression>) -> Result<(Vec<TypedExpression>, DataType), Problem> {
    let mut ty = None;
    let is_constant = |value: &&TypedExpression| matches!(value.kind, ExpressionKind::Constant(_));
    for value in values.iter().filter(|value| !is_constant(value)).chain(values.iter().filter(is_constant)) {
        ty = match ty {
            _ if is_null_constant(value) => ty,
            None => Some(value.ty),
            Some(common_type) if coerce_constant(value, common_type).transpose()?.is_some() => ty,
            Some(common_type) => Some(find_common_type(common_type, value.ty)?),
        };
    }
    let ty = ty.unwrap_or(DataType::Text);
    let converted = values
        .into_iter()
        .map(|value| coerce_constant(&value, ty).unwrap_or_else(|| build_cast(value, ty, CastOptions::default())));
    Ok((converted.collect::<Result<_, _>>()?, ty))
}

/// Like [`unify_types`], for a type that has an order.
pub fn unify_comparable_types(values: Vec<TypedExpression>) -> Result<(Vec<TypedExpression>, DataType), Problem> {
    let (values, ty) = unify_types(values)?;
    if !ty.is_ordered() {
        bail_problem!("{ty} values cannot be compared", "{OPAQUE_TYPE_HELP}");
    }
    Ok((values, ty))
}

pub fn build_cast(value: TypedExpression, to: DataType, mut options: CastOptions) -> Result<TypedExpression, Problem> {
    if let DataType::Varchar(length) = to {
        options.max_chars = Some(length);
    }
    let (from, to) = (value.ty, to.without_length());
    if is_null_constant(&value) {
        return Ok(TypedExpression::new_constant(None, to));
    }
    if from == to && options.max_chars.is_none() && options.null_values.is_empty() {
        return Ok(value);
    }
    if options.round && to.get_digits().is_some_and(|(integer_digits, scale)| integer_digits + scale == MAX_PRECISION) {
        bail_problem!("rounding needs one digit to spare", "cast to a decimal of at most 64 digits");
    }
    let message = match (from, to) {
        _ if can_cast(from, to) && (options.round || !requires_rounding(from, to)) => {
            return Ok(TypedExpression::new_call(Operation::Cast(Box::new(options)), vec![value], to));
        }
        (DataType::Double, DataType::Text) => "the engines print a double differently".into(),
        _ if requires_rounding(from, to) => "a double is not exact".into(),
        _ => format!("{from} cannot be cast to {to}"),
    };
    Err(Problem::new(message).with_help(suggest_conversion(&value, to)))
}

/// The types to cast through, ending with `to`. None if there is no such sequence.
fn find_cast_path(from: DataType, to: DataType) -> Option<Vec<DataType>> {
    use DataType::{Bigint, Boolean, Double, Text};
    let intermediate = match (from, to.get_digits()) {
        _ if !from.is_ordered() || !to.is_ordered() => return None,
        // Rounding needs a spare digit.
        (Double, Some((integer_digits, scale))) if integer_digits + scale == MAX_PRECISION => {
            DataType::decimal(integer_digits - 1, scale)?
        }
        _ if from == to || can_cast(from, to) => return Some(vec![to]),
        _ if from == Boolean && to.is_number() || from.is_number() && to == Boolean => Bigint,
        (Double, _) if to == Text => SUGGESTED_DECIMAL,
        (Double, _) => Bigint,
        _ => Text,
    };
    Some([vec![intermediate], find_cast_path(intermediate, to)?].concat())
}

/// Help text with the `cast` steps that convert `column`. None if no steps can.
pub fn describe_conversion(column: &str, from: DataType, to: DataType) -> Option<String> {
    let path = find_cast_path(from.without_length(), to.without_length())?;
    let quote_if_needed = |text: &str| match text.chars().all(|c| c.is_alphanumeric() || c == '_') {
        true => text.to_owned(),
        false => format!("\"{text}\""),
    };
    let steps = std::iter::once(&from).chain(&path).zip(&path).map(|(from, to)| {
        let round = if requires_rounding(*from, *to) { ", round: true" } else { "" };
        format!("`cast: {{column: {}, to: {}{round}}}`", quote_if_needed(column), quote_if_needed(&to.to_string()))
    });
    let plural = if path.len() > 1 { "s" } else { "" };
    Some(format!("add the step{plural} {}", steps.collect::<Vec<_>>().join(", then ")))
}

/// Help text for converting any expression to the type `to`.
pub fn suggest_conversion(value: &TypedExpression, to: DataType) -> String {
    let (column, prefix) = match &value.kind {
        ExpressionKind::Column(name) => (&**name, ""),
        _ => ("x", "`derive` the value as a column `x`, and "),
    };
    describe_conversion(column, value.ty, to).map_or(OPAQUE_TYPE_HELP.into(), |steps| format!("{prefix}{steps}"))
}

pub fn cast_to_text(value: TypedExpression) -> Result<TypedExpression, Problem> {
    build_cast(value, DataType::Text, CastOptions::default())
}
