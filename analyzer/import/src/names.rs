//! Takes the host and the PID from a file's path, for formats that do not hold them.

use crate::error::Warnings;
use std::collections::{HashMap, HashSet};
use std::path::Path;

const EXTENSIONS: [&str; 8] = ["gz", "csv", "tsv", "log", "txt", "out", "json", "jsonl"];
/// Words that say what a file is, not whose.
const LABELS: [&str; 7] = ["nvidia-smi", "nvidia_smi", "nvsmi", "smi", "comma", "latency", "pid"];
const SEPARATORS: [char; 4] = ['-', '_', '.', ' '];

/// What one file stands for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Naming {
    Host,
    /// Its name ends with the PID.
    Process,
}

/// Whose a file is.
#[derive(Debug, Default, PartialEq)]
pub struct Origin {
    pub host: String,
    pub pid: u32,
}

/// The part of their paths that tells files of one kind apart.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Name,
    /// This many folders up, from 0.
    Folder(usize),
    /// The PID alone, so the hosts are unknown.
    Pid,
}

pub struct FileNames {
    parts: HashMap<Naming, Part>,
    known_hosts: HashSet<String>,
}

impl FileNames {
    pub fn new<'a>(
        files: impl Iterator<Item = (&'a Path, Naming)>,
        known_hosts: HashSet<String>,
    ) -> Self {
        let mut kinds: HashMap<Naming, Vec<&Path>> = HashMap::new();
        files.for_each(|(path, naming)| kinds.entry(naming).or_default().push(path));
        let telling = |(naming, paths): (Naming, Vec<&Path>)| {
            let spread = |part: &Part| {
                paths.iter().map(|path| text(path, naming, *part)).collect::<HashSet<_>>().len()
            };
            // The last of equals wins, so a file's own name beats its folder's.
            let parts = [Part::Folder(2), Part::Folder(1), Part::Folder(0), Part::Name];
            let part = parts.into_iter().max_by_key(spread).unwrap_or(Part::Name);
            let pid_alone = naming == Naming::Process && spread(&part) == 1;
            (naming, if pid_alone { Part::Pid } else { part })
        };
        FileNames { parts: kinds.into_iter().map(telling).collect(), known_hosts }
    }

    pub fn origin(&self, path: &Path, naming: Naming) -> Origin {
        let name = text(path, naming, self.parts.get(&naming).copied().unwrap_or(Part::Name));
        let host = self.known_host_in(&name).unwrap_or(&name).to_owned();
        Origin { host, pid: split_number(&stem(path)).1.unwrap_or(0) }
    }

    pub fn warn(&self, warnings: &mut Warnings) {
        if self.parts.get(&Naming::Process) == Some(&Part::Pid) {
            warnings.add(
                "CoMMA's files name no host, so each file stands for one; to see real hosts, \
                 keep the files as HOST/NAME-PID or HOST-PID",
            );
        }
    }

    /// The longest run of whole words that is a host of the other files.
    fn known_host_in<'a>(&self, name: &'a str) -> Option<&'a str> {
        let cuts = || name.match_indices(SEPARATORS).map(|(at, _)| at);
        let starts = [0].into_iter().chain(cuts().map(|at| at + 1));
        let runs = starts.flat_map(|start| {
            cuts().chain([name.len()]).filter_map(move |end| name.get(start..end))
        });
        runs.filter(|run| self.known_hosts.contains(*run)).max_by_key(|run| run.len())
    }
}

fn text(path: &Path, naming: Naming, part: Part) -> String {
    let stem = stem(path);
    let text = match part {
        Part::Name if naming == Naming::Process => unlabelled(split_number(&stem).0).to_owned(),
        Part::Name => unlabelled(&stem).to_owned(),
        Part::Folder(up) => {
            let whole = std::path::absolute(path).unwrap_or_default();
            let folder = whole.ancestors().nth(up + 1).and_then(Path::file_name);
            folder.unwrap_or_default().to_string_lossy().into_owned()
        }
        Part::Pid => stem,
    };
    if text.is_empty() { "unnamed".into() } else { text }
}

/// A file's name without its extensions, or the number that rotation has put after them.
fn stem(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_extension = |word: &str| EXTENSIONS.iter().any(|known| known.eq_ignore_ascii_case(word));
    let mut words = name.split('.');
    let first = words.next();
    first
        .into_iter()
        .chain(words.take_while(|word| !is_extension(word)))
        .collect::<Vec<_>>()
        .join(".")
}

fn unlabelled(mut name: &str) -> &str {
    for label in LABELS {
        name = name.trim_matches(SEPARATORS);
        let after = name.strip_prefix(label).filter(|rest| rest.starts_with(SEPARATORS));
        let before = name.strip_suffix(label).filter(|rest| rest.ends_with(SEPARATORS));
        name = after.or(before).unwrap_or(name);
    }
    name.trim_matches(SEPARATORS)
}

/// A name's text before its last number, and that number.
fn split_number(name: &str) -> (&str, Option<u32>) {
    let numbered = name.trim_end_matches(|letter: char| !letter.is_ascii_digit());
    let before = numbered.trim_end_matches(|letter: char| letter.is_ascii_digit());
    numbered[before.len()..].parse().map_or((name, None), |number| (before, Some(number)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn origins(naming: Naming, paths: &[&str], known: &[&str]) -> Vec<String> {
        let files = paths.iter().map(|path| (Path::new(path), naming));
        let names = FileNames::new(files, known.iter().map(|host| host.to_string()).collect());
        let origins = paths.iter().map(|path| names.origin(Path::new(path), naming));
        origins.map(|Origin { host, pid }| format!("{host} {pid}")).collect()
    }

    #[test]
    fn a_host_is_the_part_of_the_path_that_differs() {
        let hosts = |paths: &[&str], known: &[&str]| origins(Naming::Host, paths, known);
        assert_eq!(hosts(&["x/a.b.csv.gz", "x/nvidia-smi_c.CSV"], &[]), ["a.b 0", "c 0"]);
        assert_eq!(hosts(&["a/logs/gpu.csv", "b/logs/gpu.csv"], &[]), ["a 0", "b 0"]);
        assert_eq!(hosts(&["a.csv", "a.csv.1", "b.csv"], &[]), ["a 0", "a 0", "b 0"]);
        assert_eq!(hosts(&["r_n-1_x.csv", "r_n-11_x.csv"], &["n-1", "n-11"]), ["n-1 1", "n-11 11"]);
    }

    #[test]
    fn a_process_file_ends_with_its_pid() {
        let of = |paths: &[&str]| origins(Naming::Process, paths, &[]);
        assert_eq!(of(&["n1-pid7.json", "comma-n2-7.json"]), ["n1 7", "n2 7"]);
        assert_eq!(
            of(&["a/latency-7.txt", "a/latency-8.txt", "b/latency-7"]),
            ["a 7", "a 8", "b 7"]
        );
        assert_eq!(of(&["x/lat-7.txt", "x/lat-8.txt"]), ["lat-7 7", "lat-8 8"]);
    }
}
