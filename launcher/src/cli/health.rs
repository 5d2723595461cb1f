//! `penstock health`: the image's health check.
//!
//! A health check gets the container's variables but not its arguments, so `PORT` may not be the port. The kernel is
//! asked where the server listens instead. The server cannot leave its address in a file, since the image must run with
//! no writable folder.

use std::collections::HashSet;
use std::error::Error;
use std::fs;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Args;
use penstock_protocol::LoadError;
use reqwest::StatusCode;
use reqwest::blocking::Client;

use crate::cli::flags::Seconds;
use crate::shard;

/// The state of a listening socket in /proc/net/tcp.
const LISTENING: &str = "0A";

#[derive(Args)]
pub struct HealthFlags {
    /// The server's port [default: the one that this program is serving on].
    #[arg(long, short)]
    port: Option<u16>,
    /// Ask only whether it is alive, as it still is while it restarts its shards, and during --drain-delay.
    #[arg(long)]
    live: bool,
    /// How long to wait for the answer. 0 is no limit.
    #[arg(long, value_name = "SECONDS", default_value = "5")]
    timeout: Seconds,
}

pub fn run(flags: &HealthFlags) -> Result<ExitCode, LoadError> {
    let (route, state) = if flags.live { ("/health/live", "alive") } else { ("/health", "ready") };
    let url = format!("http://{}{route}", choose(&servers(), flags.port)?);
    let client = Client::builder().no_proxy().tls_built_in_root_certs(false).timeout(flags.timeout.limit()).build();
    let reply = client.and_then(|client| client.get(&url).send()).map_err(|error| {
        let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let cause = format!("{url} does not answer: {}", causes.last().unwrap_or(&error));
        LoadError::new(cause, "The port opens once the model is loaded. See the server's log.")
    })?;
    if reply.status() != StatusCode::OK {
        let remedy = "The server may be restarting its shards, or stopping. See its log.";
        return Err(LoadError::new(format!("{url} answered {}", reply.status()), remedy));
    }
    _ = writeln!(std::io::stdout(), "{state}: {url}");
    Ok(ExitCode::SUCCESS)
}

fn choose(servers: &[SocketAddr], port: Option<u16>) -> Result<SocketAddr, LoadError> {
    let on = |port: u16| servers.iter().copied().find(|server| server.port() == port);
    match (port, servers) {
        (Some(port), _) => Ok(on(port).unwrap_or((Ipv4Addr::LOCALHOST, port).into())),
        (None, [only]) => Ok(*only),
        (None, []) => Err(LoadError::new(
            "no server of this program is listening",
            "The port opens once the model is loaded. For another user's server, or another copy's, give --port.",
        )),
        (None, _) => std::env::var("PORT").ok().and_then(|port| on(port.parse().ok()?)).ok_or_else(|| {
            LoadError::new(format!("several servers are listening: {servers:?}"), "Name one with --port.")
        }),
    }
}

/// Where to reach each server that was started from the same file as this process.
fn servers() -> Vec<SocketAddr> {
    let own = program(Path::new("/proc/self"));
    let launchers =
        entries(Path::new("/proc")).filter(|process| own.is_some() && program(process) == own && !is_shard(process));
    let open: HashSet<PathBuf> =
        launchers.flat_map(|process| entries(&process.join("fd"))).flat_map(fs::read_link).collect();
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default());
    let listeners = tables.iter().flat_map(|table| table.lines()).filter_map(listener);
    listeners.filter(|(_, socket)| open.contains(socket)).map(|(address, _)| address).collect()
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The file that a process was started from, even if an upgrade has replaced it.
fn program(process: &Path) -> Option<String> {
    let file = fs::read_link(process.join("exe")).ok()?;
    Some(file.to_string_lossy().trim_end_matches(" (deleted)").to_owned())
}

/// A shard on a GPU has NCCL's listeners.
fn is_shard(process: &Path) -> bool {
    let arguments = fs::read(process.join("cmdline")).unwrap_or_default();
    arguments.split(|&byte| byte == 0).nth(1) == Some(shard::COMMAND.as_bytes())
}

/// Where to reach the listener in a line of /proc/net/tcp or tcp6, and what a descriptor of it links to.
fn listener(line: &str) -> Option<(SocketAddr, PathBuf)> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { return None };
    let (host, port) = local.split_once(':')?;
    // The address is printed as 32-bit words in the machine's own order.
    let words = (0..host.len()).step_by(8).map(|at| u32::from_str_radix(host.get(at..at + 8)?, 16).ok());
    let bytes = words.map(|word| word.map(u32::to_ne_bytes)).collect::<Option<Vec<_>>>()?.concat();
    let host = match bytes[..] {
        [0, 0, 0, 0] => Ipv4Addr::LOCALHOST.into(),
        [a, b, c, d] => IpAddr::from([a, b, c, d]),
        _ if bytes == [0; 16] => Ipv6Addr::LOCALHOST.into(),
        _ => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
    };
    Some(((host, u16::from_str_radix(port, 16).ok()?).into(), format!("socket:[{inode}]").into()))
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_table_gives_an_address_that_can_be_reached() {
        let read = |local: &str, state: &str| {
            let line = format!("   0: {local} 00000000:0000 {state} 00000000:00000000 00:00000000 00000000 0 0 4711 1");
            listener(&line).map(|(address, socket)| format!("{address} {}", socket.display()))
        };
        for (local, address) in [
            ("00000000:0050", "127.0.0.1:80"),
            ("0700000A:1F90", "10.0.0.7:8080"),
            ("00000000000000000000000000000000:0BB8", "[::1]:3000"),
            ("000000FD000000000000000002010000:0BB8", "[fd00::102]:3000"),
        ] {
            assert_eq!(read(local, LISTENING), Some(format!("{address} socket:[4711]")));
        }
        assert_eq!([read("00000000:0050", "01"), read("0000000:0050", LISTENING)], [None, None]);
    }
}
