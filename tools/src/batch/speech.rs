//! Records that each name a recording to transcribe.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use penstock_audio::Recording;
use penstock_records::{Field, field};
use penstock_router::service::{Error, SamplingParams, Service, SpeechOptions, Timestamps};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The fields that [`SpeechFlags`] set.
pub const SPEECH_FIELDS: [&str; 4] = ["language", "translate", "initial_prompt", "timestamps"];
/// The generation flags that only a text can follow.
pub const TEXT_FIELDS: [&str; 7] = ["grammar", "ignore_eos", "src_lang", "stop", "tgt_lang", "truncate", "truncation"];

#[derive(Args, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct SpeechFlags {
    /// The language of the recordings, such as en [default: detected in each].
    #[arg(long, help_heading = "Speech")]
    language: Option<String>,
    /// Write English, whatever language is spoken.
    #[arg(long, help_heading = "Speech")]
    translate: bool,
    /// Text that each recording is taken to follow, which sets the style and the spellings.
    #[arg(long, value_name = "TEXT", help_heading = "Speech")]
    initial_prompt: Option<String>,
    /// Add the segments with their times, or those and the words.
    #[arg(long, help_heading = "Speech")]
    timestamps: Option<Granularity>,
}

#[derive(Clone, Copy, Deserialize, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Granularity {
    Segment,
    Word,
}

/// `fields` are those of all the generation flags, and `params` what they say of sampling.
pub fn options(fields: &Map<String, Value>, params: SamplingParams) -> SpeechOptions {
    let flags = SpeechFlags::deserialize(fields).expect("the flags' parsers have checked their types");
    let timestamps = match flags.timestamps {
        None => Timestamps::None,
        Some(Granularity::Segment) => Timestamps::Segments,
        Some(Granularity::Word) => Timestamps::Words,
    };
    let (translates, language, prompt) = (flags.translate, flags.language, flags.initial_prompt);
    SpeechOptions { translates, language, prompt, timestamps, params, ..SpeechOptions::default() }
}

/// The names of the fields that a transcript adds to its record.
pub fn results(timestamps: Timestamps) -> &'static [&'static str] {
    let all = &["text", "language", "duration", "segments", "words"];
    match timestamps {
        Timestamps::None => &all[..3],
        Timestamps::Segments => &all[..4],
        Timestamps::Words => all,
    }
}

pub async fn transcribe(service: &Service, path: PathBuf, options: SpeechOptions) -> Result<Vec<Field>, Error> {
    let (names, name) = (results(options.timestamps), format!("{:.400}", path.to_string_lossy()));
    let unreadable = |reason| Error::Invalid { field: name.clone(), reason };
    let opened = tokio::task::spawn_blocking(move || open(&path)).await?;
    let recording = opened.map_err(|error| unreadable(format!("cannot be opened: {error}")))?;
    let transcription = service.transcribe(recording, options).await.map_err(|error| match error {
        Error::Invalid { field, reason } if field == "file" => unreadable(reason),
        other => other,
    })?;
    let transcript = transcription.run(None).await?;
    let mut fields = vec![
        field("text", &transcript.text),
        field("language", &transcript.language.code),
        field("duration", &transcript.duration),
        field("segments", &transcript.segments),
        field("words", &transcript.words),
    ];
    fields.truncate(names.len());
    Ok(fields)
}

fn open(path: &Path) -> io::Result<Recording> {
    // A recording is read twice, and opening a pipe could wait for ever.
    match std::fs::metadata(path)?.is_file() {
        true => Recording::of_file(File::open(path)?),
        false => Err(io::Error::other("it is not a regular file")),
    }
}
