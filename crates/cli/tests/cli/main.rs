//! Runs the built command as a user would, on the soft NIC and over loopback.

mod bad_input;
mod capture;
mod completions;
mod feed;
mod harness;
mod info;
mod message;
mod peers;
mod perf;
mod plot;
mod selftest;
