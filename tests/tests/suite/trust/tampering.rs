//! Tampering with the metadata store by a writer who has no signing key.

use rulebound_api::proto::*;
use rulebound_core::{Dialect, Error};
use rulebound_plan::documents::{Id, to_canonical_json};
use rulebound_tests::harness::{StoreAccess, TestEnvironment, for_each_dialect, with_environment};
use serde_json::Value;

use crate::{assert_contains_all, build_copy_flow};

const RULE: &str = "max_rejected: 9, steps: [{assert: id > 1, on_failure: quarantine}]";

/// Returns one copy of `value` for each leaf, with that leaf changed.
fn mutate_each_leaf(value: &Value) -> Vec<Value> {
    let mutate_child = |inner: &Value, set_child: &dyn Fn(&mut Value, Value)| {
        let changed = mutate_each_leaf(inner).into_iter().map(|variant| {
            let mut copy = value.clone();
            set_child(&mut copy, variant);
            copy
        });
        changed.collect::<Vec<_>>()
    };
    match value {
        Value::Null => vec!["x".into()],
        Value::Bool(flag) => vec![(!flag).into()],
        Value::Number(number) => vec![(number.as_u64().unwrap() + 1).into()],
        Value::String(text) => vec![
            format!("{}{}", if text.starts_with('0') { '1' } else { '0' }, text.get(1..).unwrap_or_default()).into(),
        ],
        Value::Array(items) if items.is_empty() => vec![vec!["x"].into()],
        Value::Array(items) => items
            .iter()
            .enumerate()
            .flat_map(|(index, item)| mutate_child(item, &|copy, new| copy[index] = new))
            .collect(),
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, field)| mutate_child(field, &|copy, new| copy[key] = new)).collect()
        }
    }
}

/// Replaces a document's id and body, and updates every unsigned reference to it.
async fn replace_document(store_access: &mut StoreAccess, from: &str, to: &str, body: &str) {
    store_access.execute_sql("UPDATE documents SET id = $1, body = $2 WHERE id = $3", &[to, body, from]).await;
    for (table, column) in [
        ("publications", "id"),
        ("compiled_plans", "plan_id"),
        ("tested_plans", "plan_id"),
        ("tested_plans", "evidence_id"),
    ] {
        store_access.execute_sql(&format!("UPDATE {table} SET {column} = $1 WHERE {column} = $2"), &[to, from]).await;
    }
}

/// Calls `attempt` with the original id and the stored id of each mutated document. Returns the number of attempts.
async fn assert_mutations_refused(
    store_access: &mut StoreAccess,
    kinds: &str,
    attempt: impl AsyncFn(&str, &str) -> Option<Error>,
) -> usize {
    let mut attempt_count = 0;
    store_access.execute_sql("PRAGMA synchronous = OFF", &[]).await;
    for row in store_access.execute_sql(&format!("SELECT id, body FROM documents WHERE kind IN ({kinds})"), &[]).await {
        let (id, body) = (&row[0], &row[1]);
        for changed in mutate_each_leaf(&serde_json::from_str(body).unwrap())
            .iter()
            .map(|changed| to_canonical_json(changed).unwrap())
        {
            for stored_id in [id.clone(), Id::hash_bytes(&changed).to_string()] {
                replace_document(store_access, id, &stored_id, &changed).await;
                let error = attempt(id, &stored_id).await.unwrap_or_else(|| panic!("accepted: {changed}"));
                assert!(error.reason.is_refusal() || error.reason.name() == "NOT_FOUND", "{error:?}");
                replace_document(store_access, &stored_id, id, body).await;
                attempt_count += 1;
            }
        }
    }
    attempt_count
}

async fn publish_copy_flow(env: &mut TestEnvironment) -> StoreAccess {
    env.execute_sql("CREATE TABLE raw.src (id integer); INSERT INTO raw.src VALUES (1), (2)").await;
    env.publish_flow(&build_copy_flow("id: integer", RULE)).await;
    StoreAccess::new(env).await
}

#[tokio::test]
async fn dispatch_refuses_a_change_to_any_field() {
    for_each_dialect(async |env| {
        let mut store_access = publish_copy_flow(env).await;
        // The first run fills the runner's cache of verified plans, which must not hide a later change.
        env.run_flow().await;
        env.execute_sql("DELETE FROM clean.dst").await;
        let kinds = "'plan', 'publication', 'rule_version', 'snapshot', 'deployment', 'evidence'";
        let attempt_count = assert_mutations_refused(&mut store_access, kinds, async |_, _| {
            env.dispatch_and_wait(env.build_request()).await.err()
        })
        .await;
        assert!(attempt_count > 600, "{attempt_count}");
        assert_eq!(env.read_table("dst").await, [""; 0]);
        assert_contains_all(env.run_flow().await, &["inserted=1"]);
    })
    .await;
}

