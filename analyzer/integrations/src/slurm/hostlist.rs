//! Slurm's host lists, such as `gpu[01-04,7],login`.

use std::collections::BTreeSet;

/// The most hosts in a list.
const MAX_HOSTS: usize = 1 << 17;

/// The names in a list, in its order. `None` if it is malformed or too long.
pub fn expand(list: &str) -> Option<Vec<String>> {
    let (mut hosts, mut bracketed) = (Vec::new(), false);
    let separates = |c: char| {
        bracketed = c == '[' || bracketed && c != ']';
        c == ',' && !bracketed
    };
    for mut rest in list.split(separates).filter(|item| !item.is_empty()) {
        let mut names = vec![String::new()];
        while let Some((prefix, tail)) = rest.split_once('[') {
            let (ranges, tail) = tail.split_once(']')?;
            let numbers =
                numbers(ranges).filter(|numbers| numbers.len() * names.len() <= MAX_HOSTS)?;
            let extend = |name| numbers.iter().map(move |number| format!("{name}{prefix}{number}"));
            (names, rest) = (names.iter().flat_map(extend).collect(), tail);
        }
        hosts.extend(names.into_iter().map(|name| name + rest));
        if hosts.len() > MAX_HOSTS {
            return None;
        }
    }
    hosts.iter().all(|host| !host.contains(']')).then_some(hosts)
}

/// Whether a list has just these names, in any order.
pub(super) fn holds(list: &str, hosts: &[String]) -> bool {
    expand(list).is_some_and(|listed| BTreeSet::from_iter(&listed) == BTreeSet::from_iter(hosts))
}

fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (from, to, width) =
            (first.parse::<u64>().ok()?, last.parse::<u64>().ok()?, first.len());
        if to.checked_sub(from)? >= (MAX_HOSTS - numbers.len()) as u64 {
            return None;
        }
        numbers.extend((from..=to).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// A list of the same names in the same order, short enough for one argument of a command.
pub fn compress(hosts: &[String]) -> String {
    fn split(host: &str) -> (&str, &str) {
        host.split_at(host.trim_end_matches(|c: char| c.is_ascii_digit()).len())
    }
    let follows = |a: &String, b: &String| {
        let ((prefix, digits), (next_prefix, next)) = (split(a), split(b));
        let numbers = digits.parse::<u32>().ok().zip(next.parse::<u32>().ok());
        prefix == next_prefix
            && digits.len() == next.len()
            && numbers.is_some_and(|(a, b)| b.checked_sub(a) == Some(1))
    };
    let run = |run: &[String]| match run {
        [first, .., last] => format!("{}[{}-{}]", split(first).0, split(first).1, split(last).1),
        _ => run.concat(),
    };
    hosts.chunk_by(follows).map(run).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn lists_expand_as_scontrol_expands_them() {
        for (list, names) in [
            ("a[08-10,3]", "a08 a09 a10 a3"),
            ("a[9-10],b", "a9 a10 b"),
            ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
            ("x[1-2]-ib", "x1-ib x2-ib"),
            ("", ""),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), names);
        }
    }

    #[test]
    fn malformed_and_huge_lists_are_refused() {
        for list in
            ["a[3-1]", "a[1", "a1]", "a[]", "a[x]", "a[0-18446744073709551615]", "a[1-999]b[1-999]"]
        {
            assert_eq!(expand(list), None, "{list}");
        }
    }

    #[test]
    fn a_large_job_fits_in_one_argument() {
        let hosts: Vec<_> = (0..16_384).filter(|&n| n != 77).map(|n| format!("gpu-{n}")).collect();
        assert_eq!(
            compress(&hosts),
            "gpu-[0-9],gpu-[10-76],gpu-[78-99],gpu-[100-999],gpu-[1000-9999],gpu-[10000-16383]"
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn compressing_loses_nothing(hosts in prop::collection::vec("[ab]0?[0-3]{0,2}", 0..40)) {
            prop_assert_eq!(expand(&compress(&hosts)), Some(hosts));
        }
    }
}
