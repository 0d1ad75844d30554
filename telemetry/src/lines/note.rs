//! A line in which the PyTorch hook tells of more than a call.

use super::{LineError, object};
use crate::report::{Hook, Untimed};
use crate::wire::{MAX_NAME_BYTES, MAX_STACK_BYTES};
use serde::Deserialize;

/// More than any job's whole life, so that sums of such times stay finite.
const MAX_PHASE_S: f32 = 1e9;

/// What has happened in a rank since its last note, and how it is now.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Note {
    pub job: Option<String>,
    pub rank: u32,
    /// Without the open call, which has a line of its own.
    pub hook: Hook,
    pub untimed: Untimed,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    hook: Option<u32>,
    job: Option<String>,
    rank: Option<u32>,
    steps: u32,
    loader_s: f32,
    collection_s: f32,
    checkpoint_s: f32,
    overlaps: bool,
    failed: bool,
    busy: bool,
    stack: String,
    untimed: Option<String>,
}

impl Note {
    /// Parses one line of the timings socket.
    pub fn parse(line: &[u8]) -> Result<Note, LineError> {
        let line: Line = object(line)?;
        line.hook.ok_or(LineError::Missing("hook"))?;
        let Line { loader_s, collection_s, checkpoint_s, overlaps, stack, job, .. } = line;
        if ![loader_s, collection_s, checkpoint_s].iter().all(|s| (0.0..MAX_PHASE_S).contains(s)) {
            return Err(LineError::Invalid("a phase", "zero or more and not huge"));
        }
        if stack.len() > MAX_STACK_BYTES {
            return Err(LineError::Invalid("stack", "at most 2048 bytes long"));
        }
        if job.as_ref().is_some_and(|job| job.len() > MAX_NAME_BYTES) {
            return Err(LineError::Invalid("job", "at most 255 bytes long"));
        }
        Ok(Note {
            job,
            rank: line.rank.ok_or(LineError::Missing("rank"))?,
            hook: Hook {
                steps: line.steps as f32,
                loader_s,
                collection_s,
                checkpoint_s,
                overlaps,
                has_failed: line.failed,
                is_busy: line.busy,
                stack,
                ..Hook::default()
            },
            untimed: match line.untimed.as_deref() {
                None => Untimed::No,
                Some("unseen_calls") => Untimed::UnseenCalls,
                Some(_) => Untimed::SourceOff,
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_needs_only_its_mark_and_its_rank() {
        let note = Note::parse(br#"{"job":null,"rank":3,"hook":1,"of_a_later_hook":[]}"#).unwrap();
        assert_eq!((note.rank, note.hook, note.untimed), (3, Hook::default(), Untimed::No));
    }

    #[test]
    fn what_the_wire_would_refuse_is_refused_here() {
        let long = format!(r#""stack":"{}""#, "x".repeat(MAX_STACK_BYTES + 1));
        for field in [r#""loader_s":-1"#, r#""checkpoint_s":1e38"#, r#""steps":-1"#, &long] {
            let line = format!(r#"{{"rank":3,"hook":1,{field}}}"#);
            assert!(Note::parse(line.as_bytes()).is_err(), "{field}");
        }
        assert!(Note::parse(br#"{"rank":3,"op":"all_reduce"}"#).is_err());
    }
}
