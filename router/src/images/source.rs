//! An image as a client names it, and its place in a text.

use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use penstock_images::{FileLimits, ImageError, ImageFile};

use crate::error::Error;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const AS_DATA: &str = "send the image itself, as in `data:image/png;base64,...`";

/// An image within a text.
#[derive(Clone)]
pub struct ImagePart {
    /// The byte of the text that it comes before.
    pub at: usize,
    pub source: ImageSource,
}

/// Nothing is checked until it is opened, since a model that reads only text passes over a tool's images.
#[derive(Clone)]
pub struct ImageSource {
    /// Where the request has it, for errors.
    pub(super) field: String,
    pub(super) location: Location,
}

#[derive(Clone)]
pub(super) enum Location {
    Url(Arc<String>),
    Base64(Arc<String>),
    Fetched(Arc<Vec<u8>>),
    /// The id of an upload, which only the API's own maker has.
    Upload,
}

/// Returns what follows `scheme` in a URL that has it.
fn after<'a>(url: &'a str, scheme: &str) -> Option<&'a str> {
    let (start, rest) = url.trim_start().split_at_checked(scheme.len())?;
    start.eq_ignore_ascii_case(scheme).then_some(rest)
}

pub(super) fn is_remote(url: &str) -> bool {
    after(url, "http://").or(after(url, "https://")).is_some()
}

/// Finds each image in TGI's form, `![](URL)`, and gives its bytes in the text and its URL. A link that is neither data
/// nor remote is text like any other.
pub(crate) fn markdown_images(text: &str) -> impl Iterator<Item = (Range<usize>, &str)> {
    let mut end = 0;
    let links = std::iter::from_fn(move || {
        let (before, link) = text[end..].split_once("![](")?;
        let ((url, rest), start) = (link.split_once(')')?, end + before.len());
        end = text.len() - rest.len();
        Some((start..end, url))
    });
    links.filter(|(_, url)| after(url, "data:").is_some() || is_remote(url))
}

impl ImageSource {
    pub fn url(field: impl Into<String>, url: String) -> Self {
        Self { field: field.into(), location: Location::Url(url.into()) }
    }

    pub(crate) fn base64(field: String, data: String) -> Self {
        Self { field, location: Location::Base64(data.into()) }
    }

    pub(crate) fn upload(field: String) -> Self {
        Self { field, location: Location::Upload }
    }

    pub(crate) fn refused(&self, reason: impl ToString) -> Error {
        Error::invalid(&self.field, reason.to_string())
    }

    /// It belongs on a thread that may block.
    pub(super) fn open(&self, limits: FileLimits) -> Result<ImageFile, Error> {
        let bytes = match &self.location {
            Location::Fetched(bytes) => Ok(bytes.clone()),
            Location::Base64(data) => decode(data, limits.bytes).map(Arc::new),
            Location::Url(url) => data_of(url).and_then(|data| decode(data, limits.bytes)).map(Arc::new),
            Location::Upload => Err(format!("names an uploaded file, and this server has none; {AS_DATA}")),
        };
        ImageFile::open(bytes.map_err(|reason| self.refused(reason))?, limits).map_err(|error| self.refused(error))
    }
}

fn data_of(url: &str) -> Result<&str, String> {
    match after(url, "data:").map(|rest| rest.split_once(',')) {
        Some(Some((kind, data))) if kind.trim_end().to_ascii_lowercase().ends_with(";base64") => Ok(data),
        Some(_) => Err(format!("is a `data:` URL without `;base64,`; {AS_DATA}")),
        None if is_remote(url) => {
            Err(format!("is a URL, and this server fetches none without --allowed-media-domains; {AS_DATA}"))
        }
        None => Err(format!("is not a `data:` URL, and this server opens no file for a client; {AS_DATA}")),
    }
}

/// Tools wrap base64 into lines, leave out its padding, or write it in the alphabet for URLs.
fn decode(data: &str, most: usize) -> Result<Vec<u8>, String> {
    // Even with line ends, no more than half of the text is not the file's.
    if data.len() / 2 > most.saturating_add(2) {
        return Err(ImageError::TooManyBytes { most }.to_string());
    }
    let standard = |byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    let tidied = || Vec::from_iter(data.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(standard));
    BASE64.decode(data).or_else(|_| BASE64.decode(tidied())).map_err(|error| format!("is not valid base64: {error}"))
}
