//! The head that an encoder's config names in `architectures`.

use penstock_kernels::Activation;
use serde_json::{Map, Value};

use super::common::Linear;
use crate::config::Config;
use crate::spec::{Head, ModelSpec, Pooling, Readout, Stage};

/// How the names of transformers' classes end.
pub(crate) const CLASSIFIER: &str = "ForSequenceClassification";
pub(crate) const ENCODER: &str = "EncoderModel";
const UNSERVED: [&str; 3] = ["ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"];

pub(crate) fn is_saved_as(config: &Config, ending: &str) -> bool {
    config.or("architectures", Vec::<String>::new()).iter().any(|class| class.ends_with(ending))
}

/// A class in `architectures` that is none of transformers' encoders without a classifier.
pub(crate) fn own_class(config: &Config) -> Option<String> {
    const FAMILIES: [&str; 6] = ["Bert", "Camembert", "DistilBert", "MPNet", "Roberta", "XLMRoberta"];
    const ENDINGS: [&str; 6] =
        ["Model", "ForMaskedLM", "ForPreTraining", "ForNextSentencePrediction", "LMHeadModel", "ForCausalLM"];
    let is_known =
        |class: &str| FAMILIES.iter().filter_map(|it| class.strip_prefix(it)).any(|ending| ENDINGS.contains(&ending));
    config.or("architectures", Vec::<String>::new()).into_iter().find(|class| !is_known(class))
}

/// How many labels the config names or counts, if it does.
pub(crate) fn labels(config: &Config) -> Option<usize> {
    let named = config.optional::<Map<String, Value>>("id2label").map(|names| names.len()).filter(|&count| count > 0);
    named.or_else(|| config.has("num_labels").then(|| config.size("num_labels", 2)))
}

/// A sequence classifier reads the first token through a `hidden` layer. Any other model keeps its mean pooling.
pub(super) fn with_head(
    config: &Config,
    mut spec: ModelSpec,
    (hidden, activation, last): (&str, Activation, &str),
) -> ModelSpec {
    if UNSERVED.iter().any(|ending| is_saved_as(config, ending)) {
        config.unsupported(
            "architectures",
            "It serves encoders that classify or embed a whole text. To embed with this one, save it without its head: \
             `AutoModel.from_pretrained(model).save_pretrained(folder)`.",
        );
    }
    if is_saved_as(config, CLASSIFIER) {
        let width = spec.width();
        let stages = vec![
            Stage::Dense(Linear::new(hidden, width, width, true), activation),
            Stage::Dense(Linear::new(last, labels(config).unwrap_or(2), width, true), Activation::Identity),
        ];
        spec.network.head = Head::Labels(Readout { poolings: vec![Pooling::First], stages });
    }
    spec
}
