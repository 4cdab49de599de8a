//! The memory of a paged KV cache.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::{Buffer, Device, View};

/// The most values in a slab of several pages. A larger one might find no gap in a full GPU.
const SLAB_LEN_MAX: usize = 128 << 20;

/// The memory of the pages of a KV cache, which its owner knows by index.
///
/// The pool grows by slabs, and only by the pages that it lacks. A page never moves, a released
/// page's memory is used again, and a slab goes back to the device with its last page.
pub struct PagePool {
    page_len: usize,
    /// Where each page lies, if it has memory.
    places: Vec<Option<Place>>,
    slabs: BTreeMap<usize, Slab>,
    free: BTreeSet<Place>,
    version: u64,
    /// What the device has derived from the pages for its kernels, and keeps between layers.
    tables: Option<Box<dyn Any + Send + Sync>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    slab: usize,
    slot: usize,
}

struct Slab {
    values: Buffer,
    /// The page in each slot.
    pages: Vec<Option<usize>>,
    used_slots: usize,
}

/// One layer's part of a paged KV cache. Each device chooses the order within a page.
pub struct Pages<'a> {
    /// The pool that holds the layer's pages.
    pub pool: &'a mut PagePool,
    /// Where the layer's [`Heads::page_len`](crate::Heads::page_len) values start in each page.
    pub start: usize,
}

impl PagePool {
    /// An empty pool for pages of `page_len` values.
    pub fn new(page_len: usize) -> Self {
        Self {
            page_len,
            places: Vec::new(),
            slabs: BTreeMap::new(),
            free: BTreeSet::new(),
            version: 0,
            tables: None,
        }
    }

    /// A pool in which the pages from 0 to `count` have memory.
    pub fn with_pages(device: &dyn Device, page_len: usize, count: usize) -> Self {
        let mut pool = Self::new(page_len);
        pool.allocate(device, 0..count);
        pool
    }

    /// The number of values in a page.
    pub fn page_len(&self) -> usize {
        self.page_len
    }

    /// Gives memory, with arbitrary contents, to those of `pages` that have none. No page may be
    /// named twice.
    pub fn allocate(&mut self, device: &dyn Device, pages: impl IntoIterator<Item = usize>) {
        let lacking = Vec::from_iter(pages.into_iter().filter(|page| self.place(*page).is_none()));
        // The host's allocator is as quick as the pool, and others can use what it gets back.
        let slots_max = if device.is_host() { 1 } else { SLAB_LEN_MAX / self.page_len.max(1) };
        for (done, page) in lacking.iter().copied().enumerate() {
            if self.free.is_empty() {
                self.add_slab(device, slots_max.clamp(1, lacking.len() - done));
            }
            let place = self.free.pop_first().expect("a new slab has a slot");
            let slab = self.slabs.get_mut(&place.slab).expect("a free slot is in a slab");
            slab.pages[place.slot] = Some(page);
            slab.used_slots += 1;
            self.places.resize(self.places.len().max(page + 1), None);
            self.places[page] = Some(place);
            self.version += 1;
        }
    }

    /// Takes back the memory of `page`, if it has any.
    pub fn release(&mut self, page: usize) {
        let Some(place) = self.places.get_mut(page).and_then(Option::take) else { return };
        self.version += 1;
        self.free.insert(place);
        let slab = self.slabs.get_mut(&place.slab).expect("a page is in a slab");
        slab.pages[place.slot] = None;
        slab.used_slots -= 1;
        if slab.used_slots == 0 {
            for slot in 0..slab.pages.len() {
                self.free.remove(&Place { slot, ..place });
            }
            self.slabs.remove(&place.slab);
        }
    }

    /// The values of `page`, if it has memory.
    pub fn page(&self, page: usize) -> Option<View<'_>> {
        let Place { slab, slot } = self.place(page)?;
        Some(self.slabs[&slab].values.slice(slot * self.page_len..(slot + 1) * self.page_len))
    }

    /// The values in `range` of every page of a pool in the host's memory, by index. A page that
    /// has no memory is empty.
    pub fn host_pages(&mut self, range: Range<usize>) -> Vec<&mut [f32]> {
        let mut pages = Vec::new();
        pages.resize_with(self.places.len(), Default::default);
        for slab in self.slabs.values_mut() {
            let values = slab.values.host_mut().expect("the pool is in the host's memory");
            for (values, page) in values.chunks_mut(self.page_len).zip(&slab.pages) {
                if let Some(page) = page {
                    pages[*page] = &mut values[range.clone()];
                }
            }
        }
        pages
    }

    /// A number that changes whenever a page gets or loses its memory.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Where the device keeps its tables of these pages, which are freed with the pool.
    pub fn tables(&mut self) -> &mut Option<Box<dyn Any + Send + Sync>> {
        &mut self.tables
    }

    fn place(&self, page: usize) -> Option<Place> {
        self.places.get(page).copied().flatten()
    }

    fn add_slab(&mut self, device: &dyn Device, slots: usize) {
        let slab = self.slabs.last_key_value().map_or(0, |(last, _)| last + 1);
        let values = device.scratch_of(slots * self.page_len, device.storage_dtype());
        self.slabs.insert(slab, Slab { values, pages: vec![None; slots], used_slots: 0 });
        self.free.extend((0..slots).map(|slot| Place { slab, slot }));
    }
}
