//! Why a request to the hub, or a download, failed.

use std::time::Duration;

use reqwest::StatusCode;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("it answered {status}{}", asked_pause(retry_after))]
    Status { status: StatusCode, retry_after: Option<Duration> },
    /// The connection failed or broke off, or the answer made no sense.
    #[error("{0}")]
    Transfer(String),
    #[error("the download is damaged: it does not have the hub's hash, {hash}")]
    Damaged { hash: String },
    /// `?` makes this of any I/O error, so one from the network must go through [`Failure::transfer`].
    #[error(transparent)]
    Disk(#[from] std::io::Error),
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

fn asked_pause(pause: &Option<Duration>) -> String {
    pause.filter(|it| !it.is_zero()).map_or(String::new(), |pause| format!(", and asks for a pause of {pause:?}"))
}
