//! Spreads a large evaluation over the machine's cores, because reports wait while it runs.

use rayon::iter::{IndexedParallelIterator, IntoParallelIterator, ParallelIterator};

/// For fewer hosts, waking other threads costs more than it saves.
const LEAST_HOSTS: usize = 4096;
/// Jobs differ in size by thousands, so a thread takes no more than this many at once.
const MAX_RUN: usize = 16;

/// What `work` makes of each of `parts`, in order. `hosts` is how many they cover in all.
pub fn map<T: Send, U: Send>(
    parts: impl IntoIterator<Item = T>,
    hosts: usize,
    work: impl Fn(T) -> U + Send + Sync,
) -> Vec<U> {
    if hosts < LEAST_HOSTS {
        return parts.into_iter().map(work).collect();
    }
    Vec::from_iter(parts).into_par_iter().with_max_len(MAX_RUN).map(work).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_the_same_for_any_fleet() {
        for hosts in [1, LEAST_HOSTS] {
            assert!(map(0..1000, hosts, |part| 2 * part).into_iter().eq((0..2000).step_by(2)));
        }
    }
}
