//! The input: read once before the model loads, to count and check its records, and again for the work.

mod layout;
mod source;

use std::collections::HashSet;

use penstock_protocol::LoadError;
use penstock_records::{Record, Table, quoted_list, same_name};
use tracing::{info, warn};

use self::layout::Layout;
use self::source::{Source, unreadable};
use super::flags::InputFlags;
use super::openai::is_request;
use super::progress::counted;
use super::prompt::PromptBuilder;

/// How many distinct field names are remembered, and so how many columns an output can have.
pub const MAX_COLUMNS: usize = 16384;

pub struct Input {
    pub source: Source,
    pub layout: Layout,
    /// The field of a record that is only a text.
    key: String,
    pub count: u64,
    /// The names of all the records' fields, in the order of their first use.
    pub names: Vec<String>,
}

impl Input {
    /// Refuses an input of which no record could be answered. It tells `prompts` what kind of records to expect.
    pub fn read(flags: &InputFlags, prompts: &mut PromptBuilder, resumes_format_1: bool) -> Result<Self, LoadError> {
        let source = Source::open(flags, resumes_format_1)?;
        let layout = Layout::detect(&source, flags, prompts)?;
        let key = prompts.named_keys.first().map_or("text", |key| key).to_owned();
        let mut input = Self { source, layout, key, count: 0, names: Vec::new() };
        if let Layout::Table(table) = &input.layout {
            input.check_header(table, prompts)?;
            prompts.trims = true;
        }
        input.scan(prompts)?;
        let kind = match &input.layout {
            _ if prompts.is_openai_batch => "OpenAI's requests".into(),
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

    fn check_header(&self, Table { header, ambiguity, .. }: &Table, prompts: &PromptBuilder) -> Result<(), LoadError> {
        if let Some((why, line)) = ambiguity {
            return Err(LoadError::new(
                format!("it is not clear which row of {} is its header: {why}", self.source.name),
                format!(
                    "If line {line} is the header, give --header-line {line}. Otherwise give that flag the right line, \
                     name the text's column with --input-key, or add a header. If each line is a text, give \
                     --input-format lines."
                ),
            ));
        }
        let keys = prompts.keys_in(|key| header.iter().any(|name| same_name(name, key)));
        if keys.is_err() && prompts.may_name_file(|key| header.iter().any(|name| same_name(name, key))) {
            return Ok(());
        }
        let is_ambiguous = |key: &str| match header.iter().filter(|&name| name == key).count() {
            0 => header.iter().filter(|name| same_name(name, key)).count() > 1,
            exact => exact > 1,
        };
        match keys.map_err(|lacking| self.without(&lacking, header))?.into_iter().find(|key| is_ambiguous(key)) {
            Some(key) => {
                let cause = format!("{} has several columns named {}", self.source.name, quoted_list([key]));
                Err(LoadError::new(cause, "Rename all but the one that holds the text."))
            }
            None => Ok(()),
        }
    }

    /// Counts the records and lists their fields, in one pass over the whole input.
    fn scan(&mut self, prompts: &mut PromptBuilder) -> Result<(), LoadError> {
        let (name, mut known) = (&self.source.name, HashSet::new());
        let (mut with_prompt, mut requests) = (0_u64, 0_u64);
        let (mut first_error, mut first_lacking) = (None, None);
        for record in self.records()? {
            let record = record.map_err(|error| unreadable(name, &error))?;
            let line = record.line;
            if matches!(&self.layout, Layout::Table(table) if table.is_reordered_by(&record)) {
                let cause = format!("line {line} of {name} is a second header, with the columns in another order");
                return Err(LoadError::new(cause, "Run each of the files that were joined by itself."));
            }
            self.count += 1;
            for (name, _) in &record.fields {
                if self.names.len() <= MAX_COLUMNS && !known.contains(name) {
                    known.insert(name.clone());
                    self.names.push(name.clone());
                }
            }
            match (&record.error, prompts.keys_in(|key| record.get(key).is_some())) {
                (Some(error), _) => _ = first_error.get_or_insert_with(|| format!("line {line}: {error}")),
                (None, Ok(_)) => with_prompt += 1,
                (None, Err(_)) if prompts.named_keys.is_empty() && is_request(&record) => requests += 1,
                (None, Err(what)) => _ = first_lacking.get_or_insert(what),
            }
        }
        prompts.is_openai_batch = requests > with_prompt;
        match (first_lacking, first_error) {
            _ if with_prompt + requests > 0 => Ok(()),
            // Only the model can tell whether that is a fault.
            (Some(lacking), _) if prompts.may_name_file(|key| self.names.iter().any(|name| same_name(name, key))) => {
                prompts.lacks_text = Some(self.without(&lacking, &self.names));
                Ok(())
            }
            (Some(lacking), _) => Err(self.without(&lacking, &self.names)),
            (None, Some(error)) => Err(LoadError::new(
                format!("no record of {name} can be read; {error}"),
                "Mend the file, or say what it is with --input-format.",
            )),
            (None, None) => Err(LoadError::new(format!("{name} has no records"), "Check what wrote it.")),
        }
    }

    fn without(&self, lacking: &str, found: &[String]) -> LoadError {
        LoadError::new(
            format!("no record of {} has {lacking}; the keys found are {}", self.source.name, quoted_list(found)),
            "Name the field that holds the text with --input-key, or several with --template. If each line is a text, \
             give --input-format lines.",
        )
    }

    fn records(&self) -> Result<layout::Records, LoadError> {
        let Source { name, text, encoding, .. } = &self.source;
        let records = self.layout.records(text, self.key.clone()).map_err(|error| unreadable(name, &error))?;
        // Only a Unicode encoding can contain U+FFFD itself. In any other, it marks bytes that could not be decoded.
        if encoding.output_encoding() == encoding_rs::UTF_8 {
            return Ok(records);
        }
        let encoding = encoding.name();
        let checked = move |mut record: Record| {
            if record.fields.iter().any(|(_, value)| value.get().contains(char::REPLACEMENT_CHARACTER)) {
                record.error = Some(format!("the record is not valid {encoding} (--input-encoding)"));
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
}
