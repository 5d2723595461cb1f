//! How each byte-level tokenizer splits a text into words. GGUF keeps only a name for that, in `tokenizer.ggml.pre`.
//!
//! The steps are those of the original tokenizers, which llama.cpp only approximates.

use penstock_gguf::{Metadata, Strings};
use penstock_protocol::LoadError;
use serde_json::{Value, json};

use self::Step::{Bytes, Digits, Gpt2Bytes, Numbers, Punctuation, Split};
use super::keys::{self, PRE};
use crate::load::pipeline::{QWEN2_WORDS, QWEN3_5_WORDS, normalizers};

#[derive(Clone, Copy)]
enum Step {
    /// Each match of the pattern is a word, and so is what lies between two.
    Split(&'static str),
    /// Each digit is a word.
    Digits,
    Numbers,
    Punctuation,
    /// Writes each byte as a letter.
    Bytes,
    /// Splits by GPT-2's pattern, and then does the same.
    Gpt2Bytes,
}

pub(super) struct Splitting {
    names: &'static str,
    steps: &'static [Step],
    is_nfc: bool,
    pub(super) ignore_merges: bool,
    /// Whether a text starts with BOS, for a file that does not say.
    pub(super) adds_bos: bool,
}

const fn named(names: &'static str, steps: &'static [Step]) -> Splitting {
    Splitting { names, steps, is_nfc: false, ignore_merges: false, adds_bos: false }
}

/// A pattern whose words may begin with capitals but have none further on, as OpenAI's o200k and Mistral's Tekken do.
macro_rules! cased_words {
    (first: $first:literal, letters: $only:literal, suffix: $suffix:literal, numbers: $numbers:literal, after: $after:literal) => {
        concat!(
            $first,
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}",
            $only,
            r"]*[\p{Ll}\p{Lm}\p{Lo}\p{M}",
            $only,
            "]+",
            $suffix,
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}",
            $only,
            r"]+[\p{Ll}\p{Lm}\p{Lo}\p{M}",
            $only,
            "]*",
            $suffix,
            "|",
            $numbers,
            r"| ?[^\s\p{L}\p{N}]+",
            $after,
            r"*|\s*[\r\n]+|\s+(?!\S)|\s+",
        )
    };
}

