//! An in-memory interpreter of the rule language, the oracle of the differential tests. It uses the compiler's parser
//! and type checker, and none of its lowering.

mod casts;
mod differential;
pub mod edge_case_values;
mod expression;
mod generator;
mod interpreter;
mod value;

pub use differential::{CaseGenerator, Comparison, DEFAULT_SOURCE_ROW_COUNT, DifferentialTester, Timings};
pub use expression::{Row, change_case, evaluate_expression};
pub use generator::{COLUMNS, Generator, check_rule};
pub use value::Value;
