//! A model's processor, with the limits on what it is given.

use std::sync::Arc;

use penstock_images::{FileLimits, ImageFile, Layout, Processor, Size};
use penstock_protocol::{LoadError, Token};
use penstock_scheduler::PromptImage;
use penstock_tokenizer::Tokenizer;

use super::cache::{TileCache, Tiles};
use super::fetch::{FetchLimits, Fetcher};
use super::source::ImageSource;
use crate::budget::{Account, Held};
use crate::error::Error;

/// A square of this side is as large as any processor makes use of.
const LARGE_SIDE: usize = 1 << 14;

#[derive(Clone, Debug)]
pub struct ImageLimits {
    /// The most images in one prompt.
    pub count: usize,
    pub file: FileLimits,
    pub cache_bytes: usize,
    pub fetch: FetchLimits,
}

pub struct ImageReader {
    pub processor: Processor,
    /// The id of the processor's row token.
    pub(crate) row_token: Token,
    /// About the most tokens that one image takes.
    pub(crate) most_tokens: usize,
    most_images: usize,
    pub file_limits: FileLimits,
    fetcher: Option<Fetcher>,
    cache: TileCache,
}

/// An image whose header has been read.
pub(crate) struct LaidOut {
    field: String,
    file: ImageFile,
    file_hash: blake3::Hash,
    pub(crate) layout: Layout,
}

/// An image that has its place among a prompt's tokens, and is not decoded yet.
pub(crate) struct PlacedImage {
    image: LaidOut,
    /// The positions of the row tokens of all its tiles.
    rows: Vec<usize>,
}

impl ImageReader {
    pub fn new(processor: Processor, tokenizer: &Tokenizer, limits: ImageLimits) -> Result<Self, LoadError> {
        let id = |token: &str| {
            let cause = || format!("the tokenizer has no token {token:?}, which the image processor writes");
            let remedy = "Save the processor, with its tokenizer, beside the model.";
            tokenizer.id_of(token).ok_or_else(|| LoadError::new(cause(), remedy))
        };
        let row_token = id(&processor.tokens.placeholder).and_then(|_| id(&processor.tokens.row))?;
        let ImageLimits { count, file, cache_bytes, fetch } = limits;
        let fetcher =
            (!fetch.hosts.is_empty()).then(|| Fetcher::new(fetch, file.bytes)).transpose().map_err(|error| {
                LoadError::new(format!("cannot set up fetching: {error}"), "Leave out --allowed-media-domains.")
            })?;
        let (cache, side) = (TileCache::new(cache_bytes), file.pixels.isqrt().min(LARGE_SIDE));
        let most_tokens = processor.layout(Size::new(side, side)).tile_rows().sum();
        Ok(Self { processor, row_token, most_tokens, most_images: count, file_limits: file, fetcher, cache })
    }

    pub(crate) fn check_count(&self, field: &str, count: usize) -> Result<(), Error> {
        let most = self.most_images;
        let too_many =
            || Error::invalid(field, format!("must have at most {most} images (--max-images). Given: {count}"));
        (count <= most).then_some(()).ok_or_else(too_many)
    }

    /// The bytes are counted in `held` as they come. Without hosts to fetch from it does nothing, and a URL is refused
    /// when it is laid out.
    pub(crate) async fn fetch(&self, sources: Vec<&mut ImageSource>, held: &mut Held) -> Result<(), Error> {
        match &self.fetcher {
            Some(fetcher) => fetcher.fetch_all(sources, held).await,
            None => Ok(()),
        }
    }

    /// It belongs on a thread that may block.
    pub(crate) fn lay_out(&self, source: &ImageSource) -> Result<LaidOut, Error> {
        let file = source.open(self.file_limits)?;
        let (file_hash, layout) = (blake3::hash(file.bytes()), self.processor.layout(file.size()));
        Ok(LaidOut { field: source.field.clone(), file, file_hash, layout })
    }

    /// Returns the tiles of the `images` in order, and their memory in the `account`. Each image waits for a turn of its
    /// own, so a request with many holds up no other, and stops when its client leaves.
    pub(crate) async fn decode(
        &self,
        images: Vec<PlacedImage>,
        salt: Option<&str>,
        account: &Account,
    ) -> Result<(Vec<PromptImage>, Held), Error> {
        let held = account.hold(images.iter().map(|placed| placed.image.layout.tile_bytes()).sum())?;
        let mut all = Vec::new();
        for PlacedImage { image, rows } in images {
            let (key, counts) = (TileCache::key(image.file_hash, salt), Vec::from_iter(image.layout.tile_rows()));
            let tiles = match self.cache.get(key) {
                Some(tiles) => tiles,
                None => {
                    // The queue would let it run alone however large it is, and a small file can have many pixels.
                    let working_bytes = image.layout.working_bytes(&image.file);
                    account.check_size(working_bytes)?;
                    let tiles = account.run(working_bytes, move || image.tiles()).await??;
                    self.cache.insert(key, &tiles);
                    tiles
                }
            };
            let mut rest = &rows[..];
            for (image, count) in tiles.into_iter().zip(counts) {
                let runs = rest.split_off(..count).unwrap_or_default().chunk_by(|row, next| row + 1 == *next);
                all.push(PromptImage { image, rows: runs.map(|run| run[0]..run[0] + run.len()).collect() });
            }
        }
        Ok((all, held))
    }
}

impl PlacedImage {
    pub(crate) fn check(&self, tower: &penstock_protocol::ImageLimits) -> Result<(), Error> {
        let LaidOut { field, layout, .. } = &self.image;
        let fits = layout.tile_sizes().try_for_each(|(size, rows)| tower.check(size.width, size.height, rows));
        fits.map_err(|reason| Error::invalid(field.clone(), reason))
    }
}

impl LaidOut {
    /// Places it at the positions `rows`, of which its tiles must have as many.
    pub(crate) fn at(self, rows: Vec<usize>) -> Result<PlacedImage, Error> {
        let (found, wanted) = (rows.len(), self.layout.tile_rows().sum::<usize>());
        if found != wanted {
            let reason = format!("needs {wanted} image tokens, and the model's tokenizer made {found} of their text");
            return Err(Error::invalid(self.field, reason));
        }
        Ok(PlacedImage { image: self, rows })
    }

    fn tiles(self) -> Result<Tiles, Error> {
        let tiles = self.layout.cut(&self.file).map_err(|error| Error::invalid(self.field, error.to_string()))?;
        Ok(tiles.into_iter().map(Arc::new).collect())
    }
}
