//! The runner's verifier rejects a mutated plan even if it is signed with the trusted key.

use rulebound_core::{Dialect, Reason};
use rulebound_plan::{
    Param,
    documents::{Access, Backend, Effect, PlanBody, Strategy},
};
use rulebound_tests::harness::{PlanMutation, get_accounting_mut};

use crate::signed_rule::{SignedRule, list_engines};

const FLOW: &str = include_str!("../flows/with_lookup.yaml");

/// Each entry is a query index, a substring and its replacement. In the replacement, `$` is the substring. An empty
/// substring appends. Double quotes become backticks for MySQL.
#[rustfmt::skip]
const SQL_MUTATIONS: &[(usize, &str, &str)] = {
    const MAIN: usize = 1;
    const LOOKUP: usize = 0;
    const SOURCE: &str = "\"data\".\"src\"";
    const CALL: &str = "char_length(";
    &[
        (MAIN, SOURCE, "\"data\".\"secret\""), (MAIN, SOURCE, "\"data\".\"dst\""), (MAIN, SOURCE, "\"rulebound\".\"ledger\""),
        (MAIN, SOURCE, "\"information_schema\".\"tables\""), (MAIN, SOURCE, "\"src\""), (MAIN, SOURCE, "\"other\".$"), (MAIN, SOURCE, "data.src"),
        (MAIN, SOURCE, "\"data\".\"side\""), (MAIN, SOURCE, "rb_stage_0"), (MAIN, SOURCE, "rb_stage_1"), (MAIN, SOURCE, "rb_changes"),
        (MAIN, SOURCE, "generate_series(1, 2)"), (MAIN, SOURCE, "(SELECT * FROM $)"), (MAIN, SOURCE, "(VALUES (1, 'a'))"), (MAIN, SOURCE, "ONLY $"),
        (MAIN, SOURCE, "$ AS x, $"), (MAIN, SOURCE, "$ AS x CROSS JOIN $"), (MAIN, SOURCE, "$ PARTITION (p0)"), (MAIN, "s.\"t\"", "s.\"hidden\""),
        (MAIN, "s.\"t\"", "j7.\"t\""), (MAIN, "s.\"t\"", "\"t\""), (MAIN, "s.\"t\"", "(SELECT \"t\" FROM \"data\".\"secret\")"), (MAIN, "s.\"t\"", "@@version"),
        (MAIN, "s.\"t\"", "current_user"), (MAIN, "s.\"t\"", "'it''s'"), (MAIN, "s.\"t\"", "max($)"), (MAIN, "s.\"t\"", "lag($) OVER (PARTITION BY $)"),
        (MAIN, "s.\"t\"", "CAST($ AS regclass)"), (MAIN, "s.\"t\"", "($ COLLATE \"other\")"), (MAIN, "s.\"t\"", "($ LIKE $)"), (MAIN, "s.\"t\"", "(@x := $)"),
        (MAIN, "s.\"t\"", "$ /* note */"), (MAIN, "s.\"t\"", "$ /*!50000 , sleep(1) */"), (MAIN, "s.\"t\"", "$ -- note\n"),
        (MAIN, CALL, "pg_sleep("), (MAIN, CALL, "sleep("), (MAIN, CALL, "load_file("), (MAIN, CALL, "nextval("), (MAIN, CALL, "pg_catalog.$"),
        (MAIN, CALL, "\"data\".$"), (MAIN, CALL, "\"char_length\"("), (MAIN, CALL, "CHAR_LENGTH("), (MAIN, CALL, "char_length ("),
        (MAIN, "LEFT JOIN", "JOIN"), (MAIN, "LEFT JOIN", "RIGHT JOIN"), (MAIN, "LEFT JOIN", "LEFT JOIN LATERAL"), (MAIN, "JOIN rb_stage_0", "JOIN \"data\".\"side\""),
        (MAIN, "j0.\"outcome\" <= 0", "j0.\"outcome\" <= 9"), (MAIN, "j0.\"c0\" = ", "j0.\"c0\" <> "), (MAIN, "j0.\"c0\" = ", "j0.\"c1\" = "),
        (MAIN, "SELECT", "WITH w AS (SELECT 1) SELECT"), (MAIN, "SELECT", "WITH w AS (DELETE FROM \"data\".\"dst\" RETURNING 1) SELECT"),
        (MAIN, "SELECT", "$ DISTINCT"), (MAIN, "SELECT", "$ /*+ SET_VAR(sql_mode='') */"), (MAIN, "SELECT", "$ 1 AS \"extra\","),
        (MAIN, "SELECT", "CREATE TABLE \"data\".\"made\" AS $"), (LOOKUP, "\nFROM", " INTO \"stolen\"$"), (LOOKUP, "", " INTO OUTFILE 'stolen'"), (LOOKUP, "", " FOR UPDATE"),
        (LOOKUP, "", " FOR SHARE"), (LOOKUP, "", " LOCK IN SHARE MODE"), (LOOKUP, "", " UNION ALL SELECT 1, 'a', 0"), (LOOKUP, "", " EXCEPT SELECT 1, 'a', 0"),
        (LOOKUP, "", "; DROP TABLE \"data\".\"dst\""), (LOOKUP, "", ";"), (LOOKUP, "", " LIMIT 1"), (LOOKUP, "", " ORDER BY 1"), (LOOKUP, "", "\nWHERE FALSE"),
        (LOOKUP, "", "\nWHERE s.outcome <= 0"), (LOOKUP, "", "\nGROUP BY s.\"id\""), (LOOKUP, "", " HAVING FALSE"), (LOOKUP, "", " # note"),
    ]
};

