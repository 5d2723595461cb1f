//! Operations are kept as data until they are submitted, which allows three things.
//!
//! - An operation's output takes its type from its first reader, so a matmul's input is written in 16 bits at once.
//! - A small kernel can take in the launches before it.
//! - A CUDA graph is replayed only when the operations equal those that it was captured from, so it cannot be stale.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;

use super::blas::Blas;
use super::device::Device;
use super::graph::{Event, Graph};
use super::launch::Launch;
use super::nccl::Communicator;
use super::operation::Operation;
use super::params::Type;
use super::profile::Profiler;
use super::staging::{Place, SLOTS, Staging};
use crate::Result;

/// Names some operations that follow each other.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    submission: usize,
    first: usize,
    last: usize,
}

impl Ticket {
    pub(super) fn and(self, next: Ticket) -> Ticket {
        Ticket { last: next.last, ..self }
    }
}

/// The operations of a [`Backend::repeatable`](crate::Backend::repeatable).
struct Section {
    /// Its rows, and whether any has an adapter.
    key: (usize, bool),
    operations: Range<usize>,
}

#[derive(Default)]
struct Seen {
    operations: Vec<Operation>,
    graph: Option<Graph>,
}

pub(super) struct Queue {
    /// NCCL needs all ranks to capture and replay together. They do, since a warm rank's operations differ from one step
    /// to the next only as the steps do.
    ///
    /// The key is a section's. This field comes first, because NCCL must outlive the graphs that call it.
    seen: HashMap<(usize, bool), Seen>,
    pub(super) runner: Runner,
    pub(super) graph_launches: u64,
    pub(super) captures_at_once: bool,
    pub(super) waited: Duration,
    pub(super) profiler: Option<Profiler>,
    operations: Vec<Operation>,
    section: Option<Section>,
    /// Where the section starts, while it is being recorded.
    section_start: Option<usize>,
    /// Whether any row of that section has an adapter.
    pub(super) has_adapters: bool,
    /// A section's values, whose addresses follow from its rows alone.
    steady: Staging,
    loose: Staging,
    reports: Staging,
    /// For each slot, the end of the last submission that used it.
    done: Vec<Event>,
    submissions: usize,
}

pub(super) struct Runner {
    device: Rc<Device>,
    pub(super) blas: Blas,
    pub(super) peers: Option<Communicator>,
}

impl Runner {
    /// # Safety
    /// As for [`Queue::push`].
    unsafe fn run(&mut self, operations: &[Operation]) -> Result<()> {
        // A graph can overlap a kernel only with another, and NCCL may leave other work on the stream.
        let mut follows_kernel = false;
        for operation in operations {
            // SAFETY: the caller's.
            unsafe {
                match operation {
                    Operation::Launch(launch) if launch.is_empty() => continue,
                    Operation::Launch(launch) => launch.run(&self.device, follows_kernel)?,
                    Operation::Matmul(matmul) => self.blas.multiply(matmul, false)?,
                    Operation::Fp8Matmul(matmul) => self.blas.multiply(matmul, true)?,
                    Operation::Collective(it) => self.peers.as_ref().expect("a collective has peers").run(*it)?,
                }
            }
            follows_kernel = !matches!(operation, Operation::Collective(_));
        }
        Ok(())
    }
}

impl Queue {
    pub(super) fn new(device: &Rc<Device>) -> Result<Self> {
        Ok(Self {
            seen: HashMap::new(),
            runner: Runner { device: device.clone(), blas: Blas::new(device.clone())?, peers: None },
            graph_launches: 0,
            captures_at_once: false,
            waited: Duration::ZERO,
            profiler: None,
            operations: Vec::new(),
            section: None,
            section_start: None,
            has_adapters: false,
            steady: Staging::new(device, 2 << 20)?,
            loose: Staging::new(device, 8 << 20)?,
            reports: Staging::new(device, 1 << 20)?,
            done: (0..SLOTS).map(|_| Event::new(device, CU_EVENT_DISABLE_TIMING)).collect::<Result<_>>()?,
            submissions: 0,
        })
    }

    /// The number of the submission that is being gathered.
    pub(super) fn submission(&self) -> usize {
        self.submissions
    }

    fn slot(&self) -> usize {
        self.submissions % SLOTS
    }

    /// # Safety
    /// It stays within allocations that are live now, and within values staged since the last submission.
    pub(super) unsafe fn push(&mut self, operation: Operation) -> Ticket {
        let index = self.operations.len();
        self.operations.push(operation);
        Ticket { submission: self.submissions, first: index, last: index }
    }

    /// The newest operation, unless it was submitted or a section has begun or ended since.
    pub(super) fn newest(&mut self) -> Option<&mut Operation> {
        let border = self.section_start.or(self.section.as_ref().map(|it| it.operations.end)).unwrap_or(0);
        self.operations[border..].last_mut()
    }

    /// Takes back the [`Queue::newest`] operation, if it is a launch that `takes_in` accepts. The caller then does its
    /// work. No buffer may be left open to it.
    pub(super) fn take_launch<T>(&mut self, takes_in: impl FnOnce(&Launch) -> Option<T>) -> Option<T> {
        let Some(Operation::Launch(launch)) = self.newest() else { return None };
        takes_in(launch).inspect(|_| _ = self.operations.pop())
    }

    /// Takes a launch back, if it is the [`Queue::newest`].
    pub(super) fn withdraw(&mut self, Ticket { submission, first: index, .. }: Ticket) -> bool {
        let is_last = submission == self.submissions && index + 1 == self.operations.len();
        self.take_launch(|_| is_last.then_some(())).is_some()
    }

