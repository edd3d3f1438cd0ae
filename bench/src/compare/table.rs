//! The comparison as a table.

use comfy_table::{CellAlignment, Table, presets};
use mlx5_direct_bench::Implementation;

use crate::Row;

const LEGEND: &str = "Instructions / nanoseconds per operation. The ratios are to `raw`, of the better libmlx5 column and of UCX.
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

/// How many times the cost of `raw` the cheapest of `peers` has, in instructions and in time.
fn ratio(rows: &[&Row], peers: &[Implementation]) -> Option<String> {
    let raw = rows
        .iter()
        .find(|row| row.implementation == Implementation::Raw)?;
    let best = |cost: fn(&Row) -> f64| -> Option<f64> {
        let theirs = rows
            .iter()
            .filter(|row| peers.contains(&row.implementation));
        Some(theirs.map(|row| cost(row)).reduce(f64::min)? / cost(raw))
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
    table.set_header(header.chain(["libmlx5 ratio".to_owned(), "UCX ratio".to_owned()]));
    for op in distinct(rows.iter().map(|row| &row.op)) {
        let of_op: Vec<&Row> = rows.iter().filter(|row| row.op == *op).collect();
        let costs = columns.iter().map(|&column| {
            let row = of_op.iter().find(|row| row.implementation == column)?;
            Some(format!("{:.1} / {:.1}", row.instructions, row.ns))
        });
        let ratios = [
            ratio(&of_op, &[Implementation::Verbs, Implementation::VerbsWr]),
            ratio(&of_op, &[Implementation::Ucx]),
        ];
        let cells = [Some(op.clone())].into_iter().chain(costs).chain(ratios);
        table.add_row(cells.map(Option::unwrap_or_default));
    }
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    format!("{table}\n\n{LEGEND}")
}
