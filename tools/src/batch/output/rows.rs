//! Formats a record and its answer as a line of JSON, or as a row of CSV or TSV.

use std::borrow::Cow;
use std::collections::HashMap;

use csv::QuoteStyle;
use penstock_records::{Field, Record, escape_formula};
use serde::Serializer;
use serde_json::value::RawValue;

use crate::batch::flags::OutputFormat;

pub struct RowFormat {
    format: OutputFormat,
    /// The names that an answer may use. A record's own field with one of these names is renamed.
    results: Vec<&'static str>,
    /// For a table: the names of the records' own fields, as the input has them.
    columns: Vec<String>,
}

/// What is written for a record.
pub struct Answer {
    pub own: Vec<Field>,
    pub results: Vec<Field>,
    pub failed: bool,
}

pub struct Row {
    /// They include the line ending.
    pub bytes: Vec<u8>,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Header,
    Answer,
    Error,
}

impl RowFormat {
    pub fn new(format: OutputFormat, names: &[String], results: &[&'static str]) -> Self {
        Self { format, results: [results, &["error"]].concat(), columns: names.to_vec() }
    }

    pub fn header(&self) -> Option<Row> {
        let own = self.columns.iter().map(|name| self.own_name(name, |it| self.columns.iter().any(|own| own == it)));
        let names = own.chain(self.results.iter().map(|&name| name.into())).map(|name| escape_formula(name.into()));
        (self.format != OutputFormat::Jsonl).then(|| Row { bytes: self.joined(names), kind: Kind::Header })
    }

    pub fn row(&self, Answer { own, results, failed }: &Answer) -> Row {
        let bytes = if self.format == OutputFormat::Jsonl { self.line(own, results) } else { self.cells(own, results) };
        Row { bytes, kind: if *failed { Kind::Error } else { Kind::Answer } }
    }

    /// Whether `row` has the fields of `record`, whatever its answer.
    pub fn is_row_of(&self, row: &[u8], record: &Record) -> bool {
        if self.format != OutputFormat::Jsonl {
            let mut rows = csv::ReaderBuilder::new().delimiter(separator(self.format)).from_reader(row);
            return rows
                .headers()
                .is_ok_and(|cells| self.own_cells(&record.fields).eq(cells.iter().take(self.columns.len())));
        }
        // A response has only its request's id.
        if row.starts_with(br#"{"id":"batch_req_"#)
            && record.get("id").is_none_or(|id| !id.get().contains("batch_req_"))
        {
            let id = format!(r#","custom_id":{},"#, record.get("custom_id").unwrap_or(RawValue::NULL));
            return String::from_utf8_lossy(row).contains(&id);
        }
        let own = self.line(&record.fields, &[]);
        let rest = row.strip_prefix(&own[..own.len() - "}\n".len()]).unwrap_or_default();
        let rest = rest.strip_prefix(b",").unwrap_or(rest);
        self.results.iter().any(|name| rest.starts_with(format!("\"{name}\":").as_bytes()))
    }

    fn line(&self, own: &[Field], results: &[Field]) -> Vec<u8> {
        let is_taken = |name: &str| own.iter().any(|(own, _)| own == name);
        let own = own.iter().map(|(name, value)| (self.own_name(name, is_taken), value));
        let fields = own.chain(results.iter().map(|(name, value)| (name.into(), value)));
        let mut line = Vec::new();
        serde_json::Serializer::new(&mut line).collect_map(fields).expect("a vector takes any JSON");
        line.push(b'\n');
        line
    }

    fn own_cells<'a>(&'a self, own: &'a [Field]) -> impl Iterator<Item = String> + 'a {
        let own = by_name(own);
        self.columns.iter().map(move |name| {
            let cell = own.get(&**name).map(|value| cell(value)).unwrap_or_default();
            // A negative number of the input's is no formula, and must stay a number.
            if is_number(&cell) { cell } else { escape_formula(cell) }
        })
    }

    fn cells(&self, own: &[Field], results: &[Field]) -> Vec<u8> {
        let (own, results) = (self.own_cells(own), by_name(results));
        let result = |name| match results.get(name) {
            Some(value) if value.get().starts_with('"') => escape_formula(cell(value)),
            other => other.map(|value| cell(value)).unwrap_or_default(),
        };
        self.joined(own.chain(self.results.iter().map(result)))
    }

    fn joined(&self, cells: impl Iterator<Item = String>) -> Vec<u8> {
        let cells: Vec<_> = cells.collect();
        // A spreadsheet may begin a cell at either, whatever the file's separator. The writer quotes by the row.
        let may_split = cells.iter().any(|cell| cell.contains([';', '\t']));
        let mut writer = csv::WriterBuilder::new()
            .delimiter(separator(self.format))
            .quote_style(if may_split { QuoteStyle::Always } else { QuoteStyle::Necessary })
            .buffer_capacity(512)
            .from_writer(Vec::new());
        writer.write_record(cells).expect("a vector takes any row");
        writer.into_inner().expect("a vector takes any row")
    }

    /// A record's own `label` is `input_label` beside the model's.
    fn own_name<'a>(&self, name: &'a str, is_taken: impl Fn(&str) -> bool) -> Cow<'a, str> {
        if !self.results.contains(&name) {
            return name.into();
        }
        let mut free = format!("input_{name}");
        while is_taken(&free) {
            free.insert_str(0, "input_");
        }
        free.into()
    }
}

pub fn separator(format: OutputFormat) -> u8 {
    if format == OutputFormat::Tsv { b'\t' } else { b',' }
}

fn by_name(fields: &[Field]) -> HashMap<&str, &RawValue> {
    fields.iter().map(|(name, value)| (&**name, &**value)).collect()
}

fn cell(value: &RawValue) -> String {
    serde_json::from_str::<Option<String>>(value.get()).map_or_else(|_| value.get().into(), Option::unwrap_or_default)
}

fn is_number(cell: &str) -> bool {
    cell.replace(',', ".").parse::<f64>().is_ok_and(f64::is_finite)
}

#[cfg(test)]
mod tests {
    use super::*;
    use penstock_records::field;

    #[test]
    fn no_cell_is_a_formula_and_the_inputs_numbers_stay_numbers() {
        let row_format = RowFormat::new(OutputFormat::Csv, &["=name".into()], &["generated_text"]);
        assert_eq!(row_format.header().unwrap().bytes, b"'=name,generated_text,error\n");
        for (own, generated, row) in [
            ("-1.5", "-1.5", "-1.5,'-1.5,\n"),
            ("-1+A1", " =A1", "'-1+A1,' =A1,\n"),
            ("@a", "\n+\"1\"", "'@a,\"'\n+\"\"1\"\"\",\n"),
            ("a=b", "\tx", "\"a=b\",\"'\tx\",\"\"\n"),
            ("1", "a;b", "\"1\",\"a;b\",\"\"\n"),
        ] {
            let (own, results) = (vec![field("=name", own)], vec![field("generated_text", generated)]);
            assert_eq!(String::from_utf8(row_format.row(&Answer { own, results, failed: false }).bytes).unwrap(), row);
        }
    }
}
