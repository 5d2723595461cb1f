//! The JSON object of one call, read far enough to know its name and to pass its arguments on as they come.

use serde_json::{Map, Value};

use crate::chat::tool::ToolSchemas;

#[derive(Clone, Default)]
pub(super) struct JsonCall {
    step: Step,
    /// Whether the name came before it, and it is only the arguments.
    is_bare: bool,
    extent: Extent,
    /// The key or the value that is being read.
    text: String,
    name: Option<String>,
    /// The text of the arguments that has not been taken yet. It is `None` until they begin.
    arguments: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Step {
    #[default]
    Brace,
    Key,
    Colon(Field),
    Value(Field),
    Comma,
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Name,
    /// The arguments, until they prove to be an object, which is streamed as it comes.
    Arguments,
    ArgumentObject,
    Ignored,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    More,
    Done,
    /// The character is no part of it.
    Past,
}

impl JsonCall {
    pub(super) fn arguments_of(name: &str) -> Self {
        Self { step: Step::Value(Field::Arguments), is_bare: true, name: Some(name.into()), ..Self::default() }
    }

    /// The tool's name, once it is sure to be a call.
    pub(super) fn name(&self) -> Option<&str> {
        self.arguments.as_ref().and(self.name.as_deref())
    }

    /// Makes it a call without arguments, if it has a name and none.
    pub(super) fn do_without_arguments(&mut self) {
        self.arguments.get_or_insert_with(|| "{}".into());
    }

    pub(super) fn take_arguments(&mut self) -> String {
        self.arguments.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn is_in_arguments(&self) -> bool {
        self.step == Step::Value(Field::ArgumentObject)
    }

    pub(super) fn push(&mut self, ch: char, tools: &ToolSchemas) -> Progress {
        let is_between = self.text.is_empty() && !self.is_in_arguments();
        self.step = match (self.step, ch) {
            _ if is_between && ch.is_whitespace() => self.step,
            (Step::Brace, '{') | (Step::Comma, ',') => Step::Key,
            (Step::Key | Step::Comma, '}') if is_between => return Progress::Done,
            (Step::Key, _) if !is_between || ch == '"' => return self.push_key(ch),
            (Step::Colon(field), ':') => Step::Value(field),
            (Step::Value(Field::Arguments), '{') if is_between => {
                (self.step, self.arguments) = (Step::Value(Field::ArgumentObject), Some(String::new()));
                return self.push(ch, tools);
            }
            (Step::Value(field), _) => return self.push_value(field, ch, tools),
            _ => return Progress::Past,
        };
        Progress::More
    }

    fn push_key(&mut self, ch: char) -> Progress {
        self.text.push(ch);
        if self.extent.push(ch) == Progress::Done {
            self.step = Step::Colon(match std::mem::take(&mut self.text).trim_matches('"') {
                "name" if self.name.is_none() => Field::Name,
                "arguments" | "parameters" if self.arguments.is_none() => Field::Arguments,
                "id" | "type" => Field::Ignored,
                _ => return Progress::Past,
            });
        }
        Progress::More
    }

    fn push_value(&mut self, field: Field, ch: char, tools: &ToolSchemas) -> Progress {
        let progress = self.extent.push(ch);
        if progress != Progress::Past {
            let arguments = self.arguments.as_mut().filter(|_| field == Field::ArgumentObject);
            arguments.unwrap_or(&mut self.text).push(ch);
        }
        if progress == Progress::More {
            return Progress::More;
        }
        let is_object = |text: &str| serde_json::from_str::<Map<String, Value>>(text).is_ok();
        match (field, serde_json::from_str(&std::mem::take(&mut self.text))) {
            (Field::Name, Ok(Value::String(name))) if tools.contains_key(&name) => self.name = Some(name),
            (Field::Arguments, Ok(Value::String(text))) if is_object(&text) => self.arguments = Some(text),
            (Field::Arguments, Ok(Value::Null)) => self.do_without_arguments(),
            (Field::ArgumentObject, _) if progress == Progress::Done => {}
            (Field::Ignored, Ok(_)) => {}
            _ => return Progress::Past,
        }
        self.step = Step::Comma;
        match progress {
            Progress::Past => self.push(ch, tools),
            _ if self.is_bare => Progress::Done,
            _ => Progress::More,
        }
    }
}

/// Finds where a JSON value ends, without judging it.
#[derive(Clone, Default)]
struct Extent {
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Extent {
    fn push(&mut self, ch: char) -> Progress {
        match ch {
            _ if std::mem::take(&mut self.escaped) => return Progress::More,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            // A closing tag, after a brace that the model forgot.
            '<' => return Progress::Past,
            '{' | '[' => self.depth += 1,
            '}' | ']' if self.depth > 0 => self.depth -= 1,
            _ if self.depth > 0 || ch.is_alphanumeric() || "+-.".contains(ch) => return Progress::More,
            _ => return Progress::Past,
        }
        if self.depth == 0 && !self.in_string { Progress::Done } else { Progress::More }
    }
}