const O200K: &str = cased_words!(
    first: "", letters: "", suffix: "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", numbers: r"\p{N}{1,3}", after: r"[\r\n/]"
);
const KIMI: &str = cased_words!(
    first: r"\p{Han}+|", letters: r"&&[^\p{Han}]", suffix: "(?i:'s|'t|'re|'ve|'m|'ll|'d)?", numbers: r"\p{N}{1,3}",
    after: r"[\r\n]"
);
const TEKKEN: &str = cased_words!(first: "", letters: "", suffix: "", numbers: r"\p{N}", after: r"[\r\n/]");
const TEKKEN_THOUSANDS: &str = cased_words!(
    first: "", letters: "", suffix: "", numbers: r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}", after: r"[\r\n/]"
);
const CL100K: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const BLOOM: &str = r" ?[^\s()|.,!?…。，、।۔،]+";
const DEEPSEEK_V3: &[Step] = &[
    Split(r"\p{N}{1,3}"),
    Split(r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+"),
    Split(r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"),
    Bytes,
];
const DEEPSEEK_ASIAN: Step = Split(r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+");
const DEEPSEEK_CODER: &[Step] =
    &[Split(r"[\r\n]"), Split(r"\s?\p{L}+"), Split(r"\s?\p{P}+"), DEEPSEEK_ASIAN, Digits, Bytes];
const DEEPSEEK_LLM: &[Step] = &[
    Split(r"[\r\n]"),
    // The original lists the letters that have a case, but for these.
    Split(concat!(
        r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}",
        r"\x{10570}-\x{105bc}\x{16e40}-\x{1dfff}]]+"
    )),
    Split(r"\s?[!-/:-~！-／：-～‘-‟\x{3000}-。]+"),
    Split(r"\s+$"),
    DEEPSEEK_ASIAN,
    Digits,
    Bytes,
];

const ALL: &[Splitting] = &[
    // Transformers gives SmolLM GPT-2's class, which does not split digits as its tokenizer.json would.
    named("gpt-2 phi-2 roberta-bpe smollm granite-docling mellum trillion a.x-4.0", &[Gpt2Bytes]),
    Splitting { is_nfc: true, ..named("olmo mpt", &[Gpt2Bytes]) },
    named("starcoder refact codeshell mellum2", &[Digits, Gpt2Bytes]),
    Splitting { is_nfc: true, ..named("command-r", &[Digits, Gpt2Bytes]) },
    named("falcon", &[Punctuation, Gpt2Bytes, Numbers, Split("[0-9][0-9][0-9]")]),
    named("falcon3", &[Punctuation, Gpt2Bytes, Digits]),
    named("bloom poro-chat gpt3-finnish", &[Split(BLOOM), Bytes]),
    named("viking", &[Split(BLOOM), Digits, Bytes]),
    named("dbrx", &[Split(CL100K), Bytes]),
    Splitting { ignore_merges: true, ..named("smaug-bpe glm4 glm5 chatglm-bpe", &[Split(CL100K), Bytes]) },
    Splitting {
        ignore_merges: true,
        adds_bos: true,
        ..named("llama-bpe llama3 llama-v3 lfm2 midm-2.0", &[Split(CL100K), Bytes])
    },
    Splitting { is_nfc: true, ..named("qwen2 deepseek-r1-qwen f2llmv2", &[Split(QWEN2_WORDS), Bytes]) },
    Splitting { is_nfc: true, ..named("qwen35", &[Split(QWEN3_5_WORDS), Bytes]) },
    Splitting { ignore_merges: true, adds_bos: true, ..named("tekken pixtral", &[Split(TEKKEN), Bytes]) },
    Splitting { ignore_merges: true, adds_bos: true, ..named("tekken-num3", &[Split(TEKKEN_THOUSANDS), Bytes]) },
    Splitting { ignore_merges: true, ..named("gpt-4o", &[Split(O200K), Bytes]) },
    Splitting { ignore_merges: true, adds_bos: true, ..named("llama4", &[Split(O200K), Bytes]) },
    Splitting { is_nfc: true, ..named("minimax-m2", &[Split(O200K), Bytes]) },
    named("kanana2 gigachat", &[Split(O200K), Bytes]),
    named("tiny_aya cohere2moe", &[Split(r"\d{1,3}(?=(?:\d{3})*\b)"), Split(O200K), Bytes]),
    Splitting { ignore_merges: true, ..named("kimi-k2", &[Split(KIMI), Bytes]) },
    named("deepseek-v3 joyai-llm", DEEPSEEK_V3),
    named("deepseek-llm", DEEPSEEK_LLM),
    named("deepseek-coder", DEEPSEEK_CODER),
];

impl Splitting {
    pub(super) fn of(metadata: &Metadata) -> Result<&'static Self, LoadError> {
        let name = match (metadata.get(PRE)?, keys::architecture(metadata)?) {
            // Transformers gives this one GPT-2's class too.
            (None | Some("default" | "starcoder"), "starcoder2") => "gpt-2",
            (None | Some("default"), architecture) => implied_name(metadata, architecture)?,
            (Some(name), _) => name,
        };
        ALL.iter().find(|it| it.names.split(' ').any(|known| known == name)).ok_or_else(|| {
            LoadError::new(
                format!("{}, which is no pre-tokenizer that Penstock implements", metadata.quote(PRE)),
                format!("Serve the original model, which has its tokenizer.json. Penstock has {}.", Self::names()),
            )
        })
    }

    pub(super) fn names() -> String {
        ALL.iter().flat_map(|it| it.names.split(' ')).collect::<Vec<_>>().join(", ")
    }

    /// A tokenizer.json without its model.
    pub(super) fn steps(&self, metadata: &Metadata) -> Result<Value, LoadError> {
        let mut cleaning = Vec::new();
        for (key, step) in [("nfc", "NFC"), ("strip_accents", "StripAccents"), ("lowercase", "Lowercase")] {
            let is_on = metadata.get(&format!("tokenizer.ggml.normalizer.{key}"))?;
            cleaning.extend(is_on.unwrap_or(self.is_nfc && key == "nfc").then(|| json!({"type": step})));
        }
        let prefix = metadata.get(keys::ADD_SPACE_PREFIX)? == Some(true);
        let bytes = |prefix: bool, splits: bool| json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": true, "use_regex": splits});
        let step = |step: &Step| match step {
            Split(words) => {
                json!({"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false})
            }
            Digits | Numbers => json!({"type": "Digits", "individual_digits": matches!(step, Digits)}),
            Punctuation => json!({"type": "Punctuation", "behavior": "Contiguous"}),
            Bytes => bytes(false, false),
            // After another step, the space would go before every word.
            Gpt2Bytes => bytes(prefix && self.steps.len() == 1, true),
        };
        Ok(json!({
            "normalizer": normalizers(None, cleaning),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": self.steps.iter().map(step).collect::<Vec<_>>()},
            "decoder": bytes(false, false),
        }))
    }
}

/// Older files name no pre-tokenizer. A guess would give other ids without a word, so it must follow from the rest.
fn implied_name(metadata: &Metadata, architecture: &str) -> Result<&'static str, LoadError> {
    Ok(match architecture {
        "gpt2" | "gptj" | "phi2" | "bert" => "gpt-2",
        "gptneox" => "mpt",
        "starcoder" => "starcoder",
        "falcon" => "falcon",
        "bloom" => "bloom",
        "qwen2" | "qwen2moe" | "qwen3" | "qwen3moe" => "qwen2",
        _ if keys::has_token(metadata, "<|begin_of_text|>")? => "llama-bpe",
        // Where nothing merges, every way of splitting gives the same.
        _ if metadata.get(keys::MERGES)?.is_none_or(Strings::is_empty) => "gpt-2",
        _ => return Err(metadata.invalid(PRE, "so nothing says how its tokenizer splits a text into words")),
    })
}
