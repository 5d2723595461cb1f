//! What a chat template can show, and the formats in which its model calls tools and reasons.

use std::sync::OnceLock;

use penstock_tokenizer::{ChatTemplate, Tokenizer};

use crate::chat::format::{HERMES, ReasoningFormat, ToolCallFormat};

/// The traits of a model's templates, for chats without and with tools. They are found at the first such chat.
#[derive(Default)]
pub struct TemplateTraits([OnceLock<Traits>; 2]);

impl TemplateTraits {
    pub(in crate::chat) fn of(&self, template: &ChatTemplate, tokenizer: &Tokenizer, offers_tools: bool) -> &Traits {
        let has_token = |text: &str| tokenizer.id_of(text).is_some();
        self.0[usize::from(offers_tools)].get_or_init(|| Traits::probe(template, offers_tools, &has_token))
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::chat) struct Traits {
    pub(in crate::chat) format: ToolCallFormat,
    pub(in crate::chat) reasoning: Option<&'static ReasoningFormat>,
    /// Whether it lists the tools. Otherwise they are described in a message.
    pub(in crate::chat) shows_tools: bool,
    /// How it takes past calls. Without a way, they are written into their message's text.
    pub(super) calls: Option<PastCalls>,
    /// Whether it takes several calls in one message.
    pub(super) parallel_calls: bool,
    /// The role under which it shows a call's result. Without one, results are the user's text.
    pub(super) result_role: Option<&'static str>,
    /// Whether it shows an image in a result. Otherwise a turn of the user brings it. Only a chat that has one tells.
    pub(in crate::chat) result_images: bool,
    pub(super) thought: PastThought,
    /// Whether it takes both a thought and text beside a call.
    pub(super) thought_beside_text: bool,
    /// Whether it still shows a thought once the user has spoken again.
    pub(super) keeps_thoughts: bool,
    /// Whether it shows a system message that comes first.
    pub(super) system: bool,
    /// Whether it still does in a chat that ends with a result, which the older ones of Mistral do not.
    pub(super) system_before_result: bool,
    pub(super) several_systems: bool,
    pub(super) late_system: bool,
    /// Whether it shows two messages of the user in a row.
    pub(super) repeated_user: bool,
    pub(super) user_after_result: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PastCalls {
    /// Whether the arguments must be JSON in a string, and not an object.
    pub(super) as_string: bool,
    /// Whether the message must have null for its content.
    pub(super) without_content: bool,
}

/// Where a template looks for a past turn's reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum PastThought {
    Field(&'static str),
    /// In a part of the content, as Mistral's do.
    Part,
}

impl Traits {
    /// Those of a template that takes a chat as it is.
    pub(in crate::chat) const PERMISSIVE: Self = Self {
        format: HERMES,
        reasoning: None,
        shows_tools: true,
        calls: Some(PastCalls { as_string: false, without_content: false }),
        parallel_calls: true,
        result_role: Some("tool"),
        result_images: true,
        thought: PastThought::Field("reasoning_content"),
        thought_beside_text: true,
        keeps_thoughts: true,
        system: true,
        system_before_result: true,
        several_systems: true,
        late_system: true,
        repeated_user: true,
        user_after_result: true,
    };
}
