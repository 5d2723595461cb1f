//! A child process whose output is kept, and that cannot outlast its deadline or its handle.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::{ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};
use tokio::time::{Duration, Instant, timeout, timeout_at};

/// Only the start and the end of a longer output are kept.
const MAX_OUTPUT_BYTES: u64 = 48 << 10;
/// A process that is stuck in the driver does not end even when it is killed.
const KILL_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Process {
    child: Child,
    /// The child leads a process group, so that its own children end with it.
    group: Pid,
    output: File,
}

pub struct Exit {
    /// None if the deadline came first.
    pub status: Option<ExitStatus>,
    /// Standard output and standard error together.
    pub output: String,
}

impl Process {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let output = tempfile::tempfile()?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
        let child = command.process_group(0).spawn()?;
        let group = child.id().and_then(|id| Pid::from_raw(id as i32)).expect("a child that is new has an id");
        Ok(Self { child, group, output })
    }

    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }

    pub fn terminate(&self) {
        if self.child.id().is_some() {
            _ = kill_process(self.group, Signal::TERM);
        }
    }

    /// Waits for it to end, and kills it if the `deadline` comes first.
    pub async fn finish(mut self, deadline: Option<Instant>) -> io::Result<Exit> {
        let status = match deadline {
            Some(deadline) => timeout_at(deadline, self.wait()).await.ok().transpose()?,
            None => Some(self.wait().await?),
        };
        self.kill();
        _ = timeout(KILL_TIMEOUT, self.wait()).await;
        Ok(Exit { status, output: self.output()? })
    }

    /// What it has written so far.
    pub fn output(&self) -> io::Result<String> {
        let read = |start: u64, bytes: u64| {
            let mut text = vec![0; bytes as usize];
            self.output.read_exact_at(&mut text, start).map(|()| String::from_utf8_lossy(&text).into_owned())
        };
        let (bytes, half) = (self.output.metadata()?.len(), MAX_OUTPUT_BYTES / 2);
        if bytes <= MAX_OUTPUT_BYTES {
            return read(0, bytes);
        }
        Ok(format!("{}\n[{} bytes are left out]\n{}", read(0, half)?, bytes - 2 * half, read(bytes - half, half)?))
    }

    fn kill(&self) {
        // Once it has been waited for, its pid may belong to another process.
        if self.child.id().is_some() {
            _ = kill_process_group(self.group, Signal::KILL);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Exit {
    /// Why it does not count as a success, with its last lines of output.
    pub fn error(&self) -> Option<String> {
        let mut lines: Vec<_> = self.output.lines().rev().filter(|line| !line.trim().is_empty()).take(2).collect();
        lines.reverse();
        match self.status {
            None => Some("it was cut short by its deadline".into()),
            Some(status) if status.success() => None,
            Some(status) => Some(format!("it ended with {status}: {}", lines.join(" "))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Process {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Process::spawn(command).unwrap()
    }

    #[tokio::test]
    async fn a_deadline_ends_the_process_and_its_children_and_keeps_their_output() {
        let process = shell("sleep 600 & echo $!; wait");
        while !process.output().unwrap().ends_with('\n') {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let ended = process.finish(Some(Instant::now())).await.unwrap();
        assert_eq!(ended.error().unwrap(), "it was cut short by its deadline");
        let stat = format!("/proc/{}/stat", ended.output.trim());
        while std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z")) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    #[tokio::test]
    async fn a_flood_of_output_keeps_its_start_and_its_end() {
        let ended = shell("seq 100000; exit 3").finish(None).await.unwrap();
        assert!(ended.output.starts_with("1\n2\n") && ended.output.len() < MAX_OUTPUT_BYTES as usize + 100);
        assert_eq!(ended.error().unwrap(), "it ended with exit status: 3: 99999 100000");
    }
}
