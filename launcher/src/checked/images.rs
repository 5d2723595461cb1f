//! A model's image processor, or why it has none.

use std::path::Path;

use penstock_hub::{Mmproj, Source};
use penstock_images::{Processor, SavedProcessor};
use penstock_model::{Model, TileBound};
use penstock_protocol::LoadError;
use penstock_router::images::ImageReader;
use penstock_tokenizer::{Tokenizer, TokenizerConfig};
use serde_json::Map;

use crate::cli::flags::{ImageFlags, ModelFlags};

/// The reader, or the cause that a request with an image is told.
pub type Images = Result<ImageReader, String>;

/// Where to look for a GGUF model's vision tower.
pub fn mmproj(model: &ModelFlags, flags: &ImageFlags) -> Result<Mmproj, LoadError> {
    match model.mmproj.as_deref().filter(|file| !file.is_empty()) {
        _ if flags.max_images == 0 => Ok(Mmproj::None),
        None => Ok(Mmproj::Beside),
        Some(file) if Path::new(file).is_file() => Ok(Mmproj::File(file.into())),
        Some(file) => Err(LoadError::new(format!("--mmproj names {file}, which is no file"), "Correct the flag.")),
    }
}

/// A model whose tower or processor cannot be used still serves text, with a warning. Only a fault in a flag is an
/// error. The `model`'s memory plan counts the tower only if there is a reader.
pub fn read(
    source: &Source,
    model: &mut Model,
    flags: &ImageFlags,
    (tokenizer, names): (&Tokenizer, &TokenizerConfig),
    warnings: &mut Vec<String>,
) -> Result<Images, LoadError> {
    let is_gguf = source.gguf_name().is_some();
    let tower = match model.tower() {
        tower if flags.max_images == 0 && (is_gguf || tower.is_some()) => return Ok(Err("--max-images is 0".into())),
        None if is_gguf => return Ok(Err("no `mmproj` file lies beside it, and --mmproj names none".into())),
        None => return Ok(Err("it has no vision tower".into())),
        Some(tower) => tower.map(drop).map_err(LoadError::clone),
    };
    let (config, saved) = match model.converted_image_settings().cloned() {
        Some(settings) => (settings.config, Ok(SavedProcessor::implied(settings.processor, "the `mmproj` file"))),
        None => (source.config().fields()?, SavedProcessor::read(source.folder_with(SavedProcessor::is_in))),
    };
    // Some GGUF files of Gemma 3 end just before its image token. An image's rows never read their token's embedding.
    let lacks_row_token = config.get("model_type").is_some_and(|it| it == "gemma3")
        && is_gguf
        && tokenizer.id_of("<image_soft_token>").is_none();
    let named_token = |name: &str| {
        names.special_token(name).or((lacks_row_token && name == "image_token").then_some("<pad>")).map(str::to_owned)
    };
    let build = |overrides| Processor::new(&config, saved.as_ref().map_err(LoadError::clone)?, overrides, &named_token);
    let (no_overrides, built) = (Map::new(), build(&flags.mm_processor_kwargs));
    let saved_pixels = build(&no_overrides).ok().map(|(processor, _)| processor.most_pixels());
    if let (Err(fault_of_flag), Some(_)) = (&built, saved_pixels) {
        return Err(fault_of_flag.clone());
    }
    let reader = tower.and(built).and_then(|(processor, unused)| {
        warnings.extend(unused);
        ImageReader::new(processor, tokenizer, flags.limits())
    });
    let bound = reader.as_ref().ok().map(|reader| reader.processor.most_pixels()).map(|pixels| {
        let is_asked = saved_pixels != Some(pixels) || flags.mm_processor_kwargs.contains_key("max_pixels");
        TileBound { pixels, is_asked }
    });
    model.plan_for_images(bound);
    Ok(reader.map_err(|LoadError { cause, remedy }| {
        warnings.push(format!("images are refused: {cause}. {remedy}"));
        cause
    }))
}

/// Leaves the tower out of the `model`'s plan if the model `fits` only without it, and returns the reason.
pub fn leave_out_unless_it_fits(model: &mut Model, fits: impl Fn(&Model) -> Result<(), LoadError>) -> Option<String> {
    let cause = fits(model).err()?.cause;
    let bound = model.plan_for_images(None);
    if fits(model).is_ok() {
        return Some(format!("there is no room for its vision tower, with which {cause}"));
    }
    model.plan_for_images(bound);
    None
}
