//! Loads adapters while steps go on. A thread reads them, and the worker packs a few matrices between two steps.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::time::Instant;

use penstock_kernels::{Adapter, Backend, LoraWeights};
use penstock_model::{AdapterFiles, Model};
use penstock_protocol::{AdapterFailure, AdapterId, AdapterLoads, AdapterOrders, Device, LoadError, Setup};

use super::setup::open_model;
use crate::Worker;

/// The reader runs this many matrices ahead of the worker at most.
const READ_AHEAD: usize = 64;

/// Adapters are read one after another.
enum Piece {
    Lora(usize, LoraWeights),
    End(AdapterId, Result<(), AdapterFailure>),
}

pub(super) struct AdapterLoader<B: Backend> {
    orders: Sender<(AdapterId, PathBuf)>,
    pieces: Receiver<Piece>,
    /// What has been packed of the current adapter.
    packed: Result<Adapter<B::Lora>, AdapterFailure>,
}

impl<B: Backend> AdapterLoader<B> {
    /// It opens the base now, since an archive's files are removed once the shards are ready.
    pub(super) fn start(setup: &Setup) -> Result<Self, LoadError> {
        let base = open_model(setup, &setup.folders)?;
        let base = if let Device::Gpu(_) = setup.device { base.on_gpu() } else { base };
        let place = setup.peers.as_ref().map_or([0, 1], |peers| [peers.rank, peers.ranks]);
        let ((orders, inbox), (outbox, pieces)) = (channel::<(AdapterId, PathBuf)>(), sync_channel(READ_AHEAD));
        let read_all = move || {
            for (id, folder) in inbox {
                let read = catch_unwind(AssertUnwindSafe(|| read(&base, place, id, &folder, &outbox)));
                let failed = || refusal("its reader failed", "Report this fault, with the server's log.");
                _ = outbox.send(Piece::End(id, read.unwrap_or_else(|_| Err(failed()))));
            }
        };
        std::thread::Builder::new().name("adapters".into()).spawn(read_all).map_err(|error| {
            LoadError::new(format!("a shard cannot start a thread: {error}"), "Raise the limit on processes.")
        })?;
        Ok(Self { orders, pieces, packed: Ok(Adapter::default()) })
    }

    pub(super) fn follow(&mut self, orders: AdapterOrders, worker: &mut Worker<B>) -> AdapterLoads {
        let (began, (backend, adapters), mut ended) = (Instant::now(), worker.adapters(), Vec::new());
        orders.unload.into_iter().for_each(|id| adapters.remove(id));
        orders.load.into_iter().for_each(|order| _ = self.orders.send(order));
        for piece in self.pieces.try_iter() {
            match (piece, &mut self.packed) {
                (Piece::Lora(site, lora), Ok(packed)) => {
                    if let Err(error) = adapters.pack(backend, site, &lora, packed) {
                        self.packed = Err(refusal(error, "Lower --lora-memory-bytes or --cuda-memory-fraction."));
                    }
                }
                (Piece::Lora(..), Err(_)) => {}
                (Piece::End(id, read), packed) => {
                    let packed = std::mem::replace(packed, Ok(Adapter::default()));
                    ended.push((id, read.and(packed).map(|adapter| adapters.insert(id, adapter))));
                }
            }
            if began.elapsed() >= orders.time {
                break;
            }
        }
        ended
    }
}

fn read(
    base: &Model,
    [rank, ranks]: [usize; 2],
    id: AdapterId,
    folder: &Path,
    to: &SyncSender<Piece>,
) -> Result<(), AdapterFailure> {
    let is_meant = |files: &AdapterFiles| files.identify() == Ok(id);
    let files = AdapterFiles::find(folder).ok().filter(is_meant).ok_or(AdapterFailure::Replaced)?;
    let sent = base.overlay(folder).map_err(AdapterFailure::Refused).and_then(|overlay| {
        overlay.read(rank, ranks).try_for_each(|piece| {
            let (site, lora) =
                piece.map_err(|error| refusal(error, "Save it again, from a run that did not diverge."))?;
            _ = to.send(Piece::Lora(site, lora));
            Ok(())
        })
    });
    // A file that was overwritten meanwhile may have given any fault, or a mix of two adapters.
    if files.are_unchanged() { sent } else { Err(AdapterFailure::Replaced) }
}

fn refusal(cause: impl ToString, remedy: &str) -> AdapterFailure {
    AdapterFailure::Refused(LoadError::new(cause.to_string(), remedy))
}
