//! Why a request to the hub, or a download, failed.

use std::time::Duration;

use reqwest::StatusCode;

#[derive(Debug)]
pub(super) enum Failure {
    Status {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    /// The connection failed or broke off, or the answer made no sense.
    Transfer(String),
    /// The download does not have the hash that the hub gave for it.
    Damaged {
        hash: String,
    },
    Disk(std::io::Error),
}

impl Failure {
    pub(super) fn status(&self) -> Option<StatusCode> {
        if let Failure::Status { status, .. } = self { Some(*status) } else { None }
    }

    /// Whether the same request may work later.
    pub(super) fn is_retryable(&self) -> bool {
        match self {
            Failure::Status { status, .. } => status.is_server_error() || [408, 429].contains(&status.as_u16()),
            Failure::Transfer(_) => true,
            Failure::Damaged { .. } | Failure::Disk(_) => false,
        }
    }

    /// It keeps the error's causes and drops its URL, which may be signed.
    pub(super) fn transfer(error: &(dyn std::error::Error + 'static)) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        let words = causes.map(|cause| cause.to_string().split(" for url").next().unwrap_or_default().to_owned());
        Failure::Transfer(words.collect::<Vec<_>>().join(": "))
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Failure::Status { status, retry_after: Some(pause) } if !pause.is_zero() => {
                write!(f, "it answered {status}, and asks for a pause of {pause:?}")
            }
            Failure::Damaged { hash } => write!(f, "the download is damaged: it does not have the hub's hash, {hash}"),
            Failure::Status { status, .. } => write!(f, "it answered {status}"),
            Failure::Transfer(why) => f.write_str(why),
            Failure::Disk(error) => error.fmt(f),
        }
    }
}
