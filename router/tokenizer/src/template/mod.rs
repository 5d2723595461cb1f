//! A model's chat template, rendered as transformers' Jinja would.

mod conversation;
mod filters;
mod guard;
mod json;
mod methods;
mod python;
mod saved;
mod source;

use std::fmt::Write;
use std::ops::Range;
use std::sync::OnceLock;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

pub use self::conversation::{Conversation, TemplateError};
use self::guard::Guard;
pub use self::json::python_json;
use crate::{Prompt, Tokenizer};

const NAME: &str = "chat_template";
/// The most instructions that one rendering may take. It is ample for the longest chat, and ends a template that loops.
const FUEL: u64 = 20_000_000;
/// This is put after a message that is to be continued. Its space shows whether the template trims the message.
const OPEN_END: &str = "PENSTOCK_CONTINUES_HERE ";
const PROBE: &str = "PENSTOCK_PROBE";

pub struct ChatTemplate {
    default: Option<Template>,
    /// The template for a chat with tools, if the model has a separate one.
    tool_use: Option<Template>,
    special_tokens: Map<String, Value>,
    /// For a model that reads images, the token that the template writes for one, and then that of an image's rows.
    image_tokens: Vec<String>,
    /// The guard against special tokens in messages, built at the first chat. It is `None` if they are allowed.
    guard: Option<OnceLock<Result<Guard, String>>>,
}

struct Template {
    source: String,
    /// A template that does not compile fails chat requests only, since the other routes do without it.
    compiled: Result<Environment<'static>, String>,
    /// Whether a message's content must be a list of parts, as in some templates of multimodal models.
    needs_parts: bool,
}

impl Template {
    fn new(source: String) -> Self {
        let compiled = compile(&source).map_err(|error| error.to_string());
        // Such a template fails on a string, or silently leaves it out.
        let shows = |content: Value| {
            let context = json!({"messages": [{"role": "user", "content": content}], "bos_token": "", "eos_token": ""});
            let template = compiled.as_ref().ok().and_then(|environment| environment.get_template(NAME).ok());
            template.is_some_and(|it| it.render(Serde(&context)).is_ok_and(|prompt| prompt.contains(PROBE)))
        };
        let needs_parts = !shows(PROBE.into()) && shows(text_part(PROBE));
        Self { compiled, source, needs_parts }
    }
}

fn text_part(text: &str) -> Value {
    json!([{"type": "text", "text": text}])
}

/// A message's content, or the text of its last part.
fn last_text(message: &mut Value) -> Option<&mut Value> {
    match message.get_mut("content")? {
        Value::Array(parts) => parts.last_mut()?.get_mut("text"),
        content => Some(content),
    }
}

impl ChatTemplate {
    /// `special_tokens` has each token's text under a name such as `bos_token`.
    pub fn new(source: Option<String>, special_tokens: Map<String, Value>) -> Self {
        let (default, guard) = (source.map(Template::new), Some(OnceLock::new()));
        Self { default, tool_use: None, special_tokens, image_tokens: Vec::new(), guard }
    }

    /// Tells it the `placeholder` that it writes for an image, and the token of an image's rows.
    pub fn with_image_tokens(self, placeholder: &str, row: &str) -> Self {
        Self { image_tokens: vec![placeholder.into(), row.into()], ..self }
    }

    /// Where it has written an image's placeholder into `prompt`.
    pub fn image_places(&self, prompt: &Prompt) -> Vec<Range<usize>> {
        self.image_tokens.first().map_or_else(Vec::new, |placeholder| prompt.places_of(placeholder))
    }

    pub fn begins_with_bos(&self, prompt: &Prompt) -> bool {
        self.special_tokens.get("bos_token").and_then(Value::as_str).is_some_and(|bos| prompt.text.starts_with(bos))
    }

    /// Makes a special token's text in a message that token, as it is in transformers.
    pub fn allowing_special_tokens(self) -> Self {
        Self { guard: None, ..self }
    }

    /// Sets how many of the template engine's instructions one rendering may take.
    pub fn limit_steps(&mut self, steps: u64) {
        let compiled = self.default.iter_mut().chain(&mut self.tool_use).filter_map(|it| it.compiled.as_mut().ok());
        compiled.for_each(|environment| environment.set_fuel(Some(steps)));
    }

    pub fn is_absent(&self) -> bool {
        self.default.is_none()
    }

    /// Why the template does not compile.
    pub fn fault(&self) -> Option<&str> {
        self.default.as_ref()?.compiled.as_ref().err().map(String::as_str)
    }

    fn chosen(&self, offers_tools: bool) -> Option<&Template> {
        self.default.as_ref().map(|default| self.tool_use.as_ref().filter(|_| offers_tools).unwrap_or(default))
    }

