//! The rule graph as SVG. Each rule is to the right of its dependencies.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use rulebound_store::Run;

use crate::deployments::GraphRule;

const NODE_SIZE: (usize, usize) = (230, 52);
/// The offset from one node to the next.
const NODE_SPACING: (usize, usize) = (268, 66);

fn truncate_label(text: &str, max_chars: usize) -> String {
    if text.chars().count() > max_chars {
        text.chars().take(max_chars - 1).chain(['…']).collect()
    } else {
        text.into()
    }
}

/// `rules` are in dependency order, and `runs` newest first.
pub fn render_graph(rules: &[GraphRule], runs: &[Run]) -> Markup {
    let (mut positions, mut column_heights) =
        (BTreeMap::<&str, (usize, usize)>::new(), BTreeMap::<usize, usize>::new());
    for rule in rules {
        let x = rule
            .depends_on
            .iter()
            .filter_map(|dependency| positions.get(&**dependency))
            .map(|(x, _)| x + NODE_SPACING.0)
            .max();
        let y = column_heights.entry(x.unwrap_or(1)).or_insert(1);
        positions.insert(&rule.rule, (x.unwrap_or(1), *y));
        *y += NODE_SPACING.1;
    }
    let (width, height) = positions
        .values()
        .fold((0, 0), |(width, height), (x, y)| (width.max(x + NODE_SIZE.0 + 1), height.max(y + NODE_SIZE.1 + 1)));
    // Transitive reduction: an edge that other edges imply is omitted.
    let mut ancestors_by_rule = BTreeMap::<&str, BTreeSet<&str>>::new();
    let mut edges = Vec::new();
    for GraphRule { rule, depends_on, .. } in rules {
        let mut ancestors: BTreeSet<&str> = depends_on
            .iter()
            .filter_map(|dependency| ancestors_by_rule.get(&**dependency))
            .flatten()
            .copied()
            .collect();
        let direct_dependencies = depends_on.iter().filter(|dependency| ancestors.insert(dependency));
        edges.extend(
            direct_dependencies.filter_map(|dependency| positions.get(&**dependency).zip(positions.get(&**rule))),
        );
        ancestors_by_rule.insert(rule, ancestors);
    }
    let list_nodes = || rules.iter().filter_map(|rule| Some((rule, *positions.get(&*rule.rule)?)));
    html! {
        svg width=(width) height=(height) viewBox={"0 0 " (width) " " (height)} role="img" aria-label="The rules and their order" {
            @for ((left, top), (x, y)) in edges {
                @let (start, from, to) = (left + NODE_SIZE.0, top + NODE_SIZE.1 / 2, y + NODE_SIZE.1 / 2);
                path d=(format!("M{start} {from} C{} {from} {} {to} {x} {to}", start + 24, x - 24)) {}
            }
            @for (rule, (x, y)) in list_nodes() {
                @let source = rule.reads.first().map_or("", |source| source);
                @let summary = rule.writes.as_ref().map_or_else(|| format!("checks {source}"), |target| format!("{source} → {target}"));
                @let status = super::page::get_rule_status(runs.iter().find(|run| run.rule == *rule.rule));
                a href={"#" (rule.rule)} {
                    title { (rule.rule) ": " (summary) ", " (status) }
                    rect x=(x) y=(y) width=(NODE_SIZE.0) height=(NODE_SIZE.1) rx="8" {}
                    circle class=(status) cx=(x + 16) cy=(y + 18) r="5" {}
                    text.name x=(x + 28) y=(y + 23) { (truncate_label(&rule.rule, 22)) }
                    text x=(x + 11) y=(y + 41) { (truncate_label(&summary, 33)) }
                }
            }
        }
    }
}
