//! The signatures of operators and functions.

use rulebound_core::types::{DataType, MAX_SCALE};
use rulebound_plan::logical::{
    AggregateFunction, Case, Comparison, ExpressionKind, LogicFunction, NumberFunction, Operation, SUM_DIGITS,
    TextFunction, TimeFunction, TimeUnit, TypedExpression,
};

use super::{
    coerce,
    coerce::{build_decimal_type, cast_to_text, unify_comparable_types, unify_types},
};
use crate::{
    diagnostics::{Problem, bail_problem},
    regex::{parse_pattern, require_groups},
};

/// The signature of each function, for error messages.
#[rustfmt::skip]
const USAGE: &[&str] = &[
    "coalesce(a, b, ...)", "nullif(a, b)", "least(a, b, ...)", "greatest(a, b, ...)", "abs(number)",
    "round(decimal, scale)", "floor(number)", "ceil(number)", "divide(a, b, scale)", "lower(text)", "upper(text)",
    "trim(text)", "length(text)", "substring(text, start, length)", "split_part(text, separator, position)",
    "replace(text, from, to)", "starts_with(text, prefix)", "ends_with(text, suffix)", "matches(text, 'pattern')",
    "regex_extract(text, 'pattern', group)", "key_hash(a, b, ...)", "make_date(year, month, day)",
    "make_time(hour, minute, second)", "year(date)", "month(date)", "day(date)", "hour(time)", "minute(time)",
    "date_trunc('month', date)", "add_days(date, days)", "days_between(from, to)", "count(*)", "count_if(condition)",
    "sum(decimal)", "min(x)", "max(x)", "avg(decimal, scale)", "bool_or(condition)", "bool_and(condition)",
];

pub fn is_aggregate(name: &str) -> bool {
    matches!(name, "count" | "count distinct" | "count_if" | "sum" | "min" | "max" | "avg" | "bool_or" | "bool_and")
}

/// The types that an operand may have, and the type to which a constant operand is coerced.
#[derive(Clone, Copy)]
struct OperandType(fn(DataType) -> bool, DataType);

const BOOLEAN: OperandType = OperandType(|ty| ty == DataType::Boolean, DataType::Boolean);
const TEXT: OperandType = OperandType(DataType::is_text, DataType::Text);
const INTEGER: OperandType = OperandType(DataType::is_integer, DataType::Integer);
const EXACT: OperandType = OperandType(DataType::is_exact_number, DataType::Integer);
const NUMBER: OperandType = OperandType(DataType::is_number, DataType::Integer);
const DATE: OperandType = OperandType(DataType::has_date, DataType::Date);
const TIME: OperandType = OperandType(DataType::has_time, DataType::Time);
const ORDERED: OperandType = OperandType(DataType::is_ordered, DataType::Text);
const ANY: OperandType = OperandType(|_| true, DataType::Text);

struct Call<'left> {
    name: &'left str,
    operands: Vec<TypedExpression>,
}

pub fn check_call(name: &str, operands: Vec<TypedExpression>) -> Result<TypedExpression, Problem> {
    resolve_call(&Call { name, operands }).unwrap_or_else(|| Err(build_unknown_function_error(name)))
}

pub fn require_known_function(name: &str) -> Result<(), Problem> {
    resolve_call(&Call { name, operands: Vec::new() }).map(drop).ok_or_else(|| build_unknown_function_error(name))
}

/// None if no function or operator has the name.
fn resolve_call(call: &Call) -> Option<Result<TypedExpression, Problem>> {
    [Call::resolve_logic, Call::resolve_number, Call::resolve_text, Call::resolve_time, Call::resolve_aggregate]
        .into_iter()
        .find_map(|resolve| resolve(call).transpose())
}

fn build_unknown_function_error(name: &str) -> Problem {
    Problem::unknown_name("function or operator", name, USAGE.iter().filter_map(|usage| usage.split('(').next()))
}

type Resolution = Result<Option<TypedExpression>, Problem>;

