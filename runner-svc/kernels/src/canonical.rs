//! Builds arrays from the canonical text of values.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, BooleanArray, LargeBinaryArray, LargeStringArray},
    buffer::NullBuffer,
};
use rulebound_core::{Reason, Result, types::DataType};

use crate::{
    Representation,
    casts::{dates, numbers::ExactParser, parse_boolean},
    integer::{Integer, call_with_type},
    operands::Native,
};

/// `canonical` has the forms of [`rulebound_core::value::canonicalize`]. JSON is its text, and binary is hexadecimal.
pub fn build_array(ty: DataType, canonical: &[Option<&str>]) -> Result<ArrayRef> {
    Ok(match Representation::from_type(ty) {
        Representation::Boolean => Arc::new(BooleanArray::from(parse_values(ty, canonical, parse_boolean)?)),
        Representation::Int64 if !ty.is_integer() => {
            // The canonical form of an instant is in UTC, with no offset.
            let local_type = if ty == DataType::Timestamptz { DataType::Timestamp } else { ty };
            build_primitive_array(ty, canonical, |text| dates::parse_iso(text.as_bytes(), local_type))?
        }
        Representation::Int64 | Representation::Decimal128 | Representation::Decimal256 => {
            call_with_type!(ty, build_exact_array(ty, canonical))?
        }
        Representation::Float64 => build_primitive_array(ty, canonical, |text| {
            Some(text.parse::<f64>().ok()? + 0.0).filter(|value| value.is_finite())
        })?,
        Representation::Text => Arc::new(LargeStringArray::from_iter(canonical)),
        Representation::Binary => {
            Arc::new(LargeBinaryArray::from_iter(parse_values(ty, canonical, |text| hex::decode(text).ok())?))
        }
    })
}

fn parse_values<T>(
    ty: DataType,
    canonical: &[Option<&str>],
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Vec<Option<T>>> {
    let parse_value = |(index, text): (usize, &Option<&str>)| {
        let build_error =
            || Reason::Internal.with_message(format!("the text at index {index} is not a canonical {ty}"));
        text.map(|text| parse(text).ok_or_else(build_error)).transpose()
    };
    canonical.iter().enumerate().map(parse_value).collect()
}

fn build_primitive_array<T: Native>(
    ty: DataType,
    canonical: &[Option<&str>],
    parse: impl Fn(&str) -> Option<T>,
) -> Result<ArrayRef> {
    let values = parse_values(ty, canonical, parse)?;
    let nulls = Some(NullBuffer::from_iter(values.iter().map(Option::is_some))).filter(|nulls| nulls.null_count() > 0);
    Ok(T::build_array(values.into_iter().map(Option::unwrap_or_default).collect(), nulls))
}

fn build_exact_array<T: Integer>(ty: DataType, canonical: &[Option<&str>]) -> Result<ArrayRef> {
    let parser = ExactParser::<T>::new(ty, false)?;
    build_primitive_array(ty, canonical, |text| parser.parse(text.as_bytes()))
}
