//! The steps that an input's images take beside validation: they are fetched before it, and decoded after it.

use std::mem::take;

use crate::budget::Held;
use crate::error::Error;
use crate::images::{ImagePart, ImageSource};
use crate::service::validation::Validated;
use crate::service::{Input, Service};

impl Service {
    pub fn reads_images(&self) -> bool {
        self.validator.images.is_ok()
    }

    /// The input for a `text` that may have images in TGI's form, `![](URL)`. To a model that reads no images, or with
    /// another kind of link, that is text like any other.
    pub fn with_markdown_images(&self, text: &str, field: &str) -> Input {
        if !self.reads_images() {
            return Input::Text(text.into());
        }
        let (mut plain, mut images, mut rest) = (String::new(), Vec::new(), text);
        while let Some((before, (url, after))) =
            rest.split_once("![](").and_then(|(before, link)| Some((before, link.split_once(')')?)))
        {
            plain += before;
            if ImageSource::is_data(url) || ImageSource::is_remote(url) {
                images.push(ImagePart { at: plain.len(), source: ImageSource::url(field, url.into()) });
            } else {
                plain.extend(["![](", url, ")"]);
            }
            rest = after;
        }
        let text = plain + rest;
        if images.is_empty() { Input::Text(text) } else { Input::Illustrated { text, images } }
    }

    /// Returns the memory of what was fetched.
    pub(super) async fn fetch_images(&self, inputs: &mut [Input], field: &str) -> Result<Held, Error> {
        let mut held = self.account().hold(0)?;
        if let Ok(reader) = &self.validator.images {
            for sources in inputs.iter_mut().map(Input::images_mut) {
                reader.check_count(field, sources.len())?;
                reader.fetch(sources, &mut held).await?;
            }
        }
        Ok(held)
    }

    pub(super) async fn decode_images(&self, validated: &mut Validated) -> Result<(), Error> {
        let Validated { request, images, pixels, .. } = validated;
        if let Some(reader) = self.validator.images.as_ref().ok().filter(|_| !images.is_empty()) {
            let (tiles, held) = reader.decode(take(images), request.cache_salt.as_deref(), &self.account()).await?;
            (request.images, *pixels) = (tiles, Some(held));
        }
        Ok(())
    }
}
