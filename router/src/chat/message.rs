//! One message of a chat.

use super::tool::ToolCall;
use crate::images::{ImagePart, ImageSource};

/// A tool that returns a list gives a part for each item, and `12` and `34` must not read as `1234`.
pub(crate) const BETWEEN_RESULTS: &str = "\n";

/// What stands for a file in a tool's result. An agent keeps each result in its history, so to refuse one would be to
/// refuse every later turn.
pub(crate) const UNREAD_FILE: &str = "[A file was left out here, since you cannot read it.]";
/// Likewise for an image, to a model that reads none.
pub(super) const UNREAD_IMAGE: &str = "[An image or a file was left out here, since you can read only text.]";

pub(crate) enum ContentPart {
    Text(String),
    Image(ImageSource),
}

#[derive(Clone, Default)]
pub struct Message {
    /// `system`, `user`, `assistant`, `tool` for a call's result, or another that the template knows.
    pub role: String,
    pub content: String,
    /// The images within `content`, in order.
    pub images: Vec<ImagePart>,
    pub(crate) name: Option<String>,
    pub(crate) reasoning: Option<String>,
    pub(crate) tool_calls: Vec<ToolCall>,
    /// The call that this is the result of.
    pub(crate) tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Appends it to `messages`, merging it with the last one if they share a role. Tool results are never merged.
    pub(crate) fn join(self, messages: &mut Vec<Message>) {
        let Some(last) = messages.last_mut().filter(|last| last.role == self.role && last.role != "tool") else {
            return messages.push(self);
        };
        if !self.is_blank() {
            last.extend("\n\n", &self);
        }
        if let Some(more) = self.reasoning {
            *last.reasoning.get_or_insert_default() += &more;
        }
        last.tool_calls.extend(self.tool_calls);
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.content.is_empty() && self.images.is_empty()
    }

    pub fn push_image(&mut self, source: ImageSource) {
        self.images.push(ImagePart { at: self.content.len(), source });
    }

    /// Adds the parts of a content, with `gap` between texts that follow each other.
    pub(crate) fn with_parts(mut self, parts: impl IntoIterator<Item = ContentPart>, gap: &str) -> Self {
        let mut follows_text = false;
        for part in parts {
            let is_text = matches!(part, ContentPart::Text(_));
            match part {
                ContentPart::Text(text) => self.content.extend([if follows_text { gap } else { "" }, &text]),
                ContentPart::Image(source) => self.push_image(source),
            }
            follows_text = is_text;
        }
        self
    }

    /// Its content as texts and images. No text is empty.
    pub(super) fn parts(&self) -> Vec<ContentPart> {
        let text = |text: &str| (!text.is_empty()).then(|| ContentPart::Text(text.into()));
        let (mut parts, mut start) = (Vec::new(), 0);
        for ImagePart { at, source } in &self.images {
            parts.extend(text(&self.content[start..*at]).into_iter().chain([ContentPart::Image(source.clone())]));
            start = *at;
        }
        parts.extend(text(&self.content[start..]));
        parts
    }

    /// Puts a `note` in the place of each image, and returns the images.
    pub(super) fn replace_images(&mut self, note: &str) -> Vec<ImageSource> {
        let text = |part| if let ContentPart::Text(text) = part { text } else { note.into() };
        self.content = Vec::from_iter(self.parts().into_iter().map(text)).join(BETWEEN_RESULTS);
        self.images.drain(..).map(|image| image.source).collect()
    }

    pub(super) fn append(&mut self, gap: &str, text: &str) {
        self.content.extend([if self.content.is_empty() { "" } else { gap }, text]);
    }

    /// Appends the text and the images of `other`.
    pub(super) fn extend(&mut self, gap: &str, other: &Self) {
        self.append(gap, &other.content);
        let start = self.content.len() - other.content.len();
        self.images.extend(other.images.iter().map(|image| ImagePart { at: start + image.at, ..image.clone() }));
    }
}
