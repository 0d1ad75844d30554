use crate::harness::{Serving, complaint, folder, laggard, output};
use serde_json::Value;
use std::process::Command;

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&output(command.arg("--json"))).unwrap()
}

#[test]
fn a_bad_file_is_named_and_the_exit_is_not_zero() {
    let dir = folder(&[("notes.csv", "colour,size\nred,3\n")]);
    for name in ["notes.csv", "absent.csv"] {
        assert!(complaint(laggard(&["analyze", name]).current_dir(&dir)).contains(name));
    }
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(output(&mut laggard(&["completions", shell])).contains("analyze"));
    }
}

#[test]
fn status_gives_the_fleet_or_the_analyzers_refusal() {
    let server = Serving::start("");
    assert_eq!(json(&mut laggard(&["status", "--analyzer", &server.url]))["detecting"], true);
    let url = format!("{}/elsewhere", server.url);
    assert!(complaint(&mut laggard(&["status", "--analyzer", &url])).contains("no such route"));
}
