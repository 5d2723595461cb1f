//! The special tokens that each class puts around a text, and around a pair of texts.

use penstock_protocol::{LoadError, Token};

use crate::class::Class;
use crate::frame::Pairing;
use crate::model::Pipeline;
use crate::{Frame, TokenizerConfig};

/// A language, where the class has them, is added for each request.
pub(super) fn frame(class: Class, settings: &TokenizerConfig, vocabulary: &Pipeline) -> Result<Frame, LoadError> {
    let id = |name: &str| -> Result<Vec<Token>, LoadError> {
        let id = vocabulary.token_to_id(settings.required_token(name)?);
        Ok(vec![id.ok_or_else(|| settings.fault(name, "is not in the vocabulary"))?])
    };
    let if_asked = |name: &str| match settings.flag(&format!("add_{name}"), false)? {
        true if settings.special_token(name).is_some() => id(name),
        _ => Ok(Vec::new()),
    };
    let (before, after) = match class {
        _ if class.frames_on_request() => (if_asked("bos_token")?, if_asked("eos_token")?),
        Class::Roberta | Class::Bert | Class::Mpnet => (id("cls_token")?, id("sep_token")?),
        Class::XlmRoberta => (id("bos_token")?, id("eos_token")?),
        _ => (Vec::new(), id("eos_token")?),
    };
    Ok(Frame { before, after })
}

pub(super) fn pairing(class: Class, frame: &Frame) -> Pairing {
    match class.frames_on_request() {
        true => Pairing::repeating(frame),
        false => Pairing::from_frame(frame, !matches!(class, Class::Bert | Class::T5)),
    }
}
