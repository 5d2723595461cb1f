//! A model's chat template, rendered as transformers' Jinja would.

mod json;
mod methods;

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::error::Error;

const NAME: &str = "chat_template";
/// Instructions for one rendering: ample for the longest chat, and an end to a template that loops.
const FUEL: u64 = 20_000_000;
/// Put after a message that is to be continued. Its space shows whether the template trims the message.
const OPEN_END: &str = "PENSTOCK_CONTINUES_HERE ";

pub(crate) struct Conversation {
    pub(crate) messages: Vec<Message>,
    /// More variables for the template.
    pub(crate) variables: Map<String, Value>,
}

#[derive(Serialize)]
pub(crate) struct Message {
    pub(crate) role: String,
    pub(crate) content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
}

impl Conversation {
    /// A last message from the assistant, which the model is to continue.
    pub(crate) fn open_message(&self) -> Option<&Message> {
        self.messages.last().filter(|last| last.role == "assistant" && !last.content.trim().is_empty())
    }

    /// For an encoder-decoder without a template: the system messages, then the last user message. Such a model
    /// transforms one text, and would take earlier turns for part of it.
    pub(crate) fn as_source(&self) -> String {
        let of = |role: &'static str| self.messages.iter().filter(move |message| message.role == role);
        of("system")
            .chain(of("user").next_back())
            .map(|message| message.content.as_str())
            .collect::<Vec<_>>()
            .join("\n")
    }
}

pub struct ChatTemplate {
    /// A template that does not compile fails chat requests only, since the other routes do without it.
    compiled: Option<Result<Environment<'static>, String>>,
    special_tokens: Map<String, Value>,
}

impl ChatTemplate {
    /// `special_tokens` has each token's text under a name such as `bos_token`.
    pub fn new(source: Option<String>, special_tokens: Map<String, Value>) -> Self {
        Self { compiled: source.map(|source| compile(source).map_err(|error| error.to_string())), special_tokens }
    }

    pub(crate) fn is_absent(&self) -> bool {
        self.compiled.is_none()
    }

    /// Why the template does not compile.
    pub fn fault(&self) -> Option<&str> {
        self.compiled.as_ref()?.as_ref().err().map(String::as_str)
    }

    /// A last message from the assistant is left open for the model to continue.
    pub(crate) fn render(&self, chat: &Conversation) -> Result<String, Error> {
        let failed =
            |cause: &dyn std::fmt::Display| Error::Template(format!("the chat template failed on `messages`: {cause}"));
        let absent = "this model has no chat template to turn `messages` into a prompt; use /v1/completions, or save a \
                      chat_template.jinja beside the model";
        let environment =
            self.compiled.as_ref().ok_or(Error::Template(absent.into()))?.as_ref().map_err(|it| failed(it))?;
        let open = chat.open_message();
        let mut messages = serde_json::to_value(&chat.messages).map_err(|error| failed(&error))?;
        if let Some(open) = open {
            messages[chat.messages.len() - 1]["content"] = format!("{}{OPEN_END}", open.content).into();
        }

        let mut context = self.special_tokens.clone();
        context
            .extend([("tools", Value::Null), ("documents", Value::Null)].map(|(name, none)| (name.to_owned(), none)));
        context.insert("add_generation_prompt".into(), open.is_none().into());
        context.extend(chat.variables.clone());
        context.insert("messages".into(), messages);
        let rendered = environment.get_template(NAME).and_then(|template| template.render(Serde(&context)));
        let mut prompt = rendered.map_err(|error| failed(&error))?;
        if open.is_some() {
            let end = prompt.rfind(OPEN_END.trim_end());
            let end = end.ok_or_else(|| failed(&"it left out the message to be continued"))?;
            prompt.truncate(if prompt[end..].starts_with(OPEN_END) { end } else { prompt[..end].trim_end().len() });
        }
        Ok(prompt)
    }
}