/// As [`SQL_MUTATIONS`], for the scan of the source.
#[rustfmt::skip]
const SCAN_MUTATIONS: &[(usize, &str, &str)] = {
    const SOURCE: &str = "\"data\".\"src\"";
    const COLUMN: &str = "s.\"t\"";
    &[
        (0, SOURCE, "\"data\".\"secret\""), (0, SOURCE, "\"data\".\"dst\""), (0, SOURCE, "\"data\".\"side\""), (0, SOURCE, "\"rulebound\".\"ledger\""),
        (0, SOURCE, "rb_stage_0"), (0, SOURCE, "(SELECT * FROM $)"), (0, SOURCE, "$ AS x, $"), (0, SOURCE, "ONLY $"),
        (0, COLUMN, "s.\"hidden\""), (0, COLUMN, "j0.\"t\""), (0, COLUMN, "max($)"), (0, COLUMN, "sleep($)"), (0, COLUMN, "@@version"),
        (0, COLUMN, "(SELECT \"t\" FROM \"data\".\"secret\")"), (0, "\"c1\"", "\"c2\""), (0, "\"c1\"", "$, s.\"t\" AS \"extra\""), (0, "SELECT", "$ DISTINCT"),
        (0, "", "\nLEFT JOIN \"data\".\"side\" AS j0 ON (j0.\"id\" = s.\"id\")"), (0, "", "\nWHERE s.outcome <= 0"), (0, "", "\nWHERE FALSE"),
        (0, "", "\nGROUP BY s.\"id\", s.\"t\""), (0, "", " LIMIT 1"), (0, "", " FOR UPDATE"), (0, "", "; DROP TABLE \"data\".\"dst\""),
        (0, "", ") TO STDOUT --"),
    ]
};

#[test]
fn sql_outside_the_allowed_subset_is_rejected() {
    assert!(SQL_MUTATIONS.len() >= 60);
    assert_sql_mutations_rejected(Backend::Pushdown, SQL_MUTATIONS);
}

#[test]
fn a_scan_must_read_every_row_and_only_the_declared_columns_of_its_input() {
    assert_sql_mutations_rejected(Backend::Arrow, SCAN_MUTATIONS);
}

#[test]
fn a_scan_cannot_select_the_masking_key() {
    for dialect in Dialect::ALL.iter().copied() {
        let rule = SignedRule::compile(FLOW, dialect, Backend::Arrow);
        let (column, placeholder) = if dialect == Dialect::Postgres { ("s.\"t\"", "$1") } else { ("s.`t`", "?") };
        // The run id shows that the query is otherwise acceptable.
        for (param, expected) in [
            (Param::RunId, Ok(())),
            (Param::MaskInnerKey, Err(Reason::SqlRefused)),
            (Param::MaskOuterKey, Err(Reason::SqlRefused)),
        ] {
            let mut mutated = rule.plan.clone();
            mutated.queries[0].text = mutated.queries[0].text.replacen(column, placeholder, 1);
            mutated.queries[0].params.push(param);
            assert_eq!(rule.verify_plan(&mutated), expected, "{dialect}: {:?}", mutated.queries[0]);
        }
    }
}

