//! The causes with which an expression can fail, by its types and constants alone.

use rulebound_core::types::DataType;

use super::{CastOptions, ExpressionKind, NumberFunction, Operation, TextFunction, TimeFunction, TypedExpression};
use crate::documents::Cause;

/// Every integer with at most this many digits is a bigint.
const BIGINT_SAFE_DIGITS: u32 = 18;
/// Longer than any text, and small enough that the sum of two fits in 32 bits.
pub const MAX_TEXT_INDEX: i64 = 1_000_000_000;

impl TypedExpression {
    /// In order of precedence, without repeats. The operand of an aggregate fails its own row, and is not included.
    pub fn list_causes(&self) -> Vec<Cause> {
        let mut causes = Vec::new();
        self.collect_causes(&mut causes);
        causes
    }

    fn collect_causes(&self, causes: &mut Vec<Cause>) {
        let ExpressionKind::Call(operation, operands) = &self.kind else { return };
        let own_causes = match (operation, operands.as_slice()) {
            (Operation::Aggregate(_), _) => return,
            (Operation::Number(function), _) => Vec::from_iter(get_number_cause(*function, operands, self.ty)),
            (Operation::Text(function), _) => {
                Vec::from_iter(can_have_invalid_argument(function, operands).then_some(Cause::InvalidArgument))
            }
            (Operation::Time(TimeFunction::MakeDate | TimeFunction::MakeTime | TimeFunction::AddDays), _) => {
                vec![Cause::InvalidDate]
            }
            (Operation::Cast(options), [operand]) => list_cast_causes(operand.ty, self.ty, options),
            (Operation::Time(TimeFunction::Part(_) | TimeFunction::Truncate(_) | TimeFunction::DaysBetween), _)
            | (Operation::Logic(_) | Operation::Cast(_), _) => Vec::new(),
        };
        operands.iter().for_each(|operand| operand.collect_causes(causes));
        for cause in own_causes {
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
    }

    /// Whether it is a constant that needs no check as an index or a length of at least `min`.
    pub fn is_valid_text_index(&self, min: i64) -> bool {
        let is_in_range = |value: i64| (min..=MAX_TEXT_INDEX).contains(&value);
        matches!(&self.kind, ExpressionKind::Constant(Some(digits)) if digits.parse().is_ok_and(is_in_range))
    }

    /// Each call of an aggregate function in it, in order.
    pub fn list_aggregates(&self) -> Vec<&Self> {
        match &self.kind {
            ExpressionKind::Call(Operation::Aggregate(_), _) => vec![self],
            ExpressionKind::Call(_, operands) => operands.iter().flat_map(Self::list_aggregates).collect(),
            ExpressionKind::Column(_) | ExpressionKind::Constant(_) | ExpressionKind::Parameter(_) => Vec::new(),
        }
    }

    pub fn get_operands(&self) -> &[Self] {
        match &self.kind {
            ExpressionKind::Call(_, operands) => operands,
            ExpressionKind::Column(_) | ExpressionKind::Constant(_) | ExpressionKind::Parameter(_) => &[],
        }
    }

    pub fn uses_masking_key(&self) -> bool {
        matches!(self.kind, ExpressionKind::Call(Operation::Text(TextFunction::KeyedHash), _))
            || self.get_operands().iter().any(Self::uses_masking_key)
    }
}

impl NumberFunction {
    /// Whether every integer result on `operands` is a bigint.
    pub fn fits_bigint(self, operands: &[TypedExpression]) -> bool {
        let [left, right] = [operands.first(), operands.last()]
            .map(|operand| operand.map_or(0, |operand| operand.get_significant_digits().0));
        let result_digits = match self {
            Self::Add | Self::Subtract => left.max(right) + 1,
            Self::Multiply => left + right,
            Self::Negate | Self::Abs => left,
            Self::Modulo | Self::Floor | Self::Ceil | Self::Round | Self::Divide => 0,
        };
        result_digits <= BIGINT_SAFE_DIGITS
    }
}

fn get_number_cause(function: NumberFunction, operands: &[TypedExpression], ty: DataType) -> Option<Cause> {
    use NumberFunction::*;
    match function {
        Modulo | Divide => Some(Cause::DivisionByZero),
        Add | Subtract | Multiply if ty == DataType::Double => Some(Cause::Overflow),
        Add | Subtract | Multiply | Negate | Abs | Round | Floor | Ceil => {
            (ty.is_integer() && !function.fits_bigint(operands)).then_some(Cause::Overflow)
        }
    }
}

fn can_have_invalid_argument(function: &TextFunction, operands: &[TypedExpression]) -> bool {
    match (function, operands) {
        (TextFunction::Substring, [_, start, length @ ..]) => {
            !start.is_valid_text_index(1) || length.iter().any(|length| !length.is_valid_text_index(0))
        }
        (TextFunction::SplitPart, [_, separator, index]) => {
            !index.is_valid_text_index(1)
                || !matches!(&separator.kind, ExpressionKind::Constant(Some(text)) if !text.is_empty())
        }
        _ => false,
    }
}

fn list_cast_causes(from: DataType, to: DataType, options: &CastOptions) -> Vec<Cause> {
    match (from, to, from.get_digits().zip(to.get_digits())) {
        (_, DataType::Text, _) => Vec::from_iter(options.max_chars.map(|_| Cause::TooLong)),
        (DataType::Boolean, ..) => Vec::new(),
        (DataType::Text, ..) | (_, DataType::Boolean, _) => vec![Cause::InvalidValue],
        (DataType::Double, ..) => vec![Cause::Overflow],
        (_, _, Some(((from_digits, from_scale), (to_digits, to_scale)))) => {
            let loses_scale = from_scale > to_scale;
            let can_overflow = from_digits + u32::from(loses_scale) + u32::from(to.is_integer()) > to_digits;
            let causes = [(loses_scale && !options.round, Cause::DoesNotFit), (can_overflow, Cause::Overflow)];
            causes.into_iter().filter_map(|(is_possible, cause)| is_possible.then_some(cause)).collect()
        }
        (_, _, None) => Vec::new(),
    }
}
