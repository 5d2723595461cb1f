//! The life of a shard process: load the model, answer steps, and end when the socket closes.

mod cpu;
mod gpu;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;

use penstock_kernels::Backend;
use penstock_model::Model;
use penstock_protocol::{Extras, Folders, Frame, LoadError, Peers, PoolingInput, Setup, Step};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Worker;
use crate::forward::Encoder;

struct Link {
    socket: BufReader<UnixStream>,
    frame: Frame,
}

impl Link {
    fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::new(socket), frame: Frame::default() }
    }

    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.socket.get_mut().write_all(self.frame.encode(message)?)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.frame.receive(&mut self.socket)
    }
}

pub fn serve(socket: UnixStream) -> io::Result<()> {
    cpu::converse(&mut Link::new(socket)).or_else(unless_closed)
}

pub fn serve_on_gpu(socket: UnixStream) -> io::Result<()> {
    gpu::converse(&mut Link::new(socket)).or_else(unless_closed)
}

fn unless_closed(error: io::Error) -> io::Result<()> {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    }
}

/// Leaves `step` in flight, and answers the one that was.
fn begin<B: Backend>(worker: &mut Worker<B>, step: Step, link: &mut Link) -> io::Result<()> {
    let (masked, mut sent) = (step.masked, Ok(()));
    worker.begin(step, |output| sent = link.send(&output)).map_err(io::Error::other)?;
    sent?;
    if masked { worker.mask(&link.receive()?).map_err(io::Error::other) } else { Ok(()) }
}

/// Answers the step in flight.
fn finish<B: Backend>(worker: &mut Worker<B>, link: &mut Link) -> io::Result<()> {
    worker.finish().map_err(io::Error::other)?.map_or(Ok(()), |output| link.send(&output))
}

/// The life of a shard whose model has only an encoder, once it is ready.
fn answer_passages<B: Backend>(mut encoder: Encoder<B>, link: &mut Link) -> io::Result<()> {
    loop {
        let passages: Vec<PoolingInput> = link.receive()?;
        link.send(&encoder.step(&passages).map_err(io::Error::other)?)?;
    }
}

/// A model on its back end.
enum Loaded<B: Backend> {
    Generator(Box<Worker<B>>),
    Encoder(Box<Encoder<B>>),
}

impl<B: Backend> Loaded<B> {
    fn new(backend: B, model: &Model, draft: Option<&Model>, setup: &Setup) -> Result<Self, LoadError> {
        let loaded = match model.head() {
            Some(_) => Worker::with_draft(backend, model, draft, setup).map(|worker| Self::Generator(worker.into())),
            None => Encoder::new(backend, model, setup).map(|encoder| Self::Encoder(encoder.into())),
        };
        loaded.map_err(load_error)
    }
}

/// This shard's part of the model, and of the draft model.
fn open_models(setup: &Setup, extras: &Extras) -> Result<(Model, Option<Model>), LoadError> {
    let open = |folders: &Folders| -> Result<Model, LoadError> {
        let model = Model::open(folders, setup.precision)?.quantized(extras.quantization);
        Ok(match &setup.peers {
            Some(peers) => model.for_shard(peers.rank, peers.ranks),
            None => model,
        })
    };
    Ok((open(&setup.folders)?, extras.draft.as_ref().map(open).transpose()?))
}

fn shared_file(peers: &Peers) -> Result<File, LoadError> {
    File::options().read(true).write(true).open(&peers.memory).map_err(|error| {
        LoadError::new(
            format!("a shard cannot open the memory that it shares: {error}"),
            "Check that /proc is mounted.",
        )
    })
}

fn load_error(error: penstock_kernels::Error) -> LoadError {
    use penstock_kernels::Error;
    let remedy = match error {
        Error::Memory { .. } => {
            "Lower --max-batch-total-tokens, choose a 16-bit --dtype, or give the server more memory."
        }
        Error::GpuMemory { .. } => {
            "Lower --max-batch-prefill-tokens or --max-concurrent-requests, which size a step's buffers, choose a 16-bit \
             --dtype, raise --num-shard, or free the GPU of other programs."
        }
        Error::Gpu(_) => "Run `penstock selftest --device cuda`, or serve with --device cpu.",
        Error::Threads(_) => "Lower --threads, or raise the limit on the number of processes.",
        Error::Read(_) => "Check that the weight files are readable, and that nothing is writing to them.",
    };
    LoadError::new(format!("the shard could not load the model: {error}"), remedy)
}
