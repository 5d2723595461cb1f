//! Replies as CSV: a row for each input, whose last cell is its error.

use penstock_records::escape_formula;
use serde_json::Value;

use super::Parameters;
use super::invocation::Invocation;
use super::reply::Reply;
use crate::api::tgi::{Answer, Label};
use crate::service::Task;

pub(super) struct Table {
    /// The columns before `error`.
    columns: Vec<String>,
    has_header: bool,
    has_finish_reason: bool,
}

impl Table {
    /// `own` are the parameters of a call's only record.
    pub(super) fn of(invocation: &Invocation, own: Option<&Parameters>, has_header: bool) -> Self {
        let Invocation { service, sagemaker, parameters, .. } = invocation;
        let Parameters(parameters) = own.unwrap_or(parameters);
        let has_finish_reason = sagemaker.job.is_running;
        let columns = match service.task() {
            Task::Generate if has_finish_reason => vec![sagemaker.pipeline.field.into(), "finish_reason".into()],
            Task::Generate | Task::Transcribe(_) => vec![sagemaker.pipeline.field.into()],
            Task::Embed(embedder) => {
                let asked = parameters.get("dimensions").and_then(Value::as_u64).unwrap_or(u64::MAX);
                (0..asked.min(embedder.dimensions as u64)).map(|index| format!("embedding_{index}")).collect()
            }
            Task::Classify(classifier) => {
                let usual = if parameters.get("return_all_scores").is_some_and(|on| on == true) { u64::MAX } else { 1 };
                let asked = parameters.get("top_k").map_or(usual, |count| count.as_u64().unwrap_or(u64::MAX));
                let ranks = 1..=asked.min(classifier.labels.len() as u64);
                let suffixes = ranks.map(|rank| if rank == 1 { String::new() } else { format!("_{rank}") });
                suffixes.flat_map(|suffix| [format!("label{suffix}"), format!("score{suffix}")]).collect()
            }
        };
        Self { columns, has_header, has_finish_reason }
    }

    /// A header is written only if the call had one, so that the lines of the two correspond.
    pub(super) fn write_header(&self, to: &mut Vec<u8>) {
        if self.has_header {
            Self::write_row(to, self.columns.clone(), "error");
        }
    }

    pub(super) fn write(&self, to: &mut Vec<u8>, reply: &Reply) {
        let pair = |Label { label, score }: &Label| [escape_formula(label.clone()), score.to_string()];
        let ranking = |labels: &[Label]| labels.iter().flat_map(pair).collect();
        let numbers = |values: &[f32]| values.iter().map(f32::to_string).collect();
        let text = |value: &Value| escape_formula(value.as_str().unwrap_or_default().into());
        let generated = |cell: String, reason: Option<&Value>| {
            Vec::from_iter([cell].into_iter().chain(reason.filter(|_| self.has_finish_reason).map(text)))
        };
        let rows: Vec<Vec<String>> = match reply {
            Reply::List(replies) => return replies.iter().for_each(|reply| self.write(to, reply)),
            Reply::Failure(failure) => {
                return Self::write_row(to, vec![String::new(); self.columns.len()], &failure.error);
            }
            Reply::Generated(fields) => {
                vec![generated(fields.values().next().map(text).unwrap_or_default(), fields.get("finish_reason"))]
            }
            Reply::OpenAi(reply) => {
                let cell = |choice: &Value| match choice.pointer("/message/tool_calls") {
                    Some(calls @ Value::Array(_)) => calls.to_string(),
                    _ => text(choice.get("text").unwrap_or(&choice["message"]["content"])),
                };
                let row = |choice: &Value| generated(cell(choice), Some(&choice["finish_reason"]));
                reply["choices"].as_array().into_iter().flatten().map(row).collect()
            }
            Reply::Pooled(Answer::Label(label)) => vec![pair(label).into()],
            Reply::Pooled(Answer::Labels(labels)) => vec![ranking(labels)],
            Reply::Pooled(Answer::Rankings(rankings)) => rankings.iter().map(|it| ranking(it)).collect(),
            Reply::Pooled(Answer::Embedding(values)) => vec![numbers(values)],
            Reply::Pooled(Answer::Embeddings(vectors)) => vectors.iter().map(|it| numbers(it)).collect(),
        };
        rows.into_iter().for_each(|cells| Self::write_row(to, cells, ""));
    }

    fn write_row(to: &mut Vec<u8>, mut cells: Vec<String>, error: &str) {
        cells.push(escape_formula(error.into()));
        csv::Writer::from_writer(to).write_record(cells).expect("memory takes any row");
    }
}
