//! Tells an input's format from its name and its first lines, and reads its records.

use std::io::{self, Read};
use std::iter::from_fn;

use serde::de::IgnoredAny;
use tracing::warn;

use super::json;
use super::lines::{Line, Lines};
use super::source::Source;
use super::table::{SEPARATORS, Table};
use super::values::Values;
use crate::batch::flags::{InputFlags, InputFormat, extension};
use crate::batch::prompt::{Prompter, is_usual};
use crate::batch::record::{Record, field};

pub enum Layout {
    JsonLines,
    /// An array, or objects that each take several lines.
    JsonValues,
    Table(Table),
    Lines,
}

pub type Records = Box<dyn Iterator<Item = io::Result<Record>>>;

impl Layout {
    pub fn find(source: &Source, flags: &InputFlags, prompter: &Prompter) -> io::Result<Self> {
        let lines = || Ok(Lines::new(source.text()?, flags.max_record_bytes));
        let table = |separators| Table::find(lines, separators, prompter);
        let mut start = Vec::new();
        source.text()?.take(1 << 16).read_to_end(&mut start)?;
        let start = String::from_utf8_lossy(&start);
        Ok(match flags.input_format.or(format_by_name(flags)) {
            Some(InputFormat::Json) => Self::of_json(&start),
            Some(InputFormat::Csv) => table(&SEPARATORS)?.map_or(Self::Lines, Self::Table),
            Some(InputFormat::Tsv) if flags.input_format.is_some() => table(&['\t'])?.map_or(Self::Lines, Self::Table),
            Some(InputFormat::Tsv) => table(&['\t', ',', ';'])?.map_or(Self::Lines, Self::Table),
            Some(InputFormat::Lines) => Self::Lines,
            None if looks_like_json(&start) => Self::of_json(&start),
            None => {
                table(&SEPARATORS)?.map_or(Self::Lines, |table| Self::table_or_lines(table, prompter, &source.name))
            }
        })
    }

    /// Excel's "Unicode Text" is a table in a .txt file. Prose has commas too, so it takes a header to tell.
    fn table_or_lines(table: Table, prompter: &Prompter, name: &str) -> Self {
        let (named, is_wide) = (prompter.named_keys(), table.header.len() > 1);
        let is_table = match (named.is_empty(), table.has_keys) {
            (true, has_keys) => has_keys && is_wide && (table.is_regular || table.header_line == 1),
            // Such a key is more likely a column's name, and may be mistyped.
            (_, has_keys) if !named.iter().all(|key| is_usual(key)) => {
                has_keys || named.len() > 1 || table.is_evident || is_wide && table.is_regular
            }
            (false, true) => is_wide || table.full_titles <= 1,
            (false, false) => table.is_evident,
        };
        if is_table {
            return Self::Table(table);
        }
        if table.is_evident || table.has_keys && is_wide {
            warn!(
                "{name} is read as plain lines, but looks like a table with its header on line {}; if it is one, name \
                 the text's column with --input-key",
                table.header_line
            );
        }
        Self::Lines
    }

    /// It goes by the second line too, since the first may be a bad record.
    fn of_json(start: &str) -> Self {
        let mut lines = start
            .split(['\n', '\r'])
            .map(str::trim)
            .filter(|line| !line.is_empty() && !json::is_remark(line.as_bytes()));
        let (first, second) = (lines.next().unwrap_or_default(), lines.next());
        let is_whole = |line: &str| serde_json::from_str::<IgnoredAny>(line).is_ok();
        // Arrays of objects may have been joined. Any other list that is one line of several is a record.
        let holds_objects = first.trim_start_matches(['[', ' ']).starts_with(['{', ']']);
        let is_record = |line: &str| line.starts_with('{') || !holds_objects && line.starts_with(['[', '"']);
        let is_array = first.starts_with('[') && !(is_whole(first) && second.is_some_and(is_record));
        let is_spread = first == "{" && second.is_some_and(|second| second.starts_with('"'));
        if is_array || is_spread { Self::JsonValues } else { Self::JsonLines }
    }

    pub fn format(&self) -> InputFormat {
        match self {
            Self::JsonLines | Self::JsonValues => InputFormat::Json,
            Self::Table(table) if table.dialect.separator == Some('\t') => InputFormat::Tsv,
            Self::Table(_) => InputFormat::Csv,
            Self::Lines => InputFormat::Lines,
        }
    }

    /// A record that is only a text has it under `key`.
    pub fn records(&self, source: &Source, most_bytes: usize, key: String) -> io::Result<Records> {
        let (text, is_plain) = (source.text()?, matches!(self, Self::Lines));
        let record = move |Line { number, text }| match text {
            Ok(text) if is_plain => Record::new(number, vec![field(&key, text.trim_end())]),
            Ok(text) => json::record(number, &text, &key),
            Err(fault) => Record::faulty(number, fault),
        };
        let is_remark =
            move |line: &Line| !is_plain && line.text.as_ref().is_ok_and(|it| json::is_remark(it.as_bytes()));
        let record = move |line: io::Result<Line>| line.map(|it| (!is_remark(&it)).then(|| record(it))).transpose();
        Ok(match self {
            Self::JsonLines | Self::Lines => {
                let mut lines = Lines::new(text, most_bytes);
                Box::new(from_fn(move || lines.next_filled().transpose()).filter_map(record))
            }
            Self::JsonValues => {
                let mut values = Values::new(text, most_bytes);
                Box::new(from_fn(move || values.next().transpose()).filter_map(record))
            }
            Self::Table(table) => {
                let (table, mut lines) = (table.clone(), Lines::new(text, most_bytes));
                (1..table.header_line).try_for_each(|_| lines.next().map(drop))?;
                table.dialect.next_row(&mut lines)?;
                Box::new(from_fn(move || {
                    Some(table.dialect.next_row(&mut lines).transpose()?.map(|it| table.record(it)))
                }))
            }
        })
    }
}

fn format_by_name(InputFlags { input, .. }: &InputFlags) -> Option<InputFormat> {
    let name = if extension(input) == "gz" { input.with_extension("") } else { input.clone() };
    match extension(&name).as_str() {
        "json" | "jsonl" | "ndjson" | "jsonlines" => Some(InputFormat::Json),
        "csv" => Some(InputFormat::Csv),
        "tsv" | "tab" => Some(InputFormat::Tsv),
        _ => None,
    }
}

/// A plain line may begin with a bracket too, as in `[INST]`. The first line of JSON Lines may be a bad record.
fn looks_like_json(start: &str) -> bool {
    let opens = |text: &str| {
        let mut marks = text.chars().filter(|it| !it.is_whitespace());
        matches!((marks.next(), marks.next()), (Some('{'), Some('"' | '}')) | (Some('['), Some('{' | '"' | ']')))
    };
    let is_object = |line: &str| line.starts_with('{') && serde_json::from_str::<IgnoredAny>(line).is_ok();
    opens(start) || start.lines().skip(1).take(2).filter(|line| is_object(line)).count() == 2
}