#[tokio::test]
async fn compile_test_and_publish_refuse_a_change_to_any_field() {
    with_environment(Dialect::Postgres, async |env| {
        let mut store_access = publish_copy_flow(env).await;
        let (publication, plan) = (store_access.load_publication().await, store_access.load_published_plan().await);
        let (revision, hash) = (publication.revision.to_string(), publication.plans[0].plan.to_string());
        let replace_id = |text: &str, id: &str, stored_id: &str| text.replace(id, stored_id);
        let try_compile = async |id: &str, stored_id: &str| {
            let snapshot_ids = plan
                .relations
                .iter()
                .map(|relation| replace_id(&relation.snapshot.to_string(), id, stored_id))
                .collect();
            let request = CompilePlanRequest {
                deployment_id: replace_id(&revision, id, stored_id),
                rule_version_id: replace_id(&plan.rule_version.to_string(), id, stored_id),
                snapshot_ids,
            };
            env.clients.compiler().unwrap().compile_plan(request).await.err().map(rulebound_api::from_status)
        };
        let try_test = async |id: &str, stored_id: &str| {
            env.clients
                .runner()
                .unwrap()
                .test_plan(TestPlanRequest { plan_hash: replace_id(&hash, id, stored_id) })
                .await
                .err()
                .map(rulebound_api::from_status)
        };
        let try_publish = async |id: &str, stored_id: &str| {
            let request = PublishRequest {
                deployment_id: replace_id(&revision, id, stored_id),
                plan_hashes: vec![replace_id(&hash, id, stored_id)],
                after_number: 1,
            };
            env.clients.compiler().unwrap().publish(request).await.err().map(rulebound_api::from_status)
        };
        assert!(
            assert_mutations_refused(&mut store_access, "'rule_version', 'snapshot', 'deployment'", &try_compile).await
                > 300
        );
        assert!(assert_mutations_refused(&mut store_access, "'plan'", &try_test).await > 100);
        assert!(
            assert_mutations_refused(
                &mut store_access,
                "'plan', 'rule_version', 'deployment', 'evidence', 'publication'",
                &try_publish
            )
            .await
                > 200
        );
        assert_eq!(
            [try_compile("-", "").await, try_test("-", "").await, try_publish("-", "").await],
            [None, None, None]
        );
    })
    .await;
}

#[tokio::test]
async fn documents_of_another_deployment_cannot_be_substituted() {
    for_each_dialect(async |env| {
        let mut store_access = publish_copy_flow(env).await;
        let (flow, mut other) = env.build_source_files(&build_copy_flow("id: integer", "steps: [{filter: id = 1}]"));
        other.text = other.text.replace("deployment: d", "deployment: other");
        let other_request = env.clients.apply_flow(flow, other, true).await.unwrap().to_publish_request();
        let mut compiler = env.clients.compiler().unwrap();
        let other_publication_id = compiler.publish(other_request.clone()).await.unwrap().into_inner().publication.unwrap().id;
        let publication = store_access.load_publication().await;
        let (plan_hash, other_plan_hash) = (&*publication.plans[0].plan.to_string(), &*other_request.plan_hashes[0]);

        let request = PublishRequest { deployment_id: publication.revision.to_string(), ..other_request.clone() };
        assert_eq!(rulebound_api::from_status(compiler.publish(request).await.unwrap_err()).reason.name(), "ATTESTATION_MISMATCH");
        store_access.execute_sql("UPDATE tested_plans SET evidence_id = (SELECT evidence_id FROM tested_plans WHERE plan_id = $1)", &[other_plan_hash]).await;
        assert_contains_all(env.run_cli("publish d").await.stderr, &["NOT_TESTED"]);

        for columns in ["envelope", "body, envelope"] {
            store_access.execute_sql(&format!("UPDATE documents SET ({columns}) = (SELECT {columns} FROM documents WHERE id = $1) WHERE id = $2"), &[other_plan_hash, plan_hash]).await;
            assert_contains_all(env.expect_run_failure().await, &["UNTRUSTED_DOCUMENT"]);
        }
        store_access.execute_sql("INSERT INTO publications VALUES ('d', 9, $1)", &[&other_publication_id]).await;
        assert_contains_all(env.expect_run_failure().await, &["UNTRUSTED_DOCUMENT", "another deployment"]);
        assert_eq!(env.read_table("dst").await, [""; 0]);
    })
    .await;
}

#[tokio::test]
async fn neither_the_runner_key_nor_a_status_change_can_publish_a_plan() {
    with_environment(Dialect::Postgres, async |env| {
        let mut store_access = publish_copy_flow(env).await;
        let plan = store_access.load_published_plan().await;
        env.run_cli("revoke d").await.expect_success();
        for status in ["tested", "published"] {
            store_access.execute_sql("UPDATE documents SET status = $1 WHERE kind = 'plan'", &[status]).await;
            assert_contains_all(env.expect_run_failure().await, &["NOT_PUBLISHED"]);
            assert_contains_all(env.run_cli("publish d").await.stderr, &["NOT_TESTED"]);
        }
        let plan_hash =
            store_access.store.save_as_latest(&plan, &store_access.runner_key, "runner").await.unwrap().to_string();
        let status = env.clients.runner().unwrap().test_plan(TestPlanRequest { plan_hash }).await.unwrap_err();
        assert_contains_all(status.message(), &["not signed by a trusted compiler key"]);
    })
    .await;
}

#[tokio::test]
async fn a_flow_run_refused_for_a_changed_rule_version_is_audited() {
    with_environment(Dialect::Postgres, async |env| {
        env.execute_sql("CREATE TABLE raw.src (id integer)").await;
        env.publish_flow(
            "flow: f
datasets: {src: &shape {key: id, columns: {id: integer}}, a: *shape, b: *shape}
rules: {a: {from: src, into: a}, b: {from: src, into: b}}",
        )
        .await;
        let change = "UPDATE documents SET body = replace(body, 'integer', 'bigint') WHERE kind = 'rule_version'";
        StoreAccess::new(env).await.execute_sql(change, &[]).await;
        assert_contains_all(env.run_cli("run d").await.expect_exit_code(3), &["UNTRUSTED_DOCUMENT"]);
        assert_contains_all(env.run_cli("audit d").await.expect_success(), &["dispatch_refused"]);
    })
    .await;
}