impl Call<'_> {
    /// `conversion` says how to fix an operand's type, if that is what is wrong.
    fn build_signature_error(&self, conversion: Option<String>) -> Problem {
        let types: Vec<String> = self.operands.iter().take(8).map(|operand| operand.ty.to_string()).collect();
        let usage = USAGE.iter().find(|usage| usage.split('(').next() == Some(self.name));
        let help: Vec<_> =
            usage.map(|usage| format!("it is written `{usage}`")).into_iter().chain(conversion).collect();
        Problem::new(format!("`{}` does not take ({})", self.name, types.join(", "))).with_help(help.join("; "))
    }

    fn coerce_operand(
        &self,
        operand: &TypedExpression,
        OperandType(is_accepted, default): OperandType,
    ) -> Result<TypedExpression, Problem> {
        if is_accepted(operand.ty) {
            return Ok(operand.clone());
        }
        coerce::coerce_constant(operand, default).unwrap_or_else(|| {
            let to = if is_accepted(coerce::SUGGESTED_DECIMAL) { coerce::SUGGESTED_DECIMAL } else { default };
            let conversion = match coerce::build_cast(operand.clone(), to, Default::default()) {
                Ok(_) => format!("`cast(x as {to})` converts the {} operand", operand.ty),
                Err(problem) => problem.help,
            };
            Err(self.build_signature_error(Some(conversion)))
        })
    }

    fn coerce_operands<const N: usize>(&self, expected: [OperandType; N]) -> Result<[TypedExpression; N], Problem> {
        let coerced =
            self.operands.iter().zip(expected).map(|(operand, expected)| self.coerce_operand(operand, expected));
        let coerced: Option<[TypedExpression; N]> = coerced.collect::<Result<Vec<_>, _>>()?.try_into().ok();
        coerced.filter(|_| self.operands.len() == N).ok_or_else(|| self.build_signature_error(None))
    }

    fn coerce_variadic_operands(&self, expected: OperandType) -> Result<Vec<TypedExpression>, Problem> {
        if self.operands.is_empty() {
            return Err(self.build_signature_error(None));
        }
        self.operands.iter().map(|operand| self.coerce_operand(operand, expected)).collect()
    }

    fn resolve_logic(&self) -> Resolution {
        let with_boolean_result = |operands: Vec<TypedExpression>| (operands, DataType::Boolean);
        let unify_for_comparison =
            |operands| unify_comparable_types(operands).map(|(operands, _)| with_boolean_result(operands));
        let (operation, (operands, ty)) = match self.name {
            "and" => (LogicFunction::And, with_boolean_result(self.coerce_variadic_operands(BOOLEAN)?)),
            "or" => (LogicFunction::Or, with_boolean_result(self.coerce_variadic_operands(BOOLEAN)?)),
            "not" => (LogicFunction::Not, with_boolean_result(self.coerce_operands([BOOLEAN])?.into())),
            "is true" => (LogicFunction::IsTrue, with_boolean_result(self.coerce_operands([BOOLEAN])?.into())),
            "is null" => (LogicFunction::IsNull, with_boolean_result(self.coerce_operands([ANY])?.into())),
            "is distinct from" => {
                (LogicFunction::IsDistinctFrom, unify_for_comparison(self.coerce_operands([ANY; 2])?.into())?)
            }
            "in" if self.operands.len() < 2 => return Err(self.build_signature_error(None)),
            "in" => (LogicFunction::In, unify_for_comparison(self.coerce_variadic_operands(ANY)?)?),
            "between" => (LogicFunction::Between, unify_for_comparison(self.coerce_operands([ANY; 3])?.into())?),
            "case" => (LogicFunction::Case, self.resolve_case(None)?),
            "case of" => (LogicFunction::SimpleCase, self.resolve_case(self.operands.first())?),
            "coalesce" => (LogicFunction::Coalesce, unify_types(self.coerce_variadic_operands(ANY)?)?),
            "nullif" => (LogicFunction::NullIf, unify_comparable_types(self.coerce_operands([ANY, ANY])?.into())?),
            "least" => (LogicFunction::Least, unify_comparable_types(self.coerce_variadic_operands(ANY)?)?),
            "greatest" => (LogicFunction::Greatest, unify_comparable_types(self.coerce_variadic_operands(ANY)?)?),
            name => match Comparison::from_keyword(name) {
                Some(comparison) => {
                    (LogicFunction::Compare(comparison), unify_for_comparison(self.coerce_operands([ANY; 2])?.into())?)
                }
                None => return Ok(None),
            },
        };
        Ok(Some(TypedExpression::new_call(Operation::Logic(operation), operands, ty)))
    }

    fn resolve_case(
        &self,
        operand_value: Option<&TypedExpression>,
    ) -> Result<(Vec<TypedExpression>, DataType), Problem> {
        let (branches, otherwise) =
            self.operands.get(usize::from(operand_value.is_some())..).unwrap_or_default().as_chunks::<2>();
        let otherwise = otherwise.first().cloned().unwrap_or(TypedExpression::new_constant(None, DataType::Text));
        let (results, ty) =
            unify_types(branches.iter().map(|[_, result]| result.clone()).chain([otherwise]).collect())?;
        let conditions = branches.iter().map(|[condition, _]| condition);
        let mut conditions = match operand_value {
            Some(operand_value) => {
                unify_comparable_types(std::iter::once(operand_value).chain(conditions).cloned().collect())?.0
            }
            None => conditions.map(|condition| self.coerce_operand(condition, BOOLEAN)).collect::<Result<_, _>>()?,
        }
        .into_iter();
        let mut operands: Vec<TypedExpression> = operand_value.and_then(|_| conditions.next()).into_iter().collect();
        operands.extend(results.into_iter().flat_map(|result| conditions.next().into_iter().chain([result])));
        Ok((operands, ty))
    }

    fn resolve_number(&self) -> Resolution {
        let (operation, operands) = match self.name {
            "+" => (NumberFunction::Add, self.coerce_operands([NUMBER, NUMBER])?.to_vec()),
            "-" => (NumberFunction::Subtract, self.coerce_operands([NUMBER, NUMBER])?.into()),
            "*" => (NumberFunction::Multiply, self.coerce_operands([NUMBER, NUMBER])?.into()),
            "%" => (NumberFunction::Modulo, self.coerce_operands([EXACT, EXACT])?.into()),
            "unary -" => (NumberFunction::Negate, self.coerce_operands([NUMBER])?.into()),
            "abs" => (NumberFunction::Abs, self.coerce_operands([NUMBER])?.into()),
            "floor" => (NumberFunction::Floor, self.coerce_operands([NUMBER])?.into()),
            "ceil" => (NumberFunction::Ceil, self.coerce_operands([NUMBER])?.into()),
            "round" if self.operands.len() == 1 => {
                return self.coerce_operands([EXACT]).and_then(|[value]| build_round(value, 0)).map(Some);
            }
            "round" => {
                return self
                    .coerce_operands([EXACT, INTEGER])
                    .and_then(|[value, decimal_places]| build_round(value, parse_scale(&decimal_places)?))
                    .map(Some);
            }
            "divide" => {
                return self
                    .coerce_operands([EXACT, EXACT, INTEGER])
                    .and_then(|[left, right, decimal_places]| build_divide(left, right, parse_scale(&decimal_places)?))
                    .map(Some);
            }
            _ => return Ok(None),
        };
        if operands.iter().any(|operand| operand.ty == DataType::Double) {
            let (operands, ty) = unify_types(operands)?;
            return Ok(Some(TypedExpression::new_call(Operation::Number(operation), operands, ty)));
        }
        let (left_digits, right_digits) = (
            operands.first().map_or((0, 0), TypedExpression::get_significant_digits),
            operands.last().map_or((0, 0), TypedExpression::get_significant_digits),
        );
        let (integer_digits, scale) = (left_digits.0.max(right_digits.0), left_digits.1.max(right_digits.1));
        let ty = match operation {
            _ if operands.iter().all(|operand| operand.ty.is_integer()) => DataType::Bigint,
            NumberFunction::Add | NumberFunction::Subtract => build_decimal_type(integer_digits + 1, scale)?,
            NumberFunction::Multiply => {
                build_decimal_type(left_digits.0 + right_digits.0, left_digits.1 + right_digits.1)?
            }
            NumberFunction::Floor | NumberFunction::Ceil => build_decimal_type(integer_digits + 1, 0)?,
            NumberFunction::Modulo
            | NumberFunction::Negate
            | NumberFunction::Abs
            | NumberFunction::Round
            | NumberFunction::Divide => build_decimal_type(integer_digits, scale)?,
        };
        Ok(Some(TypedExpression::new_call(Operation::Number(operation), operands, ty)))
    }

    fn resolve_text(&self) -> Resolution {
        use DataType::{Boolean, Integer};
        let (operation, operands, ty) = match (self.name, self.operands.len()) {
            ("||", _) => (TextFunction::Concat, self.coerce_variadic_operands(TEXT)?, DataType::Text),
            ("lower", _) => {
                (TextFunction::ChangeCase(Case::Lower), self.coerce_operands([TEXT])?.into(), DataType::Text)
            }
            ("upper", _) => {
                (TextFunction::ChangeCase(Case::Upper), self.coerce_operands([TEXT])?.into(), DataType::Text)
            }
            ("trim", _) => (TextFunction::Trim, self.coerce_operands([TEXT])?.into(), DataType::Text),
            ("length", _) => (TextFunction::Length, self.coerce_operands([TEXT])?.into(), Integer),
            ("substring", 2) => {
                (TextFunction::Substring, self.coerce_operands([TEXT, INTEGER])?.into(), DataType::Text)
            }
            ("substring", _) => {
                (TextFunction::Substring, self.coerce_operands([TEXT, INTEGER, INTEGER])?.into(), DataType::Text)
            }
            ("split_part", _) => {
                (TextFunction::SplitPart, self.coerce_operands([TEXT, TEXT, INTEGER])?.into(), DataType::Text)
            }
            ("replace", _) => (TextFunction::Replace, self.coerce_operands([TEXT, TEXT, TEXT])?.into(), DataType::Text),
            ("starts_with", _) => (TextFunction::StartsWith, self.coerce_operands([TEXT, TEXT])?.into(), Boolean),
            ("ends_with", _) => (TextFunction::EndsWith, self.coerce_operands([TEXT, TEXT])?.into(), Boolean),
            ("key_hash", _) => (
                TextFunction::KeyHash,
                self.coerce_variadic_operands(ANY)?.into_iter().map(cast_to_text).collect::<Result<_, _>>()?,
                DataType::Text,
            ),
            ("matches", _) => {
                let [operand_value, pattern] = self.coerce_operands([TEXT, TEXT])?;
                (
                    TextFunction::Matches(parse_pattern(require_constant(&pattern, "a pattern")?)?),
                    vec![operand_value],
                    Boolean,
                )
            }
            ("regex_extract", _) => {
                let [operand_value, pattern, group] = self.coerce_operands([TEXT, TEXT, INTEGER])?;
                let pattern = parse_pattern(require_constant(&pattern, "a pattern")?)?;
                let group = require_constant(&group, "a group's number")?
                    .parse()
                    .map_err(|_| self.build_signature_error(None))?;
                require_groups(&pattern, &[group])?;
                (TextFunction::Extract(pattern, group), vec![operand_value], DataType::Text)
            }
            _ => return Ok(None),
        };
        Ok(Some(TypedExpression::new_call(Operation::Text(operation), operands, ty)))
    }

    fn resolve_time(&self) -> Resolution {
        let (operation, operands, ty) = match (self.name, TimeUnit::from_keyword(self.name)) {
            ("make_date", _) => (TimeFunction::MakeDate, self.coerce_operands([INTEGER; 3])?.to_vec(), DataType::Date),
            ("make_time", _) => (TimeFunction::MakeTime, self.coerce_operands([INTEGER; 3])?.into(), DataType::Time),
            ("days_between", _) => {
                (TimeFunction::DaysBetween, self.coerce_operands([DATE, DATE])?.into(), DataType::Integer)
            }
            (_, Some(unit @ (TimeUnit::Year | TimeUnit::Month | TimeUnit::Day))) => {
                (TimeFunction::Part(unit), self.coerce_operands([DATE])?.into(), DataType::Integer)
            }
            (_, Some(unit @ (TimeUnit::Hour | TimeUnit::Minute))) => {
                (TimeFunction::Part(unit), self.coerce_operands([TIME])?.into(), DataType::Integer)
            }
            ("add_days", _) => {
                let [date, days] = self.coerce_operands([DATE, INTEGER])?;
                let ty = date.ty;
                (TimeFunction::AddDays, vec![date, days], ty)
            }
            ("date_trunc", _) => {
                let [unit, date] = self.coerce_operands([TEXT, DATE])?;
                let (unit_name, ty) = (require_constant(&unit, "a unit")?.to_lowercase(), date.ty);
                let unit = TimeUnit::from_keyword(&unit_name).ok_or_else(|| {
                    Problem::unknown_name("unit", &unit_name, TimeUnit::ALL.iter().map(|unit| unit.as_str()))
                })?;
                (TimeFunction::Truncate(unit), vec![date], ty)
            }
            _ => return Ok(None),
        };
        Ok(Some(TypedExpression::new_call(Operation::Time(operation), operands, ty)))
    }

    fn resolve_aggregate(&self) -> Resolution {
        let build_aggregate = |aggregate, [operand]: [TypedExpression; 1], ty: Option<DataType>| {
            let ty = ty.unwrap_or(operand.ty);
            TypedExpression::new_call(Operation::Aggregate(aggregate), vec![operand], ty)
        };
        let count = Some(DataType::Bigint);
        let build_sum = |operand: TypedExpression| {
            let (integer_digits, scale) = operand.get_significant_digits();
            build_decimal_type(integer_digits + SUM_DIGITS, scale)
                .map(|ty| build_aggregate(AggregateFunction::Sum, [operand], Some(ty)))
        };
        Ok(Some(match self.name {
            "count" if self.operands.is_empty() => TypedExpression::new_call(
                Operation::Aggregate(AggregateFunction::CountRows),
                Vec::new(),
                DataType::Bigint,
            ),
            "count" => build_aggregate(AggregateFunction::Count, self.coerce_operands([ANY])?, count),
            "count distinct" => {
                build_aggregate(AggregateFunction::CountDistinct, self.coerce_operands([ORDERED])?, count)
            }
            "count_if" => build_aggregate(AggregateFunction::CountIf, self.coerce_operands([BOOLEAN])?, count),
            "min" => build_aggregate(AggregateFunction::Min, self.coerce_operands([ORDERED])?, None),
            "max" => build_aggregate(AggregateFunction::Max, self.coerce_operands([ORDERED])?, None),
            "bool_and" => build_aggregate(AggregateFunction::Min, self.coerce_operands([BOOLEAN])?, None),
            "bool_or" => build_aggregate(AggregateFunction::Max, self.coerce_operands([BOOLEAN])?, None),
            "sum" => match self.coerce_operands([EXACT])? {
                [operand] if operand.ty.is_integer() => {
                    coerce::build_cast(build_sum(operand)?, DataType::Bigint, Default::default())?
                }
                [operand] => build_sum(operand)?,
            },
            "avg" => {
                let [operand, decimal_places] = self.coerce_operands([EXACT, INTEGER])?;
                let (decimal_places, row_count) = (
                    parse_scale(&decimal_places)?,
                    build_aggregate(AggregateFunction::Count, [operand.clone()], count),
                );
                let (integer_digits, operand_scale) = operand.get_significant_digits();
                // An average is no larger than the largest value, whatever the sum.
                TypedExpression {
                    ty: build_decimal_type(integer_digits + u32::from(decimal_places < operand_scale), decimal_places)?,
                    ..build_divide(build_sum(operand)?, row_count, decimal_places)?
                }
            }
            _ => return Ok(None),
        }))
    }
}

