//! Expression evaluation, on a row or a group of rows.

use std::{cell::RefCell, cmp::Ordering, collections::HashMap, rc::Rc};

use bigdecimal::{BigDecimal, RoundingMode, Zero};
use jiff::{SignedDuration, civil};
use regex::Regex;
use rulebound_core::{names::Name, types::DataType};
use rulebound_plan::{
    documents::{Cause, Id},
    logical::*,
};

use super::{
    casts::cast_value,
    value::{Value, ValueResult, check_range, round_to_scale},
};

pub type Row = HashMap<Name, Value>;

pub fn compile_regex(pattern: &str) -> Rc<Regex> {
    thread_local!(static COMPILED: RefCell<HashMap<String, Rc<Regex>>> = RefCell::default());
    COMPILED.with_borrow_mut(|compiled| {
        compiled.entry(pattern.into()).or_insert_with(|| Regex::new(pattern).unwrap().into()).clone()
    })
}

fn format_pattern(pattern: &Pattern) -> String {
    let join_parts =
        |parts: &[Pattern], separator| parts.iter().map(format_pattern).collect::<Vec<_>>().join(separator);
    match pattern {
        Pattern::Class(ranges) => format!(
            "[{}]",
            ranges.iter().map(|(a, b)| format!("\\x{{{:x}}}-\\x{{{:x}}}", *a as u32, *b as u32)).collect::<String>()
        ),
        Pattern::Sequence(parts) => join_parts(parts, ""),
        Pattern::Alternatives(parts) => format!("(?:{})", join_parts(parts, "|")),
        Pattern::Repeat { min, max, greedy, of } => {
            let (max, laziness) = (max.map_or(String::new(), |max| max.to_string()), if *greedy { "" } else { "?" });
            format!("(?:{}){{{min},{max}}}{laziness}", format_pattern(of))
        }
        Pattern::Group(number, of) => format!("(?<g{number}>{})", format_pattern(of)),
        Pattern::Start => "^".into(),
        Pattern::End => "$".into(),
        Pattern::Boundary(boundary) => format!("(?-u:{boundary})"),
    }
}

/// `evaluate_aggregate` returns the value of an aggregate call.
pub fn evaluate_expression(
    expression: &TypedExpression,
    row: &Row,
    evaluate_aggregate: &dyn Fn(&TypedExpression) -> Value,
) -> ValueResult {
    let (operation, operands) = match &expression.kind {
        ExpressionKind::Column(name) => return Ok(row[name].clone()),
        ExpressionKind::Constant(text) => return Ok(Value::parse(text.as_deref(), expression.ty)),
        ExpressionKind::Parameter(name) => return Ok(row[&Name::from_internal(format!("parameter_{name}"))].clone()),
        ExpressionKind::Call(Operation::Aggregate(_), _) => return Ok(evaluate_aggregate(expression)),
        ExpressionKind::Call(operation, operands) => (operation, operands),
    };
    let evaluate_operand = |index: usize| evaluate_expression(&operands[index], row, evaluate_aggregate);
    if let Operation::Logic(operation) = operation {
        return evaluate_logic(operation, operands.len(), &evaluate_operand, expression.ty);
    }
    let values = (0..operands.len()).map(evaluate_operand).collect::<Result<Vec<_>, _>>()?;
    let is_below = |index: usize, minimum: i64| {
        values.get(index).is_some_and(|value| !value.is_null() && value.as_i64() < minimum)
    };
    match operation {
        Operation::Text(TextFunction::KeyHash) => {
            let encode_field = |value: &Value| {
                if value.is_null() {
                    "-".into()
                } else {
                    format!("{}:{}", value.as_text().chars().count(), value.as_text())
                }
            };
            Ok(Value::Text(Id::hash_bytes(values.iter().map(encode_field).collect::<String>()).to_string()))
        }
        _ if values.iter().any(Value::is_null) => Ok(Value::Null),
        Operation::Text(TextFunction::Substring) if is_below(1, 1) || is_below(2, 0) => Err(Cause::InvalidArgument),
        Operation::Text(TextFunction::SplitPart) if is_below(2, 1) || values[1] == Value::Text(String::new()) => {
            Err(Cause::InvalidArgument)
        }
        Operation::Text(operation) => Ok(evaluate_text(operation, &values)),
        Operation::Number(operation) => evaluate_number(*operation, &values[0], values.last().unwrap(), expression.ty),
        Operation::Time(operation) => evaluate_time(*operation, &values).ok_or(Cause::InvalidDate),
        Operation::Cast(options) => cast_value(values[0].clone(), operands[0].ty, expression.ty, options),
        Operation::Logic(_) | Operation::Aggregate(_) => panic!("handled above"),
    }
}