    /// Returns the template's source, which is empty if there is no template.
    pub fn source(&self, offers_tools: bool) -> &str {
        self.chosen(offers_tools).map_or("", |template| &template.source)
    }

    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        chat: &Conversation,
        has_encoder: bool,
    ) -> Result<Prompt, TemplateError> {
        let render = |chat: &Conversation| {
            if has_encoder && self.is_absent() { Ok(chat.as_source()) } else { self.render(chat) }
        };
        let Some(guard) = &self.guard else { return render(chat).map(Prompt::from) };
        let guard =
            guard.get_or_init(|| Guard::new(tokenizer, &[self.source(false), self.source(true)], &self.image_tokens));
        guard.as_ref().map_err(|cause| failed(cause))?.prompt(chat, render)
    }

    /// Returns the text alone, in which the special tokens that users typed cannot be told from the template's.
    pub fn render(&self, chat: &Conversation) -> Result<String, TemplateError> {
        let absent = "this model has no chat template to turn `messages` into a prompt; use /v1/completions, or save a \
                      chat_template.jinja beside the model";
        let template = self.chosen(chat.offers_tools).ok_or(TemplateError(absent.into()))?;
        let environment = template.compiled.as_ref().map_err(|cause| failed(cause))?;
        let mut messages = chat.messages.clone();
        if let Some(Value::String(open)) = messages.last_mut().filter(|_| chat.is_open).and_then(last_text) {
            *open += OPEN_END;
        }
        for content in messages.iter_mut().filter(|_| template.needs_parts).filter_map(|it| it.get_mut("content")) {
            if let Some(text) = content.as_str() {
                *content = text_part(text);
            }
        }

        let mut context = self.special_tokens.clone();
        context
            .extend([("tools", Value::Null), ("documents", Value::Null)].map(|(name, none)| (name.to_owned(), none)));
        context.insert("add_generation_prompt".into(), (!chat.is_open).into());
        context.extend(chat.variables.clone());
        context.insert("messages".into(), messages.into());
        if !chat.tools.is_empty() {
            context.insert("tools".into(), chat.tools.clone().into());
        }
        let rendered = environment.get_template(NAME).and_then(|template| template.render(Serde(&context)));
        let mut prompt = rendered.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => failed(&"it ran out of fuel, which --max-template-steps sets"),
            _ => failed(&error),
        })?;
        if chat.is_open {
            let end = prompt.rfind(OPEN_END.trim_end());
            let end = end.ok_or_else(|| failed(&"it left out the message to be continued"))?;
            prompt.truncate(if prompt[end..].starts_with(OPEN_END) { end } else { prompt[..end].trim_end().len() });
        }
        Ok(prompt)
    }
}

fn failed(cause: &dyn std::fmt::Display) -> TemplateError {
    TemplateError(format!("the chat template failed on `messages`: {cause}"))
}

