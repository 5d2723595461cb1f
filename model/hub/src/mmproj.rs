//! Finds the `mmproj` file that has a GGUF model's vision tower, by the files' names.

use std::path::{Path, PathBuf};

use crate::gguf::{file_name, is_named_gguf, is_type, models, stem, words};

/// The best comes first. A GPU has no use for float32, and the CPU multiplies it at half the speed.
const TYPES: [&str; 4] = ["f16", "bf16", "q8_0", "f32"];

/// Where a GGUF model's vision tower is.
#[derive(Clone, Default)]
pub enum Mmproj {
    /// It is not looked for.
    #[default]
    None,
    Beside,
    File(PathBuf),
}

/// The words of a file's name that tell which model it is of.
fn model_words(name: &str) -> Vec<String> {
    let stem = stem(file_name(name));
    let own = words(&stem).filter(|&word| !is_type(word) && !["mmproj", "model", "ud"].contains(&word));
    own.map(str::to_owned).collect()
}

/// The one among the files of these `names` that goes with `model`. It lies in the model's folder or in one above, and
/// has the model's name, unless there is no other model that it could belong to.
pub(crate) fn choose<'a>(names: impl IntoIterator<Item = &'a String> + Clone, model: &str) -> Option<&'a String> {
    // The name of a blob says nothing of what goes with it.
    let own = is_named_gguf(model).then(|| model_words(model))?;
    let is_alone = models(names.clone()).iter().all(|other| model_words(other) == own);
    let folder = |name: &'a str| Path::new(name).parent().filter(|folder| Path::new(model).starts_with(folder));
    let rank = |name: &'a String| {
        let (stem, is_named) = (stem(file_name(name)), model_words(name) == own);
        let kind = TYPES.iter().position(|kind| words(&stem).any(|word| word == *kind)).unwrap_or(TYPES.len());
        let depth = folder(name)?.components().count();
        (stem.contains("mmproj") && (is_named || is_alone)).then_some((!is_named, usize::MAX - depth, kind, name))
    };
    names.into_iter().filter(|name| is_named_gguf(name)).filter_map(rank).min().map(|(.., name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &str) -> String {
        let names = Vec::from_iter(names.split_whitespace().map(|name| format!("{name}.gguf")));
        choose(&names, &names[0]).map_or(String::new(), |name| name.replace(".gguf", ""))
    }

    #[test]
    fn a_tower_goes_with_the_model_that_it_names_or_with_the_only_one() {
        assert_eq!(chosen("m-Q4_K_M m-UD-Q8_0 mmproj-F32 mmproj-BF16 mmproj-F16"), "mmproj-F16");
        assert_eq!(chosen("Q8_0/m-Q8_0-00001-of-00002 mmproj-model-f32 other/mmproj-f16"), "mmproj-model-f32");
        assert_eq!(chosen("a-4b-Q8_0 a-9b-Q8_0 mmproj-a-9b-f16 a-4b.mmproj-Q8_0"), "a-4b.mmproj-Q8_0");
        assert_eq!(chosen("a-Q8_0 b-Q8_0 mmproj-F16 mmproj-b-F16"), "");
    }
}
