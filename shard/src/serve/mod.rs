//! The life of a shard process: load the model, answer steps, and end when the socket closes.

mod adapter_loader;
mod cpu;
mod gpu;
mod setup;

use std::io::{self, BufReader, ErrorKind};
use std::mem::replace;
use std::os::unix::net::UnixStream;

use penstock_kernels::Backend;
use penstock_protocol::{CacheSize, Device, Frame, FromShard, LoadError, Setup, ToShard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use self::adapter_loader::AdapterLoader;
use crate::Worker;

/// A pause that is longer than any between the steps of a running batch.
const IDLE: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };

pub fn serve(socket: UnixStream) -> io::Result<()> {
    Link { socket: BufReader::new(socket), frame: Frame::default() }.serve().or_else(|error| match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    })
}

/// The connection to the launcher, and later to the router.
struct Link {
    socket: BufReader<UnixStream>,
    frame: Frame,
}

impl Link {
    fn send(&mut self, message: FromShard) -> io::Result<()> {
        self.frame.send(self.socket.get_mut(), &message)
    }

    fn receive(&mut self) -> io::Result<ToShard> {
        self.frame.receive(&mut self.socket)
    }

    /// Waits for the next message to begin, and returns whether the `time` ran out first.
    fn is_quiet_for(&self, time: Timespec) -> bool {
        let socket = &mut [PollFd::new(self.socket.get_ref(), PollFlags::IN)];
        self.socket.buffer().is_empty() && poll(socket, Some(&time)) == Ok(0)
    }

    fn serve(&mut self) -> io::Result<()> {
        let ToShard::Load(setup) = self.receive()? else { return Err(out_of_order()) };
        match &setup.device {
            Device::Cpu(compute) if compute.kernels.as_deref() == Some(cpu::REFERENCE) => {
                self.answer_steps(&setup, cpu::load_reference(&setup))
            }
            Device::Cpu(compute) => self.answer_steps(&setup, cpu::load(&setup, compute)),
            Device::Gpu(gpu) => {
                let (warm, free) = match gpu::warm_up(&setup, gpu) {
                    Ok(warm) => warm,
                    Err(error) => return self.send(FromShard::LoadFailed(error)),
                };
                self.send(FromShard::WarmedUp(free))?;
                let ToShard::AllocateCache(size) = self.receive()? else { return Err(out_of_order()) };
                self.answer_steps(&setup, warm.with_cache(size).map(|worker| (worker, "cuda")))
            }
        }
    }

    /// Reports how the load went, and then serves steps. `loaded` has the worker and the name of its kernels.
    fn answer_steps<B: Backend>(
        &mut self,
        setup: &Setup,
        loaded: Result<(Worker<B>, &str), LoadError>,
    ) -> io::Result<()> {
        let with_loader =
            |loaded| Ok((loaded, setup.serves_adapters.then(|| AdapterLoader::start(setup)).transpose()?));
        let ((mut worker, kernels), mut loader) = match loaded.and_then(with_loader) {
            Ok(loaded) => loaded,
            Err(error) => return self.send(FromShard::LoadFailed(error)),
        };
        self.send(FromShard::Ready { kernels: kernels.into() })?;
        let prefaults = matches!(&setup.device, Device::Cpu(compute) if compute.prefaults);
        loop {
            let message = self.receive()?;
            // A back end that queues its work keeps a step in flight until the next one comes, so the GPU never idles.
            let answers_now = !B::QUEUES || matches!(message, ToShard::Flush);
            match message {
                ToShard::Step(step) => {
                    let mut sent = Ok(());
                    let send = |message| sent = replace(&mut sent, Ok(())).and_then(|()| self.send(message));
                    worker.begin(step, send).map_err(io::Error::other)?;
                    sent?;
                }
                ToShard::Masks(masks) => worker.mask(&masks).map_err(io::Error::other)?,
                ToShard::Flush => {}
                ToShard::UseThreads(part) => {
                    worker.use_threads(part).map_err(io::Error::other)?;
                    continue;
                }
                ToShard::EmptyCache => {
                    let size = CacheSize { blocks: setup.size.blocks, slots: setup.size.slots };
                    worker.replace_cache(size).map_err(io::Error::other)?;
                    continue;
                }
                ToShard::Adapters(orders) => {
                    let ended = loader.as_mut().ok_or_else(out_of_order)?.follow(orders, &mut worker);
                    self.send(FromShard::Adapters(ended))?;
                }
                ToShard::Load(_) | ToShard::AllocateCache(_) => return Err(out_of_order()),
            }
            if answers_now && let Some(output) = worker.finish().map_err(io::Error::other)? {
                self.send(FromShard::Output(output))?;
            }
            if prefaults && worker.prefaults() && self.is_quiet_for(IDLE) {
                while worker.prefault() && self.is_quiet_for(Timespec::default()) {}
            }
        }
    }
}

fn out_of_order() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "a message came out of the protocol's order")
}
