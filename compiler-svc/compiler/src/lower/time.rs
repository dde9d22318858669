//! Functions on dates and times.

use rulebound_core::types::DataType;
use rulebound_plan::{documents::Cause, logical::TimeFunction};
use rulebound_sql::Function;

use super::{casts::dates, fallible::FallibleTerm, graph::Term};

/// None if the operand count is wrong.
pub fn lower_time_function<'g>(function: TimeFunction, terms: &[Term<'g>], ty: DataType) -> Option<FallibleTerm<'g>> {
    use TimeFunction::*;
    let (graph, dialect) = terms.first().map(|first| (first.graph, first.get_dialect()))?;
    let pad_number = |number: Term<'g>, width: u32| {
        let is_in_range = number.between(0, 10_i64.pow(width) - 1);
        number.null_unless(is_in_range).convert(DataType::Text).call(Function::Lpad, (i64::from(width), "0"))
    };
    let parse_parts = |[first, second, third]: [Term<'g>; 3], separator: &str| {
        let text = graph.concat([first, graph.literal(separator), second, graph.literal(separator), third]);
        FallibleTerm::failing_on_null(
            dates::parse_valid_iso(dates::null_unless_valid(text, ty), ty),
            terms,
            Cause::InvalidDate,
        )
    };
    Some(match (function, terms) {
        (MakeDate, [year, month, day]) => {
            parse_parts([pad_number(*year, 4), pad_number(*month, 2), pad_number(*day, 2)], "-")
        }
        (MakeTime, [hour, minute, second]) => {
            parse_parts([*hour, *minute, *second].map(|part| pad_number(part, 2)), ":")
        }
        (Part(unit), [value]) => dialect.extract_date_part(*value, unit).into(),
        (Truncate(unit), [value]) => dialect.truncate_date(*value, unit, ty).into(),
        (DaysBetween, [from, to]) => dialect.count_days_between(*from, *to).into(),
        (AddDays, [value, day_count]) => {
            let count_days_until =
                |date| dialect.count_days_between(*value, graph.typed_constant(Some(date), DataType::Date));
            let is_in_range = day_count.between(count_days_until("0001-01-01"), count_days_until("9999-12-31"));
            FallibleTerm::from(dialect.add_days(*value, day_count.null_unless(is_in_range), ty))
                .with_failure(is_in_range.logical_not(), Cause::InvalidDate)
        }
        (MakeDate | MakeTime | Part(_) | Truncate(_) | DaysBetween | AddDays, _) => return None,
    })
}
