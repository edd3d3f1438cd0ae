//! The identifiers of adopted queues.
//!
//! One that the library makes has its identifier in its user-context pointer. In an adopted one that
//! pointer is the program's, so the identifier is kept here, under the object's address.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::context::Context;

#[derive(Default)]
pub struct Aliases(Mutex<HashMap<usize, usize>>);

impl Aliases {
    fn lock(&self) -> MutexGuard<'_, HashMap<usize, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get<T>(&self, object: *mut T) -> Option<usize> {
        self.lock().get(&object.addr()).copied()
    }
}

/// An entry, which goes when this is dropped.
pub struct Alias {
    pub context: Arc<Context>,
    address: usize,
}

impl Alias {
    /// `None` if `object` has one already.
    pub fn new<T>(context: &Arc<Context>, object: *mut T, id: usize) -> Option<Self> {
        let address = object.addr();
        let is_new = *context.aliases.lock().entry(address).or_insert(id) == id;
        is_new.then(|| Self {
            context: context.clone(),
            address,
        })
    }
}

impl Drop for Alias {
    fn drop(&mut self) {
        self.context.aliases.lock().remove(&self.address);
    }
}
