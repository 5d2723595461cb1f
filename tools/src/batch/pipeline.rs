//! Keeps the engine full, and writes the answers in the order of the input.
//!
//! Records are read a window at a time, and start longest first, so that a window's slowest is not also its last. The
//! next window starts as slots come free, so nothing waits for the end of the one before.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures::FutureExt;
use penstock_protocol::LoadError;
use penstock_records::Record;

use super::client::engine_failure;
use super::input::Input;
use super::output::{Output, Row, RowFormat};
use super::processor::Processor;
use super::progress::Progress;

/// A window is written when nearly all of it is done, so this is about what a kill costs.
const WINDOW_SECONDS: f64 = 5.0;
const MIN_WINDOW: usize = 32;
const MAX_WINDOW: usize = 1024;
/// How far reading may get ahead of writing, while one slow record holds up those behind it.
const MAX_RECORDS_AHEAD: u64 = 16384;
const MAX_BYTES_AHEAD: usize = 64 << 20;
/// Rows are written in groups, because each write waits for the disk.
const WRITE_INTERVAL: Duration = Duration::from_millis(100);

/// The records that are read and not yet written.
struct Backlog {
    /// The records that have not started, with their indexes. The last one starts next.
    window: Vec<(u64, Record)>,
    answered: BTreeMap<u64, Row>,
    read: u64,
    written: u64,
    bytes: usize,
}

/// It blocks a thread of the runtime. At most `max_concurrent` records are in the engine at once.
pub fn run(
    input: &Input,
    output: &mut Output,
    processor: Processor,
    row_format: RowFormat,
    max_concurrent: usize,
) -> Result<(), LoadError> {
    let (earlier, processor, row_format) = (output.counts.records, Arc::new(processor), Arc::new(row_format));
    if earlier >= input.count {
        return output.finish();
    }
    let mut records = input.records_from(earlier)?;
    let mut backlog = Backlog { window: vec![], answered: BTreeMap::new(), read: earlier, written: earlier, bytes: 0 };
    let mut progress = Progress::start(earlier, input.count, !output.file.is_terminal());
    let ((sender, answers), mut running, mut last_write) = (mpsc::channel(), 0, Instant::now());
    while backlog.written < input.count {
        while running < max_concurrent {
            if backlog.window.is_empty() {
                let size = ((progress.rate() * WINDOW_SECONDS) as usize).clamp(MIN_WINDOW, MAX_WINDOW);
                backlog.read_window(&mut records, size, max_concurrent)?;
                backlog.window.sort_by_cached_key(|(index, it)| (processor.prompts.length(it), Reverse(*index)));
            }
            let Some((index, record)) = backlog.window.pop() else { break };
            let (processor, row_format, sender) = (processor.clone(), row_format.clone(), sender.clone());
            tokio::spawn(async move {
                let bytes = record.bytes();
                let row = async { Ok(row_format.row(&processor.answer(record, index).await?)) };
                _ = sender.send((index, bytes, AssertUnwindSafe(row).catch_unwind().await));
            });
            running += 1;
        }
        let first = answers.recv_timeout(WRITE_INTERVAL.saturating_sub(last_write.elapsed())).ok();
        for (index, bytes, row) in first.into_iter().chain(answers.try_iter()) {
            backlog.add(index, bytes, row.map_err(|_| engine_failure("it panicked; see the log above"))??);
            running -= 1;
            progress.add();
        }
        if last_write.elapsed() >= WRITE_INTERVAL || running == 0 && backlog.read == input.count {
            output.append(&backlog.take_in_order())?;
            last_write = Instant::now();
            progress.show();
        }
    }
    progress.finish();
    processor.report_truncation();
    output.finish()
}

impl Backlog {
    fn read_window(
        &mut self,
        records: &mut impl Iterator<Item = Result<Record, LoadError>>,
        size: usize,
        max_concurrent: usize,
    ) -> Result<(), LoadError> {
        let end = self.written.saturating_add(MAX_RECORDS_AHEAD.max(max_concurrent as u64));
        while self.window.len() < size && self.read < end && self.bytes < MAX_BYTES_AHEAD {
            let Some(record) = records.next().transpose()? else { break };
            self.bytes += record.bytes();
            self.window.push((self.read, record));
            self.read += 1;
        }
        Ok(())
    }

    /// `bytes` are those of the record that `row` replaces.
    fn add(&mut self, index: u64, bytes: usize, row: Row) {
        self.bytes = self.bytes - bytes + row.bytes.len();
        self.answered.insert(index, row);
    }

    fn take_in_order(&mut self) -> Vec<Row> {
        let next = || {
            let row = self.answered.remove(&self.written)?;
            (self.written, self.bytes) = (self.written + 1, self.bytes - row.bytes.len());
            Some(row)
        };
        std::iter::from_fn(next).collect()
    }
}
