//! Regular expressions: parsed with regex-syntax, checked for portability between the engines, and printed for each.

mod analysis;
mod parse;
mod portability;
mod print;

pub use analysis::{is_one_pass, negate_class};
pub use parse::{parse_pattern, parse_replacement, require_groups};
pub use portability::check_portability;
pub use print::{escape_character, format_class, format_pattern, format_replacement, get_end_anchor, get_wildcard};
