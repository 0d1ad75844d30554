//! Finds a table's header, and tells from it which table this is.

use super::SMI_COMMAND;
use super::cells::Column;
use super::records::Records;
use crate::exporters;
use crate::read::Unusable;

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// Titles and comments may stand above the header.
const MAX_ROWS_ABOVE: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Table {
    Timings,
    Nic,
    Gpu,
    Smi,
    Metrics,
}

/// What a table is called, and the columns that it needs, each under any of several names.
struct Needs(Table, &'static str, &'static [&'static [&'static str]]);

const GPU_READINGS: &[&str] = &[
    "power_w",
    "sm_clock_mhz",
    "temperature_c",
    "utilization",
    "sm_active",
    "tensor_active",
    "throttle_reasons",
];
pub const SMI_POWER: &[&str] = &["power.draw.instant", "power.draw", "power.draw.average"];
pub const SMI_CLOCK: &[&str] =
    &["clocks.current.sm", "clocks.sm", "clocks.current.graphics", "clocks.gr"];
const SMI_READINGS: &[&str] = &["utilization.", "power.", "clocks", "temperature.", "memory."];

pub const METRIC_NAME: &[&str] = &["metric_name", "metric", "name"];
pub const METRIC_TIME: &[&str] = &["timestamp", "time", "time_s", "ts", "datetime", "date"];

const TABLES: [Needs; 4] = [
    Needs(
        Table::Timings,
        "a timings",
        &[
            &["host"],
            &["rank", "pid"],
            &["group"],
            &["seq"],
            &["op"],
            &["start_s"],
            &["duration_s"],
        ],
    ),
    Needs(Table::Nic, "a NIC", &[&["host"], &["nic"], &["time_s"], &["tx_bytes"], &["rx_bytes"]]),
    Needs(Table::Gpu, "a GPU", &[&["host"], &["gpu"], &["time_s"], GPU_READINGS]),
    Needs(Table::Metrics, "a metrics", &[METRIC_TIME, METRIC_NAME, exporters::HOST, &["value"]]),
];

pub struct Layout {
    pub table: Table,
    pub separator: u8,
    pub header_line: u64,
    pub names: Vec<String>,
}

impl Layout {
    pub fn find(head: &[u8]) -> Result<Layout, Unusable> {
        let mut nearest = None;
        for separator in SEPARATORS {
            let mut records = Records::new(head, separator);
            for _ in 0..MAX_ROWS_ABOVE {
                let Ok(Some(record)) = records.next_record() else { break };
                let names: Vec<_> = record.cells().map(column_name).collect();
                match table_of(&names) {
                    Some(Ok(table)) => {
                        let header_line = record.line;
                        if header_line == 1 || mostly_rows(&mut records) {
                            return Ok(Layout { table, separator, header_line, names });
                        }
                    }
                    Some(Err(cause)) => nearest = nearest.or(Some((record.line, cause))),
                    None => {}
                }
            }
        }
        let lacks = |(line, cause)| Unusable::Lacks(format!("the header on line {line} {cause}"));
        Err(nearest.map_or(Unusable::Foreign, lacks))
    }

    /// The column with the first of these names that the table has.
    pub fn any(&self, names: &[&'static str]) -> Column {
        let find = |&name: &&'static str| {
            self.names.iter().position(|known| known == name).map(|index| Column { name, index })
        };
        names.iter().find_map(find).unwrap_or(Column { name: names[0], index: Column::ABSENT })
    }

    pub fn column(&self, name: &'static str) -> Column {
        self.any(&[name])
    }

    pub fn job(&self) -> [Column; 2] {
        [self.column("job"), self.column("attempt")]
    }

    pub fn host(&self) -> Column {
        self.any(&["host", "hostname"])
    }

    /// Whether only the file's path says whose rows these are.
    pub fn is_named_by_path(&self) -> bool {
        self.table == Table::Smi && !self.host().is_present()
    }

    pub fn holds_metrics(&self) -> bool {
        self.table == Table::Metrics
    }

    /// How many cells a row must have. Some programs leave out empty ones at its end.
    pub fn least_width(&self) -> usize {
        let needs = TABLES.iter().find(|needs| needs.0 == self.table);
        let last = needs.and_then(|needs| needs.2.iter().map(|names| self.any(names).index).max());
        last.map_or(self.names.len(), |index| index + 1)
    }
}

/// Tells a table under a title from a text that quotes one.
fn mostly_rows(records: &mut Records<&[u8]>) -> bool {
    let (mut rows, mut others) = (0, 0);
    while let Ok(Some(record)) = records.next_record() {
        let is_row = record.width() > 1
            && record.cells().any(|cell| cell.last().is_some_and(u8::is_ascii_digit));
        let is_blank = record.cells().all(|cell| cell.is_empty());
        rows += usize::from(is_row);
        others += usize::from(!is_row && !is_blank);
    }
    rows > 2 * others
}

/// A header's cell in the spelling of the manual, without nvidia-smi's unit.
pub fn column_name(cell: &[u8]) -> String {
    let text = String::from_utf8_lossy(cell).to_lowercase();
    let name = text.split('[').next().unwrap_or_default();
    let words = name.split(|letter: char| !letter.is_alphanumeric() && letter != '.');
    let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
    name.replace("clocks_throttle_reasons", "clocks_event_reasons")
}

/// The table that has this header, or what the header lacks if it is near to one.
fn table_of(names: &[String]) -> Option<Result<Table, String>> {
    let has = |choices: &[&str]| names.iter().any(|name| choices.contains(&&**name));
    let missing = |needs: &Needs| needs.2.iter().filter(|choices| !has(choices)).count();
    let needs = TABLES.iter().min_by_key(|needs| missing(needs) * 100 / needs.2.len())?;
    let Needs(table, title, columns) = needs;
    let is_reading = |name: &String| SMI_READINGS.iter().any(|start| name.starts_with(start));
    if missing(needs) == 0 {
        let is_ours = |name: &&String| columns.iter().any(|choices| choices.contains(&&***name));
        let is_double = |name: &&String| names.iter().filter(|other| other == name).count() > 1;
        return Some(match names.iter().filter(is_ours).find(is_double) {
            Some(name) => Err(format!("has two columns called `{name}`; remove one")),
            None => Ok(*table),
        });
    }
    if names.iter().any(|name| is_reading(name) && name.contains('.')) && names.len() > 1 {
        let useful = has(SMI_POWER) || has(SMI_CLOCK) || has(&["clocks_event_reasons.active"]);
        let lacks = |what| Err(format!("lacks {what}; record `{SMI_COMMAND}`"));
        return Some(match (has(&["timestamp"]), useful || has(&["utilization.gpu"])) {
            (true, true) => Ok(Table::Smi),
            (false, _) => lacks("`timestamp`"),
            (_, false) => lacks("clocks, power and utilisation"),
        });
    }
    let spell = |choices: &&[&str]| format!("`{}`", choices.join("` or `"));
    let lacking: Vec<_> = columns.iter().filter(|choices| !has(choices)).map(spell).collect();
    let all: Vec<_> = columns.iter().map(|choices| choices[0]).collect();
    let (lacking, all) = (lacking.join(" and "), all.join(","));
    let cause = format!("lacks {lacking}; {title} table has the columns {all}");
    (columns.len() - missing(needs) >= 3).then_some(Err(cause))
}
