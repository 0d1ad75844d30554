//! What the page draws of a window.

use super::*;
use laggard_simulator::{LookAlike, Shape};

#[test]
fn a_silent_host_keeps_its_past_in_the_heat_map() {
    for (timings, silent) in [(true, 1), (true, 3), (true, 6), (false, 1), (false, 6)] {
        let mut job = Job::new(Spec { timings, ..job(6, &[]) });
        let run = judge(300, |now_s| {
            job.advance(now_s).split_off(if now_s > 150.0 { silent } else { 0 })
        });
        let map = run.engine.heat_map(&run.last().key, 30).unwrap();
        for (number, row) in map.rows.iter().enumerate() {
            let has = |column: usize| row.cells[column].is_some();
            // With every host silent, the map ends where they did.
            let goes_on = number >= silent || silent == 6;
            assert_eq!([has(8), has(27)], [true, goes_on], "{timings} {silent}: {row:?}");
        }
    }
}

#[test]
fn a_sound_host_of_a_heavy_stage_looks_like_its_peers() {
    for timings in [true, false] {
        let look_alikes = vec![LookAlike::HeavyLastStage(1.3, 1.3)];
        let shape = Shape::Pipeline { stages: 4 };
        let run = play(Spec { timings, shape, look_alikes, step_s: 2.0, ..job(12, &[]) }, 120);
        let comparisons = run.engine.compare(&run.last().key, &["node-3"], 6).remove(0);
        let computing = comparisons.iter().find(|it| it.signal == "Time computing").unwrap();
        let sum = |values: &[Option<f32>]| values.iter().flatten().sum::<f32>();
        let ratio = sum(&computing.host) / sum(&computing.peers);
        assert!((ratio - 1.0).abs() < 0.03, "{timings}: {ratio}");
    }
}
