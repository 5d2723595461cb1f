//! Tells an input's format from its name and its first lines, and reads its records.

use std::io::{self, Read};
use std::iter::from_fn;
use std::num::NonZeroU64;

use penstock_protocol::LoadError;
use serde::de::IgnoredAny;

use super::json;
use super::lines::{Line, Lines};
use super::source::{Source, unreadable};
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
    pub fn find(source: &Source, flags: &InputFlags, prompter: &Prompter) -> Result<Self, LoadError> {
        let (failed, header_line) = (|error| unreadable(&source.name, &error), flags.header_line.map(NonZeroU64::get));
        let lines = || Ok(Lines::new(source.text()?, flags.max_record_bytes));
        let table = |separators| Table::find(lines, separators, header_line, prompter).map_err(failed);
        let mut start = Vec::new();
        source.text().and_then(|text| text.take(1 << 16).read_to_end(&mut start)).map_err(failed)?;
        let start = String::from_utf8_lossy(&start);
        let layout = match flags.input_format.or(format_by_name(flags)).or(header_line.map(|_| InputFormat::Csv)) {
            Some(InputFormat::Json) => Self::of_json(&start),
            Some(InputFormat::Csv) => table(&SEPARATORS)?.map_or(Self::Lines, Self::Table),
            Some(InputFormat::Tsv) if flags.input_format.is_some() => table(&['\t'])?.map_or(Self::Lines, Self::Table),
            Some(InputFormat::Tsv) => table(&['\t', ',', ';'])?.map_or(Self::Lines, Self::Table),
            Some(InputFormat::Lines) => Self::Lines,
            None if looks_like_json(&start) => Self::of_json(&start),
            None => match table(&SEPARATORS)? {
                Some(table) => Self::table_or_lines(table, prompter, &source.name)?,
                None => Self::Lines,
            },
        };
        match header_line.filter(|&line| layout.header_line() != Some(line)) {
            Some(line) => Err(LoadError::new(
                format!("--header-line is {line}, and no row of a table begins on that line of {}", source.name),
                "Count the lines from 1, blank ones too. Leave the flag out for JSON or plain lines.",
            )),
            None => Ok(layout),
        }
    }

    /// Excel's "Unicode Text" is a table in a .txt file. Prose has commas too, so it takes a header to tell.
    ///
    /// What only may be a table is returned as one if it lacks a clear header, so that it is refused for that.
    fn table_or_lines(table: Table, prompter: &Prompter, name: &str) -> Result<Self, LoadError> {
        let named = prompter.named_keys();
        // Such a key is more likely a column's name than a word of the texts, and may be mistyped.
        let names_a_column = !named.iter().all(|key| is_usual(key));
        if table.has_keys && table.doubt.is_none() {
            let is_table = match table.header.len() {
                1 => !named.is_empty(),
                _ => names_a_column || table.is_evident || table.is_regular && !table.dialect.is_padded,
            };
            let cause =
                format!("{name} could be plain lines, or a table with its header on line {}", table.header_line);
            let remedy = "Say which with --input-format lines or --input-format csv.";
            return if is_table { Ok(Self::Table(table)) } else { Err(LoadError::new(cause, remedy)) };
        }
        let is_likely = table.is_evident
            || table.doubt.is_some() && (table.is_regular || names_a_column)
            || names_a_column && (table.is_regular || named.len() > 1);
        Ok(if is_likely { Self::Table(table) } else { Self::Lines })
    }

    /// Whether what was taken for JSON Lines has a valid object that takes several lines.
    pub fn has_spread_object(source: &Source, most_bytes: usize) -> io::Result<bool> {
        let mut values = Values::new(source.text()?, most_bytes);
        let is_spread = |it: &String| it.starts_with('{') && it.contains(['\n', '\r']);
        while let Some(Line { text, .. }) = values.next()? {
            if text.is_ok_and(|text| is_spread(&text) && json::fault(text.as_bytes()).is_none()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn header_line(&self) -> Option<u64> {
        if let Self::Table(table) = self { Some(table.header_line) } else { None }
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
            Self::Table(table) => Box::new(table.clone().records(Lines::new(text, most_bytes))?),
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
