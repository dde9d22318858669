//! Names, types, values, limits and errors. No I/O.

mod dialect;
pub mod error;
pub mod host;
pub mod limits;
pub mod names;
pub mod time;
pub mod types;
pub mod value;

pub use dialect::Dialect;
pub use error::{Error, Reason, Result};
