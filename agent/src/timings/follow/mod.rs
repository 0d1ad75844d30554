//! Follows the files of NCCL Inspector and CoMMA as they grow and are rotated.

mod search;
mod tail;

use super::{Source, take_records, take_untimed};
use crate::Agent;
use crate::board::Panel;
use crate::clock::{self, Every, Schedule};
use crate::job::{Claim, Identity, Sender};
use crate::reason::{Fault, Reason};
use laggard_telemetry::lines::Parser;
use laggard_telemetry::report::Untimed;
use search::{FileId, Files};
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use tail::Tail;

/// Inspector writes minutes of calls at once when told to.
const SOURCE: Source = Source { name: "file", plausible_age_s: -120.0..=600.0 };
const MAX_FILES: usize = 256;
/// A file that was rotated away is closed after this long without growing.
const IDLE_S: f64 = 30.0;
const HUNG_AFTER_S: f64 = 30.0;

/// A process and its files, oldest first. They share a parser, so counts go on through a rotation.
struct Writer {
    identity: Arc<Identity>,
    parser: Parser,
    files: Vec<(FileId, Tail, f64)>,
}

pub struct Follower {
    panels: Vec<Panel>,
    writers: HashMap<u32, Writer>,
    /// Each file's length at the last search. `None` before the first.
    lengths: Option<HashMap<FileId, u64>>,
}

pub fn run(agent: &Agent) {
    let mut follower = Follower::new(agent);
    let mut search = Every::new(agent.args.slow_period_s());
    let mut schedule = Schedule::new(agent.args.report_interval / 10.0, 0.0, clock::now_s());
    loop {
        let now_s = clock::now_s();
        if search.is_due(now_s) {
            follower.search(agent, now_s);
        }
        follower.read(agent, now_s);
        schedule.wait();
    }
}

impl Follower {
    pub fn new(agent: &Agent) -> Self {
        let panel =
            |path: &Path| agent.board.panel(SOURCE.name, &path.to_string_lossy(), HUNG_AFTER_S);
        let panels = agent.args.follow.iter().map(|path| panel(path)).collect();
        Follower { panels, writers: HashMap::new(), lengths: None }
    }

    /// Takes up the files that are new or have changed, and that a process on this host writes.
    pub fn search(&mut self, agent: &Agent, now_s: f64) {
        let mut files = Files::new();
        for (root, panel) in agent.args.follow.iter().zip(&self.panels) {
            match search::files(root, &mut files).map_err(|error| Fault::at(root, error)) {
                Ok(complete) => {
                    agent.board.count_dropped(
                        SOURCE.name,
                        "too_many_files",
                        usize::from(!complete),
                    );
                    panel.show([]);
                }
                Err(fault) if fault.reason == Reason::Unsupported => {
                    panel.fail(Fault { reason: Reason::NoDevice, ..fault });
                }
                Err(fault) => panel.fail(fault),
            }
        }
        let before =
            self.lengths.replace(files.iter().map(|(&id, file)| (id, file.1.len())).collect());
        let open: Vec<_> =
            self.writers.values().flat_map(|w| &w.files).map(|file| file.0).collect();
        let known = |id: &FileId| before.as_ref().and_then(|lengths| lengths.get(id).copied());
        files.retain(|id, (_, metadata)| !open.contains(id) && known(id) != Some(metadata.len()));
        if files.is_empty() {
            return;
        }
        for (count, (id, pid)) in (open.len()..).zip(search::writers(agent, &files)) {
            let (path, metadata) = &files[&id];
            // What was written before the agent started is not news.
            let offset = match before {
                None => metadata.len(),
                Some(_) => known(&id).filter(|&length| length < metadata.len()).unwrap_or(0),
            };
            if count >= MAX_FILES {
                agent.board.count_dropped(SOURCE.name, "too_many_files", 1);
            } else if let Some((file, identity)) = open_same(path, id).zip(agent.jobs.identity(pid))
            {
                let fresh = Writer { identity, parser: Parser::default(), files: Vec::new() };
                let writer = self.writers.entry(pid).or_insert(fresh);
                writer.files.push((id, Tail::new(file, offset), now_s));
            } else {
                agent.board.count_dropped(SOURCE.name, "unreadable", 1);
            }
        }
    }

    pub fn read(&mut self, agent: &Agent, now_s: f64) {
        self.writers.retain(|&pid, Writer { identity, parser, files }| {
            let alive = agent.jobs.is_alive(pid, identity);
            let newest = files.last().map(|file| file.0);
            let (mut records, mut bad) = (Vec::new(), 0);
            files.retain_mut(|(id, tail, grew_s)| {
                let grew = tail.read(|line| match line.map(|line| parser.parse_annotated(line)) {
                    Some(Ok(record)) => records.extend(record),
                    _ => bad += 1,
                });
                if grew.unwrap_or(false) {
                    *grew_s = now_s;
                }
                Some(*id) == newest || now_s - *grew_s < IDLE_S
            });
            // The PID in a line is the container's, not the host's.
            records.iter_mut().for_each(|line| line.record.pid = None);
            agent.board.count_dropped(SOURCE.name, "bad_line", bad);
            let sender = Sender { pid, uid: identity.uid };
            if parser.misses_receives() && !records.is_empty() {
                agent.board.count_dropped(SOURCE.name, "sampled_receives", records.len());
                take_untimed(agent, sender, &Claim::default(), Untimed::UnseenCalls, now_s);
            } else {
                take_records(&SOURCE, agent, sender, records, now_s);
            }
            alive
        });
    }
}

/// Opens a path only if it is still the file that was found: its folder's owner could swap it.
fn open_same(path: &Path, id: FileId) -> Option<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    (search::id(&file.metadata().ok()?) == id).then_some(file)
}
