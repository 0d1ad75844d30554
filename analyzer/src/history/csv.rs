//! The report as one table, for a spreadsheet.

use crate::clock;
use crate::text::plain;
use laggard_cases_core::history::{LossReport, Lost};
use laggard_detect::result::JobKey;
use laggard_history::LossCause;
use serde::Serialize;

/// `kind` says which of the other columns a row has. All hours are GPU-hours.
#[derive(Default, Serialize)]
struct Row {
    kind: &'static str,
    start: String,
    end: String,
    cluster: String,
    job: String,
    attempt: Option<u32>,
    host: String,
    gpu: String,
    jobs: Option<u64>,
    lost_gpu_hours: Option<f64>,
    straggler: Option<f64>,
    widespread: Option<f64>,
    network: Option<f64>,
    hung: Option<f64>,
    workload: Option<f64>,
    won_back_gpu_hours: Option<f64>,
    gpu_hours: Option<f64>,
    slower: Option<f64>,
    note: String,
}

/// A spreadsheet takes a cell for a formula by its first character, unless an apostrophe comes before.
/// One that splits on semicolons would start a cell after each. Tabs and line breaks are spelt out.
fn text(untrusted: &str) -> String {
    let guard = |part: &str| {
        let is_formula = part.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let is_formula = is_formula.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{part}", if is_formula { "'" } else { "" })
    };
    Vec::from_iter(plain(untrusted).split(';').map(guard)).join(";")
}

fn hours(value: f64) -> Option<f64> {
    Some((value * 1e3).round() / 1e3)
}

fn losing(lost: &Lost) -> Row {
    let of = |cause| hours(lost.get(&cause).copied().unwrap_or(0.0));
    Row {
        lost_gpu_hours: hours(lost.values().sum()),
        straggler: of(LossCause::Straggler),
        widespread: of(LossCause::Widespread),
        network: of(LossCause::Network),
        hung: of(LossCause::Hung),
        workload: of(LossCause::Workload),
        ..Row::default()
    }
}

impl Row {
    fn of_job(self, kind: &'static str, key: &JobKey) -> Row {
        Row {
            kind,
            cluster: text(&key.cluster),
            job: text(&key.id),
            attempt: Some(key.attempt),
            ..self
        }
    }

    fn of_host(self, kind: &'static str, cluster: &str, host: &str) -> Row {
        Row { kind, cluster: text(cluster), host: text(host), ..self }
    }

    fn during(self, start_s: f64, end_s: f64) -> Row {
        Row { start: clock::format(start_s), end: clock::format(end_s), ..self }
    }
}

pub fn write(report: &LossReport) -> csv::Result<Vec<u8>> {
    let total = Row {
        kind: "total",
        won_back_gpu_hours: hours(report.won_back_gpu_hours),
        gpu_hours: hours(report.gpu_hours),
        ..losing(&report.lost_gpu_hours)
    };
    let mut rows = vec![total.during(report.since_s, report.until_s)];
    rows.extend(report.jobs.iter().map(|job| losing(&job.lost_gpu_hours).of_job("job", &job.key)));
    rows.extend(report.hosts.iter().map(|it| {
        let row =
            Row { jobs: Some(it.jobs), lost_gpu_hours: hours(it.lost_gpu_hours), ..Row::default() };
        row.of_host("host", &it.cluster, &it.host)
    }));
    rows.extend(report.slow_gpus.iter().map(|it| {
        let (gpu, note) = (text(it.gpu_uuid.as_deref().unwrap_or_default()), text(&it.text));
        let row = Row {
            gpu,
            note,
            jobs: Some(it.jobs as u64),
            slower: Some(it.slower),
            ..Row::default()
        };
        row.of_host("slow_gpu", &it.cluster, &it.host)
    }));
    rows.extend(report.slower_runs.iter().filter_map(|run| {
        let rerun = run.rerun.as_ref()?;
        let row = Row { slower: Some(rerun.slowdown), note: text(&rerun.text), ..Row::default() };
        Some(row.of_job("slower_run", &run.key).during(run.start_s, run.end_s))
    }));
    rows.extend(report.periods.iter().map(|it| {
        Row { kind: "period", ..losing(&it.lost_gpu_hours) }.during(it.start_s, it.end_s)
    }));
    // The mark tells Excel that the text is UTF-8.
    let mut out = csv::Writer::from_writer(Vec::from("\u{feff}"));
    rows.iter().try_for_each(|row| out.serialize(row))?;
    out.into_inner().map_err(|error| error.into_error().into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_cases_core::history::Offender;

    #[test]
    fn no_name_is_a_formula_however_the_file_is_split() {
        let names = [
            "=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a\n=1", "a;=1", "a;\"=1", "a\",=1",
            "＝1",
        ];
        let hosts = names.map(|host| Offender { host: host.into(), ..Offender::default() }).into();
        let file = write(&LossReport { hosts, ..LossReport::default() }).unwrap();
        for separator in *b",;\t" {
            let reader = csv::ReaderBuilder::new()
                .delimiter(separator)
                .flexible(true)
                .from_reader(&file[..]);
            let rows = Vec::from_iter(reader.into_records().map(Result::unwrap));
            assert_eq!(rows.len(), 1 + names.len());
            let is_formula =
                |cell: &&str| cell.trim_start().starts_with(['=', '+', '@', '＝']) || *cell == "-1";
            assert_eq!(rows.iter().flatten().find(is_formula), None);
        }
        assert_eq!(text("gpu-a3-17.example"), "gpu-a3-17.example");
    }
}
