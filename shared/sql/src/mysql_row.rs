//! Column types that keep every possible row of an InnoDB table within MySQL's two row size limits.

use rulebound_core::types::DataType;

/// The server's limit, toward which a `VARCHAR` counts in full and a `LONGTEXT` as a pointer.
const MAX_ROW_BYTES: u64 = 65_535;
/// InnoDB's limit on the part of a row that stays in a 16 KiB page, less the record header and system columns.
const MAX_IN_PAGE_BYTES: u64 = 8_125 - 24;
/// InnoDB keeps a value of up to 40 bytes in the page, whatever its type. It also has a length byte.
const OFF_PAGE_COLUMN_BYTES: u64 = 41;
/// The longest `VARCHAR` that takes no more of the page than a `LONGTEXT` can.
pub const MAX_COMPACT_VARCHAR_LENGTH: u32 = 10;
pub const MAX_KEY_BYTES: u64 = 3_072;

/// What a column of type `ty` counts toward [`MAX_KEY_BYTES`].
pub fn get_key_bytes(ty: DataType) -> u64 {
    match ty {
        DataType::Varchar(length) => 4 * u64::from(length),
        _ => RowColumn { ty, is_key: true }.get_row_bytes(),
    }
}

#[derive(Clone, Copy)]
pub struct RowColumn {
    pub ty: DataType,
    pub is_key: bool,
}

impl RowColumn {
    fn get_row_bytes(self) -> u64 {
        match self.ty {
            DataType::Varchar(length) => 4 * u64::from(length) + 2,
            DataType::Uuid => 4 * 36,
            DataType::Text | DataType::Json | DataType::Binary => 12,
            DataType::Decimal { precision, scale } => {
                [precision.saturating_sub(scale), scale].iter().map(|digits| u64::from(*digits * 4).div_ceil(9)).sum()
            }
            DataType::Boolean => 1,
            DataType::Smallint => 2,
            DataType::Date => 3,
            DataType::Integer => 4,
            DataType::Time => 6,
            DataType::Bigint | DataType::Double | DataType::Timestamp | DataType::Timestamptz => 8,
        }
    }

    fn get_in_page_bytes(self) -> u64 {
        match self.ty {
            // Only a column that can exceed 255 bytes, and is not in the primary key, can be moved off the page.
            DataType::Varchar(length @ ..=63) => 4 * u64::from(length) + 1,
            _ if self.is_key => self.get_row_bytes(),
            DataType::Varchar(_) | DataType::Text | DataType::Json | DataType::Binary | DataType::Uuid => {
                OFF_PAGE_COLUMN_BYTES
            }
            _ => self.get_row_bytes(),
        }
    }
}

/// Changes non-key `varchar` columns to `text`, largest first, until the row fits with `reserved_bytes` to spare.
/// Returns whether it fits.
pub fn fit_row(columns: &mut [RowColumn], reserved_bytes: u64) -> bool {
    let overhead_bytes = reserved_bytes + (columns.len() as u64).div_ceil(8);
    let mut apply_limit = |max_bytes: u64, get_bytes: fn(RowColumn) -> u64| {
        let mut total_bytes = overhead_bytes + columns.iter().copied().map(get_bytes).sum::<u64>();
        let mut candidates: Vec<&mut RowColumn> =
            columns.iter_mut().filter(|column| !column.is_key && column.ty.is_text()).collect();
        candidates.sort_by_key(|column| std::cmp::Reverse(get_bytes(**column)));
        for column in candidates {
            let as_text = RowColumn { ty: DataType::Text, ..*column };
            let saved_bytes = get_bytes(*column).saturating_sub(get_bytes(as_text));
            if total_bytes > max_bytes && saved_bytes > 0 {
                (*column, total_bytes) = (as_text, total_bytes - saved_bytes);
            }
        }
        total_bytes <= max_bytes
    };
    apply_limit(MAX_ROW_BYTES, RowColumn::get_row_bytes) & apply_limit(MAX_IN_PAGE_BYTES, RowColumn::get_in_page_bytes)
}
