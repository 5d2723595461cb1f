//! The messages of a request.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::tools::only_function;
use crate::chat::{BETWEEN_RESULTS, ContentPart, Message, ToolCall};
use crate::error::Error;
use crate::http::TextOr;
use crate::images::ImageSource;

#[derive(Deserialize, ToSchema)]
pub(super) struct ChatMessage {
    /// `developer` means `system`.
    role: String,
    #[schema(inline)]
    content: Option<TextOr<Vec<SentPart>>>,
    name: Option<String>,
    /// What the assistant thought before this message.
    reasoning_content: Option<String>,
    /// Another name of `reasoning_content`.
    reasoning: Option<Value>,
    /// What the assistant said in place of `content`.
    refusal: Option<String>,
    tool_calls: Option<Vec<PastCall>>,
    tool_call_id: Option<String>,
    #[schema(ignore)]
    audio: Option<Value>,
    #[schema(ignore)]
    function_call: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = ContentPart)]
struct SentPart {
    /// `text`, `image_url` or `refusal`.
    r#type: String,
    text: Option<String>,
    #[schema(inline)]
    image_url: Option<TextOr<ImageUrl>>,
    refusal: Option<String>,
}

/// Its `detail` is not read, since the model's own processor decides an image's resolution.
#[derive(Deserialize, ToSchema)]
struct ImageUrl {
    /// A `data:` URL with base64, or a URL at one of the --allowed-media-domains.
    url: String,
}

impl SentPart {
    fn into_part(self, field: String) -> Result<ContentPart, Error> {
        match (self.r#type.as_str(), self.text, self.image_url, self.refusal) {
            ("text", Some(text), ..) | ("refusal", .., Some(text)) => Ok(ContentPart::Text(text)),
            ("image_url", _, Some(TextOr::Text(url) | TextOr::Other(ImageUrl { url })), _) => {
                Ok(ContentPart::Image(ImageSource::url(field, url)))
            }
            (kind @ ("text" | "refusal" | "image_url"), ..) => {
                Err(Error::invalid(format!("{field}.{kind}"), "is required"))
            }
            (kind, ..) => {
                Err(Error::invalid(field, format!("must have the type `text` or `image_url`. Given: {kind:?}")))
            }
        }
    }
}

#[derive(Deserialize, ToSchema)]
struct PastCall {
    id: Option<String>,
    /// Only `function`.
    r#type: Option<String>,
    function: Option<PastFunction>,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// JSON in a string, or the object itself.
    arguments: Option<Value>,
    /// Another name of `arguments`.
    parameters: Option<Value>,
}

impl ChatMessage {
    pub(super) fn into_message(self, index: usize) -> Result<Message, Error> {
        let field = |name: &str| format!("messages[{index}].{name}");
        if let Some(name) = self.audio.map(|_| "audio").or(self.function_call.map(|_| "function_call")) {
            return Err(Error::unsupported(&field(name)));
        }
        let part = |(place, part): (usize, SentPart)| part.into_part(field(&format!("content[{place}]")));
        let parts = match self.content {
            Some(TextOr::Text(text)) => vec![ContentPart::Text(text)],
            Some(TextOr::Other(parts)) => parts.into_iter().enumerate().map(part).collect::<Result<_, _>>()?,
            None if self.role == "assistant" => vec![ContentPart::Text(self.refusal.unwrap_or_default())],
            None => return Err(Error::invalid(field("content"), "is required")),
        };
        let call = |(index, call): (usize, PastCall)| {
            let function = only_function(&field(&format!("tool_calls[{index}]")), call.r#type, call.function)?;
            let arguments = function.arguments.or(function.parameters).unwrap_or_default();
            Ok(ToolCall { id: call.id.unwrap_or_default(), name: function.name, arguments })
        };
        let tool_calls = self.tool_calls.into_iter().flatten().enumerate().map(call).collect::<Result<_, Error>>()?;
        let gap = if self.role == "tool" { BETWEEN_RESULTS } else { "" };
        let message = Message {
            role: if self.role == "developer" { "system".to_owned() } else { self.role },
            name: self.name,
            reasoning: self.reasoning_content.or_else(|| self.reasoning?.as_str().map(str::to_owned)),
            tool_calls,
            tool_call_id: self.tool_call_id,
            ..Message::default()
        };
        Ok(message.with_parts(parts, gap))
    }
}
