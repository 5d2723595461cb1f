//! What a model's settings declare it to be: `architectures`, an adapter's `task_type`, and `modules.json`.

use std::path::Path;

use penstock_protocol::{Folders, LoadError};

use super::without_the_head;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::families::classes::{self, CAUSAL_LM, CLASSIFIER, ENCODER, GENERATOR};
use crate::families::{self, Sides};
use crate::{Modules, WeightFiles};

/// A class, or the ending of one, and the setting that it comes from, in words.
struct Declared {
    class: String,
    origin: String,
}

/// A model's config, with the class that its adapter and its modules make of it, and those modules.
pub(crate) fn read_config(folders: &Folders) -> Result<(Config, Option<Modules>), LoadError> {
    let mut config = Config::read(&folders.config.join("config.json"))?;
    let Some(sides) = families::sides(&config) else { return Ok((config, None)) };
    let trained = folders.adapter.as_deref().and_then(|folder| Declared::by_adapter(folder, sides));
    // An adapter with a head was trained on its base alone, whatever modules follow that.
    let is_replaced = |modules: &Modules| {
        modules.embed()
            && trained.as_ref().is_some_and(|it| !it.class.ends_with(ENCODER))
            && folders.adapter.as_deref() != Some(modules.folder())
    };
    let modules = Modules::of(folders)?.filter(|it| !is_replaced(it));
    if modules.as_ref().is_some_and(Modules::embed) {
        if sides == Sides::EncoderDecoder {
            return Err(LoadError::new(
                format!("{} makes an embedder of this encoder-decoder, and of those only T5 embeds", Modules::FILE),
                format!("To generate with it, remove {}.", Modules::FILE),
            ));
        }
        config.set("architectures", [ENCODER]);
        return Ok((config, modules));
    }
    if let Some(declared) = trained.or_else(|| Declared::by_config(&config)) {
        declared.check(&config, sides)?;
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
    fn by_adapter(folder: &Path, sides: Sides) -> Option<Self> {
        let config = Config::read(&folder.join("adapter_config.json")).ok()?;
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
            "CAUSAL_LM" if sides == Sides::EncoderDecoder && !adapts_encoder(folder) => CAUSAL_LM,
            "CAUSAL_LM" | "SEQ_2_SEQ_LM" => GENERATOR,
            _ => return None,
        };
        Some(Self { class: class.into(), origin: format!("adapter_config.json's `task_type` is {task:?}") })
    }

    /// Refuses a class that a family of these `sides` is not served as.
    fn check(&self, config: &Config, sides: Sides) -> Result<(), LoadError> {
        let Self { class, origin } = self;
        let refuse = |fault: &str, remedy: &str| Err(LoadError::new(format!("{origin}, {fault}"), remedy));
        if let Some(purpose) = classes::unserved_head(class) {
            return refuse(&format!("a head for {purpose}, which Penstock does not serve"), &without_the_head(sides));
        }
        let is_encoder = sides == Sides::Encoder || sides == Sides::Either && classes::is_saved_as(config, ENCODER);
        match sides {
            Sides::Encoder if classes::generates(class) => refuse(
                "which generates text, and Penstock runs this family only as an encoder",
                &without_the_head(sides),
            ),
            Sides::EncoderDecoder if class.ends_with(CAUSAL_LM) => refuse(
                "which is the decoder without its encoder, and Penstock runs this family only with both",
                "Serve the whole model, as AutoModelForSeq2SeqLM saves it, or an adapter that was trained on that.",
            ),
            _ if class.ends_with(ENCODER) && !is_encoder => refuse(
                &format!("so the model embeds text, and no {} says how its tokens are pooled", Modules::FILE),
                "Save it with sentence-transformers, with its Pooling module. If it was trained to generate, correct \
                 that setting.",
            ),
            Sides::Decoder if class.ends_with("ForMaskedLM") => refuse(
                "in which each token sees every other, and Penstock runs this family only as a decoder",
                "If it was trained to generate, name its `…ForCausalLM` class there.",
            ),
            _ => Ok(()),
        }
    }
}

fn adapts_encoder(folder: &Path) -> bool {
    let Ok(adapter) = Checkpoint::open(folder, WeightFiles::ADAPTER) else { return true };
    adapter.tensors.is_empty() || adapter.tensors.keys().any(|name| name.contains("encoder.layers."))
}
