//! All of the detector's English.

mod counters;
pub mod hosts;
pub mod verdict;

pub fn percent(share: f32) -> String {
    format!("{:.0}%", share * 100.0)
}

pub fn seconds(seconds: f32) -> String {
    if seconds < 1.0 { format!("{:.0} ms", seconds * 1e3) } else { format!("{seconds:.2} s") }
}

fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}
