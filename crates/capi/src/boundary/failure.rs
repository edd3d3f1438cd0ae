//! Turns errors and panics into codes, and keeps each thread's latest.

use std::any::Any;
use std::borrow::Cow;
use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use mlx5_direct::{Error, PostError};

use super::m5d_code::{self, *};

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// Why a call failed. It is put into words only on demand, so a full queue costs no allocation.
pub(crate) enum Failure {
    Null(&'static str),
    Refused(PostError),
    Engine(Error),
    Other(m5d_code, Cow<'static, str>),
}

impl Failure {
    pub(crate) fn new(code: m5d_code, message: impl Into<Cow<'static, str>>) -> Self {
        Self::Other(code, message.into())
    }

    pub(crate) fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(M5D_E_INVALID, message)
    }

    fn code(&self) -> m5d_code {
        match self {
            Self::Null(_) => M5D_E_NULL,
            Self::Refused(error) => (*error).into(),
            Self::Engine(error) => error.kind().into(),
            Self::Other(code, _) => *code,
        }
    }

    fn message(&self) -> String {
        match self {
            Self::Null(name) => format!("the argument `{name}` is null"),
            Self::Refused(error) => error.to_string(),
            Self::Engine(error) => error.to_string(),
            Self::Other(_, message) => message.to_string(),
        }
    }

    fn os_error(&self) -> Option<c_int> {
        match self {
            Self::Refused(PostError::Provider { errno }) => Some(*errno),
            Self::Engine(error) => error.os_error(),
            _ => None,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<PostError> for Failure {
    fn from(error: PostError) -> Self {
        Self::Refused(error)
    }
}

// Each is reached through `try_with`, since a destructor or an `atexit` handler may still call in.
thread_local! {
    static LATEST: Cell<Option<Failure>> = const { Cell::new(None) };
    static LENT_TEXT: Cell<Option<CString>> = const { Cell::new(None) };
}

fn ask_latest<R>(question: impl FnOnce(&Failure) -> R) -> Option<R> {
    let answer = LATEST.try_with(|latest| {
        let failure = latest.take();
        let answer = failure.as_ref().map(question);
        latest.set(failure);
        answer
    });
    answer.ok().flatten()
}

/// Makes `failure` the thread's latest, and gives its code.
#[cold]
#[inline(never)]
pub(crate) fn remember(failure: Failure) -> c_int {
    let code = failure.code();
    let _ = LATEST.try_with(|latest| latest.set(Some(failure)));
    code as c_int
}

// These two cannot unwind and take their arguments in registers, so a hot path can jump to them.
#[cold]
#[inline(never)]
pub(crate) extern "C" fn null(name: &&'static str) -> c_int {
    remember(Failure::Null(name))
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
pub(crate) extern "C" fn refused(error: PostError) -> c_int {
    remember(error.into())
}

#[cold]
#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn panicked(payload: Box<dyn Any + Send>) -> c_int {
    let words = payload.downcast_ref::<String>().map(String::as_str);
    let words = words.or(payload.downcast_ref::<&str>().copied());
    let message = format!("a bug in mlx5-direct: {}", words.unwrap_or("a panic"));
    remember(Failure::new(M5D_E_INTERNAL, message))
}

/// Runs the body of a call, and turns a panic into a code.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> c_int) -> c_int {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| panicked(payload))
}

/// As [`guard`], for a call that has no codes and gives `result` after a panic.
#[inline(always)]
pub(crate) fn guard_or(result: c_int, body: impl FnOnce() -> c_int) -> c_int {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| {
        panicked(payload);
        result
    })
}

/// A call that gives a number that is not negative, or a code.
#[inline(always)]
pub(crate) fn count(body: impl FnOnce() -> Result<c_int>) -> c_int {
    guard(|| body().unwrap_or_else(remember))
}

/// A call that gives a code.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Result<()>) -> c_int {
    count(|| body().map(|()| M5D_OK as c_int))
}

/// A call that gives a pointer, or null.
pub(crate) fn pointer<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    let mut found: *mut T = ptr::null_mut();
    call(|| body().map(|pointer| found = pointer));
    found
}

/// The cause of this thread's latest failure, often with its remedy; "" if there was none. A call
/// that succeeds leaves it alone. The text lasts until this thread calls the function again.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_last_error() -> *const c_char {
    let text = ask_latest(|failure| CString::new(failure.message().replace('\0', "\\0")));
    let lent = text.and_then(|text| text.ok()).and_then(|text| {
        let kept = LENT_TEXT.try_with(|lent| {
            let start = text.as_ptr();
            lent.set(Some(text));
            start
        });
        kept.ok()
    });
    lent.unwrap_or(c"".as_ptr())
}

/// The errno behind this thread's latest failure, or 0 if it had none.
#[unsafe(no_mangle)]
pub extern "C" fn m5d_last_errno() -> c_int {
    ask_latest(Failure::os_error).flatten().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error() -> String {
        // SAFETY: the text is whole, and lasts until the next call.
        unsafe { CStr::from_ptr(m5d_last_error()) }
            .to_str()
            .unwrap()
            .to_owned()
    }

    #[test]
    fn a_panic_becomes_a_code_with_its_words() {
        assert_eq!(call(|| panic!("lost {}", 7)), M5D_E_INTERNAL as c_int);
        assert_eq!(last_error(), "a bug in mlx5-direct: lost 7");
        assert_eq!(guard_or(5, || panic!("lost")), 5);
        assert!(pointer::<u8>(|| panic!("lost\0")).is_null());
        assert_eq!(last_error(), "a bug in mlx5-direct: lost\\0");
    }

    #[test]
    fn each_thread_has_its_own_latest_failure() {
        null(&"qp");
        assert_eq!(call(|| Ok(())), 0);
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
        assert_eq!(last_error(), "the argument `qp` is null");
    }
}