fn compile(source: String) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(methods::call);
    environment.add_filter("tojson", json::tojson);
    // In Jinja none is not iterable, which templates use to tell whether there are tools, and a string is a sequence.
    environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &minijinja::Value| value.len().is_some());
    environment.add_function("raise_exception", |message: String| -> Result<String, minijinja::Error> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| -> Result<String, minijinja::Error> {
        let mut now = String::new();
        write!(now, "{}", chrono::Local::now().format(&format))?;
        Ok(now)
    });
    // Jinja reads every kind of line end as a line feed.
    environment.add_template_owned(NAME, plain_blocks(&source.replace("\r\n", "\n").replace('\r', "\n")))?;
    Ok(environment)
}

/// `{% generation %}` marks the assistant's words for training. In a prompt it is only a scope, as `{% with %}` is.
fn plain_blocks(source: &str) -> String {
    let rename = |tag: &str| {
        let name = tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+']).trim());
        match name {
            Some("generation" | "endgeneration") => tag.replacen("generation", "with", 1),
            _ => tag.to_owned(),
        }
    };
    let mut parts = source.split("{%");
    parts.next().map(str::to_owned).into_iter().chain(parts.map(rename)).collect::<Vec<_>>().join("{%")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::TokenizerConfig;
    use crate::text::recording::Recording;

    fn render(source: &str, messages: &[(&str, &str)]) -> Result<String, Error> {
        let message =
            |&(role, content): &(&str, &str)| Message { role: role.into(), content: content.into(), name: None };
        let chat = Conversation { messages: messages.iter().map(message).collect(), variables: Map::new() };
        ChatTemplate::new(Some(source.into()), Map::from_iter([("bos_token".into(), "<s>".into())])).render(&chat)
    }

    const TURNS: &str = "{{ bos_token }}{% for m in messages %}\n  {% if m.content %}\n[{{ m.role.upper() }}] \
                         {{ m['content'].strip() }}[end]{% endif %}\n{% endfor %}{% if add_generation_prompt %}[GO]{% endif %}";

    #[test]
    fn blocks_are_trimmed_python_methods_work_and_a_message_stays_text() {
        assert_eq!(render(TURNS, &[("user", " <b>{{ 1 }} ")]).unwrap(), "<s>[USER] <b>{{ 1 }}[end][GO]");
    }

    #[test]
    fn templates_in_every_place_render_as_in_transformers() {
        let recording = Recording::read();
        for case in &recording.templates {
            let folder = recording.save(&case.files);
            let template = TokenizerConfig::read(folder.path(), None).unwrap().chat_template(folder.path()).unwrap();
            let message = |(role, content): &(String, String)| Message {
                role: role.clone(),
                content: content.clone(),
                name: None,
            };
            let chat = Conversation { messages: case.messages.iter().map(message).collect(), variables: Map::new() };
            assert_eq!(template.render(&chat).as_ref(), Ok(&case.prompt), "{}", case.name);
        }
    }

    #[test]
    fn none_is_not_iterable_and_a_string_is_a_sequence() {
        let tests = "{% if tools is iterable and tools | length %}tools{% elif 'a' is sequence and 1 is not sequence %}ok{% endif %}";
        assert_eq!(render(tests, &[]).unwrap(), "ok");
    }

    #[test]
    fn a_last_assistant_message_is_left_open() {
        assert_eq!(
            render(TURNS, &[("user", "Hi"), ("assistant", "Well, ")]).unwrap(),
            "<s>[USER] Hi[end][ASSISTANT] Well,"
        );
    }

    #[test]
    fn a_template_that_objects_or_never_ends_fails_with_its_cause() {
        let objection = render("{{ raise_exception('Roles must alternate') }}", &[]).unwrap_err();
        assert!(objection.to_string().contains("Roles must alternate"), "{objection}");
        let endless = render("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}", &[]);
        assert!(endless.unwrap_err().to_string().contains("fuel"));
    }
}
