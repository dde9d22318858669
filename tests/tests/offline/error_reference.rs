//! docs/errors.md matches the error reasons in the code.

use rulebound_core::Reason;
use rulebound_tests::harness::assert_contains_all;

#[test]
fn the_docs_list_every_reason_with_its_codes() {
    for reason in Reason::ALL {
        let code: String = format!("{:?}", reason.code())
            .chars()
            .flat_map(|c| c.is_uppercase().then_some('_').into_iter().chain(c.to_uppercase()))
            .skip(1)
            .collect();
        assert_contains_all(
            include_str!("../../../docs/errors.md"),
            &[&format!("| `{}` | {code} | {} |", reason.name(), reason.exit_code())],
        );
    }
}
