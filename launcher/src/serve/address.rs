//! Where the server listens: on loopback, unless it is told otherwise.

use std::net::{IpAddr, Ipv4Addr};

use penstock_protocol::LoadError;
use tokio::net::lookup_host;

/// `flag` is `--hostname`, which comes before `HOSTNAME`, which comes before `default`.
pub async fn choose(flag: Option<&str>, default: IpAddr) -> Result<IpAddr, LoadError> {
    match (flag, std::env::var("HOSTNAME").unwrap_or_default().as_str()) {
        (Some(name), _) => resolve(name).await,
        (None, "localhost") => Ok(Ipv4Addr::LOCALHOST.into()),
        // Shells and container runtimes put the machine's name there, which is nobody's choice of an interface.
        (None, variable) => Ok(literal(variable).unwrap_or(default)),
    }
}

fn literal(text: &str) -> Option<IpAddr> {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text).parse().ok()
}

async fn resolve(name: &str) -> Result<IpAddr, LoadError> {
    if let Some(address) = literal(name) {
        return Ok(address);
    }
    let found = lookup_host((name, 0)).await.and_then(|found| {
        // A client that is given the name tries each of its addresses, while 127.0.0.1 is the one that people type.
        found.map(|it| it.ip()).min_by_key(IpAddr::is_ipv6).ok_or(std::io::ErrorKind::NotFound.into())
    });
    found.map_err(|error| {
        LoadError::new(
            format!("--hostname {name:?} cannot be resolved: {error}"),
            "Give a name or an IP address of this machine, with no port: localhost for itself alone, or 0.0.0.0 for \
             every interface.",
        )
    })
}
