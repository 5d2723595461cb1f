//! Gives each image of an input its tokens in the prompt.

use std::ops::Range;

use penstock_protocol::{Token, VisionSetup};
use penstock_tokenizer::{Frame, Prompt, Spanned, Truncation};

use super::Validator;
use crate::error::Error;
use crate::images::{ImagePart, ImageReader, ImageSource, LaidOut, PlacedImage};

/// An image, and the bytes of a prompt that stand for it.
pub(super) struct Written {
    image: LaidOut,
    bytes: Range<usize>,
}

impl Validator {
    /// It is `None` unless the shards are to load a vision tower.
    pub fn vision_setup(&self) -> Option<VisionSetup> {
        let (reader, limits) = self.images.as_ref().ok().zip(self.batch.images)?;
        Some(VisionSetup { normalization: reader.processor.normalization, size: limits.size })
    }

    /// Makes the processor shrink an image that the vision tower has no memory for. Where the prompt's limit is the
    /// tighter one, an image that filled it would leave no room for a question, so it is refused instead.
    pub fn fit_images(&mut self) {
        if let (Ok(reader), Some(limits)) = (&mut self.images, self.batch.images)
            && limits.most_rows() < self.limits.input_tokens
        {
            reader.processor.keep_to(limits.most_rows());
        }
    }

    /// Refuses an image whose tiles the vision tower cannot take.
    pub(in crate::service) fn check_tiles(&self, images: &[PlacedImage]) -> Result<(), Error> {
        self.batch.images.iter().try_for_each(|limits| images.iter().try_for_each(|image| image.check(limits)))
    }

    /// Returns the reader for the `sources` under `field`, unless there are none.
    pub(super) fn reader_for<'a>(
        &self,
        field: &str,
        mut sources: impl Iterator<Item = &'a ImageSource>,
    ) -> Result<Option<&ImageReader>, Error> {
        let Some(first) = sources.next() else { return Ok(None) };
        let refusal = |cause| first.refused(format!("is an image, and this model reads only text: {cause}"));
        let reader = self.images.as_ref().map_err(refusal)?;
        reader.check_count(field, 1 + sources.count())?;
        Ok(Some(reader))
    }
}

/// Replaces the placeholder at each of the `places` with its image's text.
pub(super) fn expand(
    reader: &ImageReader,
    prompt: &mut Prompt,
    places: &[(Range<usize>, ImageSource)],
) -> Result<Vec<Written>, Error> {
    let images = places.iter().map(|(_, source)| reader.lay_out(source)).collect::<Result<Vec<_>, _>>()?;
    let texts = places.iter().zip(&images).map(|((place, _), image)| (place.clone(), image.layout.text.as_str()));
    let ([before, after], places) = (&reader.processor.tokens.around, prompt.replace(texts));
    let written = |(image, Range { start, end })| {
        let start = prompt.text[..start].strip_suffix(before.as_str()).map_or(start, str::len);
        let end = if prompt.text[end..].starts_with(after.as_str()) { end + after.len() } else { end };
        Written { image, bytes: start..end }
    };
    Ok(images.into_iter().zip(places).map(written).collect())
}

/// Writes into a plain text what a chat template would for each image, and returns where the placeholders are.
pub(super) fn with_placeholders(
    reader: &ImageReader,
    text: &str,
    images: Vec<ImagePart>,
) -> (Prompt, Vec<(Range<usize>, ImageSource)>) {
    let (tokens, mut written, mut copied) = (&reader.processor.tokens, String::new(), 0);
    let place = |ImagePart { at, source }| {
        written.extend([&text[std::mem::replace(&mut copied, at)..at], &tokens.around[0]]);
        let start = written.len();
        written.extend([tokens.placeholder.as_str(), &tokens.around[1]]);
        (start..start + tokens.placeholder.len(), source)
    };
    let places = images.into_iter().map(place).collect();
    ((written + &text[copied..]).into(), places)
}

/// Frames and truncates the prompt's `tokens`, and finds the rows of each image among them. An image that the cut
/// would go through is left out whole.
pub(super) fn place(
    tokens: &[Spanned],
    images: Vec<Written>,
    row_token: Token,
    frame: &Frame,
    cut: Option<Truncation>,
) -> Result<(Vec<Token>, Vec<PlacedImage>), Error> {
    let span = |Written { bytes, .. }: &Written| {
        tokens.partition_point(|it| it.bytes.end <= bytes.start)
            ..tokens.partition_point(|it| it.bytes.start < bytes.end)
    };
    let (spans, mut kept) = (Vec::from_iter(images.iter().map(span)), frame.kept(tokens.len(), cut));
    // Two images may share a token of white space, so leaving one out can move the cut into the next.
    for span in &spans {
        kept.start = if span.start < kept.start { kept.start.max(span.end) } else { kept.start };
    }
    for span in spans.iter().rev() {
        kept.end = if span.end > kept.end { kept.end.min(span.start) } else { kept.end };
    }
    let mut placed = Vec::new();
    for (Written { image, .. }, span) in images.into_iter().zip(spans) {
        if kept.start <= span.start && span.end <= kept.end {
            let rows = span.filter(|&at| tokens[at].id == row_token).map(|at| at - kept.start + frame.before.len());
            placed.push(image.at(rows.collect())?);
        }
    }
    let ids = Vec::from_iter(tokens[kept].iter().map(|token| token.id));
    Ok((frame.around(&ids, None), placed))
}
