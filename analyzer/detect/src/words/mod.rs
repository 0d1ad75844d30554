//! All of the detector's English.

mod counters;
mod hang;
pub mod hosts;
mod timings;
pub mod verdict;
pub mod warnings;

pub fn percent(share: f32) -> String {
    format!("{:.0}%", share * 100.0)
}

pub fn seconds(seconds: f32) -> String {
    if seconds < 1.0 { format!("{:.0} ms", seconds * 1e3) } else { format!("{seconds:.2} s") }
}

fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

/// The first few of some names, and how many more there are.
fn some_of(mut names: impl Iterator<Item = String>) -> String {
    const MOST: usize = 8;
    let first = names.by_ref().take(MOST).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
