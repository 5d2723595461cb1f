//! Zeroed, aligned memory that costs nothing until it is touched.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use super::simd::MAX_LANES;
use crate::{Error, Result};

pub(crate) const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

fn map(bytes: usize) -> Result<Arc<MmapRaw>> {
    let length = bytes.max(1).checked_next_multiple_of(HUGE_PAGE).unwrap_or(usize::MAX);
    let mapped = MmapOptions::new().len(length).no_reserve_swap().map_anon();
    let map = mapped.map_err(|source| Error::Memory { bytes, source })?;
    // Huge pages only make it faster, so a system that refuses them is no error.
    #[cfg(target_os = "linux")]
    let _ = map.advise(memmap2::Advice::HugePage);
    Ok(Arc::new(map.into()))
}

/// A slice that owns its part of a mapping, and starts on a cache line.
pub(crate) struct Region<T> {
    map: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Region<T> {
    pub(crate) fn new(len: usize) -> Result<Self> {
        Ok(Self { map: map(len.saturating_mul(size_of::<T>()))?, offset: 0, len, element: PhantomData })
    }
}

impl<T: Pod> Deref for Region<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: both constructors give a region aligned bytes of a live mapping that no other region has, and any
        // bytes are a valid `Pod`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(self.offset).cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Region<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.offset).cast(), self.len) }
    }
}

/// Lays weights end to end, so that small ones share huge pages.
#[derive(Default)]
pub(crate) struct Arena {
    map: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Arena {
    const CHUNK: usize = 256 << 20;

    pub(crate) fn take<T: Pod>(&mut self, len: usize) -> Result<Region<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let map = match self.map.take().filter(|map| bytes <= map.len() - self.used) {
            Some(map) => map,
            None => {
                self.used = 0;
                map(bytes.max(Self::CHUNK))?
            }
        };
        let region = Region { map: map.clone(), offset: self.used, len, element: PhantomData };
        self.used = (self.used + bytes).next_multiple_of(CACHE_LINE);
        self.map = Some(map);
        Ok(region)
    }
}

/// Rows of activations. Each starts on a cache line, so a kernel may store whole vectors past a row's end.
pub struct Buffer {
    values: Region<f32>,
    rows: usize,
    width: usize,
}

impl Buffer {
    pub(crate) fn new(rows: usize, width: usize) -> Result<Self> {
        Ok(Self { values: Region::new(rows.saturating_mul(width.next_multiple_of(MAX_LANES)))?, rows: 0, width })
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn stride(&self) -> usize {
        self.width.next_multiple_of(MAX_LANES)
    }

    pub(crate) fn reshape(&mut self, rows: usize, width: usize) {
        (self.rows, self.width) = (rows, width);
        assert!(rows * self.stride() <= self.values.len(), "a buffer cannot hold {rows} rows of {width}");
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        assert!(row < self.rows, "a buffer of {} rows has no row {row}", self.rows);
        &self.values[row * self.stride()..][..self.width]
    }

    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let (start, width) = (row * self.stride(), self.width);
        &mut self.values[start..][..width]
    }

    pub(crate) fn select_rows(&self, rows: &[u32], output: &mut Buffer) {
        output.reshape(rows.len(), self.width());
        rows.iter().enumerate().for_each(|(to, &from)| output.row_mut(to).copy_from_slice(self.row(from as usize)));
    }

    pub(crate) fn padded_rows_mut(&mut self) -> &mut [f32] {
        let len = self.rows * self.stride();
        &mut self.values[..len]
    }

    pub(crate) fn share(&mut self) -> SharedRows<'_> {
        let (rows, stride) = (self.rows, self.stride());
        SharedRows { values: Shared::new(&mut self.values[..rows * stride]), stride }
    }
}

/// A slice that the tasks of one job write to at once, each to its own parts.
pub(crate) struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is by `part` and `pointer`, whose callers keep to parts of their own.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub(crate) fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), len: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps this one is in use while it is.
    #[inline(always)]
    pub(crate) unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        // SAFETY: `pointer` checks the bounds, and the part is unaliased by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, len), len) }
    }

    /// Where a part starts.
    #[inline(always)]
    pub(crate) fn pointer(&self, start: usize, len: usize) -> *mut T {
        assert!(start <= self.len && len <= self.len - start, "a part lies outside its slice");
        self.start.wrapping_add(start)
    }
}

/// A [`Buffer`] that the tasks of one job write to at once.
pub(crate) struct SharedRows<'a> {
    values: Shared<'a, f32>,
    stride: usize,
}

impl<'a> SharedRows<'a> {
    pub(crate) fn new(values: &'a mut [f32], stride: usize) -> Self {
        Self { values: Shared::new(values), stride }
    }

    pub(crate) fn stride(&self) -> usize {
        self.stride
    }

    /// Columns of a row, which may reach into its padding.
    ///
    /// # Safety
    /// No other part that overlaps this one is in use while it is.
    #[inline(always)]
    pub(crate) unsafe fn part(&self, row: usize, columns: Range<usize>) -> &'a mut [f32] {
        assert!(columns.end <= self.stride, "columns lie outside their row");
        // SAFETY: the caller's promise is the one that `Shared::part` needs.
        unsafe { self.values.part(row * self.stride + columns.start, columns.len()) }
    }
}

/// A thread's working memory, which grows to the largest size asked for and is then never allocated again.
#[derive(Default)]
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    /// `len` values that start on a cache line and hold whatever was left in them.
    pub(crate) fn take(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + MAX_LANES {
            self.0.resize(len + MAX_LANES, 0.0);
        }
        let skip = self.0.as_ptr().align_offset(CACHE_LINE).min(MAX_LANES);
        &mut self.0[skip..][..len]
    }
}
