//! The input: read once before the model loads, to count and check its records, and again for the work.

mod json;
mod layout;
mod lines;
mod rows;
mod source;
mod table;
mod values;

use std::collections::HashSet;
use std::fs::Metadata;

use encoding_rs::Encoding;
use penstock_protocol::LoadError;
use tracing::{info, warn};

use self::layout::Layout;
use self::source::{Source, unreadable};
use self::table::Table;
use super::flags::{InputFlags, InputFormat};
use super::openai::is_request;
use super::prompt::Prompter;
use super::record::{Record, counted, is_alike, listed};

/// The most that are remembered, and so the most columns of an output.
pub const MOST_NAMES: usize = 16384;

pub struct Input {
    source: Source,
    layout: Layout,
    most_bytes: usize,
    /// The field of a record that is only a text.
    key: String,
    pub count: u64,
    /// Of all the records' fields, in the order of their first use.
    pub names: Vec<String>,
}

/// What one reading of the whole input has found.
#[derive(Default)]
struct Survey {
    count: u64,
    names: Vec<String>,
    /// The records that have the keys for a prompt, and those that are OpenAI's requests.
    prompts: u64,
    requests: u64,
    first_fault: Option<String>,
    /// The key that the first record without one lacks, in words.
    lacking: Option<String>,
}

impl Input {
    /// Refuses an input of which no record could be answered. It tells the `prompter` what kind of records to expect.
    pub fn read(flags: &InputFlags, prompter: &mut Prompter, resumes_format_1: bool) -> Result<Self, LoadError> {
        let source = Source::open(flags, resumes_format_1)?;
        let layout = Layout::find(&source, flags, prompter)?;
        let key = prompter.named_keys().first().map_or("text", |key| key).to_owned();
        let mut input = Self { source, layout, most_bytes: flags.max_record_bytes, key, count: 0, names: Vec::new() };
        if let Layout::Table(table) = &input.layout {
            input.check_header(table, prompter)?;
            prompter.trims = true;
        }
        let mut survey = input.survey(prompter)?;
        if survey.first_fault.is_some() && input.has_spread_object()? {
            input.layout = Layout::JsonValues;
            survey = input.survey(prompter)?;
        }
        prompter.reads_requests = survey.requests > survey.prompts;
        input.accept(survey)?;
        let kind = match &input.layout {
            _ if prompter.reads_requests => "OpenAI's requests".into(),
            Layout::JsonLines | Layout::JsonValues => "JSON".into(),
            Layout::Table(table) if table.titles > 0 => {
                let (name, last) = (&input.source.name, table.header_line - 1);
                let lines = if last == 1 { "line 1".into() } else { format!("lines 1 to {last}") };
                warn!("{name} is read without {lines}, above its header; --header-line names another header");
                format!("a table with its header on line {}, under a title", table.header_line)
            }
            Layout::Table(table) => format!("a table with its header on line {}", table.header_line),
            Layout::Lines => "plain lines".into(),
        };
        info!("{}: {}, read as {kind}", input.source.name, counted(input.count));
        Ok(input)
    }

    fn check_header(&self, Table { header, doubt, .. }: &Table, prompter: &Prompter) -> Result<(), LoadError> {
        if let Some((why, line)) = doubt {
            return Err(LoadError::new(
                format!("it is not clear which row of {} is its header: {why}", self.source.name),
                format!(
                    "If line {line} is the header, give --header-line {line}. Otherwise give that flag the right line, \
                     name the text's column with --input-key, or add a header. If each line is a text, give \
                     --input-format lines."
                ),
            ));
        }
        let keys = prompter.keys_in(|key| header.iter().any(|name| is_alike(name, key)));
        let is_ambiguous = |key: &str| match header.iter().filter(|&name| name == key).count() {
            0 => header.iter().filter(|name| is_alike(name, key)).count() > 1,
            exact => exact > 1,
        };
        match keys.map_err(|lacking| self.without(&lacking, header))?.into_iter().find(|key| is_ambiguous(key)) {
            Some(key) => {
                let cause = format!("{} has several columns named {}", self.source.name, listed([key]));
                Err(LoadError::new(cause, "Rename all but the one that holds the text."))
            }
            None => Ok(()),
        }
    }

