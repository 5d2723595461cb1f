//! The steps that an input's images take beside validation: they are fetched before it, and decoded after it.

use std::mem::take;

use crate::budget::Held;
use crate::error::Error;
use crate::images::{ImagePart, ImageSource, markdown_images};
use crate::service::validation::Validated;
use crate::service::{Input, Service};

/// The memory that the tokenizer takes for each of an image's tokens.
const IMAGE_TOKEN_COST: usize = 512;

impl Service {
    pub fn reads_images(&self) -> bool {
        self.validator.images.is_ok()
    }

    /// The input for a `text` that may have images in TGI's form. To a model that reads none, they are text.
    pub fn with_markdown_images(&self, text: &str, field: &str) -> Input {
        let (mut plain, mut images, mut copied) = (String::new(), Vec::new(), 0);
        for (link, url) in self.reads_images().then(|| markdown_images(text)).into_iter().flatten() {
            plain += &text[copied..link.start];
            images.push(ImagePart { at: plain.len(), source: ImageSource::url(field, url.into()) });
            copied = link.end;
        }
        let text = plain + &text[copied..];
        if images.is_empty() { Input::Text(text) } else { Input::Illustrated { text, images } }
    }

    /// The most memory that tokenizing the images of these `inputs` takes.
    pub(super) fn image_tokenizing(&self, inputs: &mut [Input]) -> usize {
        let count: usize = inputs.iter_mut().map(|input| input.images_mut().len()).sum();
        self.validator.images.as_ref().map_or(0, |reader| count * reader.most_tokens * IMAGE_TOKEN_COST)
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
            self.validator.check_tiles(images)?;
            let salt = self.engine.call.cache_salt(request.cache_salt.clone());
            let (tiles, held) = reader.decode(take(images), salt.as_deref(), &self.account()).await?;
            (request.images, *pixels) = (tiles, Some(held));
        }
        Ok(())
    }
}
