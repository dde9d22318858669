//! Compares the Arrow kernels with the oracle: the value, or else the cause, of each row.

use std::collections::HashMap;

use fastrand::Rng;
use rulebound_compiler_core::language::{Action, RuleBody, Step};
use rulebound_core::{names::Name, types::DataType};
use rulebound_kernels::{Arguments, Expression, FallibleArray, ValueFormatter, build_array};
use rulebound_plan::{
    documents::Cause,
    logical::{CastOptions, DateFormat, ExpressionKind, Operation, TypedExpression},
};
use rulebound_tests::oracle::{COLUMNS, Generator, Row, Value, check_rule, edge_case_values, evaluate_expression};

/// `RULEBOUND_KERNEL_SEEDS` overrides it.
const SEED_COUNT: u64 = 100;
const ROW_COUNT: usize = 40;
/// The generator's parameters, with their defaults.
const PARAMETERS: [(&str, &str, DataType); 2] =
    [("limit", "2.5", DataType::Decimal { precision: 4, scale: 1 }), ("mark", "A", DataType::Text)];

type Outcome = Result<Option<String>, Cause>;

/// The same values as the oracle's rows and as arrays.
#[derive(Clone)]
struct Table {
    rows: Vec<Row>,
    arrays: HashMap<Name, FallibleArray>,
}

impl Table {
    fn new(row_count: usize) -> Self {
        let parameters = PARAMETERS
            .map(|(name, text, ty)| (Name::from_internal(format!("parameter_{name}")), Value::parse(Some(text), ty)));
        Self { rows: vec![parameters.into(); row_count], arrays: HashMap::new() }
    }

    /// The array is a slice of a longer one, so that its offsets do not start at 0.
    fn add_column(&mut self, name: &str, ty: DataType, values: &[Option<&str>]) {
        let (name, array) = (Name::from_internal(name), build_array(ty, &values.repeat(2)).unwrap());
        for (row, text) in self.rows.iter_mut().zip(values) {
            row.insert(name.clone(), Value::parse(*text, ty));
        }
        self.arrays.insert(name, array.slice(values.len(), values.len()).into());
    }

    fn generate(seed: u64) -> Self {
        let (rows, mut table) = (Generator::new(seed).generate_rows(ROW_COUNT), Self::new(ROW_COUNT));
        for (index, (name, ty)) in COLUMNS.iter().enumerate() {
            table.add_column(name, ty.parse().unwrap(), &Vec::from_iter(rows.iter().map(|row| row[index].as_deref())));
        }
        table
    }

    /// Returns the results of both, with NULL in each row that failed.
    fn compare_expression(&self, expression: &TypedExpression, context: &str) -> (Vec<Value>, FallibleArray) {
        let parameters = PARAMETERS.map(|(name, text, _)| (name.parse().unwrap(), text.into())).into();
        let compiled = Expression::compile(expression, &Arguments { parameters, masking_key: None }).unwrap();
        let actual = compiled.evaluate(self.rows.len(), &|name| Ok(self.arrays[name].clone())).unwrap();
        let (ty, mut values) = (expression.ty, Vec::new());
        assert_eq!(actual.values.len(), self.rows.len(), "{context}: {expression:?}");
        assert!(actual.failures.iter().all(|causes| causes.iter().any(Option::is_some)), "{context}: {expression:?}");
        for (index, row) in self.rows.iter().enumerate() {
            let expected = evaluate_expression(expression, row, &|_| panic!("an aggregate is not a row's expression"));
            let list_inputs = || Vec::from_iter(expression.list_columns().into_iter().map(|name| (name, &row[name])));
            assert_eq!(
                format_kernel_outcome(&actual, index, ty),
                expected.clone().map(|value| format_oracle_value(&value, ty)),
                "{context}: {expression:?} on {:?}",
                list_inputs()
            );
            values.push(expected.unwrap_or(Value::Null));
        }
        (values, actual.values.into())
    }

