//! Checks the operand counts and types of expressions.

use rulebound_core::{
    Result,
    limits::MAX_MAPPINGS,
    names::Name,
    types::DataType::{self, Bigint, Boolean, Date, Double, Integer, Text, Time, Timestamp, Timestamptz},
    value::canonicalize,
};

use super::{require, schema::Schema};
use crate::{documents::Parameter, logical::*};

#[derive(Clone, Copy)]
pub enum Context<'a> {
    Row,
    /// Outside an aggregate function, only these key columns are in scope.
    Group(&'a [(Name, DataType)]),
}

pub fn validate_expression(
    expression: &TypedExpression,
    schema: &Schema,
    parameters: &[Parameter],
    context: Context,
) -> Result<()> {
    let ty = expression.ty;
    require!(ty == ty.without_length(), "an expression is {ty}, and text between steps has no length");
    match &expression.kind {
        ExpressionKind::Column(name) => {
            schema.require_column(name, ty)?;
            if let Context::Group(key) = context {
                require!(key.iter().any(|(part, _)| part == name), "`{name}` is neither grouped nor aggregated");
            }
        }
        ExpressionKind::Constant(value) => {
            require!(value.iter().all(|text| is_canonical(text, ty)), "a constant is not a canonical {ty}");
        }
        ExpressionKind::Parameter(name) => require!(
            parameters.iter().any(|parameter| parameter.name == *name && parameter.ty.without_length() == ty),
            "the rule declares no parameter `{name}` of type {ty}"
        ),
        ExpressionKind::Call(operation, operands) => {
            let name = operation.get_name();
            let is_aggregate = matches!(operation, Operation::Aggregate(_));
            require!(!is_aggregate || matches!(context, Context::Group(_)), "`{name}` is outside a group");
            let context = if is_aggregate { Context::Row } else { context };
            operands.iter().try_for_each(|operand| validate_expression(operand, schema, parameters, context))?;
            require!(
                has_valid_signature(operation, operands, ty),
                "`{name}` does not give {ty} from {} operands of these types, with these options",
                operands.len()
            );
        }
    }
    Ok(())
}

fn is_canonical(text: &str, ty: DataType) -> bool {
    // The canonical form of an instant is in UTC, with no offset.
    canonicalize(text, if ty == Timestamptz { Timestamp } else { ty }).is_ok_and(|canonical| canonical == text)
}

fn has_valid_signature(operation: &Operation, operands: &[TypedExpression], result: DataType) -> bool {
    let types: Vec<DataType> = operands.iter().map(|operand| operand.ty).collect();
    match operation {
        Operation::Logic(function) => is_valid_logic_call(function, &types, result),
        Operation::Number(function) => is_valid_number_call(*function, operands, result),
        Operation::Text(function) => is_valid_text_call(function, &types, result),
        Operation::Time(function) => is_valid_time_call(*function, &types, result),
        Operation::Cast(options) => matches!(*types, [from] if is_valid_cast(options, from, result)),
        Operation::Aggregate(function) => match function {
            AggregateFunction::CountRows => types.is_empty() && result == Bigint,
            AggregateFunction::Count => types.len() == 1 && result == Bigint,
            AggregateFunction::CountDistinct => matches!(*types, [ty] if ty.is_ordered()) && result == Bigint,
            AggregateFunction::CountIf => types == [Boolean] && result == Bigint,
            AggregateFunction::Min | AggregateFunction::Max => types == [result] && result.is_ordered(),
            AggregateFunction::Sum => matches!(operands, [operand] if operand.ty.is_exact_number() && {
                let (integer_digits, scale) = operand.get_significant_digits();
                has_digits(result, integer_digits + SUM_DIGITS, scale)
            }),
        },
    }
}

fn are_all(types: &[DataType], expected: DataType) -> bool {
    !types.is_empty() && types.iter().all(|ty| *ty == expected)
}

