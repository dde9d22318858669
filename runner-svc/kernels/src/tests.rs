//! What the comparison with the oracle does not cover.

use std::sync::Arc;

use arrow::array::ArrayRef;
use rulebound_core::{Reason, Result, limits::MAX_EXPRESSION_DEPTH, names::Name, types::DataType};
use rulebound_plan::{documents::Cause, logical::*};

use crate::{calendar::*, *};

fn parse_type(text: &str) -> DataType {
    text.parse().unwrap()
}

fn build_constant(text: &str, ty: &str) -> TypedExpression {
    TypedExpression::new_constant(Some(text.into()), parse_type(ty))
}

fn build_column(ty: &str) -> TypedExpression {
    TypedExpression { ty: parse_type(ty), kind: ExpressionKind::Column(Name::from_internal("value")) }
}

fn build_call<const N: usize>(operation: Operation, operands: [TypedExpression; N], ty: &str) -> TypedExpression {
    TypedExpression::new_call(operation, operands.into(), parse_type(ty))
}

fn evaluate_on_column(expression: &TypedExpression, column: &FallibleArray) -> Result<FallibleArray> {
    Expression::compile(expression, &Arguments::default())?.evaluate(column.values.len(), &|_| Ok(column.clone()))
}

/// Each row's text, `NULL` or cause.
fn format_rows(result: &FallibleArray, ty: DataType) -> Vec<String> {
    let formatter = ValueFormatter::new(&result.values, ty).unwrap();
    let format_row = |row: usize| {
        let mut text = String::new();
        match result.failures.as_ref().and_then(|causes| causes[row]) {
            Some(cause) => cause.to_string(),
            None if formatter.append_value(row, &mut text) => text,
            None => "NULL".into(),
        }
    };
    (0..result.values.len()).map(format_row).collect()
}

fn evaluate_constant(expression: &TypedExpression, arguments: &Arguments) -> String {
    let result = Expression::compile(expression, arguments).unwrap().evaluate(1, &|name| panic!("it reads `{name}`"));
    format_rows(&result.unwrap(), expression.ty).concat()
}

fn build_values(ty: &str, values: &[&str]) -> ArrayRef {
    let values: Vec<_> = values.iter().map(|text| Some(*text).filter(|text| *text != "NULL")).collect();
    build_array(parse_type(ty), &values).unwrap()
}

