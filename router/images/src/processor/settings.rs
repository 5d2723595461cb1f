//! A processor's saved settings, with errors that name the file and the field.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use fast_image_resize::FilterType;
use penstock_files::read_json_if_there;
use penstock_protocol::{LoadError, Normalization};
use serde_json::{Map, Value};

type Object = Map<String, Value>;

const IMAGE_FILE: &str = "preprocessor_config.json";
const PROCESSOR_FILE: &str = "processor_config.json";
const OVERRIDES: &str = "--mm-processor-kwargs";
const SAVE_AGAIN: &str =
    "Save the processor beside the model: `AutoProcessor.from_pretrained(base).save_pretrained(folder)`.";
/// No side, patch or count of tokens is larger.
const LARGEST_COUNT: usize = 1 << 14;
const MOST_PIXELS: usize = LARGEST_COUNT * LARGEST_COUNT;

/// The mean and the standard deviation of each channel.
type Moments = [[f32; 3]; 2];
pub(super) const HALVES: Moments = [[0.5; 3]; 2];
pub(super) const CLIP: Moments = [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.2613026, 0.2757771]];
const UNCHANGED: Moments = [[0.0; 3], [1.0; 3]];

/// The settings of a processor, and of the image processor within it.
pub struct SavedProcessor {
    outer: Object,
    image: Object,
    image_file: &'static str,
}

impl SavedProcessor {
    /// Settings that were not read from a processor's files, such as those that a GGUF file implies. One object has both
    /// the processor's and the image processor's.
    pub fn implied(settings: Object, origin: &'static str) -> Self {
        Self { outer: settings.clone(), image: settings, image_file: origin }
    }

    pub fn is_in(folder: &Path) -> bool {
        [IMAGE_FILE, PROCESSOR_FILE].iter().any(|file| folder.join(file).exists())
    }

    /// Transformers 5 saves both in one file, and transformers 4 each in its own.
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        let mut outer: Object = read_json_if_there(&folder.join(PROCESSOR_FILE))?.unwrap_or_default();
        if let Some(Value::Object(image)) = outer.remove("image_processor") {
            return Ok(Self { outer, image, image_file: PROCESSOR_FILE });
        }
        let absent = || LoadError::new(format!("the model has a vision tower, and no {IMAGE_FILE}"), SAVE_AGAIN);
        let image = read_json_if_there(&folder.join(IMAGE_FILE))?.ok_or_else(absent)?;
        Ok(Self { outer, image, image_file: IMAGE_FILE })
    }
}

/// A name may be a path such as `size.longest_edge`.
pub(super) struct Settings<'a> {
    config: &'a Object,
    saved: &'a SavedProcessor,
    overrides: &'a Object,
    named_token: &'a dyn Fn(&str) -> Option<String>,
    /// The overrides that nothing has asked for yet.
    unread: RefCell<BTreeSet<&'a str>>,
    warnings: RefCell<Vec<String>>,
}

/// A setting's value, and where it is from.
type Found<'a> = Option<(&'a Value, &'static str)>;

fn find<'a>(fields: &'a Object, name: &str, origin: &'static str) -> Found<'a> {
    let mut path = name.split('.');
    let value = path.next().and_then(|first| path.try_fold(fields.get(first)?, |value, key| value.get(key)));
    value.filter(|value| !value.is_null()).map(|value| (value, origin))
}

fn fault(name: &str, (value, origin): (&Value, &str), rule: impl Display) -> LoadError {
    let cause = format!("in {origin}, `{name}` must be {rule}. Given: {:.80}", value.to_string());
    LoadError::new(cause, if origin == OVERRIDES { "Correct the flag." } else { SAVE_AGAIN })
}

