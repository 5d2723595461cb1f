//! Standard error, behind a queue and a thread, so that a log that cannot be written costs nothing but its lines.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use filedescriptor::{FileDescriptor, StdioDescriptor};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::OFlags;
use rustix::io::Errno;

const THREAD: &str = "log";
/// How many bytes may wait for a slow reader.
const CAPACITY: usize = 1 << 20;
/// A reader that takes no line for this long has stalled, and is not waited for again until it takes one.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

struct Queue {
    lines: VecDeque<Vec<u8>>,
    /// The size of `lines`, and of the one that is being written.
    bytes: usize,
    /// Lines that were lost since the log last said so.
    lost: u64,
    is_stalled: bool,
    has_thread: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { lines: VecDeque::new(), bytes: 0, lost: 0, is_stalled: false, has_thread: false });
static QUEUED: Condvar = Condvar::new();
static WRITTEN: Condvar = Condvar::new();

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes one whole line with each write, and never fails.
#[derive(Clone, Copy)]
pub struct Stderr {
    flushes_each_line: bool,
}

impl Stderr {
    pub fn start(flushes_each_line: bool) -> Self {
        _ = reopen_nonblocking();
        let has_thread = std::thread::Builder::new().name(THREAD.into()).spawn(write_queued).is_ok();
        queue().has_thread = has_thread;
        Self { flushes_each_line }
    }
}

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = queue();
        if !queue.has_thread {
            // A process that can start no thread is about to end, and must be able to say why.
            _ = write_line(line);
        } else if queue.bytes < CAPACITY {
            queue.bytes += line.len();
            queue.lines.push_back(line.to_vec());
            QUEUED.notify_one();
        } else {
            queue.lost += 1;
        }
        drop(queue);
        // The writing thread would be waiting for itself.
        if self.flushes_each_line && std::thread::current().name() != Some(THREAD) {
            flush();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits for the queued lines to be written, for as long as the reader keeps taking them.
pub fn flush() {
    let mut queue = queue();
    while queue.bytes > 0 && !queue.is_stalled {
        let wait;
        (queue, wait) = WRITTEN.wait_timeout(queue, STALL_TIMEOUT).unwrap_or_else(PoisonError::into_inner);
        queue.is_stalled = wait.timed_out() && queue.bytes > 0;
    }
}

fn write_queued() {
    loop {
        let waited = QUEUED.wait_while(queue(), |queue| queue.lines.is_empty());
        let line = waited.unwrap_or_else(PoisonError::into_inner).lines.pop_front().unwrap_or_default();
        let is_written = write_line(&line).is_ok();
        let mut queue = queue();
        (queue.bytes, queue.is_stalled) = (queue.bytes - line.len(), false);
        queue.lost += u64::from(!is_written);
        let has_recovered = is_written && queue.bytes < CAPACITY / 2;
        let lost = if has_recovered { std::mem::take(&mut queue.lost) } else { 0 };
        drop(queue);
        WRITTEN.notify_all();
        if lost > 0 {
            tracing::warn!("{lost} log lines were lost, since standard error did not take them");
        }
    }
}

/// It leaves the lock of `io::stderr` alone, which a progress bar would wait for.
fn write_line(mut line: &[u8]) -> rustix::io::Result<()> {
    let stderr = io::stderr();
    while !line.is_empty() {
        match rustix::io::write(&stderr, line) {
            Ok(0) => return Err(Errno::IO),
            Ok(count) => line = &line[count..],
            Err(Errno::AGAIN | Errno::INTR) => _ = poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], None),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Progress bars and C libraries write past the queue, and must not wait either. The terminal or the pipe is opened
/// anew, since the flag would otherwise hold for every process that shares it, such as the shell.
fn reopen_nonblocking() -> io::Result<()> {
    const PATH: &str = "/proc/self/fd/2";
    if io::stderr().is_terminal() || std::fs::metadata(PATH)?.file_type().is_fifo() {
        let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
        let reopened = File::options().write(true).custom_flags(flags).open(PATH)?;
        FileDescriptor::redirect_stdio(&reopened, StdioDescriptor::Stderr).map_err(io::Error::other)?;
    }
    Ok(())
}
