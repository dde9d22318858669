//! Interval analysis of numeric expressions. A range may be wider than the true one, and is never narrower.

use bigdecimal::{BigDecimal, RoundingMode, Signed, Zero};
use rulebound_core::types::DataType;
use rulebound_plan::logical::{
    AggregateFunction, ExpressionKind, LogicFunction, NumberFunction, Operation, TextFunction, TimeFunction, TimeUnit,
    TypedExpression,
};

/// Inclusive at both ends.
#[derive(Clone)]
pub struct ValueRange {
    pub min: BigDecimal,
    pub max: BigDecimal,
}

impl ValueRange {
    pub fn new(min: impl Into<BigDecimal>, max: impl Into<BigDecimal>) -> Self {
        Self { min: min.into(), max: max.into() }
    }

    fn from_type(ty: DataType) -> Self {
        match (ty.get_integer_range(), ty.get_digits()) {
            _ if ty == DataType::Boolean => Self::new(0, 1),
            (Some((min, max)), _) => Self::new(min, max),
            (_, digits) => {
                // Every double is below 1e309.
                let (integer_digits, scale) = digits.unwrap_or((309, 0));
                let max =
                    BigDecimal::new(1.into(), -i64::from(integer_digits)) - BigDecimal::new(1.into(), scale.into());
                Self::new(-&max, max)
            }
        }
    }

    fn from_values(values: impl IntoIterator<Item = BigDecimal>) -> Option<Self> {
        let values: Vec<_> = values.into_iter().collect();
        Some(Self::new(values.iter().min()?.clone(), values.iter().max()?.clone()))
    }

    fn into_endpoints(self) -> [BigDecimal; 2] {
        [self.min, self.max]
    }
}

pub fn infer_range(expression: &TypedExpression) -> ValueRange {
    let type_range = ValueRange::from_type(expression.ty);
    let inferred = match &expression.kind {
        _ if !expression.ty.is_number() => None,
        ExpressionKind::Constant(text) => ValueRange::from_values(text.as_ref().and_then(|text| text.parse().ok())),
        ExpressionKind::Call(operation, operands) => infer_operation_range(operation, operands),
        ExpressionKind::Column(_) | ExpressionKind::Parameter(_) => None,
    };
    let Some(ValueRange { min, max }) = inferred else { return type_range };
    // Rounding outward covers the operation's own rounding. For a double, that holds for integers up to 2^53.
    let scale = expression.ty.get_digits().map_or(0, |(_, scale)| scale.into());
    let round_endpoint = |endpoint: BigDecimal, mode, type_limit: &BigDecimal| {
        if expression.ty == DataType::Double && endpoint.abs() > 1_i64 << 53 {
            return type_limit.clone();
        }
        endpoint.with_scale_round(scale, mode).max(type_range.min.clone()).min(type_range.max.clone())
    };
    ValueRange::new(
        round_endpoint(min, RoundingMode::Floor, &type_range.min),
        round_endpoint(max, RoundingMode::Ceiling, &type_range.max),
    )
}

