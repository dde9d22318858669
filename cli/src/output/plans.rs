//! Text output of plans and publications.

use rulebound_api::proto::{DiffDeploymentResponse, ExplainPlanResponse, PlanSummary, Publication};

use super::{print_grid, print_stdout, print_table};

pub fn print_plans(plans: &[PlanSummary]) {
    print_table(
        ["rule", "status", "backend", "plan"],
        plans.iter().map(|plan| [plan.rule.clone(), plan.status.clone(), plan.backend.clone(), plan.plan_hash.clone()]),
    );
}

pub fn print_publication(publication: Option<Publication>) {
    let Some(Publication { deployment, number, plans: published, .. }) = publication else { return };
    if published.is_empty() {
        return print_stdout(format!("{deployment} is revoked (number {number})"));
    }
    print_stdout(format!("{deployment} is published (number {number})"));
    print_plans(&published);
}

pub fn print_explanation(
    ExplainPlanResponse { plan, attestations, lineage, statements, logical_plan }: ExplainPlanResponse,
) {
    let PlanSummary { rule, plan_hash, status, backend, .. } = plan.unwrap_or_default();
    print_stdout(format!("{rule}: plan {plan_hash}, {status}"));
    let attestations = attestations.into_iter().map(|attestation| vec![attestation.subject, attestation.detail]);
    print_grid([vec!["backend".into(), backend]].into_iter().chain(attestations).collect());
    if !lineage.is_empty() {
        print_stdout("");
        print_table(
            ["column", "is", "from"],
            lineage.into_iter().map(|entry| [entry.column, entry.how, entry.inputs.join(", ")]),
        );
    }
    if !logical_plan.is_empty() {
        print_stdout(format!("\nlogical plan\n{}", logical_plan.trim_end()));
    }
    for statement in statements {
        let when =
            if statement.when == "always" { String::new() } else { format!(" ({})", statement.when.replace('_', " ")) };
        print_stdout(format!("\n-- {}{when}\n{};", statement.purpose, statement.sql));
        (1..).zip(statement.parameters).for_each(|(number, value)| print_stdout(format!("--   {number}: {value}")));
    }
    print_stdout("");
}

pub fn print_deployment_diff(
    deployment: &str,
    DiffDeploymentResponse { publication, rules }: DiffDeploymentResponse,
    with_sql: bool,
) {
    match publication {
        0 => print_stdout(format!("{deployment} has never been published")),
        number => print_stdout(format!("{deployment}: the last apply against publication {number}")),
    }
    for rule in &rules {
        let status = rule.applied.as_ref().map_or(String::new(), |plan| format!(" ({})", plan.status));
        print_stdout(format!("\n{}: {}{status}", rule.rule, rule.change));
        let sql = match (with_sql, rule.sql.is_empty()) {
            (false, false) => "it differs; `--sql` shows how",
            _ => &rule.sql,
        };
        let backend = match (&rule.published, &rule.applied) {
            (Some(old), Some(new)) if old.backend != new.backend => format!("-{}\n+{}", old.backend, new.backend),
            _ => String::new(),
        };
        for (title, lines) in
            [("backend", &*backend), ("rule", &*rule.definition), ("tables", &rule.tables), ("SQL", sql)]
        {
            if !lines.is_empty() {
                print_stdout(format!("  {title}"));
                lines.lines().for_each(|line| print_stdout(format!("    {line}")));
            }
        }
    }
    if rules.iter().any(|rule| rule.change != "unchanged") {
        let plans =
            rules.iter().filter_map(|rule| rule.applied.as_ref()).map(|plan| format!(" --plan {}", plan.plan_hash));
        print_stdout(format!(
            "\nTo publish exactly this:\n  rulebound publish {deployment}{}",
            plans.collect::<String>()
        ));
    }
}
