//! Ownership of verbs objects.

use std::any::Any;
use std::ffi::c_int;
use std::io;
use std::rc::Rc;

pub type Parent = Rc<dyn Any>;

/// A verbs object, which is destroyed before what it was made from.
pub struct Object<T> {
    pub raw: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    _parents: Vec<Parent>,
}

impl<T> Object<T> {
    /// # Safety
    /// `raw` is null or a fresh object that `destroy` ends, and needs nothing but `parents`.
    #[track_caller]
    pub unsafe fn new(
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: Vec<Parent>,
    ) -> Rc<Self> {
        assert!(!raw.is_null(), "{}", io::Error::last_os_error());
        Rc::new(Self {
            raw,
            destroy,
            _parents: parents,
        })
    }

    /// Reads fields of the object.
    pub fn get<R>(&self, field: impl FnOnce(&T) -> R) -> R {
        // SAFETY: the object is live, and only this thread uses it.
        field(unsafe { &*self.raw })
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's only owner, and its parents are still alive.
        let code = unsafe { (self.destroy)(self.raw) };
        if !std::thread::panicking() {
            check(code);
        }
    }
}

#[track_caller]
pub fn check(code: c_int) {
    assert!(code == 0, "{}", io::Error::from_raw_os_error(code));
}
