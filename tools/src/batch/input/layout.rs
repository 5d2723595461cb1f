//! Works out the input's format from the flags, its name and its first lines, and reads its records in that format.

use std::io;
use std::num::NonZeroU64;

use penstock_protocol::LoadError;
use penstock_records::{Item, Lines, Record, Table, Text, Values, field, json, same_name};

use super::source::{Source, unreadable};
use crate::batch::flags::{InputFlags, InputFormat, extension};
use crate::batch::prompt::{PromptBuilder, is_default_key};

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

pub enum Layout {
    JsonLines,
    /// An array, or objects that may each span several lines.
    JsonValues,
    Table(Table),
    Lines,
}

pub type Records = Box<dyn Iterator<Item = io::Result<Record>>>;

impl Layout {
    pub fn detect(source: &Source, flags: &InputFlags, prompts: &PromptBuilder) -> Result<Self, LoadError> {
        let (failed, header_line) = (|error| unreadable(&source.name, &error), flags.header_line.map(NonZeroU64::get));
        let text_column = |cells: &[String]| {
            let column = |key: &str| cells.iter().position(|cell| same_name(cell, key));
            column(prompts.keys_in(|key| column(key).is_some()).ok()?[0])
        };
        let table = |delimiters| Table::find(&source.text, delimiters, header_line, &text_column).map_err(failed);
        let or_lines = |table: Option<Table>| table.map_or(Self::Lines, Self::Table);
        let layout = match flags.input_format.or(format_by_name(flags)).or(header_line.map(|_| InputFormat::Csv)) {
            Some(InputFormat::Json) => Self::json(source).map_err(failed)?,
            Some(InputFormat::Csv) => or_lines(table(&DELIMITERS)?),
            Some(InputFormat::Tsv) if flags.input_format.is_some() => or_lines(table(&['\t'])?),
            Some(InputFormat::Tsv) => or_lines(table(&['\t', ',', ';'])?),
            Some(InputFormat::Lines) => Self::Lines,
            None if json::looks_like_json(&source.start) => Self::json(source).map_err(failed)?,
            None => match table(&DELIMITERS)? {
                Some(table) => Self::table_or_lines(table, prompts, &source.name)?,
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

    fn json(Source { start, text, .. }: &Source) -> io::Result<Self> {
        let has_values = json::begins_as_document(start) || Values::has_multiline_object(text, false)?;
        Ok(if has_values { Self::JsonValues } else { Self::JsonLines })
    }

    /// Excel saves "Unicode Text" as a table in a .txt file. Prose has commas too, so only a header tells them apart.
    ///
    /// A likely table that lacks a clear header is still returned as a table, so that it is refused for its header.
    fn table_or_lines(table: Table, prompts: &PromptBuilder, name: &str) -> Result<Self, LoadError> {
        let named = &prompts.named_keys;
        // Such a key is more likely a column's name than a word of the texts, and may be mistyped.
        let names_a_column = !named.iter().all(|key| is_default_key(key));
        if table.text_column.is_some() && table.ambiguity.is_none() {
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
            || table.ambiguity.is_some() && (table.is_regular || names_a_column)
            || names_a_column && (table.is_regular || named.len() > 1);
        Ok(if is_likely { Self::Table(table) } else { Self::Lines })
    }

    pub fn header_line(&self) -> Option<u64> {
        if let Self::Table(table) = self { Some(table.header_line) } else { None }
    }

    pub fn format(&self) -> InputFormat {
        match self {
            Self::JsonLines | Self::JsonValues => InputFormat::Json,
            Self::Table(table) if table.dialect.delimiter == Some('\t') => InputFormat::Tsv,
            Self::Table(_) => InputFormat::Csv,
            Self::Lines => InputFormat::Lines,
        }
    }

    /// A record that is only a text has it under `key`.
    pub fn records(&self, text: &Text, key: String) -> io::Result<Records> {
        let is_plain = matches!(self, Self::Lines);
        let record = move |Item { line, text }| match text {
            Ok(text) if is_plain => Some(Record::new(line, vec![field(&key, text.trim_end())])),
            Ok(text) => (!json::is_comment(text.as_bytes())).then(|| json::record(line, &text, &key)),
            Err(error) => Some(Record::malformed(line, error)),
        };
        let record = move |item: io::Result<Item>| item.map(&record).transpose();
        Ok(match self {
            Self::JsonLines | Self::Lines => Box::new(Lines::new(text)?.filter_map(record)),
            Self::JsonValues => Box::new(Values::new(text)?.filter_map(record)),
            Self::Table(table) => Box::new(table.clone().records(text)?),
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
