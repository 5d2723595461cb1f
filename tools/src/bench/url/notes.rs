//! What a reader must know before trusting the figures.

use super::metrics::{Report, Stage};
use super::table::rounded;

/// A count that is off by less changes no conclusion.
const TOLERANCE: f64 = 0.05;
const NOTABLE_DELAY_MS: f64 = 20.0;

pub fn notes(report: &Report, prompts_repeated: bool) -> Vec<String> {
    let total = |count: fn(&Stage) -> usize| report.stages.iter().map(count).sum::<usize>();
    let ratio = |part: usize, whole: usize| part as f64 / whole.max(1) as f64;
    let (replies, output, chunks) = (total(|it| it.completed), total(|it| it.output_tokens), total(|it| it.chunks));
    let (short, uncounted) = (total(|it| it.short_replies), total(|it| it.replies_without_usage));
    let prompt: Option<usize> = report.stages.iter().map(|stage| stage.prompt_tokens).sum();
    let ignore_eos = report.fields.get("ignore_eos");
    let mut notes = Vec::new();

    if ignore_eos.is_none() {
        notes.push("The server refused `ignore_eos`, or --extra-body removed it, so a reply may end early.".into());
    }
    if short > 0 {
        let why = match uncounted {
            0 if ignore_eos.is_some_and(|it| it == true) => {
                ": the server did not honour `ignore_eos`, or ran out of room"
            }
            _ => "",
        };
        let (asked, mean) = (report.output_tokens, rounded(ratio(output, replies)));
        notes.push(format!("{short} of {replies} replies had fewer than {asked} tokens, for a mean of {mean}{why}."));
    }
    if uncounted > 0 {
        notes.push(format!(
            "{uncounted} of {replies} replies gave no `usage`, so each of their chunks with text counts as one token."
        ));
    }
    if ratio(output, chunks) > 1.0 + TOLERANCE {
        notes.push(format!(
            "A chunk brought {} tokens on average. Inter-token times are between chunks; --json also has the time per \
             token.",
            rounded(ratio(output, chunks))
        ));
    }
    match (report.prompt_tokens, prompt) {
        (Some(asked), Some(prompt)) if replies > 0 && (ratio(prompt, replies * asked) - 1.0).abs() > TOLERANCE => {
            notes.push(format!("A prompt had {} tokens on average, not {asked}.", rounded(ratio(prompt, replies))));
        }
        (Some(_), None) => {
            notes.push("The server did not count the prompts' tokens, so their length is in words.".into())
        }
        _ => {}
    }
    if prompts_repeated {
        notes.push("The file's prompts were sent more than once, so a prefix cache may have helped.".into());
    }
    let cached = ratio(total(|it| it.cached_prompt_tokens.unwrap_or(0)), prompt.unwrap_or(usize::MAX));
    if cached > TOLERANCE {
        notes.push(format!("The server had {:.0}% of the prompts' tokens in its cache.", 100.0 * cached));
    }
    let delay = report.stages.iter().filter_map(|stage| Some(stage.send_delay_ms?.p99)).fold(0.0, f64::max);
    if delay > NOTABLE_DELAY_MS {
        notes.push(format!(
            "Requests left up to {} ms late (p99), which is part of their times. Give the benchmark a core of its own.",
            rounded(delay)
        ));
    }
    notes
}