    fn assign_column(&mut self, name: &Name, (values, array): (Vec<Value>, FallibleArray)) {
        self.rows.iter_mut().zip(values).for_each(|(row, value)| drop(row.insert(name.clone(), value)));
        self.arrays.insert(name.clone(), array);
    }

    /// No row is dropped, and a lookup matches rows by index. Returns false at an aggregate, which ends the comparison.
    fn compare_steps(&mut self, steps: &[Step], source: &Self, context: &str) -> bool {
        for step in steps {
            match &step.action {
                Action::Filter(condition) | Action::Assert(condition) => {
                    drop(self.compare_expression(condition, context))
                }
                Action::Assign(assignments) => {
                    for (name, value) in assignments {
                        self.assign_column(name, self.compare_expression(value, context));
                    }
                }
                Action::Deduplicate { order, .. } => {
                    order.iter().for_each(|(key, _)| drop(self.compare_expression(key, context)));
                }
                Action::Lookup(lookup) => {
                    let mut lookup_input = source.clone();
                    if !lookup_input.compare_steps(&lookup.steps, source, context) {
                        return false;
                    }
                    for (name, value) in &lookup.take {
                        self.assign_column(name, lookup_input.compare_expression(value, context));
                    }
                }
                Action::Aggregate { measures, .. } => {
                    let operands = measures.iter().flat_map(|(_, measure)| list_aggregated_operands(measure));
                    operands.for_each(|operand| drop(self.compare_expression(operand, context)));
                    return false;
                }
            }
        }
        true
    }
}

fn list_aggregated_operands(measure: &TypedExpression) -> Vec<&TypedExpression> {
    match &measure.kind {
        ExpressionKind::Call(Operation::Aggregate(_), operands) => operands.iter().collect(),
        ExpressionKind::Call(_, operands) => operands.iter().flat_map(list_aggregated_operands).collect(),
        _ => Vec::new(),
    }
}

fn format_oracle_value(value: &Value, ty: DataType) -> Option<String> {
    (!value.is_null()).then(|| value.format(ty) + if ty == DataType::Timestamptz { "Z" } else { "" })
}

fn format_kernel_outcome(result: &FallibleArray, row: usize, ty: DataType) -> Outcome {
    let mut text = String::new();
    let has_value = ValueFormatter::new(&result.values, ty).unwrap().append_value(row, &mut text);
    let cause = result.failures.as_ref().and_then(|causes| causes[row]);
    assert!(!has_value || cause.is_none(), "a failed row has the value {text}");
    cause.map_or(Ok(has_value.then_some(text)), Err)
}

#[test]
fn kernels_agree_with_the_oracle_on_random_rules() {
    let seed_count = std::env::var("RULEBOUND_KERNEL_SEEDS").map_or(SEED_COUNT, |count| count.parse().unwrap());
    for seed in 0..seed_count {
        let flow = Generator::new(seed).with_unportable_patterns().generate_flow("result");
        let RuleBody::Write(steps) = check_rule(&flow).unwrap().body else { panic!("the rule does not write") };
        let source = Table::generate(!seed);
        source.clone().compare_steps(&steps, &source, &format!("seed {seed}"));
    }
}

/// The texts, and copies of each with a character inserted, removed or replaced.
fn mutate_texts(texts: &[&str]) -> Vec<String> {
    let mut random = Rng::with_seed(1);
    let mut mutate_text = |text: &str| {
        let mut characters: Vec<char> = text.chars().collect();
        let start = random.usize(..=characters.len());
        let end = (start + random.usize(..2)).min(characters.len());
        let inserted = random.choice("0001259 .,:-+eZé".chars().collect::<Vec<_>>()).filter(|_| random.u8(..4) > 0);
        characters.splice(start..end, inserted);
        String::from_iter(characters)
    };
    let mutated: Vec<String> = texts.repeat(15).into_iter().map(&mut mutate_text).collect();
    texts.iter().map(ToString::to_string).chain(mutated).collect()
}

