//! Transformers' tokenizer classes. Older files hold a vocabulary only, and the class says what is done with it.

use crate::files::{FAIRSEQ_PIECES, LLAMA_PIECES, MERGES, SOURCE_PIECES, T5_PIECES, VOCABULARY, WORD_PIECES};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Gpt2,
    GptNeoX,
    Qwen2,
    Qwen3_5,
    Cohere,
    Roberta,
    Bert,
    Mpnet,
    /// This class follows the settings in its SentencePiece file.
    Generic,
    Llama,
    Gemma,
    T5,
    Pegasus,
    XlmRoberta,
    MBart,
    MBart50,
    Nllb,
    M2m100,
    Marian,
}

/// Each class, its names without `Fast`, and the model types that have it when none is named.
const CLASSES: &[(Class, &[&str], &[&str])] = &[
    (
        Class::Gpt2,
        &["GPT2Tokenizer", "CodeGenTokenizer", "WhisperTokenizer"],
        &["gpt2", "gptj", "opt", "phi", "starcoder2", "whisper"],
    ),
    (Class::GptNeoX, &["GPTNeoXTokenizer"], &["gpt_neox", "olmoe"]),
    (
        Class::Qwen2,
        &["Qwen2Tokenizer"],
        &[
            "qwen2",
            "qwen2_5_vl",
            "qwen2_moe",
            "qwen2_vl",
            "qwen3",
            "qwen3_moe",
            "qwen3_next",
            "qwen3_vl",
            "qwen3_vl_moe",
        ],
    ),
    (Class::Cohere, &["CohereTokenizer"], &["cohere2"]),
    (
        Class::Qwen3_5,
        &["Qwen3_5Tokenizer"],
        &["qwen3_5_text", "qwen4", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text", "qwen4_text"],
    ),
    (Class::Roberta, &["BartTokenizer", "LEDTokenizer", "RobertaTokenizer"], &["bart", "led", "roberta"]),
    (Class::Bert, &["BertTokenizer", "DistilBertTokenizer"], &["bert", "distilbert"]),
    (Class::Mpnet, &["MPNetTokenizer"], &["mpnet"]),
    (
        Class::Generic,
        &["TokenizersBackend", "PreTrainedTokenizer"],
        &[
            "deepseek_v2",
            "deepseek_v3",
            "gpt_oss",
            "idefics3",
            "lfm2",
            "lfm2_moe",
            "lfm3",
            "llama",
            "llama4",
            "llama4_text",
            "longt5",
            "nemotron_h",
            "t5gemma2",
        ],
    ),
    (Class::Llama, &["LlamaTokenizer"], &[]),
    (Class::Gemma, &["GemmaTokenizer"], &["gemma", "gemma2", "gemma3", "gemma3_text", "t5gemma"]),
    (Class::T5, &["T5Tokenizer", "MT5Tokenizer"], &["t5", "mt5"]),
    (Class::Pegasus, &["PegasusTokenizer"], &["pegasus"]),
    (Class::XlmRoberta, &["XLMRobertaTokenizer"], &["xlm-roberta"]),
    (Class::MBart, &["MBartTokenizer"], &["mbart"]),
    (Class::MBart50, &["MBart50Tokenizer"], &[]),
    (Class::Nllb, &["NllbTokenizer"], &[]),
    (Class::M2m100, &["M2M100Tokenizer"], &["m2m_100"]),
    (Class::Marian, &["MarianTokenizer"], &["marian"]),
];

/// The model types for which transformers follows the tokenizer's files, whatever class they name.
const FOLLOW_FILES: &[&str] = &[
    "glm4",
    "glm4_moe",
    "glm4_moe_lite",
    "gpt_bigcode",
    "granite",
    "granitemoe",
    "granitemoehybrid",
    "granitemoeshared",
    "minimax_m2",
    "ministral3",
    "mistral",
    "mistral3",
    "mixtral",
    "olmo2",
    "olmo3",
    "phi3",
    "smolvlm",
    "umt5",
];

/// The model types for which transformers takes Qwen3.5's class, whatever class they name.
const ALWAYS_QWEN3_5: &[&str] = &["qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"];

impl Class {
    pub(crate) fn find(name: Option<&str>, model_type: &str) -> Option<Self> {
        if ALWAYS_QWEN3_5.contains(&model_type) {
            return Some(Self::Qwen3_5);
        }
        let row = match name.map(|name| name.trim_end_matches("Fast")) {
            Some(name) => CLASSES.iter().find(|(_, names, _)| names.contains(&name)),
            None if FOLLOW_FILES.contains(&model_type) => return Some(Self::Generic),
            None => CLASSES.iter().find(|(_, _, model_types)| model_types.contains(&model_type)),
        };
        // Transformers overrules the class that these models name.
        match (row?.0, model_type) {
            (Self::Llama, _) if FOLLOW_FILES.contains(&model_type) => Some(Self::Generic),
            (Self::Gpt2, "qwen2") => Some(Self::Qwen2),
            (class, _) => Some(class),
        }
    }

    /// The class whose own steps transformers puts around the vocabulary of a tokenizer.json.
    pub(crate) fn rebuilding(name: Option<&str>, model_type: &str) -> Option<Self> {
        match (name.map(|name| name.trim_end_matches("Fast")), model_type) {
            _ if FOLLOW_FILES.contains(&model_type) => None,
            (_, "qwen2") => Some(Self::Qwen2),
            (Some("CamembertTokenizer"), _) | (None, "camembert") => Some(Self::XlmRoberta),
            _ => Self::find(name, model_type),
        }
    }

    /// Whether it puts BOS and EOS around a text only if its settings ask for them, as a decoder's class does.
    pub(crate) fn frames_on_request(self) -> bool {
        use Class::*;
        matches!(self, Gpt2 | GptNeoX | Qwen2 | Qwen3_5 | Cohere | Generic | Llama | Gemma)
    }

    pub(crate) fn known_names() -> String {
        CLASSES.iter().map(|(_, names, _)| names.join(", ")).collect::<Vec<_>>().join(", ")
    }

    /// Lists the files that it is built from when there is no tokenizer.json.
    pub(crate) fn files(self) -> &'static [&'static str] {
        match self {
            Self::Gpt2 | Self::GptNeoX | Self::Qwen2 | Self::Qwen3_5 | Self::Cohere | Self::Roberta => {
                &[VOCABULARY, MERGES]
            }
            Self::Bert | Self::Mpnet => &[WORD_PIECES],
            Self::Generic | Self::Llama | Self::Gemma => &[LLAMA_PIECES],
            Self::T5 | Self::Pegasus => &[T5_PIECES],
            Self::XlmRoberta | Self::MBart | Self::MBart50 | Self::Nllb => &[FAIRSEQ_PIECES],
            Self::M2m100 => &[FAIRSEQ_PIECES, VOCABULARY],
            Self::Marian => &[SOURCE_PIECES, VOCABULARY],
        }
    }

    /// The special tokens that it has unless its settings name others, by their names without `_token`.
    pub(crate) fn special_tokens(self) -> Vec<(&'static str, &'static str)> {
        const END: &str = "<|endoftext|>";
        let (bos, eos, unk, pad) = (("bos", "<s>"), ("eos", "</s>"), ("unk", "<unk>"), ("pad", "<pad>"));
        let (sep, mask) = (("sep", "</s>"), ("mask", "<mask>"));
        match self {
            Self::Gpt2 => vec![("bos", END), ("eos", END), ("unk", END)],
            Self::GptNeoX => vec![("bos", END), ("eos", END), ("unk", END), ("pad", "<|padding|>")],
            Self::Qwen2 | Self::Qwen3_5 => vec![("eos", END), ("unk", END), ("pad", END)],
            Self::Cohere => vec![
                ("bos", "<BOS_TOKEN>"),
                ("eos", "<|END_OF_TURN_TOKEN|>"),
                ("unk", "<UNK>"),
                ("pad", "<PAD>"),
                ("cls", "<CLS>"),
                ("sep", "<SEP>"),
                ("mask", "<MASK_TOKEN>"),
            ],
            Self::Bert => {
                vec![("unk", "[UNK]"), ("sep", "[SEP]"), ("pad", "[PAD]"), ("cls", "[CLS]"), ("mask", "[MASK]")]
            }
            Self::Mpnet => vec![bos, eos, ("unk", "[UNK]"), sep, pad, ("cls", "<s>"), mask],
            Self::Generic => Vec::new(),
            Self::Llama => vec![bos, eos, unk],
            Self::Gemma => vec![("bos", "<bos>"), ("eos", "<eos>"), unk, pad, mask],
            Self::T5 | Self::Marian => vec![eos, unk, pad],
            Self::Pegasus => vec![eos, unk, pad, ("mask", "<mask_2>")],
            Self::MBart50 => vec![eos, unk, sep, pad, ("cls", "<s>"), mask],
            Self::M2m100 => vec![bos, eos, unk, sep, pad],
            Self::Roberta | Self::XlmRoberta | Self::MBart | Self::Nllb => {
                vec![bos, eos, unk, sep, pad, ("cls", "<s>"), mask]
            }
        }
    }
}
