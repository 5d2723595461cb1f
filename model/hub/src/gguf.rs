//! Chooses one model among the GGUF files of a repository or a folder, by their names.

use std::path::{Component, Path};

use penstock_gguf::split_files;
use penstock_protocol::LoadError;

/// What is taken if nothing is asked for, as in llama.cpp.
const USUAL: [&str; 2] = ["q4_k_m", "q8_0"];
/// The starts of the types that are refused on loading.
const UNREAD: [&str; 4] = ["iq1", "iq2", "iq3", "tq"];
/// How llama.cpp's converter begins the name of a part that only goes with a model.
const SIDE_PREFIXES: [&str; 5] = ["mtp-", "dflash-", "eagle3-", "dspark-", "ple-"];
/// Whole models have these words in their names too, so they count only beside a file that has none.
const DRAFT_WORDS: [&str; 5] = ["draft", "mtp", "dflash", "eagle3", "dspark"];
const NAMES_SHOWN: usize = 60;

/// The names are relative to the repository or folder. That of a split model is its first file's.
pub(crate) struct Choice {
    pub(crate) file: String,
    pub(crate) others: Vec<String>,
}

pub(crate) fn is_named_gguf(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(".gguf")
}

/// All the files of the model that `name` is a file of.
pub(crate) fn parts(name: &str) -> Vec<String> {
    split_files(Path::new(name)).iter().map(|part| part.to_string_lossy().into_owned()).collect()
}

/// The models among the files of these `names`, in order.
pub(crate) fn models<'a>(names: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let is_inside = |name: &str| Path::new(name).components().all(|it| matches!(it, Component::Normal(_)));
    let files = names.into_iter().filter(|name| is_named_gguf(name) && is_inside(name) && !is_side_file(name));
    let mut models: Vec<String> = files.map(|name| parts(name).swap_remove(0)).collect();
    models.sort();
    models.dedup();
    models
}

pub(crate) fn file_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// A vision tower, an importance matrix or a head for drafts. A model that was made with such a matrix names its type.
fn is_side_file(name: &str) -> bool {
    let stem = stem(file_name(name));
    let is_matrix = stem.contains("imatrix") && !words(&stem).any(is_type);
    stem.contains("mmproj") || is_matrix || SIDE_PREFIXES.iter().any(|prefix| stem.starts_with(prefix))
}

/// The name in lower case, without its extension and its number as a part.
pub(crate) fn stem(name: &str) -> String {
    let cut = if split_files(Path::new(name)).len() > 1 { "-00001-of-00002.gguf" } else { ".gguf" };
    name[..name.len() - cut.len()].to_lowercase()
}

pub(crate) fn words(stem: &str) -> impl Iterator<Item = &str> {
    stem.split(['-', '.', '/'])
}

pub(crate) fn is_type(word: &str) -> bool {
    let number = ["q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"].into_iter().filter_map(|it| word.strip_prefix(it));
    number.into_iter().any(|rest| rest.starts_with(|digit: char| digit.is_ascii_digit()))
}

/// How well `wanted` names the file, if at all: 0 is the best. It must end where a word does, so that `q4_k` is not
/// `q4_k_m`, and start where one does, so that `f16` is not `bf16`.
fn closeness(name: &str, wanted: &str) -> Option<u8> {
    let stem = stem(name);
    let is_named = |part: &String| [&**part, file_name(part)].iter().any(|it| it.to_lowercase() == wanted);
    if is_named_gguf(wanted) {
        return parts(name).iter().any(is_named).then_some(u8::from(name.to_lowercase() != wanted));
    }
    let is_break = |letter: char| "-./".contains(letter);
    let of_match = |(at, _): (usize, &str)| match (&stem[..at], &stem[at + wanted.len()..]) {
        (_, after) if !after.chars().next().is_none_or(is_break) => None,
        ("", "") => Some(0),
        // Unsloth's `UD-Q4_K_M` and a mix such as `bf16_q8_0` are types of their own.
        (before, _) if before.ends_with('_') || words(before).filter(|it| !it.is_empty()).last() == Some("ud") => {
            Some(2)
        }
        (before, _) => before.chars().last().is_none_or(is_break).then_some(1),
    };
    stem.match_indices(wanted).filter_map(of_match).min()
}

/// The `models` that `wanted` names best. A model that is there both whole and split counts once.
fn matching<'a>(models: &[&'a String], wanted: &str) -> Vec<&'a String> {
    let best = models.iter().filter_map(|name| closeness(name, wanted)).min();
    let mut found = Vec::from_iter(models.iter().copied().filter(|it| best.is_some() && closeness(it, wanted) == best));
    let whole = Vec::from_iter(found.iter().filter(|name| parts(name).len() == 1).map(|name| stem(name)));
    found.retain(|name| parts(name).len() == 1 || !whole.contains(&stem(name)));
    found
}

/// What is taken if nothing is asked for. It is more than one file if the names are those of several models.
fn usual<'a>(models: &[&'a String]) -> Vec<&'a String> {
    if let Some(found) = USUAL.iter().map(|it| matching(models, it)).find(|found| !found.is_empty()) {
        return found;
    }
    let untyped = |name: &str| {
        let stem = stem(file_name(name));
        words(&stem).filter(|&word| !is_type(word) && word != "ud").collect::<String>()
    };
    if models.iter().any(|name| untyped(name) != untyped(models[0])) {
        return models.to_vec();
    }
    let is_unread = |name: &str| words(&stem(name)).any(|word| UNREAD.iter().any(|it| word.starts_with(it)));
    Vec::from_iter(models.iter().copied().min_by_key(|name| is_unread(name)))
}

