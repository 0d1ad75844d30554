//! A launcher's private folder. It holds the hook, and the files through which that and the watcher
//! talk, which `python/laggard_hook/rendezvous.py` lists.

use anyhow::{Context, Result};
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The name and the text of some files of one of Laggard's Python packages.
macro_rules! python_files {
    ($package:literal: $($name:literal)*) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../python/", $package, "/", $name)))),*]
    };
}
pub(crate) use python_files;

/// The program carries the hook, since the job's Python may not be the one that has the wheel.
const HOOK: &[(&str, &str)] = python_files!("laggard_hook":
    "__init__.py" "attach.py" "collectives.py" "ddp.py" "functional.py" "gpu_clock.py" "groups.py"
    "imports.py" "patching.py" "phases.py" "recorder.py" "rendezvous.py" "reporter.py" "stack.py"
);
const SITECUSTOMIZE: &str = include_str!("../../../python/startup/sitecustomize.py");

/// A socket's path has 107 bytes at most, and ours need the rest.
const MAX_TEMPORARY_BYTES: usize = 48;
pub const SOCKET: &str = "timings.sock";

pub struct Folder(pub PathBuf);

/// Where private folders are made.
pub fn temporary() -> PathBuf {
    let usual = std::env::temp_dir();
    let fits = usual.is_absolute() && usual.as_os_str().len() <= MAX_TEMPORARY_BYTES;
    if fits && usual.is_dir() { usual } else { "/tmp".into() }
}

impl Folder {
    pub fn create() -> Result<Folder> {
        let made = tempfile::Builder::new()
            .prefix("laggard-run-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(temporary())?;
        for name in ["ranks", "last-calls", "admitted", "python/laggard_hook"] {
            fs::create_dir_all(made.path().join(name))?;
        }
        fs::write(made.path().join("python/sitecustomize.py"), SITECUSTOMIZE)?;
        for (name, text) in HOOK {
            fs::write(made.path().join("python/laggard_hook").join(name), text)?;
        }
        Ok(Folder(made.keep()))
    }

    /// The variables that turn the hook on in a job.
    pub fn environment(&self) -> [(&'static str, OsString); 3] {
        let mut search = self.file("python").into_os_string();
        if let Some(own) = std::env::var_os("PYTHONPATH").filter(|own| !own.is_empty()) {
            search.extend([":".into(), own]);
        }
        [
            ("PYTHONPATH", search),
            ("LAGGARD_HOOK", "1".into()),
            ("LAGGARD_RUN_DIR", self.0.clone().into()),
        ]
    }

    pub fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join(name)
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.file(name)).ok()
    }

    /// Whole or not at all.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let draft = self.file("draft");
        fs::write(&draft, text)
            .and_then(|()| fs::rename(&draft, self.file(name)))
            .with_context(|| format!("cannot write in {}", self.0.display()))
    }

    pub fn count(&self, name: &str) -> usize {
        fs::read_dir(self.file(name)).map_or(0, Iterator::count)
    }

    pub fn remove(&self) {
        // What is left is in the temporary folder, and holds nothing of use.
        let _ = fs::remove_dir_all(&self.0);
    }
}

#[cfg(test)]
pub fn assert_carries(package: &str, files: &[(&str, &str)]) {
    let package = format!("{}/../python/{package}", env!("CARGO_MANIFEST_DIR"));
    let names = fs::read_dir(package).unwrap().map(|it| it.unwrap().file_name());
    let mut names: Vec<_> = names.filter_map(|it| it.into_string().ok()).collect();
    names.retain(|name| name.ends_with(".py"));
    names.sort();
    assert_eq!(names, Vec::from_iter(files.iter().map(|(name, _)| *name)));
}

#[test]
fn the_program_carries_every_file_of_the_hook() {
    assert_carries("laggard_hook", HOOK);
}
