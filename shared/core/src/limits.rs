//! Input limits, set well above typical use. docs/errors.md lists them.

pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
pub const MAX_FILE_BYTES: usize = 2 << 20;
/// Counted after aliases are expanded.
pub const MAX_YAML_NODES: usize = 200_000;
pub const MAX_YAML_DEPTH: usize = 32;
pub const MAX_RULES: usize = 500;
pub const MAX_STEPS: usize = 1_000;
pub const MAX_COLUMNS: usize = 1_000;
pub const MAX_LOOKUPS: usize = 32;
pub const MAX_MAPPINGS: usize = 10_000;
pub const MAX_EXPRESSION_BYTES: usize = 128 << 10;
/// Names, keywords, operators and brackets; the values of a list do not count.
pub const MAX_EXPRESSION_TOKENS: usize = 2_000;
/// Each pair of parentheses adds a level, as does each operator in a chain of additions.
pub const MAX_EXPRESSION_DEPTH: usize = 250;
pub const MAX_PATTERN_BYTES: usize = 2_000;
pub const MAX_REQUEST_ID_BYTES: usize = 1_024;
pub const MAX_PLAN_BYTES: usize = 32 << 20;
/// Both wire protocols encode a statement's parameter count in 16 bits.
pub const MAX_STATEMENT_PARAMETERS: usize = 65_000;