fn evaluate_logic(
    operation: &LogicFunction,
    count: usize,
    evaluate_operand: &dyn Fn(usize) -> ValueResult,
    ty: DataType,
) -> ValueResult {
    let compare = |a: &Value, b: &Value, predicate: fn(Ordering) -> bool| {
        if a.is_null() || b.is_null() { Value::Null } else { Value::Boolean(predicate(a.compare(b))) }
    };
    let fold_three_valued = |values: &mut dyn Iterator<Item = ValueResult>, short_circuit_value: bool| {
        let mut result = Value::Boolean(!short_circuit_value);
        for value in values {
            match value? {
                Value::Null => result = Value::Null,
                value if value.is_true() == short_circuit_value => return Ok(value),
                _ => {}
            }
        }
        Ok(result)
    };
    match operation {
        LogicFunction::And | LogicFunction::Or => {
            return fold_three_valued(&mut (0..count).map(evaluate_operand), matches!(operation, LogicFunction::Or));
        }
        LogicFunction::Coalesce => {
            return (0..count).map(evaluate_operand).find(|value| *value != Ok(Value::Null)).unwrap_or(Ok(Value::Null));
        }
        LogicFunction::Case | LogicFunction::SimpleCase => {
            let subject =
                if matches!(operation, LogicFunction::SimpleCase) { Some(evaluate_operand(0)?) } else { None };
            for test in (usize::from(subject.is_some())..count - 1).step_by(2) {
                if compare(&evaluate_operand(test)?, subject.as_ref().unwrap_or(&Value::Boolean(true)), Ordering::is_eq)
                    .is_true()
                {
                    return evaluate_operand(test + 1);
                }
            }
            return evaluate_operand(count - 1);
        }
        _ => {}
    }
    let values = (0..count).map(evaluate_operand).collect::<Result<Vec<_>, _>>()?;
    let (a, b) = (&values[0], values.last().unwrap());
    Ok(match operation {
        LogicFunction::IsNull => Value::Boolean(a.is_null()),
        LogicFunction::IsTrue => Value::Boolean(a.is_true()),
        LogicFunction::IsDistinctFrom => Value::Boolean(a != b),
        LogicFunction::NullIf => {
            if a == b {
                Value::Null
            } else {
                a.clone()
            }
        }
        LogicFunction::In => {
            return fold_three_valued(
                &mut values[1..].iter().map(|listed| Ok(compare(a, listed, Ordering::is_eq))),
                true,
            );
        }
        LogicFunction::Between => {
            return fold_three_valued(
                &mut [compare(a, &values[1], Ordering::is_ge), compare(a, b, Ordering::is_le)].into_iter().map(Ok),
                false,
            );
        }
        _ if values.iter().any(Value::is_null) => Value::Null,
        LogicFunction::Not => Value::Boolean(!a.is_true()),
        LogicFunction::Compare(Comparison::Equal) => compare(a, b, Ordering::is_eq),
        LogicFunction::Compare(Comparison::NotEqual) => compare(a, b, Ordering::is_ne),
        LogicFunction::Compare(Comparison::Less) => compare(a, b, Ordering::is_lt),
        LogicFunction::Compare(Comparison::LessOrEqual) => compare(a, b, Ordering::is_le),
        LogicFunction::Compare(Comparison::Greater) => compare(a, b, Ordering::is_gt),
        LogicFunction::Compare(Comparison::GreaterOrEqual) => compare(a, b, Ordering::is_ge),
        LogicFunction::Least => values.iter().min_by(|a, b| a.compare(b)).unwrap().clone(),
        LogicFunction::Map { entries, default } => {
            let matched = entries.iter().find(|(from, _)| Value::parse(Some(from), ty) == *a).map(|(_, to)| to);
            matched
                .or(match default {
                    MapDefault::Constant(value) => Some(value),
                    MapDefault::Unchanged => None,
                })
                .map_or(a.clone(), |to| Value::parse(to.as_deref(), ty))
        }
        _ => values.iter().max_by(|a, b| a.compare(b)).unwrap().clone(),
    })
}