fn build_cast(from: DataType, to: &str, options: CastOptions) -> TypedExpression {
    let column = TypedExpression { ty: from, kind: ExpressionKind::Column(Name::from_internal("value")) };
    TypedExpression::new_call(Operation::Cast(options.into()), vec![column], to.parse().unwrap())
}

fn build_table(ty: DataType, texts: &[String]) -> Table {
    let mut table = Table::new(texts.len());
    table.add_column("value", ty, &Vec::from_iter(texts.iter().map(|text| Some(text.as_str()))));
    table
}

const EXACT_TYPES: [&str; 9] = [
    "smallint",
    "bigint",
    "decimal(3,3)",
    "decimal(5,2)",
    "decimal(18,0)",
    "decimal(38,0)",
    "decimal(38,10)",
    "decimal(64,0)",
    "decimal(64,30)",
];

fn list_numerals() -> Vec<String> {
    let long_numerals = [18, 19, 38, 39, 64, 70].map(|count| format!("{}.5", "9".repeat(count)));
    let long_numerals = long_numerals.iter().flat_map(|text| [text, text.trim_end_matches(".5")]);
    mutate_texts(&Vec::from_iter(edge_case_values::NUMERALS.iter().copied().chain(long_numerals).chain(["1e229"])))
}

#[test]
fn kernels_agree_with_the_oracle_on_mutated_numerals() {
    let table = build_table(DataType::Text, &list_numerals());
    for (to, round) in EXACT_TYPES.iter().flat_map(|to| [(*to, false), (*to, true)]).chain([("double", false)]) {
        for (thousands, decimal_mark) in
            [(None, None), (Some(','), None), (Some('.'), Some(',')), (Some(' '), Some(','))]
        {
            let options = CastOptions { round, thousands, decimal_mark, ..CastOptions::default() };
            table.compare_expression(&build_cast(DataType::Text, to, options), "a numeral");
        }
    }
}

#[test]
fn kernels_agree_with_the_oracle_on_casts_between_number_types() {
    let numerals = build_table(DataType::Text, &list_numerals());
    for from in EXACT_TYPES.into_iter().chain(["double"]) {
        let parse = build_cast(DataType::Text, from, CastOptions { round: from != "double", ..CastOptions::default() });
        let mut table = numerals.clone();
        table.assign_column(&Name::from_internal("value"), numerals.compare_expression(&parse, "a numeral"));
        for (to, round) in EXACT_TYPES.iter().flat_map(|to| [(*to, false), (*to, true)]).chain([("double", false)]) {
            if round || from != "double" {
                let options = CastOptions { round, ..CastOptions::default() };
                table.compare_expression(&build_cast(parse.ty, to, options), "a number");
            }
        }
    }
}

#[test]
fn kernels_agree_with_the_oracle_on_mutated_dates() {
    let table = build_table(DataType::Text, &mutate_texts(edge_case_values::DATES));
    for (to, formats) in [
        ("date", &["", "%m/%d/%y", "%d/%m/%Y", "%d %b %Y", "%B %d, %Y", "%Y%m%d", "%F"][..]),
        ("time", &["", "%I:%M %p", "%I:%M%p", "%H:%M", "%T%.f", "%T.%f"]),
        ("timestamp", &["", "%d.%m.%Y %H:%M", "%FT%T%.f", "%F"]),
        ("timestamptz", &["", "%FT%T%z", "%F %T.%f %z", "%FT%H:%M%z"]),
    ] {
        for format in formats {
            let formats = Vec::from_iter((!format.is_empty()).then(|| DateFormat::parse(format).unwrap()));
            let cast = build_cast(DataType::Text, to, CastOptions { formats, ..CastOptions::default() });
            let (values, _) = table.compare_expression(&cast, "a date");
            assert!(values.iter().any(|value| !value.is_null()), "no text has the format `{format}`");
        }
    }
}
