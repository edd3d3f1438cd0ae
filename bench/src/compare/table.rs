//! The comparison as a table.

use comfy_table::{CellAlignment, Table, presets};
use mlx5_direct_bench::Implementation::{self, C, CIbv, Raw, Ucx, Verbs, VerbsWr};

use crate::Row;

const LEGEND: &str = "Instructions / nanoseconds per operation. A ratio is of the better libmlx5 column, of UCX or of `verbs` to one of the engine's.
These are CPU costs on the soft NIC: no PCIe, no write-combining and no wire.";

fn distinct<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen: Vec<T> = Vec::new();
    for value in values {
        if !seen.contains(&value) {
            seen.push(value);
        }
    }
    seen
}

/// Each has a heading, the engine's column, and those that it is set against.
const RATIOS: [(&str, Implementation, &[Implementation]); 4] = [
    ("libmlx5 : raw", Raw, &[Verbs, VerbsWr]),
    ("ucx : raw", Raw, &[Ucx]),
    ("libmlx5 : c", C, &[Verbs, VerbsWr]),
    ("verbs : c_ibv", CIbv, &[Verbs]),
];

/// How many times the cost of `ours` the cheapest of `peers` has, in instructions and in time.
fn ratio(rows: &[&Row], ours: Implementation, peers: &[Implementation]) -> Option<String> {
    let own = rows.iter().find(|row| row.implementation == ours)?;
    let best = |cost: fn(&Row) -> f64| -> Option<f64> {
        let theirs = rows
            .iter()
            .filter(|row| peers.contains(&row.implementation));
        Some(theirs.map(|row| cost(row)).reduce(f64::min)? / cost(own))
    };
    Some(format!(
        "{:.1}x / {:.1}x",
        best(|row| row.instructions)?,
        best(|row| row.ns)?
    ))
}

pub fn render(rows: &[Row]) -> String {
    let columns = distinct(rows.iter().map(|row| row.implementation));
    let mut table = Table::new();
    let names = columns.iter().map(Implementation::to_string);
    let header = ["op".to_owned()].into_iter().chain(names);
    table.load_style(presets::ASCII_MARKDOWN);
    table.set_header(header.chain(RATIOS.map(|(heading, ..)| heading.to_owned())));
    for op in distinct(rows.iter().map(|row| &row.op)) {
        let of_op: Vec<&Row> = rows.iter().filter(|row| row.op == *op).collect();
        let costs = columns.iter().map(|&column| {
            let row = of_op.iter().find(|row| row.implementation == column)?;
            Some(format!("{:.1} / {:.1}", row.instructions, row.ns))
        });
        let ratios = RATIOS.map(|(_, ours, peers)| ratio(&of_op, ours, peers));
        let cells = [Some(op.clone())].into_iter().chain(costs).chain(ratios);
        table.add_row(cells.map(Option::unwrap_or_default));
    }
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    format!("{table}\n\n{LEGEND}")
}
