//! The soft NIC through the stock libibverbs and libmlx5, and through hand-written ring bytes.

mod errors;
mod ethernet;
mod events;
mod faults;
mod fuzz;
mod hooks;
mod memlock;
mod objects;
mod queries;
mod replay;
mod retries;
mod rig;
mod rules;
mod scatter;
mod shared_registers;
mod steering;
mod transitions;
