//! This binary as a server on loopback, and its client.

use std::collections::HashMap;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::Duration;

use penstock_protocol::Token;
use reqwest::Client;
use serde::Deserialize;
use serde_json::json;
use tokio::time::sleep;

use super::agreement::{Position, Reply, TOP};
use crate::harness::{Fallible, Host, Process};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Server {
    url: String,
    client: Client,
}

#[derive(Deserialize)]
struct Chunk {
    choices: Vec<Choice>,
}

#[derive(Deserialize)]
struct Choice {
    index: usize,
    logprobs: Logprobs,
}

#[derive(Deserialize)]
struct Logprobs {
    tokens: Vec<String>,
    top_logprobs: Vec<HashMap<String, f64>>,
}

impl Server {
    /// Waits until it is ready. Its `process` is left with the caller, who needs its log even if this is cut short.
    pub async fn start(host: Host, model: &Path, flags: &str, process: &mut Option<Process>) -> Fallible<Self> {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let mut server = host.command(std::env::current_exe()?);
        server.args(["--hostname", &address.ip().to_string(), "--port", &address.port().to_string()]);
        // A restart would hide a shard's death from the client.
        server.args(["--max-restarts", "0", "--model-id"]).arg(model).args(flags.split_whitespace());
        let (url, client) = (format!("http://{address}"), Client::builder().no_proxy().build()?);
        let process = process.insert(Process::spawn(server)?);
        let healthy = async {
            while !client.get(format!("{url}/health")).send().await.is_ok_and(|reply| reply.status().is_success()) {
                sleep(POLL_INTERVAL).await;
            }
        };
        let status = tokio::select! {
            () = healthy => return Ok(Self { url, client }),
            status = process.wait() => status?,
        };
        let log = process.output()?;
        let reason = log.split_once("ERROR").map_or("", |(_, reason)| reason);
        Err(format!("the server ended with {status} before it was ready:{reason}").into())
    }

    /// Streams a greedy reply to each prompt, all in one request. It also gives the most that were under way at once.
    pub async fn generate(&self, prompts: &[Vec<Token>], new_tokens: usize) -> Fallible<(Vec<Reply>, usize)> {
        let body = json!({
            "prompt": prompts, "max_tokens": new_tokens, "ignore_eos": true, "temperature": 0, "logprobs": TOP,
            "stream": true,
        });
        let reply = self.client.post(format!("{}/v1/completions", self.url)).json(&body).send().await?;
        match (reply.status(), reply.text().await?) {
            (status, events) if status.is_success() => read(&events, prompts.len(), new_tokens),
            (status, text) => Err(format!("the server answered {status}: {text}").into()),
        }
    }
}

fn read(events: &str, prompts: usize, new_tokens: usize) -> Fallible<(Vec<Reply>, usize)> {
    let (mut replies, mut max_concurrent) = (vec![Reply::new(); prompts], 0);
    let events = events.lines().filter_map(|line| line.strip_prefix("data:")).map(str::trim);
    for event in events.take_while(|&event| event != "[DONE]") {
        // A logprob that is not finite is null, and fails here too.
        let chunk: Chunk = serde_json::from_str(event).map_err(|error| format!("{error}, in the event {event}"))?;
        for Choice { index, logprobs: Logprobs { tokens, top_logprobs } } in chunk.choices {
            let reply = replies.get_mut(index).ok_or("the stream has a reply to no prompt")?;
            reply.extend(tokens.into_iter().zip(top_logprobs).map(|(token, top)| Position { token, top }));
        }
        max_concurrent =
            max_concurrent.max(replies.iter().filter(|reply| (1..new_tokens).contains(&reply.len())).count());
    }
    match replies.iter().position(|reply| reply.len() != new_tokens) {
        Some(index) => Err(format!("reply {index} has {} tokens, not {new_tokens}", replies[index].len()).into()),
        None => Ok((replies, max_concurrent)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_must_bring_every_token_with_finite_logprobs() {
        let event = |index: usize, logprob: &str| {
            let logprobs = format!(r#"{{"tokens": ["a"], "top_logprobs": [{{"a": {logprob}}}]}}"#);
            format!("data: {{\"choices\": [{{\"index\": {index}, \"logprobs\": {logprobs}}}]}}\n\n")
        };
        let read = |order: &[usize], logprob| {
            let events: String = order.iter().map(|&index| event(index, logprob)).collect();
            read(&events, 2, 2).map(|(_, at_once)| at_once).map_err(|error| error.to_string())
        };
        assert_eq!([read(&[0, 1, 0, 1], "-1"), read(&[0, 0, 1, 1], "-1")], [Ok(2), Ok(1)]);
        assert_eq!(read(&[0, 1, 0], "-1"), Err("reply 1 has 1 tokens, not 2".into()));
        assert!(read(&[0, 1, 0, 1], "null").unwrap_err().contains("null"));
    }
}