    /// Makes launches write their output as `kind` instead of float32, unless they were already submitted. Returns the
    /// type that they write.
    pub(super) fn retype(&mut self, Ticket { submission, first, last }: Ticket, kind: Type) -> Type {
        if submission != self.submissions {
            return Type::F32;
        }
        for operation in &mut self.operations[first..=last] {
            let output = if let Operation::Launch(launch) = operation { launch.output() } else { None };
            output.expect("only an output of any type is left open").kind = kind;
        }
        kind
    }

    /// Where the next submission finds `values`. Within a section, their number must follow from its rows.
    pub(super) fn stage<T: Copy>(&mut self, values: &[T]) -> Result<*const T> {
        let slot = self.slot();
        fill(if self.is_in_section() { &mut self.steady } else { &mut self.loose }, slot, values)
    }

    /// As [`Queue::stage`], for any number of values. Within a section, only other staged values may point to them.
    pub(super) fn stage_loosely<T: Copy>(&mut self, values: &[T]) -> Result<*const T> {
        let slot = self.slot();
        fill(&mut self.loose, slot, values)
    }

    /// Reserves words for the next submission to write. The host's copy may be read after [`Queue::wait_for`].
    pub(super) fn expect(&mut self, words: usize) -> Result<Place<u32>> {
        assert!(!self.is_in_section(), "a repeatable section cannot sample");
        self.reports.reserve(self.slot(), words)
    }

    pub(super) fn is_in_section(&self) -> bool {
        self.section_start.is_some()
    }

    pub(super) fn begin_section(&mut self) -> Result<()> {
        if self.section.is_some() || self.is_in_section() {
            self.submit()?;
        }
        (self.section_start, self.has_adapters) = (Some(self.operations.len()), false);
        Ok(())
    }

    pub(super) fn end_section(&mut self, rows: usize) {
        let key = (rows, self.has_adapters);
        self.section = self.section_start.take().map(|start| Section { key, operations: start..self.operations.len() });
    }

    pub(super) fn submit(&mut self) -> Result<()> {
        assert!(!self.is_in_section(), "a repeatable section cannot be submitted in parts");
        let section = self.section.take();
        if !self.operations.is_empty() {
            let sent = self.send(section.filter(|_| self.profiler.is_none()));
            // They are cleared after a failure too, since the memory that they use is freed below.
            self.operations.clear();
            self.submissions += 1;
            sent?;
            // The host is about to write to the next slot. With two steps in flight, the device has long left it.
            self.wait_for_slot(self.slot())?;
        }
        // SAFETY: no operation is left.
        unsafe { self.runner.device.free_retired() }
    }

    fn send(&mut self, section: Option<Section>) -> Result<()> {
        let (slot, operations, runner) = (self.slot(), &self.operations, &mut self.runner);
        let range = section.as_ref().map_or(0..0, |section| section.operations.clone());
        let (before, repeatable, after) =
            (&operations[..range.start], &operations[range.clone()], &operations[range.end..]);
        // An adapter may change one rank's operations alone, and the ranks would then not capture together.
        let section = section.filter(|Section { key: (_, has_adapters), .. }| !has_adapters || runner.peers.is_none());
        let mut seen = section.map(|section| self.seen.entry(section.key).or_default());
        let new = seen.as_mut().filter(|seen| seen.operations != repeatable);
        let is_new = new.map(|seen| **seen = Seen { operations: repeatable.to_vec(), graph: None }).is_some();
        let again = seen.filter(|_| !is_new || self.captures_at_once);
        self.steady.upload(slot)?;
        self.loose.upload(slot)?;
        // SAFETY: `push` was promised that the operations' memory was live, and none is freed before they are sent. A
        // graph's operations equal them.
        unsafe {
            runner.run(before)?;
            match again.as_ref().and_then(|seen| seen.graph.as_ref()) {
                Some(graph) => graph.launch().map(|()| self.graph_launches += 1)?,
                None => runner.run(repeatable)?,
            }
            match &mut self.profiler {
                // There is no section then, so these are all the operations.
                Some(profiler) => profiler.time(after, |operation| runner.run(&[operation]))?,
                None => runner.run(after)?,
            }
            self.reports.download(slot)?;
            self.done[slot].record()?;
            // The device is busy meanwhile, and the libraries have loaded all that these operations need.
            if let Some(Seen { graph: missing @ None, .. }) = again {
                *missing = Some(Graph::capture(&runner.device.clone(), || runner.run(repeatable))?);
            }
        }
        Ok(())
    }

    pub(super) fn wait_for(&mut self, submission: usize) -> Result<()> {
        if submission == self.submissions {
            self.submit()?;
        }
        assert!(self.submissions <= submission + SLOTS, "a later submission has overwritten these results");
        self.wait_for_slot(submission % SLOTS)
    }

    fn wait_for_slot(&mut self, slot: usize) -> Result<()> {
        let start = Instant::now();
        self.done[slot].wait().map(|()| self.waited += start.elapsed())
    }
}

fn fill<T: Copy>(staging: &mut Staging, slot: usize, values: &[T]) -> Result<*const T> {
    let Place { host, device } = staging.reserve::<T>(slot, values.len())?;
    // SAFETY: the place is aligned and large enough, and `submit` has waited for the last copy from this slot.
    unsafe { host.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
    Ok(device)
}