fn infer_operation_range(operation: &Operation, operands: &[TypedExpression]) -> Option<ValueRange> {
    let merge_ranges = |results: Vec<&TypedExpression>| {
        let non_null = results.into_iter().filter(|result| !matches!(result.kind, ExpressionKind::Constant(None)));
        ValueRange::from_values(non_null.flat_map(|result| infer_range(result).into_endpoints()))
    };
    match operation {
        Operation::Number(operation) => infer_arithmetic_range(*operation, operands),
        Operation::Cast(_)
        | Operation::Aggregate(AggregateFunction::Min | AggregateFunction::Max)
        | Operation::Logic(LogicFunction::NullIf) => operands.first().map(infer_range),
        Operation::Aggregate(AggregateFunction::Sum) => {
            let ValueRange { min, max } = infer_range(operands.first()?);
            ValueRange::from_values([&min * i64::MAX, &max * i64::MAX, min, max])
        }
        Operation::Aggregate(_) | Operation::Text(TextFunction::Length) => Some(ValueRange::new(0, i64::MAX)),
        Operation::Time(TimeFunction::Part(unit)) => match unit {
            TimeUnit::Year => Some(ValueRange::new(1, 9_999)),
            TimeUnit::Month => Some(ValueRange::new(1, 12)),
            TimeUnit::Day => Some(ValueRange::new(1, 31)),
            TimeUnit::Hour => Some(ValueRange::new(0, 23)),
            TimeUnit::Minute => Some(ValueRange::new(0, 59)),
            TimeUnit::Quarter | TimeUnit::Week => None,
        },
        Operation::Logic(logic @ (LogicFunction::Least | LogicFunction::Greatest)) => {
            let (mins, maxes): (Vec<_>, Vec<_>) =
                operands.iter().map(infer_range).map(|item| (item.min, item.max)).unzip();
            let (mins, maxes) = (ValueRange::from_values(mins)?, ValueRange::from_values(maxes)?);
            let is_least = matches!(logic, LogicFunction::Least);
            Some(if is_least { ValueRange::new(mins.min, maxes.min) } else { ValueRange::new(mins.max, maxes.max) })
        }
        Operation::Logic(LogicFunction::Coalesce) => merge_ranges(operands.iter().collect()),
        Operation::Logic(logic @ (LogicFunction::Case | LogicFunction::SimpleCase)) => {
            let branches = operands.get(usize::from(matches!(logic, LogicFunction::SimpleCase))..)?;
            merge_ranges(branches.chunks(2).filter_map(<[TypedExpression]>::last).collect())
        }
        Operation::Logic(_) | Operation::Text(_) | Operation::Time(_) => None,
    }
}

fn infer_arithmetic_range(operation: NumberFunction, operands: &[TypedExpression]) -> Option<ValueRange> {
    let left = infer_range(operands.first()?);
    let right = operands.get(1).map_or(left.clone(), infer_range);
    let round_endpoints =
        |mode| ValueRange::from_values([&left.min, &left.max].map(|end| end.with_scale_round(0, mode)));
    match operation {
        NumberFunction::Add => Some(ValueRange::new(left.min + right.min, left.max + right.max)),
        NumberFunction::Subtract => Some(ValueRange::new(left.min - right.max, left.max - right.min)),
        NumberFunction::Multiply => ValueRange::from_values(
            [&left.min, &left.max].into_iter().flat_map(|end| [end * &right.min, end * &right.max]),
        ),
        NumberFunction::Negate => Some(ValueRange::new(-left.max, -left.min)),
        NumberFunction::Abs => Some(ValueRange::new(0, left.min.abs().max(left.max.abs()))),
        NumberFunction::Round => Some(left),
        NumberFunction::Floor => round_endpoints(RoundingMode::Floor),
        NumberFunction::Ceil => round_endpoints(RoundingMode::Ceiling),
        NumberFunction::Modulo => {
            let limit = right.min.abs().max(right.max.abs());
            Some(ValueRange::new(
                left.min.min(BigDecimal::zero()).max(-&limit),
                left.max.max(BigDecimal::zero()).min(limit),
            ))
        }
        NumberFunction::Divide => infer_mean_range(operands.first()?, operands.last()?).or_else(|| {
            let is_non_negative = !left.min.is_negative() && !right.min.is_negative();
            is_non_negative.then(|| ValueRange::new(0, ValueRange::from_type(DataType::Double).max))
        }),
    }
}

/// The range of `avg(x, scale)`, or of a count divided by `count(*)`.
fn infer_mean_range(dividend: &TypedExpression, divisor: &TypedExpression) -> Option<ValueRange> {
    use AggregateFunction::{Count, CountDistinct, CountIf, CountRows, Sum};
    let (
        ExpressionKind::Call(Operation::Aggregate(upper), summed),
        ExpressionKind::Call(Operation::Aggregate(lower), counted),
    ) = (&dividend.kind, &divisor.kind)
    else {
        return None;
    };
    match (upper, lower) {
        (Count | CountDistinct | CountIf | CountRows, CountRows) => Some(ValueRange::new(0, 1)),
        (Sum, Count) if summed == counted => summed.first().map(infer_range),
        _ => None,
    }
}
