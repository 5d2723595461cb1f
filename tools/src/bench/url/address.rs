//! From the URL that a user gives to the routes of the server.

use std::net::IpAddr;

use penstock_protocol::LoadError;
use reqwest::Url;

pub struct Address {
    pub models: Url,
    pub generate: Url,
    pub chat: bool,
}

impl Address {
    /// No error quotes `text`, which may hold a secret.
    pub fn new(text: &str, chat: bool) -> Result<Self, LoadError> {
        let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme())).ok_or_else(|| {
            LoadError::new("--url is no http or https address", "Write it as http://HOST:PORT, with or without /v1.")
        })?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(LoadError::new("--url holds a user or a password", "Give the key as --api-key or API_KEY."));
        }
        let path = url.path().trim_end_matches('/');
        let (base, chat) = match (path.strip_suffix("/chat/completions"), path.strip_suffix("/completions")) {
            (Some(base), _) => (base.to_owned(), true),
            (None, Some(_)) if chat => {
                let remedy = "Leave out --chat, or end the address at /v1.";
                return Err(LoadError::new("--url names the route for completions, and --chat another", remedy));
            }
            (None, Some(base)) => (base.to_owned(), false),
            (None, None) => (format!("{}/v1", path.strip_suffix("/v1").unwrap_or(path)), chat),
        };
        let route = |route: &str| {
            let mut url = url.clone();
            url.set_path(&format!("{base}/{route}"));
            url
        };
        Ok(Self {
            models: route("models"),
            generate: route(if chat { "chat/completions" } else { "completions" }),
            chat,
        })
    }

    pub fn is_loopback(&self) -> bool {
        let host = self.generate.host_str().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified())
    }
}

/// The URL to print. It leaves out the query, where some services take their key.
pub fn shown(url: &Url) -> String {
    url.origin().ascii_serialization() + url.path()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_may_end_before_v1_at_it_or_at_a_route() {
        for (text, chat, generate, models) in [
            ("http://h:1", false, "http://h:1/v1/completions", "http://h:1/v1/models"),
            ("http://h/v1/", true, "http://h/v1/chat/completions", "http://h/v1/models"),
            ("https://h/a/?k=1", false, "https://h/a/v1/completions?k=1", "https://h/a/v1/models?k=1"),
            ("http://h/v3/chat/completions", false, "http://h/v3/chat/completions", "http://h/v3/models"),
            ("http://h/completions", false, "http://h/completions", "http://h/models"),
        ] {
            let address = Address::new(text, chat).unwrap();
            assert_eq!((address.generate.as_str(), address.models.as_str()), (generate, models));
            assert_eq!(address.chat, generate.contains("chat"));
            assert!(!shown(&address.generate).contains('?'));
        }
    }
}