fn evaluate_number(operation: NumberFunction, a: &Value, b: &Value, ty: DataType) -> ValueResult {
    if let (Value::Double(a), Value::Double(b)) = (a, b) {
        let check_operands = |is_in_range: fn(f64) -> bool, result: f64| {
            if is_in_range(a.abs()) && is_in_range(b.abs()) { Ok(result) } else { Err(Cause::Overflow) }
        };
        let result = match operation {
            NumberFunction::Add => check_operands(|magnitude| magnitude <= 8e307, a + b)?,
            NumberFunction::Subtract => check_operands(|magnitude| magnitude <= 8e307, a - b)?,
            NumberFunction::Multiply => {
                check_operands(|magnitude| magnitude == 0.0 || (1e-150..=1e150).contains(&magnitude), a * b)?
            }
            NumberFunction::Negate => -a,
            NumberFunction::Abs => a.abs(),
            NumberFunction::Floor => a.floor(),
            _ => a.ceil(),
        };
        return Ok(Value::Double(result + 0.0));
    }
    let (a, b) = (a.as_decimal(), b.as_decimal());
    let exact: BigDecimal = match operation {
        NumberFunction::Modulo | NumberFunction::Divide if b.is_zero() => return Err(Cause::DivisionByZero),
        NumberFunction::Add => a + b,
        NumberFunction::Subtract => a - b,
        NumberFunction::Multiply => a * b,
        NumberFunction::Modulo => a % b,
        // `BigDecimal` divides to 100 digits, and a quotient has at most 65.
        NumberFunction::Divide => a / b,
        NumberFunction::Negate => -a,
        NumberFunction::Abs => a.abs(),
        NumberFunction::Round => a.clone(),
        NumberFunction::Floor => a.with_scale_round(0, RoundingMode::Floor),
        NumberFunction::Ceil => a.with_scale_round(0, RoundingMode::Ceiling),
    };
    check_range(round_to_scale(&exact, ty), ty)
}

/// Unicode 9's one-to-one mapping.
pub fn change_case(c: char, case: Case) -> char {
    let full: Vec<char> = if case == Case::Lower { c.to_lowercase().collect() } else { c.to_uppercase().collect() };
    // A Greek letter with an iota subscript maps to the title-case letter whose lower case it is.
    let find_title_case = || {
        ('\u{1f88}'..='\u{1ffc}')
            .find(|find_title_case| *find_title_case != c && find_title_case.to_lowercase().eq([c]))
            .unwrap_or(c)
    };
    let simple = if full.len() == 1 || case == Case::Lower { full[0] } else { find_title_case() };
    if simple != c && compile_regex(r"^\p{Age=9.0}+$").is_match(&format!("{c}{simple}")) { simple } else { c }
}

