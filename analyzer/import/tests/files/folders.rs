use crate::support::*;
use laggard_import::{Progress, load};

#[test]
fn other_files_in_a_folder_are_skipped_with_a_warning() {
    let folder = Folder::of(timings(&job(3, None)))
        .with(
            "notes.md",
            format!(
                "# Run 7\nIts rows:\n{TIMINGS}\nx,9,dp,0,send,,1,1\nAll went well, we think.\n"
            ),
        )
        .with("log", "starting\n".repeat(9) + &crate::plugins::comma(&job(1, None), 0))
        .with("core.gz", &gzip((0..9999).map(|n| format!("{n} ")).collect::<String>())[..5000])
        .with("deep/model.bin", [0, 159, 146, 150])
        .with("empty", "")
        .with("old.csv", "host,nic,time_s\n");
    std::os::unix::fs::symlink(folder.path(), folder.path().join("deep/loop")).unwrap();
    let recording = folder.load();
    assert_eq!(calls(&recording).len(), 18);
    for words in [
        "notes.md",
        "log",
        "core.gz",
        "model.bin",
        "empty: skipped",
        "lacks `tx_bytes` and `rx_bytes`",
    ] {
        assert!(warned(&recording, words), "{words}: {:?}", recording.warnings());
    }
}

#[test]
fn a_file_that_was_asked_for_must_exist_and_be_of_a_known_kind() {
    let folder = Folder::of(timings(&job(3, None))).with("notes.md", "# Run 7\n");
    for (name, cause) in [("notes.md", "no known kind. Laggard reads"), ("absent", "No such file")]
    {
        let paths = [folder.path().join("data"), folder.path().join(name)];
        let error = load(&paths, Progress::Hidden).err().unwrap();
        assert_eq!(error.path(), Some(&*paths[1]));
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn nothing_to_read_is_an_error() {
    assert!(Folder::new().fault().contains("no recording. Laggard reads"));
    assert!(Folder::of("hello\n").fault().contains("no recording, only data. "));
    assert_eq!(Folder::of("\n").fault(), "data: the file is empty");
    assert_eq!(Folder::of(TIMINGS).fault(), "data: the table has no rows");
}

#[test]
fn a_near_miss_is_told_what_to_record_instead() {
    let cases = [
        ("# gpu    pwr  gtemp\n# Idx      W      C\n    0    100   40\n", "dmon"),
        ("2026/07/03 22:10:46.109, 0, 97 %\n", "leave out `noheader`"),
        ("index, power.draw [W]\n0, 70 W\n", "lacks `timestamp`; record `nvidia-smi --query-gpu"),
        ("timestamp, memory.used [MiB]\n", "lacks clocks, power and utilisation"),
        ("nccl_collective_exec_time_microseconds{node=\"a\"} 4\n", "NCCL_INSPECTOR_PROM_DUMP"),
        (r#"{"traceEvents": [{"name": "aten::mm", "ts": 1, "dur": 2}]}"#, "no NCCL kernel"),
    ];
    for (content, words) in cases {
        let fault = Folder::of(content).fault();
        assert!(fault.starts_with("data: ") && fault.contains(words), "{fault}");
    }
}

#[test]
fn files_are_found_eight_folders_down_and_no_deeper() {
    let at =
        |depth| Folder::new().with(&format!("{}data", "a/".repeat(depth)), timings(&job(3, None)));
    assert_eq!(calls(&at(8).load()).len(), 18);
    assert!(at(9).try_load().is_err());
}
