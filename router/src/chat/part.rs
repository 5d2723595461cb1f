//! The parts that a chat reply is parsed into.

/// A piece of a reply: reasoning, text or part of a tool call. No string in it is empty.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Text(String),
    /// A call begins. `Arguments` follow it at once.
    Call {
        id: String,
        name: String,
    },
    /// More of the latest call's JSON.
    Arguments(String),
}

impl Part {
    /// Appends it to `parts`, merging it with the last one if they are of one kind.
    pub(crate) fn join(self, parts: &mut Vec<Part>) {
        match (parts.last_mut(), self) {
            (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Text(text)), Part::Text(more))
            | (Some(Part::Arguments(text)), Part::Arguments(more)) => *text += &more,
            (_, part) => parts.push(part),
        }
    }

    /// Appends `text` to `parts` as a part of this `kind`, unless it is empty.
    pub(super) fn emit(kind: fn(String) -> Part, text: String, parts: &mut Vec<Part>) {
        if !text.is_empty() {
            kind(text).join(parts);
        }
    }
}
