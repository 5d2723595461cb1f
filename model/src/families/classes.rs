//! What the class in `architectures` says of a model's head.

use crate::config::Config;

/// How the names of transformers' classes end.
pub(crate) const CLASSIFIER: &str = "ForSequenceClassification";
pub(crate) const ENCODER: &str = "EncoderModel";
pub(crate) const CAUSAL_LM: &str = "ForCausalLM";
pub(crate) const GENERATOR: &str = "ForConditionalGeneration";
const GENERATORS: [&str; 6] = [CAUSAL_LM, GENERATOR, "LMHeadModel", "MTModel", "DoubleHeadsModel", "ForSeq2SeqLM"];

/// Each pair has a word in the name of a class whose head is not served, and what that head is for. The first match
/// counts.
const UNSERVED: [(&str, &str); 9] = [
    ("TokenClassif", "token classification"),
    ("QuestionAnswering", "extractive question answering"),
    ("MultipleChoice", "multiple choice"),
    ("NextSentencePrediction", "next sentence prediction"),
    ("Reward", "rewards of its own making"),
    ("ValueHead", "values of its own making"),
    ("ForScore", "scores of its own making"),
    ("Classif", "a classification of its own making"),
    ("Regress", "a regression of its own making"),
];

pub(crate) fn all(config: &Config) -> Vec<String> {
    config.or("architectures", Vec::new())
}

/// The first class counts, as in transformers' pipeline: BART's early configs list every class that could load it.
pub(crate) fn saved(config: &Config) -> Option<String> {
    all(config).into_iter().next()
}

pub(crate) fn is_saved_as(config: &Config, ending: &str) -> bool {
    saved(config).is_some_and(|class| class.ends_with(ending))
}

pub(crate) fn generates(class: &str) -> bool {
    GENERATORS.iter().any(|ending| class.ends_with(ending))
}

/// What the class's head is for, if nothing here computes it.
pub(crate) fn unserved_head(class: &str) -> Option<&'static str> {
    let is_served = class.ends_with(CLASSIFIER) || generates(class);
    UNSERVED.iter().find(|(word, _)| !is_served && class.contains(word)).map(|(_, purpose)| *purpose)
}

/// Whether it is one of the classes that transformers has for `model_type`, without a head or with a language model's.
pub(crate) fn is_stock(class: &str, model_type: &str) -> bool {
    const OTHERS: [&str; 5] = ["Model", "TextModel", "WithLMHeadModel", "ForMaskedLM", "ForPreTraining"];
    let family = model_type.trim_end_matches("_text").replace(['_', '-'], "");
    let stems = OTHERS.iter().chain(&GENERATORS).filter_map(|ending| class.strip_suffix(ending));
    // RoBERTa's kin are often saved under each other's names.
    let kin = ["Bert", "Camembert", "Roberta", "XLMRoberta"];
    stems.into_iter().any(|stem| stem.eq_ignore_ascii_case(&family) || kin.contains(&stem))
}
