//! The embedded kernels, and launches of them as plain data.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUmodule};

use super::device::Device;
use super::library::{ask, call};
use super::params::{
    Activate, AddLora, AddNorm, AddNormStreams, ApplyGate, Attend, CodeHeads, Convolve, CopyBlocks, CopyHeads,
    Exercise, Expand, Gather, Join, Matmul, Merge, Mix, MixExperts, NormGate, NormGroups, PairStreams, Recur,
    RopeStore, Route, Rows, Sample, SelectGroups, Sort, StoreIndexKeys, SumRows, SumSquares, Type,
};
use crate::{Error, Result};

/// Empty in a build without nvcc.
static FATBIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));
pub(super) const TOOLKIT: Option<Toolkit> = include!(concat!(env!("OUT_DIR"), "/toolkit.rs"));
/// Every kernel's symbol starts with it.
pub const KERNEL_PREFIX: &str = "penstock_";

/// The CUDA toolkit that compiled the kernels.
#[derive(Clone, Copy)]
pub(super) struct Toolkit {
    pub(super) version: (u32, u32),
    /// The compute capabilities that there is machine code for.
    pub(super) capabilities: &'static [(u32, u32)],
}

/// The shared memory that a thread block may have on every card from sm_80 on.
pub(super) const MOST_SHARED_BYTES: u32 = 99 * 1024;
/// The widest head of each attention kernel.
pub(super) const HEAD_SIZES: [usize; 4] = [64, 128, 256, 576];
/// The most keys in a head of each scan kernel.
pub(super) const KEY_DIMS: [usize; 3] = [128, 256, 512];

macro_rules! params {
    ($($name:ident)*) => {
        #[derive(Clone, Copy, PartialEq)]
        pub(super) enum Params {
            $($name($name),)*
        }

        $(impl From<$name> for Params {
            fn from(params: $name) -> Self {
                Self::$name(params)
            }
        })*

        impl Params {
            fn address(&self) -> *const c_void {
                match self {
                    $(Self::$name(params) => std::ptr::from_ref(params).cast(),)*
                }
            }
        }
    };
}

params!(Activate AddLora AddNorm AddNormStreams ApplyGate Attend CodeHeads Sample Convolve CopyBlocks CopyHeads Exercise Expand Gather Join Merge Mix MixExperts Matmul NormGate NormGroups PairStreams Recur RopeStore Route SelectGroups Sort StoreIndexKeys SumRows SumSquares);

/// A kernel that takes a `P`.
pub(super) struct Kernel<P> {
    function: CUfunction,
    /// For each size of shared memory that has been asked about.
    resident_blocks: RefCell<Vec<(u32, usize)>>,
    params: PhantomData<P>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Grid {
    pub(super) blocks: [usize; 3],
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
}

impl Grid {
    pub(super) fn new(blocks: [usize; 3], threads: u32) -> Self {
        Self { blocks, threads, shared_bytes: 0 }
    }

    /// A thread for each of so many `places` in each row.
    pub(super) fn across(rows: usize, places: usize) -> Self {
        let threads = places.next_multiple_of(32).clamp(32, 256);
        Self::new([rows, places.div_ceil(threads), 1], threads as u32)
    }

    /// One thread block for each row, with a thread for about every `each` of its values.
    pub(super) fn within(rows: usize, width: usize, each: usize) -> Self {
        Self::new([rows, 1, 1], width.div_ceil(each).next_multiple_of(32).clamp(32, 1024) as u32)
    }

    /// The same kind of thread block, in a grid of this size.
    pub(super) fn times(self, blocks: [usize; 3]) -> Self {
        Self { blocks, ..self }
    }

