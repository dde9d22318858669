//! Generates random rules by rejection sampling: a random step is kept if the type checker accepts it.

use fastrand::Rng;
use rulebound_compiler_core::language::{Action, CheckedRule, RuleBody, Step, is_portable};
use rulebound_core::types::DataType;
use serde_json::{Value as Json, json};

use super::edge_case_values;

#[rustfmt::skip]
pub const COLUMNS: [(&str, &str); 15] = [
    ("id", "integer"), ("word", "text"), ("other", "text"), ("numeral", "text"), ("dated", "text"), ("small", "smallint"), ("mid", "integer"),
    ("big", "bigint"), ("money", "decimal(12,3)"), ("real", "double"), ("flag", "boolean"), ("due", "date"), ("seen", "timestamp"),
    ("zoned", "timestamptz"), ("clock", "time"),
];

#[rustfmt::skip]
const TYPES: &[&str] = &[
    "boolean", "smallint", "integer", "bigint", "decimal(5,2)", "decimal(3,3)", "decimal(38,10)", "double", "text", "varchar(4)", "date", "time",
    "timestamp", "timestamptz", "uuid",
];
#[rustfmt::skip]
const FORMATS: &[&str] = &[
    "%m/%d/%y", "%d/%m/%y", "%d/%m/%Y", "%I:%M %p", "%H:%M", "%T%.f", "%d %b %Y", "%B %d, %Y", "%Y%m%d", "%d.%m.%Y %H:%M", "%FT%T%z", "%F %T.%f %z",
];

/// Expression templates by result kind. `T` is text, `N` a number, `I` an integer, `B` a condition, `D` a date or
/// timestamp, `X` one kind for the whole template, `#` a small number, `R` a pattern and `Y` a type.
#[rustfmt::skip]
const TEMPLATES: &[(char, &[&str])] = &[
    ('T', &["T || T", "lower(T)", "upper(T)", "trim(T)", "substring(T, I)", "substring(T, #, I)", "split_part(T, T, I)", "split_part(T, 'a', #)",
        "replace(T, T, T)", "regex_extract(T, R, 0)", "regex_extract(T, R, 1)", "cast(X as text)", "key_hash(T, X)", "cast(T as varchar(3))"]),
    ('N', &["N + N", "N - N", "N * N", "N % N", "- N", "abs(N)", "floor(N)", "ceil(N)", "round(N, #)", "divide(N, N, #)", "cast(N as Y)",
        "cast(numeral as Y)", "I"]),
    ('I', &["I + I", "I * I", "I - I", "I % I", "- I", "abs(I)", "length(T)", "year(D)", "month(D)", "day(D)", "hour(clock)", "minute(seen)",
        "days_between(D, D)", "cast(B as integer)", "cast(numeral as integer)"]),
    ('B', &["B and B", "B or B", "not B", "X is null", "X is not null", "X = X", "X <> X", "X < X", "X >= X", "X <= X", "X in (X, X)", "X not in (X, null)",
        "X between X and X", "X is distinct from X", "X is not distinct from X", "starts_with(T, T)", "ends_with(T, T)", "matches(T, R)",
        "cast(T as boolean)", "cast(I as boolean)", "make_time(I, I, #) < clock", "cast(zoned as time) = clock"]),
    ('D', &["make_date(I, I, I)", "make_date(2024, I, 30)", "add_days(D, I)", "date_trunc('year', D)", "date_trunc('quarter', D)", "date_trunc('month', D)",
        "date_trunc('week', D)", "date_trunc('day', D)", "date_trunc('hour', D)", "date_trunc('minute', D)", "cast(dated as Y)", "cast(D as Y)"]),
];
const CONDITIONAL_TEMPLATES: &[&str] = &[
    "coalesce(X, X)",
    "nullif(X, X)",
    "least(X, X)",
    "greatest(X, X, X)",
    "case when B then X when B then X end",
    "case X when X then X else X end",
];
/// After a quantifier, `?` makes it lazy.
const UNPORTABLE_SUFFIXES: &[&str] =
    &["?", "?", "\\b", "\\B", "\\<", "\\>", "(?m:^)", "(?m:$)", "(?mR:$)", "(a*)*", "b{0,300}", "(|a)"];
const MEASURE_TEMPLATES: &[&str] = &[
    "count(*)",
    "count(X)",
    "count(distinct X)",
    "count_if(B)",
    "sum(N)",
    "sum(I) * 2",
    "min(X)",
    "max(X)",
    "avg(N, #)",
    "bool_or(B)",
    "bool_and(B)",
    "divide(sum(N), count_if(B), 2)",
];

type Columns = Vec<(String, DataType)>;