fn require_constant<'left>(value: &'left TypedExpression, description: &str) -> Result<&'left str, Problem> {
    let ExpressionKind::Constant(Some(text)) = &value.kind else {
        bail_problem!("{description} must be a constant", "write it out in the expression")
    };
    Ok(text)
}

fn parse_scale(value: &TypedExpression) -> Result<u32, Problem> {
    let scale = require_constant(value, "a scale")?.parse().ok().filter(|scale| *scale <= MAX_SCALE);
    scale.ok_or_else(|| Problem::new(format!("a scale is a number from 0 to {MAX_SCALE}")))
}

fn build_round(value: TypedExpression, decimal_places: u32) -> Result<TypedExpression, Problem> {
    let (integer_digits, scale) = value.get_significant_digits();
    let ty = build_decimal_type(integer_digits + u32::from(decimal_places < scale), decimal_places)?;
    Ok(TypedExpression::new_call(Operation::Number(NumberFunction::Round), vec![value], ty))
}

fn build_divide(
    dividend: TypedExpression,
    divisor: TypedExpression,
    decimal_places: u32,
) -> Result<TypedExpression, Problem> {
    let (left, right) = (dividend.get_significant_digits(), divisor.get_significant_digits());
    // The quotient is computed with integer division, whose operands must also fit.
    build_decimal_type((left.0 + decimal_places + right.1).max(right.0) + 2, left.1.max(right.1))?;
    let ty = build_decimal_type(left.0 + right.1 + 1, decimal_places)?;
    Ok(TypedExpression::new_call(Operation::Number(NumberFunction::Divide), vec![dividend, divisor], ty))
}
