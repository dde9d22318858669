//! A row of a query result.

use std::ops::Range;

use rulebound_core::{Reason, Result};

/// Every value is read as text.
#[derive(Default)]
pub struct Row {
    /// All values concatenated, so that a streamed row needs two allocations.
    text: String,
    values: Vec<Option<Range<usize>>>,
}

impl Row {
    pub fn from_values<'a, E>(values: impl ExactSizeIterator<Item = Result<Option<&'a str>, E>>) -> Result<Self, E> {
        let mut row = Self { text: String::with_capacity(16 * values.len()), values: Vec::with_capacity(values.len()) };
        for value in values {
            let (start, value) = (row.text.len(), value?);
            row.text.push_str(value.unwrap_or_default());
            row.values.push(value.map(|_| start..row.text.len()));
        }
        Ok(row)
    }

    pub fn get_concatenated_text(&self) -> &str {
        &self.text
    }

    pub fn iter_values(&self) -> impl Iterator<Item = Option<String>> {
        (0..self.values.len()).map(|index| self.get_optional_text(index).map(Into::into))
    }

    pub fn get_optional_text(&self, index: usize) -> Option<&str> {
        self.text.get(self.values.get(index)?.clone()?)
    }

    /// NULL reads as the empty string.
    pub fn get_text(&self, index: usize) -> &str {
        self.get_optional_text(index).unwrap_or_default()
    }

    pub fn parse_count(&self, index: usize) -> Result<u64> {
        self.parse_number(index)
    }

    pub fn parse_number<T: std::str::FromStr>(&self, index: usize) -> Result<T> {
        self.get_text(index).parse().map_err(|_| {
            Reason::DatabaseError.with_message(format!("column {index} of a query result is not a number"))
        })
    }
}
