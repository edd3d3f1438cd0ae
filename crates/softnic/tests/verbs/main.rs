//! The soft NIC through the stock libibverbs and libmlx5, and through hand-written ring bytes.

mod errors;
mod events;
mod faults;
mod fuzz;
mod hooks;
mod memlock;
mod objects;
mod retries;
mod rig;
mod rules;
mod transitions;
