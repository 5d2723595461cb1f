//! What the flags say about finding a model.

use std::path::PathBuf;

use crate::mmproj::Mmproj;
use crate::remote::HubOptions;

/// Given a test of whether a file exists, it lists the tokenizer's files.
pub type TextFiles = fn(&dyn Fn(&str) -> bool) -> Vec<&'static str>;

pub struct Options {
    pub revision: Option<String>,
    /// It overrides the base model that an adapter names.
    pub base: Option<String>,
    /// A folder to take the weight files from.
    pub weights: Option<PathBuf>,
    pub mmproj: Mmproj,
    pub largest_archive: u64,
    pub hub: HubOptions,
    pub text_files: TextFiles,
}
