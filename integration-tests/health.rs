//! `penstock health`.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::{Server, Tiny, assert_mentions, eventually};

/// The binary under a name of its own, as in a container, so that the other tests' servers are not its own.
struct Installed(TempDir);

struct Serving {
    process: Child,
    address: String,
}

impl Installed {
    fn new() -> Self {
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::fs::hard_link(env!("CARGO_BIN_EXE_penstock"), folder.path().join("penstock")).unwrap();
        Self(folder)
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.0.path().join("penstock"));
        command.env_clear().env("PORT", "0").args(arguments.split_whitespace());
        command
    }

    fn serve(&self, tiny: &Tiny, flags: &str) -> Serving {
        let mut command = self.command(&format!("--device cpu {flags} --model-id"));
        let mut process = command.arg(tiny.folder()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let address =
            log.find_map(|line| Some(line.split_once("listening on http://")?.1.split(',').next()?.to_owned()));
        Serving { process, address: address.expect("it starts") }
    }

    fn health(&self, flags: &str, variables: &[(&str, &str)]) -> (Option<i32>, String) {
        let output = self.command(&format!("health {flags}")).envs(variables.iter().copied()).output().unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    #[track_caller]
    fn assert_unhealthy(&self, flags: &str, words: &[&str]) {
        let (status, said) = self.health(flags, &[]);
        assert_eq!(status, Some(1), "{said}");
        assert_mentions(&said, words);
    }
}

impl Serving {
    fn port(&self) -> &str {
        self.address.rsplit_once(':').unwrap().1
    }

    fn ready(&self) -> (Option<i32>, String) {
        (Some(0), format!("ready: http://{}/health\n", self.address))
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[test]
fn it_finds_the_server_by_its_socket_whatever_the_variables_say_and_follows_it_down() {
    let (installed, tiny) = (Installed::new(), Tiny::new("llama"));
    installed.assert_unhealthy("", &["no server", "--port"]);

    let server = installed.serve(&tiny, "--hostname 127.0.0.2 --api-key secret --drain-delay 80");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = silent.local_addr().unwrap();
    let (port, proxy) = (silent.port().to_string(), format!("http://{silent}"));
    let misleading = [("PORT", &*port), ("HOSTNAME", "7499e2c9d3b5"), ("http_proxy", &proxy), ("ALL_PROXY", &proxy)];
    assert_eq!(installed.health("--timeout 60", &misleading), server.ready());
    installed.assert_unhealthy(&format!("--port {port} --timeout 0.1"), &[&proxy, "does not answer"]);

    Server::signal(server.process.id(), Signal::TERM);
    eventually("it is not ready", || installed.health("", &[]).0 == Some(1));
    installed.assert_unhealthy("--timeout 60", &["503", "stopping"]);
    assert_eq!(installed.health("--live --timeout 60", &[]).0, Some(0));
}

#[test]
fn of_several_servers_it_asks_the_one_that_is_named() {
    let (installed, tiny) = (Installed::new(), Tiny::new("llama"));
    let [first, second] = ["127.0.0.1", "127.0.0.2"].map(|host| installed.serve(&tiny, &format!("--hostname {host}")));
    installed.assert_unhealthy("", &[&first.address, &second.address, "--port"]);
    assert_eq!(installed.health("--timeout 60", &[("PORT", first.port())]), first.ready());
    assert_eq!(installed.health(&format!("--timeout 60 -p {}", second.port()), &[]), second.ready());
}
