//! The expressions that differ between engines. Unless it says otherwise, a method gives the same value on each.

mod mysql;
mod partial_stage;
mod postgres;

use rulebound_core::{Dialect, types::DataType};
use rulebound_plan::{
    documents::{Capability, Column, DatasourceProfile},
    logical::{Case, Direction, Pattern, Replacement, TimeUnit},
};
use rulebound_sql::{Order, mysql_row::RowColumn};

pub use self::{mysql::LOSSLESS_CHARSETS, partial_stage::infer_partial_stage_columns};
use super::graph::{ExpressionGraph, Term};

pub fn create_dialect_lowering(datasource: &DatasourceProfile) -> Box<dyn DialectLowering> {
    match datasource.dialect {
        Dialect::Postgres => Box::new(postgres::Postgres {
            has_builtin_case_mapping: datasource.capabilities.contains(&Capability::BuiltinCaseMapping),
        }),
        Dialect::Mysql => Box::new(mysql::Mysql),
    }
}

/// Between steps, text and uuids are text that compares by code point.
pub trait DialectLowering {
    /// The cost of an inner query, in the units of [`super::layers`].
    fn get_layer_cost(&self) -> usize;
    /// Whether a slow match on one value fails the statement.
    fn has_regex_time_limit(&self) -> bool;

    /// Casts a value that is known to fit.
    fn convert<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g>;
    fn build_constant<'g>(&self, graph: &'g ExpressionGraph, canonical: &str, ty: DataType) -> Term<'g>;
    /// The stored value, and the condition that it is valid for `ty` if the column can store invalid ones.
    fn read_column<'g>(&self, stored: Term<'g>, column: &Column, ty: DataType) -> (Term<'g>, Option<Term<'g>>);
    /// Converts a valid stored value to the representation that `ty` has between steps.
    fn convert_stored_value<'g>(&self, stored: Term<'g>, ty: DataType) -> Term<'g>;
    /// The values of the last stage and their types there. Text of a known maximum length is given as `varchar`.
    fn convert_for_stage<'g>(&self, values: Vec<(Term<'g>, RowColumn)>) -> Vec<(Term<'g>, DataType)>;
    /// The type as which values are grouped, so that all NULLs are one group.
    fn get_grouping_type(&self, ty: DataType) -> DataType;
    fn build_sort_keys<'g>(&self, value: Term<'g>, direction: Direction) -> Vec<(Term<'g>, Order)>;

    fn concat<'g>(&self, graph: &'g ExpressionGraph, parts: Vec<Term<'g>>) -> Term<'g>;
    fn trim<'g>(&self, text: Term<'g>) -> Term<'g>;
    fn change_case<'g>(&self, text: Term<'g>, case: Case) -> Term<'g>;
    /// `separator` must not be empty, and `index` starts at 1.
    fn split_part<'g>(&self, text: Term<'g>, separator: Term<'g>, index: Term<'g>) -> Term<'g>;
    fn matches<'g>(&self, text: Term<'g>, pattern: &str) -> Term<'g>;
    fn replace_matches<'g>(&self, text: Term<'g>, pattern: &str, replacement: &Replacement) -> Term<'g>;
    fn delete_characters<'g>(&self, text: Term<'g>, class: &rulebound_plan::logical::CharacterRanges) -> Term<'g>;
    /// An unmatched group gives NULL or empty text.
    fn extract_group<'g>(&self, text: Term<'g>, pattern: &Pattern, group: u32) -> Term<'g>;

    fn hash_sha256<'g>(&self, text: Term<'g>) -> Term<'g>;
    /// A bigint hash, which differs between engines.
    fn hash_group<'g>(&self, text: Term<'g>) -> Term<'g>;
    /// Likewise for a list of nullable texts, with at least 52 bits that stay independent when hashes are summed.
    /// `cursor`, an integer or a value with a date, is hashed with them.
    fn hash_key<'g>(
        &self,
        graph: &'g ExpressionGraph,
        texts: Vec<Term<'g>>,
        cursor: Option<(Term<'g>, DataType)>,
    ) -> Term<'g>;

    fn encode_hex<'g>(&self, bytes: Term<'g>) -> Term<'g>;
    fn build_json_object<'g>(&self, graph: &'g ExpressionGraph, entries: Vec<[Term<'g>; 2]>) -> Term<'g>;
    fn to_json_number<'g>(&self, value: Term<'g>) -> Term<'g>;
    fn to_json_boolean<'g>(&self, value: Term<'g>) -> Term<'g>;

    /// A fast test that accepts only digits, with an optional sign and point, within these digit counts.
    fn is_plain_number<'g>(&self, text: Term<'g>, integer_digits: u32, scale: u32) -> Term<'g>;
    /// `dividend` must not be negative, and `divisor` must be positive.
    fn divide_floor<'g>(&self, dividend: Term<'g>, divisor: Term<'g>) -> Term<'g>;
    /// Rounds the shortest decimal that reads back as the double.
    fn round_double<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g>;
    /// Text that reads back as the same double.
    fn format_double<'g>(&self, value: Term<'g>) -> Term<'g>;

    /// Parses a valid ISO timestamp that has an offset.
    fn parse_timestamptz<'g>(&self, text: Term<'g>) -> Term<'g>;
    /// ISO text with no offset, and no zeros at the end of a fraction.
    fn format_temporal<'g>(&self, value: Term<'g>, ty: DataType) -> Term<'g>;
    fn extract_date_part<'g>(&self, value: Term<'g>, unit: TimeUnit) -> Term<'g>;
    /// The microseconds within the second or within the minute, depending on the engine.
    fn extract_microseconds<'g>(&self, value: Term<'g>) -> Term<'g>;
    fn truncate_date<'g>(&self, value: Term<'g>, unit: TimeUnit, ty: DataType) -> Term<'g>;
    fn add_days<'g>(&self, value: Term<'g>, days: Term<'g>, ty: DataType) -> Term<'g>;
    fn count_days_between<'g>(&self, from: Term<'g>, to: Term<'g>) -> Term<'g>;
    /// Whole seconds since an epoch that depends on the engine.
    fn to_epoch_seconds<'g>(&self, value: Term<'g>) -> Term<'g>;
}
