//! A model's image processor, or why it has none.

use penstock_hub::Source;
use penstock_images::{Processor, SavedProcessor};
use penstock_protocol::LoadError;
use penstock_router::images::ImageReader;
use penstock_tokenizer::{Tokenizer, TokenizerConfig};
use serde_json::Map;

use crate::cli::flags::ImageFlags;

/// The reader, or the cause that a request with an image is told.
pub type Images = Result<ImageReader, String>;

/// A model whose processor cannot be used still serves text, with a warning. Only a fault in a flag is an error.
pub fn read(
    source: &Source,
    flags: &ImageFlags,
    (tokenizer, names): (&Tokenizer, &TokenizerConfig),
    warnings: &mut Vec<String>,
) -> Result<Images, LoadError> {
    let config = source.config().fields()?;
    if !config.contains_key("vision_config") {
        return Ok(Err("it has no vision tower".into()));
    } else if flags.max_images == 0 {
        return Ok(Err("--max-images is 0".into()));
    }
    let named_token = |name: &str| names.special_token(name).map(str::to_owned);
    let saved = SavedProcessor::read(source.folder_with(SavedProcessor::is_in));
    let build = |overrides| Processor::new(&config, saved.as_ref().map_err(LoadError::clone)?, overrides, &named_token);
    let (no_overrides, built) = (Map::new(), build(&flags.mm_processor_kwargs));
    if let (Err(fault_of_flag), Ok(_)) = (&built, build(&no_overrides)) {
        return Err(fault_of_flag.clone());
    }
    let reader = built.and_then(|(processor, unused)| {
        warnings.extend(unused);
        ImageReader::new(processor, tokenizer, flags.limits())
    });
    Ok(reader.map_err(|LoadError { cause, remedy }| {
        warnings.push(format!("images are refused: {cause}. {remedy}"));
        cause
    }))
}
