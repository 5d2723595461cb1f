//! The input: read once before the model loads, to count and check its records, and again for the work.

mod header;
mod json;
mod layout;
mod lines;
mod rows;
mod source;
mod table;
mod values;

use std::collections::HashSet;
use std::fs::Metadata;

use penstock_protocol::LoadError;
use tracing::{info, warn};

use self::layout::Layout;
use self::source::{Source, unreadable};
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

impl Input {
    /// Refuses an input of which no record could be answered. It tells the `prompter` what kind of records to expect.
    pub fn read(flags: &InputFlags, prompter: &mut Prompter) -> Result<Self, LoadError> {
        let source = Source::open(flags)?;
        let layout = Layout::find(&source, flags, prompter).map_err(|error| unreadable(&source.name, &error))?;
        let key = prompter.named_keys().first().map_or("text", |key| key).to_owned();
        let mut input = Self { source, layout, most_bytes: flags.max_record_bytes, key, count: 0, names: Vec::new() };
        if let Layout::Table(table) = &input.layout {
            input.check_header(&table.header, prompter)?;
            prompter.trims = true;
            if table.full_titles > 0 {
                warn!(
                    "line {} of {} is taken for the header, so what stands above it is skipped, although it is as wide \
                     as the table; if the header is another line, name its column with --input-key",
                    table.header_line, input.source.name
                );
            }
        }
        input.survey(prompter)?;
        let kind = match &input.layout {
            _ if prompter.reads_requests => "OpenAI's requests".into(),
            Layout::JsonLines | Layout::JsonValues => "JSON".into(),
            Layout::Table(table) => format!("a table with its header on line {}", table.header_line),
            Layout::Lines => "plain lines".into(),
        };
        info!("{}: {}, read as {kind}", input.source.name, counted(input.count));
        Ok(input)
    }

    fn check_header(&self, header: &[String], prompter: &Prompter) -> Result<(), LoadError> {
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

    fn survey(&mut self, prompter: &mut Prompter) -> Result<(), LoadError> {
        let (mut known, mut first_fault, mut lacking) = (HashSet::new(), None, None);
        let (mut prompts, mut requests) = (0_u64, 0_u64);
        for record in self.records()? {
            let record = record.map_err(|error| unreadable(&self.source.name, &error))?;
            self.count += 1;
            for (name, _) in &record.fields {
                if self.names.len() <= MOST_NAMES && !known.contains(name) {
                    known.insert(name.clone());
                    self.names.push(name.clone());
                }
            }
            match (&record.fault, prompter.keys_in(|key| record.get(key).is_some())) {
                (Some(fault), _) => _ = first_fault.get_or_insert_with(|| format!("line {}: {fault}", record.line)),
                (None, Ok(_)) => prompts += 1,
                (None, Err(_)) if prompter.named_keys().is_empty() && is_request(&record) => requests += 1,
                (None, Err(what)) => _ = lacking.get_or_insert(what),
            }
        }
        prompter.reads_requests = requests > prompts;
        let name = &self.source.name;
        match (lacking, first_fault) {
            _ if prompts + requests > 0 => Ok(()),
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
        records.map_err(|error| unreadable(&self.source.name, &error))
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

    pub fn hash(&self) -> String {
        self.source.hash.to_string()
    }

    pub fn metadata(&self) -> &Metadata {
        &self.source.metadata
    }
}
