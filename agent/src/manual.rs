//! Keeps the manual's tables true. `UPDATE_DOCS=1 cargo test manual` rewrites them.

use crate::args::Args;
use crate::metrics;
use clap::CommandFactory;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/agent.md");

/// Compares the rows under `header` with `rows`.
fn check_table(page: &mut String, header: &str, rows: impl Iterator<Item = String>) {
    let rows: String = rows.map(|row| format!("| {row} |\n")).collect();
    let from = page.find(header).expect(header) + header.len();
    let old = page[from..].split_inclusive('\n').take_while(|line| line.starts_with('|'));
    let to = from + old.map(str::len).sum::<usize>();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        page.replace_range(from..to, &rows);
        std::fs::write(PAGE, page).unwrap();
    } else {
        assert_eq!(page[from..to], rows, "run this test with UPDATE_DOCS=1");
    }
}

#[test]
fn the_manual_lists_every_flag_and_metric() {
    let mut page = std::fs::read_to_string(PAGE).unwrap();
    let command = Args::command();
    let flags = command.get_arguments().map(|flag| {
        let (name, value) = (flag.get_long().unwrap(), &flag.get_value_names().unwrap()[0]);
        let value =
            if flag.is_require_equals_set() { format!("[={value}]") } else { format!(" {value}") };
        let default = flag.get_default_values().first();
        let default = default.map_or(String::new(), |d| format!(" [default: {}]", d.display()));
        let (variable, help) = (flag.get_env().unwrap().display(), flag.get_help().unwrap());
        format!("`--{name}{value}` | `{variable}` | {help}{default}")
    });
    check_table(&mut page, "| Flag | Variable | Meaning |\n|---|---|---|\n", flags);
    let metrics = metrics::ALL.iter().map(|metric| {
        format!(
            "`{}_{}` | {} | {}",
            metrics::PREFIX,
            metric.name,
            metric.labels.join(", "),
            metric.help
        )
    });
    check_table(&mut page, "| Metric | Labels | Meaning |\n|---|---|---|\n", metrics);
}