fn assert_sql_mutations_rejected(backend: Backend, mutations: &[(usize, &str, &str)]) {
    for dialect in Dialect::ALL.iter().copied() {
        let rule = SignedRule::compile(FLOW, dialect, backend);
        assert_eq!(rule.verify_plan(&rule.plan), Ok(()));
        let quote = match dialect {
            Dialect::Postgres => "\"",
            Dialect::Mysql => "`",
        };
        for (query_index, original, replacement) in mutations {
            let [original, replacement] =
                [original.to_string(), replacement.replace('$', original)].map(|text| text.replace('"', quote));
            let mut mutated = rule.plan.clone();
            let text = &mut mutated.queries[*query_index].text;
            *text = if original.is_empty() {
                format!("{text}{replacement}")
            } else {
                text.replacen(&original, &replacement, 1)
            };
            assert_ne!(mutated, rule.plan, "query {query_index} does not contain `{original}`");
            assert_eq!(rule.verify_plan(&mutated), Err(Reason::SqlRefused), "{dialect}: {original} -> {replacement}");
        }
    }
}

#[test]
fn parameters_must_match_the_query_and_the_rule() {
    let mutations: [fn(&mut Vec<Param>); 4] = [
        |params| params.push(Param::RunId),
        |params| drop(params.pop()),
        |params| params[0] = Param::Named("undeclared".parse().unwrap()),
        |params| params[0] = Param::MaskInnerKey,
    ];
    for dialect in Dialect::ALL.iter().copied() {
        let rule = SignedRule::compile(FLOW, dialect, Backend::Pushdown);
        for (index, mutate) in mutations.iter().enumerate() {
            let mut mutated = rule.plan.clone();
            mutate(&mut mutated.queries[1].params);
            assert_eq!(rule.verify_plan(&mutated), Err(Reason::SqlRefused), "{dialect}: mutation {index}");
        }
    }
}

#[test]
fn queries_accounting_and_attestations_must_match_the_rule() {
    let mutations: [(PlanMutation, Reason); 15] = [
        (|plan| plan.queries[1].params.push(Param::RunId), Reason::SqlRefused),
        (
            |plan| plan.backend = if plan.backend == Backend::Arrow { Backend::Pushdown } else { Backend::Arrow },
            Reason::SqlRefused,
        ),
        (|plan| get_accounting_mut(plan, 1).outcomes[0].effect = Effect::Filter, Reason::SqlRefused),
        (|plan| drop(plan.queries.pop()), Reason::SqlRefused),
        (|plan| plan.queries.push(plan.queries[0].clone()), Reason::SqlRefused),
        (|plan| plan.queries.reverse(), Reason::SqlRefused),
        (|plan| get_accounting_mut(plan, 1).window_value = "missing".parse().ok(), Reason::SqlRefused),
        (|plan| plan.body = PlanBody::Check(Vec::new()), Reason::SqlRefused),
        (|plan| plan.profile = "rulebound-sql/3".into(), Reason::UnsupportedProfile),
        (|plan| plan.rule = "other".parse().unwrap(), Reason::AttestationMismatch),
        (|plan| plan.datasource.uid = "other".into(), Reason::AttestationMismatch),
        (|plan| plan.relations[2].binding.access = Access::Write(Strategy::Replace), Reason::AttestationMismatch),
        (
            |plan| plan.relations[2].binding.relation = plan.relations[0].binding.relation.clone(),
            Reason::AttestationMismatch,
        ),
        (|plan| plan.relations[0].snapshot = plan.relations[1].snapshot, Reason::AttestationMismatch),
        (|plan| plan.relations.push(plan.relations[0].clone()), Reason::AttestationMismatch),
    ];
    for (dialect, backend) in list_engines() {
        let rule = SignedRule::compile(FLOW, dialect, backend);
        assert_eq!(rule.verify_plan(&rule.plan), Ok(()));
        for (index, (mutate, expected_reason)) in mutations.iter().enumerate() {
            let mut mutated = rule.plan.clone();
            mutate(&mut mutated);
            assert_eq!(rule.verify_plan(&mutated), Err(*expected_reason), "{dialect}, {backend}: mutation {index}");
        }
    }
}
