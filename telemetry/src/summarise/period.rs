//! Finds after how many calls a stream repeats itself, from its gaps and message sizes.

/// One call, as the search sees it.
#[derive(Clone, Copy)]
pub struct Beat {
    /// Seconds since the stream's last call ended. NaN stands for a call that was not seen.
    pub gap_s: f32,
    pub bytes: u32,
}

impl Beat {
    pub const ABSENT: Beat = Beat { gap_s: f32::NAN, bytes: 0 };
}

/// The shortest repetition that is taken for a step while a longer one might be found.
const MIN_STEP_S: f32 = 0.1;
/// One that is under twice as long may be a bucket of a backward pass, in a step of up to this.
/// What repeats more slowly around it is a checkpoint.
const MAX_STEP_OF_BUCKETS_S: f32 = 2.5;
/// Rare long gaps are a step's forward pass or a checkpoint. They are cut down to these quantiles
/// in turn, and count only if what repeats without them is too short or too full to be a step.
const CLIP_QUANTILES: [f32; 4] = [0.85, 0.97, 0.993, 1.0];

/// The period, in sequence numbers, of `beats`, which lie `seq_s` seconds apart on average.
pub fn find(beats: &[Beat], seq_s: f32) -> Option<usize> {
    let mut gaps: Vec<f32> =
        beats.iter().map(|beat| beat.gap_s).filter(|gap| !gap.is_nan()).collect();
    if gaps.len() < 3 {
        return None;
    }
    gaps.sort_unstable_by(f32::total_cmp);
    let (mut shortest, mut brief) = (None, None);
    for quantile in CLIP_QUANTILES {
        let clip_s = 1.25 * gaps[((gaps.len() as f32 * quantile) as usize).min(gaps.len() - 1)];
        let gap_share =
            gaps.iter().map(|gap| gap.min(clip_s)).sum::<f32>() / (beats.len() as f32 * seq_s);
        if gap_share < 0.25 && quantile < 1.0 {
            continue;
        }
        let lag = shortest_lag(beats, clip_s, true).or_else(|| shortest_lag(beats, clip_s, false));
        let step_s = lag.unwrap_or(0) as f32 * seq_s;
        if step_s >= 2.0 * MIN_STEP_S {
            return brief.filter(|_| step_s > MAX_STEP_OF_BUCKETS_S).or(lag);
        }
        brief = brief.or(lag.filter(|_| step_s >= MIN_STEP_S));
        shortest = shortest.or(lag);
        if gaps.last().is_some_and(|&longest| longest <= clip_s) {
            break;
        }
    }
    brief.or(shortest)
}

/// The least shift at which the stream matches itself about as well as at any nearby longer one.
fn shortest_lag(beats: &[Beat], clip_s: f32, match_bytes: bool) -> Option<usize> {
    let longest = beats.len() / 3;
    let mut mismatches: Vec<f32> = Vec::new();
    (1..=longest).find(|&lag| {
        let mut extend = |to: usize| {
            for lag in mismatches.len() + 1..=to {
                mismatches.push(mismatch(beats, lag, clip_s, match_bytes));
            }
            (mismatches[lag - 1], mismatches.iter().copied().fold(f32::INFINITY, f32::min))
        };
        extend(lag).0 < 0.3 && {
            let (own, best) = extend((4 * lag).max(8).min(longest));
            own <= 1.6 * best + 0.05
        }
    })
}

/// From 0, where shifting by `lag` changes nothing, to 1 or more.
fn mismatch(beats: &[Beat], lag: usize, clip_s: f32, match_bytes: bool) -> f32 {
    // Sums in whole numbers, without branches, so that the compiler vectorises them.
    let per_s = 65_536.0 / clip_s.max(f32::MIN_POSITIVE);
    let (mut apart, mut total, mut pairs, mut resized, mut present) = (0, 0, 0, 0, 0);
    for (a, b) in beats.iter().zip(&beats[lag..]) {
        let both = i32::from(!a.gap_s.is_nan() & !b.gap_s.is_nan());
        let [x, y] = [a, b].map(|beat| whole(beat.gap_s * per_s));
        apart += (x - y).abs() & -both;
        total += (x + y) & -both;
        pairs += both;
        present += i32::from(!a.gap_s.is_nan());
        resized += both & i32::from(match_bytes & (a.bytes != b.bytes));
    }
    if pairs * 5 <= present * 2 || resized * 200 > pairs {
        return f32::INFINITY;
    }
    apart as f32 / total.max(1) as f32
}

/// `value`, which is not negative, as a whole number of at most 65,536.
fn whole(value: f32) -> i32 {
    const SHIFT: f32 = (1 << 23) as f32;
    ((if value < 65_536.0 { value } else { 65_536.0 } + SHIFT).to_bits() - SHIFT.to_bits()) as i32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Repeats a step of (gap, duration) calls, with a little noise and `extra` before each step.
    fn period_of(step: &[(f32, f32)], steps: usize, extra: impl Fn(usize) -> f32) -> Option<usize> {
        let mut seconds = 0.0;
        let mut beats = Vec::new();
        for (index, &(gap_s, duration_s)) in
            step.iter().cycle().take(steps * step.len()).enumerate()
        {
            let stall_s = if index % step.len() == 0 { extra(index / step.len()) } else { 0.0 };
            let gap_s = gap_s * (1.0 + 0.05 * (index as f32 * 1.7).sin()) + stall_s;
            seconds += gap_s + duration_s;
            beats.push(Beat { gap_s, bytes: 4096 });
        }
        find(&beats, seconds / beats.len() as f32)
    }

    #[test]
    fn equal_calls_are_split_at_the_long_gap() {
        assert_eq!(period_of(&[(0.24, 0.07), (0.0003, 0.07)], 20, |_| 0.0), Some(2));
        let buckets: Vec<_> = (0..50).map(|i| (if i == 0 { 0.4 } else { 0.002 }, 0.01)).collect();
        assert_eq!(period_of(&buckets, 8, |_| 0.0), Some(50));
    }

    #[test]
    fn regular_checkpoints_are_not_steps() {
        let stall = |step| if step % 10 == 9 { 1.5 } else { 0.0 };
        assert_eq!(period_of(&[(0.3, 0.1)], 100, stall), Some(1));
        assert_eq!(period_of(&[(0.24, 0.07), (0.0003, 0.07)], 100, stall), Some(2));
    }

    #[test]
    fn short_buckets_are_not_steps_but_short_steps_are() {
        let forward = |step| if step % 7 == 0 { 0.33 } else { 0.0 };
        assert_eq!(period_of(&[(0.06, 0.02)], 140, forward), Some(7));
        let checkpoint = |step| if step % 40 == 39 { 1.5 } else { 0.0 };
        assert_eq!(period_of(&[(0.1, 0.02)], 400, checkpoint), Some(1));
    }

    #[test]
    fn sizes_tell_layers_from_steps() {
        let beats: Vec<_> =
            (0..60).map(|i| Beat { gap_s: 0.3, bytes: if i % 12 == 0 { 9 } else { 5 } }).collect();
        assert_eq!(find(&beats, 0.35), Some(12));
    }

    #[test]
    fn numbers_taken_by_other_calls_count_towards_the_period() {
        let beat = |i| if i % 3 == 0 { Beat { gap_s: 0.3, bytes: 5 } } else { Beat::ABSENT };
        assert_eq!(find(&(0..60).map(beat).collect::<Vec<_>>(), 0.12), Some(3));
    }
}