pub struct Generator {
    random: Rng,
    name_count: usize,
    /// Whether every rule must also run with `backend: pushdown`.
    is_portable: bool,
}

fn format_flow(steps: &[Json], into: &str, target: &Json, on_misfit: &str) -> String {
    let source = json!({"columns": COLUMNS.iter().map(|(name, ty)| (name.to_string(), json!(ty))).collect::<serde_json::Map<_, _>>()});
    let parameters =
        json!({"limit": {"type": "decimal(4,1)", "default": "2.5"}, "mark": {"type": "text", "default": "A"}});
    let rule = json!({"from": "source", "into": into, "write": "replace", "on_misfit": on_misfit, "parameters": parameters, "steps": steps});
    format!(
        "{:#}",
        json!({"flow": "random", "datasets": {"source": source, "lookup_input": source, into: {"columns": target}}, "rules": {"rule": rule}})
    )
}

pub fn check_rule(flow: &str) -> Option<CheckedRule> {
    rulebound_compiler_core::language::check_stored_version(
        &rulebound_compiler_core::check_flow(flow).ok()?.versions[0],
    )
    .ok()
}

fn is_portable_step(step: &Step) -> bool {
    match &step.action {
        Action::Filter(condition) | Action::Assert(condition) => is_portable(condition),
        Action::Assign(values) | Action::Aggregate { measures: values, .. } => {
            values.iter().all(|(_, value)| is_portable(value))
        }
        Action::Deduplicate { order, .. } => order.iter().all(|(key, _)| is_portable(key)),
        Action::Lookup(lookup) => lookup.steps.iter().all(is_portable_step),
    }
}

