//! The life of a shard process: load the model, answer steps, and end when the socket closes.

use std::io::{self, BufReader, ErrorKind};
use std::os::unix::net::UnixStream;

use penstock_kernels::Backend;
use penstock_kernels::cpu::{Cpu, Isa};
use penstock_kernels::reference::Reference;
use penstock_protocol::{LoadError, Ready, Setup, receive, send};

use crate::{Model, Worker};

const REFERENCE: &str = "reference";

pub fn serve(socket: UnixStream) -> io::Result<()> {
    match converse(&mut BufReader::new(socket)) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            ) =>
        {
            Ok(())
        }
        other => other,
    }
}

fn converse(link: &mut BufReader<UnixStream>) -> io::Result<()> {
    let setup: Setup = receive(link)?;
    if setup.compute.kernels.as_deref() == Some(REFERENCE) {
        return run(link, &setup, Ok((Reference, REFERENCE)));
    }
    let cpu = instruction_set(setup.compute.kernels.as_deref())
        .and_then(|isa| Ok((Cpu::new(isa, setup.compute.threads).map_err(load_error)?, isa.name())));
    run(link, &setup, cpu)
}

fn instruction_set(wanted: Option<&str>) -> Result<Isa, LoadError> {
    let available = Isa::available();
    available.iter().copied().find(|isa| wanted.is_none_or(|name| name == isa.name())).ok_or_else(|| {
        let names: Vec<&str> = available.iter().map(|isa| isa.name()).chain([REFERENCE]).collect();
        LoadError::new(
            format!("this processor has no `{}` kernels", wanted.unwrap_or_default()),
            format!("Unset PENSTOCK_KERNELS, or set it to one of: {}.", names.join(", ")),
        )
    })
}

fn run<B: Backend>(
    link: &mut BufReader<UnixStream>,
    setup: &Setup,
    backend: Result<(B, &str), LoadError>,
) -> io::Result<()> {
    let loaded = backend.and_then(|(backend, kernels)| {
        let model = Model::open(&setup.folders, setup.precision)?;
        Ok((Worker::new(backend, &model, setup).map_err(load_error)?, Ready { kernels: kernels.to_owned() }))
    });
    send(link.get_mut(), &loaded.as_ref().map(|(_, ready)| ready))?;
    let Ok((mut worker, _)) = loaded else { return Ok(()) };
    loop {
        let output = worker.step(receive(link)?).map_err(io::Error::other)?;
        send(link.get_mut(), &output)?;
    }
}

fn load_error(error: penstock_kernels::Error) -> LoadError {
    use penstock_kernels::Error;
    let remedy = match error {
        Error::Memory { .. } => {
            "Lower --max-batch-total-tokens, choose a 16-bit --dtype, or give the server more memory."
        }
        Error::Threads(_) => "Lower --threads, or raise the limit on the number of processes.",
        Error::Candle(_) => "Check that the weight files are readable, and that nothing is writing to them.",
    };
    LoadError::new(format!("the shard could not load the model: {error}"), remedy)
}