    pub(super) fn sharing(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Launch {
    pub(super) function: CUfunction,
    pub(super) grid: Grid,
    pub(super) params: Params,
}

impl<P: Into<Params>> Kernel<P> {
    pub(super) fn on(&self, grid: Grid, params: P) -> Launch {
        Launch { function: self.function, grid, params: params.into() }
    }

    /// How many of its thread blocks the whole card runs at once, by the driver's count of their registers, threads and
    /// shared memory. A kernel that is asked this always has the same number of threads.
    pub(super) fn resident_blocks(&self, device: &Device, block: Grid) -> Result<usize> {
        if let Some(&(_, known)) = self.resident_blocks.borrow().iter().find(|it| it.0 == block.shared_bytes) {
            return Ok(known);
        }
        let (threads, bytes) = (block.threads as i32, block.shared_bytes as usize);
        // SAFETY: the function is loaded, and it writes one number.
        let each =
            unsafe { ask!(device.driver, cuOccupancyMaxActiveBlocksPerMultiprocessor(self.function, threads, bytes)) }?;
        if each < 1 {
            return Err(Error::Gpu(format!("{threads} threads with {bytes} bytes do not fit on a multiprocessor")));
        }
        let blocks = each as usize * device.multiprocessors;
        self.resident_blocks.borrow_mut().push((block.shared_bytes, blocks));
        Ok(blocks)
    }
}

impl Launch {
    pub(super) fn is_empty(&self) -> bool {
        self.grid.blocks.contains(&0)
    }

    /// The kernel's output, if the kernel can write it in any type.
    pub(super) fn output(&mut self) -> Option<&mut Rows> {
        match &mut self.params {
            Params::Gather(Gather { to: output, .. })
            | Params::AddNorm(AddNorm { output, .. })
            | Params::AddNormStreams(AddNormStreams { output, .. })
            | Params::PairStreams(PairStreams { output, .. })
            | Params::Activate(Activate { output, .. })
            | Params::CopyHeads(CopyHeads { to: output, .. })
            | Params::Merge(Merge { output, .. })
            | Params::Attend(Attend { output, .. })
            | Params::Convolve(Convolve { output, .. })
            | Params::NormGate(NormGate { output, .. })
            | Params::Join(Join { output, .. }) => Some(output),
            _ => None,
        }
    }

    /// # Safety
    /// The kernel stays within live memory.
    pub(super) unsafe fn run(&self, device: &Device) -> Result<()> {
        let Grid { blocks, threads, shared_bytes } = self.grid;
        let ([x, y, z], mut params) = (blocks.map(|count| count as u32), [self.params.address().cast_mut()]);
        if self.is_empty() {
            return Ok(());
        }
        // SAFETY: the kernel's one parameter has the type that `Kernel` was declared with, and is copied at once.
        unsafe {
            let (params, stream) = (params.as_mut_ptr(), device.stream);
            call!(
                device.driver,
                cuLaunchKernel(self.function, x, y, z, threads, 1, 1, shared_bytes, stream, params, null_mut())
            )
        }
    }
}

/// One for each [`Type`].
pub(super) struct Typed<T>([T; 3]);

impl<T> Typed<T> {
    fn new(find: impl Fn(&str) -> Result<T>) -> Result<Self> {
        Ok(Self([find("f32")?, find("bf16")?, find("f16")?]))
    }

    pub(super) fn of(&self, kind: Type) -> &T {
        &self.0[kind as usize]
    }
}

/// The kernels for quantized weights that are multiplied in one type.
pub(super) struct Quantized {
    pub(super) few: Kernel<Matmul>,
    pub(super) some: Kernel<Matmul>,
    /// Float32 has none.
    pub(super) many: Option<Kernel<Matmul>>,
    pub(super) expand: Kernel<Expand>,
}

impl Quantized {
    fn find(module: &Module, name: &str) -> Result<Self> {
        let multiply = |rows: &str| module.find(&format!("matmul_{rows}_{name}"));
        let expand = module.find(&format!("expand_{name}"))?;
        let many = (name != "f32").then(|| multiply("many")).transpose()?;
        Ok(Self { few: multiply("few")?, some: multiply("some")?, many, expand })
    }
}

pub(super) struct Kernels {
    pub(super) activate: Kernel<Activate>,
    pub(super) add_lora: Kernel<AddLora>,
    pub(super) add_norm: Kernel<AddNorm>,
    /// One for each of [`HEAD_SIZES`].
    pub(super) attend: Typed<Vec<Kernel<Attend>>>,
    pub(super) attend_sparse: Typed<Kernel<Attend>>,
    pub(super) add_norm_streams: Kernel<AddNormStreams>,
    pub(super) mix_streams: Kernel<PairStreams>,
    pub(super) stream_gates: Kernel<PairStreams>,
    pub(super) store_index_keys: Kernel<StoreIndexKeys>,
    pub(super) score_groups: Kernel<SelectGroups>,
    pub(super) keep_groups: Kernel<SelectGroups>,
    pub(super) sample: Kernel<Sample>,
    pub(super) copy_blocks: Kernel<CopyBlocks>,
    pub(super) copy_heads: Kernel<CopyHeads>,
    pub(super) convolve: Kernel<Convolve>,
    pub(super) gated_norm: Kernel<NormGate>,
    /// One for each of [`KEY_DIMS`].
    pub(super) scan: Vec<Kernel<Recur>>,
    pub(super) exercise: Kernel<Exercise>,
    pub(super) gather: Kernel<Gather>,
    pub(super) gather_quantized: Kernel<Gather>,
    pub(super) map_columns: Kernel<Matmul>,
    pub(super) quantized: Typed<Quantized>,
    pub(super) join: Kernel<Join>,
    pub(super) merge: Kernel<Merge>,
    pub(super) sum_rows: Kernel<SumRows>,
    pub(super) mix: Kernel<Mix>,
    pub(super) matmul_tall: Typed<Kernel<Matmul>>,
    pub(super) matmul_thin: Typed<Kernel<Matmul>>,
    pub(super) norm_groups: Kernel<NormGroups>,
    pub(super) sum_squares: Kernel<SumSquares>,
    pub(super) gate: Kernel<ApplyGate>,
    pub(super) rope_store: Kernel<RopeStore>,
    pub(super) store_codes: Kernel<CodeHeads>,
    pub(super) rotate_queries: Kernel<CodeHeads>,
    pub(super) mix_experts: Kernel<MixExperts>,
    pub(super) route: Kernel<Route>,
    pub(super) sort: Kernel<Sort>,
    module: Module,
}

impl Kernels {
    pub(super) fn load(device: &Rc<Device>) -> Result<Self> {
        let module = Module::load(device)?;
        let attend = |kind: &str| HEAD_SIZES.iter().map(|size| module.find(&format!("attend_{kind}_{size}"))).collect();
        Ok(Self {
            activate: module.find("activate")?,
            add_lora: module.find("add_lora")?,
            add_norm: module.find("add_norm")?,
            attend: Typed::new(attend)?,
            attend_sparse: Typed::new(|kind| module.find(&format!("attend_sparse_{kind}")))?,
            add_norm_streams: module.find("add_norm_streams")?,
            mix_streams: module.find("mix_streams")?,
            stream_gates: module.find("stream_gates")?,
            store_index_keys: module.find("store_index_keys")?,
            score_groups: module.find("score_groups")?,
            keep_groups: module.find("keep_groups")?,
            sample: module.find("sample")?,
            copy_blocks: module.find("copy_blocks")?,
            copy_heads: module.find("copy_heads")?,
            convolve: module.find("convolve")?,
            gated_norm: module.find("gated_norm")?,
            scan: KEY_DIMS.iter().map(|keys| module.find(&format!("scan_{keys}"))).collect::<Result<_>>()?,
            exercise: module.find("exercise")?,
            gather: module.find("gather")?,
            gather_quantized: module.find("gather_quantized")?,
            map_columns: module.find("map_columns")?,
            quantized: Typed::new(|kind| Quantized::find(&module, kind))?,
            join: module.find("join")?,
            merge: module.find("merge")?,
            sum_rows: module.find("sum_rows")?,
            mix: module.find("mix")?,
            matmul_tall: Typed::new(|kind| module.find(&format!("matmul_tall_{kind}")))?,
            matmul_thin: Typed::new(|kind| module.find(&format!("matmul_thin_{kind}")))?,
            norm_groups: module.find("norm_groups")?,
            sum_squares: module.find("sum_squares")?,
            gate: module.find("gate")?,
            rope_store: module.find("rope_store")?,
            store_codes: module.find("store_codes")?,
            rotate_queries: module.find("rotate_queries")?,
            mix_experts: module.find("mix_experts")?,
            route: module.find("route")?,
            sort: module.find("sort")?,
            module,
        })
    }

    pub(super) fn name_of(&self, function: CUfunction) -> String {
        self.module.names.borrow()[&function].clone()
    }
}

struct Module {
    device: Rc<Device>,
    handle: CUmodule,
    /// The names of the kernels that have been looked up, without their prefix.
    names: RefCell<HashMap<CUfunction, String>>,
}

impl Module {
    fn load(device: &Rc<Device>) -> Result<Self> {
        if FATBIN.is_empty() {
            return Err(Error::Gpu("this build has no GPU kernels".into()));
        }
        // The driver reads its headers as words.
        let aligned: Vec<u64> = bytemuck::pod_collect_to_vec(FATBIN);
        // SAFETY: it is the whole of what nvcc wrote.
        let handle = unsafe { ask!(device.driver, cuModuleLoadData(aligned.as_ptr().cast())) }?;
        Ok(Self { device: device.clone(), handle, names: RefCell::default() })
    }

    fn find<P>(&self, name: &str) -> Result<Kernel<P>> {
        let symbol = CString::new(format!("{KERNEL_PREFIX}{name}")).expect("a kernel's name has no zero");
        let driver = self.device.driver;
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the name ends with a zero.
        unsafe {
            let function = ask!(driver, cuModuleGetFunction(self.handle, symbol.as_ptr()))?;
            call!(driver, cuFuncSetAttribute(function, attribute, MOST_SHARED_BYTES as i32))?;
            self.names.borrow_mut().insert(function, name.into());
            Ok(Kernel { function, resident_blocks: RefCell::default(), params: PhantomData })
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        _ = self.device.synchronize();
        // SAFETY: none of its kernels is running, and the queue that names them is dropped first.
        unsafe { (self.device.driver.cuModuleUnload)(self.handle) };
    }
}