fn typed<T>(name: &str, found: Found, rule: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<T>, LoadError> {
    found.map(|found| read(found.0).ok_or_else(|| fault(name, found, rule))).transpose()
}

fn whole(name: &str, found: Found, most: usize) -> Result<Option<usize>, LoadError> {
    let read = |value: &Value| value.as_f64().filter(|it| it.fract() == 0.0 && (1.0..=most as f64).contains(it));
    Ok(typed(name, found, &format!("a whole number from 1 to {most}"), read)?.map(|count| count as usize))
}

impl<'a> Settings<'a> {
    pub(super) fn new(
        config: &'a Object,
        saved: &'a SavedProcessor,
        overrides: &'a Object,
        named_token: &'a dyn Fn(&str) -> Option<String>,
    ) -> Self {
        let unread = RefCell::new(overrides.keys().map(String::as_str).collect());
        Self { config, saved, overrides, named_token, unread, warnings: RefCell::default() }
    }

    pub(super) fn into_warnings(self) -> Vec<String> {
        let unread = |name| format!("`{name}` in {OVERRIDES} is not one of this processor's settings, and is not used");
        self.warnings.into_inner().into_iter().chain(self.unread.into_inner().into_iter().map(unread)).collect()
    }

    fn overridden(&self, name: &str) -> Found<'a> {
        self.unread.borrow_mut().remove(name.split('.').next().unwrap_or(name));
        find(self.overrides, name, OVERRIDES)
    }

    fn saved(&self, name: &str) -> Found<'a> {
        find(&self.saved.image, name, self.saved.image_file)
    }

    fn get(&self, name: &str) -> Found<'a> {
        self.overridden(name).or_else(|| self.saved(name))
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> Result<bool, LoadError> {
        Ok(typed(name, self.get(name), "true or false", Value::as_bool)?.unwrap_or(default))
    }

    /// Refuses a flag that does not have its `usual` value.
    pub(super) fn require(&self, name: &str, usual: bool) -> Result<(), LoadError> {
        let Some(found) = self.get(name).filter(|(value, _)| **value != usual) else { return Ok(()) };
        let remedy = format!("Change it there, or give {OVERRIDES} '{{\"{name}\": {usual}}}'.");
        Err(LoadError { remedy, ..fault(name, found, usual) })
    }

    pub(super) fn count(&self, name: &str, default: usize) -> Result<usize, LoadError> {
        Ok(whole(name, self.get(name), LARGEST_COUNT)?.unwrap_or(default))
    }

    /// A number of pixels, which has several `names`. The first that is set counts.
    pub(super) fn area(&self, names: &[&str], default: usize) -> Result<usize, LoadError> {
        let overridden: Vec<_> = names.iter().map(|&name| (name, self.overridden(name))).collect();
        let mut all = overridden.into_iter().chain(names.iter().map(|&name| (name, self.saved(name))));
        let (name, found) = all.find(|(_, found)| found.is_some()).unwrap_or_default();
        Ok(whole(name, found, MOST_PIXELS)?.unwrap_or(default))
    }

    /// A setting of the processor itself, and not of its image processor.
    pub(super) fn outer_count(&self, name: &str, default: usize) -> Result<usize, LoadError> {
        Ok(whole(name, find(&self.saved.outer, name, PROCESSOR_FILE), LARGEST_COUNT)?.unwrap_or(default))
    }

    pub(super) fn outer_token(&self, name: &str, default: &str) -> String {
        self.saved.outer.get(name).and_then(Value::as_str).unwrap_or(default).into()
    }

    /// A flag that transformers' processor turns off, whatever was saved, unless its caller sets it.
    pub(super) fn callers_flag(&self, name: &str) -> Result<bool, LoadError> {
        let given = typed(name, self.overridden(name), "true or false", Value::as_bool)?;
        if let Some((Value::Bool(true), file)) = self.saved(name).filter(|_| given.is_none()) {
            self.warnings.borrow_mut().push(format!(
                "{file} sets `{name}`, which transformers' processor leaves off unless it is called with it; to turn \
                 it on, give {OVERRIDES} '{{\"{name}\": true}}'"
            ));
        }
        Ok(given.unwrap_or(false))
    }

    pub(super) fn callers_count(&self, name: &str, default: usize) -> Result<usize, LoadError> {
        Ok(whole(name, self.overridden(name), LARGEST_COUNT)?.unwrap_or(default))
    }

    pub(super) fn callers_number(&self, name: &str, default: f64) -> Result<f64, LoadError> {
        Ok(typed(name, self.overridden(name), "a number", Value::as_f64)?.unwrap_or(default))
    }

    /// The filter that `resample` names by Pillow's number for it.
    pub(super) fn filter(&self, default: FilterType) -> Result<FilterType, LoadError> {
        let read = |value: &Value| match value.as_u64()? {
            1 => Some(FilterType::Lanczos3),
            2 => Some(FilterType::Bilinear),
            3 => Some(FilterType::CatmullRom),
            _ => None,
        };
        let rule = "1 (Lanczos), 2 (bilinear) or 3 (bicubic)";
        Ok(typed("resample", self.get("resample"), rule, read)?.unwrap_or(default))
    }

    /// Without `usual` moments, a family does not normalize unless its settings say so.
    pub(super) fn normalization(&self, usual: Option<Moments>) -> Result<Normalization, LoadError> {
        let positive = |value: &Value| value.as_f64().map(|it| it as f32).filter(|it| it.is_normal() && *it > 0.0);
        let channels = |name, rule, read: &dyn Fn(&Value) -> Option<f32>| {
            let all = |value: &Value| match value.as_array().map(Vec::as_slice) {
                Some([red, green, blue]) => Some([read(red)?, read(green)?, read(blue)?]),
                _ => read(value).map(|one| [one; 3]),
            };
            typed(name, self.get(name), rule, all)
        };
        let [mean, std] = usual.unwrap_or(UNCHANGED);
        let mean = channels("image_mean", "three numbers", &|value| Some(value.as_f64()? as f32))?.unwrap_or(mean);
        let std = channels("image_std", "three positive numbers", &positive)?.unwrap_or(std);
        let [mean, std] = if self.flag("do_normalize", usual.is_some())? { [mean, std] } else { UNCHANGED };
        let factor = typed("rescale_factor", self.get("rescale_factor"), "a positive number", positive)?;
        let rescale = if self.flag("do_rescale", true)? { factor.unwrap_or(1.0 / 255.0) } else { 1.0 };
        Ok(Normalization { rescale, mean, std })
    }

    pub(super) fn token(&self, name: &str, default: &str) -> String {
        (self.named_token)(name).unwrap_or_else(|| default.into())
    }

    /// A field of the model's config, if it is there.
    pub(super) fn of_model(&self, name: &str) -> Option<usize> {
        whole(name, find(self.config, name, "config.json"), LARGEST_COUNT).ok().flatten()
    }

    /// Refuses a processor whose tiles the tower could not take, or would give another number of rows for.
    pub(super) fn agree(&self, name: &str, own: usize, model: Option<usize>) -> Result<usize, LoadError> {
        match model.filter(|&model| model != own) {
            None => Ok(own),
            Some(model) => {
                let cause = format!("the processor's `{name}` is {own}, and config.json's vision tower needs {model}");
                Err(LoadError::new(cause, SAVE_AGAIN))
            }
        }
    }

    /// A count of the image processor that must equal the field `in_config` of the model's config.
    pub(super) fn shared_count(&self, name: &str, default: usize, in_config: &str) -> Result<usize, LoadError> {
        self.agree(name, self.count(name, default)?, self.of_model(in_config))
    }
}
