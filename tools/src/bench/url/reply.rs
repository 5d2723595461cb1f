//! From the events of one stream to the times of its tokens.

use std::time::Duration;

use serde_json::Value;

use super::failure::{Cause, Failure};
use super::sse::Event;

/// Where a choice may hold what was generated.
const TEXTS: [&str; 4] = ["/text", "/delta/content", "/delta/reasoning_content", "/delta/reasoning"];

/// Its times count from the moment when the request was due.
pub struct Reply {
    /// When each chunk with tokens arrived. There is at least one.
    pub arrivals: Vec<Duration>,
    pub end: Duration,
    pub usage: Usage,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: Option<u32>,
    pub cached: Option<u32>,
    pub output: Option<u32>,
}

impl Reply {
    pub fn output_tokens(&self) -> usize {
        self.usage.output.map_or(self.arrivals.len(), |tokens| tokens as usize)
    }
}

/// The variants are ordered from the likeliest to be a token to the least likely.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Chunk {
    Text,
    /// A special token, a part of a character, or a keep-alive.
    Blank,
    /// Some servers send the finish reason with the last token, and others after it.
    BlankFinish,
    /// A chat's role, which may be sent before the prompt is read.
    Role,
}

#[derive(Default)]
pub struct StreamTimer {
    chunks: Vec<(Duration, Chunk)>,
    usage: Usage,
    has_finish_reason: bool,
    pub is_done: bool,
}

impl StreamTimer {
    pub fn read(&mut self, event: Event, at: Duration) -> Result<(), Failure> {
        match event.name.as_str() {
            _ if self.is_done => return Ok(()),
            "error" => return Err(Failure::from_body(Cause::ErrorEvent, &event.data)),
            "" | "message" => {}
            _ => return Ok(()),
        }
        if event.data == "[DONE]" {
            self.is_done = true;
            return Ok(());
        }
        let Ok(chunk @ Value::Object(_)) = serde_json::from_str(&event.data) else {
            return Err(Failure::new(Cause::BadEvent, format!("this is no JSON object: {}", event.data)));
        };
        if !chunk["error"].is_null() || chunk["object"] == "error" {
            return Err(Failure::from_body(Cause::ErrorEvent, &event.data));
        }
        // A server may send running totals, so the last stands.
        let count = |place: &str| chunk["usage"].pointer(place)?.as_u64()?.try_into().ok();
        self.usage = Usage {
            prompt: count("/prompt_tokens").or(self.usage.prompt),
            cached: count("/prompt_tokens_details/cached_tokens").or(self.usage.cached),
            output: count("/completion_tokens").or(self.usage.output),
        };
        let Some(choice) = chunk["choices"].get(0) else { return Ok(()) };
        let text = |place: &str| choice.pointer(place)?.as_str().filter(|text| !text.is_empty());
        let ending = text("/finish_reason");
        if let Some(ending @ ("error" | "abort")) = ending {
            return Err(Failure::new(Cause::ErrorEvent, format!("the finish reason is `{ending}`")));
        }
        self.has_finish_reason |= ending.is_some();
        let has_text =
            TEXTS.into_iter().any(|it| text(it).is_some()) || choice.pointer("/delta/tool_calls/0").is_some();
        let kind = match (has_text, ending, text("/delta/role")) {
            (true, ..) => Chunk::Text,
            (_, Some(_), _) => Chunk::BlankFinish,
            (_, _, Some(_)) if self.chunks.is_empty() => Chunk::Role,
            _ => Chunk::Blank,
        };
        self.chunks.push((at, kind));
        Ok(())
    }

    pub fn finish(self, end: Duration) -> Result<Reply, Failure> {
        if !self.is_done && !self.has_finish_reason {
            return Err(Failure::new(Cause::CutShort, "the stream ended without a finish reason or [DONE]"));
        }
        let Some(&(last, _)) = self.chunks.last() else {
            return Err(Failure::new(Cause::CutShort, "the stream held no choice"));
        };
        // A count of zero tokens for a reply that has text is only a placeholder.
        let has_text = self.chunks.iter().any(|(_, kind)| *kind == Chunk::Text);
        let output = self.usage.output.filter(|&tokens| tokens > 0 || !has_text);
        let usage = Usage { output, prompt: self.usage.prompt.filter(|&tokens| tokens > 0), ..self.usage };
        // Chunks without text are tokens only if the server's count then comes out exactly.
        let up_to = |most: Chunk| self.chunks.iter().filter(move |(_, kind)| *kind <= most).map(|(at, _)| *at);
        let adds_up = |&most: &Chunk| output.is_some_and(|tokens| up_to(most).count() == tokens as usize);
        let most = [Chunk::Blank, Chunk::BlankFinish].into_iter().find(adds_up).unwrap_or(Chunk::Text);
        let arrivals: Vec<Duration> = up_to(most).collect();
        Ok(Reply { arrivals: if arrivals.is_empty() { vec![last] } else { arrivals }, end, usage })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A chunk a second: the **r**ole, **t**ext, a **b**lank or the **e**nding. It gives the tokens and their seconds.
    fn read(chunks: &str, usage: Option<u32>) -> (usize, Vec<u64>) {
        let choice = |letter| match letter {
            'r' => json!({"delta": {"role": "assistant", "content": ""}}),
            't' => json!({"delta": {"role": "assistant", "content": "a"}, "finish_reason": ""}),
            'b' => json!({"text": "", "finish_reason": null}),
            _ => json!({"delta": {}, "finish_reason": "length"}),
        };
        let chunks = chunks.chars().map(|letter| json!({"choices": [choice(letter)], "usage": null}));
        let mut timer = StreamTimer::default();
        for (second, chunk) in (0..).zip(chunks.chain([json!({"choices": [], "usage": {"completion_tokens": usage}})]))
        {
            timer.read(Event { name: String::new(), data: chunk.to_string() }, Duration::from_secs(second)).unwrap();
        }
        let reply = timer.finish(Duration::MAX).unwrap();
        (reply.output_tokens(), reply.arrivals.iter().map(Duration::as_secs).collect())
    }

    #[test]
    fn a_chunk_without_text_is_a_token_only_if_the_usage_says_so() {
        assert_eq!(read("rtte", Some(2)), (2, vec![1, 2]));
        assert_eq!(read("btbe", Some(4)), (4, vec![0, 1, 2, 3]));
        assert_eq!(read("rbtbe", Some(3)), (3, vec![1, 2, 3]));
        assert_eq!(read("rbtte", Some(9)), (9, vec![2, 3]));
        assert_eq!(read("rtte", Some(4)), (4, vec![1, 2]));
        assert_eq!(read("rbtte", None), (2, vec![2, 3]));
        assert_eq!(read("rtte", Some(0)), (2, vec![1, 2]));
        assert_eq!(read("re", Some(0)), (0, vec![1]));
    }
}
