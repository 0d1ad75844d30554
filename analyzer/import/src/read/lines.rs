//! Files of JSON lines: NCCL Inspector's, CoMMA's, and what the timings socket takes.

use super::File;
use super::torn::TornLines;
use crate::error::Fault;
use crate::recording::{Job, Stream};
use laggard_telemetry::lines::{Annotated, Format, LineError, MAX_LINE_BYTES, Parser};
use laggard_telemetry::sample::{ProcessId, Timing};
use std::io::{BufRead, Read};
use std::path::Path;

pub fn read(mut reader: impl BufRead, file: &mut File) -> Result<u64, Fault> {
    let folder_job = inspector_job(file.path);
    let mut parser = Parser::default();
    let mut line = Vec::new();
    let (mut calls, mut torn) = (0, TornLines::default());
    for number in 1.. {
        line.clear();
        let read = reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line);
        match read.map_err(|error| Fault::at(number, error))? {
            0 => break,
            MAX_LINE_BYTES => return Err(Fault::at(number, "the line is over 4 MiB long")),
            _ => {}
        }
        match parser.parse_annotated(&line) {
            Ok(Some(mut parsed)) => {
                let record = &mut parsed.record;
                if parser.format() == Some(Format::Comma) {
                    record.host = Some(file.origin.host.clone());
                    record.pid = Some(file.origin.pid);
                }
                record.job = record.job.take().or_else(|| folder_job.clone());
                store(&parsed, file).map_err(|cause| Fault::at(number, cause))?;
                calls += 1;
                if parser.misses_receives() {
                    let why = "CoMMA has left out most receives, whose waiting would pass for \
                               compute; record with NCCL_PROFILER_P2P_RECV_SAMPLE_RATE=1";
                    return Err(Fault::at(number, why));
                }
            }
            Ok(None) => {}
            Err(_) if !line.ends_with(b"\n") => file.skip_half_written(number),
            // `tail -c` and rotation by size both leave this.
            Err(LineError::Json(_) | LineError::Invalid("the line", _)) if number == 1 => {
                file.warn(1, "skipped the first line, which is not whole")
            }
            Err(error @ (LineError::Json(_) | LineError::Invalid("the line", _))) => {
                torn.skip(number, error, calls)?
            }
            Err(error) => return Err(Fault::at(number, error)),
        }
    }
    torn.finish(calls, file)?;
    Ok(calls)
}

/// Inspector's default folder is named after the Slurm job.
fn inspector_job(path: &Path) -> Option<String> {
    let id = path.parent()?.file_name()?.to_str()?.strip_prefix("nccl-inspector-")?;
    id.parse::<u64>().is_ok().then(|| id.to_owned())
}

fn store(
    Annotated { record, step, group_name, .. }: &Annotated,
    file: &mut File,
) -> Result<(), String> {
    let host = record.host.as_deref().ok_or("the line names no host")?;
    let id: ProcessId = record.process_id().ok_or("the line names no rank and no PID")?;
    let job = Job { id: record.job.as_deref().map(Into::into), attempt: record.attempt };
    let call = &record.call;
    let stream = Stream {
        group: call.group,
        op: call.op,
        peer: call.peer,
        group_rank: call.group_rank,
        group_size: call.group_size,
        is_from_hook: false,
        has_starts: !matches!(call.timing, Timing::DurationOnly { .. }),
    };
    let stream = file.builder.stream(host, job, id, stream)?;
    if let Some(name) = group_name {
        file.builder.name_group(host, name)?;
    }
    file.builder.call(stream, call.seq, call.bytes, *step, call.timing)
}
