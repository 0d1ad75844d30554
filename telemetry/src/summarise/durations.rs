//! Samples the calls of sources that give no start times.

use crate::report::Durations;
use crate::sample::{Call, Op};
use crate::wire::MAX_STREAMS;

/// The most calls in one report, over all of a rank's streams.
const MAX_CALLS: usize = 512;

/// A call's stream, sequence number and microseconds.
type Entry = ((u64, Op, Option<u32>), u64, u64);

#[derive(Default)]
pub struct DurationSampler {
    calls: Vec<Entry>,
}

/// Orders calls alike on every rank, and with no rhythm that could match the step's.
fn lot(seq: u64) -> u64 {
    seq.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl DurationSampler {
    pub fn push(&mut self, call: &Call, duration_s: f64) {
        self.calls.push(((call.group, call.op, call.peer), call.seq, (duration_s * 1e6) as u64));
        if self.calls.len() >= 8 * MAX_CALLS {
            self.thin();
        }
    }

    /// Gives each stream an equal share of the room.
    fn thin(&mut self) {
        self.calls.sort_unstable_by_key(|&(stream, seq, _)| (stream, lot(seq)));
        let streams = || self.calls.chunk_by(|a, b| a.0 == b.0).take(MAX_STREAMS);
        let share = MAX_CALLS / streams().count().max(1);
        self.calls = streams().flat_map(|calls| calls.iter().take(share)).copied().collect();
    }

    pub fn cut(&mut self) -> Vec<Durations> {
        self.thin();
        let calls = std::mem::take(&mut self.calls);
        let summary = |calls: &[Entry]| {
            let (group, op, peer) = calls[0].0;
            let (seqs, durations_us) = calls.iter().map(|&(_, seq, us)| (seq, us)).unzip();
            Durations { group, op: op.into(), peer, seqs, durations_us }
        };
        calls.chunk_by(|a, b| a.0 == b.0).map(summary).collect()
    }
}
