//! Finds files, and the processes that write them.

use crate::Agent;
use crate::args::kernel_host_name;
use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_DEPTH: usize = 3;
pub const MAX_ENTRIES: usize = 65_536;

/// A device and inode, which a rename keeps.
pub type FileId = (u64, u64);

pub fn id(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

pub type Files = HashMap<FileId, (PathBuf, Metadata)>;

/// Adds the files at or below `root`, and follows no link below it. Says whether it saw them all.
pub fn files(root: &Path, found: &mut Files) -> io::Result<bool> {
    let root = root.canonicalize()?;
    let mut pending = vec![(root.metadata()?, root, 0)];
    let mut room = MAX_ENTRIES;
    while let Some((metadata, path, depth)) = pending.pop() {
        if metadata.is_file() {
            found.insert(id(&metadata), (path, metadata));
        } else if metadata.is_dir() && depth < MAX_DEPTH {
            let entries = match fs::read_dir(path) {
                Err(error) if depth == 0 => return Err(error),
                entries => entries.into_iter().flatten().flatten(),
            };
            for entry in entries.take(room) {
                room -= 1;
                pending
                    .extend(entry.metadata().map(|metadata| (metadata, entry.path(), depth + 1)));
            }
        }
    }
    Ok(room > 0)
}

/// The process on this host that writes each file, where there is one.
///
/// The kernel knows who has a file open, whatever container it is in, and knows of no writer for
/// other hosts' files in a shared folder.
pub fn writers(agent: &Agent, files: &Files) -> HashMap<FileId, u32> {
    let names: std::collections::HashSet<_> =
        files.values().map(|file| file.0.file_name()).collect();
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut holders = Vec::new();
    for process in entries(&agent.args.procfs) {
        let Some(pid) = process.file_name().to_str().and_then(|pid| pid.parse().ok()) else {
            continue;
        };
        for link in entries(&process.path().join("fd")).map(|entry| entry.path()) {
            // A link's mode shows how the file was opened.
            if fs::read_link(&link).is_ok_and(|target| names.contains(&target.file_name()))
                && link.symlink_metadata().is_ok_and(|link| link.mode() & 0o200 != 0)
                && let Some((file, identity)) = link.metadata().ok().zip(agent.jobs.identity(pid))
            {
                holders.push((identity.started, pid, id(&file)));
            }
        }
    }
    // Children inherit open files, so the eldest holder is the writer.
    holders.sort_unstable_by(|a, b| b.cmp(a));
    let named = files.iter().filter_map(|(&id, file)| Some((id, named_writer(agent, file)?)));
    let held = holders.into_iter().map(|(_, pid, id)| (id, pid));
    named.chain(held).filter(|(id, _)| files.contains_key(id)).collect()
}

/// Inspector names a file `HOST-pidPID.log`, which serves even while it has the file closed.
fn named_writer(agent: &Agent, (path, metadata): &(PathBuf, Metadata)) -> Option<u32> {
    let (host, pid) = path.file_name()?.to_str()?.strip_suffix(".log")?.rsplit_once("-pid")?;
    let pid = pid.parse().ok().filter(|_| host == agent.name || host == kernel_host_name())?;
    (agent.jobs.identity(pid)?.uid == metadata.uid()).then_some(pid)
}
