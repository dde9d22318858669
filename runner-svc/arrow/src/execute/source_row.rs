//! Formats `source_row`. The database parses the text, and must get the document that `pushdown` builds, because a
//! quarantined row's fingerprint depends on it.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, Int64Array, LargeStringArray, LargeStringBuilder, RecordBatch},
    buffer::BooleanBuffer,
    datatypes::Int64Type,
};
use bigdecimal::{BigDecimal, FromPrimitive};
use rulebound_core::{Dialect, Result, types::DataType};
use rulebound_kernels::ValueFormatter;

use super::frame::Frame;
use crate::{
    batches::build_batch,
    errors::build_internal_error,
    physical::{SourceRowEntry, SourceRowLayout},
};

struct EntryFormatter<'a> {
    /// The quoted name and a colon.
    key: String,
    ty: DataType,
    values: ValueFormatter<'a>,
    stored_text: Option<&'a LargeStringArray>,
}

/// Returns the outcome code, `source_row` and group number of each of `rows`.
pub fn build_retained_rows(
    layout: &SourceRowLayout,
    frame: &Frame,
    rows: &BooleanBuffer,
    code: u32,
) -> Result<RecordBatch> {
    let build_formatter = |SourceRowEntry { name, ty, value, stored_text }: &SourceRowEntry| {
        Ok(EntryFormatter {
            key: format!("{}:", serde_json::Value::from(&**name)),
            ty: *ty,
            values: ValueFormatter::new(frame.get_column(*value)?, ty.without_length())?,
            stored_text: stored_text.and_then(|slot| frame.columns.get(&slot)?.as_string_opt()),
        })
    };
    let formatters: Vec<EntryFormatter> = layout.entries.iter().map(build_formatter).collect::<Result<_>>()?;
    let row_count = rows.count_set_bits();
    let (mut documents, mut document, mut text) =
        (LargeStringBuilder::with_capacity(row_count, 0), Vec::new(), String::new());
    for row in rows.set_indices() {
        document.clear();
        document.push(b'{');
        for (index, formatter) in formatters.iter().enumerate() {
            document.extend((index > 0).then_some(b','));
            document.extend_from_slice(formatter.key.as_bytes());
            formatter.append_json(layout, row, &mut text, &mut document).map_err(build_internal_error)?;
        }
        document.push(b'}');
        documents.append_value(str::from_utf8(&document).map_err(build_internal_error)?);
    }
    let groups = layout.group.and_then(|slot| frame.columns.get(&slot)?.as_primitive_opt::<Int64Type>());
    let groups: Int64Array = rows.set_indices().map(|row| groups.map(|groups| groups.value(row))).collect();
    let columns: [ArrayRef; 3] =
        [Arc::new(Int64Array::from_value(code.into(), row_count)), Arc::new(documents.finish()), Arc::new(groups)];
    build_batch(columns.into(), row_count)
}

impl EntryFormatter<'_> {
    /// `text` is a buffer.
    fn append_json(
        &self,
        layout: &SourceRowLayout,
        row: usize,
        text: &mut String,
        document: &mut Vec<u8>,
    ) -> serde_json::Result<()> {
        text.clear();
        let has_value = self.values.append_value(row, text);
        let stored_text = self.stored_text.filter(|texts| texts.is_valid(row) && !(has_value && layout.is_imported));
        let is_number = |stored: &str| stored.ends_with(|c: char| c.is_ascii_digit());
        match (stored_text.map(|texts| texts.value(row)), self.ty) {
            (Some(stored), ty)
                if ty == DataType::Boolean || ty.is_integer() && !layout.is_imported && is_number(stored) =>
            {
                document.extend_from_slice(stored.as_bytes());
            }
            (Some(stored), _) => serde_json::to_writer(document, stored)?,
            (None, _) if !has_value => document.extend_from_slice(b"null"),
            (None, DataType::Boolean | DataType::Smallint | DataType::Integer | DataType::Bigint) => {
                document.extend_from_slice(text.as_bytes());
            }
            (None, DataType::Double) => match layout.dialect {
                Dialect::Postgres => {
                    document.extend_from_slice(format_postgres_double(text).as_deref().unwrap_or(text).as_bytes())
                }
                // MySQL would parse the number as a neighbouring double. A statement converts this form.
                Dialect::Mysql => serde_json::to_writer(document, &[text])?,
            },
            (None, _) => serde_json::to_writer(document, text)?,
        }
        Ok(())
    }
}

/// Of two shortest decimals PostgreSQL prints the even one. It prints none that lies halfway between two doubles, as
/// the shortest can from 2^53.
fn format_postgres_double(shortest: &str) -> Option<String> {
    let value = shortest.parse::<f64>().ok()?;
    let is_midpoint = |text: &str| {
        let get_midpoint = |other| Some((BigDecimal::from_f64(other)? + BigDecimal::from_f64(value)?).half());
        value.abs() >= 2_f64.powi(53)
            && [value.next_down(), value.next_up()].map(get_midpoint).contains(&Some(text.parse().unwrap_or_default()))
    };
    let decimal_places = shortest.bytes().take_while(|byte| *byte != b'e').filter(u8::is_ascii_digit).skip(1).count();
    let rounded = (decimal_places..17).map(|digits| format!("{value:.digits$e}"));
    let mut candidates = rounded.clone().take(1).chain([shortest.into()]).chain(rounded.skip(1));
    candidates.find(|text| text.parse() == Ok(value) && !is_midpoint(text))
}
