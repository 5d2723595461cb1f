//! The flags for a model that reads images.

use std::num::NonZeroUsize;

use clap::{ArgAction, Args};
use penstock_images::FileLimits;
use penstock_router::images::{FetchLimits, ImageLimits, MediaHost};
use serde_json::{Map, Value};

use super::seconds::Seconds;

#[derive(Args)]
pub struct ImageFlags {
    /// The most images in one prompt. With 0 the model reads only text.
    #[arg(long, env, default_value = "100")]
    pub max_images: usize,
    /// The largest image file.
    #[arg(long, env, value_name = "BYTES", default_value = "67108864")]
    max_image_bytes: NonZeroUsize,
    /// The most pixels that an image may have before it is resized.
    #[arg(long, env, value_name = "PIXELS", default_value = "120000000")]
    max_image_pixels: NonZeroUsize,
    /// The memory for recent images, which a chat's next turn then need not decode and resize again.
    #[arg(long, env, value_name = "BYTES", default_value = "134217728")]
    image_cache_bytes: usize,
    /// Settings of the image processor in place of the saved ones, as JSON such as '{"max_pixels": 1003520}'.
    #[arg(long, env, value_name = "JSON", default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    pub mm_processor_kwargs: Map<String, Value>,
    /// The hosts that images may be fetched from, each with a port if only that one is meant [default: none].
    #[arg(long, env, value_name = "HOST", num_args = 1.., value_delimiter = ',', action = ArgAction::Append)]
    allowed_media_domains: Vec<MediaHost>,
    /// How long fetching a request's images may take. 0 is no limit.
    #[arg(long, env, value_name = "SECONDS", default_value = "20")]
    media_fetch_timeout: Seconds,
    /// The most bytes that are fetched for one request.
    #[arg(long, env, value_name = "BYTES", default_value = "134217728")]
    max_fetched_bytes: usize,
    /// The most redirects that a fetch follows. Each must lead to one of those hosts too.
    #[arg(long, env, default_value = "3")]
    max_media_redirects: usize,
}

impl ImageFlags {
    pub fn limits(&self) -> ImageLimits {
        ImageLimits {
            count: self.max_images,
            file: FileLimits { bytes: self.max_image_bytes.get(), pixels: self.max_image_pixels.get() },
            cache_bytes: self.image_cache_bytes,
            fetch: FetchLimits {
                hosts: self.allowed_media_domains.clone(),
                time: self.media_fetch_timeout.duration(),
                bytes: self.max_fetched_bytes,
                redirects: self.max_media_redirects,
            },
        }
    }
}
