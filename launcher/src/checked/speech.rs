//! What the router must know of a model that reads audio.

use std::path::Path;

use penstock_audio::{FRAME_SAMPLES, FRAMES_PER_SECOND, SAMPLE_RATE, WindowShape};
use penstock_files::read_json_if_there;
use penstock_hub::Source;
use penstock_model::{Model, SpeechShape};
use penstock_protocol::{Audio, LoadError};
use penstock_router::service::{Defaults, RequestLimits, SpeechModel, Transcriber};
use penstock_tokenizer::Tokenizer;
use serde_json::Value;

/// Where transformers 4 and 5 save a feature extractor's settings.
const EXTRACTOR_FILES: [(&str, &str); 2] =
    [("preprocessor_config.json", ""), ("processor_config.json", "/feature_extractor")];

/// It is `None` for a model that reads text.
pub fn transcriber(
    source: &Source,
    model: &Model,
    defaults: &Defaults,
    tokenizer: &Tokenizer,
) -> Result<Option<Transcriber>, LoadError> {
    let Some(SpeechShape { mel_bins, positions, decoder_layers, decoder_heads }) = model.speech() else {
        return Ok(None);
    };
    EXTRACTOR_FILES.iter().try_for_each(|&(file, section)| check_extractor(source, file, section))?;
    let width = source.config().fields()?.get("median_filter_width").map_or(Some(7), Value::as_u64);
    let width = width.filter(|width| width % 2 == 1 && *width < 100).ok_or_else(|| {
        LoadError::new("in config.json, `median_filter_width` is not an odd number below 100", "Remove the field.")
    })?;
    let model = SpeechModel {
        window: WindowShape { mel_bins, frames: positions * Audio::STRIDE },
        vocabulary: model.output_vocabulary(),
        decoder_layers,
        decoder_heads,
        median_filter_width: width as usize,
    };
    Transcriber::read(model, defaults, tokenizer).map(Some)
}

/// A fine-tune often lacks the file. The window and the mel bins follow from the weights, and the rest never changes.
fn check_extractor(source: &Source, file: &str, section: &str) -> Result<(), LoadError> {
    let folder = source.folder_with(|folder: &Path| folder.join(file).exists());
    let saved: Value = read_json_if_there(&folder.join(file))?.unwrap_or_default();
    let rate = SAMPLE_RATE as usize;
    for (field, usual) in [("sampling_rate", rate), ("hop_length", rate / FRAMES_PER_SECOND), ("n_fft", FRAME_SAMPLES)]
    {
        if let Some(value) = saved.pointer(&format!("{section}/{field}")).filter(|&value| *value != usual) {
            let cause =
                format!("{file} sets `{field}` to {:.40}, and Penstock implements only {usual}", value.to_string());
            return Err(LoadError::new(cause, "If the model was trained on Whisper's own features, remove the field."));
        }
    }
    Ok(())
}

/// A window of audio cannot be cut to fit.
pub fn check_room(model: &Model, limits: &RequestLimits) -> Result<(), LoadError> {
    match model.speech() {
        Some(SpeechShape { positions, .. }) if limits.input_tokens < positions => Err(LoadError::new(
            format!("a window of audio takes {positions} positions, and there is room for {}", limits.input_tokens),
            "Leave out --max-input-tokens and --max-batch-total-tokens, or give the server more memory.",
        )),
        _ => Ok(()),
    }
}

pub fn check_draft(model: &Model, has_draft: bool) -> Result<(), LoadError> {
    match model.speech().is_some() && has_draft {
        true => Err(LoadError::new("--draft-model-id is for models that read text", "Leave the flag out.")),
        false => Ok(()),
    }
}
