//! Functions on dates and times.

use rulebound_core::{Result, types::DataType};
use rulebound_plan::{
    documents::Cause,
    logical::{TimeFunction, TimeUnit, TypedExpression, build_invalid_plan_error},
};

use crate::{
    calendar::{
        MAX_DAY, MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR, MICROSECONDS_PER_MINUTE, MIN_DAY, to_civil_date,
        to_day_number, to_time_of_day,
    },
    operands::{Kernel, box_kernel},
};

/// The day number, and the microseconds since midnight, of a date, a time or a timestamp.
#[inline]
pub fn split_temporal(value: i64, ty: DataType) -> (i64, i64) {
    match ty {
        DataType::Date => (value, 0),
        _ => (value.div_euclid(MICROSECONDS_PER_DAY), value.rem_euclid(MICROSECONDS_PER_DAY)),
    }
}

/// The inverse of [`split_temporal`]. It drops the part that `ty` lacks.
#[inline]
pub fn join_temporal(day_number: i64, time_of_day: i64, ty: DataType) -> i64 {
    match ty {
        DataType::Date => day_number,
        DataType::Time => time_of_day,
        _ => day_number.saturating_mul(MICROSECONDS_PER_DAY).saturating_add(time_of_day),
    }
}

pub fn compile_time_function(function: TimeFunction, operands: &[TypedExpression]) -> Result<Kernel> {
    let types: Vec<DataType> = operands.iter().map(|operand| operand.ty).collect();
    Ok(match (function, types.as_slice()) {
        (TimeFunction::MakeDate, [_, _, _]) => {
            build_time_kernel(|[year, month, day]| to_day_number(year, month.try_into().ok()?, day.try_into().ok()?))
        }
        (TimeFunction::MakeTime, [_, _, _]) => build_time_kernel(|[hour, minute, second]| {
            to_time_of_day(hour.try_into().ok()?, minute.try_into().ok()?, second.try_into().ok()?)
        }),
        (TimeFunction::Part(unit), &[ty]) if !matches!(unit, TimeUnit::Quarter | TimeUnit::Week) => {
            build_time_kernel(move |[value]| extract_part(split_temporal(value, ty), unit))
        }
        (TimeFunction::Truncate(unit), &[ty]) => build_time_kernel(move |[value]| {
            let (day_number, time_of_day) = truncate_temporal(split_temporal(value, ty), unit)?;
            Some(join_temporal(day_number, time_of_day, ty))
        }),
        (TimeFunction::AddDays, &[ty, _]) => build_time_kernel(move |[value, day_count]| {
            let (day_number, time_of_day) = split_temporal(value, ty);
            let day_number = day_number.checked_add(day_count).filter(|day| (MIN_DAY..=MAX_DAY).contains(day))?;
            Some(join_temporal(day_number, time_of_day, ty))
        }),
        (TimeFunction::DaysBetween, &[from_type, to_type]) => build_time_kernel(move |[from, to]| {
            split_temporal(to, to_type).0.checked_sub(split_temporal(from, from_type).0)
        }),
        _ => {
            return Err(build_invalid_plan_error(format!("{function:?} does not take these {} operands", types.len())));
        }
    })
}

/// A row for which `compute` gives None is an invalid date.
pub fn build_time_kernel<const N: usize>(compute: impl Fn([i64; N]) -> Option<i64> + Send + Sync + 'static) -> Kernel {
    box_kernel(move |operands| {
        let mut readers = [operands.get_values::<i64>(0)?; N];
        for (index, reader) in readers.iter_mut().enumerate() {
            *reader = operands.get_values(index)?;
        }
        let compute_row = |row| compute(readers.map(|reader| reader.get_value(row))).ok_or(Cause::InvalidDate);
        Ok(operands.get_rows().compute_values(compute_row))
    })
}

#[inline]
fn extract_part((day_number, time_of_day): (i64, i64), unit: TimeUnit) -> Option<i64> {
    Some(match unit {
        TimeUnit::Year => to_civil_date(day_number).0,
        TimeUnit::Month => to_civil_date(day_number).1.into(),
        TimeUnit::Day => to_civil_date(day_number).2.into(),
        TimeUnit::Hour => time_of_day / MICROSECONDS_PER_HOUR,
        TimeUnit::Minute => time_of_day / MICROSECONDS_PER_MINUTE % 60,
        TimeUnit::Quarter | TimeUnit::Week => return None,
    })
}

#[inline]
fn truncate_temporal((day_number, time_of_day): (i64, i64), unit: TimeUnit) -> Option<(i64, i64)> {
    let truncate_months = |month_count: u32| {
        let (year, month, _) = to_civil_date(day_number);
        Some((to_day_number(year, month - (month - 1) % month_count, 1)?, 0))
    };
    match unit {
        TimeUnit::Year => truncate_months(12),
        TimeUnit::Quarter => truncate_months(3),
        TimeUnit::Month => truncate_months(1),
        // `MIN_DAY` is a Monday.
        TimeUnit::Week => Some((day_number - day_number.checked_sub(MIN_DAY)?.rem_euclid(7), 0)),
        TimeUnit::Day => Some((day_number, 0)),
        TimeUnit::Hour => Some((day_number, time_of_day - time_of_day % MICROSECONDS_PER_HOUR)),
        TimeUnit::Minute => Some((day_number, time_of_day - time_of_day % MICROSECONDS_PER_MINUTE)),
    }
}
