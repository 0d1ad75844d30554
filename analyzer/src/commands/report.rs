//! `laggard report`.

use super::{Remote, print, print_answer};
use crate::cases::cli::parse_time;
use crate::text::history;
use anyhow::{Result, ensure};
use laggard_cases_core::history::ReportQuery;

#[derive(clap::Args)]
pub struct Args {
    /// From this time on: an age such as 90m or 30d, or a date or time (UTC unless it has an offset) [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<f64>,
    /// Up to this time [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<f64>,
    /// Only this cluster's jobs
    #[arg(long)]
    cluster: Option<String>,
    /// Print one table, for a spreadsheet
    #[arg(long)]
    csv: bool,
}

pub async fn run(args: Args, remote: &Remote, json: bool) -> Result<()> {
    ensure!(!(args.csv && json), "give --csv or --json, not both");
    let query = ReportQuery { since_s: args.since, until_s: args.until, cluster: args.cluster };
    if args.csv {
        return print(&String::from_utf8(remote.get("report.csv", &query).await?)?);
    }
    print_answer(&remote.get("report", &query).await?, json, history::report)
}