fn evaluate_text(operation: &TextFunction, values: &[Value]) -> Value {
    let (text, get_text) = (values[0].as_text(), |index: usize| values[index].as_text());
    let (chars, get_count): (Vec<char>, _) =
        (text.chars().collect(), |index: usize| values.get(index).map_or(usize::MAX, |value| value.as_i64() as usize));
    Value::Text(match operation {
        TextFunction::Length => return Value::from_integer(chars.len()),
        TextFunction::StartsWith => return Value::Boolean(text.starts_with(get_text(1))),
        TextFunction::EndsWith => return Value::Boolean(text.ends_with(get_text(1))),
        TextFunction::Matches(pattern) => {
            return Value::Boolean(compile_regex(&format_pattern(pattern)).is_match(text));
        }
        TextFunction::Extract(pattern, group) => {
            let Some(matched) = compile_regex(&format_pattern(pattern)).captures(text) else { return Value::Null };
            match if *group == 0 { matched.get(0) } else { matched.name(&format!("g{group}")) } {
                None if !pattern.find_group(*group).unwrap().can_be_empty() => return Value::Null,
                part => part.map_or("", |part| part.as_str()).into(),
            }
        }
        TextFunction::ReplaceMatches(pattern, Replacement(parts)) => {
            let format_part = |part: &ReplacementPart| match part {
                ReplacementPart::Character(c) => c.to_string().replace('$', "$$"),
                ReplacementPart::Group(0) => "${0}".into(),
                ReplacementPart::Group(number) => format!("${{g{number}}}"),
            };
            compile_regex(&format_pattern(pattern))
                .replace_all(text, parts.iter().map(format_part).collect::<String>())
                .into()
        }
        TextFunction::Concat => values.iter().map(Value::as_text).collect(),
        TextFunction::ChangeCase(case) => chars.iter().map(|c| change_case(*c, *case)).collect(),
        TextFunction::Trim => text.trim().into(),
        TextFunction::CollapseSpaces => compile_regex(r"\s+").replace_all(text, " ").into(),
        TextFunction::Substring => chars.iter().skip(get_count(1) - 1).take(get_count(2)).collect(),
        TextFunction::SplitPart => text.split(get_text(1)).nth(get_count(2) - 1).unwrap_or("").into(),
        TextFunction::Replace if get_text(1).is_empty() => text.into(),
        TextFunction::Replace => text.replace(get_text(1), get_text(2)),
        TextFunction::Redact => "***".into(),
        TextFunction::PartialMask { first, last } => {
            let (first, last, length) = (*first as usize, *last as usize, chars.len());
            let is_visible = |index: usize| length > first + last && (index < first || index >= length - last);
            chars.iter().enumerate().map(|(index, c)| if is_visible(index) { *c } else { '*' }).collect()
        }
        TextFunction::KeyHash | TextFunction::KeyedHash => {
            panic!("`key_hash` is evaluated earlier, and the generator has no `hash` masks")
        }
    })
}

fn evaluate_time(operation: TimeFunction, values: &[Value]) -> Option<Value> {
    let get_i8 = |index: usize| i8::try_from(values[index].as_i64()).ok();
    let get_datetime = || values[0].as_datetime();
    let result = match operation {
        TimeFunction::MakeDate => {
            civil::Date::new(values[0].as_i64().try_into().ok()?, get_i8(1)?, get_i8(2)?).ok()?.into()
        }
        TimeFunction::MakeTime => {
            return civil::Time::new(get_i8(0)?, get_i8(1)?, get_i8(2)?, 0).ok().map(Value::from_time);
        }
        TimeFunction::DaysBetween => {
            return Some(Value::from_integer(
                get_datetime().date().duration_until(values[1].as_datetime().date()).as_hours() / 24,
            ));
        }
        TimeFunction::AddDays => {
            get_datetime().checked_add(SignedDuration::from_secs(values[1].as_i64().checked_mul(86_400)?)).ok()?
        }
        TimeFunction::Part(TimeUnit::Year) => return Some(Value::from_integer(get_datetime().year())),
        TimeFunction::Part(TimeUnit::Month) => return Some(Value::from_integer(get_datetime().month())),
        TimeFunction::Part(TimeUnit::Day) => return Some(Value::from_integer(get_datetime().day())),
        TimeFunction::Part(TimeUnit::Hour) => return Some(Value::from_integer(get_datetime().hour())),
        TimeFunction::Part(_) => return Some(Value::from_integer(get_datetime().minute())),
        TimeFunction::Truncate(TimeUnit::Year) => get_datetime().first_of_year().start_of_day(),
        TimeFunction::Truncate(TimeUnit::Quarter) => {
            civil::date(get_datetime().year(), (get_datetime().month() - 1) / 3 * 3 + 1, 1).into()
        }
        TimeFunction::Truncate(TimeUnit::Month) => get_datetime().first_of_month().start_of_day(),
        TimeFunction::Truncate(TimeUnit::Week) => {
            get_datetime().start_of_day()
                - SignedDuration::from_hours(24 * i64::from(get_datetime().weekday().to_monday_zero_offset()))
        }
        TimeFunction::Truncate(TimeUnit::Day) => get_datetime().start_of_day(),
        TimeFunction::Truncate(TimeUnit::Hour) => get_datetime().date().at(get_datetime().hour(), 0, 0, 0),
        TimeFunction::Truncate(TimeUnit::Minute) => {
            get_datetime().date().at(get_datetime().hour(), get_datetime().minute(), 0, 0)
        }
    };
    (result.year() > 0).then_some(Value::Instant(result))
}