/// Returns the columns after `steps`, or `None` if they do not type-check or the last lacks the required portability.
fn infer_columns(steps: &[Json], must_be_portable: bool) -> Option<Columns> {
    let extended_steps: Vec<Json> = steps.iter().cloned().chain([json!({"derive": {"done": "true"}})]).collect();
    let RuleBody::Write(steps) =
        check_rule(&format_flow(&extended_steps, "result", &json!({"done": "boolean"}), "fail"))?.body
    else {
        return None;
    };
    if must_be_portable && !steps.iter().rev().nth(1).is_none_or(is_portable_step) {
        return None;
    }
    let mut columns: Columns = COLUMNS.iter().map(|(name, ty)| (name.to_string(), ty.parse().unwrap())).collect();
    for step in &steps[..steps.len() - 1] {
        let assignments = match &step.action {
            Action::Assign(assignments) => assignments.clone(),
            Action::Lookup(lookup) => lookup.take.clone(),
            Action::Aggregate { by, measures, .. } => {
                columns.clear();
                [by.clone(), measures.clone()].concat()
            }
            _ => Vec::new(),
        };
        for (name, expression) in assignments {
            columns.retain(|(known, _)| **known != *name);
            columns.push((name.to_string(), expression.ty));
        }
    }
    Some(columns)
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), name_count: 0, is_portable: true }
    }

    /// Also generates the patterns that only `backend: arrow` accepts.
    pub fn with_unportable_patterns(self) -> Self {
        Self { is_portable: false, ..self }
    }

    fn choose<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.random.usize(..items.len())].clone()
    }

    fn sample_percent(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    pub fn generate_rows(&mut self, count: usize) -> Vec<Vec<Option<String>>> {
        let mut generate_cell = |id: usize, (name, ty): (&str, &str)| {
            let values = match name {
                "id" => return Some(id.to_string()),
                "numeral" => edge_case_values::NUMERALS,
                "dated" => edge_case_values::DATES,
                _ => edge_case_values::list_values(ty.parse().unwrap()),
            };
            self.sample_percent(90).then(|| self.choose(values).into())
        };
        (1..=count).map(|id| COLUMNS.map(|column| generate_cell(id, column)).into()).collect()
    }

    /// Generates a valid flow that writes the dataset `into`.
    pub fn generate_flow(&mut self, into: &str) -> String {
        // A constant takes its target column's type, which a later step may not accept.
        std::iter::repeat_with(|| self.propose_flow(into)).find(|flow| check_rule(flow).is_some()).unwrap()
    }

    fn propose_flow(&mut self, into: &str) -> String {
        let (steps, columns) = self.generate_steps(true);
        let mut target = serde_json::Map::new();
        for (name, ty) in columns {
            let length = if ty.is_text() && self.sample_percent(4) { "varchar(5)".into() } else { ty.to_string() };
            target.insert(name, json!(length + if self.sample_percent(2) { " not null" } else { "" }));
        }
        format_flow(&steps, into, &target.into(), self.choose(&["reject", "quarantine", "warn"]))
    }

    fn generate_steps(&mut self, allows_lookup: bool) -> (Vec<Json>, Columns) {
        let (mut steps, mut columns) = (Vec::new(), infer_columns(&[], false).unwrap());
        let step_count = self.random.usize(1..if allows_lookup { 9 } else { 3 });
        while steps.len() < step_count {
            let mut step = self.generate_step(&columns, allows_lookup);
            step["on_failure"] = json!(if self.sample_percent(2) {
                "fail"
            } else {
                self.choose(&["warn", "warn", "warn", "reject", "quarantine"])
            });
            steps.push(step);
            match infer_columns(&steps, self.is_portable) {
                Some(after) => columns = after,
                None => drop(steps.pop()),
            }
        }
        (steps, columns)
    }

    fn generate_name(&mut self) -> String {
        self.name_count += 1;
        format!("derived{}", self.name_count)
    }

    /// Never selects `id`, which identifies quarantined rows.
    fn choose_column(
        &mut self,
        columns: &Columns,
        matches_type: impl Fn(DataType) -> bool,
    ) -> Option<(String, DataType)> {
        let candidates: Columns =
            columns.iter().filter(|(name, ty)| matches_type(*ty) && name != "id").cloned().collect();
        (!candidates.is_empty()).then(|| self.choose(&candidates))
    }

    fn generate_step(&mut self, columns: &Columns, allows_lookup: bool) -> Json {
        let (any_column, ty) = self.choose_column(columns, |_| true).unwrap_or(("id".into(), DataType::Integer));
        let text_column = self.choose_column(columns, DataType::is_text).map(|(name, _)| name);
        let values = edge_case_values::list_values(ty);
        match self.random.u8(..32) {
            0 => json!({"filter": self.expand_template("B or B", columns, 2)}),
            1..=2 => json!({"assert": self.expand_template("B", columns, 3)}),
            3..=14 => {
                let name =
                    if self.sample_percent(20) && any_column != "id" { any_column } else { self.generate_name() };
                json!({"derive": {name: self.expand_template("X", columns, 3), self.generate_name(): self.expand_template("X", columns, 2)}})
            }
            15..=20 => self.generate_cast(&any_column),
            21 => {
                let case = self.choose(&["lower", "upper"]);
                json!({"normalize_text": {"column": text_column, "trim": self.sample_percent(60), "collapse_spaces": self.sample_percent(50), "case": case, "null_values": ["N/A", "a"]}})
            }
            22..=23 => {
                json!({"regex_replace": {"column": text_column, "pattern": self.generate_pattern(2), "with": self.choose(&["", "", "X", "<$0>", "$1$1", "\\$$😀", "${1}0"])}})
            }
            24 => json!({"fill_null": {"column": any_column, "value": self.choose(values)}}),
            25 => {
                let entries: serde_json::Map<_, _> = (0..self.random.usize(1..40))
                    .map(|_| (self.choose(values).into(), json!(self.sample_percent(90).then(|| self.choose(values)))))
                    .collect();
                let mut step = json!({"map_values": {"column": any_column, "values": entries}});
                if self.sample_percent(50) {
                    step["map_values"]["default"] = json!(self.choose(values));
                }
                step
            }
            26..=27 => {
                let order = self.expand_template("X", columns, 1)
                    + self.choose(&["", " desc", " nulls first", " desc nulls first"]);
                json!({"deduplicate": {"by": [any_column], "order_by": [order]}})
            }
            28 if any_column != "id" => {
                json!({"mask": self.choose(&[json!({"column": any_column, "method": "redact"}), json!({"column": any_column, "method": "partial", "keep_first": 1, "keep_last": 2})])})
            }
            29 => {
                let measures: serde_json::Map<_, _> = [(); 3]
                    .map(|()| self.choose(MEASURE_TEMPLATES))
                    .into_iter()
                    .map(|template| (self.generate_name(), json!(self.expand_template(template, columns, 1))))
                    .collect();
                json!({"aggregate": {"by": [any_column], "measures": measures}})
            }
            _ if allows_lookup => {
                let (mut steps, lookup_columns) = self.generate_steps(false);
                let lookup_key = self
                    .choose_column(&lookup_columns, |other| {
                        other == ty || other.is_exact_number() && ty.is_exact_number()
                    })
                    .map(|(name, _)| name);
                steps.extend(self.sample_percent(95).then(|| json!({"deduplicate": {"by": [lookup_key]}})));
                let take = json!({self.generate_name(): self.choose(&lookup_columns).0, self.generate_name(): self.choose(&lookup_columns).0});
                json!({"lookup": {"dataset": "lookup_input", "match": {any_column: lookup_key}, "take": take, "steps": steps, "optional": self.sample_percent(30)}})
            }
            _ => json!({}),
        }
    }

    fn generate_cast(&mut self, any_column: &str) -> Json {
        let to: DataType = self.choose(TYPES).parse().unwrap();
        let default_column = if to.is_number() {
            "numeral"
        } else if to.has_date() || to.has_time() {
            "dated"
        } else {
            "word"
        };
        let column = if self.sample_percent(70) || any_column == "id" { default_column } else { any_column };
        let mut cast =
            json!({"column": column, "to": to.to_string(), "round": to.is_exact_number() && self.sample_percent(50)});
        let formats = [self.choose(FORMATS), self.choose(FORMATS)];
        let options = match default_column {
            "numeral" => [
                json!({"thousands": ","}),
                json!({"thousands": ".", "decimal_mark": ","}),
                json!({"decimal_mark": ","}),
                json!({"null_values": ["N/A", ""]}),
            ],
            "dated" => [
                json!({"formats": formats}),
                json!({"formats": formats}),
                json!({"formats": formats[0]}),
                json!({"null_values": ["today", ""]}),
            ],
            _ => [
                json!({"true_values": ["a", "Yes"], "false_values": ["A", ""]}),
                json!({"null_values": ["a"]}),
                json!({}),
                json!({}),
            ],
        };
        if self.sample_percent(70) {
            cast.as_object_mut().unwrap().extend(self.choose(&options).as_object().unwrap().clone());
        }
        json!({"cast": cast})
    }

    fn generate_pattern(&mut self, depth: u8) -> String {
        let mut pattern = String::from(self.choose(&["", "", "", "^", "(?i)"]));
        for _ in 0..self.random.usize(1..4) {
            pattern += &match self.random.u8(..10) {
                0..=1 if depth > 0 => format!("({})", self.generate_pattern(depth - 1)),
                2 if depth > 0 => format!("({}|{})", self.generate_pattern(0), self.generate_pattern(0)),
                _ => self
                    .choose(&[
                        "a", "b", "ab", "\\d", "\\w", "\\s", "\\D", ".", "[^0-9]", "[a-cé]", "[^a]", "\\.", ",", "ü",
                        "😀", "\\p{Lu}",
                    ])
                    .into(),
            };
            pattern += self.choose(&["", "", "", "+", "*", "?", "{2}", "{1,2}"]);
            if !self.is_portable && self.sample_percent(30) {
                pattern += self.choose(UNPORTABLE_SUFFIXES);
            }
        }
        pattern + self.choose(&["", "", "", "$"])
    }

    fn expand_template(&mut self, template: &str, columns: &Columns, depth: u8) -> String {
        let kind = self.choose(&['T', 'T', 'N', 'N', 'I', 'B', 'D']);
        self.expand_template_as(template, kind, columns, depth)
    }

    fn expand_template_as(&mut self, template: &str, kind: char, columns: &Columns, depth: u8) -> String {
        let expand_placeholder = |c: char| match c {
            'X' => self.generate_expression(kind, columns, depth),
            'T' | 'N' | 'I' | 'B' | 'D' => self.generate_expression(c, columns, depth),
            '#' => self.random.u8(..4).to_string(),
            'R' => format!("'{}'", self.generate_pattern(2)),
            'Y' => self.choose(TYPES).into(),
            _ => c.to_string(),
        };
        template.chars().map(expand_placeholder).collect()
    }

    fn generate_expression(&mut self, kind: char, columns: &Columns, depth: u8) -> String {
        if depth > 0 && self.sample_percent(75) {
            if self.sample_percent(20) {
                let template = self.choose(CONDITIONAL_TEMPLATES);
                return self.expand_template_as(template, kind, columns, depth - 1);
            }
            let template = self.choose(TEMPLATES.iter().find(|(template_kind, _)| *template_kind == kind).unwrap().1);
            return format!("({})", self.expand_template(template, columns, depth - 1));
        }
        let (matches_type, constants): (fn(DataType) -> bool, &[&str]) = match kind {
            'T' => (DataType::is_text, &["''", "'a'", "'A'", "' '", "','", "'aa'", "'é'", "':'", ":mark"]),
            'N' => (DataType::is_number, &["0", "1", "3", "-2", "0.5", "100", "-1.25", "1e0", ":limit"]),
            'I' => (DataType::is_integer, &["0", "1", "2", "-1", "12", "9223372036854775807"]),
            'B' => (|ty| ty == DataType::Boolean, &["true", "false"]),
            _ => (DataType::has_date, &["'2024-02-29'"]),
        };
        let column = self.choose_column(columns, matches_type).filter(|_| self.sample_percent(75));
        column.map_or_else(
            || if self.sample_percent(5) { "null" } else { self.choose(constants) }.into(),
            |(name, _)| format!("\"{name}\""),
        )
    }
}
