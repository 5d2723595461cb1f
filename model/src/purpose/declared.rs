//! What a model's settings declare it to be: `architectures`, an adapter's `task_type`, and `modules.json`.

use std::path::Path;

use penstock_files::read_json;
use penstock_protocol::{Folders, LoadError};

use crate::checkpoint::Checkpoint;
use crate::config::{ADAPTER_CONFIG, CONFIG, Config, GGUF_CONFIG};
use crate::config_file::ConfigFile;
use crate::families::classes::{self, CAUSAL_LM, CLASSIFIER, ENCODER, GENERATOR};
use crate::families::{self, FamilyKind};
use crate::{Modules, WeightFiles};

/// A class name or its suffix, with a description of the setting that it comes from.
struct Declared {
    class: String,
    origin: String,
}

/// Reads a model's config and modules, and sets `architectures` to the class that its adapter and modules make of it.
pub(crate) fn read_config(folders: &Folders, file: &ConfigFile) -> Result<(Config, Option<Modules>), LoadError> {
    let mut config = Config::new(if folders.gguf.is_some() { GGUF_CONFIG } else { CONFIG }, file.fields()?);
    let Some(family_kind) = families::family_kind(&config) else { return Ok((config, None)) };
    let trained = folders.adapter.as_deref().and_then(|folder| Declared::by_adapter(folder, family_kind));
    // An adapter with a head was trained on its base alone, whatever modules follow that.
    let is_replaced = |modules: &Modules| {
        modules.embed()
            && trained.as_ref().is_some_and(|it| !it.class.ends_with(ENCODER))
            && folders.adapter.as_deref() != Some(modules.folder())
    };
    let modules = Modules::of(folders)?.filter(|it| !is_replaced(it));
    if modules.as_ref().is_some_and(Modules::embed) {
        if family_kind == FamilyKind::EncoderDecoder {
            return Err(LoadError::new(
                format!("{} makes an embedder of this encoder-decoder, and of those only T5 embeds", Modules::FILE),
                format!("To generate with it, remove {}.", Modules::FILE),
            ));
        }
        config.set("architectures", [ENCODER]);
        return Ok((config, modules));
    }
    // A GGUF file has a class only where it has that head or pooling.
    if let Some(declared) = trained.or_else(|| Declared::by_config(&config).filter(|_| folders.gguf.is_none())) {
        declared.check(&config, family_kind)?;
        config.set("architectures", [declared.class]);
    }
    Ok((config, modules))
}

impl Declared {
    fn by_config(config: &Config) -> Option<Self> {
        let unserved = classes::all(config).into_iter().find(|class| classes::unserved_head(class).is_some());
        let class = unserved.or_else(|| classes::saved(config))?;
        Some(Self { origin: format!("config.json's `architectures` names {class:.80?}"), class })
    }

    /// What is wrong with an adapter's files is told when it is opened.
    fn by_adapter(folder: &Path, family_kind: FamilyKind) -> Option<Self> {
        let config = Config::new(ADAPTER_CONFIG, read_json(&folder.join(ADAPTER_CONFIG)).ok()?);
        let Some(task) = config.optional::<String>("task_type") else {
            // Without a task, PEFT notes the class that it wrapped.
            let class: String = config.section("auto_mapping")?.optional("base_model_class")?;
            let has_head =
                class.ends_with(CLASSIFIER) || classes::generates(&class) || classes::unserved_head(&class).is_some();
            let origin = format!("adapter_config.json's `base_model_class` is {class:.80?}");
            return has_head.then_some(Self { class, origin });
        };
        let class = match task.as_str() {
            "SEQ_CLS" => CLASSIFIER,
            "TOKEN_CLS" => "ForTokenClassification",
            "QUESTION_ANS" => "ForQuestionAnswering",
            "FEATURE_EXTRACTION" => ENCODER,
            // PEFT trains a whole BART under this name too, and then the adapter has layers of the encoder.
            "CAUSAL_LM" if family_kind == FamilyKind::EncoderDecoder && !adapts_encoder(folder) => CAUSAL_LM,
            "CAUSAL_LM" | "SEQ_2_SEQ_LM" => GENERATOR,
            _ => return None,
        };
        Some(Self { class: class.into(), origin: format!("adapter_config.json's `task_type` is {task:?}") })
    }

    /// Refuses a class that this kind of family is not served as.
    fn check(&self, config: &Config, family_kind: FamilyKind) -> Result<(), LoadError> {
        let Self { class, origin } = self;
        let refuse = |fault: &str, remedy: &str| Err(LoadError::new(format!("{origin}, {fault}"), remedy));
        if let Some(purpose) = classes::unserved_head(class) {
            return refuse(
                &format!("a head for {purpose}, which Penstock does not serve"),
                &without_the_head(family_kind),
            );
        }
        let is_encoder = family_kind == FamilyKind::Encoder
            || family_kind == FamilyKind::Either && classes::is_saved_as(config, ENCODER);
        match family_kind {
            FamilyKind::Encoder if classes::generates(class) => refuse(
                "which generates text, and Penstock runs this family only as an encoder",
                &without_the_head(family_kind),
            ),
            FamilyKind::EncoderDecoder if class.ends_with(CAUSAL_LM) => refuse(
                "which is the decoder without its encoder, and Penstock runs this family only with both",
                "Serve the whole model, as AutoModelForSeq2SeqLM saves it, or an adapter that was trained on that.",
            ),
            _ if class.ends_with(ENCODER) && !is_encoder => refuse(
                &format!("so the model embeds text, and no {} says how its tokens are pooled", Modules::FILE),
                "Save it with sentence-transformers, with its Pooling module. If it was trained to generate, correct \
                 that setting.",
            ),
            FamilyKind::Decoder if class.ends_with("ForMaskedLM") => refuse(
                "in which each token sees every other, and Penstock runs this family only as a decoder",
                "If it was trained to generate, name its `…ForCausalLM` class there.",
            ),
            _ => Ok(()),
        }
    }
}

fn adapts_encoder(folder: &Path) -> bool {
    let Ok(adapter) = Checkpoint::open(folder, WeightFiles::ADAPTER) else { return true };
    adapter.tensors.is_empty() || adapter.tensors.keys().any(|name| name.contains("encoder."))
}

/// The remedy for a head that is not served.
pub(super) fn without_the_head(family_kind: FamilyKind) -> String {
    let (verb, class) = match family_kind {
        FamilyKind::Encoder => ("embed", "AutoModel"),
        FamilyKind::Decoder => ("generate", "AutoModelForCausalLM"),
        FamilyKind::EncoderDecoder | FamilyKind::Either => ("generate", "AutoModelForSeq2SeqLM"),
    };
    format!(
        "Penstock generates text, embeds a whole text, or classifies it as transformers' `…ForSequenceClassification` \
         does. To {verb} with this model, save it without that head: `{class}.from_pretrained(model).save_pretrained(folder)`."
    )
}