#[test]
fn constraints_reject_exactly_the_values_that_a_column_would_change() {
    use Constraint::*;
    let unsigned_bigint = IntegerRange { bytes: 8, unsigned: true };
    let valid_json = [r#""\u00e9""#, r#""\\u0000""#, r#""\ud83d\uDE00""#];
    let invalid_json = [r#""\u0000""#, r#""\\\u0000""#, r#""\ud83d""#, r#""\ude00""#, r#""\ud83d\u0041""#];
    for (constraint, ty, valid, invalid) in [
        (MaxChars(2), "text", &["", "é😀"][..], &["abc"][..]),
        (MaxBytes(2), "text", &["é"], &["éa"]),
        (MaxBytes(2), "binary", &["00ff"], &["000000"]),
        (MinBytes(2), "binary", &["00ff"], &["", "00"]),
        (NoTrailingSpace, "text", &["", " a", "a\t"], &["a ", " "]),
        (OneOf(["a", "b", "c", "d", "e"].map(Into::into).into()), "text", &["a", "e"], &["A", "a ", ""]),
        (IntegerRange { bytes: 1, unsigned: false }, "integer", &["-128", "127"], &["-129", "128"]),
        (IntegerRange { bytes: 1, unsigned: true }, "decimal(50,2)", &["0", "255"], &["-0.01", "255.01"]),
        (unsigned_bigint.clone(), "bigint", &["9223372036854775807"], &["-1"]),
        (unsigned_bigint, "decimal(20,0)", &["18446744073709551615"], &["18446744073709551616"]),
        (NonNegative, "decimal(5,2)", &["0", "999.99"], &["-0.01"]),
        (NonNegative, "double", &["-0e0"], &["-1e-300"]),
        (
            SinglePrecision,
            "double",
            &["0", "-19.99", "1e-45", "3.4028235e38"],
            &["16777217", "2e-45", "1e-46", "3.5e38"],
        ),
        (MaxFractionDigits(3), "timestamp", &["1969-12-31 23:59:59.999"], &["1969-12-31 23:59:59.9999"]),
        (MaxFractionDigits(0), "time", &["00:00:01"], &["00:00:00.1"]),
        (
            UnixTimeRange,
            "timestamptz",
            &["1970-01-01 00:00:01", "2038-01-19 03:14:07.999999"],
            &["1970-01-01 00:00:00.999999", "2038-01-19 03:14:08"],
        ),
        (ValidJsonEscapes, "json", &valid_json, &invalid_json),
    ] {
        let values = build_values(ty, &[&["NULL"], valid, invalid].concat());
        let checker = ConstraintChecker::new(std::slice::from_ref(&constraint), parse_type(ty)).unwrap();
        let check_values = |values| checker.check(&values, &|name| panic!("it reads `{name}`")).unwrap();
        let expected = [vec![None; valid.len() + 1], vec![Some(constraint.get_cause()); invalid.len()]].concat();
        assert_eq!(check_values(values.slice(0, valid.len() + 1)), None, "{constraint:?}");
        assert_eq!(check_values(values).as_deref(), Some(&*expected), "{constraint:?}");
    }
}

#[test]
fn a_row_has_the_cause_of_its_first_violated_constraint() {
    let columns = [("code", Some(3)), ("value", None)]
        .map(|(name, padded_chars)| IndexColumn { name: Name::from_internal(name), padded_chars });
    let index = Constraint::MaxIndexBytes { columns: columns.into(), limit: 5 };
    let checker = ConstraintChecker::new(&[Constraint::NotNull, Constraint::NoTrailingSpace, index], DataType::Text);
    let codes = build_values("text", &["a", "a", "a", "é", "NULL"]);
    let values = build_values("text", &["NULL", "abc ", "ab", "ab", "abcde"]);
    let failures =
        checker.unwrap().check(&values, &|name| Ok(if &**name == "code" { &codes } else { &values }.clone()));
    let expected = [Some(Cause::NullValue), Some(Cause::DoesNotFit), None, Some(Cause::TooLong), None];
    assert_eq!(failures.unwrap().as_deref(), Some(&expected[..]));
}

#[test]
fn a_float_widens_to_its_shortest_decimal() {
    for (float, expected) in [(19.99, 19.99), (-0.1, -0.1), (f32::MAX, 3.4028235e38), (f32::from_bits(1), 1e-45)] {
        assert_eq!(widen_float(float), expected);
    }
    // Both 2097152.2 and 2097152.3 convert back to it.
    assert_eq!(widen_float(2_097_152.0 + 0.25), 2_097_152.2);
    assert_eq!(widen_float(-0.0).to_bits(), 0);
    let count_digits = |text: String| text.split('e').next().unwrap().len();
    let powers_of_two = (1..255).map(|exponent| exponent << 23);
    for float in (1..f32::MAX.to_bits()).step_by(100_003).chain(powers_of_two).map(f32::from_bits) {
        let double = widen_float(float);
        assert_eq!(double as f32, float);
        assert_eq!(count_digits(format!("{double:e}")), count_digits(format!("{float:e}")), "{float:e}");
    }
}

#[test]
fn a_double_between_two_shortest_decimals_takes_the_even_one() {
    for (double, expected) in [
        ("1000000000000000.25", "1000000000000000.20"),
        ("-1000000000000000.75", "-1000000000000000.80"),
        ("1.005", "1.01"),
        ("1e-300", "0.00"),
        ("1e18", "overflow"),
    ] {
        let cast = Operation::Cast(CastOptions { round: true, ..CastOptions::default() }.into());
        let expression = build_call(cast, [build_constant(double, "double")], "decimal(20,2)");
        assert_eq!(evaluate_constant(&expression, &Arguments::default()), expected);
    }
}

#[test]
fn a_keyed_hash_is_hmac_sha_256_and_needs_a_key() {
    let build_hash =
        |text| build_call(Operation::Text(TextFunction::KeyedHash), [build_constant(text, "text")], "text");
    // Test cases 1, 2 and 6 of RFC 4231.
    for (secret, text, expected) in [
        (&[0x0b; 20][..], "Hi There", "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7"),
        (b"Jefe", "what do ya want for nothing?", "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"),
        (
            &[0xaa; 131],
            "Test Using Larger Than Block-Size Key - Hash Key First",
            "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54",
        ),
    ] {
        let arguments = Arguments { masking_key: Some(MaskingKey::new(secret).unwrap()), ..Arguments::default() };
        assert_eq!(evaluate_constant(&build_hash(text), &arguments), expected);
    }
    let error = Expression::compile(&build_hash("a"), &Arguments::default()).err().unwrap();
    assert_eq!(error.reason, Reason::InvalidConfig);
}

#[test]
fn arithmetic_keeps_65_digits() {
    use NumberFunction::*;
    let repeat = |digit: &str, count| digit.repeat(count);
    let (nines, fraction) = (repeat("9", 32), format!("0.{}1", repeat("0", 29)));
    for (function, left, right, ty, expected) in [
        (Add, (repeat("9", 64), "decimal(64,0)"), ("1", "integer"), "decimal(65,0)", format!("1{}", repeat("0", 64))),
        (
            Subtract,
            (format!("-{}", repeat("9", 34)), "decimal(34,0)"),
            (&fraction, "decimal(30,30)"),
            "decimal(65,30)",
            format!("-{}.{}1", repeat("9", 34), repeat("0", 29)),
        ),
        (
            Multiply,
            (nines.clone(), "decimal(32,0)"),
            (&nines, "decimal(33,0)"),
            "decimal(65,0)",
            format!("{}8{}1", repeat("9", 31), repeat("0", 31)),
        ),
        (
            Divide,
            (format!("-2{}", repeat("0", 32)), "decimal(33,0)"),
            ("3", "integer"),
            "decimal(64,30)",
            format!("-{}.{}7", repeat("6", 32), repeat("6", 29)),
        ),
        (Modulo, (format!("-{}", repeat("9", 65)), "decimal(65,0)"), ("10", "integer"), "decimal(65,0)", "-9".into()),
        (Modulo, (repeat("9", 65), "decimal(65,0)"), ("0", "integer"), "decimal(65,0)", "division_by_zero".into()),
    ] {
        let operands = [build_constant(&left.0, left.1), build_constant(right.0, right.1)];
        let expression = build_call(Operation::Number(function), operands, ty);
        assert_eq!(evaluate_constant(&expression, &Arguments::default()), expected, "{function}");
    }
}

#[test]
fn the_calendar_agrees_with_jiff() {
    let epoch = jiff::civil::date(1970, 1, 1);
    for day_number in (-4_000_000..MAX_DAY).step_by(97).chain([MIN_DAY - 1, MIN_DAY, MAX_DAY]) {
        let date = epoch + jiff::SignedDuration::from_hours(day_number * 24);
        let (year, month, day) = (date.year().into(), date.month() as u32, date.day() as u32);
        assert_eq!(to_civil_date(day_number), (year, month, day));
        assert_eq!(to_day_number(year, month, day), Some(day_number).filter(|number| *number >= MIN_DAY));
    }
    assert_eq!((to_civil_date(MIN_DAY), to_civil_date(MAX_DAY + 1)), ((1, 1, 1), (10_000, 1, 1)));
}

#[test]
fn a_failed_column_fails_only_the_rows_that_need_it() {
    let values = build_values("boolean", &["true", "NULL"]);
    let column = FallibleArray { values, failures: Some([None, Some(Cause::DoesNotFit)].into()) };
    for (function, first, expected) in [
        (LogicFunction::And, "false", ["false", "false"]),
        (LogicFunction::Or, "false", ["true", "does_not_fit"]),
        (LogicFunction::Coalesce, "true", ["true", "true"]),
        (LogicFunction::IsDistinctFrom, "true", ["false", "does_not_fit"]),
    ] {
        let operands = [build_constant(first, "boolean"), build_column("boolean")];
        let expression = build_call(Operation::Logic(function), operands, "boolean");
        assert_eq!(format_rows(&evaluate_on_column(&expression, &column).unwrap(), DataType::Boolean), expected);
    }
}

#[test]
fn unchanged_text_is_not_copied_and_an_empty_batch_has_no_rows() {
    let column = FallibleArray::from(build_values("text", &["12", "NULL", "a"]));
    let build_text_call = |function| build_call(Operation::Text(function), [build_column("text")], "text");
    let deletion = TextFunction::ReplaceMatches(Pattern::Class(vec![('-', '-')]), Replacement::default());
    let functions = [TextFunction::Trim, TextFunction::ChangeCase(Case::Lower), TextFunction::CollapseSpaces, deletion];
    for expression in functions.map(build_text_call).into_iter().chain([build_column("text")]) {
        assert!(
            Arc::ptr_eq(&evaluate_on_column(&expression, &column).unwrap().values, &column.values),
            "{expression:?}"
        );
        assert_eq!(evaluate_on_column(&expression, &column.values.slice(0, 0).into()).unwrap().values.len(), 0);
    }
}

#[test]
fn an_oversized_text_result_is_an_error() {
    let long_text = "a".repeat(40_000);
    let operands = [build_column("text"), build_constant("a", "text"), build_column("text")];
    let expression = build_call(Operation::Text(TextFunction::Replace), operands, "text");
    let error = evaluate_on_column(&expression, &build_values("text", &[&long_text, "b"]).into()).err().unwrap();
    assert!(error.message.contains("1073741824 bytes in one value"), "{error}");
}

#[test]
fn the_deepest_expression_fits_in_a_small_stack() {
    let evaluate = || {
        let wrap_operand = |operand, depth: usize| match depth % 2 {
            0 => {
                build_call(Operation::Number(NumberFunction::Add), [operand, build_constant("1", "integer")], "bigint")
            }
            _ => build_call(Operation::Logic(LogicFunction::Coalesce), [operand, build_column("bigint")], "bigint"),
        };
        let expression = (0..2 * MAX_EXPRESSION_DEPTH).fold(build_column("bigint"), wrap_operand);
        let column = build_values("bigint", &["0", "9223372036854775807"]).into();
        format_rows(&evaluate_on_column(&expression, &column).unwrap(), DataType::Bigint)
    };
    let thread = std::thread::Builder::new().stack_size(4 << 20).spawn(evaluate).unwrap();
    assert_eq!(thread.join().unwrap(), ["250", "overflow"]);
}
