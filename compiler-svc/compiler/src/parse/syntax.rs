//! The syntax trees of flow and deployment files. A rule version stores these types as JSON.

use std::{fmt, str::FromStr};

use rulebound_core::{
    keywords,
    names::{Label, Name},
    serde_as_text,
    types::DataType,
};
use rulebound_plan::{
    documents::{Strategy, Threshold},
    logical::{Case, OnFailure},
};
use serde::{Deserialize, Serialize};

use super::{
    ExpressionText, Literal, OrderedMap, Recovered, Spanned,
    fields::Shorthand,
    schema::{JsonSchema, Property, SchemaDefinitions},
};

/// Declares structs that reject unknown keys. Keys after `;` are optional, and are not serialized at their default. A
/// key's doc comment is its description in the JSON Schema.
macro_rules! sections {
    ($(struct $name:ident {
        $($(#[doc = $doc:literal])* $(#[serde($attribute:ident = $key_name:literal)])? $field:ident: $type:ty),*;
        $($(#[doc = $doc_:literal])* $(#[serde($attribute_:ident = $key_name_:literal)])? $field_:ident: $type_:ty,)*
    })*) => {$(
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name {
            $($(#[serde($attribute = $key_name)])? pub $field: $type,)*
            $($(#[serde($attribute_ = $key_name_)])? #[serde(default, skip_serializing_if = "OptionalField::is_unset")] pub $field_: $type_,)*
        }

        impl JsonSchema for $name {
            fn describe(schema: &mut SchemaDefinitions) -> serde_json::Value {
                schema.define_object(stringify!($name), &[
                    $(Property::new::<$type>(stringify!($field), concat!($($doc),*), true)$(.$attribute($key_name))?,)*
                    $(Property::new::<$type_>(stringify!($field_), concat!($($doc_),*), false)$(.$attribute_($key_name_))?,)*
                ])
            }
        }
    )*};
}

pub type Columns = Vec<Spanned<Name>>;
pub type Expression = Spanned<ExpressionText>;
pub type Steps = Vec<Spanned<Recovered<Step>>>;

pub type Rows = Vec<OrderedMap<Name, Spanned<Literal>>>;

sections! {
    struct Flow {
        /// The flow's name, by which a deployment refers to it.
        flow: Label,
        /// What rules read and write. A deployment gives each a table.
        datasets: OrderedMap<Label, Recovered<Dataset>>,
        /// Each cleans one dataset into another, or checks one.
        rules: Spanned<OrderedMap<Label, Recovered<Rule>>>;
        /// Examples that `rulebound test` runs. They are not part of a rule's version.
        tests: OrderedMap<String, Recovered<Test>>,
    }

    struct Dataset {
        /// Each column's type, optionally with `not null`. A source lists only those that are used.
        columns: OrderedMap<Name, Recovered<ColumnType>>;
        /// The columns that identify a row of a target.
        key: Columns,
    }

    struct Rule {
        /// The dataset that it reads.
        from: Spanned<Label>;
        /// The dataset that it writes. Its columns are picked by name after the last step.
        into: Option<Spanned<Label>>,
        /// How the result reaches the target; `upsert` by default.
        write: Option<Spanned<Strategy>>,
        /// The part of the target that `partition_replace` replaces.
        partition: Option<Spanned<Partition>>,
        /// Lets `replace` empty the target, and disables the default of `max_deleted`.
        allow_empty: bool,
        /// A row count, or a percentage such as `10%`. A run that exceeds it writes nothing.
        max_rejected: Option<Spanned<Threshold>>,
        /// The net number of rows, or percentage of the rows in scope, that a run may delete. A run that exceeds it
        /// writes nothing.
        max_deleted: Option<Spanned<Threshold>>,
        /// What happens to a row that does not fit its source or target; `fail` by default.
        on_misfit: Option<OnFailure>,
        /// Reads only what changed: `changes` on PostgreSQL, or by a cursor.
        incremental: Option<Spanned<Shorthand<Incremental>>>,
        /// Typed values that a run is given. Expressions say `:name`.
        parameters: OrderedMap<Label, Shorthand<Parameter>>,
        /// Applied in order. A row that a step drops or fails skips the later steps.
        steps: Steps,
        /// Quality checks, in a rule with no `into`.
        checks: Vec<Spanned<Recovered<Check>>>,
    }

    struct Incremental {;
        /// By PostgreSQL's transaction ids.
        changes: bool,
        /// A timestamp, date or integer column that every change increases.
        cursor: Option<Spanned<Name>>,
        /// How late a change may commit; `10m` by default, and 0 for an integer.
        lookback: Option<Spanned<String>>,
    }

    struct Partition {;
        /// Replaces the rows that share these columns with a row of the result.
        by: Columns,
        /// Replaces the rows with this column in a window.
        column: Option<Spanned<Name>>,
        /// The parameter at which the window starts.
        from: Option<Spanned<Label>>,
        /// The parameter before which it ends.
        to: Option<Spanned<Label>>,
    }

    struct Parameter {
        #[serde(rename = "type")]
        ty: DataType;
        default: Option<Spanned<Literal>>,
    }

    struct Step {;
        /// Keeps the rows for which a condition is true.
        filter: Option<Expression>,
        /// Fails the rows for which a condition is not true.
        assert: Option<Expression>,
        /// Adds or replaces columns, in order.
        derive: Option<OrderedMap<Name, Expression>>,
        /// Changes a column's type, and fails the rows that do not fit.
        cast: Option<Cast>,
        /// Trims text, collapses its spaces, changes its case or makes it NULL.
        normalize_text: Option<NormalizeText>,
        /// Replaces every match of a pattern.
        regex_replace: Option<RegexReplace>,
        /// Replaces NULL.
        fill_null: Option<FillNull>,
        /// Replaces the listed values.
        map_values: Option<MapValues>,
        /// Keeps the first row of each key.
        deduplicate: Option<Deduplicate>,
        /// Takes columns from the matching row of another dataset.
        lookup: Option<Lookup>,
        /// Produces one row for each group.
        aggregate: Option<Aggregate>,
        /// Hides a column's values, in the quarantine and previews too.
        mask: Option<Mask>,
        /// Labels the step in counts and in the quarantine.
        name: Option<Spanned<Label>>,
        /// What happens to a row that it fails; `fail` by default.
        on_failure: Option<Spanned<OnFailure>>,
    }

    struct Cast {
        #[serde(alias = "column")]
        columns: Columns,
        to: DataType;
        /// Values that are converted to NULL.
        null_values: Vec<Spanned<String>>,
        /// In strftime style, such as `%d/%m/%Y`. The first that matches is used.
        #[serde(alias = "format")]
        formats: Vec<Spanned<String>>,
        /// Rounds a value that has more decimal places than the type.
        round: bool,
        thousands: Option<Spanned<String>>,
        decimal_mark: Option<Spanned<String>>,
        true_values: Vec<String>,
        false_values: Vec<String>,
    }

    struct NormalizeText {
        #[serde(alias = "column")]
        columns: Columns;
        trim: bool,
        collapse_spaces: bool,
        case: Option<Case>,
        /// Values that are converted to NULL.
        null_values: Vec<Spanned<String>>,
    }

    struct RegexReplace {
        #[serde(alias = "column")]
        columns: Columns,
        pattern: Spanned<String>,
        /// `$1` is a group.
        with: Spanned<Literal>;
    }

    struct FillNull {
        #[serde(alias = "column")]
        columns: Columns,
        value: Spanned<Literal>;
    }

    struct MapValues {
        #[serde(alias = "column")]
        columns: Columns,
        values: OrderedMap<Literal, Spanned<Literal>>;
        /// Without it, other values stay.
        default: Option<Spanned<Literal>>,
    }

    struct Deduplicate {
        by: Columns;
        /// Expressions, such as `updated_at desc`. Ties are broken by all other columns.
        order_by: Vec<Expression>,
    }

    struct Lookup {
        dataset: Spanned<Label>,
        /// Maps each column of the input to the column of `dataset` that it must equal.
        #[serde(rename = "match")]
        on: OrderedMap<Name, Spanned<Name>>;
        /// Maps each new column to the column of `dataset` that it is copied from.
        take: OrderedMap<Name, Spanned<Name>>,
        /// Applied to the rows of `dataset` before the join.
        steps: Steps,
        /// Keeps a row that has no match, with NULL in the new columns.
        optional: bool,
    }

    struct Aggregate {
        by: Columns;
        /// Expressions such as `sum(amount)`.
        measures: OrderedMap<Name, Expression>,
    }

    struct Mask {
        #[serde(alias = "column")]
        columns: Columns,
        method: MaskMethod;
        keep_first: Option<u32>,
        keep_last: Option<u32>,
    }

    struct Check {;
        /// Written `{}`. Measures the rows.
        row_count: Option<Bounds>,
        /// Measures the rows with a NULL in any of these columns.
        not_null: Option<Columns>,
        /// Measures the rows for which a condition is not true.
        assert: Option<Expression>,
        /// Measures the rows that share these columns with another.
        unique: Option<Columns>,
        /// Measures the rows whose key another dataset lacks.
        references: Option<References>,
        /// Measures the age of this column's latest value.
        freshness: Option<Spanned<Name>>,
        /// An aggregate expression.
        measure: Option<Expression>,
        name: Option<Spanned<Label>>,
        /// Restricts the check to the rows for which this condition is true.
        when: Option<Expression>,
        /// The bounds outside which it warns. A bare value means `above`.
        warn: Option<Shorthand<Bounds>>,
        /// The bounds outside which it fails.
        fail: Option<Shorthand<Bounds>>,
    }

    struct References {
        dataset: Spanned<Label>,
        /// Maps each column of the input to the column of `dataset` that it must equal.
        #[serde(rename = "match")]
        on: OrderedMap<Name, Spanned<Name>>;
    }

    struct Bounds {;
        below: Option<String>,
        above: Option<String>,
    }

    struct Test {
        /// The rows of each dataset that the rule reads. A column that is left out is NULL.
        given: OrderedMap<Label, Rows>;
        /// May be left out if the flow has one rule.
        rule: Option<Spanned<Label>>,
        parameters: OrderedMap<Label, Spanned<Literal>>,
        /// The expected output rows, in any order. Only the columns that they name are compared.
        expect: Option<Rows>,
        /// How many rows must be rejected for each reason: a step's name, or else a cause.
        reasons: Option<OrderedMap<String, u32>>,
        /// The checks that must not pass.
        checks: OrderedMap<String, CheckOutcome>,
        /// The reason with which the run must fail, such as ROWS_FAILED.
        fails: Option<Spanned<String>>,
    }

    struct Deployment {
        /// The name by which it is run.
        deployment: Label,
        flow: Spanned<Label>,
        /// The datasource and relation of each dataset of the flow.
        datasets: Spanned<OrderedMap<Label, Recovered<Location>>>;
        /// `schema.table`, in the target's datasource. Needed if any row can be quarantined.
        quarantine: Option<Spanned<String>>,
        /// Where rules are evaluated: `arrow` in the runner, `pushdown` in the database. `auto` chooses for each rule.
        backend: Option<BackendChoice>,
    }

    struct Location {
        /// A name in the runner's configuration.
        datasource: Spanned<Label>,
        /// `schema.table`, or `database.table` on MySQL.
        relation: Spanned<String>;
        /// Lets foreign keys of other tables delete or change their rows when this target is written.
        allow_cascade: bool,
    }
}

keywords! {
    pub enum CheckOutcome {
        Passed = "passed",
        Warned = "warned",
        Failed = "failed",
    }
}

keywords! {
    pub enum BackendChoice {
        Auto = "auto",
        Arrow = "arrow",
        Pushdown = "pushdown",
    }
}

keywords! {
    pub enum MaskMethod {
        Redact = "redact",
        Partial = "partial",
        Hash = "hash",
    }
}

/// A type, optionally followed by `not null`.
#[derive(Clone, Copy, Debug)]
pub struct ColumnType {
    pub ty: DataType,
    pub not_null: bool,
}

impl FromStr for ColumnType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words = text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let type_text = words.strip_suffix(" not null");
        Ok(Self { ty: type_text.unwrap_or(&words).parse()?, not_null: type_text.is_some() })
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.ty, if self.not_null { " not null" } else { "" })
    }
}

serde_as_text!(ColumnType);

impl FromStr for Parameter {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { ty: text.parse()?, default: None })
    }
}

impl FromStr for Incremental {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.eq_ignore_ascii_case("changes") {
            true => Ok(Self { changes: true, cursor: None, lookback: None }),
            false => Err(format!("`{text}` is not an incremental mode; write `changes`, or `{{cursor: COLUMN}}`")),
        }
    }
}

impl FromStr for Bounds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self { below: None, above: Some(text.into()) })
    }
}

trait OptionalField {
    fn is_unset(&self) -> bool;
}

impl OptionalField for bool {
    fn is_unset(&self) -> bool {
        !self
    }
}

impl<T> OptionalField for Option<T> {
    fn is_unset(&self) -> bool {
        self.is_none()
    }
}

impl<T> OptionalField for Vec<T> {
    fn is_unset(&self) -> bool {
        self.is_empty()
    }
}

impl<K: PartialEq, V> OptionalField for OrderedMap<K, V> {
    fn is_unset(&self) -> bool {
        self.is_empty()
    }
}
