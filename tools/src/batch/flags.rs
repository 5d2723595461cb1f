//! The flags of a batch job: its input, its output, its prompts and its generation.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use encoding_rs::Encoding;
use serde::Serialize;

use super::generation::GenerationFlags;
use super::prompt::PromptFlags;

#[derive(Args)]
#[command(next_help_heading = "Files")]
pub struct JobFlags {
    #[command(flatten)]
    pub input: InputFlags,
    /// The file to write, and to resume; `-` is standard output.
    #[arg(long, value_name = "FILE", default_value = "-")]
    pub output: PathBuf,
    /// The output's format [default: from its extension, or else jsonl].
    #[arg(long)]
    pub output_format: Option<OutputFormat>,
    #[command(flatten, next_help_heading = "Prompts")]
    pub prompt: PromptFlags,
    #[command(flatten, next_help_heading = "Generation")]
    pub generation: GenerationFlags,
}

#[derive(Args)]
pub struct InputFlags {
    /// JSON Lines, a JSON array, CSV, TSV or plain lines, gzipped or not; `-` is standard input.
    #[arg(long, value_name = "FILE", default_value = "-")]
    pub input: PathBuf,
    /// The input's format [default: detected from its extension and its first lines].
    #[arg(long)]
    pub input_format: Option<InputFormat>,
    /// The input's encoding, such as shift_jis or windows-1251 [default: detected].
    #[arg(long, value_parser = encoding)]
    pub input_encoding: Option<&'static Encoding>,
    /// The line that has a table's header. What stands above it is not read [default: the first row under any titles].
    #[arg(long, value_name = "LINE")]
    pub header_line: Option<NonZeroU64>,
    /// The longest record. A longer one gets an error.
    #[arg(long, value_name = "BYTES", default_value = "8000000")]
    pub max_record_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum InputFormat {
    /// JSON Lines, or an array.
    #[value(alias = "jsonl")]
    Json,
    /// Delimited by commas, semicolons, tabs or bars.
    Csv,
    Tsv,
    /// A text on each line.
    Lines,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OutputFormat {
    Jsonl,
    Csv,
    Tsv,
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("it must be an encoding's name, such as utf-8, utf-16le, windows-1251, shift_jis or gbk")
}

/// The extension in lower case, or an empty string.
pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
