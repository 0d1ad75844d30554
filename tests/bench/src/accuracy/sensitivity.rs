//! Recall against the size of the fault.

use super::score::{laggard_said, share};
use super::trial::{MODES, Trial, is_standing_storm};
use laggard_simulator::{Draw, Fault, Spec, draw};
use plotters::prelude::*;
use serde::Serialize;
use std::path::{Path, PathBuf};

const SIZES: [f64; 10] = [0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5];

/// Measures Laggard's recall for simulated faults of 1% to 50%.
#[derive(clap::Args)]
pub struct Args {
    /// Draws the jobs, which are the same for every size.
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// How many jobs of 4 to 32 hosts to play for each size.
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    jobs: u32,
    /// Write the plot to this SVG file.
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Point {
    size: f64,
    timings: f64,
    counters: f64,
}

fn recall(trials: &[Trial], mode: usize) -> f64 {
    let named: Vec<_> = trials.iter().flat_map(|trial| laggard_said(trial, mode).named_s).collect();
    share(named.iter().flatten().count(), named.len()).unwrap_or(0.0)
}

fn plot(points: &[Point], path: &Path) -> anyhow::Result<()> {
    let area = SVGBackend::new(path, (640, 360)).into_drawing_area();
    area.fill(&WHITE)?;
    let sizes = (0.01..0.5).log_scale().with_key_points(SIZES.into());
    let mut chart = ChartBuilder::on(&area)
        .margin(20)
        .x_label_area_size(40)
        .y_label_area_size(50)
        .build_cartesian_2d(sizes, 0.0..1.0)?;
    let percent = |share: &f64| format!("{:.0}%", 100.0 * share);
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_label_formatter(&percent)
        .y_label_formatter(&percent)
        .x_desc("Size of the simulated fault")
        .y_desc("Faulty hosts named")
        .draw()?;
    for (mode, colour) in [RGBColor(0, 114, 178), RGBColor(230, 159, 0)].into_iter().enumerate() {
        let line = points.iter().map(|point| (point.size, [point.timings, point.counters][mode]));
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(line, style).point_size(3))?
            .label(MODES[mode])
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .label_font(("sans-serif", 15))
        .position(SeriesLabelPosition::LowerRight)
        .draw()?;
    Ok(area.present()?)
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let point = |size: f64| {
        let spec = |number: u32| -> Spec {
            // A link falls to half its rate or less, whatever size is asked for.
            let counts = |fault: &Fault| !fault.kind.is_discrete() && !is_standing_storm(fault);
            let seeds =
                (0..256).map(|again| u64::from(args.seed) << 32 | u64::from(number) << 8 | again);
            let mut specs = seeds
                .map(|seed| draw(Draw { seed, most_hosts: 32, fault_sizes: Some((size, size)) }));
            specs.find(|spec| counts(&spec.faults[0])).expect("most kinds have any size")
        };
        let trials = super::trials(args.jobs, spec);
        Point { size, timings: recall(&trials, 0), counters: recall(&trials, 1) }
    };
    let points = SIZES.map(point);
    if let Some(path) = &args.plot {
        plot(&points, path)?;
    }
    if args.json {
        println!("{}", serde_json::json!({ "points": points }));
    } else {
        println!("| Simulated fault | Named with timings | Named from counters |\n|---|---|---|");
        points.iter().for_each(|p| {
            println!("| {:.0}% | {:.2} | {:.2} |", 100.0 * p.size, p.timings, p.counters)
        });
    }
    Ok(())
}
