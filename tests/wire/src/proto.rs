//! Holds `telemetry/laggard.proto` to the messages' declarations. `UPDATE_DOCS=1 cargo test` rewrites it.

use std::fmt::Write;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../telemetry/laggard.proto");
const SOURCES: [&str; 2] = [
    include_str!("../../../telemetry/src/report.rs"),
    include_str!("../../../telemetry/src/sample.rs"),
];
const HEAD: &str = "\
// What an agent sends to the analyzer. docs/wire-format.md says how.
// Generated from telemetry/src/report.rs by `UPDATE_DOCS=1 cargo test`.

syntax = \"proto3\";

package laggard.v1;
";

/// `AllReduce` as `ALL_REDUCE`.
fn shouted(name: &str) -> String {
    let words = name.chars().map(|c| format!("{}{c}", if c.is_uppercase() { "_" } else { "" }));
    String::from_iter(words)[1..].to_uppercase()
}

/// From what is inside `#[prost(..)]`, and the line `pub name: Type,`.
fn field(attribute: &str, declaration: &str) -> String {
    let (name, rust_type) = declaration.strip_prefix("pub ").unwrap().split_once(": ").unwrap();
    let (parts, tag) = attribute.split_once(", tag = ").unwrap();
    let quoted = parts.split('"').nth(1);
    let kind = match parts.split([',', ' ']).next().unwrap() {
        "message" => rust_type.rsplit('<').next().unwrap().trim_end_matches(['>', ',']).into(),
        "enumeration" => quoted.unwrap().into(),
        "btree_map" => format!("map<{}>", quoted.unwrap()),
        scalar => scalar.to_string(),
    };
    let label = ["repeated ", "optional "].into_iter().find(|it| parts.contains(it.trim()));
    format!("{}{kind} {name} = {};", label.unwrap_or_default(), tag.trim_matches('"'))
}

/// One item of a source file, if prost derives it.
fn item(source: &str) -> Option<String> {
    let derives = source.lines().find(|line| line.starts_with("#[derive("))?;
    let keyword = [(" Message)", "message"), ("::Enumeration)", "enum")];
    let (_, keyword) = keyword.into_iter().find(|(derived, _)| derives.contains(derived))?;
    let (mut out, mut attribute, mut prefix) = (String::from("\n"), None, String::new());
    for line in source.lines() {
        let (indent, line) = (if line.starts_with(' ') { "  " } else { "" }, line.trim());
        let text = if let Some(comment) = line.strip_prefix("///") {
            format!("//{}", comment.replace("[`", "`").replace("`]", "`").replace("::", "."))
        } else if line.starts_with("#[") {
            attribute = line.strip_prefix("#[prost(").and_then(|it| it.strip_suffix(")]"));
            continue;
        } else if let Some(head) = line.strip_suffix(" {") {
            let name = head.rsplit(' ').next().unwrap();
            prefix = shouted(name);
            format!("{keyword} {name} {{")
        } else if line == "}" {
            line.into()
        } else if let Some(attribute) = attribute.take() {
            field(attribute, line)
        } else {
            let (name, number) = line.trim_end_matches(',').split_once(" = ").expect(line);
            format!("{prefix}_{} = {number};", shouted(name))
        };
        writeln!(out, "{indent}{text}").unwrap();
    }
    Some(out)
}

#[test]
fn the_proto_file_is_current() {
    let items = SOURCES.iter().flat_map(|source| source.split("\n\n")).filter_map(item);
    let proto = HEAD.to_string() + &String::from_iter(items);
    assert_eq!(
        proto.lines().filter(|it| it.ends_with(';') && it.starts_with("  ")).count(),
        SOURCES[0].matches("#[prost(").count()
            + proto.matches("  OP_").count()
            + proto.matches("  UNTIMED_").count(),
        "a field was missed"
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(FILE, &proto).unwrap();
    }
    assert!(std::fs::read_to_string(FILE).unwrap() == proto, "run UPDATE_DOCS=1 cargo test");
}
