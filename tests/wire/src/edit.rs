//! Changes that keep a batch well formed, and so reach the detector.

use laggard_telemetry::report::{Batch, Durations, Neighbour, Position, Report};

const WHOLE: [u64; 10] =
    [0, 1, 2, 7, 0xffff, 1 << 30, 0xffff_ffff, (1 << 63) - 1, 1 << 63, u64::MAX];
const REAL: [f64; 12] =
    [0.0, 1e-40, 1e-9, 0.5, 59.0, 1e4, 1e19, 3e38, 1e308, -1.0, -1e308, f64::NAN];

trait Field {
    fn set(&mut self, choice: usize);
}

macro_rules! numbers {
    ($values:ident as $($kind:ty),*) => {$(
        impl Field for $kind {
            fn set(&mut self, choice: usize) {
                *self = $values[choice % $values.len()] as $kind;
            }
        }
    )*};
}
numbers!(WHOLE as u8, i32, u32, u64);
numbers!(REAL as f32, f64);

impl Field for bool {
    fn set(&mut self, _: usize) {
        *self = !*self;
    }
}

impl<T: Field + Default> Field for Option<T> {
    fn set(&mut self, choice: usize) {
        self.get_or_insert_default().set(choice);
        self.take_if(|_| choice % 13 == 12);
    }
}

impl<T: Field> Field for Vec<T> {
    fn set(&mut self, choice: usize) {
        self.iter_mut().step_by(1 + choice / 128).for_each(|item| item.set(choice));
    }
}

/// Sets the one of some fields that `field` picks.
macro_rules! set_one {
    ($field:expr, $choice:expr, $of:ident: $($name:ident)*) => {{
        let fields: &mut [&mut dyn Field] = &mut [$(&mut $of.$name),*];
        fields[$field % fields.len()].set($choice);
    }};
}

/// `scope` picks one host or all, and one report or all.
pub fn apply(batches: &mut [Batch], [scope, field, choice]: [u8; 3]) {
    let (scope, field, choice) = (usize::from(scope), usize::from(field), usize::from(choice));
    let picked = |pick: usize, number: usize, of: usize| pick >= of || pick == number;
    let hosts = batches.iter_mut().enumerate().filter(|(host, _)| picked(scope % 8, *host, 4));
    for (_, batch) in hosts {
        if field == 255 {
            batch.sent_s.set(choice);
        }
        let reports = batch.reports.iter_mut().rev().enumerate();
        for (_, report) in reports.filter(|(age, _)| picked(scope / 8, *age, 12)) {
            edit_report(report, field % 10, field / 10, choice);
        }
    }
}

fn edit_report(report: &mut Report, part: usize, field: usize, choice: usize) {
    let whole = WHOLE[choice % WHOLE.len()];
    let ranks = report.jobs.iter_mut().flat_map(|job| &mut job.ranks);
    match part {
        0 => set_one!(field, choice, report: start_s end_s cpu_steal cpu_pressure),
        1 | 2 => ranks.flat_map(|rank| &mut rank.tracks).for_each(|track| {
            set_one!(field, choice, track: group op group_size seqs_per_step stride from_seq age_s
                spans own_us collective_us exchange_us calls place_rows places layout)
        }),
        3 if field % 2 == 1 => ranks.flat_map(|rank| &mut rank.transfers).for_each(|transfer| {
            set_one!(field / 2, choice, transfer: group op peer group_rank group_size call_bytes
                bytes_per_s step_bytes)
        }),
        3 => ranks.for_each(
            |rank| set_one!(field / 2, choice, rank: number is_pid gpu quiet_s lossy pattern),
        ),
        4 => ranks.for_each(|rank| {
            let (position, peer) = (Position { group: 1, op: 1, seq: whole }, whole as u32);
            let (seqs, durations_us) = (vec![whole; 9], vec![WHOLE[choice / 26]; 9]);
            match field % 6 {
                0 => rank.stuck_in = Some(position),
                1 => rank.reached.push(position),
                2 => rank.neighbours.push(Neighbour { group: 1, peer, group_rank: None }),
                3 => rank.all_to_all_groups.push(whole),
                4 => rank.tracks.clear(),
                _ => rank.durations.push(Durations { seqs, durations_us, ..Durations::default() }),
            }
        }),
        5 => report.gpus.iter_mut().for_each(|gpu| {
            set_one!(field, choice, gpu: index utilization sm_active tensor_active power_w computing
                loaded_clock_mhz thermal_throttle power_brake temperature_c pcie_generation
                pcie_width pcie_replays_per_s nvlink_errors_per_s ecc_errors_per_s longest_idle_s)
        }),
        6 => report.ports.iter_mut().for_each(|port| {
            set_one!(field, choice, port: tx_bytes_per_s rx_bytes_per_s link_rate_bps errors_per_s
                congestion_per_s transmit_wait_per_s)
        }),
        7 => {
            let waves = report.jobs.iter_mut().flat_map(|job| &mut job.gpu_wave);
            waves.chain(&mut report.port_wave).for_each(|wave| {
                set_one!(field, choice, wave: start_s intervals_ms levels full_scale instantaneous)
            })
        }
        8 => report.jobs.iter_mut().for_each(|job| set_one!(field, choice, job: attempt gpus)),
        // Without timings, the counters are judged.
        _ => report.jobs.iter_mut().for_each(|job| job.ranks.clear()),
    }
}
