//! From a queue pair's number to its queues.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::rc::Rc;

use super::QpCore;
use crate::work::QpNumber;

const LEVEL_BITS: u32 = 12;
const LEVEL_SIZE: usize = 1 << LEVEL_BITS;

type Level<T> = [Cell<*const T>; LEVEL_SIZE];
type Leaf = Level<QpCore>;

fn level<T>(entry: *const T) -> Rc<Level<T>> {
    Rc::new(std::array::from_fn(|_| Cell::new(entry)))
}

/// Two levels of 12 bits. Every entry of the first points to a leaf, so a look-up has one test.
#[repr(C)]
pub struct Table {
    top: Level<Leaf>,
    default_leaf: Rc<Leaf>,
    leaves: RefCell<Vec<Rc<Leaf>>>,
}

impl Table {
    pub fn empty() -> Rc<Self> {
        // SAFETY: null is no queue pair at all.
        unsafe { Self::answering(ptr::null()) }
    }

    /// A table that gives `core` for every number.
    ///
    /// # Safety
    /// `core` is null, or outlives every look-up.
    pub unsafe fn answering(core: *const QpCore) -> Rc<Self> {
        let default_leaf = level(core);
        Rc::new(Self {
            top: std::array::from_fn(|_| Cell::new(Rc::as_ptr(&default_leaf))),
            default_leaf,
            leaves: RefCell::default(),
        })
    }

    #[inline(always)]
    fn places(qp: QpNumber) -> (usize, usize) {
        let number = qp.get() as usize;
        ((number >> LEVEL_BITS) % LEVEL_SIZE, number % LEVEL_SIZE)
    }

    #[inline(always)]
    fn entry(&self, qp: QpNumber) -> &Cell<*const QpCore> {
        let (high, low) = Self::places(qp);
        // SAFETY: the table owns every leaf that it points to.
        &(unsafe { &*self.top[high].get() })[low]
    }

    /// Null if there is none.
    #[inline(always)]
    pub fn get(&self, qp: QpNumber) -> *const QpCore {
        self.entry(qp).get()
    }

    /// # Safety
    /// `core` lives until [`remove`](Self::remove) is called for `qp`.
    pub unsafe fn insert(&self, qp: QpNumber, core: *const QpCore) {
        let top = &self.top[Self::places(qp).0];
        if top.get() == Rc::as_ptr(&self.default_leaf) {
            let leaf: Rc<Leaf> = level(ptr::null());
            top.set(Rc::as_ptr(&leaf));
            self.leaves.borrow_mut().push(leaf);
        }
        self.entry(qp).set(core);
    }

    /// Every queue pair that is in it.
    pub fn all(&self) -> Vec<*const QpCore> {
        let leaves = self.leaves.borrow();
        let entries = leaves.iter().flat_map(|leaf| leaf.iter().map(Cell::get));
        entries.filter(|core| !core.is_null()).collect()
    }

    pub fn remove(&self, qp: QpNumber) {
        self.entry(qp).set(ptr::null());
    }
}
