//! Keeps the manual true to the code. `UPDATE_DOCS=1 cargo test` rewrites what is generated.

use crate::config::Config;
use crate::metrics::catalogue;
use serde_json::{Value, json};
use std::fs;

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs");
const METRICS_INTRODUCTION: &str = "\
# The analyzer's metrics

Generated from `analyzer/src/metrics/catalogue.rs` by `UPDATE_DOCS=1 cargo test`.
[The agent](agent.md) has metrics of its own.

There are 2 series for each host, up to 14 for each job, 1 for each suspect and 6 for each cluster. None is by
rank, and each vanishes with its host or job. A value that is unknown has no series. Names that end in `_total`
are counters, `laggard_evaluation_duration_seconds` is a histogram, and the rest are gauges.

| Metric | Labels | Meaning |
|---|---|---|
";

fn page(name: &str) -> String {
    fs::read_to_string(format!("{DOCS}/{name}")).unwrap()
}

fn is_generated(name: &str, text: &str) {
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(format!("{DOCS}/{name}"), text).unwrap();
    }
    assert!(page(name) == text, "docs/{name} is out of date: run UPDATE_DOCS=1 cargo test");
}

#[test]
fn the_metric_reference_is_current() {
    let rows = catalogue::ALL.iter().map(|metric| {
        let labels: Vec<_> = metric.labels.iter().map(|label| format!("`{label}`")).collect();
        format!("| `{}` | {} | {} |\n", metric.name, labels.join(", "), metric.help)
    });
    is_generated("metrics.md", &(METRICS_INTRODUCTION.to_string() + &rows.collect::<String>()));
}

#[test]
fn every_setting_is_documented_with_its_default() {
    let (config, page) = (
        Config::default(),
        ["analyzer.md", "prometheus.md", "history.md", "notifications.md"].map(page).concat(),
    );
    let Config { server, access, detect, prometheus, history, notify, .. } = config;
    for table in [
        json!(server),
        json!(access),
        json!(detect),
        json!(prometheus),
        json!(history),
        json!(notify),
    ] {
        for (key, default) in table.as_object().unwrap() {
            let row = page.lines().find_map(|line| line.strip_prefix(&format!("| `{key}` |")));
            let cell = row.unwrap_or_else(|| panic!("{key} is missing")).split('|').next().unwrap();
            let given = serde_json::from_str(cell.trim_matches([' ', '`'])).unwrap_or(Value::Null);
            let same_number = given.is_number() && given.as_f64() == default.as_f64();
            assert!(given == *default || same_number, "the default of {key} is {default}");
        }
    }
}

#[test]
fn every_route_is_documented_and_every_schema_defined() {
    let (document, page) = (json!(crate::server::api::document()), page("analyzer.md"));
    for path in document["paths"].as_object().unwrap().keys() {
        assert!(page.contains(&format!("{path}`")), "{path} is missing");
    }
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is not defined");
    }
}

/// A heading as GitHub makes an anchor of it.
fn anchor(heading: &str) -> String {
    let kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
    String::from_iter(heading.trim().to_lowercase().chars().filter(kept)).replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let pages = fs::read_dir(DOCS).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.filter(|path| path.is_file()).chain([format!("{DOCS}/../README.md").into()]);
    let (mut broken, mut count) = (Vec::new(), 0);
    for from in pages {
        let text = fs::read_to_string(&from).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let to =
                if file.is_empty() { from.clone() } else { from.with_file_name("").join(file) };
            let has_section = |text: String| {
                let mut headings = text.lines().filter(|line| line.starts_with('#'));
                headings.any(|line| anchor(line.trim_start_matches('#')) == section)
            };
            if !to.exists()
                || !(section.is_empty() || fs::read_to_string(to).is_ok_and(has_section))
            {
                broken.push(format!("{}: {link}", from.display()));
            }
            count += 1;
        }
    }
    assert!(broken.is_empty() && count > 0, "{broken:#?}");
}