    fn has_spread_object(&self) -> Result<bool, LoadError> {
        if !matches!(self.layout, Layout::JsonLines) {
            return Ok(false);
        }
        Layout::has_spread_object(&self.source, self.most_bytes).map_err(|error| unreadable(&self.source.name, &error))
    }

    fn survey(&self, prompter: &Prompter) -> Result<Survey, LoadError> {
        let (mut known, mut survey) = (HashSet::new(), Survey::default());
        for record in self.records()? {
            let record = record.map_err(|error| unreadable(&self.source.name, &error))?;
            if matches!(&self.layout, Layout::Table(table) if table.is_reordered_by(&record)) {
                let (line, name) = (record.line, &self.source.name);
                let cause = format!("line {line} of {name} is a second header, with the columns in another order");
                return Err(LoadError::new(cause, "Run each of the files that were joined by itself."));
            }
            survey.count += 1;
            for (name, _) in &record.fields {
                if survey.names.len() <= MOST_NAMES && !known.contains(name) {
                    known.insert(name.clone());
                    survey.names.push(name.clone());
                }
            }
            match (&record.fault, prompter.keys_in(|key| record.get(key).is_some())) {
                (Some(fault), _) => {
                    _ = survey.first_fault.get_or_insert_with(|| format!("line {}: {fault}", record.line))
                }
                (None, Ok(_)) => survey.prompts += 1,
                (None, Err(_)) if prompter.named_keys().is_empty() && is_request(&record) => survey.requests += 1,
                (None, Err(what)) => _ = survey.lacking.get_or_insert(what),
            }
        }
        Ok(survey)
    }

    fn accept(&mut self, survey: Survey) -> Result<(), LoadError> {
        (self.count, self.names) = (survey.count, survey.names);
        let name = &self.source.name;
        match (survey.lacking, survey.first_fault) {
            _ if survey.prompts + survey.requests > 0 => Ok(()),
            (Some(lacking), _) => Err(self.without(&lacking, &self.names)),
            (None, Some(fault)) => Err(LoadError::new(
                format!("no record of {name} can be read; {fault}"),
                "Mend the file, or say what it is with --input-format.",
            )),
            (None, None) => Err(LoadError::new(format!("{name} has no records"), "Check what wrote it.")),
        }
    }

    fn without(&self, lacking: &str, found: &[String]) -> LoadError {
        LoadError::new(
            format!("no record of {} has {lacking}; the keys found are {}", self.source.name, listed(found)),
            "Name the field that holds the text with --input-key, or several with --template. If each line is a text, \
             give --input-format lines.",
        )
    }

    fn records(&self) -> Result<layout::Records, LoadError> {
        let records = self.layout.records(&self.source, self.most_bytes, self.key.clone());
        let (records, encoding) = (records.map_err(|error| unreadable(&self.source.name, &error))?, self.encoding());
        // Only Unicode's own encodings have the character that a decoder puts for what it cannot read.
        if encoding.output_encoding() == encoding_rs::UTF_8 {
            return Ok(records);
        }
        let checked = move |mut record: Record| {
            if record.fields.iter().any(|(_, value)| value.get().contains(char::REPLACEMENT_CHARACTER)) {
                record.fault = Some(format!("the record is not valid {} (--input-encoding)", encoding.name()));
            }
            record
        };
        Ok(Box::new(records.map(move |record| record.map(checked))))
    }

    /// Exactly the records that were counted, after the first `skipped`.
    pub fn records_from(&self, skipped: u64) -> Result<impl Iterator<Item = Result<Record, LoadError>>, LoadError> {
        let (mut records, name) = (self.records()?.skip(skipped as usize), &self.source.name);
        Ok((skipped..self.count).map(move |_| match records.next().filter(|_| !self.source.has_changed()) {
            Some(record) => record.map_err(|error| unreadable(name, &error)),
            None => Err(LoadError::new(
                format!("{name} has changed while it was read"),
                "Put it back as it was to resume, or begin again with another --output.",
            )),
        }))
    }

    pub fn format(&self) -> InputFormat {
        self.layout.format()
    }

    pub fn encoding(&self) -> &'static Encoding {
        self.source.encoding
    }

    pub fn header_line(&self) -> Option<u64> {
        self.layout.header_line()
    }

    pub fn hash(&self) -> String {
        self.source.hash.to_string()
    }

    pub fn metadata(&self) -> &Metadata {
        &self.source.metadata
    }
}
