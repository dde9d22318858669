//! The constants of PostgreSQL's binary format.

/// The signature, no flags, and no extension.
pub const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
/// 2000-01-01, from which dates and timestamps count, in days since 1970.
pub const EPOCH_DAY: i64 = 10_957;
pub const NUMERIC_BASE: u64 = 10_000;
pub const NUMERIC_NEGATIVE: u16 = 0x4000;
