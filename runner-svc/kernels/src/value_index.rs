//! Finds a value in a list of constants of any type.

use arrow::{
    array::{Array, AsArray, BooleanArray, LargeBinaryArray},
    datatypes::{DataType as ArrowType, ToByteSlice, i256},
};
use hashbrown::HashMap;
use rulebound_core::Result;

use crate::{
    Representation,
    operands::{Native, TextReader, build_type_error, downcast_booleans, get_row_mask},
};

/// Up to this many keys, comparing each is faster than hashing.
const MAX_LINEAR_KEYS: usize = 4;

/// Maps a key to its index in the list.
pub enum ValueIndex {
    Linear(Vec<(Box<[u8]>, usize)>),
    Hashed(HashMap<Box<[u8]>, usize>),
}

impl ValueIndex {
    /// Leaves out NULLs.
    pub fn from_array(array: &dyn Array) -> Result<Self> {
        let keys = KeyReader::new(array)?;
        let rows = (0..array.len()).filter(|row| array.is_valid(*row));
        Ok(Self::from_entries(rows.map(|row| (keys.get_key(row).into(), row)).collect()))
    }

    pub fn from_words(words: &[String]) -> Self {
        Self::from_entries(words.iter().map(|word| word.as_bytes().into()).zip(0..).collect())
    }

    fn from_entries(entries: Vec<(Box<[u8]>, usize)>) -> Self {
        match entries.len() <= MAX_LINEAR_KEYS {
            true => Self::Linear(entries),
            // Reversed, so that the first of two equal keys is kept.
            false => Self::Hashed(entries.into_iter().rev().collect()),
        }
    }

    #[inline]
    pub fn find_key(&self, key: &[u8]) -> Option<usize> {
        match self {
            Self::Linear(entries) => entries.iter().find(|(candidate, _)| **candidate == *key).map(|entry| entry.1),
            Self::Hashed(indices) => indices.get(key).copied(),
        }
    }
}

/// Reads each value as bytes that are equal exactly if the values are. Text and binary values are their own bytes.
pub struct KeyReader<'a> {
    keys: Keys<'a>,
    row_mask: usize,
}

enum Keys<'a> {
    Boolean(&'a BooleanArray),
    FixedWidth { bytes: &'a [u8], width: usize },
    Text(TextReader<'a>),
    Binary(&'a LargeBinaryArray),
}

impl<'a> KeyReader<'a> {
    pub fn new(array: &'a dyn Array) -> Result<Self> {
        fn read_fixed_width<T: Native>(array: &dyn Array) -> Option<Keys<'_>> {
            let bytes = array.as_primitive_opt::<T::Primitive>()?.values().to_byte_slice();
            Some(Keys::FixedWidth { bytes, width: size_of::<T>() })
        }
        let keys = match array.data_type() {
            ArrowType::Boolean => Some(Keys::Boolean(downcast_booleans(array)?)),
            ArrowType::Int64 => read_fixed_width::<i64>(array),
            ArrowType::Decimal128(..) => read_fixed_width::<i128>(array),
            ArrowType::Decimal256(..) => read_fixed_width::<i256>(array),
            ArrowType::Float64 => read_fixed_width::<f64>(array),
            ArrowType::LargeBinary => array.as_binary_opt().map(Keys::Binary),
            _ => Some(Keys::Text(TextReader::new(array)?)),
        };
        let keys = keys.ok_or_else(|| build_type_error(array, Representation::Text))?;
        Ok(Self { keys, row_mask: get_row_mask(array.len()) })
    }

    /// Unspecified for NULL.
    #[inline]
    pub fn get_key(&self, row: usize) -> &'a [u8] {
        let row = row & self.row_mask;
        match self.keys {
            Keys::Boolean(array) if array.value(row) => &[1],
            Keys::Boolean(_) => &[0],
            Keys::FixedWidth { bytes, width } => bytes.get(row * width..(row + 1) * width).unwrap_or_default(),
            Keys::Text(text) => text.get_value(row).as_bytes(),
            Keys::Binary(array) => array.value(row),
        }
    }
}
