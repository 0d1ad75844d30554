//! The table of the ranks that others wait for.

use super::{count, plain};
use laggard_detect::result::{LateRank, TimeSplit, WaitedCall};
use std::fmt::{self, Write};

/// The most rows. They come worst first.
const MAX_ROWS: usize = 8;

/// A heading, and a rank's cell. A column that no rank has a cell in is left out.
type Column = (&'static str, fn(&LateRank) -> Option<String>);

const COLUMNS: [Column; 9] = [
    ("Rank", |late| Some(late.rank?.to_string())),
    ("PID", |late| Some(late.pid?.to_string())),
    ("Host", |late| Some(plain(&late.host))),
    ("Late", |late| Some(format!("{:.1}", 1e3 * late.late_s))),
    ("Last", |late| Some(format!("{:.0}%", 100.0 * late.last_share))),
    ("Kernels", |late| part(late, |split| split.kernels_s)),
    ("Loader", |late| part(late, |split| Some(split.data_loader_s))),
    ("Idle GPU", |late| part(late, |split| split.idle_gpu_s)),
    ("Who waits, and in which calls", |late| {
        late.waited_in.iter().map(waited).reduce(|all, next| format!("{all}; {next}"))
    }),
];

fn part(late: &LateRank, seconds: fn(&TimeSplit) -> Option<f64>) -> Option<String> {
    Some(format!("{:+.1}", 1e3 * seconds(late.split.as_ref()?)?))
}

fn waited(WaitedCall { op, group, wait_s, ranks, rank_count }: &WaitedCall) -> String {
    let who = match ranks[..] {
        [rank] => format!("rank {rank}"),
        _ => count(*rank_count, "rank"),
    };
    let of = group.as_ref().map_or(String::new(), |group| format!(" of group {group}"));
    plain(&format!("{who}, {:.1} in {op}{of}", 1e3 * wait_s))
}

pub fn table(out: &mut String, ranks: &[LateRank]) -> fmt::Result {
    if ranks.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "\n  Others wait for these ranks, in ms a step. This measurement accuses nobody:"
    )?;
    let shown = &ranks[..ranks.len().min(MAX_ROWS)];
    let mut lines = vec![String::from("  "); shown.len() + 1];
    for (heading, cell) in COLUMNS.iter().filter(|it| shown.iter().any(|late| it.1(late).is_some()))
    {
        let cells = shown.iter().map(|late| cell(late).unwrap_or("-".into()));
        let cells: Vec<_> = [heading.to_string()].into_iter().chain(cells).collect();
        let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        for (line, cell) in lines.iter_mut().zip(cells) {
            write!(line, "  {cell:width$}")?;
        }
    }
    lines.iter().try_for_each(|line| writeln!(out, "{}", line.trim_end()))?;
    match ranks.len() - shown.len() {
        0 => Ok(()),
        more => writeln!(out, "    and {more} more; --json has them all."),
    }
}