pub(crate) fn list(names: &[impl AsRef<str>]) -> String {
    let shown: Vec<_> = names.iter().take(NAMES_SHOWN).map(|name| name.as_ref().escape_debug().to_string()).collect();
    let more = names.len() - shown.len();
    shown.join(", ") + &if more > 0 { format!(", and {more} more") } else { String::new() }
}

/// Takes the one of the `models` in `place` that is `wanted`, by its type or its name and in any case.
pub(crate) fn choose(place: &str, models: &[String], wanted: Option<&str>) -> Result<Choice, LoadError> {
    let is_draft = |name: &str| words(&stem(name)).any(|word| DRAFT_WORDS.contains(&word));
    let lowered = wanted.map(str::to_lowercase);
    let takes_drafts = models.iter().all(|name| is_draft(name))
        || lowered.as_deref().is_some_and(|it| is_named_gguf(it) || words(it).any(|word| DRAFT_WORDS.contains(&word)));
    let candidates = Vec::from_iter(models.iter().filter(|name| takes_drafts || !is_draft(name)));
    let found = lowered.map_or_else(|| usual(&candidates), |wanted| matching(&candidates, &wanted));
    let for_it = wanted.map_or(String::new(), |wanted| format!(" for {wanted:?}"));
    let name_one = |name: &str| format!("Name one by its type or its file, as in `{place}:{}`.", name.escape_debug());
    match (&found[..], models) {
        (&[file], _) => {
            Ok(Choice { file: file.clone(), others: models.iter().filter(|&it| it != file).cloned().collect() })
        }
        ([], []) => Err(LoadError::new(
            format!("{place} has no GGUF model{for_it}, nor any other"),
            format!("Name a repository or a folder of GGUF files, or give {place} alone to serve its own weights."),
        )),
        ([], [first, ..]) => {
            Err(LoadError::new(format!("{place} has no GGUF model{for_it}. It has {}", list(models)), name_one(first)))
        }
        ([first, ..], _) => {
            Err(LoadError::new(format!("{place} has several GGUF models{for_it}: {}", list(&found)), name_one(first)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &str, wanted: &str) -> String {
        let names = Vec::from_iter(names.split_whitespace().map(|name| format!("{name}.gguf")));
        let choice = choose("a/b", &models(&names), Some(wanted).filter(|it| !it.is_empty()));
        choice.map_or_else(|error| error.cause, |choice| choice.file.replace(".gguf", ""))
    }

    #[test]
    fn a_type_or_a_name_picks_one_model() {
        let names = "m-BF16 m-F16 m-IQ4_XS m-Q4_0 m-Q4_0_4_4 m-Q4_K_M m-Q4_K_S m-UD-Q4_K_M m-UD-Q4_K_XL m-bf16_q8_0 \
                     Q8_0/m-Q8_0-00002-of-00002 Q8_0/m-Q8_0-00001-of-00002 m.Q5_K_M m_q6_k-it Q2_K/model mmproj-F32 \
                     m-q3_k_m m-q3_k_m-00001-of-00002 mtp-m-Q5_0 MTP/m-Q4_K_S-MTP imatrix_m ../m-Q4_1";
        for (wanted, expected) in [
            ("", "m-Q4_K_M"),
            ("q4_k_m", "m-Q4_K_M"),
            ("UD-Q4_K_M", "m-UD-Q4_K_M"),
            ("Q4_K_XL", "m-UD-Q4_K_XL"),
            ("F16", "m-F16"),
            ("Q4_0", "m-Q4_0"),
            ("Q4_K_S", "m-Q4_K_S"),
            ("Q4_K_S-MTP", "MTP/m-Q4_K_S-MTP"),
            ("Q5_K_M", "m.Q5_K_M"),
            ("Q6_K", "m_q6_k-it"),
            ("Q2_K", "Q2_K/model"),
            ("Q3_K_M", "m-q3_k_m"),
            ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002"),
            ("m-q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002"),
            ("Q2_K/model.gguf", "Q2_K/model"),
            ("m-IQ4_XS", "m-IQ4_XS"),
        ] {
            assert_eq!(chosen(names, wanted), expected, "{wanted}");
        }
        for absent in ["Q4_K", "Q4", "F32", "Q5_0", "Q4_1", "mmproj-F32.gguf", "imatrix_m"] {
            assert!(chosen(names, absent).contains("has no GGUF model for"), "{absent}");
        }
    }

    #[test]
    fn without_a_choice_the_usual_type_is_taken_but_never_one_of_several_models() {
        assert_eq!(chosen("m-F16 m-Q8_0 m-draft-Q4_K_M mmproj-Q4_K_M", ""), "m-Q8_0");
        assert_eq!(chosen("m-IQ2_M m-Q5_K_M m-UD-Q6_K_XL", ""), "m-Q5_K_M");
        assert_eq!(chosen("m-DRAFT-Q4_0-imatrix imatrix", ""), "m-DRAFT-Q4_0-imatrix");
        assert_eq!(chosen("a-Q4_K_M b-Q4_K_M b-F16", ""), "a/b has several GGUF models: a-Q4_K_M.gguf, b-Q4_K_M.gguf");
        assert_eq!(chosen("a b", ""), "a/b has several GGUF models: a.gguf, b.gguf");
    }
}