fn is_valid_logic_call(function: &LogicFunction, types: &[DataType], result: DataType) -> bool {
    let is_comparison = result == Boolean && types.first().is_some_and(|ty| ty.is_ordered() && are_all(types, *ty));
    let has_branches = |types: &[DataType], test: DataType| {
        let (branches, otherwise) = types.as_chunks::<2>();
        branches.iter().all(|branch| *branch == [test, result]) && otherwise == [result]
    };
    match function {
        LogicFunction::And | LogicFunction::Or => are_all(types, Boolean) && result == Boolean,
        LogicFunction::Not | LogicFunction::IsTrue => types == [Boolean] && result == Boolean,
        LogicFunction::IsNull => types.len() == 1 && result == Boolean,
        LogicFunction::Compare(_) | LogicFunction::IsDistinctFrom => is_comparison && types.len() == 2,
        LogicFunction::In => is_comparison && types.len() >= 2,
        LogicFunction::Between => is_comparison && types.len() == 3,
        LogicFunction::Case => has_branches(types, Boolean),
        LogicFunction::SimpleCase => {
            matches!(types, [operand, branches @ ..] if operand.is_ordered() && has_branches(branches, *operand))
        }
        LogicFunction::Coalesce => are_all(types, result),
        LogicFunction::NullIf => types == [result; 2] && result.is_ordered(),
        LogicFunction::Least | LogicFunction::Greatest => are_all(types, result) && result.is_ordered(),
        LogicFunction::Map { entries, default } => {
            let default = match default {
                MapDefault::Constant(value) => value.as_ref(),
                MapDefault::Unchanged => None,
            };
            let keys: std::collections::BTreeSet<_> = entries.iter().map(|(from, _)| from).collect();
            let mut values = entries.iter().flat_map(|(from, to)| [Some(from), to.as_ref()]).chain([default]).flatten();
            types == [result]
                && (1..=MAX_MAPPINGS).contains(&entries.len())
                && keys.len() == entries.len()
                && values.all(|text| is_canonical(text, result))
        }
    }
}

/// Whether `ty` is a decimal that holds every number with these digits.
fn has_digits(ty: DataType, integer_digits: u32, scale: u32) -> bool {
    !ty.is_integer() && ty.get_digits().is_some_and(|digits| digits.0 >= integer_digits && digits.1 >= scale)
}

/// A decimal result must hold the exact value. A bigint result is checked for overflow on each row.
fn is_valid_number_call(function: NumberFunction, operands: &[TypedExpression], result: DataType) -> bool {
    use NumberFunction::*;
    let has_operand_count = operands.len() == function.get_operand_count();
    let (true, Some(left), Some(right)) = (has_operand_count, operands.first(), operands.last()) else { return false };
    if result == Double {
        return left.ty == Double && right.ty == Double && !matches!(function, Modulo | Divide | Round);
    }
    let (left_digits, right_digits) = (left.get_significant_digits(), right.get_significant_digits());
    let (integer_digits, scale) = (left_digits.0.max(right_digits.0), left_digits.1.max(right_digits.1));
    let is_integer_call = left.ty.is_integer() && right.ty.is_integer() && result == Bigint;
    let fits_result = match function {
        Add | Subtract => is_integer_call || has_digits(result, integer_digits + 1, scale),
        Multiply => {
            is_integer_call || has_digits(result, left_digits.0 + right_digits.0, left_digits.1 + right_digits.1)
        }
        Modulo | Negate | Abs => is_integer_call || has_digits(result, integer_digits, scale),
        Floor | Ceil => is_integer_call || has_digits(result, integer_digits + 1, 0),
        Round => has_digits(result, integer_digits, 0),
        // An average is narrower than its quotient could be in general.
        Divide => has_digits(result, 0, 0),
    };
    left.ty.is_exact_number() && right.ty.is_exact_number() && fits_result
}

