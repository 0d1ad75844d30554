use laggard_detect::view::{HeatMap, HeatRow};
use laggard_history::{Roster, Survey, Surveyed};

/// The ten minutes up to `end_s`, of which `b` is 30% slow in the second hour.
fn survey(end_s: f64) -> Survey {
    let is_slow = |cell: i32| (3600.0..7200.0).contains(&(end_s - 595.0 + 10.0 * f64::from(cell)));
    let row = |host: &str, level| HeatRow {
        host: host.into(),
        role: "all ranks".into(),
        cells: (0..60).map(|cell| Some(if is_slow(cell) { level } else { 0 })).collect(),
    };
    let slower = if is_slow(30) { 0.3 } else { 0.0 };
    let b = Surveyed { standings: vec![("GPU-b".into(), slower)], ..Surveyed::default() };
    let rows = vec![row("a", 0), row("b", 30)];
    Survey {
        hosts: [("a".into(), Surveyed::default()), ("b".into(), b)].into(),
        heat_map: Some(HeatMap { start_s: end_s - 600.0, end_s, measure: "own time".into(), rows }),
    }
}

#[test]
fn overlapping_and_repeated_windows_make_one_coarse_heat_map() {
    let (mut roster, uuids) = (Roster::new(0.0), ["GPU-b".to_string()]);
    for end_s in (1..=20).map(|look| 540.0 * f64::from(look)) {
        for _replica in 0..2 {
            roster.take(&survey(end_s), |host| Some((i64::from(host == "b"), &uuids[..])));
        }
    }
    let map = roster.heat_map().unwrap();
    let columns = map.rows[1].cells.len();
    let at = |time_s: f64| map.rows[1].cells[(time_s / map.end_s * columns as f64) as usize];
    assert_eq!([100.0, 3000.0, 4000.0, 6900.0, 7800.0].map(at), [0, 0, 30, 30, 0].map(Some));
    assert!(columns <= 64 && map.rows[0].cells.iter().all(|cell| *cell == Some(0)));
    let (_, slower) = roster.members[1].standings().next().unwrap();
    assert!((slower - 0.1).abs() < 0.015, "{slower}");
}

#[test]
fn new_hardware_under_an_old_name_starts_with_a_clean_line() {
    let (mut roster, uuids) = (Roster::new(3600.0), ["GPU-b".to_string()]);
    roster.take(&survey(7200.0), |host| Some((i64::from(host == "b"), &uuids[..])));
    roster.take(&survey(8400.0), |host| Some((2 * i64::from(host == "b"), &uuids[..])));
    let slower = |at: usize| roster.members[at].standings().next().unwrap().1;
    assert_eq!((roster.members.len(), slower(1), slower(2)), (3, 0.3, 0.0));
}
