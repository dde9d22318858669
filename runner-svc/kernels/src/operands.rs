//! Typed access to the operands of a kernel. An array of length 1 is a scalar: its value applies to every row.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, BooleanArray, Datum, LargeStringArray, PrimitiveArray, UInt32Array},
    buffer::NullBuffer,
    compute::take,
    datatypes::{ArrowNativeType, ArrowPrimitiveType, Decimal128Type, Decimal256Type, Float64Type, Int64Type, i256},
    error::ArrowError,
};
use rulebound_core::{Error, Reason, Result};

use crate::{FallibleArray, Representation, rows::Rows};

/// An operation that needs all of its operands. Its caller adds their failures, and sets each failed row to NULL.
pub type Kernel = Box<dyn Fn(&Operands) -> Result<FallibleArray> + Send + Sync>;

pub fn box_kernel(kernel: impl Fn(&Operands) -> Result<FallibleArray> + Send + Sync + 'static) -> Kernel {
    Box::new(kernel)
}

pub struct Operands {
    pub arrays: Vec<ArrayRef>,
    /// 1 if every operand is a scalar.
    pub row_count: usize,
}

impl Operands {
    pub fn get_array(&self, index: usize) -> Result<&ArrayRef> {
        let build_error = || Reason::Internal.with_message(format!("a kernel has no operand at index {index}"));
        self.arrays.get(index).ok_or_else(build_error)
    }

    pub fn get_text(&self, index: usize) -> Result<TextReader<'_>> {
        TextReader::new(self.get_array(index)?)
    }

    pub fn get_values<T: Native>(&self, index: usize) -> Result<ValueReader<'_, T>> {
        ValueReader::new(self.get_array(index)?)
    }

    /// The rows of a result that is NULL wherever an operand is.
    pub fn get_rows(&self) -> Rows {
        let add_nulls = |nulls: Option<NullBuffer>, array: &ArrayRef| match array.null_count() {
            0 => nulls,
            _ if array.len() == 1 => Some(NullBuffer::new_null(self.row_count)),
            _ => NullBuffer::union(nulls.as_ref(), array.nulls()),
        };
        Rows { count: self.row_count, nulls: self.arrays.iter().fold(None, add_nulls) }
    }
}

/// The Rust type of a fixed-width [`Representation`].
pub trait Native: ArrowNativeType {
    type Primitive: ArrowPrimitiveType<Native = Self>;
    const REPRESENTATION: Representation;

    fn build_array(values: Vec<Self>, nulls: Option<NullBuffer>) -> ArrayRef {
        let array = PrimitiveArray::<Self::Primitive>::new(values.into(), nulls);
        Arc::new(array.with_data_type(Self::REPRESENTATION.get_arrow_type()))
    }
}

macro_rules! implement_native {
    ($($native:ty, $primitive:ty, $representation:ident;)*) => {$(
        impl Native for $native {
            type Primitive = $primitive;
            const REPRESENTATION: Representation = Representation::$representation;
        }
    )*};
}

implement_native! {
    i64, Int64Type, Int64;
    i128, Decimal128Type, Decimal128;
    i256, Decimal256Type, Decimal256;
    f64, Float64Type, Float64;
}

/// `row & mask` is the index of a row's value in an array of `length` values.
pub fn get_row_mask(length: usize) -> usize {
    if length == 1 { 0 } else { usize::MAX }
}

#[derive(Clone, Copy)]
pub struct ValueReader<'a, T> {
    values: &'a [T],
    row_mask: usize,
}

impl<'a, T: Native> ValueReader<'a, T> {
    pub fn new(array: &'a dyn Array) -> Result<Self> {
        let typed =
            array.as_primitive_opt::<T::Primitive>().ok_or_else(|| build_type_error(array, T::REPRESENTATION))?;
        Ok(Self { values: typed.values(), row_mask: get_row_mask(array.len()) })
    }

    /// Unspecified for NULL.
    #[inline]
    pub fn get_value(&self, row: usize) -> T {
        self.values.get(row & self.row_mask).copied().unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub struct TextReader<'a> {
    array: &'a LargeStringArray,
    row_mask: usize,
}

impl<'a> TextReader<'a> {
    pub fn new(array: &'a dyn Array) -> Result<Self> {
        let array = array.as_string_opt().ok_or_else(|| build_type_error(array, Representation::Text))?;
        Ok(Self { array, row_mask: get_row_mask(array.len()) })
    }

    /// Unspecified for NULL.
    #[inline]
    pub fn get_value(&self, row: usize) -> &'a str {
        self.array.value(row & self.row_mask)
    }

    pub fn get_nullable(&self, row: usize) -> Option<&'a str> {
        self.array.is_valid(row & self.row_mask).then(|| self.get_value(row))
    }

    pub fn is_scalar(&self) -> bool {
        self.row_mask == 0
    }

    /// The bytes of all values.
    pub fn get_bytes(&self) -> &'a [u8] {
        let offsets = self.array.value_offsets();
        let range = offsets.first().zip(offsets.last()).map(|(start, end)| start.as_usize()..end.as_usize());
        range.and_then(|range| self.array.value_data().get(range)).unwrap_or_default()
    }
}

pub fn downcast_booleans(array: &dyn Array) -> Result<&BooleanArray> {
    array.as_boolean_opt().ok_or_else(|| build_type_error(array, Representation::Boolean))
}

/// Tells Arrow's kernels whether an array is a scalar.
pub struct ArrayOrScalar<'a>(pub &'a dyn Array);

impl Datum for ArrayOrScalar<'_> {
    fn get(&self) -> (&dyn Array, bool) {
        (self.0, self.0.len() == 1)
    }
}

/// Repeats a scalar. Any other array is returned unchanged.
pub fn broadcast_array(array: ArrayRef, row_count: usize) -> Result<ArrayRef> {
    if array.len() == row_count {
        return Ok(array);
    }
    take(&array, &UInt32Array::from_value(0, row_count), None).map_err(convert_arrow_error)
}

pub fn build_type_error(array: &dyn Array, expected: Representation) -> Error {
    let (actual, expected) = (array.data_type(), expected.get_arrow_type());
    Reason::Internal.with_message(format!("a kernel received an array of type {actual}, and expected {expected}"))
}

pub fn convert_arrow_error(error: ArrowError) -> Error {
    Reason::Internal.with_message(format!("an Arrow kernel failed: {error}"))
}