fn is_valid_text_call(function: &TextFunction, types: &[DataType], result: DataType) -> bool {
    let is_unary = types == [Text];
    let (has_valid_operands, expected_result) = match function {
        TextFunction::Concat | TextFunction::KeyHash => (are_all(types, Text), Text),
        TextFunction::ChangeCase(_)
        | TextFunction::Trim
        | TextFunction::CollapseSpaces
        | TextFunction::Redact
        | TextFunction::KeyedHash => (is_unary, Text),
        TextFunction::PartialMask { first, last } => (is_unary && *first.max(last) <= MAX_UNMASKED_CHARS, Text),
        TextFunction::Length => (is_unary, Integer),
        TextFunction::Substring => (
            matches!(types, [Text, bounds @ ..] if matches!(bounds.len(), 1 | 2) && bounds.iter().all(|ty| ty.is_integer())),
            Text,
        ),
        TextFunction::SplitPart => (matches!(types, [Text, Text, index] if index.is_integer()), Text),
        TextFunction::Replace => (types == [Text; 3], Text),
        TextFunction::StartsWith | TextFunction::EndsWith => (types == [Text; 2], Boolean),
        TextFunction::Matches(pattern) => (is_unary && is_valid_pattern(pattern, &[]), Boolean),
        TextFunction::Extract(pattern, group) => (is_unary && is_valid_pattern(pattern, &[*group]), Text),
        TextFunction::ReplaceMatches(pattern, replacement) => {
            (is_unary && is_valid_pattern(pattern, &replacement.list_groups()), Text)
        }
    };
    has_valid_operands && result == expected_result
}

fn is_valid_pattern(pattern: &Pattern, used_groups: &[u32]) -> bool {
    fn is_well_formed(pattern: &Pattern) -> bool {
        let is_valid_node = match pattern {
            Pattern::Class(ranges) => {
                !ranges.is_empty()
                    && ranges.iter().all(|(start, end)| start <= end)
                    && ranges.is_sorted_by(|earlier, later| earlier.1 < later.0)
            }
            Pattern::Repeat { min, max, .. } => max.is_none_or(|max| *min <= max),
            Pattern::Alternatives(children) => !children.is_empty(),
            Pattern::Group(number, _) => *number > 0,
            Pattern::Sequence(_) | Pattern::Start | Pattern::End | Pattern::Boundary(_) => true,
        };
        is_valid_node && pattern.list_children().iter().all(is_well_formed)
    }
    pattern.count_positions() <= MAX_POSITIONS
        && is_well_formed(pattern)
        && used_groups.len() <= 9
        && used_groups.iter().all(|number| pattern.find_group(*number).is_some())
}

fn is_valid_time_call(function: TimeFunction, types: &[DataType], result: DataType) -> bool {
    let has_three_integers = types.len() == 3 && types.iter().all(|ty| ty.is_integer());
    match function {
        TimeFunction::MakeDate => has_three_integers && result == Date,
        TimeFunction::MakeTime => has_three_integers && result == Time,
        TimeFunction::Part(unit) => {
            let has_unit = |ty: &DataType| match unit {
                TimeUnit::Year | TimeUnit::Month | TimeUnit::Day => ty.has_date(),
                TimeUnit::Hour | TimeUnit::Minute => ty.has_time(),
                TimeUnit::Quarter | TimeUnit::Week => false,
            };
            matches!(types, [ty] if has_unit(ty)) && result == Integer
        }
        TimeFunction::Truncate(_) => types == [result] && result.has_date(),
        TimeFunction::AddDays => matches!(types, [ty, days] if *ty == result && ty.has_date() && days.is_integer()),
        TimeFunction::DaysBetween => {
            matches!(types, [from, to] if from.has_date() && to.has_date()) && result == Integer
        }
    }
}

fn is_valid_cast(options: &CastOptions, from: DataType, to: DataType) -> bool {
    let CastOptions { null_values, formats, round, thousands, decimal_mark, boolean_words, max_chars } = options;
    let is_valid_format = |format: &DateFormat| {
        let has_field = |field| format.count_field(field) == 1;
        let date_fields = [FormatField::Year, FormatField::Month, FormatField::Day];
        format.list_fields().all(|field| has_field(field.get_base_field()))
            && date_fields.into_iter().all(|field| has_field(field) == to.has_date())
            && has_field(FormatField::Offset) == (to == Timestamptz)
    };
    can_cast(from, to)
        && (*round || !requires_rounding(from, to))
        && (!round || to.is_exact_number())
        && (null_values.is_empty() || from == Text && null_values.len() <= MAX_MAPPINGS)
        && (formats.is_empty() || from == Text && (to.has_date() || to.has_time()) && formats.len() <= MAX_FORMATS)
        && formats.iter().all(is_valid_format)
        && (thousands.or(*decimal_mark).is_none() || from == Text && to.is_number())
        && (boolean_words.is_none() || (from, to) == (Text, Boolean))
        && (max_chars.is_none() || to == Text)
}
