//! Rearranges the turns of a chat that its template would refuse, or leave out.

use std::collections::HashMap;

use super::traits::Traits;
use crate::chat::Message;
use crate::chat::format::ToolCallFormat;

const PARAGRAPH: &str = "\n\n";
const IMAGE_FOLLOWS: &str = "[The image follows in the next message.]";
/// The assistant's turn between a result and an image of the user's, where a template needs one.
const AWAITS_IMAGE: &str = "I am ready for the image.";

/// Returns the messages as the template can take them. `description` is of tools that it does not list itself.
pub(super) fn arrange(mut messages: Vec<Message>, traits: &Traits, description: Option<String>) -> Vec<Message> {
    let leading = messages.iter().take_while(|message| message.role == "system").count();
    let mut turns = messages.split_off(leading);
    if !traits.several_systems && leading > 1 {
        let mut joined = Vec::new();
        messages.into_iter().for_each(|message| message.join(&mut joined));
        messages = joined;
    }
    match (messages.last_mut(), description) {
        (Some(system), Some(description)) => system.append(PARAGRAPH, &description),
        (None, Some(description)) => messages.push(Message::new("system", description)),
        (_, None) => {}
    }
    if !traits.parallel_calls {
        turns = one_call_a_turn(&turns);
    }
    if traits.calls.is_none() {
        turns.iter_mut().for_each(|turn| write_calls(turn, &traits.format));
    }
    if !traits.result_images && traits.result_role.is_some() {
        turns = images_after_results(&turns);
    }
    turns = as_users_text(turns, traits);
    let ends_in_result = turns.last().is_some_and(|last| last.role == "tool");
    let is_shown = traits.system && (traits.system_before_result || !ends_in_result);
    messages.append(&mut turns);
    if is_shown { messages } else { as_users_text(messages, &Traits { system: false, ..*traits }) }
}

fn write_calls(turn: &mut Message, format: &ToolCallFormat) {
    let calls = std::mem::take(&mut turn.tool_calls);
    let calls: Vec<_> = calls.iter().map(|call| (call.name.as_str(), call.parsed_arguments())).collect();
    if !calls.is_empty() {
        turn.append("\n", &format.write(&calls));
    }
}

/// Moves the images of each run of results to a turn of the user that follows it.
fn images_after_results(messages: &[Message]) -> Vec<Message> {
    let mut turns = Vec::new();
    for run in messages.chunk_by(|_, next| next.role == "tool" || next.role == "system") {
        let mut bringer = Message::new("user", "");
        for mut message in run.iter().cloned() {
            if message.role == "tool" && !message.images.is_empty() {
                message.replace_images(IMAGE_FOLLOWS).into_iter().for_each(|image| bringer.push_image(image));
            }
            turns.push(message);
        }
        turns.extend(Some(bringer).filter(|bringer| !bringer.is_blank()));
    }
    turns
}

/// Makes the user's text of the system messages and the results that the template has no place for. They stay where
/// they are, so that the prompt before them is still in the prefix cache. Each shares a turn with the user's text
/// beside it, since many templates want turns to alternate.
fn as_users_text(messages: Vec<Message>, traits: &Traits) -> Vec<Message> {
    let (mut turns, mut gap_after) = (Vec::<Message>::new(), None);
    let mut has_thought = false;
    for mut message in results_first(messages, traits) {
        has_thought = has_thought && message.role != "user" || message.reasoning.is_some();
        // A turn of the user would drop the thoughts of a task that is still under way, and its cached prefix with them.
        let joins_result = !traits.user_after_result || has_thought && !traits.keeps_thoughts;
        let gap = match message.role.as_str() {
            "system" if !traits.late_system || !traits.system => Some(PARAGRAPH),
            "tool" if traits.result_role.is_none() => {
                let result = std::mem::replace(&mut message, Message::new("tool", "<tool_response>"));
                message.extend("\n", &result);
                message.append("\n", "</tool_response>");
                Some("\n")
            }
            _ => None,
        };
        if gap.is_some() {
            message = Message { images: message.images, ..Message::new("user", message.content) };
        }
        let shared = gap.max(gap_after).or((!traits.repeated_user).then_some(PARAGRAPH));
        match (turns.last_mut().filter(|_| message.role == "user"), shared) {
            (Some(last), Some(gap)) if last.role == "user" => last.extend(gap, &message),
            (Some(last), _) if last.role == "tool" && joins_result && message.images.is_empty() => {
                last.append(PARAGRAPH, &message.content);
            }
            (Some(last), _) if last.role == "tool" && !traits.user_after_result => {
                turns.extend([Message::new("assistant", AWAITS_IMAGE), message]);
            }
            _ => turns.push(message),
        }
        gap_after = gap;
    }
    turns
}

/// Moves a system message that will be the user's text behind the results that follow it, since those must follow
/// their calls.
fn results_first(mut messages: Vec<Message>, traits: &Traits) -> Vec<Message> {
    if !traits.late_system {
        let is_in_run = |_: &Message, next: &Message| next.role == "tool" || next.role == "system";
        messages.chunk_by_mut(is_in_run).for_each(|run| run[1..].sort_by_key(|message| message.role == "system"));
    }
    messages
}

/// Gives each call a turn of its own, followed by its result.
fn one_call_a_turn(messages: &[Message]) -> Vec<Message> {
    let mut turns = Vec::new();
    for group in messages.chunk_by(|_, next| next.role == "tool" || next.role == "system") {
        let (asking, results) = (&group[0], &group[1..]);
        if asking.tool_calls.len() < 2 {
            turns.extend_from_slice(group);
            continue;
        }
        // Some clients give several calls one id, and their results are then in the calls' order.
        let mut indexes = HashMap::<_, Vec<usize>>::new();
        for (index, result) in results.iter().enumerate().rev() {
            indexes.entry(result.tool_call_id.as_ref()).or_default().push(index);
        }
        let mut results: Vec<_> = results.iter().cloned().map(Some).collect();
        let mut turn = Message { tool_calls: Vec::new(), ..asking.clone() };
        for call in &asking.tool_calls {
            turn.tool_calls.push(call.clone());
            turns.push(std::mem::replace(&mut turn, Message::new("assistant", "")));
            turns.extend(indexes.get_mut(&Some(&call.id)).and_then(Vec::pop).and_then(|index| results[index].take()));
        }
        turns.extend(results.into_iter().flatten());
    }
    turns
}
