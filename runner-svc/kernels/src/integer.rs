//! The three integer widths that hold the unscaled values of exact numbers.

use arrow::{
    array::{Array, ArrayRef, ArrowNativeTypeOp},
    datatypes::{DataType as ArrowType, i256},
};
use rulebound_core::{Result, ensure, types::DataType};
use rulebound_plan::{documents::Cause, logical::build_invalid_plan_error};

use crate::{
    operands::{Native, ValueReader},
    rows::Rows,
};

pub trait Integer: Native + ArrowNativeTypeOp + Ord + From<i64> {
    /// It holds 10 to this power, and so every number with this many digits.
    const DIGITS: u32;

    fn to_wide(self) -> i256;
    fn from_wide(value: i256) -> Option<Self>;

    #[inline]
    fn convert<T: Integer>(self) -> Option<T> {
        T::from_wide(self.to_wide())
    }

    #[inline]
    fn get_magnitude(self) -> Self {
        if self < Self::ZERO { self.neg_wrapping() } else { self }
    }
}

impl Integer for i64 {
    const DIGITS: u32 = 18;

    #[inline]
    fn to_wide(self) -> i256 {
        i256::from_i128(self.into())
    }

    #[inline]
    fn from_wide(value: i256) -> Option<Self> {
        value.to_i128()?.try_into().ok()
    }
}

impl Integer for i128 {
    const DIGITS: u32 = 38;

    #[inline]
    fn to_wide(self) -> i256 {
        i256::from_i128(self)
    }

    #[inline]
    fn from_wide(value: i256) -> Option<Self> {
        value.to_i128()
    }
}

impl Integer for i256 {
    const DIGITS: u32 = 76;

    fn to_wide(self) -> i256 {
        self
    }

    fn from_wide(value: i256) -> Option<Self> {
        Some(value)
    }
}

/// Calls a generic function with the narrowest [`Integer`] that holds `$digit_count` digits, or else the widest.
macro_rules! call_with_digits {
    ($digit_count:expr, $function:ident($($argument:expr),*)) => {
        match $digit_count {
            ..=<i64 as $crate::integer::Integer>::DIGITS => $function::<i64>($($argument),*),
            digit_count if digit_count <= <i128 as $crate::integer::Integer>::DIGITS => $function::<i128>($($argument),*),
            _ => $function::<arrow::datatypes::i256>($($argument),*),
        }
    };
}
pub(crate) use call_with_digits;

/// Calls a generic function with the [`Integer`] that represents the exact number type `$ty`.
macro_rules! call_with_type {
    ($ty:expr, $function:ident($($argument:expr),*)) => {
        match $crate::Representation::from_type($ty) {
            $crate::Representation::Decimal128 => $function::<i128>($($argument),*),
            $crate::Representation::Decimal256 => $function::<arrow::datatypes::i256>($($argument),*),
            _ => $function::<i64>($($argument),*),
        }
    };
}
pub(crate) use call_with_type;

/// The digit counts before and after the point.
pub fn require_digits(ty: DataType) -> Result<(u32, u32)> {
    ty.get_digits().ok_or_else(|| build_invalid_plan_error(format!("{ty} is not an exact number type")))
}

pub fn compute_power_of_ten<T: Integer>(exponent: u32) -> Result<T> {
    T::from(10).pow_checked(exponent).map_err(|_| {
        build_invalid_plan_error(format!("10 to the power of {exponent} has more than {} digits", T::DIGITS))
    })
}

/// An inclusive range of unscaled values.
#[derive(Clone, Copy)]
pub struct Bounds<T> {
    min: T,
    max: T,
}

impl<T: Integer> Bounds<T> {
    /// A bound that `T` cannot hold becomes the bound of `T`.
    pub fn new(min: i256, max: i256) -> Self {
        Self {
            min: T::from_wide(min).unwrap_or(T::MIN_TOTAL_ORDER),
            max: T::from_wide(max).unwrap_or(T::MAX_TOTAL_ORDER),
        }
    }

    pub fn from_type(ty: DataType) -> Result<Self> {
        if let Some((min, max)) = ty.get_integer_range() {
            return Ok(Self::new(min.to_wide(), max.to_wide()));
        }
        let (integer_digits, scale) = require_digits(ty)?;
        let max = compute_power_of_ten::<i256>(integer_digits + scale)?.wrapping_sub(i256::ONE);
        Ok(Self::new(max.wrapping_neg(), max))
    }

    #[inline]
    pub fn contains(&self, value: T) -> bool {
        self.min <= value && value <= self.max
    }
}

/// Changes the width of unscaled values, each of which must fit in `T`.
pub fn convert_integers<T: Integer>(array: &ArrayRef) -> Result<ArrayRef> {
    fn convert_from<S: Integer, T: Integer>(array: &ArrayRef) -> Result<ArrayRef> {
        if S::REPRESENTATION == T::REPRESENTATION {
            return Ok(array.clone());
        }
        let values = ValueReader::<S>::new(array)?;
        let result =
            Rows::from_array(array).compute_values(|row| values.get_value(row).convert::<T>().ok_or(Cause::Overflow));
        ensure!(result.failures.is_none(), Internal, "a number has more digits than its type allows");
        Ok(result.values)
    }
    match array.data_type() {
        ArrowType::Decimal128(..) => convert_from::<i128, T>(array),
        ArrowType::Decimal256(..) => convert_from::<i256, T>(array),
        _ => convert_from::<i64, T>(array),
    }
}

/// Rounds half away from zero. `divisor` is not 0.
#[inline]
pub fn divide_rounded<T: Integer>(dividend: T, divisor: T) -> T {
    let quotient = dividend.div_wrapping(divisor);
    let remainder = dividend.sub_wrapping(quotient.mul_wrapping(divisor)).get_magnitude();
    match remainder >= divisor.get_magnitude().sub_wrapping(remainder) {
        true if (dividend < T::ZERO) == (divisor < T::ZERO) => quotient.add_wrapping(T::ONE),
        true => quotient.sub_wrapping(T::ONE),
        false => quotient,
    }
}