fn compile(source: &str) -> Result<Environment<'static>, minijinja::Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(methods::call);
    environment.add_filter("tojson", json::tojson);
    filters::add_to(&mut environment);
    environment.add_function("raise_exception", |message: String| -> Result<String, minijinja::Error> {
        Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_function("strftime_now", |format: String| -> Result<String, minijinja::Error> {
        let mut now = String::new();
        write!(now, "{}", chrono::Local::now().format(&format))?;
        Ok(now)
    });
    environment.add_template_owned(NAME, source::adapt(source))?;
    Ok(environment)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::TokenizerConfig;
    use crate::recording::Recording;

    fn conversation(messages: &[(impl AsRef<str>, impl AsRef<str>)]) -> Conversation {
        let turns = messages.iter().map(|(role, content)| json!({"role": role.as_ref(), "content": content.as_ref()}));
        let is_open = messages.last().is_some_and(|(role, _)| role.as_ref() == "assistant");
        Conversation { messages: turns.collect(), is_open, ..Conversation::default() }
    }

    fn render(source: &str, messages: &[(&str, &str)]) -> Result<String, TemplateError> {
        let template = ChatTemplate::new(Some(source.into()), Map::from_iter([("bos_token".into(), "<s>".into())]));
        template.render(&conversation(messages))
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
            let config = crate::files::read_json_or_default(&folder.path().join("config.json")).unwrap();
            let template =
                TokenizerConfig::read(folder.path(), &config, None).unwrap().chat_template(folder.path()).unwrap();
            let chat = conversation(&case.messages);
            assert_eq!(template.render(&chat).as_ref(), Ok(&case.prompt), "{}", case.name);
        }
    }

    #[test]
    fn none_is_not_iterable_a_string_is_a_sequence_and_the_undefined_is_empty() {
        let tests = "{% if tools is iterable and tools | length %}tools{% elif 'a' is sequence and 1 is not sequence %}ok{% endif %}";
        assert_eq!(render(tests, &[]).unwrap(), "ok");
        assert_eq!(render("{{ absent | length }}{{ absent | items | list }}", &[]).unwrap(), "0[]");
    }

    #[test]
    fn strings_are_formatted_and_truncated() {
        let source = "'a' % b {{ '%s=%03d}}' % ('a)', 7) ~ '[%s]' % messages[0].role | upper }}{% set a = 'b'%} {{ 7 % 4 }} \
                      {{ 'one two three' | truncate(9, leeway=0) }}";
        assert_eq!(render(source, &[("user", "")]).unwrap(), "'a' % b a)=007}}[USER] 3 one...");
    }

    /// Each case is a template and what transformers renders from it, with `it` as a variable.
    #[track_caller]
    fn check(it: Value, cases: &[(&str, &str)]) {
        let chat = Conversation { variables: Map::from_iter([("it".into(), it)]), ..Conversation::default() };
        for (source, wanted) in cases {
            let template = ChatTemplate::new(Some((*source).into()), Map::new());
            assert_eq!(template.render(&chat).as_deref(), Ok(*wanted), "{source}");
        }
    }

    #[test]
    fn values_are_printed_as_in_python_wherever_they_become_text() {
        let ways = ["it", "it | string", "'' ~ it", "it ~ ''", "[it] | join", "'%s' % (it,)", "'%s' | format(it)"];
        let list = r#"[1e+21, None, True, {'a': "it's\u200b\x7f\né"}]"#;
        for (it, wanted) in [(json!(0.00001), "1e-05"), (json!([1e21, null, true, {"a": "it's\u{200b}\x7f\né"}]), list)]
        {
            ways.iter().for_each(|way| check(it.clone(), &[(&format!("{{{{ {way} }}}}"), wanted)]));
        }
        check(json!([0.00001]), &[("{{ '{} {}'.format(it, 1) }}{{ (1,) }}", "[1e-05] 1(1,)")]);
    }

    #[test]
    fn white_space_and_line_ends_are_pythons() {
        check(
            json!("\x1f a\x1cb\u{a0}\x1e"),
            &[
                ("{{ it | trim }}|{{ it.strip() }}|{{ it.lstrip() }}", "a\x1cb|a\x1cb|a\x1cb\u{a0}\x1e"),
                ("{{ it.rstrip() }}|{{ it.split() }}|{{ it.splitlines() | length }}", "\x1f a\x1cb|['a', 'b']|2"),
                (r"{{ 'a\n\nb\n' | indent(2, first=true) }}|{{ 'a\nb' | indent('>') }}", "  a\n\n  b\n|a\n>b"),
                ("a{% raw %}\n{{ b ~ c.items }}{% endraw %}\nd", "a\n{{ b ~ c.items }}d"),
            ],
        );
    }

    #[test]
    fn dicts_loops_and_safe_strings_behave_as_in_jinja() {
        check(
            json!({"items": {"type": "string"}, "if": "<'/'>"}),
            &[
                ("{{ dict(it | items | list, a=1) | list }}{{ it.copy() | length }}", "['items', 'if', 'a']2"),
                ("{{ it.items.type }}|{{ it['items'].type }}|{{ it.items() | length }}", "|string|2"),
                ("{% set ns = namespace(items=1) %}{% set ns.items = ns.items + 1 %}{{ ns.items }}", "2"),
                ("{% for c in 'abc' if c != 'x' %}{{ c }}{% endfor %}", "abc"),
                ("{% for c in 'ab' -%} {{ c }}{{ ',' if not loop.last }}{% endfor %}", "a,b"),
                ("{{ '<' | safe + it.if + '>' | safe }}", "<&lt;&#39;/&#39;&gt;>"),
                ("{{ '' | default('x', boolean=true) }}{{ absent | d(none) }}{{ absent | default }}", "xNone"),
            ],
        );
    }

    #[test]
    fn rewriting_the_source_keeps_each_operators_meaning() {
        check(
            json!({"if": 2}),
            &[
                ("{{ 'a' ~ 2 * 3 ~ it.if }}{{ 7 - 1 ~ '' if false else -1 ~ 'b' -}} ", "a62-1b"),
                ("{{ {'a': {'b': 1 ~ '}}'}}['a'].b }}{# ' ~ #}{{ 1 ~ 2 is odd }}", "1}}1False"),
            ],
        );
    }

    #[test]
    fn a_value_that_holds_itself_or_doubles_without_end_is_not_printed() {
        assert!(render("{% set ns = namespace() %}{% set ns.a = [ns] %}{{ ns.a }}", &[]).is_err());
        let doubled = "{% set ns = namespace(a=1) %}{% for _ in range(60) %}{% set ns.a = [ns.a, ns.a] %}{% endfor %}";
        let mut template = ChatTemplate::new(Some(format!("{doubled}{{{{ ns.a }}}}")), Map::new());
        template.limit_steps(10_000);
        assert!(template.render(&Conversation::default()).unwrap_err().to_string().contains("fuel"));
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
