//! Printing, and the way figures are written.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
use serde::Serialize;

/// The version of every JSON object that the command prints.
const JSON_FORMAT: u32 = 1;

/// Writes a line to standard output. A reader that has left, as `head` does, is no error.
pub fn print(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("writing to standard output"),
    }
}

pub fn print_json(body: &impl Serialize) -> Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        format: u32,
        #[serde(flatten)]
        body: T,
    }
    let format = JSON_FORMAT;
    print(serde_json::to_string_pretty(&Versioned { format, body })?)
}

/// Writes a line to standard error, if anyone reads it.
pub fn note(text: impl Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// Rows without borders. All but the first `text_columns` are aligned to the right.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>, text_columns: usize) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        if index >= text_columns {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

pub fn bytes(count: u64) -> String {
    humansize::format_size(count, humansize::BINARY)
}

pub fn count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

pub fn nanoseconds(value: f64) -> String {
    scaled(value, &["ns", "µs", "ms", "s"])
}

pub fn bit_rate(bytes_per_second: f64) -> String {
    let units = ["bit/s", "kbit/s", "Mbit/s", "Gbit/s"];
    scaled(bytes_per_second * 8.0, &units)
}

pub fn message_rate(per_second: f64) -> String {
    scaled(per_second, &["msg/s", "kmsg/s", "Mmsg/s"])
}

/// Three significant digits, in the largest of `units` that fits. Each is 1000 times the last.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_across_units() {
        let written = [850.0, 999.6, 1234.0, 56_780.0, 2e12].map(nanoseconds);
        assert_eq!(
            written,
            ["850 ns", "1.00 µs", "1.23 µs", "56.8 µs", "2000 s"]
        );
        assert_eq!(bit_rate(12.5e9), "100 Gbit/s");
    }
}
